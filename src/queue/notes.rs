//! The small records that a durable queue keeps beside its messages, as keys and values in its scope.
//!
//! A key starts with one of the prefixes below. Numbers are big-endian.

use super::step::Step;
use crate::store::Op;

/// Followed by a sequence number. The value is two 32-bit counts of returns, and when the retry's wait ends.
pub(super) const RETURNS: u8 = b'r';
/// Followed by a deduplication key. The value is when the key is forgotten.
pub(super) const REMEMBERED: u8 = b'k';
/// Followed by a sequence number. The value is the `BCC` header that was taken off that message.
pub(super) const BCC_KEYS: u8 = b'h';
/// The whole key. Only a clean stop writes it. The value gives each lane's first message that was never delivered.
pub const UNDELIVERED: u8 = b'f';

impl Step {
    pub(super) fn note(&mut self, prefix: u8, name: &[u8], value: Vec<u8>) {
        self.ops.push(Op::Put { scope: self.scope, key: [&[prefix], name].concat(), value });
    }

    pub(super) fn erase(&mut self, prefix: u8, name: &[u8]) {
        self.ops.push(Op::Delete { scope: self.scope, key: [&[prefix], name].concat() });
    }
}
