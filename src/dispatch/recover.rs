//! Filling a queue from the store at the start. Nothing expires or is delivered until that is done, but the
//! [`LateRows`] of a long backlog follow while the queue runs.

use std::sync::Arc;
use std::time::Duration;

use super::queue::Queue;
use crate::error::{Error, ErrorKind};
use crate::message::wire::Malformed;
use crate::queue::{Backlog, LateRow, Step, Stretch, indexed_headers};
use crate::store::{Recovered, Span};
use crate::sync::Gate;

/// The wait before a read of late rows that has failed is tried again.
const RETRY_WAIT: Duration = Duration::from_millis(250);
/// After half a minute of them the queue stops, as a close or a delete may be waiting behind a publish that it holds.
const MAX_LATE_FAILURES: u32 = 120;

/// A queue that nothing else uses yet.
pub struct Recovering {
    queue: Arc<Queue>,
    /// Whether the last stop was clean.
    was_clean: bool,
}

/// The rows that a queue was started without. Dropped unread, it stops the queue.
pub struct LateRows {
    queue: Arc<Queue>,
    /// The lowest sequence number that they may have.
    first: u64,
    /// How many there are.
    pub count: u64,
}

impl Recovering {
    /// The queue is to be given its notes, and then its messages.
    pub fn new(queue: &Arc<Queue>, was_clean: bool) -> Recovering {
        let recovering = Recovering { queue: Arc::clone(queue), was_clean };
        recovering.edit(|backlog, _| backlog.begin_restore());
        recovering
    }

    /// Takes an entry of the queue's scope.
    pub fn restore_note(&self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.edit(|backlog, step| backlog.restore_note(key, value, self.was_clean, step))
            .map_err(|cause| self.damaged(cause))
    }

    /// Ends the notes, and takes the queue's messages. They stay on disk, unless `reads_bodies`. Rows that could come
    /// late are read now only if they are at most `row_budget`, which then pays for them.
    pub fn restore(
        &self,
        contents: &Recovered,
        reads_bodies: bool,
        row_budget: &mut u64,
    ) -> Result<Option<LateRows>, Error> {
        let (headers, late_from) = self.edit(|backlog, step| {
            backlog.notes_restored(step);
            (indexed_headers(backlog.rules()).unwrap_or_default(), backlog.late_rows_from())
        });
        let first = late_from.filter(|_| !reads_bodies).unwrap_or(u64::MAX);
        let count = spans_from(contents, &self.queue, first).map(|span| span.count()).sum();
        let is_late = row_budget.checked_sub(count).inspect(|left| *row_budget = *left).is_none();
        // Each edit brings the meter up to date.
        for span in contents.spans(self.queue.id) {
            self.edit(|backlog, step| {
                if is_late && span.first() >= first && backlog.expect_late_rows(span.first(), span.count()) {
                    return Ok(());
                }
                self.restore_span((&span, &headers), reads_bodies, backlog, step)
            })?;
        }
        Ok(is_late.then(|| LateRows { queue: Arc::clone(&self.queue), first, count }))
    }

    fn restore_span(
        &self,
        (span, headers): (&Span<'_>, &[String]),
        reads_bodies: bool,
        backlog: &mut Backlog,
        step: &mut Step,
    ) -> Result<(), Error> {
        let (first, last) = (span.first(), span.last());
        let mut restored = Ok(());
        if reads_bodies || span.may_be_flagged() || backlog.needs_rows(first, last, step) {
            spare_memory(&self.queue, backlog);
            let mut messages = Vec::new();
            if reads_bodies {
                span.messages(|stored| messages.push(stored.message))?;
            }
            let mut messages = messages.into_iter();
            span.rows(headers, |row| {
                restored = restored.and_then(|()| backlog.restore_row((row, headers), messages.next(), step))
            })?;
        } else {
            let (count, body_bytes, may_expire) = (span.count(), span.body_bytes()?, span.may_have_meta());
            let stretch = Stretch { first, last, count, body_bytes, may_expire };
            restored = backlog.restore_stretch(stretch, |seq| span.contains(seq));
        }
        restored.map_err(|cause| self.damaged(cause))
    }

    /// Lets the queue run. Every queue that it might send letters to must be filled by now.
    pub fn start(self) {
        self.queue.tell(Gate::Shut, |hold| {
            hold.dispatcher().edit(|backlog, step, _| backlog.restored(step));
            hold.dispatcher().review();
            hold.note_use();
        });
    }

    /// Changes the backlog, and leaves the effects of that to [`start`](Recovering::start).
    fn edit<R>(&self, edit: impl FnOnce(&mut Backlog, &mut Step) -> R) -> R {
        let (turn, meter) = (self.queue.turn(), &self.queue.services().meter);
        let mut held = turn.try_hold(Gate::Shut).expect("nothing else uses the queue yet");
        let state = held.state();
        state.dispatcher.step().is_memory_short = meter.is_half_full();
        let result = state.dispatcher.edit(|backlog, step, _| edit(backlog, step));
        state.dispatcher.step().deferred_drops.clear();
        state.gauge.set(state.dispatcher.memory_bytes());
        assert!(held.release(turn.gate()).is_ok(), "nothing else uses the queue yet");
        result
    }

    fn damaged(&self, Malformed(cause): Malformed) -> Error {
        Error::new(
            ErrorKind::Damaged,
            format!("the stored state of queue '{}' cannot be read: {cause}", self.queue.name),
        )
    }
}

impl LateRows {
    /// Reads the rows outside the turn, and gives them to the queue, which must have been started. It blocks.
    pub fn restore(self, contents: &Recovered) {
        let (queue, rules) = (&self.queue, self.queue.rules());
        let headers = indexed_headers(&rules).unwrap_or_default();
        let mut rows = Vec::new();
        for span in spans_from(contents, queue, self.first) {
            let mut failures: u32 = 0;
            while let Err(error) =
                span.rows(&headers, |row| rows.push(LateRow::new(row, rules.deduplication.is_some())))
            {
                failures += 1;
                if error.kind() != ErrorKind::Io || queue.ended().is_some() || failures > MAX_LATE_FAILURES {
                    return self.fail(error);
                }
                tracing::warn!(queue = ?queue.name, "the recovery will try a read again: {error}");
                rows.clear();
                std::thread::sleep(RETRY_WAIT);
            }
            let is_running = self.edit(|backlog, step| {
                spare_memory(queue, backlog);
                rows.drain(..).for_each(|row| backlog.restore_late_row(row, step));
            });
            if !is_running {
                return;
            }
        }
        self.edit(Backlog::end_late_rows);
    }

    /// Returns false, and does nothing, if the queue has ended or has all of its rows.
    fn edit(&self, edit: impl FnOnce(&mut Backlog, &mut Step)) -> bool {
        let mut is_wanted = false;
        self.queue.intervene(|hold| {
            is_wanted = hold.dispatcher().backlog().has_late_rows();
            if is_wanted {
                hold.dispatcher().edit(|backlog, step, _| edit(backlog, step));
                hold.dispatcher().review();
            }
        });
        is_wanted
    }

    /// Stops the queue, if it still lacks rows.
    fn fail(&self, error: Error) {
        self.queue.intervene(|hold| {
            if hold.dispatcher().backlog().has_late_rows() {
                hold.fail(error);
            }
        });
    }
}

impl Drop for LateRows {
    fn drop(&mut self) {
        self.fail(Error::new(ErrorKind::Internal, format!("the recovery of {} was cut short", self.queue)));
    }
}

fn spans_from<'a>(contents: &'a Recovered, queue: &Queue, first: u64) -> impl Iterator<Item = Span<'a>> {
    contents.spans(queue.id).skip_while(move |span| span.first() < first)
}

/// See [`Backlog::build_tables`].
fn spare_memory(queue: &Queue, backlog: &Backlog) {
    let meter = &queue.services().meter;
    if meter.used() > meter.limit() / 4 {
        backlog.build_tables();
    }
}
