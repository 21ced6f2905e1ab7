//! A data folder of format 1, which every later version has to read in full.
//!
//! `LEVERET_WRITE_SAMPLE=DIR cargo test --test format` also saves, in the new folder `DIR`, the same
//! contents as today's code writes them.

mod read;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use leveret::internals::engine::{Manual, Settings};

type Files = BTreeMap<String, Vec<u8>>;

/// When the sample was written, by its clock.
const WRITTEN_US: u64 = 1_800_000_000_000_000;

fn settings() -> (Settings, Arc<Manual>) {
    let clock = Arc::new(Manual::starting_at(WRITTEN_US));
    (Settings { clock: Some(clock.clone()), ..Settings::default() }, clock)
}

fn sample() -> Files {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/format-1")).unwrap();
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
    read_copy(&sample());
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

/// Walks the files as `docs/storage.md` describes them, with none of the store's code.
#[test]
fn the_sample_has_every_kind_of_record() {
    let (mut kinds, mut letters, mut flags) = (BTreeSet::new(), BTreeSet::new(), 0);
    for (_, bytes) in sample().into_iter().filter(|(name, _)| name != "manifest") {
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
    assert_eq!(kinds, (1..=10).collect());
    assert_eq!(String::from_iter(letters), "bfijkpqruvxy");
    assert_eq!(flags, 0b1111);
}
