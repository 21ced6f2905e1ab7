//! What every way of publishing from the library has in common.

use std::fmt;
use std::iter::once;
use std::sync::Arc;

use crate::engine::Core;
use crate::engine::publish::{catch_up, is_ahead};
use crate::engine::queues::{self, Arrival, Services, Targets, Unsent};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::session::holdings;
use crate::sync;

/// An error that hands back what was not published. `?` turns it into an [`Error`].
///
/// ```
/// use leveret::{Engine, ErrorKind, Overflow};
///
/// let engine = Engine::in_memory();
/// let jobs = engine.queue("jobs").max_length(1).overflow(Overflow::RejectPublish).declare()?;
/// jobs.try_publish("first")?;
///
/// let refused = jobs.try_publish("second").unwrap_err();
///
/// assert_eq!(refused.kind(), ErrorKind::QueueFull);
/// assert_eq!(refused.into_inner().body(), b"second");
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Refused<T = Message> {
    pub(super) error: Error,
    pub(super) unsent: T,
}

impl<T> Refused<T> {
    /// The sort of failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// What was not published.
    pub fn into_inner(self) -> T {
        self.unsent
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T: fmt::Debug> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Error {
        refused.error
    }
}

/// How a message comes through an exchange. In the library, any publish can carry a delay.
#[inline]
pub(super) fn routed() -> Arrival {
    Arrival { may_wait: true, ..Arrival::default() }
}

/// How a message comes straight to a queue.
#[inline]
pub(super) fn unrouted() -> Arrival {
    Arrival { is_unrouted: true, ..routed() }
}

/// In an engine with a store, a message is persistent unless it says otherwise. Any queue there may be paged to disk,
/// which a Rust value would not survive.
#[inline(always)]
pub(super) fn set_defaults(core: &Core, message: &mut Message) -> Result<(), Error> {
    if core.services.store.is_some() {
        if message.any_value().is_some() {
            return Err(needs_memory());
        }
        message.default_to_persistent();
    }
    Ok(())
}

/// The error for a message that `queue` has refused.
#[cold]
pub(super) fn full(queue: &queues::Queue) -> Error {
    holdings::refund_on_thread();
    queue.why_refused()
}

#[cold]
fn needs_memory() -> Error {
    Error::new(ErrorKind::Unsupported, "passing a Rust value needs an engine in memory")
}

/// The error for a message that has met `queue` after its end.
#[cold]
fn ended(queue: &queues::Queue) -> Error {
    holdings::refund_on_thread();
    queue.ended().cloned().unwrap_or_else(|| Error::new(ErrorKind::Internal, format!("{queue} has stopped")))
}

/// Publishes straight to a queue that can refuse, and waits for its verdict. Never waits for the disk.
pub(super) async fn publish_checked(queue: &Arc<queues::Queue>, message: &Message) -> Result<(), Error> {
    match queue.offer(message, unrouted()) {
        Ok(()) => Ok(()),
        Err(Unsent::Full) => Err(full(queue)),
        Err(Unsent::Ended) => Err(ended(queue)),
        Err(Unsent::Busy) => match publish_all_checked(queue, once((0, message.clone()))).await? {
            refused if refused.is_empty() => Ok(()),
            _ => Err(full(queue)),
        },
    }
}

/// Like [`publish_checked`], for a batch. Returns the indexes of the messages that there was no room for.
pub(super) async fn publish_all_checked(
    queue: &Arc<queues::Queue>,
    messages: impl ExactSizeIterator<Item = (u32, Message)>,
) -> Result<Vec<u32>, Error> {
    let mut receipt = sync::Receipt::default();
    queue.publish(messages, unrouted(), Some(&receipt));
    let verdict = verdict_of(std::slice::from_ref(queue), &mut receipt).await?;
    if verdict.deleted.is_empty() { Ok(verdict.refused) } else { Err(ended(queue)) }
}

/// Waits until `queues` have admitted or refused what they were sent under `receipt`.
async fn verdict_of(
    queues: &[Arc<queues::Queue>],
    receipt: &mut sync::Receipt,
) -> Result<sync::Verdict, Error> {
    let early = receipt.try_take();
    if early.as_ref().is_none_or(|verdict| verdict.failed) {
        for queue in queues {
            match queue.catch_up().await {
                // The verdict says which messages came too late.
                Err(error) if error.kind() == ErrorKind::Deleted => {}
                other => other?,
            }
        }
    }
    Ok(early.unwrap_or_else(|| receipt.take_notes()))
}

/// Waits a moment if publishers have outrun `queue` or the disk.
pub(super) async fn pace(services: &Services, queue: &Arc<queues::Queue>) {
    if is_ahead(services, queue) {
        catch_up(services, queue).await;
    }
}

/// What became of one message's copies. As long as every queue answers at once, it allocates nothing.
#[derive(Default)]
pub(super) struct Sent {
    /// How many queues it has reached, or may have.
    queue_count: usize,
    /// The first refusal.
    refusal: Option<Error>,
    /// The queues that have yet to give their verdict, or that the publisher has outrun.
    awaited: Targets,
    /// For those verdicts, which name a copy by the index of its queue in `awaited`.
    receipt: Option<sync::Receipt>,
}

impl Sent {
    #[inline]
    pub(super) fn publish(&mut self, core: &Core, queue: &Arc<queues::Queue>, mut copy: Message) {
        self.queue_count += 1;
        if !queue.publish_one(&mut copy, routed()) {
            self.publish_checked(core, queue, copy);
        } else if is_ahead(queue.services(), queue) {
            self.awaited.push(Arc::clone(queue));
        }
    }

    #[inline(never)]
    fn publish_checked(&mut self, core: &Core, queue: &Arc<queues::Queue>, copy: Message) {
        match queue.offer(&copy, routed()) {
            Ok(()) if !is_ahead(&core.services, queue) => return,
            Ok(()) => {}
            Err(Unsent::Full) => {
                self.refusal.get_or_insert_with(|| full(queue));
                return;
            }
            Err(Unsent::Busy | Unsent::Ended) => {
                let index = self.awaited.len() as u32;
                queue.publish_confirmed(index, copy, routed(), self.receipt.get_or_insert_default());
            }
        }
        self.awaited.push(Arc::clone(queue));
    }

    /// Whether it takes a [`wait`](Sent::wait) to know the outcome, or to keep pace.
    #[inline]
    pub(super) fn must_wait(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(super) async fn wait(mut self, core: &Core) -> Result<usize, Error> {
        if let Some(receipt) = &mut self.receipt {
            let verdict = verdict_of(&self.awaited, receipt).await?;
            // A queue that was deleted first counts as one that was not bound.
            self.queue_count -= verdict.deleted.len();
            if let Some(index) = verdict.refused.iter().find(|index| !verdict.deleted.contains(index)) {
                self.refusal.get_or_insert_with(|| full(&self.awaited[*index as usize]));
            }
        }
        for queue in &self.awaited {
            pace(&core.services, queue).await;
        }
        self.outcome()
    }

    /// How many queues the message was sent to, unless one refused it.
    #[inline]
    pub(super) fn outcome(self) -> Result<usize, Error> {
        self.refusal.map_or(Ok(self.queue_count), Err)
    }
}
