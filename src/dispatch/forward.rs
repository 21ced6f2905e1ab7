//! Messages that leave a queue for others: dead letters, and what a delaying exchange held.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Queue;
use super::effects::Deed;
use super::group::{Group, Member};
use super::run::{Core, Run};
use super::services::Targets;
use crate::message::Message;
use crate::queue::{Arrival, Entry, Flag, Outbound, Reason};
use crate::store::Op;

/// How often, at most, the log says that one queue's messages reach no other.
const WARNING_INTERVAL_MS: u64 = 60_000;

impl Run<'_> {
    /// Leaves the step's outbound messages in the inboxes of their next queues, as part of `member`'s group or
    /// of a new one.
    pub(super) fn forward_outbound(&mut self, member: Option<&Member>) {
        if self.core.step.outbound.is_empty() {
            return;
        }
        let leaving = std::mem::take(&mut self.core.step.outbound);
        // Without its host the engine is going, and the messages' records stay where they are.
        let Some(host) = self.queue.host.upgrade() else {
            return self.after.push(Deed::Drop(Box::new(leaving)));
        };
        let needs_group = leaving.iter().any(|outbound| self.is_durable(&outbound.entry));
        let member = match member {
            Some(member) => Some(member.another()),
            None => needs_group.then(|| Group::new(&self.queue.services, None).member()),
        };
        let mut parcels: BTreeMap<Arc<Queue>, SmallVec<[(u32, Message); 1]>> = BTreeMap::new();
        let mut targets = Targets::new();
        for outbound in leaving {
            let message = host.route(self.queue, self.core.backlog.rules(), &outbound, &mut targets);
            if targets.is_empty() {
                self.keep_or_drop(outbound);
            } else {
                self.core.totals.dead_lettered += u64::from(outbound.reason != Reason::Due);
                self.remove_forwarded(outbound.entry, member.as_ref());
            }
            for target in targets.drain(..) {
                parcels.entry(target).or_default().push((0, message.clone()));
            }
            self.core.step.drop_later(message);
        }
        let arrival = Arrival { is_forwarded: true, ..Arrival::default() };
        for (target, messages) in parcels {
            target.leave(target.parcel(messages, arrival, None, member.as_ref().map(Member::another)));
            self.after.push(Deed::Follow(target));
        }
        if let Some(member) = member {
            self.watch(&member);
            self.after.push(Deed::Join(member));
        }
        self.after.push(Deed::Drop(Box::new(host)));
    }

    fn is_durable(&self, entry: &Entry) -> bool {
        entry.is(Flag::Stored) && self.core.backlog.outlives_restart(&entry.message)
    }

    /// A durable record goes only with the group's commit, once the next queues have theirs.
    fn remove_forwarded(&mut self, entry: Entry, member: Option<&Member>) {
        match member.filter(|_| self.is_durable(&entry)) {
            Some(member) => {
                member.stash(Op::Remove { scope: self.queue.id, first: entry.seq, last: entry.seq });
                self.core.step.drop_later(entry.message);
            }
            None => self.core.step.discard(entry),
        }
    }

    /// Deals with an outbound message that reached no queue, and says so in the log now and then.
    #[cold]
    fn keep_or_drop(&mut self, outbound: Outbound) {
        let Core { backlog, step, totals, next_warning_us, .. } = &mut *self.core;
        if let Err(outbound) = backlog.keep_unrouted(outbound, step) {
            totals.unroutable += 1;
            step.discard(outbound.entry);
        }
        if step.now_us() < *next_warning_us {
            return;
        }
        *next_warning_us = step.after_ms(WARNING_INTERVAL_MS);
        let (queue, dropped) = (Arc::clone(self.queue), totals.unroutable);
        let (exchange, waits) = (backlog.rules().dead_letter_exchange.clone(), backlog.rules().at_least_once);
        let is_delayed = backlog.rules().forwards;
        self.after.call(move || {
            let vhost = queue.host.upgrade().map(|host| host.name().to_owned()).unwrap_or_default();
            let (name, exchange) = (&queue.name, exchange.unwrap_or_default());
            if is_delayed {
                tracing::warn!(?vhost, exchange = ?name, dropped, "a delayed message reached no queue, and was dropped");
            } else if waits {
                tracing::warn!(?vhost, queue = ?name, ?exchange, "a dead letter reached no queue, and waits for one");
            } else {
                tracing::warn!(?vhost, queue = ?name, ?exchange, dropped, "a dead letter reached no queue, and was dropped");
            }
        });
    }
}
