//! A store of format 1 is brought up to date as it opens, and no crash or full disk spoils that.

use super::model::Model;
use super::*;

const VOLUME_BYTES: u64 = 1 << 30;

fn format_of(disk: &FakeDisk) -> char {
    disk.files()["manifest"]["leveret store, format ".len()].into()
}

/// What the sample holds, read from its own files: a full disk lets nothing be migrated.
fn sample() -> Model {
    let disk = disk_of_format_1(0, VOLUME_BYTES);
    disk.leave_free(Some(0));
    let contents = contents_of(&disk);
    assert!(format_of(&disk) == '1' && contents.messages.len() > 10);
    Model::of(contents)
}

#[test]
fn a_crash_at_any_step_of_a_migration_loses_nothing() {
    let (sample, mut formats) = (sample(), Vec::new());
    for changes in 0.. {
        let mut was_cut_short = false;
        for seed in 0..8 {
            let disk = disk_of_format_1(seed, VOLUME_BYTES);
            disk.go_down_after(changes);
            if let Ok((mut log, opened)) = open_log(&disk) {
                drop(opened);
                while !disk.is_down() && log.housekeep(true) {}
            }
            was_cut_short |= disk.is_down();
            if seed == 0 {
                disk.restart()
            } else {
                disk.cut_power()
            }
            formats.push(format_of(&disk));

            // The first of these may migrate. The second starts from what that wrote.
            for _ in 0..2 {
                assert!(sample.matches(&contents_of(&disk)), "after {changes} changes, seed {seed}");
                assert_eq!(format_of(&disk), '2');
            }
            assert!(inspect::Inspection::of(Arc::new(disk)).unwrap().report.is_sound());
        }
        if !was_cut_short {
            break;
        }
    }
    formats.dedup();
    assert!(formats.starts_with(&['1']) && formats.ends_with(&['2']), "{formats:?}");
}

#[test]
fn a_start_waits_for_the_migration_and_for_no_other_job() {
    let disk = disk_of_format_1(0, VOLUME_BYTES);
    // The rows of the old messages would be the next job's work.
    let (mut log, opened) = log::Log::open(Arc::new(disk.clone()), SIZES, Role::Single).unwrap();
    let scopes = log.state().durable_scopes();
    let ops =
        scopes.map(|scope| Op::IndexHeaders { scope, headers: Some(vec![KEY_HEADER.into()]) }).collect();
    assert!(log.apply(&mut Application::new(Batch { ops, shares: vec![] })));
    log.flush();
    let has_rows = || disk.files().keys().any(|name| name.ends_with(".index"));

    let mut housekeeper = Housekeeper::start(&mut log);

    assert!(format_of(&disk) == '2' && !has_rows());
    drop(opened);
    while housekeeper.run_inline(&mut log, false) {}
    assert!(has_rows());
}

#[test]
fn a_full_disk_puts_the_migration_off_until_there_is_room() {
    let disk = disk_of_format_1(0, VOLUME_BYTES);
    disk.leave_free(Some(0));
    let (mut log, _) = open_log(&disk).unwrap();

    disk.leave_free(None);
    for _ in 0..4 {
        log.poll();
        while log.housekeep(false) {}
    }

    drop(log);
    assert!(format_of(&disk) == '2' && sample().matches(&contents_of(&disk)));
}

#[test]
fn a_damaged_folder_of_format_1_is_refused_and_left_as_it_was() {
    let disk = disk_of_format_1(0, VOLUME_BYTES);
    disk.open("0000000001-000001.log", true).unwrap().write(100, b"spoilt").unwrap();
    let before = disk.files();

    let error = open_log(&disk).err().unwrap();

    assert!(error.kind() == crate::error::ErrorKind::Damaged && disk.files() == before);
}
