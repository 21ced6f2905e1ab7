//! The small records that a durable queue keeps beside its messages, as keys and values in its scope.
//!
//! A key starts with one of the prefixes below. Numbers are big-endian.

use super::step::Step;
use crate::store::Op;

/// Followed by a sequence number. The value is two 32-bit counts of returns, and when the retry's wait ends.
pub(super) const RETURNS: u8 = b'r';
/// Followed by the serial number of the last deduplication key in the value. The value has, for each key, when it
/// is forgotten and its digest.
pub(super) const REMEMBERED: u8 = b'm';
/// What format 1 has instead. Followed by a deduplication key, and the value is when the key is forgotten.
pub(super) const REMEMBERED_SINGLY: u8 = b'k';
/// Followed by a sequence number. The value is the `BCC` header that was taken off that message.
pub(super) const BCC_KEYS: u8 = b'h';
/// Followed by a sequence number. The value is the place in line of that message, which has replaced another.
pub(super) const PLACE: u8 = b'l';
/// Followed by a band. The value is a time, and then the band's marks. What they lack came before that time.
pub(super) const AGES: u8 = b'a';
/// The whole key, with no value. It is there while the queue is paused.
pub(super) const PAUSED: u8 = b'p';
/// The whole key. The value is a time by which the rate limit allows a whole burst again.
pub(super) const RATE: u8 = b'd';
/// The whole key. Only a clean stop writes it. The value gives each band's first message that was never delivered.
pub const UNDELIVERED: u8 = b'f';

/// Whether `key`, in the scope of a queue or an exchange, is a note of which there may be one for each message.
pub fn is_message_note(key: &[u8]) -> bool {
    matches!(key, [RETURNS | REMEMBERED | REMEMBERED_SINGLY | BCC_KEYS | PLACE, _, ..])
}

/// Whether `key` is that of a note which tells of the time, and so holds whether or not its group commits.
pub fn is_time_note(key: &[u8]) -> bool {
    matches!(key, [RATE] | [AGES, _])
}

pub(super) fn numbered(prefix: u8, number: u64) -> Vec<u8> {
    [&[prefix][..], &number.to_be_bytes()].concat()
}

impl Step {
    pub(super) fn note(&mut self, prefix: u8, name: &[u8], value: Vec<u8>) {
        self.ops.push(Op::Put { scope: self.scope, key: [&[prefix], name].concat(), value });
    }

    pub(super) fn erase(&mut self, prefix: u8, name: &[u8]) {
        self.ops.push(Op::Delete { scope: self.scope, key: [&[prefix], name].concat() });
    }

    /// Erases the notes under `prefix` that are named by a number from `first` to `last`.
    pub(super) fn erase_range(&mut self, prefix: u8, first: u64, last: u64) {
        self.ops.push(Op::DeleteRange {
            scope: self.scope,
            first: numbered(prefix, first),
            last: numbered(prefix, last),
        });
    }

    pub(super) fn erase_all(&mut self, prefix: u8) {
        self.ops.push(Op::DeleteRange { scope: self.scope, first: vec![prefix], last: vec![prefix + 1] });
    }
}
