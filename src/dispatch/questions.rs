//! Everything that a caller asks of a queue and then waits for.
//!
//! A question is sent when it is asked, not when its answer is first polled, and it is usually
//! answered by then.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_channel::oneshot;

use super::hold::Hold;
use super::queue::Queue;
use super::stats::Stats;
use super::subscriber::Subscriber;
use crate::error::{Error, ErrorKind};
use crate::queue::{Entry, Piece, Rules, Storage};
use crate::store::{Op, Page, Read};
use crate::sync::Gate;

/// How far into a queue a peek reaches.
pub const MAX_PEEK_DEPTH: usize = 100_000;
/// A peek stops early once its bodies add up to this.
const MAX_PEEK_BYTES: u64 = 64 << 20;
const PEEK_PAGE_BYTES: usize = 1 << 20;
/// A purge costs time by what its queue has in memory. Past this, it would hold up its thread's other connections.
const LARGE_PURGE_BYTES: u64 = 16 << 20;

/// The answer to a question. Dropping it does not take the question back.
pub struct Answer<T> {
    queue: Arc<Queue>,
    reply: oneshot::Receiver<Result<T, Error>>,
}

/// The two counts that a declaration reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depth {
    /// Messages that are ready.
    pub ready: u64,
    /// Consumers.
    pub consumers: u32,
}

impl<T> Answer<T> {
    /// An answer from `queue`, and where to send it. If that is dropped, the answer says why the queue has stopped.
    pub(super) fn pending(queue: &Arc<Queue>) -> (oneshot::Sender<Result<T, Error>>, Answer<T>) {
        let (sender, reply) = oneshot::channel();
        (sender, Answer { queue: Arc::clone(queue), reply })
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T, Error>> {
        Pin::new(&mut self.reply)
            .poll(context)
            .map(|reply| reply.unwrap_or_else(|_| Err(self.queue.why_unanswered())))
    }
}

/// Waits for answers whose only error can be that their queue has ended, which makes them needless.
pub async fn all_applied(answers: Vec<Answer<()>>) {
    for answer in answers {
        drop(answer.await);
    }
}

impl Queue {
    pub(super) fn why_unanswered(&self) -> Error {
        let unknown = || Error::new(ErrorKind::Internal, format!("queue '{}' has stopped", self.name));
        self.ended().cloned().unwrap_or_else(unknown)
    }

    /// Runs `question` in the turn, with the gate narrowed to `gate`, unless the queue has ended.
    pub(super) fn ask<T: Send + 'static>(
        self: &Arc<Queue>,
        gate: Gate,
        question: impl FnOnce(&mut Hold<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let (sender, answer) = Answer::pending(self);
        self.tell(gate, move |hold| reply(hold, question, sender));
        answer
    }

    /// Like [`ask`](Queue::ask), for a question that needs every message to be [restored](Hold::once_restored).
    pub(super) fn ask_restored<T: Send + 'static>(
        self: &Arc<Queue>,
        gate: Gate,
        question: impl FnOnce(&mut Hold<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let (sender, answer) = Answer::pending(self);
        self.tell(gate, move |hold| hold.once_restored(move |hold| reply(hold, question, sender)));
        answer
    }

    /// Answers once everything sent so far has been applied.
    pub fn catch_up(self: &Arc<Queue>) -> Answer<()> {
        self.ask(Gate::Open, |_| Ok(()))
    }

    /// Like [`catch_up`](Queue::catch_up), after a [`tell_among`](Queue::tell_among) with the same `earlier`.
    pub(super) fn catch_up_among(self: &Arc<Queue>, earlier: usize) -> Answer<()> {
        let (sender, answer) = Answer::pending(self);
        self.tell_among(earlier, Gate::Open, move |hold| reply(hold, |_| Ok(()), sender));
        answer
    }

    /// The counts.
    pub fn stats(self: &Arc<Queue>) -> Answer<Stats> {
        self.ask(Gate::Open, |hold| Ok(hold.dispatcher().stats()))
    }

    /// The consumers that are not cancelled.
    pub async fn consumers(self: &Arc<Queue>) -> Result<Vec<Arc<Subscriber>>, Error> {
        Ok(self.stats().await?.consumers.into_iter().map(|consumer| consumer.subscriber).collect())
    }

    /// Counts, as a declaration does, which is a use of the queue.
    pub fn touch(self: &Arc<Queue>) -> Answer<Depth> {
        self.ask(Gate::Open, |hold| {
            hold.note_use();
            let dispatcher = hold.dispatcher();
            Ok(Depth { ready: dispatcher.ready_count(), consumers: dispatcher.consumer_count() })
        })
    }

    /// Removes all that is not out with a consumer, and returns how much that was once it is on disk.
    pub async fn purge(self: &Arc<Queue>) -> Result<u64, Error> {
        self.check_not_stream("a purge")?;
        let (sender, purged) = Answer::pending(self);
        let purge = |hold: &mut Hold<'_>| Ok(hold.dispatcher().edit(|backlog, step, _| backlog.purge(step)));
        self.tell(Gate::Shut, move |hold| {
            hold.once_restored(move |hold| match hold.dispatcher().memory_bytes() > LARGE_PURGE_BYTES {
                true => hold.leave_to_timers(move |hold| reply(hold, purge, sender)),
                false => reply(hold, purge, sender),
            });
        });
        let count = purged.await?;
        self.sync_if_durable().await.map(|()| count)
    }

    /// Stops or resumes deliveries and gets. Answers whether that is a change, before it is on disk.
    pub fn set_paused(self: &Arc<Queue>, is_paused: bool) -> Answer<bool> {
        self.ask(Gate::Shut, move |hold| Ok(hold.dispatcher().pause(is_paused)))
    }

    /// Deletes the queue, and returns how many messages waited in it once that is on disk. A queue
    /// that has failed can be deleted too.
    pub async fn delete(self: &Arc<Queue>, if_unused: bool, if_empty: bool) -> Result<u64, Error> {
        self.delete_if(Precondition { if_unused, if_empty, if_settled: false }).await
    }

    /// Deletes the queue unless a message is ready, delayed or unsettled, and returns once that is on disk.
    pub async fn delete_if_settled(self: &Arc<Queue>) -> Result<(), Error> {
        self.delete_if(Precondition { if_unused: false, if_empty: true, if_settled: true }).await.map(drop)
    }

    async fn delete_if(self: &Arc<Queue>, precondition: Precondition) -> Result<u64, Error> {
        let (sender, deleted) = Answer::pending(self);
        self.tell(Gate::Checked, move |hold| {
            hold.after_forwarding(move |hold| reply(hold, move |hold| precondition.delete(hold), sender));
        });
        let deleted = deleted.await;
        let has_failed = |error: &Error| !matches!(error.kind(), ErrorKind::Deleted | ErrorKind::Closed);
        let count = match deleted {
            Err(_) if self.ended().is_some_and(has_failed) && !precondition.if_empty => {
                let (sender, forgotten) = oneshot::channel::<()>();
                self.tell(Gate::Checked, move |hold| {
                    hold.forget(hold.queue().storage != Storage::Memory);
                    hold.deferred().drop_later(sender);
                });
                forgotten.await.map_or(0, |()| 0)
            }
            other => other?,
        };
        self.sync_if_durable().await.map(|()| count)
    }

    /// Deletes the queue, and waits for nothing.
    pub fn discard(self: &Arc<Queue>) {
        self.tell(Gate::Checked, |hold| hold.after_forwarding(|hold| hold.delete(false)));
    }

    /// [Discards](Queue::discard) each of `queues`, and returns a future for that being done.
    pub fn discard_all(queues: impl IntoIterator<Item = Arc<Queue>>) -> impl Future<Output = ()> {
        let discard = |(earlier, queue): (usize, Arc<Queue>)| {
            queue.tell_among(earlier, Gate::Checked, |hold| hold.after_forwarding(|hold| hold.delete(false)));
            queue.catch_up_among(earlier)
        };
        all_applied(queues.into_iter().enumerate().map(discard).collect())
    }

    /// Waits until all that a durable queue has handed the store is on disk.
    pub async fn sync_if_durable(&self) -> Result<(), Error> {
        if self.storage == Storage::Durable { self.services().sync().await } else { Ok(()) }
    }

    /// Changes the rules of the live queue.
    pub fn set_rules(self: &Arc<Queue>, rules: Rules) -> Answer<()> {
        self.ask_restored(if rules.can_refuse() { Gate::Checked } else { Gate::Shut }, |hold| {
            let rules = rules.shared();
            hold.queue().publish_rules(Arc::clone(&rules));
            hold.dispatcher().set_rules(rules);
            hold.note_use();
            Ok(())
        })
    }

    /// For tests: with `false`, every message goes through the turn and all of the queue's rules.
    #[cfg(feature = "internals")]
    pub fn allow_fast_paths(self: &Arc<Queue>, is_allowed: bool) {
        self.tell(Gate::Shut, move |hold| hold.dispatcher().allow_fast_paths(is_allowed));
    }

    /// Stops the queue, as its engine closes.
    pub fn close(self: &Arc<Queue>, error: Error) -> Answer<()> {
        let scope = self.id;
        self.ask(Gate::Checked, move |hold| {
            hold.dispatcher().edit(|backlog, step, _| {
                backlog.note_stop(step);
                // It may have begun to page after its virtual host's scopes were dropped.
                if error.kind() == ErrorKind::Deleted && backlog.has_scope() {
                    step.ops.push(Op::Drop { scope });
                }
            });
            hold.end(error);
            Ok(())
        })
    }

    /// Copies of up to `limit` ready messages after the first `offset`, in the order in which they wait.
    pub async fn peek(self: &Arc<Queue>, offset: usize, limit: usize) -> Result<Vec<Entry>, Error> {
        if self.is_stream() {
            let limit = limit.min(MAX_PEEK_DEPTH);
            let ask = move |hold: &mut Hold<'_>| {
                Ok(hold.dispatcher().log().map(|(log, _)| log.peek(offset as u64, limit)))
            };
            let Some(peek) = self.ask(Gate::Open, ask).await? else { return Ok(Vec::new()) };
            return peek.await;
        }
        let Some(depth) = offset.checked_add(limit).filter(|depth| *depth <= MAX_PEEK_DEPTH) else {
            return Err(Error::invalid(format!("a peek reaches only the first {MAX_PEEK_DEPTH} messages")));
        };
        let mut page = Peeked { skip: offset as u64, limit, weight: 0, entries: Vec::new() };
        for piece in self.ask(Gate::Open, move |hold| Ok(hold.dispatcher().backlog().pieces(depth))).await? {
            match piece {
                _ if page.is_full() => break,
                _ if piece.count() <= page.skip => page.skip -= piece.count(),
                Piece::Warm(entry) => page.add(entry),
                Piece::Cold { first, last, redelivered_below, .. } => {
                    let mut next = Some(first);
                    while let Some(first) = next.filter(|_| !page.is_full()) {
                        let read = self.read(first, last).await?;
                        let entries = read
                            .entries
                            .into_iter()
                            .filter_map(|stored| Piece::entry(stored, redelivered_below));
                        entries.for_each(|entry| page.add(entry));
                        next = read.next;
                    }
                }
            }
        }
        Ok(page.entries)
    }

    pub(super) fn read(self: &Arc<Queue>, first: u64, last: u64) -> Answer<Page> {
        let (sender, answer) = Answer::pending(self);
        if let Some(store) = &self.services().store {
            let reply = Box::new(move |page: Result<Page, Error>| drop(sender.send(page)));
            store.try_read(Read { scope: self.id, first, last, max_bytes: PEEK_PAGE_BYTES, reply });
        }
        answer
    }
}

/// Answers `question`, unless the queue has ended.
pub(super) fn reply<T: Send + 'static>(
    hold: &mut Hold<'_>,
    question: impl FnOnce(&mut Hold<'_>) -> Result<T, Error> + Send + 'static,
    sender: oneshot::Sender<Result<T, Error>>,
) {
    if hold.queue().ended().is_some() {
        return hold.deferred().drop_later((question, sender));
    }
    let answer = question(hold);
    hold.deferred().call(move || drop(sender.send(answer)));
}

/// What must hold for a queue to be deleted.
#[derive(Clone, Copy)]
struct Precondition {
    if_unused: bool,
    /// No message waits in it, or has been promised room.
    if_empty: bool,
    /// No message is out with a consumer either.
    if_settled: bool,
}

impl Precondition {
    fn delete(self, hold: &mut Hold<'_>) -> Result<u64, Error> {
        let dispatcher = hold.dispatcher();
        if self.if_settled {
            dispatcher.shut_out_direct();
        }
        let count = dispatcher.undelivered();
        let has_messages = count > 0
            || dispatcher.backlog().has_reservations()
            || (self.if_settled && !dispatcher.is_empty());
        let why_not = if self.if_empty && has_messages {
            "not empty"
        } else if self.if_unused && dispatcher.consumer_count() > 0 {
            "in use"
        } else {
            hold.delete(self.if_empty);
            return Ok(count);
        };
        Err(Error::new(ErrorKind::Conflict, format!("{} {why_not}", hold.queue())))
    }
}

struct Peeked {
    skip: u64,
    limit: usize,
    weight: u64,
    entries: Vec<Entry>,
}

impl Peeked {
    fn is_full(&self) -> bool {
        self.entries.len() >= self.limit || self.weight >= MAX_PEEK_BYTES
    }

    fn add(&mut self, entry: Entry) {
        if self.skip > 0 {
            self.skip -= 1;
        } else if !self.is_full() {
            self.weight += entry.message.weight() as u64;
            self.entries.push(entry);
        }
    }
}
