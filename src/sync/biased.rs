//! A reference count that is biased to one owner. It is like an `Arc`, but the owner makes new references with no
//! atomic operation, which saves one of the five in a message's way from publish to ack.
//!
//! 1. The count starts at `STOCK`, all of which is the owner's. A new reference takes one of the owner's part.
//! 2. A reference that is dropped subtracts its one, and the owner subtracts what it has left.
//! 3. Whoever brings the count to zero frees the value.
//!
//! Model: `a_biased_arc_drops_its_value_once_and_after_every_use`.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam_utils::CachePadded;

use super::primitives::AtomicU64;

/// At one reference a nanosecond, this lasts five centuries.
const STOCK: u64 = u64::MAX;

struct Shared<T> {
    /// Each reference that ends changes it, so it has a cache line to itself.
    count: CachePadded<AtomicU64>,
    value: T,
}

/// Keeps the value alive. It owns one of the count.
pub struct BiasedArc<T>(NonNull<Shared<T>>);

/// Makes references. It owns `left` of the count, which is never zero.
pub struct BiasedOwner<T> {
    shared: NonNull<Shared<T>>,
    left: u64,
}

// SAFETY: as for an `Arc`: any thread may refer to the value, and any may be the one to drop it.
unsafe impl<T: Send + Sync> Send for BiasedArc<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for BiasedArc<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Send for BiasedOwner<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for BiasedOwner<T> {}

impl<T> Shared<T> {
    fn allocate(value: T, count: u64) -> NonNull<Shared<T>> {
        NonNull::from(Box::leak(Box::new(Shared { count: AtomicU64::new(count).into(), value })))
    }

    /// # Safety
    ///
    /// The caller owns `part` of the count, and does not use `this` again.
    #[inline(always)]
    unsafe fn give_up(this: NonNull<Shared<T>>, part: u64) {
        // SAFETY: the caller's part keeps it alive until the subtraction, and then rule 3 applies.
        unsafe {
            let count: &AtomicU64 = &this.as_ref().count;
            // Release pairs with the load in `free`: every use comes before the value is dropped.
            if count.fetch_sub(part, Release) == part {
                Shared::free(this);
            }
        }
    }

    /// # Safety
    ///
    /// The caller has brought the count to zero.
    #[inline(never)]
    unsafe fn free(this: NonNull<Shared<T>>) {
        // SAFETY: nobody else is left, and it is the `Box` that `allocate` leaked.
        unsafe {
            // A fence would do, but ThreadSanitizer does not see fences.
            this.as_ref().count.load(Acquire);
            drop(Box::from_raw(this.as_ptr()));
        }
    }
}

impl<T> BiasedOwner<T> {
    /// Takes charge of a value.
    pub fn new(value: T) -> BiasedOwner<T> {
        BiasedOwner { shared: Shared::allocate(value, STOCK), left: STOCK }
    }

    /// One more way to reach the value, which may outlive the owner.
    #[inline(always)]
    pub fn new_ref(&mut self) -> BiasedArc<T> {
        assert!(self.left > 1, "the stock of references has run out");
        self.left -= 1;
        BiasedArc(self.shared)
    }
}

impl<T> BiasedArc<T> {
    /// The only reference of a value that has no owner.
    pub fn only(value: T) -> BiasedArc<T> {
        BiasedArc(Shared::allocate(value, 1))
    }
}

impl<T> Deref for BiasedArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: its part of the count keeps the value alive.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T> Deref for BiasedOwner<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: its part of the count keeps the value alive.
        unsafe { &self.shared.as_ref().value }
    }
}

impl<T> Drop for BiasedArc<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: rule 2.
        unsafe { Shared::give_up(self.0, 1) };
    }
}

impl<T> Drop for BiasedOwner<T> {
    fn drop(&mut self) {
        // SAFETY: rule 2.
        unsafe { Shared::give_up(self.shared, self.left) };
    }
}
