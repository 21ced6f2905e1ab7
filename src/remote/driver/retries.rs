//! The messages that the broker has refused, and whose publishers had gone on.
//!
//! They are tried again one at a time, each as a transaction. That reaches all of a message's queues or none, so a
//! queue that stays full does not have the others behind its exchange flooded with copies.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::calls::Calls;
use super::encode::address;
use crate::error::{Error, ErrorKind};
use crate::remote::mailbox::{Load, Reply};
use crate::remote::request::{Commit, Publish, Request};
use crate::remote::target::Kind;

const PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Retries {
    /// Each with its serial number.
    line: VecDeque<(u64, Publish)>,
    load: Load,
    /// The answer for the first in line, while that is out.
    answer: Option<oneshot::Receiver<Result<Reply, Error>>>,
    not_before: Option<Instant>,
}

impl Retries {
    pub(super) fn add(&mut self, serial: u64, publish: Publish) {
        self.load.add(&publish.message);
        self.line.push_back((serial, publish));
    }

    pub(super) fn serials(&self) -> impl Iterator<Item = u64> {
        self.line.iter().map(|(serial, _)| *serial)
    }

    pub(super) fn load(&self) -> Load {
        self.load
    }

    /// Returns a message whose last try has ended it, with how.
    pub(super) fn take_finished(&mut self, now: Instant) -> Option<(Publish, Result<(), Error>)> {
        let outcome = self.answer.as_mut()?.try_recv().ok()??.map(drop);
        self.answer = None;
        let is_routed = self.line.front()?.1.target.kind == Kind::Exchange;
        let may_pass = |error: &Error| {
            matches!(error.kind(), ErrorKind::QueueFull | ErrorKind::ResourceLimit | ErrorKind::Io)
                // One of the queues behind the exchange went during the commit.
                || (is_routed && error.kind() == ErrorKind::Deleted)
        };
        if outcome.as_ref().is_err_and(may_pass) {
            // Those with other addresses go first next time, as their queues may have room.
            let first = self.line.front()?.1.clone();
            self.line.make_contiguous().sort_by_key(|(_, other)| address(other) == address(&first));
            self.not_before = Some(now + PAUSE);
            return None;
        }
        let (_, publish) = self.line.pop_front()?;
        self.load.remove(&publish.message);
        let outcome = outcome.map_err(|error| publish.target.explain(error));
        Some((publish, outcome))
    }

    /// Begins the next try, if it is due.
    pub(super) fn send(&mut self, now: Instant, calls: &mut Calls) {
        if let Some((_, publish)) = self.line.front()
            && self.answer.is_none()
            && self.not_before.is_none_or(|due| now >= due)
        {
            let (sender, answer) = oneshot::channel();
            let commit = Commit { publishes: vec![publish.clone()], ..Commit::default() };
            calls.add(Request::Commit(commit), Some(sender), 0);
            self.answer = Some(answer);
        }
    }
}
