//! The small records that a durable queue keeps beside its messages, as keys and values in its scope.
//!
//! A key starts with one of the letters below. Numbers are big-endian.

use super::step::Step;
use crate::store::Op;

/// Then a sequence number. The value is two 32-bit counts of returns, and when the wait ends.
pub(super) const RETURNS: u8 = b'r';
/// Then a deduplication key. The value is when it is forgotten.
pub(super) const REMEMBERED: u8 = b'k';
/// Alone, and left by a clean stop. The value gives each lane's first message that was never out.
pub const FRESH: u8 = b'f';

impl Step {
    pub(super) fn note(&mut self, letter: u8, name: &[u8], value: Vec<u8>) {
        self.ops.push(Op::Put { scope: self.scope, key: [&[letter], name].concat(), value });
    }

    pub(super) fn erase(&mut self, letter: u8, name: &[u8]) {
        self.ops.push(Op::Delete { scope: self.scope, key: [&[letter], name].concat() });
    }
}
