//! One hold of a queue's turn: the caller's own work, a bounded share of others', and their effects.
//!
//! Effects that must keep the turn's order happen in it: records go to the store, dead letters to other
//! queues' inboxes, and deliveries to the rings. None of those takes a lock. All that may wait or run
//! anybody's code, such as wakers, answers, logging and starting the timer thread, happens after the release.

mod effects;
mod endings;
mod forwarding;
mod publishes;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::deferred::Deferred;
use super::dispatcher::Dispatcher;
use super::queue::{AfterRelease, Command, Extractors, Queue, Settlement, State, with_spares};
use super::subscriber::End;
use super::watchers::Watchers;
use super::window::Resume;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, NEVER, Storage};
use crate::sync::{FastPath, Gate, Held};

/// How much of others' commands a holder takes, and how many messages of the backlog it moves, before it
/// leaves the turn pending. The two are counted apart, so that a long backlog keeps no command waiting.
const BUDGET: u32 = if cfg!(leveret_loom) { 3 } else { 4096 };
/// A command with more messages than this is carried out a slice at a time. Other commands wait for the last.
pub(super) const SLICE: usize = super::chunks::CHUNK_ITEMS;
/// How many queues a thread runs for the dead letters that it has sent on, or for a connection that has gone. The timer
/// thread runs the rest.
const MAX_FOLLOWED: usize = 64;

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
        let may_append = held.gate() == Gate::Shut && FastPath::ShortHold.is_on();
        let State { dispatcher, watchers, gauge, .. } = held.state();
        self.begin_step(dispatcher);
        let append = || {
            let is_appended = may_append && watchers.is_none() && dispatcher.append_plain(message, arrival);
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
}

pub(super) fn call_of(work: impl FnOnce(&mut Hold<'_>) + Send + 'static) -> Command {
    Command::Call(Box::new(|queue, state, after| work(&mut Hold { queue, state, after })))
}
