//! Remembers where the latest messages lie in the active segment, so that one which several queues
//! enqueue is written once.

use ahash::AHashMap;

use crate::message::Message;
use crate::sync::contain;

/// A message is remembered until at least this weight of others has followed it.
const GENERATION_BYTES: usize = 1 << 19;

/// The message is held because its identity is its own only while it lives.
type Generation = AHashMap<(usize, u8), (u64, Message)>;

#[derive(Default)]
pub(super) struct RecentBodies {
    young: Generation,
    old: Generation,
    young_bytes: usize,
}

impl RecentBodies {
    /// The offset of an entry that holds `message`. If there is none, the one at `offset` is to be it.
    pub(super) fn find_or_note(&mut self, message: &Message, offset: u64) -> Option<u64> {
        let identity = message.identity()?;
        if let Some((earlier, _)) = self.young.get(&identity).or_else(|| self.old.get(&identity)) {
            return Some(*earlier);
        }
        if self.young_bytes >= GENERATION_BYTES {
            std::mem::swap(&mut self.young, &mut self.old);
            contain(|| self.young.clear());
            self.young_bytes = 0;
        }
        self.young.insert(identity, (offset, message.clone()));
        self.young_bytes += message.weight();
        None
    }
}

impl Drop for RecentBodies {
    fn drop(&mut self) {
        contain(|| self.young.clear());
        contain(|| self.old.clear());
    }
}
