//! A data folder of each format, which every later version has to read in full.
//!
//! `LEVERET_WRITE_SAMPLE=DIR cargo test --test format` also saves, in the new folder `DIR`, the same
//! contents as today's code writes them. `LEVERET_WRITE_STREAM_SAMPLE` does so for the sample of a stream.

mod read;
mod stream;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use leveret::internals::engine::{Manual, Owner, Settings};

type Files = BTreeMap<String, Vec<u8>>;

/// When the sample was written, by its clock.
const WRITTEN_US: u64 = 1_800_000_000_000_000;

fn settings() -> (Settings, Arc<Manual>) {
    let clock = Arc::new(Manual::starting_at(WRITTEN_US));
    (Settings { clock: Some(clock.clone()), ..Settings::default() }, clock)
}

fn sample(format: impl std::fmt::Display) -> Files {
    let files = fs::read_dir(format!("{}/tests/format/format-{format}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let read = |file: fs::DirEntry| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
    files.map(Result::unwrap).map(read).collect()
}

fn save(files: &Files, dir: &Path) {
    files.iter().for_each(|(name, bytes)| fs::write(dir.join(name), bytes).unwrap());
}

fn read_copy(files: &Files) {
    let dir = tempfile::tempdir().unwrap();
    save(files, dir.path());
    read::all_of(dir.path());
}

#[test]
fn a_folder_of_format_1_is_read_in_full() {
    read_copy(&sample(1));
}

#[test]
fn a_folder_of_format_1_is_read_in_full_once_it_is_migrated() {
    let dir = tempfile::tempdir().unwrap();
    save(&sample(1), dir.path());

    Owner::open(dir.path(), settings().0).unwrap().close().unwrap();

    assert!(fs::read(dir.path().join("manifest")).unwrap().starts_with(b"leveret store, format 2\n"));
    read::all_of(dir.path());
}

#[test]
fn a_folder_of_format_2_is_read_in_full() {
    read_copy(&sample(2));
}

#[test]
fn the_same_contents_written_today_are_read_in_full() {
    let files = write::sample();
    if let Some(dir) = std::env::var_os("LEVERET_WRITE_SAMPLE") {
        fs::create_dir(&dir).unwrap();
        save(&files, dir.as_ref());
    }
    read_copy(&files);
}

#[test]
fn each_sample_has_every_kind_of_record() {
    assert_eq!(survey(sample(1)), ((1..=10).collect(), "bfijkpqruvxy".into(), 0b1111));
    assert_eq!(survey(sample(2)), ((1..=8).chain(10..=14).collect(), "bfijmpqruvxy".into(), 0b1111));
}

/// The kinds of records, the letters of keys and the flags of messages. It walks the files as `docs/storage.md`
/// describes them, with none of the store's code.
fn survey(files: Files) -> (BTreeSet<u8>, String, u8) {
    let (mut kinds, mut letters, mut flags) = (BTreeSet::new(), BTreeSet::new(), 0);
    for (_, bytes) in files.into_iter().filter(|(name, _)| name != "manifest") {
        let (mut at, mut frame_end) = (0, 0);
        while at < bytes.len() {
            let length = u32::from_be_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
            let (kind, fields) = bytes[at + 8..][..length].split_first().unwrap();
            kinds.insert(*kind);
            match kind {
                1 => frame_end = at + u64::from_be_bytes(*fields[8..].first_chunk().unwrap()) as usize,
                4 => _ = letters.insert(char::from(fields[12])),
                6 => flags |= fields[32],
                _ => {}
            }
            at += 8 + length;
            at = if at == frame_end { at.next_multiple_of(4096) } else { at };
        }
    }
    (kinds, String::from_iter(letters), flags)
}
