//! What a start reads, and the check of older files that follows it.

use super::*;
use crate::error::ErrorKind;

const FIRST_SEGMENT: &str = "0000000001-000000.log";

/// A killed store with `segments` of messages of several sizes in scope 1, which has asked for rows.
fn backlog(segments: u64, meta: u64) -> FakeDisk {
    let (disk, mut log) = fresh_log();
    write(&mut log, [create(1), Op::IndexHeaders { scope: 1, headers: Some(vec![KEY_HEADER.into()]) }]);
    for first in (0..segments * 32).step_by(32) {
        let message =
            |seq: u64| Message::builder(vec![0; 2048 + seq as usize % 7]).header(KEY_HEADER, seq as i64);
        let op = |seq| Op::Enqueue {
            scope: 1,
            seq,
            meta,
            message: message(seq).build().unwrap(),
            durable: true,
            group: None,
        };
        assert!(write(&mut log, (first..first + 32).map(op)));
        while log.housekeep(false) {}
    }
    disk
}

/// Polls until the older files are checked.
fn verify(log: &mut Log) {
    for _ in 0..400 {
        log.poll();
        while log.housekeep(false) {}
    }
}

#[test]
fn a_start_reads_no_body_from_before_the_checkpoint() {
    for meta in [0, ROW_FLAG | 7] {
        let disk = backlog(40, meta);
        let before = disk.read_bytes();

        let (_log, opened) = open_log(&disk).unwrap();
        let (mut count, mut body_bytes, mut keys) = (0, 0, 0);
        for span in opened.contents.spans(1) {
            (count, body_bytes) = (count + span.count(), body_bytes + span.body_bytes().unwrap());
            span.rows(&[KEY_HEADER.into()], |row| {
                keys += u64::from(row.key(0).is_some() && row.meta == meta)
            })
            .unwrap();
        }

        assert_eq!((count, keys), (1280, 1280));
        assert_eq!(body_bytes, (0..1280).map(|seq| 2048 + seq % 7).sum::<u64>());
        assert!(disk.read_bytes() - before < body_bytes / 30, "{}", disk.read_bytes() - before);
    }
}

#[test]
fn rows_are_made_for_older_messages_when_a_scope_asks_for_other_headers() {
    let disk = backlog(10, 0);
    let (mut log, _) = open_log(&disk).unwrap();
    write(&mut log, [Op::IndexHeaders { scope: 1, headers: Some(vec!["other".into()]) }]);
    while log.housekeep(false) {}
    drop(log);
    let (_log, opened) = open_log(&disk).unwrap();
    let (before, mut rows) = (disk.read_bytes(), 0);

    opened.contents.spans(1).for_each(|span| span.rows(&["other".into()], |_| rows += 1).unwrap());

    assert!(rows == 320 && disk.read_bytes() - before < 320 * 32);
}

#[test]
fn damage_before_the_checkpoint_is_found_after_the_start_and_stops_the_store() {
    let files = backlog(4, 0).files();
    let index_file = files.keys().find(|name| name.ends_with(".index")).unwrap();
    for name in [FIRST_SEGMENT, index_file] {
        let disk = FakeDisk::new(0, 1 << 30);
        files.iter().for_each(|(name, bytes)| disk.put_file(name, bytes));
        disk.open(name, true).unwrap().write(100, b"spoilt").unwrap();
        let (mut log, _) = open_log(&disk).unwrap();
        assert!(write(&mut log, [create(2)]));

        verify(&mut log);

        assert!(log.health() == Health::Stopped && !write(&mut log, [create(3)]));
        let fault = log.close().unwrap_err();
        let report = inspect::Inspection::of(Arc::new(disk)).unwrap().report;
        assert_eq!((fault.kind(), fault.to_string()), (ErrorKind::Damaged, report.faults[0].to_string()));
    }
}

#[test]
fn the_handle_tells_of_damage_that_the_background_check_finds() {
    let disk = FakeDisk::new(0, 16 << 20);
    backlog(4, 0).files().iter().for_each(|(name, bytes)| disk.put_file(name, bytes));
    disk.open(FIRST_SEGMENT, true).unwrap().write(5000, b"spoilt").unwrap();
    let (tell, told) = mpsc::channel();
    let on_health = Box::new(move |health| _ = tell.send(health));
    let options = Options { on_health, ..Options::default() };
    let (store, _, mut stepper) = Store::stepped(Arc::new(disk), options).unwrap();

    (0..100).for_each(|_| _ = stepper.step(std::time::Duration::from_millis(250)));

    assert_eq!(told.try_recv(), Ok(Health::Stopped));
    assert!(
        store
            .fault()
            .is_some_and(|it| it.kind() == ErrorKind::Damaged && it.to_string().contains(FIRST_SEGMENT))
    );
}

#[test]
fn the_check_outlasts_a_lack_of_descriptors_but_not_a_file_that_stays_unreadable() {
    let disk = backlog(4, 0);
    let (mut log, _) = open_log(&disk).unwrap();
    disk.make_unreadable(FIRST_SEGMENT, 5000);
    disk.exhaust_descriptors(true);
    verify(&mut log);
    assert_eq!(log.health(), Health::Good);

    disk.exhaust_descriptors(false);
    verify(&mut log);
    assert_eq!(log.close().unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn no_file_is_deleted_while_recovery_or_a_read_may_need_it() {
    let disk = backlog(4, 0);
    let (mut log, opened) = open_log(&disk).unwrap();
    let plan = log.plan_page((1, 0, 0), 1);
    write(&mut log, [remove(1, 0, u64::MAX)]);
    while log.housekeep(true) {}
    assert_eq!(Contents::of(opened).messages.len(), 128);
    while log.housekeep(true) {}
    assert_eq!(plan.read(&mut Fetcher::default(), &[], 1).unwrap().entries.len(), 1);

    drop(plan);
    while log.housekeep(true) {}

    assert!(!disk.files().contains_key(FIRST_SEGMENT));
}

#[test]
fn a_measurement_brings_back_no_rows_that_were_given_up_while_it_ran() {
    let disk = backlog(4, ROW_FLAG);
    let (mut log, _) = open_log(&disk).unwrap();
    let ask_for = |headers: Option<Vec<String>>| Op::IndexHeaders { scope: 1, headers };
    write(&mut log, [ask_for(None), remove(1, 3, 3)]);
    while log.housekeep(false) {}
    let measuring = job::Job::Measure(Box::new(log.snapshot()), log.manifest().sealed[0].id);
    write(&mut log, [ask_for(Some(Vec::new())), ask_for(None)]);
    log.drop_dead_files().unwrap();

    log.housekeeper.finish(&mut log.log, measuring.run(&job::Cancel::default()));
    while log.housekeep(false) {}

    drop(log);
    assert_eq!(contents_of(&disk).messages.len(), 127);
}
