//! Giving room back, running out of it, and what the store asks of the disk.

use std::io;

use super::*;

/// Writes a frame and does the housekeeping, as a busy store does.
fn churn(log: &mut Log, ops: impl IntoIterator<Item = Op>) {
    assert!(write(log, ops));
    while log.housekeep(false) {}
}

#[test]
fn forgotten_messages_do_not_pin_the_log() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), create(2)]);
    for seq in 0..2000 {
        let forgotten = (seq % 20 == 0).then(|| enqueue(2, seq, "forgotten"));
        churn(&mut log, [enqueue(1, seq, vec![0; 3000]), remove(1, seq, seq)].into_iter().chain(forgotten));
        assert!(log.log_bytes() < 6 * SIZES.segment_bytes);
    }
    while log.housekeep(true) {}
    assert!(log.log_bytes() < SIZES.segment_bytes && disk.files().len() < 12);
    drop(log);
    assert_eq!(contents_of(&disk).seqs(2), (0..2000).step_by(20).collect::<Vec<u64>>());
}

#[test]
fn a_consumer_that_keeps_up_causes_no_read() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    let reads = disk.reads();
    (10..2000).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 3000]), remove(1, 0, seq - 5)]));
    assert_eq!(disk.reads(), reads);
    assert!(log.log_bytes() < 3 * SIZES.segment_bytes);
}

#[test]
fn batches_that_arrive_together_share_one_sync_and_removals_ask_for_none() {
    let (disk, mut log) = fresh_log();
    let syncs = disk.syncs();
    log.apply(&mut Batch { ops: vec![create(1)], shares: vec![] });
    (1..50).for_each(|seq| log.apply(&mut Batch { ops: vec![enqueue(1, seq, "m")], shares: vec![] }));
    assert!(log.is_urgent() && write(&mut log, []) && write(&mut log, [Op::Barrier]));
    assert_eq!(disk.syncs(), syncs + 1);
    log.apply(&mut Batch { ops: vec![remove(1, 1, 9)], shares: vec![] });
    assert!(!log.is_urgent());
}

#[test]
fn an_idle_store_stops_writing() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), enqueue(1, 1, vec![0; 50_000]), enqueue(1, 2, "kept"), remove(1, 1, 1)]);
    let mut idle = || {
        log.go_idle();
        assert!((0..100).any(|_| !log.housekeep(true)));
        disk.syncs()
    };
    assert_eq!(idle(), idle());
}

#[test]
fn a_full_disk_fails_confirms_but_keeps_messages_readable_until_there_is_room() {
    let (disk, mut log) = fresh_log();
    assert!(write(&mut log, [create(1), enqueue(1, 1, "acked later")]));
    disk.leave_free(Some(0));
    assert!(write(&mut log, [enqueue(1, 2, "fits in the reserve")]));
    assert_eq!(log.health(), Health::LowOnSpace);
    assert!(!write(&mut log, [enqueue(1, 3, vec![3; 100_000]), remove(1, 1, 1)]));
    log.poll();
    assert!(!write(&mut log, [Op::Barrier]));
    assert_eq!(log.read(1, 0, 9, usize::MAX).unwrap().entries.len(), 2);

    disk.leave_free(None);
    log.poll();
    assert_eq!(log.health(), Health::Good);
    drop(log);
    disk.cut_power();
    assert_eq!(contents_of(&disk).seqs(1), [2, 3]);
}

#[test]
fn draining_frees_a_disk_that_stays_full() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    (1..50).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 30_000])]));
    disk.leave_free(Some(0));
    assert!((50..99).any(|seq| !write(&mut log, [enqueue(1, seq, "uses up the reserve")])));
    assert!(!write(&mut log, [enqueue(1, 99, vec![0; 200_000])]));

    write(&mut log, [remove(1, 1, 99)]);
    log.poll();
    assert_eq!(log.health(), Health::Good);
    assert!(write(&mut log, [enqueue(1, 100, vec![0; 200_000])]));
}

/// A backlog of the seqs 1 to 49 in scope 1, on a disk with nothing left but the last of the reserve.
fn stalled_backlog() -> (FakeDisk, Log) {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), create(2)]);
    (1..50).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 30_000])]));
    disk.leave_free(Some(0));
    assert!((0..99).any(|key| !write(&mut log, [Op::Put { scope: 1, key: vec![key], value: vec![] }])));
    (disk, log)
}

#[test]
fn a_live_message_that_waits_for_room_does_not_keep_a_drained_disk_full() {
    let (disk, mut log) = stalled_backlog();
    assert!(!write(&mut log, [enqueue(2, 1, "a dead letter"), remove(1, 1, 49)]));

    log.poll();

    assert!(write(&mut log, [enqueue(1, 100, vec![0; 200_000])]));
    drop(log);
    disk.cut_power();
    let contents = contents_of(&disk);
    assert_eq!((contents.seqs(1), contents.seqs(2)), (vec![100], vec![1]));
}

#[test]
fn the_last_of_the_reserve_waits_until_it_can_free_something() {
    let (disk, mut log) = stalled_backlog();
    for seq in 1..50 {
        // Whatever filled the disk takes what a look has freed, unless that is the way out.
        log.poll();
        if log.fault().is_none() {
            return assert!(seq > 2 && log.log_bytes() < 48 * 32_768, "{seq}");
        }
        disk.leave_free(Some(0));
        write(&mut log, [remove(1, seq, seq)]);
    }
    panic!("the store never came back");
}

#[test]
fn entries_that_came_and_went_during_a_stall_do_not_keep_a_drained_disk_full() {
    let (_, mut log) = stalled_backlog();
    for key in (0..2000_u32).map(|number| number.to_be_bytes().to_vec()) {
        let put = Op::Put { scope: 1, key: key.clone(), value: vec![0; 16] };
        assert!(!write(&mut log, [put, Op::Delete { scope: 1, key }]));
    }
    assert!(!write(&mut log, [remove(1, 1, 49)]));

    log.poll();

    assert!(write(&mut log, [enqueue(1, 100, vec![0; 200_000])]));
}

#[test]
fn a_stalled_store_measures_its_entries_only_when_they_have_changed() {
    let (disk, mut log) = fresh_log();
    let put = |key| Op::Put { scope: 1, key: vec![key], value: vec![0; 40_000] };
    churn(&mut log, [create(1), put(0)]);
    disk.leave_free(Some(0));
    assert!(!write(&mut log, [put(1)]));
    let mut reads_of_poll = |ops: Vec<Op>| {
        let before = disk.reads();
        write(&mut log, ops);
        log.poll();
        disk.reads() - before
    };
    assert_eq!([vec![], vec![], vec![put(2)]].map(|ops| reads_of_poll(ops) > 0), [true, false, true]);
}

#[test]
fn a_confirm_that_waits_as_a_stall_ends_is_urgent() {
    let (_, mut log) = stalled_backlog();
    let mut receipt = Receipt::default();
    log.apply(&mut Batch { ops: vec![remove(1, 1, 49)], shares: vec![receipt.share()] });

    log.poll();

    assert!(log.is_urgent());
    log.flush();
    assert!(!receipt.try_take().unwrap().failed);
}

#[test]
fn housekeeping_that_frees_nothing_leaves_the_last_of_the_reserve() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    (1..50).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 30_000])]));
    assert!(write(&mut log, [enqueue(1, 50, vec![0; 70_000])]));
    // Whatever filled the disk takes all that is given up.
    for _ in 0..4 {
        disk.leave_free(Some(0));
        log.housekeep(false);
        log.poll();
    }
    disk.leave_free(Some(0));
    assert!(!write(&mut log, [remove(1, 1, 50)]));

    log.poll();

    assert!(write(&mut log, [enqueue(1, 100, vec![0; 200_000])]));
}

#[test]
fn no_frame_takes_the_last_of_the_reserve_from_the_job_that_needs_it() {
    for waiting_frames in [0, 8] {
        let (disk, mut log) = fresh_log();
        churn(&mut log, [create(1), create(2)]);
        (1..4).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 70_000]), enqueue(2, seq, "kept")]));
        assert!(write(&mut log, [remove(1, 1, 3)]));
        log.housekeeper.wake();
        let job = log.housekeeper.next_job(&mut log.log, true).unwrap();
        log.release_reserve_for_frames();
        disk.leave_free(Some(0));
        log.housekeeper.finish(&mut log.log, job.run(&Default::default()));

        for key in 0..waiting_frames {
            write(&mut log, [Op::Put { scope: 1, key: vec![key], value: vec![] }]);
        }
        log.housekeep(false);
        log.poll();

        assert!(write(&mut log, [enqueue(1, 100, vec![0; 100_000])]), "{waiting_frames}");
        drop(log);
        assert_eq!(contents_of(&disk).seqs(2), [1, 2, 3]);
    }
}

#[test]
fn a_stalled_store_finds_the_garbage_that_its_estimates_hide() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    for first in [0, 20, 40] {
        let small = (first + 1..first + 20).map(|seq| enqueue(1, seq, "small"));
        churn(&mut log, small.chain([enqueue(1, first + 20, vec![0; 70_000])]));
    }
    disk.leave_free(Some(0));
    assert!((0..99).any(|key| !write(&mut log, [Op::Put { scope: 1, key: vec![key], value: vec![] }])));
    assert!(!write(&mut log, [20, 40, 60].map(|seq| remove(1, seq, seq))));

    (0..10).for_each(|_| log.poll());

    assert!(write(&mut log, [enqueue(1, 100, vec![0; 20_000])]));
    drop(log);
    assert_eq!(contents_of(&disk).seqs(1).len(), 58);
}

#[test]
fn the_reserve_grows_and_shrinks_with_the_index() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    // Each message is an extent, and a quarter of those take more than the least reserve.
    (0..1000).for_each(|number| churn(&mut log, [enqueue(1, number << 8, vec![0; 3000])]));
    disk.leave_free(Some(0));
    assert!(!write(&mut log, [Op::Put { scope: 1, key: vec![], value: vec![0; 20_000] }]));
    assert!(!write(&mut log, [remove(1, 0, 300 << 8)]));

    log.poll();

    assert!(write(&mut log, [remove(1, 0, 1000 << 8), Op::Delete { scope: 1, key: vec![] }]));
    while log.housekeep(true) {}
    assert!(log.space().free_and_reserved_bytes() - log.space().free_bytes() <= 2 * SIZES.reserve_bytes);
}

#[test]
fn a_segment_of_mixed_sizes_is_measured_before_it_is_copied() {
    let (disk, mut log) = fresh_log();
    let small = (1..20).map(|seq| enqueue(1, seq, "small"));
    churn(&mut log, [create(1), enqueue(1, 0, vec![0; 70_000])].into_iter().chain(small));
    churn(&mut log, [remove(1, 1, 19)]);
    while log.housekeep(true) {}
    assert!(disk.files().contains_key("0000000001-000000.log"));
}

#[test]
fn a_copy_that_finds_no_room_does_not_hold_up_a_checkpoint() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), create(2), enqueue(1, 1, vec![0; 30_000]), enqueue(2, 1, vec![0; 40_000])]);
    assert!(write(&mut log, [remove(2, 1, 1), enqueue(2, 2, vec![0; 70_000]), remove(2, 2, 2)]));
    let before = log.log_bytes();
    // The room goes each time after the planner has seen it.
    for _ in 0..4 {
        disk.leave_free(None);
        log.poll();
        log.release_reserve();
        disk.leave_free(Some(20_000));
        log.housekeep(true);
    }
    assert!(log.log_bytes() < before - 60_000);
}

#[test]
fn a_stop_on_a_full_disk_spends_the_reserve_on_the_acks() {
    let (disk, mut log) = stalled_backlog();
    assert!(!write(&mut log, [remove(1, 1, 1)]));
    log.close().unwrap();
    assert_eq!(contents_of(&disk).seqs(1)[0], 2);
}

#[test]
fn a_store_opens_on_a_full_disk() {
    let (disk, mut log) = fresh_log();
    assert!(write(&mut log, [create(1), enqueue(1, 1, "m")]));
    log.close().unwrap();
    disk.leave_free(Some(0));
    assert_eq!(contents_of(&disk).seqs(1), [1]);
}

#[test]
fn a_failed_sync_stops_the_store_for_good() {
    let (disk, mut log) = fresh_log();
    disk.fail_next_sync(io::ErrorKind::InvalidData);
    assert!(!write(&mut log, [create(1), enqueue(1, 1, "m")]));
    log.poll();
    assert!(!write(&mut log, [Op::Barrier]));
    assert_eq!((log.health(), log.read(1, 0, 9, 1).unwrap().entries.len()), (Health::Stopped, 1));
    assert!(log.close().unwrap_err().to_string().starts_with("cannot sync"));
}

#[test]
fn the_thread_reports_low_space_and_recovers_by_itself() {
    let disk = FakeDisk::new(0, 8 << 20);
    let (tell, told) = mpsc::channel();
    let on_health = Box::new(move |health| _ = tell.send(health));
    let (store, _) = Store::open_on(Arc::new(disk), Options { on_health, ..Options::default() }).unwrap();
    assert!(commit(&store, [create(1)]));
    assert!(
        (1..100)
            .any(|seq| commit(&store, [enqueue(1, seq, vec![0; 100_000])]) && store.health() != Health::Good)
    );
    assert_eq!(told.recv().unwrap(), Health::LowOnSpace);

    store.submit(&mut Batch { ops: vec![remove(1, 0, 100)], shares: vec![] });
    assert_eq!(told.recv().unwrap(), Health::Good);
    assert!(store.usage().free_bytes > store.usage().free_limit);
}

#[test]
fn a_store_that_opens_low_on_space_says_so_before_its_thread_has_run() {
    let gate = Arc::new(std::sync::Barrier::new(2));
    let held = Arc::clone(&gate);
    let options = Options {
        free_disk_limit: Some(u64::MAX),
        spawn: Arc::new(move |_, run| {
            let held = Arc::clone(&held);
            std::thread::Builder::new().spawn(move || {
                held.wait();
                run();
            })
        }),
        ..Options::default()
    };
    let (store, _) = Store::open_on(Arc::new(FakeDisk::new(0, 1 << 30)), options).unwrap();

    let health = store.health();

    gate.wait();
    assert_eq!(health, Health::LowOnSpace);
}

#[test]
fn nothing_is_given_up_for_a_removal_that_is_not_written() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), enqueue(1, 1, vec![0; 70_000])]);
    let before = disk.files();
    log.apply(&mut Batch { ops: vec![remove(1, 1, 1)], shares: vec![] });
    assert!(!log.housekeep(true) && disk.files() == before);
}

#[test]
fn compaction_leaves_segments_that_are_mostly_live_and_takes_those_between_them() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1)]);
    (0..5).for_each(|segment| churn(&mut log, (0..10).map(|n| enqueue(1, segment * 10 + n, vec![0; 6600]))));
    let names = || disk.files().into_keys().filter(|name| name.ends_with(".log")).collect::<Vec<_>>();
    let before = names();

    churn(&mut log, [remove(1, 0, 8), remove(1, 10, 12), remove(1, 20, 28), remove(1, 30, 38)]);
    while log.housekeep(true) {}

    let after = names();
    assert_eq!(
        before[..5].iter().map(|name| after.contains(name)).collect::<Vec<_>>(),
        [false, true, false, false, true]
    );
    assert_eq!(after.iter().filter(|name| name.ends_with("-000001.log")).count(), 2);
}

#[test]
fn a_store_that_is_low_on_space_does_housekeeping_while_it_is_busy() {
    let (disk, mut log) = fresh_log();
    churn(&mut log, [create(1), enqueue(1, 1, vec![0; 20_000]), remove(1, 1, 1)]);
    assert!(log.log_bytes() > 20_000);
    disk.leave_free(Some(SIZES.free_limit - 1));
    churn(&mut log, [create(2)]);
    assert!(log.log_bytes() < 20_000);
}

/// Small writes that never pause for long enough to count as idle.
fn trickle(log: &mut Log) {
    for _ in 0..12 {
        churn(log, [Op::Barrier]);
        log.poll();
    }
}

#[test]
fn room_comes_back_without_waiting_for_quiet() {
    let (_, mut log) = fresh_log();
    churn(&mut log, [create(1), create(2)]);
    (0..2).for_each(|seq| churn(&mut log, [enqueue(1, seq, vec![0; 70_000]), enqueue(2, seq, "kept")]));
    churn(&mut log, [remove(1, 0, 9)]);
    trickle(&mut log);
    assert!(log.log_bytes() < 20_000);
}

#[test]
fn room_comes_back_when_large_messages_go_and_small_ones_between_them_stay() {
    let (_, mut log) = fresh_log();
    let small = (1..20).map(|seq| enqueue(1, seq, "small"));
    churn(&mut log, [create(1), enqueue(1, 0, vec![0; 70_000])].into_iter().chain(small));
    churn(&mut log, [remove(1, 0, 0)]);
    trickle(&mut log);
    assert!(log.log_bytes() < 20_000);
}

/// Scopes 1 to 40 share the messages 0 to 9, which fill a segment.
fn fanned_out() -> (FakeDisk, Log) {
    let (disk, mut log) = fresh_log();
    let copies = |seq| {
        (1..=40)
            .zip(std::iter::repeat(Message::from(vec![0; 10_000])))
            .map(move |(scope, it)| enqueue(scope, seq, it))
    };
    churn(&mut log, (1..=40).map(create).chain((0..10).flat_map(copies)));
    (disk, log)
}

#[test]
fn compaction_copies_a_shared_body_once() {
    let (disk, mut log) = fanned_out();
    churn(&mut log, [remove(1, 0, 9)].into_iter().chain((2..=40).map(|scope| remove(scope, 0, 8))));
    trickle(&mut log);
    assert!(log.log_bytes() < 40_000);
    drop(log);
    assert_eq!(contents_of(&disk).messages.len(), 39);
}

#[test]
fn a_segment_is_not_copied_while_other_scopes_share_its_bodies() {
    let (disk, mut log) = fanned_out();
    churn(&mut log, [remove(1, 0, 9)]);
    trickle(&mut log);
    assert!(disk.files().contains_key("0000000001-000000.log"));
}
