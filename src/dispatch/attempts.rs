//! What a consumer can ask about one delivery that it still holds.

use std::sync::Arc;

use super::questions::Answer;
use super::subscription::Acker;
use crate::error::{Error, ErrorKind};
use crate::queue::{Entry, Flag};
use crate::sync::Gate;

impl Acker {
    /// Moves the delivery's timeout, if it has one, to at least `time_ms` from now. Fails if it has passed.
    pub fn extend(&self, entry: &Entry, time_ms: u64) -> Answer<()> {
        let (holder, seq) = (self.holder().filter(|_| entry.is(Flag::Timed)), entry.seq);
        self.queue().ask(Gate::Open, move |hold| {
            if holder.is_none_or(|id| hold.dispatcher().extend_timeout(id, seq, time_ms)) {
                return Ok(());
            }
            let text =
                format!("a delivery from {} was held past its timeout and has gone back", hold.queue());
            Err(Error::new(ErrorKind::ConsumerTimedOut, text))
        })
    }

    /// Stores the delivery's count of returns as it would be after one more, so that a crash uses up an attempt.
    /// The future gives true once that is on disk, or false if crashes have used up the last attempt already.
    pub fn record_attempt(&self, entry: &Entry) -> impl Future<Output = Result<bool, Error>> + use<> {
        let (queue, entry) = (Arc::clone(self.queue()), entry.clone());
        let noted = queue.ask(Gate::Shut, move |hold| {
            Ok(hold.dispatcher().edit(|backlog, step, _| backlog.note_attempt(entry, step)))
        });
        async move {
            let has_attempt = noted.await?;
            queue.sync_if_durable().await.map(|()| has_attempt)
        }
    }
}
