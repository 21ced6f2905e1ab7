//! The steps of a transaction on a remote engine, which are kept here until the commit.

use std::sync::Arc;

use crate::engine::queues::{Cause, Outcome};
use crate::error::Error;
use crate::remote::{Commit, Link, Publish, Request, Settler, unsupported};

/// Dropped, it gives its deliveries back.
pub(super) struct RemoteTransaction {
    commit: Commit,
    /// What its deliveries came by.
    settler: Option<Settler>,
    /// Why they go back, if there is no commit.
    cause: Cause,
    link: Arc<Link>,
}

impl RemoteTransaction {
    pub(super) fn new(link: &Arc<Link>) -> RemoteTransaction {
        RemoteTransaction {
            commit: Commit::default(),
            settler: None,
            cause: Cause::Failure,
            link: Arc::clone(link),
        }
    }

    pub(super) fn publish(&mut self, mut publish: Publish) -> Result<(), Error> {
        self.link.admit(&mut publish).map(|()| self.commit.publishes.push(publish))
    }

    /// An AMQP transaction belongs to one channel, and each consumer has its own.
    pub(super) fn settle(&mut self, settler: &Settler, seq: u64, outcome: Outcome) -> Result<(), Error> {
        if self.settler.get_or_insert_with(|| settler.clone()).source != settler.source {
            settler.settle(seq, Outcome::Requeue(Cause::Stop));
            return Err(unsupported("a transaction with the deliveries of two consumers"));
        }
        self.commit.source = Some(settler.source);
        self.commit.settlements.push((seq, outcome));
        Ok(())
    }

    /// Says that a rollback would be no failure of the deliveries.
    pub(super) fn spare_deliveries(&mut self) {
        self.cause = Cause::Stop;
    }

    pub(super) async fn commit(mut self) -> Result<(), Error> {
        let commit = std::mem::take(&mut self.commit);
        let mut targets = Vec::from_iter(commit.publishes.iter().map(|publish| Arc::clone(&publish.target)));
        targets.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let outcome = self.link.call(Request::Commit(commit)).await;
        outcome.map(drop).map_err(|error| targets.iter().fold(error, |error, target| target.explain(error)))
    }
}

impl Drop for RemoteTransaction {
    fn drop(&mut self) {
        if let Some(settler) = &self.settler {
            self.commit
                .settlements
                .iter()
                .for_each(|(seq, _)| settler.settle(*seq, Outcome::Requeue(self.cause)));
        }
    }
}
