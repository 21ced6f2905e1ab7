//! Filling a queue from the store at the start. Nothing expires or is delivered until it is done.

use std::sync::Arc;

use super::queue::Queue;
use crate::error::{Error, ErrorKind};
use crate::message::wire::Malformed;
use crate::queue::{Backlog, Step, Stretch, indexed_headers};
use crate::store::Span;
use crate::sync::Gate;

/// A queue that nothing else uses yet.
pub struct Recovering {
    queue: Arc<Queue>,
    /// Whether the last stop was clean.
    was_clean: bool,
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

    /// Ends the notes, and takes the queue's messages. They stay on disk, unless `reads_bodies`.
    pub fn restore<'a>(
        &self,
        mut spans: impl Iterator<Item = Span<'a>>,
        reads_bodies: bool,
    ) -> Result<(), Error> {
        let meter = &self.queue.services().meter;
        let headers = self.edit(|backlog, step| {
            backlog.notes_restored(step);
            indexed_headers(backlog.rules()).unwrap_or_default()
        });
        // Each edit brings the meter up to date.
        spans.try_for_each(|span| {
            self.edit(|backlog, step| {
                if meter.used() > meter.limit() / 4 {
                    backlog.build_tables();
                }
                let (first, last) = (span.first(), span.last());
                let mut restored = Ok(());
                if reads_bodies || span.may_be_flagged() || backlog.needs_rows(first, last, step) {
                    let mut messages = Vec::new();
                    if reads_bodies {
                        span.messages(|stored| messages.push(stored.message))?;
                    }
                    let mut messages = messages.into_iter();
                    span.rows(&headers, |row| {
                        restored = restored
                            .and_then(|()| backlog.restore_row((row, &headers), messages.next(), step))
                    })?;
                } else {
                    let (count, body_bytes, may_expire) =
                        (span.count(), span.body_bytes()?, span.may_have_meta());
                    let stretch = Stretch { first, last, count, body_bytes, may_expire };
                    restored = backlog.restore_stretch(stretch, |seq| span.contains(seq));
                }
                restored.map_err(|cause| self.damaged(cause))
            })
        })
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
