//! How requests reach a thread of the store. Sending takes no lock and never waits for another thread.
//!
//! A sender holds the stack only while it pushes. Once the [`Inbox`] is dropped, the last to let go of the
//! stack drops what is in it, so no request is left unanswered.

use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use crate::sync::{Chain, Stack};

/// The receiving end.
pub(super) struct Inbox<T> {
    stack: Arc<Stack<T>>,
    /// Requests that have left `stack`, oldest first.
    next: Option<T>,
    taken: Chain<T>,
}

/// The sending end.
pub(super) struct Sender<T> {
    stack: Weak<Stack<T>>,
    receiver: Option<Thread>,
}

impl<T> Inbox<T> {
    pub(super) fn new() -> Inbox<T> {
        let stack = Arc::new(Stack::default());
        Inbox { next: None, taken: stack.take(), stack }
    }

    /// A sender that wakes nobody, until it is told [whom](Sender::wake_on_send).
    pub(super) fn sender(&self) -> Sender<T> {
        Sender { stack: Arc::downgrade(&self.stack), receiver: None }
    }

    /// The oldest request, if there is one.
    pub(super) fn try_next(&mut self) -> Option<T> {
        self.next.take().or_else(|| self.taken.next()).or_else(|| {
            self.taken = self.stack.take();
            self.taken.next()
        })
    }

    #[cfg(feature = "internals")]
    pub(super) fn is_empty(&mut self) -> bool {
        self.next = self.try_next();
        self.next.is_none()
    }

    /// Sleeps until there is a request, or until `deadline`.
    pub(super) fn next_before(&mut self, deadline: Option<Instant>) -> Option<T> {
        loop {
            if let Some(request) = self.try_next() {
                return Some(request);
            }
            match deadline {
                Some(deadline) => thread::park_timeout(deadline.checked_duration_since(Instant::now())?),
                None => thread::park(),
            }
        }
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Sender<T> {
        Sender { stack: self.stack.clone(), receiver: self.receiver.clone() }
    }
}

impl<T> Sender<T> {
    pub(super) fn wake_on_send(&mut self, receiver: Thread) {
        self.receiver = Some(receiver);
    }

    /// Returns false, and drops `request`, if the inbox is gone.
    pub(super) fn send(&self, request: T) -> bool {
        let Some(stack) = self.stack.upgrade() else { return false };
        stack.push(request);
        if let Some(receiver) = &self.receiver {
            receiver.unpark();
        }
        true
    }
}
