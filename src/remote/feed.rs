//! What a remote consumer and the driver share. It outlasts any one connection.
//!
//! Its deliveries are numbered in one rising sequence over all connections, so that the number of one from
//! before a reconnect never names a later one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use super::target::Target;
use crate::engine::queues::{ConsumerSpec, Entry};
use crate::error::Error;
use crate::sync::{Counter, Latch, contain, lock};

/// One remote consumer.
pub struct Feed {
    /// Its [source](super::Settler::source).
    pub(super) source: u64,
    pub(super) queue: Arc<Target>,
    pub(super) spec: ConsumerSpec,
    pub(super) prefetch: Counter,
    /// Set once it is not to be started again.
    pub(super) is_stopping: Latch<()>,
    /// Set when its owner drops it, to the number of the last delivery that was received.
    pub(super) departed_after: Latch<u64>,
    /// The number of the last delivery that has come.
    pub(super) last_seq: Counter,
    /// Deliveries up to this number came on a channel that has closed, so the broker has them back.
    stale_through: Counter,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    entries: VecDeque<Entry>,
    end: Option<Error>,
    waker: Option<Waker>,
}

impl Feed {
    pub(super) fn new(source: u64, queue: &Arc<Target>, spec: ConsumerSpec) -> Feed {
        Feed {
            source,
            queue: Arc::clone(queue),
            prefetch: Counter::new(spec.prefetch.into()),
            spec,
            is_stopping: Latch::default(),
            departed_after: Latch::default(),
            last_seq: Counter::default(),
            stale_through: Counter::default(),
            inbox: Mutex::default(),
        }
    }

    /// Hands over `entries`, and leaves that empty.
    pub(super) fn deliver(&self, entries: &mut VecDeque<Entry>) {
        self.edit(|inbox| match inbox.entries.is_empty() {
            true => std::mem::swap(&mut inbox.entries, entries),
            false => inbox.entries.append(entries),
        });
    }

    /// Says why nothing more will come. Only the first reason counts.
    pub(super) fn end(&self, why: Error) {
        self.is_stopping.set(());
        self.edit(|inbox| _ = inbox.end.get_or_insert(why));
    }

    /// Withdraws all deliveries so far.
    pub(super) fn invalidate(&self) {
        self.stale_through.set(self.last_seq.get());
        lock(&self.inbox).entries.clear();
    }

    pub(super) fn is_stale(&self, entry: &Entry) -> bool {
        entry.seq <= self.stale_through.get()
    }

    fn edit(&self, edit: impl FnOnce(&mut Inbox)) {
        let mut inbox = lock(&self.inbox);
        edit(&mut inbox);
        let waker = inbox.waker.take();
        drop(inbox);
        contain(|| waker.into_iter().for_each(Waker::wake));
    }

    /// Fills the empty `buffer`, or gives the end. Otherwise `waker`, if there is one, is woken for either.
    pub(super) fn poll_fill(
        &self,
        buffer: &mut VecDeque<Entry>,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), Error>> {
        let mut inbox = lock(&self.inbox);
        if !inbox.entries.is_empty() {
            std::mem::swap(&mut inbox.entries, buffer);
            return Poll::Ready(Ok(()));
        }
        if let Some(end) = &inbox.end {
            return Poll::Ready(Err(end.clone()));
        }
        let replaced = waker.map(|waker| inbox.waker.replace(waker.clone()));
        drop((inbox, replaced));
        Poll::Pending
    }
}
