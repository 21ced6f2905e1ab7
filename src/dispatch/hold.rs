//! One hold of a queue's turn: the caller's own work, a bounded share of others', and their effects.
//!
//! Effects that must keep the turn's order happen in it: records go to the store, dead letters to other
//! queues' inboxes, and deliveries to the rings. None of those takes a lock. All that may wait or run
//! anybody's code, such as wakers, answers, logging and starting the timer thread, happens after the release.

use std::num::NonZeroU64;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::deferred::Deferred;
use super::dispatcher::{Dispatcher, Untaken};
use super::forward::{Forwarded, MAX_FORWARDED, Messages, is_durable};
use super::group::{Group, Participant};
use super::queue::{AfterRelease, Command, Extractors, Queue, QueuedPublish, Settlement, State, with_spares};
use super::subscriber::{End, SubscriberId};
use super::watchers::Watchers;
use super::window::Resume;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, HeldKey, Load, NEVER, Storage};
use crate::store::{Op, Page, Read};
use crate::sync::{Gate, Held, Share};

/// How much of others' commands a holder takes, and how many messages of the backlog it moves, before it
/// leaves the turn pending. The two are counted apart, so that a long backlog keeps no command waiting.
const BUDGET: u32 = if cfg!(leveret_loom) { 3 } else { 4096 };
/// A command with more messages than this is carried out a slice at a time. Other commands wait for the last.
pub(super) const SLICE: usize = super::chunks::CHUNK_ITEMS;
/// How many queues a thread runs for the dead letters that it has sent on, or for a connection that has gone. The timer
/// thread runs the rest.
const MAX_FOLLOWED: usize = 64;
/// How much of a backlog is read back at once, and how much while memory is short.
const PAGE_BYTES: usize = 512 << 10;
const SMALL_PAGE_BYTES: usize = 32 << 10;

pub(super) type HeldTurn<'a> = Held<'a, State, Command>;

/// A queue whose turn this thread holds.
pub(super) struct Hold<'a> {
    queue: &'a Arc<Queue>,
    state: &'a mut State,
    after: &'a mut AfterRelease,
}

/// The ways into the turn. `gate` is how far the work needs the gate narrowed until it is done: work that
/// can deliver, or put a message in the backlog, needs it [shut](Gate::Shut).
impl Queue {
    /// Runs `work` now if the turn is free, and otherwise leaves it for the holder.
    pub(super) fn tell(self: &Arc<Queue>, gate: Gate, work: impl FnOnce(&mut Hold<'_>) + Send + 'static) {
        if gate != Gate::Open {
            self.services().activity.note();
        }
        match self.turn().try_hold(gate) {
            Some(held) => {
                let mut work = Some(work);
                self.hold_for_call(held, &mut |hold| work.take().into_iter().for_each(|work| work(hold)));
            }
            None => self.submit(call_of(work), gate),
        }
    }

    /// Like [`tell`](Queue::tell), for a caller that has given `earlier` other queues their parts of the same task. Past
    /// `MAX_FOLLOWED` of those, the timer thread does the work.
    pub(super) fn tell_among(
        self: &Arc<Queue>,
        earlier: usize,
        gate: Gate,
        work: impl FnOnce(&mut Hold<'_>) + Send + 'static,
    ) {
        if earlier < MAX_FOLLOWED {
            return self.tell(gate, work);
        }
        self.services().activity.note();
        self.leave(call_of(work), gate);
        self.run_later();
    }

    /// One copy of [`hold`](Queue::hold) for all callers that are not in a hurry.
    #[inline(never)]
    fn hold_for_call(self: &Arc<Queue>, held: HeldTurn<'_>, work: &mut dyn FnMut(&mut Hold<'_>)) {
        self.hold(held, |hold| hold.call(work));
    }

    /// Leaves a command, and runs the inbox if nobody holds the turn.
    pub(super) fn submit(self: &Arc<Queue>, command: Command, gate: Gate) {
        self.run_won(with_spares(|spares| self.turn().submit(command, gate, spares)));
    }

    /// Runs what waits in the inbox, unless somebody is at it.
    pub fn resume(self: &Arc<Queue>) {
        self.run_won(self.turn().resume());
    }

    #[inline(always)]
    pub(super) fn run_won(self: &Arc<Queue>, held: Option<HeldTurn<'_>>) {
        held.into_iter().for_each(|held| self.run(held));
    }

    #[inline(never)]
    fn run(self: &Arc<Queue>, held: HeldTurn<'_>) {
        let mut after = AfterRelease::default();
        self.work_for_others(held, BUDGET, &mut after);
        finish(&mut after);
    }

    /// Does `own` and then others' work, releases the turn, and does what had to wait for that.
    #[inline(always)]
    pub(super) fn hold(self: &Arc<Queue>, mut held: HeldTurn<'_>, own: impl FnOnce(&mut Hold<'_>)) {
        let mut after = AfterRelease::default();
        held.state().dispatcher.step().budget = BUDGET;
        self.guard(held.state(), &mut after, |hold| {
            own(hold);
            hold.wind_up();
        });
        if let Err(mut held) = self.try_release(held) {
            let budget = held.state().dispatcher.step().budget;
            self.work_for_others(held, budget, &mut after);
        }
        if after.deferred.is_empty() && after.to_run.is_empty() {
            // It owns nothing, and looking at it again would be a call in every hold.
            return std::mem::forget(after);
        }
        finish(&mut after);
    }

    /// The short hold of a publisher that is ahead of all consumers: it takes `message`, puts it at the end of the
    /// backlog, and has nothing else to look at.
    ///
    /// # Errors
    ///
    /// Hands the turn back, with nothing done, if there is more to decide than that.
    #[inline(always)]
    pub(super) fn hold_to_append<'a>(
        self: &Arc<Queue>,
        mut held: HeldTurn<'a>,
        message: &mut Message,
        arrival: Arrival,
    ) -> Result<(), HeldTurn<'a>> {
        let is_shut = held.gate() == Gate::Shut;
        let State { dispatcher, watchers, gauge, .. } = held.state();
        self.begin_step(dispatcher);
        let append = || {
            let is_appended = is_shut && watchers.is_none() && dispatcher.append_plain(message, arrival);
            gauge.set(dispatcher.memory_bytes());
            is_appended
        };
        match catch_unwind(AssertUnwindSafe(append)) {
            Ok(false) => return Err(held),
            Ok(true) if dispatcher.step().has_effects() || dispatcher.step().has_sampled => self.run(held),
            Ok(true) => self.run_won(held.release(Gate::Shut).err()),
            Err(_) => self.hold_for_call(held, &mut |hold| hold.fail_after_panic()),
        }
        Ok(())
    }

    #[inline(always)]
    fn begin_step(&self, dispatcher: &mut Dispatcher) {
        dispatcher.step().begin();
        if self.storage != Storage::Memory {
            dispatcher.step().is_memory_short = self.services().meter.is_half_full();
        }
    }

    /// Hands the turn back if a command waits, or the backlog has more to move than the budget allowed.
    #[inline(always)]
    fn try_release<'a>(&self, mut held: HeldTurn<'a>) -> Result<(), HeldTurn<'a>> {
        if held.state().dispatcher.step().budget == 0 {
            return Err(held);
        }
        let gate = held.state().dispatcher.gate(self.direct());
        held.release(gate)
    }

    /// `budget` is how many more messages of the backlog may be moved.
    fn work_for_others(self: &Arc<Queue>, mut held: HeldTurn<'_>, budget: u32, after: &mut AfterRelease) {
        let mut allowance = BUDGET as usize;
        held.state().dispatcher.step().budget = budget;
        loop {
            if let Some(rest) = held.state().unfinished.take() {
                self.guard(held.state(), after, |hold| rest(hold.queue, hold.state, hold.after));
            }
            while allowance > 0
                && held.state().unfinished.is_none()
                && let Some(command) = held.next_command()
            {
                let size = match &command {
                    Command::Publish(publish) => publish.messages.len(),
                    Command::Settle(settlement) => settlement.entries.len(),
                    _ => 1,
                };
                allowance = allowance.saturating_sub(size.max(1));
                self.guard(held.state(), after, |hold| hold.apply(command));
            }
            self.guard(held.state(), after, |hold| hold.wind_up());
            match self.try_release(held) {
                Ok(()) => return,
                Err(kept) => held = kept,
            }
            if allowance > 0 && held.state().dispatcher.step().budget > 0 {
                continue;
            }
            held.state().dispatcher.mark_dirty();
            // The thread that reads the rows comes back with each, and runs the queue.
            if held.state().unfinished.is_some() && held.state().dispatcher.backlog().has_late_rows() {
                return held.pause();
            }
            // The host of a queue that has ended may have stopped its timers, and nobody would come back.
            if self.ended().is_none() && self.host().is_some() {
                held.pause();
                return self.request_tick(0, &mut after.deferred);
            }
            (held.state().dispatcher.step().budget, allowance) = (BUDGET, BUDGET as usize);
        }
    }

    /// Does `work`, which hands nothing out, ahead of all commands and even between the slices of one. It waits for
    /// the turn, so it is only for a thread that nobody else needs.
    pub(super) fn intervene(self: &Arc<Queue>, work: impl FnOnce(&mut Hold<'_>)) {
        let mut held = loop {
            match self.turn().try_hold(Gate::Shut).or_else(|| self.turn().resume()) {
                Some(held) => break held,
                None => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        };
        let mut after = AfterRelease::default();
        self.guard(held.state(), &mut after, work);
        held.state().dispatcher.mark_dirty();
        self.work_for_others(held, BUDGET, &mut after);
        finish(&mut after);
    }

    /// Leaves it to the timer thread to run the queue. Not to be called in a turn.
    pub(super) fn run_later(self: &Arc<Queue>) {
        let mut after = AfterRelease::default();
        self.run_later_or_now(&mut after);
        finish(&mut after);
    }

    /// The timers forget a queue that has ended, so that one is run now.
    fn run_later_or_now(self: &Arc<Queue>, after: &mut AfterRelease) {
        if self.ended().is_none() && self.host().is_some() {
            self.request_tick(0, &mut after.deferred);
        } else if let Some(held) = self.turn().resume() {
            self.work_for_others(held, BUDGET, after);
        }
    }

    fn request_tick(self: &Arc<Queue>, at_us: u64, deferred: &mut Deferred) {
        if let Some(host) = self.host() {
            host.request_tick(self, at_us);
            deferred.call(move || host.wake_timers(at_us));
        }
    }

    /// Runs one step. A panic in it fails this queue, and nothing else.
    #[inline(always)]
    fn guard(
        self: &Arc<Queue>,
        state: &mut State,
        after: &mut AfterRelease,
        step: impl FnOnce(&mut Hold<'_>),
    ) {
        self.begin_step(&mut state.dispatcher);
        if state.dispatcher.backlog().has_delays() {
            state.dispatcher.step().is_store_stuck = self.services().is_store_stuck();
        }
        let mut hold = Hold { queue: self, state, after };
        if catch_unwind(AssertUnwindSafe(|| step(&mut hold))).is_err() {
            hold.fail_after_panic();
        }
    }

    /// For the host: memory is short, so the queue leaves its backlog to the store.
    pub fn evict(self: &Arc<Queue>) {
        let may_write = self.services().has_store_room();
        self.tell(Gate::Shut, move |hold| {
            hold.dispatcher().log().into_iter().for_each(|(log, _)| log.evict());
            hold.dispatcher().edit(|backlog, step, _| backlog.evict(may_write, step))
        });
    }

    /// For the host: a time that the queue asked for has come.
    pub fn tick(self: &Arc<Queue>) {
        self.tell(Gate::Shut, |hold| {
            (hold.state.next_tick_us, hold.dispatcher().step().wake_us) = (NEVER, NEVER);
            hold.after.deferred.drop_all_later(hold.state.dispatcher.step().garbage.drain(..));
            hold.time_out_consumers();
            hold.expire_if_unused();
        });
    }
}

impl Resume for Queue {
    fn leave_resume(&self, index: u32) {
        self.leave(Command::Resume(index), Gate::Open);
    }

    fn run_inbox(self: Arc<Queue>) {
        self.resume();
    }
}

/// Wakes a queue whose outbound messages wait for others.
struct Ticker(Weak<Queue>);

impl Wake for Ticker {
    fn wake(self: Arc<Ticker>) {
        self.0.upgrade().inspect(|queue| queue.run_later());
    }
}

/// Does what had to wait for the release. Turns never nest, so the queues that were sent dead letters run here.
#[inline(never)]
fn finish(after: &mut AfterRelease) {
    let mut followed = 0;
    after.deferred.run();
    while !after.to_run.is_empty() {
        for queue in std::mem::take(&mut after.to_run) {
            followed += 1;
            if followed > MAX_FOLLOWED {
                queue.run_later_or_now(after);
            } else if let Some(held) = queue.turn().resume() {
                queue.work_for_others(held, BUDGET, after);
            }
        }
        after.deferred.run();
    }
}

impl Hold<'_> {
    #[inline(always)]
    pub(super) fn queue(&self) -> &Arc<Queue> {
        self.queue
    }

    #[inline(always)]
    pub(super) fn dispatcher(&mut self) -> &mut Dispatcher {
        &mut self.state.dispatcher
    }

    #[inline(always)]
    pub(super) fn deferred(&mut self) -> &mut Deferred {
        &mut self.after.deferred
    }

    /// The scans that wait to take messages out. `None` while none is at it.
    pub(super) fn extractors(&mut self) -> &mut Extractors {
        &mut self.state.extractors
    }

    /// Leaves messages in the inbox of `to`, as a part of a group. That queue runs after the release.
    pub(super) fn leave_in(
        &mut self,
        to: &Arc<Queue>,
        messages: Messages,
        arrival: Arrival,
        participant: Participant,
    ) {
        to.leave(to.queued(messages, arrival, None, Some(participant)), Gate::Shut);
        self.after.to_run.push(Arc::clone(to));
    }

    /// Both at once, for the dispatcher's methods that defer something.
    #[inline(always)]
    pub(super) fn parts(&mut self) -> (&mut Dispatcher, &mut Deferred) {
        (&mut self.state.dispatcher, &mut self.after.deferred)
    }

    #[inline]
    pub(super) fn apply(&mut self, command: Command) {
        match command {
            // Resumes that come together are served together, so that the round robin decides.
            Command::Resume(index) => self.state.dispatcher.resume(index, &mut self.after.deferred),
            Command::Publish(publish) => self.publish_queued(publish),
            Command::Settle(Settlement { holder, outcome, entries, participant }) => {
                self.maybe_in_group(participant, |hold, _| {
                    hold.state.dispatcher.settle(holder, outcome, entries, &mut hold.after.deferred);
                });
            }
            Command::Call(call) => self.call(|hold| call(hold.queue, hold.state, hold.after)),
        }
    }

    /// Leaves the rest of the command at hand to a later hold. Nothing is handed out until it is done.
    pub(super) fn continue_with(&mut self, rest: impl FnOnce(&mut Hold<'_>) + Send + 'static) {
        self.dispatcher().step().budget = 0;
        self.state.unfinished = Some(Box::new(|queue, state, after| rest(&mut Hold { queue, state, after })));
    }

    /// Leaves the command at hand to the timer thread, or to whoever comes to the queue before it.
    pub(super) fn leave_to_timers(&mut self, work: impl FnOnce(&mut Hold<'_>) + Send + 'static) {
        // A holder goes on for one step after its own work.
        self.continue_with(|hold| hold.continue_with(work));
    }

    /// Does `work` once the backlog has no [late rows](crate::queue::Backlog::has_late_rows). Later commands wait for that.
    pub(super) fn once_restored(&mut self, work: impl FnOnce(&mut Hold<'_>) + Send + 'static) {
        match self.dispatcher().backlog().has_late_rows() {
            true => self.continue_with(|hold| hold.call(|hold| hold.once_restored(work))),
            false => work(self),
        }
    }

    fn publish_in_slices(
        &mut self,
        mut messages: <Messages as IntoIterator>::IntoIter,
        arrival: Arrival,
        mut participant: Option<Participant>,
    ) {
        self.maybe_in_group(slice_part(&mut participant, messages.len()), |hold, participant| {
            hold.publish(messages.by_ref().take(SLICE), arrival, || participant?.share().map(Share::split));
        });
        if messages.len() > 0 {
            self.continue_with(move |hold| hold.publish_in_slices(messages, arrival, participant));
        }
    }

    fn call(&mut self, work: impl FnOnce(&mut Hold<'_>)) {
        self.pump();
        work(self);
        self.dispatcher().mark_dirty();
    }

    #[inline(always)]
    fn pump(&mut self) {
        self.state.dispatcher.pump(&mut self.after.deferred);
    }

    #[inline(always)]
    fn wind_up(&mut self) {
        self.pump();
        if self.state.watchers.is_some() {
            self.notify_watchers();
        }
        self.flush();
    }

    pub(super) fn watchers(&mut self) -> &mut Watchers {
        self.state.watchers.get_or_insert_default()
    }

    pub(super) fn is_room_awaited(&self) -> bool {
        self.state.watchers.as_ref().is_some_and(|watchers| watchers.awaits_room())
    }

    /// Whether no message is ready, delayed or unsettled. If one is, the queue runs again when that may have changed.
    pub(super) fn is_empty(&mut self) -> bool {
        self.dispatcher().is_empty()
    }

    #[cold]
    fn notify_watchers(&mut self) {
        let Some(mut watchers) = self.state.watchers.take() else { return };
        if self.queue.ended().is_some() {
            return self.deferred().drop_later(watchers);
        }
        let is_sealed = self.dispatcher().is_sealed();
        let is_empty = (is_sealed || watchers.awaits_empty()) && self.is_empty();
        if is_sealed && is_empty {
            for id in self.dispatcher().running_consumers() {
                let text = format!("queue '{}' is empty, and takes no more", self.queue.name);
                self.cancel(id, End::Queue(Error::new(ErrorKind::Drained, text)), false);
            }
        }
        watchers.notify(&mut self.state.dispatcher, is_empty, &mut self.after.deferred);
        self.state.watchers = (is_sealed || !watchers.is_empty()).then_some(watchers);
    }

    /// Carries out what has been decided so far.
    #[inline(always)]
    fn flush(&mut self) {
        let State { dispatcher, records, next_tick_us, .. } = &mut *self.state;
        if dispatcher.step().has_effects() || dispatcher.step().wake_us < *next_tick_us || !records.is_empty()
        {
            self.flush_step();
        }
        self.queue.set_behind(self.state.dispatcher.commit(&mut self.after.deferred));
        self.state.gauge.set(self.state.dispatcher.memory_bytes());
        if self.state.dispatcher.step().has_sampled {
            self.time_sample();
        }
    }

    /// Has the timers end the sample of the time that this hold has taken.
    #[cold]
    fn time_sample(&mut self) {
        let (step, host) = (self.state.dispatcher.step(), self.queue.host());
        step.has_sampled = false;
        if let Some(host) = host.filter(|host| host.request_sample_end()) {
            self.after.deferred.call(move || host.wake_timers(0));
        }
    }

    fn flush_step(&mut self) {
        self.forward_outbound();
        let step = self.state.dispatcher.step();
        if let Some(store) = &self.queue.services().store {
            self.state.records.submit(step, store);
            let page_bytes = if step.is_memory_short { SMALL_PAGE_BYTES } else { PAGE_BYTES };
            step.loads.drain(..).for_each(|load| store.read(read_of(self.queue, load, page_bytes)));
        }
        if std::mem::take(&mut step.has_become_evictable) {
            let queue = Arc::clone(self.queue);
            self.after
                .deferred
                .call(move || queue.host().into_iter().for_each(|host| host.request_eviction(&queue)));
        }
        self.after.deferred.drop_all_later(step.deferred_drops.drain(..));
        let wake_us = std::mem::replace(&mut step.wake_us, NEVER);
        if wake_us < self.state.next_tick_us {
            self.state.next_tick_us = wake_us;
            self.queue.request_tick(wake_us, &mut self.after.deferred);
        }
    }

    /// Returns whether any message was refused. `share` gives a part in the publisher's receipt.
    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        share: impl FnOnce() -> Option<Share>,
    ) -> bool {
        if self.queue.ended().is_some() {
            self.turn_away(messages.collect(), share());
            return false;
        }
        let State { dispatcher, .. } = self.state;
        let untaken = dispatcher.publish(messages, arrival, self.queue.direct(), &mut self.after.deferred);
        let is_refused = !untaken.refused.is_empty();
        if (dispatcher.step().needs_sync || is_refused || !untaken.duplicates.is_empty())
            && let Some(share) = share()
        {
            untaken.refused.iter().for_each(|index| share.refuse(*index));
            self.confirm(share, &untaken);
        }
        is_refused
    }

    fn confirm(&mut self, share: Share, untaken: &Untaken) {
        untaken.duplicates.iter().for_each(|index| share.note_duplicate(*index));
        if self.dispatcher().step().needs_sync && self.queue.storage == Storage::Durable {
            self.state.records.confirm_after_sync(share);
        } else {
            self.deferred().confirm(share);
        }
    }

    fn publish_queued(&mut self, publish: QueuedPublish) {
        if self.dispatcher().backlog().holds_publishes() {
            return self.once_restored(|hold| hold.publish_queued(publish));
        }
        self.queue.unqueue(&publish);
        let QueuedPublish { messages, arrival, share, participant, .. } = publish;
        if participant.is_some() && arrival.may_wait {
            // A library's transaction mixes both kinds, and only an exchange gives a message a routing key.
            let unrouted = messages.iter().filter(|(_, message)| message.head().key.is_none()).count();
            self.dispatcher().edit(|_, _, totals| totals.published_directly += unrouted as u64);
        }
        if participant.is_some() {
            self.publish_in_slices(messages.into_iter(), arrival, participant);
        } else {
            self.publish(messages.into_iter(), arrival, || share.as_ref().map(Share::split));
        }
        share.into_iter().for_each(|share| self.deferred().confirm(share));
    }

    /// A deleted queue drops messages as if it had been deleted a moment later. One that was deleted for
    /// being empty refuses them, as it would then have stayed. Any other end fails them.
    #[cold]
    fn turn_away(&mut self, messages: Vec<(u32, Message)>, share: Option<Share>) {
        match share {
            Some(share) if self.queue.is_deleted() => {
                for (index, _) in &messages {
                    share.note_deleted(*index);
                    if self.state.was_deleted_as_empty {
                        share.refuse(*index);
                    }
                }
                if self.queue.storage == Storage::Durable {
                    // Until the delete is on disk, a crash would bring the queue back without these messages.
                    self.dispatcher().step().ops.push(Op::Barrier);
                    self.state.records.confirm_after_sync(share);
                } else {
                    self.deferred().confirm(share);
                }
            }
            failed => self.deferred().drop_later(failed),
        }
        self.deferred().drop_later(messages);
    }

    /// Does `part`, as this queue's part in `participant`'s group if there is one. All that follows from it at
    /// once then belongs to the group too: what it pushes out or lets in, and the dead letters that it sends on.
    #[inline]
    pub(super) fn maybe_in_group(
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
    fn forward_outbound(&mut self) {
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
            let forwarded = dispatcher.edit(|backlog, step, totals| {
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
    pub(super) fn after_forwarding(&mut self, work: impl FnOnce(&mut Hold<'_>) + Send + 'static) {
        self.forward_outbound();
        let queue = Arc::clone(self.queue);
        match self.state.forwarder.as_mut().filter(|forwarder| forwarder.is_busy(queue.services())) {
            Some(forwarder) => forwarder.then(move || queue.tell(Gate::Checked, work)),
            None => work(self),
        }
    }

    /// Deletes the queue if it `is_due` then, once all that has left it is in its next queues. Nobody has asked for this
    /// delete and nobody waits for it, so it also waits for messages that wait for memory.
    fn delete_by_rule(&mut self, is_due: fn(&mut Hold<'_>) -> bool) {
        self.forward_outbound();
        let (queue, is_due_now) = (Arc::clone(self.queue), self.queue.ended().is_none() && is_due(self));
        match self.state.forwarder.as_mut().filter(|forwarder| !forwarder.is_empty()) {
            _ if !is_due_now => {}
            Some(forwarder) => {
                forwarder.at_last(move || queue.tell(Gate::Checked, move |hold| hold.delete_by_rule(is_due)))
            }
            None => self.delete(false),
        }
    }

    fn take_page(&mut self, load: Load, page: Result<Page, Error>) {
        if self.queue.ended().is_some() {
            return;
        }
        let State { dispatcher, forwarder, .. } = &mut *self.state;
        let is_whole = page.map(|page| {
            forwarder.as_mut().is_none_or(|it| it.restore_bodies(load, &page, dispatcher.step()))
                && dispatcher.edit(|backlog, _, _| backlog.paged(load, page))
        });
        match is_whole {
            Ok(true) => {}
            Ok(false) => {
                let text = format!("the store lacks messages of queue '{}'", self.queue.name);
                self.fail(Error::new(ErrorKind::Damaged, text));
            }
            Err(error) => self.fail(error),
        }
    }

    /// Stops deliveries to a consumer. If it was the last, and `may_delete`, an auto-delete queue goes too.
    /// Returns false if they had stopped already.
    pub(super) fn cancel(&mut self, id: SubscriberId, end: End, may_delete: bool) -> bool {
        let was_running = self.state.dispatcher.cancel(id, end, &mut self.after.deferred);
        if was_running && self.dispatcher().consumer_count() == 0 {
            if may_delete && self.dispatcher().backlog().rules().auto_delete {
                self.delete_by_rule(|hold| hold.dispatcher().consumer_count() == 0);
            }
            self.note_use();
        }
        was_running
    }

    fn time_out_consumers(&mut self) {
        for consumer in self.dispatcher().overdue() {
            self.cancel(consumer.id(), End::TimedOut, true);
            self.state.dispatcher.reclaim(&consumer, &mut self.after.deferred);
            let queue = Arc::clone(&self.queue.name);
            self.deferred().call(move || {
                let tag = &consumer.spec.tag;
                tracing::warn!(?queue, ?tag, "a consumer held a delivery past its timeout, and is cancelled");
            });
        }
    }

    /// Starts the count of `x-expires` again.
    pub(super) fn note_use(&mut self) {
        let State { dispatcher, lifetime, .. } = self.state;
        dispatcher.edit(|backlog, step, _| lifetime.note_use(backlog.rules(), step));
        self.expire_if_unused();
    }

    fn expire_if_unused(&mut self) {
        if self.has_expired() {
            self.delete_by_rule(|hold| hold.has_expired());
        }
    }

    fn has_expired(&mut self) -> bool {
        let State { dispatcher, lifetime, .. } = self.state;
        dispatcher.consumer_count() == 0
            && dispatcher.edit(|backlog, step, _| lifetime.has_expired(backlog.rules(), step))
    }

    /// `as_empty` says that the delete was asked for only if the queue held no message.
    pub(super) fn delete(&mut self, as_empty: bool) {
        let had_scope = self.dispatcher().backlog().has_scope();
        if self.end(Error::new(ErrorKind::Deleted, format!("{} was deleted", self.queue))) {
            self.state.was_deleted_as_empty = as_empty;
            self.forget(had_scope);
        }
    }

    /// Removes a queue that has ended from the store and from its host.
    pub(super) fn forget(&mut self, has_scope: bool) {
        let queue = Arc::clone(self.queue);
        if has_scope {
            self.dispatcher().step().ops.push(Op::Drop { scope: queue.id });
        }
        self.deferred().call(move || queue.host().into_iter().for_each(|host| host.forget(&queue)));
    }

    /// Stops the queue and all who wait for it. Returns false if it had stopped already.
    pub(super) fn end(&mut self, error: Error) -> bool {
        self.forward_outbound();
        if let Some(forwarder) = &mut self.state.forwarder {
            let is_deleted = error.kind() == ErrorKind::Deleted;
            self.state.dispatcher.edit(|_, step, totals| {
                totals.unroutable += if is_deleted { step.unforwarded.count } else { 0 };
                forwarder.abandon(is_deleted, step, &mut self.after.deferred);
            });
        }
        let is_first = self.queue.set_ended(error.clone(), self.state.dispatcher.final_totals());
        if is_first {
            self.state.dispatcher.end(&error, &mut self.after.deferred);
        }
        is_first
    }

    /// Stops a queue that cannot go on. What it has on disk is there again after a restart.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        let (queue, logged) = (Arc::clone(&self.queue.name), error.clone());
        self.deferred().call(move || tracing::error!(?queue, "{logged}"));
        self.end(error);
    }

    #[cold]
    fn fail_after_panic(&mut self) {
        let error =
            Error::new(ErrorKind::Internal, format!("queue '{}' has stopped after a panic", self.queue.name));
        // A second panic must not leave the turn held for ever, with the queue looking alive.
        let stopped = catch_unwind(AssertUnwindSafe(|| {
            self.state.records.abandon_part(self.state.dispatcher.step());
            self.fail(error.clone());
            // Publishers of earlier steps wait for records that are still here.
            self.flush();
        }));
        if stopped.is_err() {
            self.queue.set_ended(error, Default::default());
        }
    }
}

pub(super) fn call_of(work: impl FnOnce(&mut Hold<'_>) + Send + 'static) -> Command {
    Command::Call(Box::new(|queue, state, after| work(&mut Hold { queue, state, after })))
}

/// The part in a group for the next slice of a command that has `count` messages left.
fn slice_part(participant: &mut Option<Participant>, count: usize) -> Option<Participant> {
    if count > SLICE { participant.as_ref().map(Participant::another) } else { participant.take() }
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

fn read_of(queue: &Arc<Queue>, load: Load, page_bytes: usize) -> Read {
    let (scope, queue) = (queue.id, Arc::downgrade(queue));
    let reply = Box::new(move |page: Result<Page, Error>| {
        if let Some(queue) = queue.upgrade() {
            queue.tell(Gate::Shut, move |hold| hold.take_page(load, page));
        }
    });
    let max_bytes = if load.is_range { page_bytes } else { usize::MAX };
    Read { scope, first: load.first, last: load.last, max_bytes, reply }
}
