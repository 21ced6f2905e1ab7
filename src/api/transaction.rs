//! Publishes and settlements that take effect together.

use std::fmt;
use std::sync::Arc;

use super::deadline::yield_now_and_then;
use super::grant::Grant;
use super::place::{EnginePlace, Place, QueuePlace};
use super::publish::routed;
use super::remote_transaction::RemoteTransaction;
use super::{Delivery, Exchange, Queue};
use crate::engine::queues::{Cause, Outcome};
use crate::engine::{closed, detach, publish};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::session::Publisher;
use crate::sync::block_on;

/// Publishes and settlements that all take effect or none does, across queues and across a crash.
/// [`Engine::transaction`](crate::Engine::transaction) begins one.
///
/// Nothing happens until [`commit`](Transaction::commit). Dropping it rolls it back: its messages are
/// discarded, and its deliveries go back to their queues as if they had been dropped.
///
/// ```
/// let engine = leveret::Engine::in_memory();
/// let (orders, invoices) = (engine.queue("orders").declare()?, engine.queue("invoices").declare()?);
/// orders.publish("tea")?;
/// let order = orders.get()?.expect("one is waiting");
///
/// let mut transaction = engine.transaction();
/// transaction.publish(&invoices, [b"invoice for ", order.body()].concat())?;
/// transaction.ack(order)?;
/// transaction.commit()?;
///
/// assert_eq!((orders.counts()?.unacked, invoices.counts()?.ready), (0, 1));
/// # Ok::<(), leveret::Error>(())
/// ```
#[must_use = "a transaction that is dropped rolls back"]
pub struct Transaction {
    steps: Steps,
    /// The first step that failed, after which a commit would not be all of what was asked.
    failure: Option<Error>,
    engine: EnginePlace,
    /// They keep the consumers of its messages from ending.
    grants: Vec<Arc<Grant>>,
}

type Steps = Place<publish::Transaction, RemoteTransaction>;

fn two_engines() -> Error {
    Error::invalid("a transaction cannot span two engines")
}

impl Transaction {
    pub(super) fn new(engine: EnginePlace) -> Transaction {
        let steps = match &engine {
            Place::Local(owner) => Place::Local(
                publish::Transaction::new(&owner.services, routed()).among(&owner.open_transactions),
            ),
            Place::Remote(link) => Place::Remote(RemoteTransaction::new(link)),
        };
        Transaction { steps, failure: None, engine, grants: Vec::new() }
    }

    /// Adds a message for `queue`.
    ///
    /// # Errors
    ///
    /// As for [`Queue::publish`], though a full queue and the memory limit refuse only at the commit.
    /// [`InvalidInput`](ErrorKind::InvalidInput) also if the queue is of another engine, or the
    /// transaction's messages would take more than 1 GiB or half of the memory limit.
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) at the memory limit, if all open transactions together take
    /// three quarters of it. After any error from any step, the commit fails too.
    pub fn publish(&mut self, queue: &Queue, message: impl Into<Message>) -> Result<(), Error> {
        self.keep(&queue.grant);
        self.publish_at(&queue.place, message.into())
    }

    pub(super) fn publish_at(&mut self, queue: &QueuePlace, mut message: Message) -> Result<(), Error> {
        self.step(&queue.host().engine(), |steps| match (steps, queue) {
            (Place::Local(steps), Place::Local(local)) => {
                local.prepare_for(Publisher::local(&local.owner).in_transaction(), &mut message)?;
                steps.check_joint_room()?;
                steps.publish(&local.queue, message)
            }
            (Place::Remote(steps), Place::Remote(remote)) => steps.publish(remote.addressed("", message)),
            _ => Err(two_engines()),
        })
    }

    fn keep(&mut self, grant: &Arc<Grant>) {
        if !self.grants.iter().rev().take(8).any(|kept| Arc::ptr_eq(kept, grant)) {
            self.grants.push(Arc::clone(grant));
        }
    }

    /// Adds a message for every queue that `routing_key` leads to now, and returns how many that is. A remote
    /// engine routes it at the commit, and returns 1.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Transaction::publish) and [`Exchange::publish`].
    pub fn publish_through(
        &mut self,
        exchange: &Exchange,
        routing_key: &str,
        message: impl Into<Message>,
    ) -> Result<usize, Error> {
        self.keep(&exchange.grant);
        self.step(&exchange.place.host().engine(), |steps| match (steps, &exchange.place) {
            (Place::Local(steps), Place::Local(local)) => {
                steps.check_joint_room()?;
                let (publisher, mut added) = (Publisher::local(&local.owner).in_transaction(), Ok(()));
                let count = local.route(publisher, routing_key, message.into(), |queue, copy| {
                    if added.is_ok() {
                        added = steps.publish(queue, copy);
                    }
                })?;
                added.map(|()| count)
            }
            (Place::Remote(steps), Place::Remote(remote)) => {
                steps.publish(remote.addressed(routing_key, message.into())).map(|()| 1)
            }
            _ => Err(two_engines()),
        })
    }

    /// Adds [`Delivery::ack`].
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the delivery is of another engine. It is then dropped.
    /// [`Unsupported`](ErrorKind::Unsupported) if a remote transaction has a delivery of another consumer already.
    pub fn ack(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Ack)
    }

    /// Adds [`Delivery::nack`].
    ///
    /// # Errors
    ///
    /// As for [`ack`](Transaction::ack).
    pub fn nack(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Requeue(Cause::Nack))
    }

    /// Adds [`Delivery::reject`].
    ///
    /// # Errors
    ///
    /// As for [`ack`](Transaction::ack).
    pub fn reject(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Reject)
    }

    fn settle(&mut self, delivery: Delivery, outcome: Outcome) -> Result<(), Error> {
        self.step(&delivery.source().queue().host().engine(), |steps| {
            let Some((entry, source)) = delivery.into_unsettled() else { return Ok(()) };
            match (steps, &source.place) {
                (Place::Local(steps), Place::Local(local)) => steps.settle(&local.acker, entry, outcome),
                (Place::Remote(steps), Place::Remote(remote)) => {
                    steps.settle(&remote.settler, entry.seq, outcome)?
                }
                _ => return Err(two_engines()),
            }
            Ok(())
        })
    }

    fn step<T>(
        &mut self,
        engine: &EnginePlace,
        add: impl FnOnce(&mut Steps) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let added: Result<T, Error> =
            if engine.is_same(&self.engine) { add(&mut self.steps) } else { Err(two_engines()) };
        added.inspect_err(|error| {
            // Bad input may come from a delivery, and would come again. A full or stopped queue does not.
            match &mut self.steps {
                _ if error.kind() == ErrorKind::InvalidInput => {}
                Place::Local(steps) => steps.spare_deliveries(),
                Place::Remote(steps) => steps.spare_deliveries(),
            }
            self.failure.get_or_insert_with(|| error.clone());
        })
    }

    /// Makes it all take effect, and returns once that is on disk.
    ///
    /// # Errors
    ///
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) at the memory limit, unless it acks as much as it publishes;
    /// [`QueueFull`](ErrorKind::QueueFull) if a queue lacks room for its part, or the error of a step
    /// that failed; [`Deleted`](ErrorKind::Deleted) or [`Closed`](ErrorKind::Closed) if a queue that it publishes to has
    /// gone or is [closed](Queue::close), and
    /// [`ConsumerTimedOut`](ErrorKind::ConsumerTimedOut) if one of its deliveries has gone to another
    /// consumer. It has then rolled back, which does not count against its deliveries' limits. A delete
    /// that comes during the commit counts as coming just after it. After [`Io`](ErrorKind::Io), or
    /// if the engine has closed, it may have taken effect in memory, and a restart finds all of it or
    /// none.
    pub fn commit(mut self) -> Result<(), Error> {
        self.check()?;
        match self.steps {
            Place::Local(steps) => block_on(steps.commit_whole()),
            Place::Remote(steps) => block_on(steps.commit()),
        }
    }

    /// Like [`commit`](Transaction::commit), but yields to the runtime where that would park the thread.
    /// The commit begins at the first poll, and then runs to its end even if the future is dropped or
    /// never polled again.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Transaction::commit).
    pub async fn commit_async(mut self) -> Result<(), Error> {
        self.check()?;
        // The rest of `self` stays here, so the engine is never closed by the thread that ends the commit.
        let panicked = || Err(Error::new(ErrorKind::Internal, "the commit has panicked"));
        let outcome = match self.steps {
            Place::Local(steps) => detach(steps.commit_whole()).await.unwrap_or_else(panicked),
            Place::Remote(steps) => steps.commit().await,
        };
        yield_now_and_then().await;
        outcome
    }

    fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        let (Place::Local(steps), Place::Local(owner)) = (&mut self.steps, &self.engine) else {
            return Ok(());
        };
        if owner.is_closed() {
            return Err(closed());
        }
        Publisher::local(owner).check_commit(steps).inspect_err(|_| steps.spare_deliveries())
    }

    /// Rolls it back, as dropping it does.
    pub fn rollback(self) {}
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("failure", &self.failure).finish_non_exhaustive()
    }
}
