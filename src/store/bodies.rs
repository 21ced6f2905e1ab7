//! Remembers where the latest messages lie in the active segment, so that one which several queues
//! enqueue is written once.

use ahash::AHashMap;

use crate::message::Message;
use crate::sync::contain;

/// A message is remembered until at least this weight of others has followed it.
const GENERATION_BYTES: usize = 1 << 19;
/// A message this heavy is remembered for as long as anybody else holds it, which costs no memory.
const HEAVY_BYTES: usize = 1 << 15;

/// The offset of each message's record, by its identity. The message is held because its identity is its
/// own only while it lives.
type Generation = AHashMap<(usize, u8), (u64, Message)>;

#[derive(Default)]
pub(super) struct RecentBodies {
    young: Generation,
    old: Generation,
    heavy: Generation,
    young_bytes: usize,
}

impl RecentBodies {
    /// The offset of a record that holds `message`.
    pub(super) fn find(&self, message: &Message) -> Option<u64> {
        let identity = message.identity()?;
        let found = match message.weight() {
            HEAVY_BYTES.. => self.heavy.get(&identity),
            _ => self.young.get(&identity).or_else(|| self.old.get(&identity)),
        };
        found.map(|(offset, _)| *offset)
    }

    /// Notes that the record at `offset` holds `message`.
    pub(super) fn note(&mut self, message: &Message, offset: u64) {
        if self.young_bytes >= GENERATION_BYTES {
            std::mem::swap(&mut self.young, &mut self.old);
            contain(|| self.young.clear());
            self.release_unused();
            self.young_bytes = 0;
        }
        self.young_bytes += message.weight();
        // If only the op holds it, no other can name it.
        let Some(identity) = message.identity().filter(|_| message.holders() > 1) else { return };
        let generation = if message.weight() >= HEAVY_BYTES { &mut self.heavy } else { &mut self.young };
        generation.insert(identity, (offset, message.clone()));
    }

    /// Lets go of the heavy messages that nobody else holds. A segment has at most a few thousand heavy ones.
    pub(super) fn release_unused(&mut self) {
        contain(|| self.heavy.retain(|_, (_, message)| message.holders() > 1));
    }
}

impl Drop for RecentBodies {
    fn drop(&mut self) {
        for generation in [&mut self.young, &mut self.old, &mut self.heavy] {
            contain(|| generation.clear());
        }
    }
}
