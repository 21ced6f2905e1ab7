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
    receiver: Option<Receiver>,
}

/// Whom a sender wakes.
#[derive(Clone)]
pub(super) enum Receiver {
    Thread(Thread),
    #[cfg(feature = "cluster")]
    Task(Arc<atomic_waker::AtomicWaker>),
}

impl From<Thread> for Receiver {
    fn from(thread: Thread) -> Receiver {
        Receiver::Thread(thread)
    }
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
    pub(super) fn wake_on_send(&mut self, receiver: impl Into<Receiver>) {
        self.receiver = Some(receiver.into());
    }

    /// Returns false, and drops `request`, if the inbox is gone.
    pub(super) fn send(&self, request: T) -> bool {
        let is_sent = self.send_quietly(request);
        self.wake();
        is_sent
    }

    /// Like [`send`](Sender::send), but the receiver may not notice until the next wake.
    pub(super) fn send_quietly(&self, request: T) -> bool {
        self.stack.upgrade().map(|stack| stack.push(request)).is_some()
    }

    pub(super) fn wake(&self) {
        match &self.receiver {
            Some(Receiver::Thread(thread)) => thread.unpark(),
            #[cfg(feature = "cluster")]
            Some(Receiver::Task(task)) => task.wake(),
            None => {}
        }
    }
}
