//! Streams: what a long one costs, and what trimming, a full disk, damage and a copy make of its files.

use super::damage::{copy_of, salvaged, spoil};
use super::*;
use crate::error::ErrorKind;
use crate::store::inspect::Inspection;

const BODY_BYTES: usize = 1000;

fn append(scope: u64, number: u64) -> Op {
    Op::Append { scope, time_us: 10 * number, message: format!("{number:BODY_BYTES$}").into() }
}

/// A store whose scope 1 is a stream of `count` messages.
fn stream_of(count: u64) -> (FakeDisk, Log) {
    let (disk, mut log) = fresh_log();
    write(&mut log, [create(1)]);
    for first in (0..count).step_by(20) {
        assert!(write(&mut log, (first..count.min(first + 20)).map(|number| append(1, number))));
        while log.housekeep(false) {}
    }
    (disk, log)
}

fn stream_files(disk: &FakeDisk) -> Vec<String> {
    disk.files().into_keys().filter(|name| name.ends_with(".stream")).collect()
}

/// The offsets of stream 1, each of whose messages must be the one that was appended there.
fn offsets(contents: &Contents) -> Vec<u64> {
    let number = |stored: &Stored| str::from_utf8(stored.message.body()).unwrap().trim().parse::<u64>();
    let checked = contents.streams[&1].1.iter().inspect(|it| assert_eq!(number(it), Ok(it.seq)));
    checked.map(|stored| stored.seq).collect()
}

#[test]
fn a_long_stream_costs_memory_and_a_start_only_an_entry_for_each_file() {
    let cost = |count: u64| {
        let (disk, mut log) = stream_of(count);
        while log.housekeep(true) {}
        drop(log);
        let before = disk.read_bytes();
        let (log, opened) = open_log(&disk).unwrap();
        let cost = (log.state().memory_bytes(), disk.read_bytes() - before, stream_files(&disk).len() as u64);
        assert_eq!(offsets(&Contents::of(opened)), Vec::from_iter(0..count));
        cost
    };
    let ((short_memory, short_read, _), (memory, read, files)) = (cost(400), cost(4000));

    assert!(files > 40 && memory < short_memory + 300 * files, "{memory} bytes for {files} files");
    assert!(read < short_read + SIZES.segment_bytes, "{read} bytes were read, and not {short_read}");
}

#[test]
fn a_slow_stream_is_archived_before_it_fills_the_index() {
    let disk = FakeDisk::new(0, 1 << 30);
    let (mut log, _) = Log::open(&disk, Sizes { segment_bytes: 4 << 20, ..SIZES }).unwrap();
    write(&mut log, [create(1)]);
    for _ in 0..1100 {
        write(&mut log, [Op::Append { scope: 1, time_us: 0, message: "slow".into() }]);
        log.roll(false).unwrap();
    }

    while log.housekeep(true) {}

    assert_eq!((log.state().index().extent_count(), stream_files(&disk).len()), (0, 1));
}

#[test]
fn a_trim_frees_the_files_before_it_and_the_offsets_go_on() {
    let (disk, mut log) = stream_of(1000);
    let start = log.seek(1, |mark| mark.time_us >= 8995).unwrap();
    assert_eq!(start.offset, 900);

    let untrimmed_bytes = log.log_bytes();
    write(&mut log, [Op::Trim { scope: 1, start }]);
    while log.housekeep(true) {}

    assert!(log.log_bytes() < untrimmed_bytes / 5, "{}", log.log_bytes());
    assert_eq!(log.read_stream(1, 0, 1).unwrap().entries[0].seq, 900);

    let start = log.seek(1, |_| false).unwrap();
    write(&mut log, [Op::Trim { scope: 1, start }]);
    while log.housekeep(true) {}
    drop(log);
    assert_eq!(stream_files(&disk), [""; 0]);
    write(&mut open_log(&disk).unwrap().0, [append(1, 1000)]);
    assert_eq!(offsets(&contents_of(&disk)), [1000]);
}

#[test]
fn a_message_that_a_full_disk_has_kept_out_is_not_read_and_deleting_a_stream_is_a_way_out() {
    let (disk, mut log) = stream_of(1000);
    write(&mut log, [create(2), append(2, 0)]);
    disk.leave_free(Some(0));
    assert!(!write(&mut log, (1..200).map(|number| append(2, number))));
    assert_eq!(log.read_stream(2, 0, usize::MAX).unwrap().next, 1);

    write(&mut log, [Op::Drop { scope: 2 }, Op::Drop { scope: 1 }]);
    for _ in 0..4 {
        log.poll();
        while log.housekeep(true) {}
    }

    assert_eq!((log.health(), stream_files(&disk).len()), (Health::Good, 0));
}

#[test]
fn a_copy_takes_the_stream_files_along() {
    let ((_, mut log), backup) = (stream_of(500), FakeDisk::new(1, 1 << 30));
    let mut export = Export::new(&mut log);
    let mut import = Import::new(Arc::new(backup.clone())).unwrap();
    while let Some(piece) = export.next_piece().unwrap() {
        import.write(&piece).unwrap();
    }
    import.finish().unwrap();

    assert_eq!(offsets(&contents_of(&backup)), Vec::from_iter(0..500));
}

#[test]
fn damage_in_a_stream_file_is_named_and_a_salvage_loses_only_that_message() {
    let (disk, log) = stream_of(500);
    log.close().unwrap();
    let report = Inspection::of(Arc::new(disk.clone())).unwrap().report;
    assert_eq!((report.is_sound(), report.messages), (true, 500));
    let name = &stream_files(&disk)[0];
    spoil(&disk, name, 500);

    let error = open_log(&disk).unwrap().0.read_stream(1, 0, 1).unwrap_err();
    let (report, contents) = salvaged(&disk).unwrap();

    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains(name), "{error}");
    assert!(report.to_string().contains(name), "{report}");
    assert_eq!(offsets(&contents), Vec::from_iter(1..500));
}

#[test]
fn a_salvage_finds_a_streams_messages_without_the_manifest_or_the_checkpoint() {
    let (disk, log) = stream_of(500);
    log.close().unwrap();
    for lost in ["manifest", ".checkpoint"] {
        let mut files = disk.files();
        files.retain(|name, _| !name.ends_with(lost));

        let (_, contents) = salvaged(&copy_of(&files)).unwrap();

        assert_eq!(offsets(&contents), Vec::from_iter(0..500), "without the {lost}");
        assert_eq!(contents.streams[&1].0.end.offset, 500);
    }
}
