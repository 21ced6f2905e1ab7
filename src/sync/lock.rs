//! The locks that are taken off the way of a message.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Takes a lock whose holders leave nothing half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
