//! A hold's part in groups, and the dead letters that it sends on to other queues.

use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::Hold;
use crate::dispatch::forward::{Forwarded, MAX_FORWARDED, Messages, is_durable};
use crate::dispatch::group::{Group, Participant};
use crate::dispatch::queue::{AfterRelease, Queue, State};
use crate::queue::{Arrival, HeldKey, Storage};
use crate::store::Op;
use crate::sync::{Gate, Share};

/// Wakes a queue whose outbound messages wait for others.
struct Ticker(Weak<Queue>);

impl Wake for Ticker {
    fn wake(self: Arc<Ticker>) {
        self.0.upgrade().inspect(|queue| queue.run_later());
    }
}

impl Hold<'_> {
    /// Leaves messages in the inbox of `to`, as a part of a group. That queue runs after the release.
    pub(in crate::dispatch) fn leave_in(
        &mut self,
        to: &Arc<Queue>,
        messages: Messages,
        arrival: Arrival,
        participant: Participant,
    ) {
        to.leave(to.queued(messages, arrival, None, Some(participant)), Gate::Shut);
        self.after.to_run.push(Arc::clone(to));
    }

    /// Does `part`, as this queue's part in `participant`'s group if there is one. All that follows from it at
    /// once then belongs to the group too: what it pushes out or lets in, and the dead letters that it sends on.
    #[inline]
    pub(in crate::dispatch) fn maybe_in_group(
        &mut self,
        participant: Option<Participant>,
        part: impl FnOnce(&mut Self, Option<&Participant>),
    ) {
        let Some(participant) = participant else { return part(self, None) };
        self.pump();
        self.forward_outbound();
        self.state.records.begin_part(&participant, self.state.dispatcher.step());
        part(self, Some(&participant));
        self.pump();
        self.take_outbound(Some(&participant));
        self.dispatcher().step().group = None;
        self.watch(&participant);
        if self.queue.storage == Storage::Durable {
            self.state.records.hand_to_group(&participant, self.state.dispatcher.step());
            if self.queue.is_deleted() {
                // Until the delete is on disk, a crash would bring back what the group has settled.
                participant.hold_back(Op::Barrier);
            }
        }
        self.forward_outbound();
        // By the time that the participant is done, the records of this hold are with the store.
        if self.queue.ended().is_none() || self.queue.is_deleted() {
            self.deferred().call(|| participant.done());
        } else {
            self.deferred().drop_later(participant);
        }
    }

    /// Has `participant`'s group tell this queue when it ends, if ordering keys, duplicates or a stream depend on that.
    fn watch(&mut self, participant: &Participant) {
        let held_keys = std::mem::take(&mut self.dispatcher().step().held_keys);
        let (queue, id) = (Arc::clone(self.queue), participant.id());
        if self.dispatcher().log().is_some_and(|(log, _)| log.awaits(id)) {
            // Whoever hears of the commit must find its messages counted.
            let share = participant.share().map(Share::split);
            participant.watch(move |has_committed| {
                queue.tell(Gate::Shut, move |hold| {
                    hold.dispatcher()
                        .log()
                        .into_iter()
                        .for_each(|(log, _)| log.close_group(id, has_committed));
                });
                share.into_iter().for_each(Share::done);
            });
        } else if !held_keys.is_empty() || self.dispatcher().backlog().awaits(id) {
            participant.watch(move |has_committed| {
                queue.tell(Gate::Shut, move |hold| hold.close_group(id, held_keys, has_committed));
            });
        }
    }

    /// After a group has failed, a restart brings back what it settled in a durable queue. So the keys of
    /// those messages stay held until then.
    fn close_group(&mut self, id: NonZeroU64, held_keys: Vec<HeldKey>, has_committed: bool) {
        if has_committed || self.queue.storage != Storage::Durable {
            self.dispatcher().edit(|backlog, step, _| {
                backlog.committed(id, step);
                held_keys.into_iter().for_each(|held| backlog.release(held, step));
            });
        }
    }

    /// Gives the step's outbound messages to the forwarder, as part of `participant`'s group or of a new one.
    fn take_outbound(&mut self, participant: Option<&Participant>) {
        let (queue, dispatcher) = (self.queue, &mut self.state.dispatcher);
        if dispatcher.step().outbound.is_empty() {
            return;
        }
        // Without its host the engine is going, and the messages' records stay where they are.
        if queue.host().is_none() {
            return self.after.deferred.drop_later(std::mem::take(&mut dispatcher.step().outbound));
        }
        let needs_group = dispatcher.edit(|backlog, step, _| {
            step.outbound.iter().any(|outbound| is_durable(&outbound.entry, backlog))
        });
        let own = participant
            .map(Participant::another)
            .or_else(|| needs_group.then(|| Group::new(queue.services(), None).participant()));
        own.iter().for_each(|own| self.watch(own));
        self.state.forwarder.get_or_insert_default().add(
            self.state.dispatcher.step(),
            own,
            participant.is_some(),
        );
    }

    /// Leaves outbound messages in the inboxes of their next queues, as far as the forwarder lets them go. Not to be
    /// called within a part of a group.
    pub(super) fn forward_outbound(&mut self) {
        self.take_outbound(None);
        let (queue, State { dispatcher, forwarder, records, .. }) = (self.queue, &mut *self.state);
        let Some(forwarder) = forwarder.as_mut().filter(|_| dispatcher.step().unforwarded.count > 0) else {
            return;
        };
        let Some(host) = queue.host() else {
            return forwarder.abandon(false, dispatcher.step(), &mut self.after.deferred);
        };
        let (services, mut allowance) = (&**queue.services(), MAX_FORWARDED);
        let was_congested = dispatcher.edit(|backlog, step, _| backlog.is_congested(step));
        let waker = || Waker::from(Arc::new(Ticker(Arc::downgrade(queue))));
        while allowance > 0
            && let Some(mut batch) =
                forwarder.take_next(services, (dispatcher.step(), &mut self.after.deferred), waker)
        {
            if let Some(participant) = batch.participant.as_ref().filter(|_| batch.is_in_command) {
                records.begin_part(participant, dispatcher.step());
            }
            let mut forwarded = dispatcher.edit(|backlog, step, totals| {
                let route =
                    |rules: &_, outbound: &_, targets: &mut _| host.route(queue, rules, outbound, targets);
                forwarder.forward(
                    (backlog, step, totals),
                    (queue.id, services),
                    (&mut batch, &mut allowance),
                    route,
                )
            });
            if dispatcher.step().group.take().is_some() && queue.storage == Storage::Durable {
                batch.participant.iter().for_each(|it| records.hand_to_group(it, dispatcher.step()));
            }
            if forwarded.by_queue.keys().any(|target| target.is_inbox_full()) {
                forwarder.end_round(&mut forwarded);
            }
            send_on(queue, forwarded, batch.participant.as_ref(), self.after);
            forwarder.put_back(batch, &mut self.after.deferred);
        }
        dispatcher.edit(|backlog, step, _| {
            if allowance == 0 || (was_congested && !backlog.is_congested(step)) {
                step.wake_us = 0;
            }
        });
    }

    /// Does `work`, which may delete the queue, once the messages that have left it so far are in their next queues.
    pub(in crate::dispatch) fn after_forwarding(
        &mut self,
        work: impl FnOnce(&mut Hold<'_>) + Send + 'static,
    ) {
        self.forward_outbound();
        let queue = Arc::clone(self.queue);
        match self.state.forwarder.as_mut().filter(|forwarder| forwarder.is_busy(queue.services())) {
            Some(forwarder) => forwarder.then(move || queue.tell(Gate::Checked, work)),
            None => work(self),
        }
    }
}

/// Leaves what `from` has forwarded in the inboxes of its next queues, which run after the release.
fn send_on(
    from: &Arc<Queue>,
    forwarded: Forwarded<Arc<Queue>>,
    participant: Option<&Participant>,
    after: &mut AfterRelease,
) {
    let Forwarded { by_queue, share, warning } = forwarded;
    let arrival = Arrival { is_forwarded: true, ..Arrival::default() };
    for (target, messages) in by_queue {
        let (share, participant) = (share.as_ref().map(Share::split), participant.map(Participant::another));
        target.leave(target.queued(messages, arrival, share, participant), Gate::Shut);
        after.to_run.push(target);
    }
    share.into_iter().for_each(|share| after.deferred.confirm(share));
    if let Some((warning, host)) = warning.and_then(|warning| Some((warning, from.host()?))) {
        let name = Arc::clone(&from.name);
        after.deferred.call(move || warning.log(host.name(), &name));
    }
}
