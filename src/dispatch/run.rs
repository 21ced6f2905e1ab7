//! One hold of a queue's turn: the caller's own work, a bounded share of others', and the release.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_channel::oneshot;
use smallvec::SmallVec;

use super::Queue;
use super::consumers::Consumers;
use super::deliver::{Get, Settlement};
use super::effects::After;
use super::link::Place;
use super::publish::Parcel;
use super::services::Services;
use super::stats::Totals;
use crate::error::{Error, ErrorKind};
use crate::queue::{Backlog, NEVER, Rules, Step, Storage};
use crate::store::Batch;
use crate::sync::{Gauge, Held, Spares, thread_local};

/// How much of others' commands a holder takes, and how many messages of the backlog it moves, before it
/// leaves the turn pending. The two are counted apart, so that a long backlog keeps no command waiting.
#[cfg(not(leveret_loom))]
const BUDGET: u32 = 4096;
#[cfg(leveret_loom)]
const BUDGET: u32 = 3;

/// What a thread leaves for the holder of the turn.
pub(super) enum Command {
    Publish(Parcel),
    Settle(Settlement),
    /// The consumer in this slot has room again.
    Resume(u32),
    /// Anything that is too rare to need a form of its own.
    Do(Box<dyn FnOnce(&mut Run<'_>) + Send>),
}

/// What the turn guards.
pub(super) struct Core {
    pub(super) backlog: Backlog,
    pub(super) step: Step,
    pub(super) consumers: Consumers,
    /// The slots that were pushed to, or ended, in this hold.
    pub(super) touched: SmallVec<[u32; 4]>,
    /// Fetches that wait for a message to come from the store.
    pub(super) gets: VecDeque<Get>,
    /// Fetched messages that are not settled.
    pub(super) got: u64,
    pub(super) got_bytes: u64,
    /// Consumers that found their rings empty, and wait to hear whether a message is on its way.
    pub(super) pollers: Vec<(Place, oneshot::Sender<()>)>,
    /// Whether a message that expires has come since the backlog was last empty.
    pub(super) has_expiring: bool,
    /// What goes to the store at the end of this hold, ahead of the step's records.
    pub(super) batch: Batch,
    /// When the log may next say that a message from this queue reached no other.
    pub(super) next_warning_us: u64,
    /// Whether a delete that asked for an empty queue has ended it.
    pub(super) was_deleted_as_empty: bool,
    pub(super) totals: Totals,
    pub(super) gauge: Gauge,
    /// When the host will call next.
    pub(super) armed_us: u64,
    /// When a consumer or a declaration last showed interest, on a queue that expires.
    pub(super) used_us: u64,
    /// Whether something has changed since messages were last handed out.
    pub(super) stirred: bool,
}

/// A hold of the turn.
pub(super) struct Run<'a> {
    pub(super) queue: &'a Arc<Queue>,
    pub(super) core: &'a mut Core,
    pub(super) after: &'a mut After,
}

thread_local! {
    static SPARES: RefCell<Spares<Command>> = RefCell::default();
}

/// Lends this thread's spare nodes, or none if the thread is ending.
fn with_spares<R>(lend: impl FnOnce(&mut Spares<Command>) -> R) -> R {
    let mut spares: Spares<Command> = SPARES.try_with(RefCell::take).unwrap_or_default();
    let result: R = lend(&mut spares);
    drop(SPARES.try_with(|kept| kept.replace(spares)));
    result
}

impl Core {
    pub(super) fn new(id: u64, rules: Arc<Rules>, storage: Storage, services: &Services) -> Core {
        let mut step: Step = Step::new(Arc::clone(&services.clock), id);
        Core {
            consumers: Consumers::new(&rules),
            backlog: Backlog::new(rules, storage, services.first_seq, &mut step),
            step,
            touched: SmallVec::new(),
            gets: VecDeque::new(),
            got: 0,
            got_bytes: 0,
            pollers: Vec::new(),
            has_expiring: false,
            batch: Batch::default(),
            next_warning_us: 0,
            was_deleted_as_empty: false,
            totals: Totals::default(),
            gauge: Gauge::new(&services.meter),
            armed_us: NEVER,
            used_us: 0,
            stirred: false,
        }
    }
}

impl Queue {
    /// Runs a command now if the turn is free, and otherwise leaves it for the holder.
    #[inline]
    pub(super) fn send(self: &Arc<Queue>, command: Command) {
        match self.turn.try_hold() {
            Some(held) => self.hold(held, |run| run.apply(command)),
            None => self.submit(command),
        }
    }

    /// Like [`send`](Queue::send), for a closure.
    pub(super) fn tell(self: &Arc<Queue>, deed: impl FnOnce(&mut Run<'_>) + Send + 'static) {
        self.send(Command::Do(Box::new(deed)));
    }

    /// For a caller that has failed to win the turn.
    pub(super) fn submit(self: &Arc<Queue>, command: Command) {
        if let Some(held) = with_spares(|spares| self.turn.submit(command, spares)) {
            self.hold(held, |_| ());
        }
    }

    /// Leaves a command without running it. The caller must [`resume`](Queue::resume) the queue later.
    pub(super) fn leave(&self, command: Command) {
        with_spares(|spares| self.turn.leave(command, spares));
    }

    /// Runs what waits in the turn, unless somebody is at it.
    pub(super) fn resume(self: &Arc<Queue>) {
        if let Some(held) = self.turn.resume() {
            self.hold(held, |_| ());
        }
    }

    /// Does `own` and then others' work, releases the turn, and does what had to wait for that.
    #[inline(always)]
    pub(super) fn hold(self: &Arc<Queue>, held: Held<'_, Core, Command>, own: impl FnOnce(&mut Run<'_>)) {
        let mut after: After = After::default();
        self.work(held, own, &mut after);
        after.finish();
        // It owns nothing now, and looking at it again is a call in every turn.
        std::mem::forget(after);
    }

    /// The part of [`hold`](Queue::hold) that is inside the turn.
    #[inline(always)]
    pub(super) fn work(
        self: &Arc<Queue>,
        mut held: Held<'_, Core, Command>,
        own: impl FnOnce(&mut Run<'_>),
        after: &mut After,
    ) {
        held.state().step.budget = BUDGET;
        self.guard(held.state(), after, |run| {
            own(run);
            run.wind_up();
        });
        if held.state().step.budget > 0 {
            match held.release() {
                Ok(()) => return,
                Err(kept) => held = kept,
            }
        }
        self.work_for_others(held, after);
    }

    fn work_for_others(self: &Arc<Queue>, mut held: Held<'_, Core, Command>, after: &mut After) {
        let mut allowance: usize = BUDGET as usize;
        loop {
            while allowance > 0
                && let Some(command) = held.next_command()
            {
                let size: usize =
                    if let Command::Publish(parcel) = &command { parcel.len().max(1) } else { 1 };
                allowance = allowance.saturating_sub(size);
                self.guard(held.state(), after, |run| run.apply(command));
            }
            self.guard(held.state(), after, |run| run.wind_up());
            if allowance > 0 && held.state().step.budget > 0 {
                match held.release() {
                    Ok(()) => return,
                    Err(kept) => held = kept,
                }
                continue;
            }
            held.state().stirred = true;
            // The host of a queue that has ended may have stopped its timers, and nobody would come back.
            if let Some(host) = self.host.upgrade().filter(|_| self.ended().is_none()) {
                held.pause();
                return host.wake_at(self, 0);
            }
            (held.state().step.budget, allowance) = (BUDGET, BUDGET as usize);
        }
    }

    pub(super) fn wake_at(self: &Arc<Queue>, at_us: u64) {
        if let Some(host) = self.host.upgrade() {
            host.wake_at(self, at_us);
        }
    }

    /// Runs one step. A panic in it fails this queue, and nothing else.
    #[inline(always)]
    fn guard(self: &Arc<Queue>, core: &mut Core, after: &mut After, step: impl FnOnce(&mut Run<'_>)) {
        let mut run: Run<'_> = Run { queue: self, core, after };
        run.core.step.begin();
        if self.storage != Storage::Memory {
            run.core.step.is_memory_short = self.services.meter.is_pressed();
        }
        if catch_unwind(AssertUnwindSafe(|| step(&mut run))).is_err() {
            run.fail_after_panic();
        }
    }
}

impl Run<'_> {
    #[inline]
    fn apply(&mut self, command: Command) {
        match command {
            // Resumes that come together are served together, so that the round robin decides.
            Command::Resume(slot) => self.resume_slot(slot),
            Command::Publish(parcel) => self.open(parcel),
            Command::Settle(settlement) => self.apply_settlement(settlement),
            Command::Do(deed) => {
                self.pump();
                deed(self);
                self.core.stirred = true;
            }
        }
    }

    #[cold]
    fn fail_after_panic(&mut self) {
        let text: String = format!("queue '{}' has stopped after a panic", self.queue.name);
        self.abandon_part();
        self.fail(Error::new(ErrorKind::Internal, text));
        self.answer_pollers();
        // Publishers of earlier steps wait for records that are still here.
        self.flush();
    }

    #[inline(always)]
    fn wind_up(&mut self) {
        self.pump();
        self.answer_pollers();
        self.flush();
    }
}
