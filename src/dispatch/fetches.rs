//! Messages that are fetched one at a time, with no consumer: AMQP's `basic.get`.

use std::collections::VecDeque;

use super::deferred::Deferred;
use super::outstanding::Outstanding;
use super::stats::{Stats, Totals};
use crate::queue::{Backlog, Demand, Entry, Flag, Step};

/// Takes a fetched message and how many were ready after it, or `None` from an empty queue. It runs
/// outside the turn.
pub(super) type Reply = Box<dyn FnOnce(Option<(Entry, u64)>) + Send>;

#[derive(Default)]
pub(super) struct Fetches {
    /// Those whose message is on its way from the store, each with whether it needs no ack.
    waiting: VecDeque<(bool, Reply)>,
    unsettled: u64,
    unsettled_bytes: u64,
    /// Present once there has been a fetch.
    pub(super) outstanding: Option<Box<Outstanding>>,
}

impl Fetches {
    pub(super) fn push(&mut self, auto_ack: bool, reply: Reply) {
        self.waiting.push_back((auto_ack, reply));
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Answers the oldest fetch. Returns false if there is none, or it has to wait.
    pub(super) fn answer(
        &mut self,
        backlog: &mut Backlog,
        step: &mut Step,
        totals: &mut Totals,
        deferred: &mut Deferred,
    ) -> bool {
        if self.is_empty() {
            return false;
        }
        let is_throttled = backlog.is_throttled(step);
        let entry =
            (!is_throttled).then(|| backlog.front(Demand::Now, step).and_then(|_| backlog.take())).flatten();
        let Some((auto_ack, reply)) =
            self.waiting.pop_front_if(|_| entry.is_some() || is_throttled || backlog.is_clear())
        else {
            return false;
        };
        let answer = entry.map(|mut entry| {
            backlog.hand_out(&mut entry, step);
            entry.mark(Flag::Tracked, true);
            self.outstanding.get_or_insert_default().add(&entry, step);
            self.unsettled += 1;
            self.unsettled_bytes += entry.body_bytes();
            *(if auto_ack { &mut totals.got_auto_ack } else { &mut totals.got }) += 1;
            totals.redelivered += u64::from(entry.is(Flag::Redelivered));
            (entry, backlog.ready().count)
        });
        totals.got_nothing += u64::from(answer.is_none());
        deferred.call(move || reply(answer));
        true
    }

    pub(super) fn settle(&mut self, count: u64, body_bytes: u64) {
        self.unsettled -= count;
        self.unsettled_bytes -= body_bytes;
    }

    pub(super) fn are_settled(&self) -> bool {
        self.unsettled == 0
    }

    /// Leaves the waiting fetches unanswered, as their queue has ended.
    pub(super) fn abandon(&mut self, deferred: &mut Deferred) {
        deferred.drop_later(std::mem::take(&mut self.waiting));
    }

    pub(super) fn report(&self, stats: &mut Stats, step: &mut Step) {
        let sent_us = self.outstanding.as_ref().and_then(|outstanding| outstanding.oldest_us());
        stats.oldest_unacked_us = sent_us.map(|sent_us| step.now_us().saturating_sub(sent_us));
        stats.unacked += self.unsettled;
        stats.unacked_bytes += self.unsettled_bytes;
    }
}
