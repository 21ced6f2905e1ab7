//! What a transactional channel has done since its last commit.
//!
//! Only its end frees what a transaction holds, so a memory alarm cannot simply stop it:
//!
//! 1. One that began before the alarm goes on, until all else has passed the limit by a quarter.
//! 2. While open transactions are most of the cause, the next to grow is refused. Waiting would never end.

use std::future::Future;

use super::{Delivered, Deliveries, Unacked};
use crate::dispatch::Chunks;
use crate::engine::Core;
use crate::engine::publish::{self, Outbox};
use crate::engine::queues::{Arrival, Outcome, Targets};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::sync::Meter;

/// A client's transaction. Unlike the library's, a rollback leaves its deliveries with the client.
pub struct Transaction {
    changes: publish::Transaction,
    /// The settlements, which join `changes` only at the commit.
    settled: Chunks<(Delivered, Outcome)>,
    /// The mandatory messages as they would be returned, each with its queues.
    mandatory: Chunks<(Message, Targets)>,
    /// What its messages were charged as an advance, during a memory alarm.
    advance_bytes: u64,
    is_whole: bool,
    /// Why its commit is going to fail.
    refusal: Option<Error>,
}

impl Transaction {
    /// An empty one. If it `is_whole`, as a remote handle's is, its commit fails where AMQP would drop a message: if one
    /// of its queues has been deleted, or a mandatory message has none.
    pub fn new(core: &Core, is_whole: bool) -> Transaction {
        Transaction {
            changes: publish::Transaction::new(&core.services, Arrival::default())
                .among(&core.open_transactions),
            settled: Chunks::default(),
            mandatory: Chunks::default(),
            advance_bytes: 0,
            is_whole,
            refusal: None,
        }
    }

    /// See [`new`](Transaction::new).
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Has it keep no further message, and fail at its commit.
    pub fn refuse(&mut self, why: Error) {
        self.refusal.get_or_insert(why);
    }

    /// Whether it will fail at its commit.
    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Whether it may grow during an alarm, by rule 1.
    pub(super) fn may_pass_alarm(&self, meter: &Meter) -> bool {
        let began_before = !self.changes.is_empty() && self.advance_bytes == 0;
        began_before
            && meter.used().saturating_sub(self.changes.weight())
                <= meter.limit().saturating_add(meter.limit() / 4)
    }

    pub(super) fn count_advance(&mut self, cost_bytes: u64) {
        // Never zero, since a message with no queue may still be kept for its return.
        self.advance_bytes += cost_bytes.max(1);
    }

    /// Adds the message that `outbox` has just routed. `returnable` goes back to the publisher at the
    /// commit, if none of the message's queues is there by then.
    pub(super) fn publish(
        &mut self,
        outbox: &Outbox,
        message: &Message,
        returnable: Option<Message>,
    ) -> Result<(), Error> {
        if let Some(unrouted) = returnable.as_ref().filter(|_| self.is_whole && outbox.routed_count() == 0) {
            let name = String::from_utf8_lossy(unrouted.head().key.unwrap_or_default());
            self.refuse(Error::new(ErrorKind::Deleted, format!("queue '{name}' was deleted")));
        }
        if self.refusal.is_some() {
            return Ok(());
        }
        self.changes.check_joint_room()?;
        if let Some(returnable) = returnable.filter(|_| !self.is_whole) {
            self.changes.weigh(&returnable)?;
            self.mandatory.push((returnable, outbox.targets()));
        }
        self.changes.arrival = outbox.arrival;
        outbox.copies(message).try_for_each(|(queue, copy)| self.changes.publish(queue, copy))
    }

    /// Adds the settlement of deliveries.
    pub fn settle(&mut self, all: impl IntoIterator<Item = Delivered>, outcome: Outcome) {
        self.settled.extend(all.into_iter().map(|delivered| (delivered, outcome)));
    }

    /// How many deliveries it acks.
    pub fn ack_count(&self) -> u64 {
        self.settled.iter().filter(|(_, outcome)| *outcome == Outcome::Ack).count() as u64
    }

    /// Commits. The future ends once that is on disk, with the messages to return to the publisher.
    pub fn commit(
        self,
        deliveries: &mut Deliveries,
    ) -> impl Future<Output = Result<Vec<Message>, Error>> + use<> {
        let Transaction { mut changes, settled, mandatory, advance_bytes, is_whole, refusal } = self;
        if refusal.is_some() {
            deliveries.holdings_mut().refund(advance_bytes);
            changes.spare_deliveries();
        }
        let unrouted =
            mandatory.into_iter().filter(|(_, queues)| queues.iter().all(|it| it.ended().is_some()));
        let returned: Vec<Message> = unrouted.map(|(message, _)| message).collect();
        for (Delivered { entry, origin, .. }, outcome) in settled {
            deliveries.release_one(&entry, outcome == Outcome::Ack && refusal.is_none());
            changes.settle(&origin.acker, entry, outcome);
        }
        async move {
            refusal.map_or(Ok(()), Err)?;
            let committed = if is_whole { changes.commit_whole().await } else { changes.commit().await };
            committed.map(|()| returned)
        }
    }

    /// Drops its messages, and makes the deliveries that it has settled unsettled again.
    pub fn roll_back(self, unacked: &mut Unacked, deliveries: &mut Deliveries) {
        deliveries.holdings_mut().refund(self.advance_bytes);
        for chunk in self.settled.into_chunks().rev() {
            unacked.restore(chunk.into_iter().map(|(delivered, _)| delivered).collect());
        }
    }
}
