//! Fills the history by sweeping over all queues and exchanges, for as long as the engine is in use.
//!
//! It sleeps after a sweep that found no change and saw no sign of work since the one before. Counts stay as they
//! are until the next sign, so the history has no gap.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::app::App;
use super::failure::Failure;
use super::history::STEP_S;
use super::rates::Subject;
use super::stats;
use crate::engine::Core;

/// A sweep is followed by a pause of this many times its length, so sweeps take at most 2% of a core.
const PAUSE_FACTOR: u32 = 50;
/// The requests that ran during a sweep count as its cost too, and must not hold up the next for long.
const MAX_PAUSE: Duration = Duration::from_secs(120);

/// Has a task woken by work in an engine and by its close, until it is dropped.
struct Listening<'a>(&'a Core, Waker);

/// Runs until the engine of `app` closes.
pub(super) async fn run(app: Arc<App>) {
    let (core, activity) = (&*app.core, &app.core.services.activity);
    let _listening = Listening::new(core, poll_fn(|context| Poll::Ready(context.waker().clone())).await);
    let (mut pause, mut seen) = (Duration::ZERO, activity.watch());
    while !core.is_closed() {
        sleep(core, pause).await;
        let now = Duration::from_micros(core.services.clock.wall_us());
        let at_s = (now.as_secs() / STEP_S + 1) * STEP_S;
        sleep(core, Duration::from_secs(at_s) - now).await;
        let (before, started) = (std::mem::replace(&mut seen, activity.watch()), processor_time());
        let has_changed = core.is_closed() || sweep(&app, at_s).await.unwrap_or(true);
        pause = ((processor_time() - started) * PAUSE_FACTOR).min(MAX_PAUSE);
        if !has_changed && seen == before {
            until(|| activity.watch() != seen || core.is_closed()).await;
        }
    }
}

/// What this thread has used.
fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Ends early if the engine closes.
async fn sleep(core: &Core, duration: Duration) {
    _ = tokio::time::timeout(duration, until(|| core.is_closed())).await;
}

/// Only for a task that is [`Listening`].
async fn until(holds: impl Fn() -> bool) {
    poll_fn(|_| if holds() { Poll::Ready(()) } else { Poll::Pending }).await;
}

/// Returns whether any count has changed.
async fn sweep(app: &App, at_s: u64) -> Result<bool, Failure> {
    let (mut has_changed, mut sum) = (false, stats::of_deleted_vhosts(app));
    let mut note = |subject, counts: &_| has_changed |= app.history.note(subject, at_s, counts);
    for vhost in app.core.vhosts.all() {
        let counts = stats::summarise_one(app, &vhost, &mut note).await?.counts;
        note(Subject::Vhost(vhost.id), &counts);
        sum.add(&counts);
    }
    note(Subject::Broker, &app.totals.raise(Subject::Broker, sum));
    app.history.end_sweep(at_s);
    Ok(has_changed)
}

impl Listening<'_> {
    fn new(core: &Core, waker: Waker) -> Listening<'_> {
        core.notices.listen(&waker);
        core.services.activity.notices.listen(&waker);
        Listening(core, waker)
    }
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        self.0.notices.unlisten(&self.1);
        self.0.services.activity.notices.unlisten(&self.1);
    }
}
