//! Tells any number of listeners that something may have changed. They look for themselves.
//!
//! 1. A listener calls [`Notices::listen`], and then looks once.
//! 2. Whoever makes a change calls [`Notices::post`] afterwards.
//!
//! Both fence between their write and their read, so the listener sees the change or is woken.
//!
//! Model: `a_listener_sees_a_change_or_is_woken`.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use super::primitives::fence;
use super::{Counter, Snapshot, lock};

/// The wakers of those who listen for changes.
#[derive(Default)]
pub struct Notices {
    posted: Counter,
    listeners: Snapshot<Vec<Waker>>,
    changing: Mutex<()>,
}

impl Notices {
    /// How many there have been, for a simulation that has no thread to wake.
    #[cfg(feature = "internals")]
    pub fn count(&self) -> u64 {
        self.posted.get()
    }

    /// Has `waker` woken at each notice. It may be woken in a queue's turn.
    pub fn listen(&self, waker: &Waker) {
        let _changing = lock(&self.changing);
        self.listeners.edit(|listeners| listeners.push(waker.clone()));
        fence(SeqCst);
    }

    /// Undoes [`listen`](Notices::listen).
    pub fn unlisten(&self, waker: &Waker) {
        let _changing = lock(&self.changing);
        self.listeners.edit(|listeners| listeners.retain(|other| other.data() != waker.data()));
    }

    /// Posts one.
    pub fn post(&self) {
        self.posted.add(1);
        fence(SeqCst);
        self.listeners.load().iter().for_each(Waker::wake_by_ref);
    }
}
