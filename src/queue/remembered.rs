//! The deduplication keys of messages that were finished lately, at about 35 bytes each.
//!
//! Keys have consecutive *positions*, and are forgotten oldest first. On a durable queue they are also in notes
//! that are named by a serial number, so one record erases any number of them. A note is erased only with its last
//! key, and a restart forgets the earlier ones again.

use std::collections::VecDeque;

use ahash::RandomState;
use hashbrown::HashTable;

use super::notes::{REMEMBERED, REMEMBERED_SINGLY, numbered};
use super::rules::Deduplication;
use super::step::Step;
use crate::message::wire::{Cursor, Malformed};
use crate::message::{Digest, digest_of};
use crate::store::Op;

/// The size of one key in a note, and the most in one note.
const NOTED_KEY_BYTES: usize = 24;
const NOTE_BYTES: usize = 256 * NOTED_KEY_BYTES;
/// A settlement leaves at most this many records, so the note that the one before it wrote is no further back.
const RECENT_OPS: usize = 3;
/// The most keys that one call forgets.
const FORGET_KEYS: usize = 4096;
/// The most keys of a queue, as the table has only 32 bits of each position.
const MAX_KEYS: u64 = 1 << 31;

#[derive(Default)]
pub(super) struct Remembered {
    is_durable: bool,
    /// When each key is forgotten, and its digest.
    keys: VecDeque<(u64, Digest)>,
    /// The position of the front of `keys`.
    first: u64,
    /// For each digest, the low bits of its latest position.
    table: HashTable<u32>,
    hasher: RandomState,
    /// From the position `restored_end` on, serial numbers are ahead of positions by `skipped`. Notes that were in
    /// a group without a commit leave such gaps.
    restored_end: u64,
    skipped: u64,
    /// During recovery, the keys from notes of format 1.
    unconverted: Vec<(u64, Digest)>,
}

fn index_of(position: u32, first: u64) -> usize {
    position.wrapping_sub(first as u32) as usize
}

impl Remembered {
    pub(super) fn new(is_durable: bool) -> Remembered {
        Remembered { is_durable, ..Remembered::default() }
    }

    pub(super) fn resident(&self) -> u64 {
        (self.keys.capacity() * size_of::<(u64, Digest)>() + self.table.allocation_size()) as u64
    }

    pub(super) fn contains(&self, digest: &Digest, rule: Deduplication, step: &mut Step) -> bool {
        if self.keys.is_empty() {
            return false;
        }
        let index = |position: &u32| index_of(*position, self.first);
        let found =
            self.table.find(self.hasher.hash_one(digest), |position| self.keys[index(position)].1 == *digest);
        // Forgetting many keys takes several steps, and they count as forgotten meanwhile.
        found.map(index).is_some_and(|at| {
            (self.keys.len() - at) as u64 <= rule.cache_size && self.keys[at].0 > step.now_us()
        })
    }

    /// Remembers a key for as long as `rule` says, unless it is remembered already.
    pub(super) fn add(&mut self, digest: Digest, rule: Deduplication, step: &mut Step) {
        if rule.cache_ttl_ms > 0 && !self.contains(&digest, rule, step) {
            self.push_and_note(step.after_ms(rule.cache_ttl_ms), digest, step);
            self.forget_old(rule, step);
        }
    }

    fn push_and_note(&mut self, until_us: u64, digest: Digest, step: &mut Step) {
        let serial = self.serial(self.first + self.keys.len() as u64);
        self.push(until_us, digest);
        if !self.is_durable {
            return;
        }
        let previous = serial.wrapping_sub(1).to_be_bytes();
        for op in step.ops.iter_mut().rev().take(RECENT_OPS) {
            if let Op::Put { key, value, .. } = op
                && key.strip_prefix(&[REMEMBERED]) == Some(&previous)
                && value.len() < NOTE_BYTES
            {
                key[1..].copy_from_slice(&serial.to_be_bytes());
                return value.extend(until_us.to_be_bytes().into_iter().chain(digest));
            }
        }
        step.note(REMEMBERED, &serial.to_be_bytes(), [&until_us.to_be_bytes()[..], &digest].concat());
    }

    fn serial(&self, position: u64) -> u64 {
        if position < self.restored_end { position } else { position + self.skipped }
    }

    fn push(&mut self, until_us: u64, digest: Digest) {
        let Remembered { keys, table, hasher, first, .. } = self;
        if keys.len() == keys.capacity() {
            keys.reserve_exact(4 + keys.len() / 4);
        }
        let position = (*first + keys.len() as u64) as u32;
        keys.push_back((until_us, digest));
        let digest_at = |position: &u32| &keys[index_of(*position, *first)].1;
        table
            .entry(
                hasher.hash_one(digest),
                |other| *digest_at(other) == digest,
                |other| hasher.hash_one(digest_at(other)),
            )
            .insert(position);
    }

    /// Forgets keys that are past their time, or past the size of the cache.
    pub(super) fn forget_old(&mut self, rule: Deduplication, step: &mut Step) {
        let before = self.keys.len();
        while let Some(&(until_us, digest)) = self.keys.front()
            && (self.keys.len() as u64 > rule.cache_size.min(MAX_KEYS) || step.has_come(until_us))
        {
            if before - self.keys.len() == FORGET_KEYS {
                step.wake_us = step.wake_us.min(step.now_us());
                break;
            }
            if let Ok(entry) =
                self.table.find_entry(self.hasher.hash_one(digest), |position| *position == self.first as u32)
            {
                entry.remove();
            }
            self.keys.pop_front();
            self.first += 1;
        }
        if self.keys.len() < before {
            self.erase_forgotten(step);
            self.shrink();
        }
    }

    fn erase_forgotten(&self, step: &mut Step) {
        if !self.is_durable {
            return;
        }
        let serial = self.serial(self.first).saturating_sub(1);
        for op in step.ops.iter_mut().rev().take(RECENT_OPS) {
            if let Op::DeleteRange { last, .. } = op
                && last.first() == Some(&REMEMBERED)
            {
                return *last = numbered(REMEMBERED, serial);
            }
        }
        step.erase_range(REMEMBERED, 0, serial);
    }

    fn shrink(&mut self) {
        let Remembered { keys, table, hasher, first, .. } = self;
        if keys.len() <= keys.capacity() / 4 {
            keys.shrink_to(2 * keys.len());
            table.shrink_to(2 * keys.len(), |position| hasher.hash_one(keys[index_of(*position, *first)].1));
        }
    }

    /// Takes back a note of an earlier run. They come in the order of their names.
    pub(super) fn restore(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let (keys, rest) = value.as_chunks::<NOTED_KEY_BYTES>();
        let next_serial = Cursor::new(name).u64()?.saturating_add(1);
        let first_serial =
            next_serial.checked_sub(keys.len() as u64).filter(|_| rest.is_empty() && next_serial < 1 << 62);
        let first_serial = first_serial.ok_or(Malformed("a note of deduplication keys is malformed"))?;
        if self.keys.is_empty() {
            self.first = first_serial;
        }
        for key in keys {
            self.push(Cursor::new(key).u64()?, std::array::from_fn(|at| key[8 + at]));
        }
        self.restored_end = self.first + self.keys.len() as u64;
        self.skipped = next_serial.saturating_sub(self.restored_end);
        Ok(())
    }

    /// Takes back a note of format 1, which is named by the value of the header.
    pub(super) fn restore_single(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        self.unconverted.push((Cursor::new(value).u64()?, digest_of(name)));
        Ok(())
    }

    /// Ends the recovery. Notes of format 1 are replaced in one batch, so a crash leaves the old ones or the new.
    pub(super) fn restored(&mut self, step: &mut Step) {
        let mut keys = std::mem::take(&mut self.unconverted);
        if !keys.is_empty() {
            keys.sort_unstable();
            step.erase_all(REMEMBERED_SINGLY);
            keys.into_iter().for_each(|(until_us, digest)| self.push_and_note(until_us, digest, step));
        }
    }

    /// Erases all notes, as the queue no longer deduplicates.
    pub(super) fn erase(&self, step: &mut Step) {
        if self.is_durable && !self.keys.is_empty() {
            step.erase_all(REMEMBERED);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use super::*;
    use crate::queue::Clock;

    struct Noon;

    impl Clock for Noon {
        fn now_us(&self) -> u64 {
            1
        }
    }

    type Notes = BTreeMap<Vec<u8>, Vec<u8>>;

    fn apply(op: Op, notes: &mut Notes) {
        match op {
            Op::Put { key, value, .. } => drop(notes.insert(key, value)),
            Op::DeleteRange { first, last, .. } => notes.retain(|key, _| !(&first..=&last).contains(&key)),
            other => panic!("{other:?} is not for a note"),
        }
    }

    fn digest(number: u64) -> Digest {
        digest_of(&number.to_be_bytes())
    }

    #[test]
    fn a_restart_has_the_latest_keys_that_were_written_although_some_notes_never_were() {
        let rule = Deduplication { cache_ttl_ms: 1000, cache_size: 20 };
        let (mut random, mut step) =
            (fastrand::Rng::with_seed(1), Step::new(Arc::new(Noon), Arc::default(), 1));
        let (mut remembered, mut notes) = (Remembered::new(true), Notes::new());
        let (mut expected, mut next) = (Vec::new(), 0);
        for _ in 0..500 {
            let numbers = next..next + random.u64(..9);
            next = numbers.end;
            numbers.clone().for_each(|number| remembered.add(digest(number), rule, &mut step));
            assert!(step.ops.len() <= 2, "one step's keys share a note");
            let is_written = random.u8(..5) > 0;
            step.ops.drain(..).filter(|_| is_written).for_each(|op| apply(op, &mut notes));
            expected.extend(numbers.map(|number| (number, is_written)));
            expected.drain(..expected.len().saturating_sub(20));
            if random.u8(..4) == 0 {
                remembered = Remembered::new(true);
                notes.iter().for_each(|(key, value)| remembered.restore(&key[1..], value).unwrap());
                remembered.forget_old(rule, &mut step);
                step.ops.drain(..).for_each(|op| apply(op, &mut notes));
                expected.retain(|(_, is_written)| *is_written);
            }
            assert!(expected.iter().all(|(number, _)| remembered.contains(
                &digest(*number),
                rule,
                &mut step
            )));
            assert!(remembered.keys.len() <= 20 && notes.len() <= 40);
        }
    }

    #[test]
    fn forgetting_many_keys_takes_several_steps_and_frees_all_their_memory() {
        let mut rule = Deduplication { cache_ttl_ms: 1000, cache_size: u64::MAX };
        let (mut remembered, mut step) =
            (Remembered::new(true), Step::new(Arc::new(Noon), Arc::default(), 1));
        (0..10_000).for_each(|number| remembered.add(digest(number), rule, &mut step));
        assert!((240_000..400_000).contains(&remembered.resident()));

        rule.cache_size = 0;
        remembered.forget_old(rule, &mut step);

        assert_eq!((remembered.keys.len(), step.wake_us), (10_000 - FORGET_KEYS, 1));
        assert!(!remembered.contains(&digest(9_999), rule, &mut step));
        (0..2).for_each(|_| remembered.forget_old(rule, &mut step));
        assert_eq!(remembered.resident(), 0);
    }
}
