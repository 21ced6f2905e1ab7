//! What a remote consumer and the driver share. It outlasts any one connection.
//!
//! Its deliveries are numbered in one rising sequence over all connections, so that the number of one from
//! before a reconnect never names a later one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use super::target::Target;
use crate::engine::queues::{ConsumerSpec, Entry, OFFSET_HEADER};
use crate::error::Error;
use crate::message::Table;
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
    /// For a stream's consumer that has no group to keep its place: the offset after the last delivery that has come.
    /// It is zero before the first.
    next_offset: Option<Counter>,
    inbox: Mutex<Inbox>,
}

#[derive(Default)]
struct Inbox {
    entries: VecDeque<Entry>,
    end: Option<Error>,
    waker: Option<Waker>,
}

/// Whether a consumer of `queue` reads a stream, and has no group.
pub(super) fn keeps_own_place(queue: &Target, spec: &ConsumerSpec) -> bool {
    queue.is_stream.get().is_some() && spec.arguments.get("x-stream-group").is_none()
}

impl Feed {
    pub(super) fn new(source: u64, queue: &Arc<Target>, spec: ConsumerSpec) -> Feed {
        Feed {
            source,
            queue: Arc::clone(queue),
            prefetch: Counter::new(spec.prefetch.into()),
            next_offset: keeps_own_place(queue, &spec).then(Counter::default),
            spec,
            is_stopping: Latch::default(),
            departed_after: Latch::default(),
            last_seq: Counter::default(),
            stale_through: Counter::default(),
            inbox: Mutex::default(),
        }
    }

    /// The arguments that start it now. A stream's consumer goes on where it was.
    pub(super) fn arguments(&self) -> Table {
        let mut arguments = self.spec.arguments.clone();
        if let Some(offset @ 1..) = self.next_offset.as_ref().map(Counter::get) {
            arguments.remove("x-stream-since-us");
            arguments.insert(OFFSET_HEADER, offset);
        }
        arguments
    }

    /// Hands over `entries`, and leaves that empty.
    pub(super) fn deliver(&self, entries: &mut VecDeque<Entry>) {
        if let Some(next_offset) = &self.next_offset
            && let Some(last) = entries.back().and_then(|entry| entry.message.header(OFFSET_HEADER)?.as_u64())
        {
            next_offset.set(last.saturating_add(1));
        }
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

    /// Its channel has gone, so the broker will send again what was on it. A stream does so only for a group.
    pub(super) fn lose_channel(&self) {
        if self.next_offset.is_none() {
            self.invalidate();
        }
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
