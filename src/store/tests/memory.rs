//! What the store holds in memory, what it counts once, and the steps that must stay short.

use std::num::NonZeroU64;

use super::*;
use crate::store::job::Cancel;
use crate::sync::Meter;

fn put(key: u32) -> Op {
    Op::Put { scope: 1, key: key.to_be_bytes().into(), value: vec![0; 8] }
}

#[test]
fn entries_are_not_held_in_memory_while_running_or_after_a_start() {
    let disk = FakeDisk::new(0, 1 << 30);
    let sizes = Sizes { max_changes_bytes: 100_000, ..SIZES };
    let (mut log, _) = Log::open(&disk, sizes).unwrap();
    write(&mut log, [create(1)]);
    for first in (0..10_000).step_by(500) {
        write(&mut log, (first..first + 500).map(put));
        assert!((30_000..200_000).contains(&log.state().memory_bytes()));
        while log.housekeep(false) {}
    }
    drop(log);

    let (log, opened) = Log::open(&disk, sizes).unwrap();
    assert!(log.state().memory_bytes() < 110_000);
    assert_eq!(Contents::of(opened).scopes[&1].len(), 10_000);
}

#[test]
fn long_and_short_values_keep_their_keys_and_are_counted() {
    let (disk, mut log) = fresh_log();
    let entry = |key: u8, bytes: usize| (vec![key], vec![key; bytes]);
    let puts = [entry(1, 3000), entry(2, 5), entry(3, 2000), entry(1, 7), entry(2, 4000), entry(4, 1024)];
    let puts = puts.map(|(key, value)| Op::Put { scope: 1, key, value });

    write(&mut log, [create(1)].into_iter().chain(puts).chain([Op::Delete { scope: 1, key: vec![3] }]));

    assert!(log.state().memory_bytes() > 10_000);
    let expected = [entry(1, 7), entry(2, 4000), entry(4, 1024)];
    assert_eq!(Contents::of(log.contents()).scopes[&1], expected);
    drop(log);
    assert_eq!(contents_of(&disk).scopes[&1], expected);
}

#[test]
fn a_range_of_entries_goes_with_one_record_and_later_puts_stay() {
    let (disk, mut log) = fresh_log();
    write(&mut log, [create(1)].into_iter().chain((0..5000).map(put)));
    while log.housekeep(false) {}
    let range =
        Op::DeleteRange { scope: 1, first: 1_u32.to_be_bytes().into(), last: 4998_u32.to_be_bytes().into() };

    log.apply(&mut Batch { ops: vec![put(7), range, put(9)], shares: vec![] });

    assert!(log.buffered_bytes() < 200 && write(&mut log, []));
    drop(log);
    let keys: Vec<_> = contents_of(&disk).scopes[&1].iter().map(|(key, _)| key.clone()).collect();
    assert_eq!(keys, [0_u32, 9, 4999].map(u32::to_be_bytes));
}

#[test]
fn the_index_is_on_the_meter_until_its_messages_go() {
    let meter = Meter::new(u64::MAX, || ());
    let options = Options { meter: Arc::clone(&meter), ..Options::default() };
    let (store, _) = Store::open_on(Arc::new(FakeDisk::new(0, 1 << 30)), options).unwrap();
    // A batch is confirmed just before the meter hears of it.
    let used_after = |ops: Vec<Op>| {
        assert!(commit(&store, ops) && commit(&store, [Op::Barrier]));
        meter.used()
    };
    assert!(
        used_after((1..1000).flat_map(|scope| [create(scope), enqueue(scope, 1, "m")]).collect()) > 300_000
    );
    assert!(used_after((1..1000).map(|scope| Op::Drop { scope }).collect()) < 1000);
}

#[test]
fn the_backlog_counts_every_copy_and_a_shared_body_once() {
    let weight = |bytes: usize| {
        let message = Message::from(vec![0; bytes]);
        Batch { ops: (0..1000).map(|scope| enqueue(scope, 1, message.clone())).collect(), shares: vec![] }
            .weight()
    };
    assert!(weight(1) >= 1000 * size_of::<Op>());
    assert!((4_000_000..4_300_000).contains(&weight(4_000_000)));
}

#[test]
fn large_bodies_that_go_to_many_scopes_together_are_written_once() {
    let (_, mut log) = fresh_log();
    let messages: Vec<_> = (0..4).map(|_| Message::from(vec![0; 600_000])).collect();
    let copies = |scope| (0..4).zip(messages.clone()).map(move |(seq, message)| enqueue(scope, seq, message));
    write(&mut log, (1..9).flat_map(|scope| [create(scope)].into_iter().chain(copies(scope))));
    assert!(log.log_bytes() < 2_500_000);
}

#[test]
fn a_shared_body_is_read_back_once_and_held_once() {
    let disk = FakeDisk::new(0, 1 << 30);
    let (store, _) = Store::open_on(Arc::new(disk.clone()), Options::default()).unwrap();
    let message = Message::from(vec![7; 1_000_000]);
    assert!(commit(&store, (1..=50).flat_map(|scope| [create(scope), enqueue(scope, 1, message.clone())])));
    let before = disk.read_bytes();

    let pages: Vec<_> = (1..=50).map(|scope| read(&store, scope, 0, 9, 1).unwrap()).collect();

    let body = |page: &Page| page.entries[0].message.body().as_ptr();
    assert!(pages.iter().all(|page| body(page) == body(&pages[0])));
    assert!(pages[49].entries[0].message.body() == message.body() && disk.read_bytes() - before < 1_300_000);
}

#[test]
fn a_large_transaction_is_spread_over_frames_and_any_other_batch_is_not() {
    for (group, is_spread) in [(NonZeroU64::new(9), true), (None, false)] {
        let (_, mut log) = fresh_log();
        write(&mut log, [create(1)]);
        let op =
            |seq| Op::Enqueue { scope: 1, seq, meta: 0, message: vec![0; 1000].into(), durable: true, group };
        let mut batch = Application::new(Batch { ops: (0..100).map(op).collect(), shares: vec![] });
        assert_eq!(!log.log.apply(&mut batch), is_spread);
        assert_eq!(log.buffered_bytes() < 2 * SIZES.frame_bytes, is_spread);
    }
}

#[test]
fn a_read_whose_reply_is_stuck_holds_up_no_confirm() {
    let (store, _) = Store::open_on(Arc::new(FakeDisk::new(0, 1 << 30)), Options::default()).unwrap();
    let (release, released) = mpsc::channel();
    let reply = Box::new(move |_| released.recv().unwrap());
    store.read(Read { scope: 0, first: 0, last: 0, max_bytes: 1, reply });

    assert!(commit(&store, [create(1)]) && commit(&store, [enqueue(1, 1, "m")]));

    release.send(()).unwrap();
}

#[test]
fn batches_are_confirmed_while_a_checkpoint_and_its_compaction_are_under_way() {
    let (disk, mut log) = fresh_log();
    let kept = [create(2), enqueue(2, 1, "acked meanwhile"), enqueue(2, 2, "kept")];
    write(&mut log, [create(1), enqueue(1, 1, vec![0; 70_000]), remove(1, 1, 1)].into_iter().chain(kept));
    let job = log.housekeeper.next_job(&mut log.log, true).unwrap();

    assert!(write(&mut log, [remove(2, 1, 1), enqueue(2, 3, "new"), put(1)]));
    log.housekeeper.finish(&mut log.log, job.run(&Cancel::default()));
    while log.housekeep(false) {}

    assert!(log.log_bytes() < 20_000 && log.read(2, 0, 9, usize::MAX).unwrap().entries.len() == 2);
    drop(log);
    let contents = contents_of(&disk);
    assert_eq!((contents.seqs(2), contents.scopes[&1].len()), (vec![2, 3], 1));
}
