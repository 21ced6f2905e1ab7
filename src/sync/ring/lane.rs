//! One lane of a ring: a buffer that one producer at a time writes, and what that producer knows.
//!
//! Lanes form a list that only grows. The first is the writer's. The second is kept for the thread that
//! added it, which is often the only sender, so that borrowing it takes no atomic operation. Any sender may
//! borrow the others, and adds one only when it finds them all borrowed.
//!
//! Models: `two_senders_and_the_writer_share_a_ring`, `two_senders_share_a_ring_with_its_reader`,
//! `a_lanes_record_passes_its_values_on_to_the_reader`.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::credit::Returned;
use super::slots::{Cursor, Slots};
use crate::sync::cells::Counter;
use crate::sync::primitives::{AtomicBool, AtomicPtr, AtomicU64, UnsafeCell, thread_local};

/// The index of the lane that one thread has to itself.
const OWNED_LANE: u8 = 1;

static THREADS: Counter = Counter::new(0);

thread_local! {
    /// No two threads ever have the same.
    static THREAD_NUMBER: u64 = THREADS.add(1);
}

/// The sizes by which a ring counts its values.
pub trait Measure {
    /// The memory that the value takes.
    fn memory_bytes(&self) -> u64;

    /// The size that prefetch counts.
    fn body_bytes(&self) -> u64;
}

pub(super) struct Lane<T> {
    pub(super) index: u8,
    /// The number of the thread that added it.
    maker: u64,
    pub(super) slots: Slots<T>,
    next: AtomicPtr<Lane<T>>,
    /// The count of values sent after this lane's last commit, once another lane has been about to commit.
    committed: AtomicU64,
    /// Where the reader stands in this lane, while it is reading another. Only the reader touches it.
    pub(super) read: UnsafeCell<Cursor<T>>,
    pub(super) write: WriteSide<T>,
}

/// The part of a lane that changes with every commit.
#[repr(align(64))]
pub(super) struct WriteSide<T> {
    is_borrowed: AtomicBool,
    /// Only the lane's borrower touches it.
    pub(super) producer: UnsafeCell<Producer<T>>,
    /// The memory of all that the lane has committed. It and `body_bytes` lag the commit word by a moment.
    pub(super) memory_bytes: Counter,
    pub(super) body_bytes: Counter,
    /// How many values its senders asked to have counted apart.
    pub(super) marked: Counter,
}

/// What a lane's producer keeps from one commit to the next.
pub(super) struct Producer<T> {
    pub(super) at: Cursor<T>,
    pub(super) returned: Returned,
    /// The memory of all that the ring was sent, as of `returned`, plus what this lane has written since.
    pub(super) sent_bytes: u64,
    /// What this lane has written since its ring was last weighed.
    pub(super) unweighed_bytes: u64,
}

impl<T> Default for Producer<T> {
    fn default() -> Producer<T> {
        Producer { at: Cursor::START, returned: Returned::default(), sent_bytes: 0, unweighed_bytes: 0 }
    }
}

impl<T> Producer<T> {
    /// The memory of the values in the ring. Values that the reader has taken meanwhile are still counted.
    #[inline(always)]
    pub(super) fn held_bytes(&self) -> u64 {
        self.sent_bytes.saturating_sub(self.returned.taken_bytes)
    }
}

impl<T> Lane<T> {
    /// A lane that its maker has borrowed.
    pub(super) fn new(index: u8, capacity: u32) -> Lane<T> {
        Lane {
            index,
            maker: THREAD_NUMBER.try_with(|number| *number).unwrap_or(u64::MAX),
            slots: Slots::new(capacity),
            next: AtomicPtr::new(ptr::null_mut()),
            committed: AtomicU64::new(0),
            read: UnsafeCell::new(Cursor::START),
            write: WriteSide {
                is_borrowed: AtomicBool::new(true),
                producer: UnsafeCell::new(Producer::default()),
                memory_bytes: Counter::default(),
                body_bytes: Counter::default(),
                marked: Counter::default(),
            },
        }
    }

    #[inline(always)]
    pub(super) fn next(&self) -> Option<&Lane<T>> {
        // SAFETY: a lane in the list lives as long as the first. Acquire pairs with the Release in
        // `append`: the lane is built.
        unsafe { self.next.load(Acquire).as_ref() }
    }

    /// Adds a lane after this one, borrowed by the caller. `None` if another was added first.
    #[cold]
    pub(super) fn append(&self, index: u8, capacity: u32) -> Option<&Lane<T>> {
        let lane = Box::into_raw(Box::new(Lane::new(index, capacity)));
        let is_added = self.next.compare_exchange(ptr::null_mut(), lane, Release, Relaxed).is_ok();
        // SAFETY: the list now keeps the lane alive, or else it is still our `Box`.
        unsafe { if is_added { Some(&*lane) } else { (drop(Box::from_raw(lane)), None).1 } }
    }

    #[inline(always)]
    pub(super) fn try_borrow(&self) -> bool {
        if self.index == OWNED_LANE {
            // No other thread touches the flag. It keeps this one from borrowing the lane twice.
            let is_free = THREAD_NUMBER.try_with(|number| *number == self.maker).unwrap_or(false)
                && !self.write.is_borrowed.load(Relaxed);
            if is_free {
                self.write.is_borrowed.store(true, Relaxed);
            }
            return is_free;
        }
        // Acquire pairs with the Release in `give_back`: the last borrower's writes are seen.
        self.write.is_borrowed.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    pub(super) fn give_back(&self) {
        self.write.is_borrowed.store(false, Release);
    }

    /// Records that this lane's values with tickets below `sent` are committed.
    pub(super) fn record(&self, sent: u64) {
        // Release pairs with the Acquire in `committed`, and passes on the writes of those values.
        self.committed.fetch_max(sent, Release);
    }

    pub(super) fn committed(&self) -> u64 {
        self.committed.load(Acquire)
    }
}

impl<T> Drop for Lane<T> {
    fn drop(&mut self) {
        let next = self.next.load(Relaxed);
        if !next.is_null() {
            // SAFETY: nobody else can reach the list, and the lane is the `Box` that `append` made.
            drop(unsafe { Box::from_raw(next) });
        }
    }
}
