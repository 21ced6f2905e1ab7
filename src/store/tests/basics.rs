//! What each op means, at run time and after a restart.

use std::num::NonZeroU64;

use tempfile::tempdir;

use super::*;
use crate::error::ErrorKind;
use crate::message::Head;

#[test]
fn scopes_entries_and_messages_survive_a_restart() {
    let dir = tempdir().unwrap();
    let head = Head { exchange: b"logs", key: Some(b"a.b"), properties: b"\x90\x00\x01t\x02" };
    let put = |scope, key: &str, value: &str| Op::Put { scope, key: key.into(), value: value.into() };
    let store = open(dir.path());
    assert!(commit(&store, [create(1), create(2), put(0, "user", "x"), put(1, "a", "1"), put(1, "b", "2")]));
    assert!(commit(&store, [enqueue(1, 5, Message::copied(head, b"five")), enqueue(1, 9, "nine")]));
    assert!(commit(&store, [enqueue(2, 70, "gone"), put(2, "a", "1"), Op::Drop { scope: 2 }]));
    assert!(commit(&store, [put(1, "a", "3"), Op::Delete { scope: 1, key: "b".into() }, put(2, "late", "")]));
    store.submit(&mut Batch { ops: vec![remove(1, 6, 20)], shares: vec![] });
    store.close().unwrap();

    let (_store, opened) = Store::open(dir.path(), Options::default()).unwrap();
    assert_eq!((opened.clean, opened.next_id, opened.next_seq), (true, 3, 71));
    let contents = Contents::of(opened);
    let entry = |key: &str, value: &str| vec![(key.into(), value.into())];
    assert_eq!(contents.scopes, BTreeMap::from([(0, entry("user", "x")), (1, entry("a", "3"))]));
    let [(1, Stored { seq: 5, meta, message })] = &contents.messages[..] else { panic!() };
    assert_eq!((*meta, message.head(), message.body()), (!5 & !ROW_FLAG, head, &b"five"[..]));
}

#[test]
fn what_is_only_paged_can_be_read_but_is_never_recovered() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    let paged = Op::Enqueue { scope: 1, seq: 2, meta: 0, message: "b".into(), durable: false, group: None };
    let ops = vec![create(1), enqueue(1, 1, "a"), paged, enqueue(1, 3, "c")];
    store.submit(&mut Batch { ops, shares: vec![] });
    assert!(commit(&store, [Op::Create { scope: 2, durable: false }, enqueue(2, 1, "d")]));
    assert_eq!((live_seqs(&store, 1), live_seqs(&store, 2)), (vec![1, 2, 3], vec![1]));
    drop(store);

    let contents = Contents::of_folder(dir.path());
    assert_eq!((contents.scopes.len(), contents.seqs(1), contents.seqs(2)), (2, vec![1, 3], vec![]));
}

#[test]
fn a_group_without_its_commit_is_live_until_the_restart() {
    let dir = tempdir().unwrap();
    let member = |seq, group| Op::Enqueue {
        scope: 1,
        seq,
        meta: 0,
        message: "m".into(),
        durable: true,
        group: NonZeroU64::new(group),
    };
    let store = open(dir.path());
    assert!(commit(&store, [create(1), member(1, 7), member(2, 8), member(3, 7), remove(1, 1, 1)]));
    assert!(commit(&store, [Op::Commit { group: NonZeroU64::new(7).unwrap() }]));
    assert_eq!(live_seqs(&store, 1), [2, 3]);
    drop(store);

    let (_store, opened) = Store::open(dir.path(), Options::default()).unwrap();
    assert_eq!((opened.next_id, Contents::of(opened).seqs(1)), (9, vec![3]));
}

#[test]
fn pages_cover_a_range_once_and_in_order() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    let both =
        |seq: u64| [enqueue(1, seq * 3, vec![seq as u8; 900]), enqueue(1, 1 << 56 | seq, "other band")];
    assert!(commit(&store, [create(1)].into_iter().chain((0..1000).flat_map(both))));
    assert!(commit(&store, [remove(1, 30, 1500)]));

    let (mut seqs, mut next) = (Vec::new(), Some(4));
    while let Some(first) = next {
        let page = read(&store, 1, first, 2900, 20_000).unwrap();
        assert!((1..25).contains(&page.entries.len()));
        assert!(page.entries.iter().all(|stored| stored.message.body() == [(stored.seq / 3) as u8; 900]));
        seqs.extend(page.entries.iter().map(|stored| stored.seq));
        next = page.next;
    }
    assert_eq!(seqs, (6..30).step_by(3).chain((1503..2900).step_by(3)).collect::<Vec<u64>>());
    assert_eq!(read(&store, 1, 0, u64::MAX, 0).unwrap().entries.len(), 1);
    assert!(read(&store, 9, 0, u64::MAX, 100).unwrap().entries.is_empty());
}

#[test]
fn a_body_is_written_once_however_many_queues_get_it() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    let message = Message::from(vec![7; 1_000_000]);
    assert!(commit(&store, (1..=20).flat_map(|scope| [create(scope), enqueue(scope, 1, message.clone())])));
    assert!(commit(&store, [remove(1, 1, 1)]));
    store.close().unwrap();
    assert!(store.usage().log_bytes < 1_100_000);

    let contents = Contents::of_folder(dir.path());
    assert_eq!(contents.messages.len(), 19);
    assert!(contents.messages.iter().all(|(_, stored)| stored.message.body() == message.body()));
}

#[test]
fn a_message_out_of_order_fails_its_batch() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    assert!(commit(&store, [create(1), enqueue(1, 5, "a"), remove(1, 5, 5)]));
    assert!(!commit(&store, [enqueue(1, 5, "again")]));
    assert!(commit(&store, [enqueue(1, 6, "b")]));
}

#[test]
fn a_closed_store_fails_batches_and_answers_reads() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    store.close().unwrap();
    store.close().unwrap();
    assert!(!commit(&store, [Op::Barrier]));
    assert_eq!(read(&store, 0, 0, 0, 1).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(store.backlog_bytes(), 0);
}

#[test]
fn a_store_can_be_dropped_on_its_own_thread() {
    let dir = tempdir().unwrap();
    let store = Arc::new(open(dir.path()));
    let (hand_over, handed) = mpsc::channel::<Arc<Store>>();
    let (tell, told) = mpsc::channel();
    let reply = Box::new(move |_| {
        drop(handed.recv().unwrap());
        tell.send(()).unwrap();
    });
    store.read(Read { scope: 0, first: 0, last: 0, max_bytes: 1, reply });
    hand_over.send(store).unwrap();
    told.recv().unwrap();
}
