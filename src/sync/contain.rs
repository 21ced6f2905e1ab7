//! Keeps a panic in a user's code from the thread that happened to run it.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs what may be anybody's waker or destructor. Its panic must not cost others their wake-ups, nor
/// end the holder of a turn or the store's thread.
#[inline]
pub fn contain(call: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(call)).is_err() {
        tracing::error!("a waker or the destructor of a message's body panicked");
    }
}
