//! The storage of one lane: a circle of slots, each with a value and its ticket.
//!
//! Slots are allocated in chunks as the first lap reaches them, so a lane that is not used costs little.
//! Nothing here synchronises. The ring decides who may touch which slot.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use crate::sync::prefetch::prefetch;
use crate::sync::primitives::UnsafeCell;

/// How many slots there are up to the end of each chunk.
#[cfg(not(leveret_loom))]
pub(super) const CHUNK_ENDS: [u32; 3] = [4, 32, 256];
#[cfg(leveret_loom)]
pub(super) const CHUNK_ENDS: [u32; 3] = [1, 2, 3];

/// The most slots that a consumer's ring is given. Models of a ring by itself may have one more.
pub const MAX_RING_SLOTS: u32 = CHUNK_ENDS[2] - cfg!(leveret_loom) as u32;

/// With a queue's entry as its value, a slot fills one cache line.
#[repr(align(64))]
struct Slot<T>(UnsafeCell<MaybeUninit<(u64, T)>>);

/// A leaked `Box`, which the lane takes back when it is dropped.
type Chunk<T> = NonNull<[Slot<T>]>;

/// The slots of one lane.
pub(super) struct Slots<T> {
    capacity: u32,
    chunks: [UnsafeCell<Option<Chunk<T>>>; 3],
}

/// A position in a lane's [`Slots`].
pub(super) struct Cursor<T> {
    slot: NonNull<Slot<T>>,
    /// Slots from `slot` to the end of its chunk. At zero, the position is the start of `next_chunk`.
    left: u32,
    next_chunk: u32,
}

impl<T> Clone for Cursor<T> {
    fn clone(&self) -> Cursor<T> {
        *self
    }
}

impl<T> Copy for Cursor<T> {}

impl<T> Slots<T> {
    pub(super) fn new(capacity: u32) -> Slots<T> {
        Slots { capacity, chunks: std::array::from_fn(|_| UnsafeCell::new(None)) }
    }

    /// A cursor at the start of a chunk, which is allocated if no value was ever written to it.
    ///
    /// # Safety
    ///
    /// The caller is the lane's producer, or has acquired a value that was written to this chunk.
    #[inline]
    unsafe fn enter(&self, index: u32) -> Cursor<T> {
        let cell = &self.chunks[index as usize];
        // SAFETY: only the producer writes the cell, once, before the chunk's first value.
        let chunk = cell.with(|chunk| unsafe { *chunk }).unwrap_or_else(|| {
            let chunk = self.allocate(index as usize);
            // SAFETY: the chunk has no value yet, so the caller is the producer and nobody else looks.
            cell.with_mut(|cell| unsafe { *cell = Some(chunk) });
            chunk
        });
        let next_chunk = if CHUNK_ENDS[index as usize] >= self.capacity { 0 } else { index + 1 };
        Cursor { slot: chunk.cast(), left: chunk.len() as u32, next_chunk }
    }

    #[cold]
    fn allocate(&self, index: usize) -> Chunk<T> {
        let start = index.checked_sub(1).map_or(0, |before| CHUNK_ENDS[before]);
        let slots = start..CHUNK_ENDS[index].min(self.capacity);
        NonNull::from(Box::leak(slots.map(|_| Slot(UnsafeCell::new(MaybeUninit::uninit()))).collect()))
    }
}

/// Frees the chunks. The values in them must have been taken.
impl<T> Drop for Slots<T> {
    fn drop(&mut self) {
        for cell in &self.chunks {
            // SAFETY: nobody else can reach the lane, and a chunk is the `Box` that `allocate` leaked.
            cell.with(|chunk| drop(unsafe { (*chunk).map(|chunk| Box::from_raw(chunk.as_ptr())) }));
        }
    }
}

/// Each method that takes `slots` must be given the same ones for the whole life of the cursor.
impl<T> Cursor<T> {
    /// The position of a lane's first value.
    pub(super) const START: Cursor<T> = Cursor { slot: NonNull::dangling(), left: 0, next_chunk: 0 };

    /// # Safety
    ///
    /// As for [`Slots::enter`].
    #[inline(always)]
    unsafe fn slot<'a>(&mut self, slots: &'a Slots<T>) -> &'a Slot<T> {
        // SAFETY: the caller's promise. After that, `slot` points into a chunk that `slots` keeps alive.
        unsafe {
            if self.left == 0 {
                *self = slots.enter(self.next_chunk);
            }
            self.slot.as_ref()
        }
    }

    /// Moves past the slot that [`slot`](Cursor::slot) has just given.
    #[inline(always)]
    fn advance(&mut self) {
        self.left -= 1;
        // SAFETY: the result is in the chunk or just past its end.
        self.slot = unsafe { self.slot.add(1) };
    }

    /// Fills the slot with what `draw` gives, if anything, and moves on. Returns the value where it lies.
    ///
    /// The slot is found first and the value looked at afterwards, so that it goes there with no stop on the stack.
    ///
    /// # Safety
    ///
    /// The caller is the lane's producer, and has acquired the taking of any value that the slot held. It
    /// does not use the result once the value is committed or taken.
    #[inline(always)]
    pub(super) unsafe fn write<'a>(
        &mut self,
        slots: &'a Slots<T>,
        ticket: u64,
        draw: impl FnOnce() -> Option<T>,
    ) -> Option<&'a T> {
        // SAFETY: the caller's promise.
        let written: &T = unsafe {
            let (slot, value) = (self.slot(slots), draw()?);
            slot.0.with_mut(|slot| {
                let pair: *mut (u64, T) = slot.cast();
                (&raw mut (*pair).0).write(ticket);
                (&raw mut (*pair).1).write(value);
                &(*pair).1
            })
        };
        self.advance();
        Some(written)
    }

    /// Changes the slot's ticket and moves on.
    ///
    /// # Safety
    ///
    /// The caller is the lane's producer, and the slot holds a value that it has not committed.
    pub(super) unsafe fn renumber(&mut self, slots: &Slots<T>, ticket: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.slot(slots).0.with_mut(|slot| (*slot).assume_init_mut().0 = ticket) };
        self.advance();
    }

    /// The slot's ticket and value, where they lie.
    ///
    /// # Safety
    ///
    /// The slot holds a value whose write the caller has acquired, and which stays there for `'a`.
    #[inline(always)]
    pub(super) unsafe fn peek<'a>(&mut self, slots: &'a Slots<T>) -> &'a (u64, T) {
        // SAFETY: the caller's promise.
        unsafe { self.slot(slots).0.with(|slot| (*slot).assume_init_ref()) }
    }

    /// Takes the slot's value and moves on.
    ///
    /// # Safety
    ///
    /// As for [`peek`](Cursor::peek), and nobody else takes the value.
    #[inline(always)]
    pub(super) unsafe fn take(&mut self, slots: &Slots<T>) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            self.slot(slots);
            self.take_peeked()
        }
    }

    /// The same, for a cursor that has not moved since a [`peek`](Cursor::peek).
    ///
    /// # Safety
    ///
    /// As for [`take`](Cursor::take).
    #[inline(always)]
    pub(super) unsafe fn take_peeked(&mut self) -> T {
        // SAFETY: the caller's promise. The peek has left `slot` in a chunk.
        let value = unsafe { self.slot.as_ref().0.with(|slot| (&raw const (*(*slot).as_ptr()).1).read()) };
        self.advance();
        value
    }

    /// Asks for the cache line of the slot that is `ahead` of this one, if it is in the same chunk.
    #[inline(always)]
    pub(super) fn prefetch<const TO_WRITE: bool>(&self, ahead: u32) {
        if ahead < self.left {
            prefetch::<TO_WRITE, _>(self.slot.as_ptr().wrapping_add(ahead as usize));
        }
    }
}
