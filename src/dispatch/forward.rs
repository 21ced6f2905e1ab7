//! Messages that leave a queue for others: dead letters, and what a delaying exchange held.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::group::Participant;
use super::stats::Totals;
use crate::message::Message;
use crate::queue::{Backlog, Entry, Flag, Outbound, Reason, Rules, Step};
use crate::store::Op;

/// How often, at most, the log says that one queue's messages reach no other.
const WARNING_INTERVAL_MS: u64 = 60_000;

/// About how many copies one hold makes of what falls due, before it lets the queues and the store catch up.
const MAX_COPIES_AT_ONCE: usize = 16_384;
/// The most messages that fall due in one step, as the next may reach far more queues than the last did.
const MAX_OUTBOUND: usize = 256;

/// A batch of messages for one queue, each with its position in its publisher's batch.
pub(super) type Messages = SmallVec<[(u32, Message); 1]>;

#[derive(Default)]
pub(super) struct Forwarder {
    /// When the log may next say that a message from this queue reached no other.
    next_warning_us: u64,
}

/// Where the messages go, by their next queue `Q`.
pub(super) struct Forwarded<Q> {
    pub(super) by_queue: BTreeMap<Q, Messages>,
    pub(super) warning: Option<Warning>,
}

/// A line for the log, about a message that reached no queue.
pub(super) struct Warning {
    exchange: String,
    is_delayed: bool,
    waits: bool,
    dropped: u64,
}

/// Whether `entry` is on disk and would be there after a restart, so that only a group can move it safely.
pub(super) fn is_durable(entry: &Entry, backlog: &Backlog) -> bool {
    entry.is(Flag::Stored) && backlog.outlives_restart(&entry.message)
}

impl Forwarder {
    /// Routes the step's outbound messages and removes their records, the durable ones as part of `participant`'s group.
    /// `route` finds a message's next queues, and returns it as they are to get it.
    pub(super) fn forward<Q: Ord>(
        &mut self,
        (backlog, step, totals): (&mut Backlog, &mut Step, &mut Totals),
        (scope, participant): (u64, Option<&Participant>),
        route: impl Fn(&Rules, &Outbound, &mut SmallVec<[Q; 4]>) -> Message,
    ) -> Forwarded<Q> {
        let mut forwarded: Forwarded<Q> = Forwarded { by_queue: BTreeMap::new(), warning: None };
        let (mut targets, mut has_unrouted, mut widest) = (SmallVec::new(), false, 1);
        for outbound in std::mem::take(&mut step.outbound) {
            let message = route(backlog.rules(), &outbound, &mut targets);
            widest = widest.max(targets.len());
            if targets.is_empty() {
                has_unrouted = true;
                if let Err(outbound) = backlog.keep_unrouted(outbound, step) {
                    totals.unroutable += 1;
                    step.discard(outbound.entry);
                }
            } else {
                totals.dead_lettered += u64::from(outbound.reason != Reason::Due);
                match participant.filter(|_| is_durable(&outbound.entry, backlog)) {
                    // A durable record goes only with the group's commit, once the next queues have theirs.
                    Some(participant) => {
                        participant.hold_back(Op::Remove {
                            scope,
                            first: outbound.entry.seq,
                            last: outbound.entry.seq,
                        });
                        step.drop_later(outbound.entry.message);
                    }
                    None => step.discard(outbound.entry),
                }
            }
            for target in targets.drain(..) {
                forwarded.by_queue.entry(target).or_default().push((0, message.clone()));
            }
            step.drop_later(message);
        }
        step.max_outbound = (MAX_COPIES_AT_ONCE / widest).clamp(1, MAX_OUTBOUND);
        if has_unrouted && step.now_us() >= self.next_warning_us {
            self.next_warning_us = step.after_ms(WARNING_INTERVAL_MS);
            let rules = backlog.rules();
            forwarded.warning = Some(Warning {
                exchange: rules.dead_letter_exchange.clone().unwrap_or_default(),
                is_delayed: rules.forwards,
                waits: rules.at_least_once,
                dropped: totals.unroutable,
            });
        }
        forwarded
    }
}

impl Warning {
    /// `name` is that of the queue, or of the delaying exchange. Not to be called in a turn.
    pub(super) fn log(self, vhost: &str, name: &str) {
        let Warning { exchange, dropped, .. } = self;
        if self.is_delayed {
            tracing::warn!(?vhost, exchange = ?name, dropped, "a delayed message reached no queue, and was dropped");
        } else if self.waits {
            tracing::warn!(?vhost, queue = ?name, ?exchange, "a dead letter reached no queue, and waits for one");
        } else {
            tracing::warn!(?vhost, queue = ?name, ?exchange, dropped, "a dead letter reached no queue, and was dropped");
        }
    }
}
