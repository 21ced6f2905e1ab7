//! The sizes and counts by which the store decides, against what they stand for.

use super::*;
use crate::message::Head;
use crate::store::disk::{DiskFile, Volume};
use crate::store::manifest::FileId;
use crate::store::record::{ChecksumSeed, Content, Enqueue, Link, Record};

const MIB: u64 = 1 << 20;

fn put(key: u8, bytes: usize) -> Op {
    Op::Put { scope: 1, key: vec![key; 50], value: vec![0; bytes] }
}

fn bytes_of(disk: &FakeDisk, ending: &str) -> u64 {
    disk.files().iter().filter(|(name, _)| name.ends_with(ending)).map(|(_, bytes)| bytes.len() as u64).sum()
}

#[test]
fn sizes_follow_the_volume() {
    let sizes = |total_bytes| {
        let sizes = Sizes::for_volume(Some(Volume { total_bytes, free_bytes: 0 }), None, u64::MAX);
        [sizes.free_limit, sizes.segment_bytes, sizes.reserve_bytes]
    };
    assert_eq!(sizes(MIB), [MIB / 8, MIB / 4, MIB / 32]);
    assert_eq!(sizes(256 * MIB), [32 * MIB, 16 * MIB, 8 * MIB]);
    assert_eq!([sizes(1 << 40), sizes(0)], [[256 * MIB, 64 * MIB, 16 * MIB]; 2]);
}

#[test]
fn a_message_is_counted_at_the_size_of_its_record() {
    let head = Head { exchange: b"events", key: Some(b"order.paid"), properties: &[0x10, 0, 2] };
    let (content, mut record) = (Content::Own(head, b"a body"), Vec::new());
    let entry =
        Enqueue { scope: 1, link: Link { seq: 1, back: 0 }, meta: 0, durable: true, group: None, content };
    Record::Enqueue(entry).encode(ChecksumSeed { salt: 0, file: FileId(1) }, 0, &mut record);
    assert_eq!(content.bytes() as usize, record.len());
}

#[test]
fn what_waits_is_weighed_by_its_bytes() {
    let ops = [put(0, 950), Op::Delete { scope: 1, key: vec![0; 1000] }, enqueue(1, 1, vec![0; 1000])];
    assert!(ops.iter().all(|op| (1000..1100).contains(&op.payload_bytes())));
}

#[test]
fn the_size_of_a_checkpoint_is_foreseen() {
    let (disk, mut log) = fresh_log();
    let empty = log.state().checkpoint_bytes();
    write(&mut log, (1..400).map(create).chain((0..200).flat_map(|key| [put(key, 900), put(key, 100)])));
    write(&mut log, (100..200).map(|key| Op::Delete { scope: 1, key: vec![key; 50] }));
    write(&mut log, (1..400).map(|scope| enqueue(scope, 1, "m")));
    while log.housekeep(true) {}

    let (foreseen, written) = (log.state().checkpoint_bytes(), bytes_of(&disk, ".checkpoint"));
    assert!(
        (written / 3..=written).contains(&foreseen) && (90_000..100_000).contains(&foreseen),
        "{foreseen} {written}"
    );
    assert_eq!(log.log_bytes(), written + bytes_of(&disk, ".log"));
    write(&mut log, (1..400).map(|scope| Op::Drop { scope }));
    assert_eq!(log.state().checkpoint_bytes(), empty);
}

#[test]
fn a_persistent_message_or_a_waiting_share_is_urgent_by_itself() {
    let receipt = Receipt::default();
    for (ops, shares) in [(vec![enqueue(1, 1, "m")], vec![]), (vec![], vec![receipt.share()])] {
        let (_, mut log) = fresh_log();
        write(&mut log, [create(1)]);
        log.apply(&mut Batch { ops, shares });
        assert!(log.is_urgent());
    }
}

#[test]
fn only_a_removal_that_names_a_message_uses_up_its_seq() {
    let (_, mut log) = fresh_log();
    write(&mut log, [create(1), remove(1, 0, 3 << 56 | 70), remove(1, 0, u64::MAX)]);
    assert_eq!(log.state().next_ids().next_seq, 71);
}

#[test]
fn a_page_takes_few_reads_and_ends_at_its_size() {
    let (disk, mut log) = fresh_log();
    write(&mut log, [create(1)].into_iter().chain((0..200).map(|seq| enqueue(1, seq, vec![0; 904]))));
    let reads = disk.reads();

    let pages = [99_500, 100_000].map(|bytes| log.read(1, 0, 999, bytes).unwrap());

    assert_eq!(pages.map(|page| (page.entries.len(), page.next)), [(100, Some(100)); 2]);
    assert!(disk.reads() - reads <= 4);
}

#[test]
fn a_body_is_shared_with_the_messages_near_it_and_then_let_go() {
    let (_, mut log) = fresh_log();
    let body = vec![0; 50_000].into();
    let shared = Message::from(bytes::Bytes::from_owner(Arc::clone(&body)));
    let others = (2..9).map(|seq| enqueue(1, seq, vec![0; 100]));
    write(
        &mut log,
        [create(1), enqueue(1, 1, shared.clone())].into_iter().chain(others).chain([enqueue(1, 9, shared)]),
    );
    assert!(log.log_bytes() < 60_000);

    write(&mut log, (10..25).map(|seq| enqueue(1, seq, vec![0; 100_000])));

    assert_eq!(Arc::strong_count(&body), 1);
}

#[test]
fn a_real_file_is_sized_as_asked_and_a_sync_reaches_the_system() {
    let dir = tempfile::tempdir().unwrap();
    let disk = real_disk(&dir.path().join("a/b")).unwrap();
    let file = disk.create("file").unwrap();
    assert_eq!(file.allocate(65_536).and_then(|()| file.size()).unwrap(), 65_536);
    assert_eq!(file.truncate(9).and_then(|()| file.size()).unwrap(), 9);

    std::fs::remove_dir_all(dir.path().join("a")).unwrap();

    assert!(disk.sync_parents().is_err());
    let pipe = std::fs::File::from(std::os::fd::OwnedFd::from(std::io::pipe().unwrap().1));
    assert!(DiskFile::sync(&pipe).is_err());
}
