//! Publishes and settlements that take effect together or not at all, across queues and a crash.
//!
//! A commit first has every queue that can refuse promise room. Nothing can fail after that, so it
//! then sends each queue its part as one group, and waits for the group's commit record.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;

use crate::dispatch::{Group, Handle, Queue, Reservation, Services};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Cause, Entry, Outcome, Tally};
use crate::sync::{Gauge, Receipt};

/// The most memory that one transaction's messages take, or half the memory limit if that is less.
const MAX_TRANSACTION_BYTES: u64 = 1 << 30;

/// See the module's description. Dropped, it publishes nothing and requeues its deliveries.
pub struct Transaction {
    services: Arc<Services>,
    arrival: Arrival,
    publishes: BTreeMap<Arc<Queue>, Vec<Message>>,
    settlements: Vec<(Handle, Outcome, Vec<Entry>)>,
    weight: u64,
    gauge: Gauge,
}

impl Transaction {
    /// An empty one, whose messages will arrive as `arrival` says.
    pub fn new(services: &Arc<Services>, arrival: Arrival) -> Transaction {
        Transaction {
            services: Arc::clone(services),
            arrival,
            publishes: BTreeMap::new(),
            settlements: Vec::new(),
            weight: 0,
            gauge: Gauge::new(&services.meter),
        }
    }

    /// Whether it holds no message.
    pub fn is_empty(&self) -> bool {
        self.weight == 0
    }

    /// Adds a message.
    pub fn publish(&mut self, queue: &Arc<Queue>, message: Message) -> Result<(), Error> {
        self.weigh(&message)?;
        self.publishes.entry(Arc::clone(queue)).or_default().push(message);
        Ok(())
    }

    /// Counts a message that is kept until the commit against the transaction's limit.
    pub fn weigh(&mut self, message: &Message) -> Result<(), Error> {
        let limit: u64 = MAX_TRANSACTION_BYTES.min(self.services.meter.limit() / 2);
        let weight: u64 = self.weight + message.weight() as u64;
        if weight > limit {
            return Err(Error::invalid(format!(
                "the messages of a transaction take more than {limit} bytes; commit more often"
            )));
        }
        self.weight = weight;
        self.gauge.set(weight);
        Ok(())
    }

    /// Adds the end of a delivery.
    pub fn settle(&mut self, handle: &Handle, entry: Entry, outcome: Outcome) {
        match self.settlements.last_mut() {
            Some((last, same, entries)) if last == handle && *same == outcome => entries.push(entry),
            _ => self.settlements.push((handle.clone(), outcome, vec![entry])),
        }
    }

    /// Fails if a commit would drop a message for a deleted queue, or settle a delivery too late. AMQP
    /// lets both pass, as it does outside a transaction.
    pub fn check_whole(&self) -> Result<(), Error> {
        let ended = self.publishes.keys().find_map(|queue| queue.ended().cloned());
        let late = || self.settlements.iter().find_map(|(handle, ..)| handle.timeout_error());
        ended.or_else(late).map_or(Ok(()), Err)
    }

    /// Commits, and returns once all of it is on disk. On a refusal the deliveries are requeued.
    pub async fn commit(mut self) -> Result<(), Error> {
        let mut promises: AHashMap<u64, Reservation> = AHashMap::new();
        for (queue, messages) in &self.publishes {
            match self.prepare(queue, messages).await {
                Ok(promise) => promises.extend(promise.map(|promise| (queue.id, promise))),
                // Its messages are dropped, as if it had been deleted a moment later.
                Err(error) if error.kind() == ErrorKind::Deleted => {}
                Err(error) => return Err(error),
            }
        }
        let receipt: Receipt = Receipt::default();
        let group: Arc<Group> = Group::new(&self.services, Some(receipt.share()));
        // Settlements go first, as they may free a key that a message of the same transaction has.
        for (handle, outcome, entries) in self.settlements.drain(..) {
            handle.settle(entries, outcome, Some(group.member()));
        }
        for (queue, messages) in std::mem::take(&mut self.publishes) {
            queue.publish_in(group.member(), messages, self.arrival, promises.remove(&queue.id));
        }
        drop(group);
        Services::synced(receipt).await
    }

    async fn prepare(&self, queue: &Arc<Queue>, messages: &[Message]) -> Result<Option<Reservation>, Error> {
        if !queue.can_refuse() {
            return queue.ended().cloned().map_or(Ok(None), Err);
        }
        let body_bytes: u64 = messages.iter().map(|message| message.body().len() as u64).sum();
        let promise = queue.reserve(Tally { count: messages.len() as u64, body_bytes, resident: 0 }).await?;
        let full = || {
            Error::new(
                ErrorKind::QueueFull,
                format!("partial tx completion refused: {queue} is full, so nothing was committed"),
            )
        };
        promise.ok_or_else(full).map(Some)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        for (handle, _, entries) in self.settlements.drain(..) {
            handle.settle(entries, Outcome::Requeue(Cause::Failure), None);
        }
    }
}
