//! Everything that a caller asks of a queue and then waits for.
//!
//! A question is sent when it is asked, not when its answer is first polled, and it is usually
//! answered by then.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_channel::oneshot;

use super::Queue;
use super::deliver::{Get, Got};
use super::effects::Deed;
use super::link::{ConsumerSpec, End, Link};
use super::run::Run;
use super::subscription::{Departure, Subscription};
use crate::error::{Error, ErrorKind};
use crate::queue::{Entry, Piece, Rules, Storage};
use crate::store::{Op, Page, Read};

/// How far into a queue a peek reaches.
pub const MAX_PEEK_DEPTH: usize = 100_000;
/// A peek stops early once its bodies add up to this.
const MAX_PEEK_BYTES: u64 = 64 << 20;
const PEEK_PAGE_BYTES: usize = 1 << 20;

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
    fn why_unanswered(&self) -> Error {
        let unknown = || Error::new(ErrorKind::Internal, format!("queue '{}' has stopped", self.name));
        self.ended().cloned().unwrap_or_else(unknown)
    }

    /// Runs `question` in the turn, unless the queue has ended.
    pub(super) fn ask<T: Send + 'static>(
        self: &Arc<Queue>,
        question: impl FnOnce(&mut Run<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let (sender, reply) = oneshot::channel();
        self.tell(move |run| match run.queue.ended() {
            Some(_) => run.after.push(Deed::Drop(Box::new((question, sender)))),
            None => {
                let answer: Result<T, Error> = question(run);
                run.after.call(move || drop(sender.send(answer)));
            }
        });
        Answer { queue: Arc::clone(self), reply }
    }

    /// Answers once everything sent so far has been applied.
    pub fn catch_up(self: &Arc<Queue>) -> Answer<()> {
        self.ask(|_| Ok(()))
    }

    /// Counts, as a declaration does, which is a use of the queue.
    pub fn touch(self: &Arc<Queue>) -> Answer<Depth> {
        self.ask(|run| {
            run.note_use();
            Ok(Depth { ready: run.core.backlog.ready().count, consumers: run.core.consumers.count })
        })
    }

    /// Adds a consumer.
    pub fn subscribe(self: &Arc<Queue>, spec: ConsumerSpec) -> Answer<Subscription> {
        self.ask(|run| run.subscribe(spec))
    }

    /// Cancels a consumer, and answers whether it was still running.
    pub fn cancel(self: &Arc<Queue>, link: &Link) -> Answer<bool> {
        let place = link.place;
        self.ask(move |run| Ok(run.cancel(place, End::Cancelled)))
    }

    /// Removes consumers and requeues what they held, in one step.
    pub fn release(self: &Arc<Queue>, departures: Vec<Departure>) -> Answer<()> {
        // Not a question, since a queue that has ended must still give shared prefetch back.
        self.tell(|run| run.release(departures));
        self.catch_up()
    }

    /// Fetches the next message. The caller settles it, with `auto_ack` too.
    pub fn get(self: &Arc<Queue>, auto_ack: bool) -> Answer<Option<Got>> {
        let (sender, reply) = oneshot::channel();
        self.tell(move |run| {
            run.note_use();
            match run.queue.ended() {
                Some(_) => run.after.push(Deed::Drop(Box::new(sender))),
                None => run.core.gets.push_back(Get { auto_ack, reply: sender }),
            }
        });
        Answer { queue: Arc::clone(self), reply }
    }

    /// Removes all that is not out with a consumer, and returns how much that was once it is on disk.
    pub async fn purge(self: &Arc<Queue>) -> Result<u64, Error> {
        let count: u64 = self.ask(|run| Ok(run.core.backlog.purge(&mut run.core.step))).await?;
        self.sync_if_durable().await.map(|()| count)
    }

    /// Deletes the queue, and returns how many messages waited in it once that is on disk. A queue
    /// that has failed can be deleted too.
    pub async fn delete(self: &Arc<Queue>, if_unused: bool, if_empty: bool) -> Result<u64, Error> {
        let deleted: Result<u64, Error> = self.ask(move |run| run.delete_if(if_unused, if_empty)).await;
        let has_failed = |error: &Error| !matches!(error.kind(), ErrorKind::Deleted | ErrorKind::Closed);
        let count: u64 = match deleted {
            Err(_) if self.ended().is_some_and(has_failed) && !if_empty => {
                let (sender, forgotten) = oneshot::channel::<()>();
                self.tell(move |run| {
                    run.forget(run.queue.storage != Storage::Memory);
                    run.after.push(Deed::Drop(Box::new(sender)));
                });
                forgotten.await.map_or(0, |()| 0)
            }
            other => other?,
        };
        self.sync_if_durable().await.map(|()| count)
    }

    /// Deletes the queue, and waits for nothing.
    pub fn discard(self: &Arc<Queue>) {
        self.tell(|run| run.delete());
    }

    async fn sync_if_durable(&self) -> Result<(), Error> {
        if self.storage == Storage::Durable { self.services.sync().await } else { Ok(()) }
    }

    /// Changes the rules of the live queue.
    pub fn set_rules(self: &Arc<Queue>, rules: Rules) -> Answer<()> {
        self.ask(|run| {
            let rules: Arc<Rules> = Arc::new(rules);
            run.queue.can_refuse.set(rules.can_refuse().into());
            run.queue.rules.store(Arc::clone(&rules));
            run.core.backlog.set_rules(rules, &mut run.core.step);
            run.note_use();
            Ok(())
        })
    }

    /// Stops the queue, as its engine closes.
    pub fn close(self: &Arc<Queue>, error: Error) -> Answer<()> {
        self.ask(|run| {
            run.core.backlog.note_undelivered(&mut run.core.step);
            // It may have begun to page after its virtual host's scopes were dropped.
            if error.kind() == ErrorKind::Deleted && run.core.backlog.has_scope() {
                run.core.step.ops.push(Op::Drop { scope: run.queue.id });
            }
            run.end(error);
            Ok(())
        })
    }

    /// Copies of up to `limit` ready messages after the first `offset`, in the order in which they wait.
    pub async fn peek(self: &Arc<Queue>, offset: usize, limit: usize) -> Result<Vec<Entry>, Error> {
        let Some(depth) = offset.checked_add(limit).filter(|depth| *depth <= MAX_PEEK_DEPTH) else {
            return Err(Error::invalid(format!("a peek reaches only the first {MAX_PEEK_DEPTH} messages")));
        };
        let mut page: Peeked = Peeked { skip: offset as u64, limit, body_bytes: 0, entries: Vec::new() };
        for piece in self.ask(move |run| Ok(run.core.backlog.pieces(depth))).await? {
            match piece {
                _ if page.is_full() => break,
                _ if piece.count() <= page.skip => page.skip -= piece.count(),
                Piece::Warm(entry) => page.add(entry),
                Piece::Cold { first, last, redelivered_below, .. } => {
                    let mut next: Option<u64> = Some(first);
                    while let Some(first) = next.filter(|_| !page.is_full()) {
                        let read: Page = self.read(first, last).await?;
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

    fn read(self: &Arc<Queue>, first: u64, last: u64) -> Answer<Page> {
        let (sender, reply) = oneshot::channel();
        if let Some(store) = &self.services.store {
            let reply = Box::new(move |page: Result<Page, Error>| drop(sender.send(page)));
            store.try_read(Read { scope: self.id, first, last, max_bytes: PEEK_PAGE_BYTES, reply });
        }
        Answer { queue: Arc::clone(self), reply }
    }
}

impl Run<'_> {
    fn delete_if(&mut self, if_unused: bool, if_empty: bool) -> Result<u64, Error> {
        let overflow: u64 = self.core.consumers.slots.iter().map(|(_, slot)| slot.overflow_count()).sum();
        let count = self.core.backlog.ready().count + self.core.backlog.delayed() + overflow;
        let conflict = |why: &str| Err(Error::new(ErrorKind::Conflict, format!("{} {why}", self.queue)));
        if if_empty && (count > 0 || self.core.backlog.has_reservations()) {
            return conflict("not empty");
        }
        if if_unused && self.core.consumers.count > 0 {
            return conflict("in use");
        }
        self.core.was_deleted_as_empty = if_empty;
        self.delete();
        Ok(count)
    }
}

struct Peeked {
    skip: u64,
    limit: usize,
    body_bytes: u64,
    entries: Vec<Entry>,
}

impl Peeked {
    fn is_full(&self) -> bool {
        self.entries.len() >= self.limit || self.body_bytes >= MAX_PEEK_BYTES
    }

    fn add(&mut self, entry: Entry) {
        if self.skip > 0 {
            self.skip -= 1;
        } else if !self.is_full() {
            self.body_bytes += entry.body_bytes();
            self.entries.push(entry);
        }
    }
}
