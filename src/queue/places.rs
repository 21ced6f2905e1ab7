//! The places in line of messages that have replaced others. Any other message's place is its sequence number.

use ahash::AHashMap;

use super::notes::PLACE;
use super::step::Step;
use crate::message::wire::{Cursor, Malformed};

/// Roughly what one message costs here.
const ENTRY_BYTES: u64 = 48;

#[derive(Default)]
pub(super) struct Places(Option<Box<Maps>>);

#[derive(Default)]
struct Maps {
    /// By sequence number, the place and whether the store has it.
    by_seq: AHashMap<u64, (u64, bool)>,
    /// Places of an earlier run, whose messages have yet to be recovered.
    unclaimed: AHashMap<u64, u64>,
}

impl Places {
    #[inline]
    pub(super) fn resident(&self) -> u64 {
        self.0.as_ref().map_or(0, |maps| maps.by_seq.len() as u64 * ENTRY_BYTES)
    }

    #[inline]
    pub(super) fn of(&self, seq: u64) -> u64 {
        self.0.as_ref().and_then(|maps| maps.by_seq.get(&seq)).map_or(seq, |(place, _)| *place)
    }

    pub(super) fn set(&mut self, seq: u64, place: u64, is_durable: bool, step: &mut Step) {
        self.0.get_or_insert_default().by_seq.insert(seq, (place, is_durable));
        if is_durable {
            step.note(PLACE, &seq.to_be_bytes(), place.to_be_bytes().into());
        }
    }

    /// Forgets the place of a message that leaves.
    #[inline]
    pub(super) fn forget(&mut self, seq: u64, step: &mut Step) {
        if let Some((_, true)) = self.0.as_mut().and_then(|maps| maps.by_seq.remove(&seq)) {
            step.erase(PLACE, &seq.to_be_bytes());
        }
    }

    pub(super) fn forget_all(&mut self, is_gone: impl Fn(u64) -> bool, step: &mut Step) {
        let seqs = self.0.iter().flat_map(|maps| maps.by_seq.keys().copied());
        let mut gone: Vec<u64> = seqs.filter(|seq| is_gone(*seq)).collect();
        gone.sort_unstable();
        gone.into_iter().for_each(|seq| self.forget(seq, step));
        self.0.take_if(|maps| maps.by_seq.is_empty());
    }

    /// Takes back a note of an earlier run.
    pub(super) fn restore(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let (seq, place) = (Cursor::new(name).u64()?, Cursor::new(value).u64()?);
        self.0.get_or_insert_default().unclaimed.insert(seq, place);
        Ok(())
    }

    /// Gives the recovered message `seq` the place that it had.
    pub(super) fn claim(&mut self, seq: u64) {
        if let Some(maps) = &mut self.0 {
            maps.by_seq.extend(maps.unclaimed.remove(&seq).map(|place| (seq, (place, true))));
        }
    }

    /// Erases the notes that no message has claimed.
    pub(super) fn forget_unclaimed(&mut self, step: &mut Step) {
        let unclaimed = self.0.as_mut().map(|maps| std::mem::take(&mut maps.unclaimed)).unwrap_or_default();
        unclaimed.keys().for_each(|seq| step.erase(PLACE, &seq.to_be_bytes()));
    }
}
