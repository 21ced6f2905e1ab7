//! A shared value that one owner lends out often. It is like an `Arc`, but lending costs no atomic operation.
//!
//! 1. The count starts at `STOCK`, all of which is the lender's. A loan takes one from the lender's own tally.
//! 2. A loan that is dropped subtracts its one, and the lender subtracts what it has left.
//! 3. Whoever brings the count to zero frees the value.
//!
//! Model: `a_lent_value_is_dropped_once_and_after_every_use`.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam_utils::CachePadded;

use super::primitives::AtomicU64;

/// At one loan a nanosecond, this lasts five centuries.
const STOCK: u64 = u64::MAX;

struct Shared<T> {
    /// Each loan that ends changes it, so it has a cache line to itself.
    count: CachePadded<AtomicU64>,
    value: T,
}

/// Keeps the value alive. It owns one of the count.
pub struct Loan<T>(NonNull<Shared<T>>);

/// Makes loans. It owns `left` of the count, which is never zero.
pub struct Lender<T> {
    shared: NonNull<Shared<T>>,
    left: u64,
}

// SAFETY: as for an `Arc`: any thread may refer to the value, and any may be the one to drop it.
unsafe impl<T: Send + Sync> Send for Loan<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Loan<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Send for Lender<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Lender<T> {}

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

impl<T> Lender<T> {
    /// Takes charge of a value.
    pub fn new(value: T) -> Lender<T> {
        Lender { shared: Shared::allocate(value, STOCK), left: STOCK }
    }

    /// One more way to reach the value, which may outlive the lender.
    #[inline(always)]
    pub fn lend(&mut self) -> Loan<T> {
        assert!(self.left > 1, "the stock of loans has run out");
        self.left -= 1;
        Loan(self.shared)
    }
}

impl<T> Loan<T> {
    /// The only loan of a value that has no lender.
    pub fn only(value: T) -> Loan<T> {
        Loan(Shared::allocate(value, 1))
    }
}

impl<T> Deref for Loan<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: its part of the count keeps the value alive.
        unsafe { &self.0.as_ref().value }
    }
}

impl<T> Deref for Lender<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: its part of the count keeps the value alive.
        unsafe { &self.shared.as_ref().value }
    }
}

impl<T> Drop for Loan<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: rule 2.
        unsafe { Shared::give_up(self.0, 1) };
    }
}

impl<T> Drop for Lender<T> {
    fn drop(&mut self) {
        // SAFETY: rule 2.
        unsafe { Shared::give_up(self.shared, self.left) };
    }
}
