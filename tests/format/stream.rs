//! A second sample of format 2, with a stream that has a file of its own, a trimmed start and a group.

use std::sync::Arc;
use std::time::Duration;

use leveret::internals::engine::{Owner, handle_of};
use leveret::internals::store::{FakeDisk, Store};
use leveret::{Engine, Offset, StreamQueue};

use crate::{Files, sample, save, settings, survey};

const MESSAGES: u64 = 70;

fn declare(engine: &Engine) -> StreamQueue {
    engine.stream("log").max_bytes(72_000).declare().unwrap()
}

fn body(offset: u64) -> String {
    format!("{offset:1000}")
}

fn write() -> Files {
    let disk = FakeDisk::new(0, 4 << 20);
    let (settings, clock) = settings();
    let open = |options| Store::open_on(Arc::new(disk.clone()), options).map(Some);
    let engine = handle_of(Owner::start(settings, open).unwrap());
    let log = declare(&engine);
    let wait_until = |holds: &dyn Fn() -> bool| {
        let pause = Duration::from_millis(10);
        assert!((0..6000).any(|_| (clock.advance(pause), std::thread::sleep(pause), holds()).2));
    };
    log.publish_batch((0..MESSAGES - 4).map(body)).unwrap();
    wait_until(&|| !disk.files().contains_key("0000000001-000000.log"));
    log.publish_batch((MESSAGES - 4..MESSAGES).map(body)).unwrap();
    wait_until(&|| log.info().unwrap().first_offset == 2);
    drop(log.consumer().group("billing").start_at(Offset::At(7)).start().unwrap());
    engine.close().unwrap();
    disk.files()
}

fn read(files: Files) {
    let dir = tempfile::tempdir().unwrap();
    save(&files, dir.path());
    let log = declare(&handle_of(Owner::open(dir.path(), settings().0).unwrap()));

    let bodies = log.as_queue().peek(0, 100).unwrap().into_iter().map(|it| it.body().to_vec());
    assert!(bodies.eq((2..MESSAGES).map(|offset| body(offset).into_bytes())));
    assert_eq!(log.consumer().group("billing").start().unwrap().recv().unwrap().offset(), Some(7));
    let (kinds, letters, _) = survey(files);
    assert!(kinds.is_superset(&[17, 18, 19].into()) && letters.contains('o'), "{kinds:?} {letters}");
}

#[test]
fn the_sample_of_a_stream_is_read_in_full() {
    read(sample("2-stream"));
}

#[test]
fn the_same_stream_written_today_is_read_in_full() {
    let files = write();
    if let Some(dir) = std::env::var_os("LEVERET_WRITE_STREAM_SAMPLE") {
        std::fs::create_dir(&dir).unwrap();
        save(&files, dir.as_ref());
    }
    read(files);
}
