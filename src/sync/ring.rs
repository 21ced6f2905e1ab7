//! The ring that carries deliveries from a queue's turn to one consumer.
//!
//! Each slot has a stamp beside its value, so a delivery moves one cache line and the reader never
//! writes to it. Slots are allocated in chunks as the first lap reaches them, so a consumer that
//! gets little costs little.
//!
//! 1. There is one [`Writer`] and one [`Reader`]. The writer moves from thread to thread with the turn.
//! 2. The slot of the `n`th value is stamped `n` once it is written, counting from 1.
//! 3. The reader publishes how many values it has taken. The writer looks only when its own count
//!    says that the ring is full.
//! 4. The writer allocates a chunk before it stamps the last slot of the one before.
//!
//! Model: `a_ring_hands_over_every_value_once_and_in_order`.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::prefetch::prefetch;
use super::primitives::{Arc, AtomicU64, UnsafeCell};

/// How many slots there are up to the end of each chunk.
#[cfg(not(leveret_loom))]
const CHUNK_ENDS: [u32; 3] = [4, 32, 256];
#[cfg(leveret_loom)]
const CHUNK_ENDS: [u32; 3] = [1, 2, 2];

/// The most values that a ring holds.
pub const MAX_RING_SLOTS: u32 = CHUNK_ENDS[2];

/// The writer asks for the cache line of the slot this far ahead, which the reader had on the last lap.
const CLAIM_AHEAD: u32 = 8;
/// A reader that is behind asks for the line this far ahead.
const READ_AHEAD: u32 = 4;

#[repr(align(64))]
struct Slot<T> {
    stamp: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

/// A leaked `Box`, which the ring takes back when it is dropped.
type Chunk<T> = NonNull<[Slot<T>]>;

struct Shared<T> {
    capacity: u32,
    chunks: [UnsafeCell<Option<Chunk<T>>>; 3],
    taken: CachePadded<AtomicU64>,
}

/// Where one end stands.
struct Cursor<T> {
    slot: NonNull<Slot<T>>,
    /// Slots from this one to the end of its chunk.
    left: u32,
    chunk: u32,
    /// Values that this end has passed.
    count: u64,
}

/// The end that the turn holds.
pub struct Writer<T> {
    shared: Arc<Shared<T>>,
    at: Cursor<T>,
    /// The count up to which there is known to be room.
    room_until: u64,
}

/// The end that the consumer holds.
pub struct Reader<T> {
    shared: Arc<Shared<T>>,
    at: Cursor<T>,
}

// SAFETY: values only move through, and each end is used by one thread at a time, through `&mut`.
unsafe impl<T: Send> Send for Writer<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for Reader<T> {}
// SAFETY: a shared reader can only look at a stamp.
unsafe impl<T: Send> Sync for Reader<T> {}

/// A ring for `capacity` values, brought within 1 and [`MAX_RING_SLOTS`].
pub fn ring<T>(capacity: u32) -> (Writer<T>, Reader<T>) {
    let capacity: u32 = capacity.clamp(1, MAX_RING_SLOTS);
    let shared: Arc<Shared<T>> = Arc::new(Shared {
        capacity,
        chunks: std::array::from_fn(|_| UnsafeCell::new(None)),
        taken: CachePadded::new(AtomicU64::new(0)),
    });
    shared.allocate(0);
    let reader: Reader<T> = Reader { at: shared.start_of(0, 0), shared: Arc::clone(&shared) };
    (Writer { at: shared.start_of(0, 0), shared, room_until: capacity.into() }, reader)
}

impl<T> Shared<T> {
    fn chunk(&self, index: u32) -> Option<Chunk<T>> {
        // SAFETY: only the writer sets a chunk, once, and the reader asks after the stamp of rule 4.
        self.chunks[index as usize].with(|chunk| unsafe { *chunk })
    }

    /// For the writer alone, on a chunk that is not there yet.
    #[cold]
    fn allocate(&self, index: u32) {
        let start: u32 = index.checked_sub(1).map_or(0, |before| CHUNK_ENDS[before as usize]);
        let slots: Box<[Slot<T>]> = (start..CHUNK_ENDS[index as usize].min(self.capacity))
            .map(|_| Slot { stamp: AtomicU64::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) })
            .collect();
        let slots: Chunk<T> = NonNull::from(Box::leak(slots));
        // SAFETY: the reader does not look at this cell until the stamp of rule 4.
        self.chunks[index as usize].with_mut(|chunk| unsafe { *chunk = Some(slots) });
    }

    #[inline]
    fn chunk_after(&self, index: u32) -> u32 {
        if CHUNK_ENDS[index as usize] >= self.capacity { 0 } else { index + 1 }
    }

    #[inline]
    fn start_of(&self, chunk: u32, count: u64) -> Cursor<T> {
        let slots: Chunk<T> = self.chunk(chunk).expect("the writer allocates a chunk ahead");
        Cursor { slot: slots.cast(), left: slots.len() as u32, chunk, count }
    }
}

impl<T> Cursor<T> {
    #[inline]
    fn slot(&self) -> &Slot<T> {
        // SAFETY: the cursor points into a chunk, and its end keeps the chunks alive.
        unsafe { self.slot.as_ref() }
    }

    #[inline(always)]
    fn advance(&mut self, shared: &Shared<T>) {
        self.count += 1;
        self.left -= 1;
        if self.left == 0 {
            *self = shared.start_of(shared.chunk_after(self.chunk), self.count);
        } else {
            // SAFETY: `left` says that the chunk goes on.
            self.slot = unsafe { self.slot.add(1) };
        }
    }
}

impl<T> Writer<T> {
    /// Whether a push would succeed.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        if self.at.count == self.room_until {
            // Acquire pairs with the Release in `Reader::pop`: its read ends before the slot is reused.
            self.room_until = self.shared.taken.load(Acquire) + u64::from(self.shared.capacity);
        }
        self.at.count != self.room_until
    }

    /// How many pushes are sure to succeed. There may be more room, which [`has_room`](Writer::has_room) finds.
    #[inline(always)]
    pub fn known_room(&self) -> u64 {
        self.room_until - self.at.count
    }

    /// How many values the reader had taken a moment ago.
    pub fn taken(&self) -> u64 {
        self.shared.taken.load(Relaxed)
    }

    /// Adds a value.
    ///
    /// # Panics
    ///
    /// If the ring is full: ask [`has_room`](Writer::has_room) first.
    #[inline(always)]
    pub fn push(&mut self, value: T) {
        assert!(self.has_room(), "a push to a full ring");
        if self.at.left == 1 {
            let next: u32 = self.shared.chunk_after(self.at.chunk);
            if self.shared.chunk(next).is_none() {
                self.shared.allocate(next);
            }
        }
        if self.at.left > CLAIM_AHEAD && self.known_room() > CLAIM_AHEAD.into() {
            prefetch::<true, _>(self.at.slot.as_ptr().wrapping_add(CLAIM_AHEAD as usize));
        }
        // SAFETY: there is room, so the reader has taken what this slot held, and it does not come
        // back until the stamp below.
        self.at.slot().value.with_mut(|slot| unsafe { slot.write(MaybeUninit::new(value)) });
        // Release pairs with the Acquire in `Reader::is_ready`: the value and the next chunk are written.
        self.at.slot().stamp.store(self.at.count + 1, Release);
        self.at.advance(&self.shared);
    }
}

impl<T> Reader<T> {
    /// Whether a pop would give a value.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.at.slot().stamp.load(Acquire) == self.at.count + 1
    }

    /// Asks for the cache lines that the next pop will touch.
    #[inline]
    pub fn warm(&self) {
        prefetch::<false, _>(self.at.slot.as_ptr());
        prefetch::<false, _>(self.at.slot.as_ptr().wrapping_add(1));
        prefetch::<true, _>(&raw const self.shared.taken);
    }

    /// The oldest value, where it lies.
    #[inline(always)]
    pub fn front(&mut self) -> Option<&T> {
        // SAFETY: as in `pop`, which cannot run while this borrow lasts.
        self.is_ready().then(|| self.at.slot().value.with(|slot| unsafe { (*slot).assume_init_ref() }))
    }

    /// Takes the oldest value.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if !self.is_ready() {
            return None;
        }
        // SAFETY: the stamp says that the slot holds this lap's value, and the writer leaves it alone
        // until the store below. The cursor moves on, so it is read once.
        let value: T = self.at.slot().value.with(|slot| unsafe { (*slot).assume_init_read() });
        self.at.advance(&self.shared);
        if self.at.left > READ_AHEAD && self.is_ready() {
            prefetch::<false, _>(self.at.slot.as_ptr().wrapping_add(READ_AHEAD as usize));
        }
        self.shared.taken.store(self.at.count, Release);
        Some(value)
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        let taken: u64 = self.taken.load(Relaxed);
        for chunk in (0..CHUNK_ENDS.len() as u32).filter_map(|index| self.chunk(index)) {
            // SAFETY: both ends are gone, and the chunk is the `Box` that `allocate` leaked.
            let slots: Box<[Slot<T>]> = unsafe { Box::from_raw(chunk.as_ptr()) };
            for slot in slots.iter().filter(|slot| slot.stamp.load(Relaxed) > taken) {
                // SAFETY: a stamp past `taken` marks a value that was written and never read.
                slot.value.with_mut(|value| unsafe { (*value).assume_init_drop() });
            }
        }
    }
}

#[cfg(all(test, not(leveret_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_ring_of_any_size_holds_just_that_many_lap_after_lap() {
        for capacity in [1, 3, 4, 5, 32, 33, 256] {
            let (mut writer, mut reader) = ring(capacity);
            let mut pushed = 0;
            for popped in 0..3 * capacity {
                while writer.has_room() {
                    writer.push(Box::new(pushed));
                    pushed += 1;
                }
                assert_eq!(pushed - popped, capacity);
                assert_eq!(reader.pop(), Some(Box::new(popped)));
            }
        }
    }

    #[test]
    fn values_left_in_a_ring_are_dropped_once() {
        let value = Arc::new(());
        let (mut writer, mut reader) = ring(6);
        for _ in 0..9 {
            writer.push(Arc::clone(&value));
            if !writer.has_room() {
                reader.pop();
            }
        }
        drop((writer, reader));
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
