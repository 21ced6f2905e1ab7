//! Deliveries that a transaction is to settle.

use futures_channel::oneshot;

use super::chunks::Chunks;
use super::group::Participant;
use super::subscription::Acker;
use crate::error::{Error, ErrorKind};
use crate::queue::{Cause, Entry, Flag, Outcome};
use crate::sync::Gate;

/// Deliveries of one consumer that are to end the same way. Dropped, they go back to their queue.
pub struct PendingSettlement {
    /// What they are settled through.
    pub acker: Acker,
    /// How they end at the commit.
    pub outcome: Outcome,
    /// The deliveries.
    pub entries: Chunks<Entry>,
    /// Why they go back, if there is no commit.
    pub cause: Cause,
}

impl PendingSettlement {
    /// Makes sure that settling will take effect, by stopping the deliveries' consumer timeouts.
    ///
    /// # Errors
    ///
    /// A timeout has taken a delivery back already, or the queue has stopped without being deleted.
    pub async fn prepare(mut self) -> Result<PendingSettlement, Error> {
        let queue = self.acker.queue().clone();
        if let Some(error) = queue.ended().filter(|error| error.kind() != ErrorKind::Deleted) {
            return Err(error.clone());
        }
        if !self.entries.iter().any(|entry| entry.is(Flag::Timed)) {
            return Ok(self);
        }
        // The deliveries travel with the question, so they go back even if nobody waits for the answer.
        let (sender, answer) = oneshot::channel();
        queue.tell(Gate::Open, move |hold| {
            if let Some(id) = self.acker.holder() {
                hold.dispatcher().stop_timeouts(id, self.entries.iter_mut());
            }
            hold.deferred().call(move || drop(sender.send(self)));
        });
        let stopped = |_| Error::new(ErrorKind::Internal, format!("{queue} has stopped"));
        let settlement: PendingSettlement = answer.await.map_err(stopped)?;
        if settlement.entries.iter().any(|entry| entry.is(Flag::Timed)) {
            let text = format!(
                "nothing was committed, as a delivery from {queue} was held past its consumer timeout and has gone back"
            );
            return Err(Error::new(ErrorKind::ConsumerTimedOut, text));
        }
        Ok(settlement)
    }

    /// Settles the deliveries as part of a group.
    pub fn commit(mut self, participant: Participant) {
        self.acker.settle(std::mem::take(&mut self.entries), self.outcome, Some(participant));
    }
}

impl Drop for PendingSettlement {
    fn drop(&mut self) {
        if !self.entries.is_empty() {
            self.acker.settle(std::mem::take(&mut self.entries), Outcome::Requeue(self.cause), None);
        }
    }
}
