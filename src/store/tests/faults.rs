//! Faults that pass, which must stop nothing, and the locks on a folder.

use std::fs::File;

use rustix::io::Errno;
use tempfile::tempdir;

use super::*;
use crate::error::ErrorKind;
use crate::store::real_disk::allocate_by_writing;

fn store_with_a_message() -> (FakeDisk, Store) {
    let disk = FakeDisk::new(0, 1 << 30);
    let (store, _) = Store::open_on(Arc::new(disk.clone()), Options::default()).unwrap();
    assert!(commit(&store, [create(1), enqueue(1, 1, "m")]));
    (disk, store)
}

#[test]
fn a_read_that_fails_is_tried_again() {
    let (disk, store) = store_with_a_message();
    disk.fail_reads(3);
    assert_eq!(live_seqs(&store, 1), [1]);
}

#[test]
fn a_read_that_keeps_failing_holds_up_no_confirm_and_is_answered_at_the_close() {
    let (disk, store) = store_with_a_message();
    disk.fail_reads(u64::MAX);
    let (sender, answers) = mpsc::channel();
    let request = || {
        let sender = sender.clone();
        let reply = Box::new(move |page: Result<Page, Error>| sender.send(page.unwrap_err().kind()).unwrap());
        Read { scope: 1, first: 0, last: 9, max_bytes: 1, reply }
    };
    store.read(request());
    store.try_read(request());

    assert!(commit(&store, [enqueue(1, 2, "m")]));
    assert_eq!(answers.recv().unwrap(), ErrorKind::Io);
    store.close().unwrap();
    assert_eq!(answers.recv().unwrap(), ErrorKind::Closed);
}

#[test]
fn without_descriptors_the_store_confirms_on_and_starts_its_next_segment_later() {
    let (disk, mut log) = fresh_log();
    disk.exhaust_descriptors(true);
    for seq in 1..4 {
        assert!(write(&mut log, [create(1), enqueue(1, seq, vec![0; 70_000])]));
        while log.housekeep(true) {}
        log.poll();
        assert_eq!(log.health(), Health::Good);
    }

    disk.exhaust_descriptors(false);
    while log.housekeep(true) {}

    assert!(disk.files().keys().filter(|name| name.ends_with(".log")).count() > 1);
    drop(log);
    assert_eq!(contents_of(&disk).seqs(1), [1, 2, 3]);
}

#[test]
fn a_compaction_whose_read_fails_is_done_later() {
    let (disk, mut log) = fresh_log();
    write(
        &mut log,
        [create(1), create(2), enqueue(2, 1, "kept"), enqueue(1, 2, vec![0; 70_000]), remove(1, 2, 2)],
    );
    disk.fail_reads(1);
    while log.housekeep(true) {}
    assert!(log.log_bytes() > 70_000 && write(&mut log, [Op::Barrier]));

    log.poll();
    while log.housekeep(true) {}

    assert!(log.log_bytes() < 20_000);
}

#[test]
fn a_write_that_fails_for_want_of_memory_is_repeated() {
    let (disk, mut log) = fresh_log();
    disk.fail_writes(1);
    assert!(write(&mut log, [create(1), enqueue(1, 1, "m")]));
    disk.fail_writes(2);
    assert!(!write(&mut log, [enqueue(1, 2, "m")]));
    log.poll();
    assert!(write(&mut log, [enqueue(1, 3, "m")]));
}

#[test]
fn a_file_system_without_fallocate_still_gives_a_reserve() {
    for cause in [Errno::NOSYS, Errno::INVAL, Errno::OPNOTSUPP, Errno::PERM] {
        let file = tempfile::tempfile().unwrap();
        allocate_by_writing(&file, 100_000, cause).unwrap();
        assert_eq!(file.metadata().unwrap().len(), 100_000);
    }
    assert!(allocate_by_writing(&tempfile::tempfile().unwrap(), 1, Errno::NOSPC).is_err());
}

/// Over NFS another host shows only as a lock on a regular file. The first release locks only the folder.
#[test]
fn either_lock_alone_keeps_a_second_user_out() {
    let dir = tempdir().unwrap();
    for path in [dir.path().join("lock"), dir.path().to_owned()] {
        let store = open(dir.path());
        let other = File::open(&path).unwrap();
        assert!(other.try_lock().is_err());
        drop(store);

        other.lock().unwrap();
        assert_eq!(Store::open(dir.path(), Options::default()).unwrap_err().kind(), ErrorKind::Locked);
        assert_eq!(check(dir.path()).unwrap_err().kind(), ErrorKind::Locked);
        other.unlock().unwrap();
    }
}

#[test]
fn a_check_adds_no_lock_file() {
    let dir = tempdir().unwrap();
    drop(open(dir.path()));
    std::fs::remove_file(dir.path().join("lock")).unwrap();
    assert!(check(dir.path()).unwrap().is_sound() && !dir.path().join("lock").exists());
}
