//! The `BCC` keys of the messages in a queue that has a dead-letter exchange.
//!
//! Consumers must not see the header, yet a dead letter is routed by it. So the queue takes it off as a
//! message joins, keeps it here, and puts it back if the message dies.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use ahash::AHashMap;

use super::Backlog;
use super::notes::BCC_KEYS;
use super::step::Step;
use crate::message::wire::{Cursor, Malformed};
use crate::message::{BCC, Message, Value};

/// Roughly what one message costs here, beside its header.
const ENTRY_BYTES: u64 = 64;

#[derive(Default)]
pub(super) struct Bcc {
    by_seq: AHashMap<u64, Header>,
    /// During recovery, the sequence numbers whose messages have not been seen yet.
    unclaimed: BTreeSet<u64>,
    pub(super) resident: u64,
}

struct Header {
    /// As on the wire, type letter first.
    value: Vec<u8>,
    is_recorded: bool,
}

impl Bcc {
    fn insert(&mut self, seq: u64, value: &[u8], is_recorded: bool) {
        self.resident += ENTRY_BYTES + value.len() as u64;
        self.by_seq.insert(seq, Header { value: value.into(), is_recorded });
    }

    pub(super) fn has(&self, seq: u64) -> bool {
        self.by_seq.contains_key(&seq)
    }

    /// Forgets the header of a message that leaves, and returns it.
    #[inline]
    pub(super) fn remove(&mut self, seq: u64, step: &mut Step) -> Option<Value> {
        if self.by_seq.is_empty() {
            return None;
        }
        let Header { value, is_recorded } = self.by_seq.remove(&seq)?;
        self.resident -= ENTRY_BYTES + value.len() as u64;
        if is_recorded {
            step.erase(BCC_KEYS, &seq.to_be_bytes());
        }
        Value::decode(&mut Cursor::new(&value), 0).ok()
    }

    pub(super) fn remove_all(&mut self, is_gone: impl Fn(u64) -> bool, step: &mut Step) {
        let gone: Vec<u64> = self.by_seq.keys().copied().filter(|seq| is_gone(*seq)).collect();
        gone.into_iter().for_each(|seq| drop(self.remove(seq, step)));
    }

    /// Takes back a note of an earlier run.
    pub(super) fn restore(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let seq = Cursor::new(name).u64()?;
        self.insert(seq, value, true);
        self.unclaimed.insert(seq);
        Ok(())
    }

    /// Keeps the notes of those of `seqs` that were recovered.
    pub(super) fn claim(&mut self, seqs: RangeInclusive<u64>, is_recovered: impl Fn(u64) -> bool) {
        self.unclaimed.extract_if(seqs, |seq| is_recovered(*seq)).for_each(drop);
    }

    /// Erases the notes whose messages were not recovered.
    pub(super) fn forget_unclaimed(&mut self, step: &mut Step) {
        std::mem::take(&mut self.unclaimed).into_iter().for_each(|seq| drop(self.remove(seq, step)));
    }
}

impl Backlog {
    /// Takes the `BCC` header off a message that joins as `seq`. Returns whether its keys were kept.
    pub(super) fn hide_bcc(&mut self, seq: u64, message: &mut Message, step: &mut Step) -> bool {
        let Some(value) = message.header_bytes().find(BCC) else { return false };
        let is_recorded = self.outlives_restart(message);
        let bcc = self.bcc.as_mut().filter(|_| self.rules.dead_letter_exchange.is_some());
        let is_kept = bcc.is_some();
        if let Some(bcc) = bcc {
            bcc.insert(seq, value, is_recorded);
            if is_recorded {
                step.note(BCC_KEYS, &seq.to_be_bytes(), value.into());
            }
        }
        let hidden = message.without_bcc();
        step.drop_later(std::mem::replace(message, hidden));
        is_kept
    }
}
