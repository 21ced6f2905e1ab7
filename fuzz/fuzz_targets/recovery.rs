//! Store recovery. The input's first byte says how the store stops, and each four bytes after it are a
//! step: a change, the end of a batch, or harm that is done to the files after the stop.
//!
//! What recovers has to be what some first batches left, or else the damage has to be reported. Batches
//! may be missing only after a crash and harm, and after one wrong byte only the last.

#![no_main]

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use leveret::internals::engine::block_on;
use leveret::internals::store::{Batch, FakeDisk, Op, Opened, Options, Receipt, Store, Stored, Visitor};
use leveret::{Error, ErrorKind, Message};

/// Makes segments of 256 KiB, so that a few large messages lead to checkpoints and compaction.
const DISK_BYTES: u64 = 4 << 20;
const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_STEPS: usize = 96;
const SECTOR_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    scopes: BTreeMap<u64, BTreeMap<Vec<u8>, Vec<u8>>>,
    /// By scope and seq: the size of the body, and the group that it still waits for.
    messages: BTreeMap<(u64, u64), (usize, Option<NonZeroU64>)>,
}

#[derive(Default)]
struct Writer {
    contents: Contents,
    ops: Vec<Op>,
    scopes: u64,
    seqs: u64,
    commits: u64,
    body_bytes: usize,
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((stop, steps)) = input.split_first() else { return };
    let steps = steps.as_chunks::<4>().0.iter().take(MAX_STEPS).copied();
    let (changes, harms): (Vec<[u8; 4]>, Vec<[u8; 4]>) = steps.partition(|step| step[0] % 16 < 11);

    let disk = FakeDisk::new(0, DISK_BYTES);
    let store = open(&disk).unwrap();
    let mut writer = Writer::default();
    writer.contents.scopes.insert(0, BTreeMap::new());
    let mut prefixes = vec![writer.contents.clone()];
    for batch in changes.split(|step| step[0] % 16 >= 9) {
        batch.iter().for_each(|step| writer.change(*step));
        confirm(&store, std::mem::take(&mut writer.ops));
        let mut committed = writer.contents.clone();
        committed.messages.retain(|_, (_, group)| group.is_none());
        prefixes.push(committed);
    }
    prefixes.dedup();
    let is_clean = stop % 2 == 0;
    if is_clean {
        store.close().unwrap();
    }

    let mut files = disk.files();
    harms.iter().for_each(|step| harm(&mut files, *step));
    let copy = FakeDisk::new(0, DISK_BYTES * 4);
    files.iter().for_each(|(name, bytes)| copy.put_file(name, bytes));
    let (store, opened) = match Store::open_on(Arc::new(copy.clone()), Options::default()) {
        Ok(found) => found,
        Err(error) => {
            assert!(!harms.is_empty(), "{error}");
            let kinds = [ErrorKind::Damaged, ErrorKind::Unsupported, ErrorKind::InvalidInput];
            assert!(kinds.contains(&error.kind()), "{error}");
            return assert!(copy.files() == files, "a store that was refused has changed");
        }
    };
    // A start does not read the older files, so damage in those is reported later.
    let expect_damage =
        |error: Error| assert!(!harms.is_empty() && error.kind() == ErrorKind::Damaged, "{error}");
    let Ok(recovered) = read_all(opened).map_err(expect_damage) else { return };
    let missing = prefixes.iter().rev().position(|prefix| *prefix == recovered);
    let missing = missing.unwrap_or_else(|| panic!("{recovered:?} is none of {prefixes:?}"));
    match harms[..] {
        _ if is_clean || harms.is_empty() => assert_eq!(missing, 0),
        [[kind, ..]] if kind % 16 <= 12 => assert!(missing <= 1),
        _ => {}
    }

    // What was dropped stays dropped once more is written.
    let ops = vec![Op::Create { scope: 1 << 40, durable: true }, Op::Drop { scope: 1 << 40 }];
    store.submit(&mut Batch { ops, shares: Vec::new() });
    let reopened = store.close().and_then(|()| Store::open_on(Arc::new(copy), Options::default()));
    match reopened.and_then(|(_store, opened)| read_all(opened)) {
        Ok(again) => assert_eq!(again, recovered),
        Err(error) => expect_damage(error),
    }
});

impl Writer {
    fn change(&mut self, [kind, which, a, b]: [u8; 4]) {
        let Contents { scopes, messages } = &mut self.contents;
        let scope = *scopes.keys().nth(usize::from(which) % scopes.len()).unwrap();
        let group = NonZeroU64::new(1000 + self.commits).unwrap();
        self.ops.push(match kind % 16 {
            0 => {
                self.scopes += 1;
                scopes.insert(self.scopes, BTreeMap::new());
                Op::Create { scope: self.scopes, durable: true }
            }
            1 if scope != 0 => {
                scopes.remove(&scope);
                messages.retain(|(of, _), _| *of != scope);
                Op::Drop { scope }
            }
            1 | 2 => {
                scopes.get_mut(&scope).unwrap().insert(vec![a % 4], vec![b; b.into()]);
                Op::Put { scope, key: vec![a % 4], value: vec![b; b.into()] }
            }
            3 => {
                scopes.get_mut(&scope).unwrap().remove(&[a % 4][..]);
                Op::Delete { scope, key: vec![a % 4] }
            }
            4 | 5 => {
                self.seqs += 1;
                let seq = u64::from(b & 1) << 56 | self.seqs;
                let bytes = usize::from(a).pow(2).min(MAX_BODY_BYTES - self.body_bytes);
                self.body_bytes += bytes;
                let (durable, group) = (b & 2 == 0, (b & 4 != 0).then_some(group));
                messages.extend(durable.then_some(((scope, seq), (bytes, group))));
                let message = Message::from(vec![seq as u8; bytes]);
                Op::Enqueue { scope, seq, meta: !seq, message, durable, group }
            }
            6 | 7 => {
                let first = (u64::from(b & 1) << 56) | (u64::from(a) % (self.seqs + 1));
                let last = first + u64::from(b / 16);
                messages.retain(|(of, seq), _| *of != scope || !(first..=last).contains(seq));
                Op::Remove { scope, first, last }
            }
            _ => {
                self.commits += 1;
                messages.values_mut().for_each(|(_, waits_for)| *waits_for = None);
                Op::Commit { group }
            }
        });
    }
}

fn harm(files: &mut BTreeMap<String, Vec<u8>>, [kind, which, a, b]: [u8; 4]) {
    let name = files.keys().nth(usize::from(which % 8) % files.len()).unwrap().clone();
    let bytes = files.get_mut(&name).unwrap();
    let size = bytes.len();
    let sector = |number: u8| usize::from(number) % size.div_ceil(SECTOR_BYTES).max(1) * SECTOR_BYTES;
    let (start, other) = (sector(a), sector(b));
    let offset = (start + usize::from(b) + usize::from(kind / 16) * 256) % size.max(1);
    let count = SECTOR_BYTES.min(size - start.max(other));
    match kind % 16 {
        11 | 12 => bytes.iter_mut().skip(offset).take(1).for_each(|byte| *byte ^= 1 << (which / 32)),
        13 => bytes[start..start + count].fill(b),
        14 => bytes.copy_within(other..other + count, start),
        // With every file gone there would be nothing to report.
        _ if a == u8::MAX && name != "manifest" => drop(files.remove(&name)),
        _ => bytes.truncate(offset),
    }
}

fn open(disk: &FakeDisk) -> Result<Store, Error> {
    Ok(Store::open_on(Arc::new(disk.clone()), Options::default())?.0)
}

fn confirm(store: &Store, ops: Vec<Op>) {
    let receipt = Receipt::default();
    store.submit(&mut Batch { ops, shares: vec![receipt.share()] });
    assert!(!block_on(receipt.verdict()).failed);
}

fn read_all(opened: Opened) -> Result<Contents, Error> {
    let mut contents = Contents::default();
    opened.contents.visit(&mut contents).map(|()| contents)
}

impl Visitor for Contents {
    fn scope(&mut self, scope: u64, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<(), Error> {
        assert!(self.scopes.insert(scope, entries.into_iter().collect()).is_none());
        Ok(())
    }

    fn message(&mut self, scope: u64, Stored { seq, meta, message }: Stored) {
        assert!(meta == !seq && message.body() == vec![seq as u8; message.body().len()]);
        assert!(self.messages.last_key_value().is_none_or(|(last, _)| *last < (scope, seq)));
        self.messages.insert((scope, seq), (message.body().len(), None));
    }
}
