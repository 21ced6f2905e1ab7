//! Folders that are torn, damaged, foreign or in use, and what check and salvage make of them.

use std::fs;

use tempfile::tempdir;

use super::*;
use crate::error::ErrorKind;
use crate::store::inspect::Inspection;

const FIRST_SEGMENT: &str = "0000000001-000000.log";

/// A frame that makes scope 1, then one frame for each of the messages 1 to 3.
fn three_messages(log: &mut Log) {
    write(log, [create(1), Op::Put { scope: 1, key: "name".into(), value: "jobs".into() }]);
    (1..=3).for_each(|seq| assert!(write(log, [enqueue(1, seq, vec![seq as u8; 1000])])));
}

/// A closed store with a checkpoint, a compacted segment, a shared body and a journal.
fn every_kind_of_file() -> FakeDisk {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    write(&mut log, [enqueue(1, 4, vec![0; 70_000]), remove(1, 4, 4)]);
    for _ in 0..8 {
        log.poll();
        while log.housekeep(true) {}
    }
    assert!(!disk.files().contains_key(FIRST_SEGMENT));
    let shared = Message::from(vec![5; 100]);
    write(&mut log, [enqueue(1, 5, shared.clone()), enqueue(1, 6, shared), remove(1, 1, 1)]);
    log.close().unwrap();
    assert_eq!(disk.files().len(), 4);
    disk
}

pub(super) fn copy_of(files: &BTreeMap<String, Vec<u8>>) -> FakeDisk {
    let disk = FakeDisk::new(0, 1 << 30);
    files.iter().for_each(|(name, bytes)| disk.put_file(name, bytes));
    disk
}

pub(super) fn spoil(disk: &FakeDisk, name: &str, offset: usize) {
    let mut bytes = disk.files().remove(name).unwrap();
    bytes[offset] ^= 0x10;
    disk.put_file(name, &bytes);
}

fn refusal(disk: &FakeDisk) -> Error {
    let before = disk.files();
    let error = open_log(disk).err().expect("the folder was accepted");
    assert!(disk.files() == before, "the folder was changed");
    error
}

pub(super) fn salvaged(disk: &FakeDisk) -> Result<(Report, Contents), Error> {
    let (before, copy) = (disk.files(), FakeDisk::new(0, 1 << 30));
    let report = Inspection::of(Arc::new(disk.clone()))?.copy_to(Arc::new(copy.clone()))?;
    assert!(disk.files() == before, "the original was changed");
    Ok((report, contents_of(&copy)))
}

#[test]
fn a_hole_in_the_last_frame_is_a_torn_tail() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    drop(log);
    spoil(&disk, FIRST_SEGMENT, 3 * 4096 + 500);

    let report = Inspection::of(Arc::new(disk.clone())).unwrap().report;
    assert!(report.is_sound() && report.to_string().contains("unsynced tail: 4096 bytes at offset 12288"));
    assert_eq!(contents_of(&disk).seqs(1), [1, 2]);
}

#[test]
fn a_frame_that_only_the_cache_holds_is_not_built_upon() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    disk.fail_next_sync(std::io::ErrorKind::InvalidData);
    disk.go_down_after(2);
    assert!(!write(&mut log, [enqueue(1, 4, "its sync fails, and the process dies")]));
    drop(log);
    disk.restart();

    assert!(write(&mut open_log(&disk).unwrap().0, [enqueue(1, 5, "confirmed")]));
    disk.cut_power();
    assert_eq!(contents_of(&disk).seqs(1), [1, 2, 3, 5]);
}

#[test]
fn a_hole_in_the_last_frame_is_damage_once_the_store_has_idled() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    log.go_idle();
    drop(log);
    spoil(&disk, FIRST_SEGMENT, 3 * 4096 + 500);

    let error = refusal(&disk);
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert!(error.to_string().contains(&format!("{FIRST_SEGMENT} is damaged at offset 12330")), "{error}");
}

#[test]
fn a_changed_byte_anywhere_in_a_closed_store_is_refused_by_name() {
    let files = every_kind_of_file().files();
    let active = files.keys().rfind(|name| name.ends_with(".log")).unwrap();
    for (name, bytes) in &files {
        // Losing the closing frame only makes the stop an unclean one.
        let end = if name == active { bytes.len() - 4096 } else { bytes.len() };
        for offset in (0..end).filter(|offset| offset % 4096 < 400 && offset % 5 == 0 || offset % 509 == 0) {
            let disk = copy_of(&files);
            spoil(&disk, name, offset);
            assert!(refusal(&disk).to_string().contains(name), "{name} at {offset}");
            let (report, contents) = salvaged(&disk).unwrap();
            assert!(!report.is_sound());
            let lost =
                [2, 3, 5, 6].into_iter().filter(|seq| !contents.seqs(1).contains(seq)).collect::<Vec<_>>();
            assert!(lost.len() <= 1 || lost == [5, 6], "{name} at {offset} lost {lost:?}");
        }
    }
}

#[test]
fn a_file_that_is_missing_or_cut_short_is_damage() {
    let files = every_kind_of_file().files();
    for name in files.keys() {
        let mut changed = files.clone();
        changed.get_mut(name).unwrap().clear();
        assert_eq!(refusal(&copy_of(&changed)).kind(), ErrorKind::Damaged, "{name}");
        changed.remove(name);
        assert!(refusal(&copy_of(&changed)).to_string().contains(&format!("{name} is missing")));
        assert!(!salvaged(&copy_of(&changed)).unwrap().0.is_sound());
    }
}

#[test]
fn losing_the_acks_that_a_segment_was_deleted_for_is_damage_even_after_a_crash() {
    let (disk, mut log) = fresh_log();
    write(
        &mut log,
        [create(1), enqueue(1, 1, vec![1; 70_000]), enqueue(1, 2, vec![2; 70_000]), remove(1, 2, 2)],
    );
    while log.housekeep(true) {}
    let active = || disk.files().into_keys().rfind(|name| name.ends_with(".log")).unwrap();
    let (active_before, files_before) = (active(), disk.files().len());
    write(&mut log, [remove(1, 1, 1)]);
    while log.housekeep(true) {}
    assert_eq!((active(), disk.files().len()), (active_before, files_before - 1));

    let mut files = disk.files();
    files.get_mut(&active()).unwrap().clear();
    assert_eq!(refusal(&copy_of(&files)).kind(), ErrorKind::Damaged);
}

#[test]
fn salvage_reads_around_a_sector_that_the_device_refuses() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    log.close().unwrap();
    disk.make_unreadable(FIRST_SEGMENT, 2 * 4096);
    assert_eq!(refusal(&disk).kind(), ErrorKind::Io);
    assert_eq!(salvaged(&disk).unwrap().1.seqs(1), [1, 3]);
}

#[test]
fn a_salvage_that_is_cut_short_never_passes_for_a_whole_store() {
    let original = every_kind_of_file();
    let mut refusals = 0;
    for steps in 0.. {
        let copy = FakeDisk::new(0, 1 << 30);
        copy.go_down_after(steps);
        let is_done =
            Inspection::of(Arc::new(original.clone())).unwrap().copy_to(Arc::new(copy.clone())).is_ok();
        copy.cut_power();
        match open_log(&copy).map(drop) {
            Ok(()) => assert!(matches!((contents_of(&copy).seqs(1).len(), is_done), (0, false) | (4, _))),
            Err(error) => refusals += u32::from(error.to_string().contains("did not finish") && !is_done),
        }
        if is_done {
            break;
        }
    }
    assert!(refusals > 0);
}

#[test]
fn salvage_needs_no_manifest() {
    let mut files = every_kind_of_file().files();
    files.remove("manifest");
    let (_, contents) = salvaged(&copy_of(&files)).unwrap();
    assert_eq!((contents.seqs(1), contents.scopes[&1].len()), (vec![2, 3, 5, 6], 1));
}

#[test]
fn damage_found_while_running_fails_the_read() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    disk.open(FIRST_SEGMENT, true).unwrap().write(2 * 4096 + 500, b"x").unwrap();
    assert_eq!(log.read(1, 0, 9, usize::MAX).unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(log.read(1, 3, 9, usize::MAX).unwrap().entries.len(), 1);
}

#[test]
fn a_stop_stays_unclean_until_it_is_recovered_from() {
    let (disk, log) = fresh_log();
    log.close().unwrap();
    assert!(open_log(&disk).unwrap().1.clean);
    open_log(&disk).unwrap().0.close().unwrap();

    let (log, opened) = open_log(&disk).unwrap();
    assert!(!opened.clean);
    Contents::of(opened);
    log.close().unwrap();
    assert!(open_log(&disk).unwrap().1.clean);
}

#[test]
fn foreign_and_newer_folders_are_refused_untouched() {
    let holding = |name: &str, text: &str| refusal(&copy_of(&BTreeMap::from([(name.into(), text.into())])));
    assert!(holding("notes.txt", "").to_string().contains("it holds \"notes.txt\""));
    assert_eq!(holding("manifest", "somebody else's").kind(), ErrorKind::InvalidInput);
    let newer = holding("manifest", "leveret store, format 3\n");
    assert!(newer.kind() == ErrorKind::Unsupported && newer.to_string().contains("format 3"));
}

#[test]
fn lost_and_found_and_stray_files_are_left_alone() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("lost+found")).unwrap();
    assert!(commit(&open(dir.path()), [create(1)]));
    fs::write(dir.path().join("broker.log"), "stray").unwrap();
    assert_eq!(Contents::of_folder(dir.path()).scopes.len(), 2);
    assert!(dir.path().join("broker.log").exists());
}

#[test]
fn a_folder_has_one_user_at_a_time() {
    let dir = tempdir().unwrap();
    let store = open(dir.path());
    assert_eq!(Store::open(dir.path(), Options::default()).unwrap_err().kind(), ErrorKind::Locked);
    assert_eq!(check(dir.path()).unwrap_err().kind(), ErrorKind::Locked);
    store.close().unwrap();
    assert!(check(dir.path()).unwrap().is_sound());
}

#[test]
fn salvage_copies_around_the_damage_into_a_new_folder() {
    let root = tempdir().unwrap();
    let (dir, new_dir) = (root.path().join("a/data"), root.path().join("saved"));
    assert!(commit(
        &open(&dir),
        [create(1)].into_iter().chain((1..=3).map(|seq| enqueue(1, seq, vec![1; 1000])))
    ));
    let mut bytes = fs::read(dir.join(FIRST_SEGMENT)).unwrap();
    bytes[1500] = 0;
    fs::write(dir.join(FIRST_SEGMENT), bytes).unwrap();

    assert!(!check(&dir).unwrap().is_sound());
    assert_eq!(salvage(&dir, &dir.join("inside")).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(salvage(&dir, &new_dir).unwrap().to_string().ends_with("saved: 2"));
    assert_eq!(salvage(&dir, &new_dir).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(Contents::of_folder(&new_dir).seqs(1), [1, 3]);
}

#[test]
fn a_start_deletes_what_the_manifest_does_not_list() {
    let disk = every_kind_of_file();
    let strays = ["00000000ff-000000.log", "00000000fe-000000.checkpoint", "manifest.new"];
    strays.iter().for_each(|name| disk.put_file(name, b"left by a crash"));
    open_log(&disk).unwrap();
    assert!(strays.iter().all(|name| !disk.files().contains_key(*name)));
}

#[test]
fn a_salvage_keeps_the_messages_of_a_damaged_checkpoint_and_says_what_it_found() {
    let (disk, mut log) = fresh_log();
    three_messages(&mut log);
    write(&mut log, [enqueue(1, 4, vec![0; 70_000]), remove(1, 2, 2)]);
    while log.housekeep(false) {}
    write(&mut log, [enqueue(1, 5, "m"), remove(1, 1, 1)]);
    log.close().unwrap();
    let checkpoint = disk.files().into_keys().find(|name| name.ends_with(".checkpoint")).unwrap();
    disk.put_file(&checkpoint, &[0; 4096]);
    let copy = FakeDisk::new(0, 1 << 30);

    let report = Inspection::of(Arc::new(disk)).unwrap().copy_to(Arc::new(copy.clone())).unwrap().to_string();

    assert!(
        report.contains(&checkpoint) && report.contains("exchanges: 1\n") && !report.contains("further"),
        "{report}"
    );
    assert!(!open_log(&copy).unwrap().1.clean);
    assert_eq!(contents_of(&copy).seqs(1), [2, 3, 4, 5], "in doubt, even one that was acked");
}

#[test]
fn a_salvage_finds_the_checkpoint_without_a_manifest() {
    let mut files = every_kind_of_file().files();
    files.remove("manifest");
    assert_eq!(salvaged(&copy_of(&files)).unwrap().1.scopes[&1], [("name".into(), "jobs".into())]);
}

#[test]
fn a_salvage_of_a_clean_stop_is_one_too_and_a_newer_format_is_not_salvaged() {
    let (disk, copy) = (every_kind_of_file(), FakeDisk::new(0, 1 << 30));
    Inspection::of(Arc::new(disk.clone())).unwrap().copy_to(Arc::new(copy.clone())).unwrap();
    assert!(open_log(&copy).unwrap().1.clean);
    disk.put_file("manifest", b"leveret store, format 3\n");
    assert_eq!(salvaged(&disk).err().unwrap().kind(), ErrorKind::Unsupported);
}
