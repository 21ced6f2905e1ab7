//! Publishes and settlements that take effect together.

use std::fmt;
use std::sync::Arc;

use super::publish::routed;
use super::{Delivery, Exchange, Queue};
use crate::engine::queues::{Cause, Outcome};
use crate::engine::{Owner, closed, detach, publish};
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
    inner: publish::Transaction,
    /// The first step that failed, after which a commit would not be all of what was asked.
    failure: Option<Error>,
    owner: Arc<Owner>,
}

impl Transaction {
    pub(super) fn new(owner: &Arc<Owner>) -> Transaction {
        let inner = publish::Transaction::new(&owner.services, routed()).among(&owner.open_transactions);
        Transaction { inner, failure: None, owner: Arc::clone(owner) }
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
        let mut message: Message = message.into();
        self.step(&queue.owner, |inner| {
            queue.prepare_for(Publisher::local(&queue.owner).in_transaction(), &mut message)?;
            inner.check_joint_room()?;
            inner.publish(&queue.queue, message)
        })
    }

    /// Adds a message for every queue that `routing_key` leads to now, and returns how many that is.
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
        self.step(&exchange.owner, |inner| {
            inner.check_joint_room()?;
            let (publisher, mut added) = (Publisher::local(&exchange.owner).in_transaction(), Ok(()));
            let count = exchange.route(publisher, routing_key, message.into(), |queue, copy| {
                if added.is_ok() {
                    added = inner.publish(queue, copy);
                }
            })?;
            added.map(|()| count)
        })
    }

    /// Adds [`Delivery::ack`].
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the delivery is of another engine. It is then dropped.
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
        let owner: Arc<Owner> = Arc::clone(&delivery.source().owner);
        self.step(&owner, |inner| {
            if let Some((entry, source)) = delivery.into_unsettled() {
                inner.settle(&source.acker, entry, outcome);
            }
            Ok(())
        })
    }

    fn step<T>(
        &mut self,
        owner: &Arc<Owner>,
        add: impl FnOnce(&mut publish::Transaction) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let added: Result<T, Error> = match Arc::ptr_eq(owner, &self.owner) {
            true => add(&mut self.inner),
            false => Err(Error::invalid("a transaction cannot span two engines")),
        };
        added.inspect_err(|error| {
            // Bad input may come from a delivery, and would come again. A full or stopped queue does not.
            if error.kind() != ErrorKind::InvalidInput {
                self.inner.spare_deliveries();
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
    /// that failed; [`Deleted`](ErrorKind::Deleted) if a queue that it publishes to has gone, and
    /// [`ConsumerTimedOut`](ErrorKind::ConsumerTimedOut) if one of its deliveries has gone to another
    /// consumer. It has then rolled back, which does not count against its deliveries' limits. A delete
    /// that comes during the commit counts as coming just after it. After [`Io`](ErrorKind::Io) or
    /// [`Closed`](ErrorKind::Closed) it may have taken effect in memory, and a restart finds all of it or
    /// none.
    pub fn commit(self) -> Result<(), Error> {
        let (inner, _owner) = self.checked()?;
        block_on(inner.commit_whole())
    }

    /// Like [`commit`](Transaction::commit), but yields to the runtime where that would park the thread.
    /// The commit begins at the first poll, and then runs to its end even if the future is dropped or
    /// never polled again.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Transaction::commit).
    pub async fn commit_async(self) -> Result<(), Error> {
        // The engine stays open until the commit is over, and is never closed by the thread that ends it.
        let (inner, _owner) = self.checked()?;
        let panicked = || Err(Error::new(ErrorKind::Internal, "the commit has panicked"));
        detach(inner.commit_whole()).await.unwrap_or_else(panicked)
    }

    fn checked(mut self) -> Result<(publish::Transaction, Arc<Owner>), Error> {
        self.failure.map_or(Ok(()), Err)?;
        if self.owner.is_closed() {
            return Err(closed());
        }
        let checked = Publisher::local(&self.owner).check_commit(&self.inner);
        checked.inspect_err(|_| self.inner.spare_deliveries())?;
        Ok((self.inner, self.owner))
    }

    /// Rolls it back, as dropping it does.
    pub fn rollback(self) {}
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("failure", &self.failure).finish_non_exhaustive()
    }
}
