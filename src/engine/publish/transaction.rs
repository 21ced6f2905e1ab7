//! Publishes and settlements that take effect together or not at all, across queues and a crash.
//!
//! A commit first stops the consumer timeouts of its deliveries, and has every queue that it publishes to
//! promise room. Nothing can refuse after that, so it then sends each queue its part as one group, and
//! waits for the group's commit record.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;

use crate::dispatch::{Acker, Chunks, Group, PendingSettlement, Queue, Reservation, Services};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Cause, Entry, Outcome, Tally, delay_ms};
use crate::sync::{Gauge, Meter, Receipt};

/// The most memory that one transaction's messages take, or half the memory limit if that is less.
const MAX_TRANSACTION_BYTES: u64 = 1 << 30;
/// What the commit of a message takes beside the message: its record, until the store has written that.
const RECORD_BYTES: u64 = 96;
/// The most memory of the messages for streams, beside the first for each. All are written at once, with the commit.
const MAX_APPENDED_BYTES: u64 = 128 << 20;
/// Once a commit has given its queues this many messages, it leaves the other queues to the timer thread.
const MAX_MESSAGES_AT_ONCE: usize = 16_384;

/// Gathers publishes and settlements until its commit. Dropped, it publishes nothing and requeues its deliveries.
pub struct Transaction {
    services: Arc<Services>,
    /// How its messages come to their queues.
    pub arrival: Arrival,
    publishes: BTreeMap<Arc<Queue>, Chunks<Message>>,
    settlements: Vec<PendingSettlement>,
    /// Why the deliveries go back, if there is no commit.
    cause: Cause,
    /// The memory that its messages take.
    weight: u64,
    /// Whether a message was added while the engine was past its memory limit.
    grew_past_limit: bool,
    /// The address of the last shared body that `weight` has, and the size of all such bodies.
    last_shared: usize,
    shared_bytes: u64,
    gauge: Gauge,
    /// The meter of all open transactions, and this one's part of it.
    joint: Option<(Arc<Meter>, Gauge)>,
}

impl Transaction {
    /// An empty one, whose messages will arrive as `arrival` says.
    pub fn new(services: &Arc<Services>, arrival: Arrival) -> Transaction {
        Transaction {
            services: Arc::clone(services),
            arrival,
            publishes: BTreeMap::new(),
            settlements: Vec::new(),
            cause: Cause::Failure,
            weight: 0,
            grew_past_limit: false,
            last_shared: 0,
            shared_bytes: 0,
            gauge: Gauge::new(&services.meter),
            joint: None,
        }
    }

    /// Counts it on `open_transactions` too. It cannot grow while that and the engine's memory are both past their
    /// limits, since only the end of a transaction would free any.
    pub fn among(self, open_transactions: &Arc<Meter>) -> Transaction {
        Transaction { joint: Some((Arc::clone(open_transactions), Gauge::new(open_transactions))), ..self }
    }

    /// The memory that its messages take.
    pub fn weight(&self) -> u64 {
        self.weight
    }

    /// To be called before each message, however many queues it goes to. See [`among`](Transaction::among).
    pub fn check_joint_room(&self) -> Result<(), Error> {
        match &self.joint {
            Some((all, _)) if self.weight > 0 && all.is_over() && self.services.meter.is_over() => {
                let text = format!(
                    "all open transactions together take more than {} bytes; commit more often",
                    all.limit()
                );
                Err(Error::new(ErrorKind::ResourceLimit, text))
            }
            _ => Ok(()),
        }
    }

    /// Whether it holds no message.
    pub fn is_empty(&self) -> bool {
        self.weight == 0
    }

    /// Whether a message was added while the engine was past its memory limit.
    pub fn grew_past_limit(&self) -> bool {
        self.grew_past_limit
    }

    /// The messages that it publishes, each once for every queue.
    pub fn published(&self) -> impl Iterator<Item = &Message> {
        self.publishes.values().flat_map(Chunks::iter)
    }

    /// The messages that it acks.
    pub fn acked(&self) -> impl Iterator<Item = &Message> {
        let acks = self.settlements.iter().filter(|settlement| settlement.outcome == Outcome::Ack);
        acks.flat_map(|settlement| settlement.entries.iter()).map(|entry| &entry.message)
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
        let body = message.body().as_ptr().addr();
        let shared_bytes = if body == self.last_shared { 0 } else { message.metered_bytes() as u64 };
        let record_bytes = if self.services.store.is_some() { RECORD_BYTES } else { 0 };
        let weight: u64 = self.weight + message.own_weight() as u64 + shared_bytes + record_bytes;
        if weight > limit {
            return Err(Error::invalid(format!(
                "the messages of a transaction take more than {limit} bytes; commit more often"
            )));
        }
        self.weight = weight;
        self.grew_past_limit |= self.services.meter.is_over();
        if shared_bytes > 0 {
            (self.last_shared, self.shared_bytes) = (body, self.shared_bytes + shared_bytes);
        }
        self.gauge.set(weight - self.shared_bytes);
        self.joint.iter_mut().for_each(|(_, gauge)| gauge.set(weight));
        Ok(())
    }

    /// Adds the end of a delivery.
    pub fn settle(&mut self, acker: &Acker, entry: Entry, outcome: Outcome) {
        match self.settlements.last_mut() {
            Some(last) if last.acker == *acker && last.outcome == outcome => last.entries.push(entry),
            _ => {
                let (acker, entries) = (acker.clone(), Chunks::from_iter([entry]));
                self.settlements.push(PendingSettlement { acker, outcome, entries, cause: self.cause });
            }
        }
    }

    /// Says that a rollback would be no failure of the deliveries, so that their return is not counted.
    pub fn spare_deliveries(&mut self) {
        self.cause = Cause::Stop;
        self.settlements.iter_mut().for_each(|settlement| settlement.cause = Cause::Stop);
    }

    /// Commits, and returns once all of it is on disk. On a refusal the deliveries are requeued. The
    /// messages for a deleted queue are dropped, as AMQP does outside a transaction.
    pub async fn commit(self) -> Result<(), Error> {
        self.commit_with(false).await
    }

    /// The library's [`commit`](Transaction::commit). It refuses if a message's queue was deleted, and lets a full
    /// queue take a delayed message in place of a delivery that it acks.
    pub async fn commit_whole(self) -> Result<(), Error> {
        self.commit_with(true).await
    }

    async fn commit_with(mut self, is_whole: bool) -> Result<(), Error> {
        self.spare_deliveries();
        self.joint = None;
        let appended = self
            .publishes
            .iter()
            .filter(|(queue, _)| queue.is_stream())
            .flat_map(|(_, all)| all.iter().skip(1));
        if appended.map(|message| message.weight() as u64).sum::<u64>() > MAX_APPENDED_BYTES {
            return Err(Error::invalid(format!(
                "a transaction appends more than {MAX_APPENDED_BYTES} bytes to streams, so nothing was committed; commit more often"
            )));
        }
        let mut settlements = Vec::with_capacity(self.settlements.len());
        for settlement in std::mem::take(&mut self.settlements) {
            settlements.push(settlement.prepare().await?);
        }
        let mut promises: AHashMap<u64, Reservation> = AHashMap::new();
        for (queue, messages) in &self.publishes {
            let is_exempt = is_whole && self.arrival.may_wait && replace_acked(queue, messages, &settlements);
            match reserve(queue, messages, is_exempt).await {
                Ok(promise) => drop(promises.insert(queue.id, promise)),
                Err(error) if !is_whole && error.kind() == ErrorKind::Deleted => {}
                // Only the library is told `Closed`, which would end an AMQP client's connection.
                Err(_) if is_whole && queue.is_sealed() => return Err(queue.why_refused()),
                Err(error) => return Err(error),
            }
        }
        let receipt: Receipt = Receipt::default();
        let fence = self.services.fence(&receipt);
        let group = Group::new(&self.services, Some(receipt.share()));
        // Settlements go first, as they may free the deduplication key of one of the messages.
        settlements.into_iter().for_each(|settlement| settlement.commit(group.participant()));
        let mut published = 0;
        for (queue, messages) in std::mem::take(&mut self.publishes) {
            let publish =
                if published < MAX_MESSAGES_AT_ONCE { Queue::publish_in } else { Queue::publish_in_later };
            published += messages.len();
            publish(&queue, group.participant(), messages, self.arrival, promises.remove(&queue.id));
        }
        drop((group, fence));
        Services::synced(receipt).await
    }
}

/// Whether each of `messages` is delayed, and takes the place of a delivery of `queue` that is acked. The queue then
/// has no more messages than it had, and these can wait for room when they are due.
fn replace_acked(queue: &Arc<Queue>, messages: &Chunks<Message>, settlements: &[PendingSettlement]) -> bool {
    let acks = settlements.iter().filter(|it| it.outcome == Outcome::Ack && it.acker.queue() == queue);
    messages.len() <= acks.map(|it| it.entries.len()).sum()
        && messages.iter().all(|message| delay_ms(message).is_some())
}

/// A queue with no limit is asked too: it may have stopped or been given a limit, and the promise keeps it
/// from being deleted as empty. Messages that are `is_exempt` get it past a length limit.
async fn reserve(
    queue: &Arc<Queue>,
    messages: &Chunks<Message>,
    is_exempt: bool,
) -> Result<Reservation, Error> {
    let body_bytes = messages.iter().map(|message| message.body().len() as u64).sum();
    let room = Tally { count: messages.len() as u64, body_bytes, resident: 0 };
    let promise = if is_exempt { queue.reserve_past_limit(room).await? } else { queue.reserve(room).await? };
    promise.ok_or_else(|| {
        if queue.is_sealed() {
            return Error::new(ErrorKind::QueueFull, format!("{queue} is closed, so nothing was committed"));
        }
        let text = format!("partial tx completion refused: {queue} is full, so nothing was committed");
        Error::new(ErrorKind::QueueFull, text)
    })
}
