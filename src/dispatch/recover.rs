//! Filling a queue from the store at the start. Nothing expires or is delivered until it is done.

use std::sync::Arc;

use super::Queue;
use super::run::{Command, Core};
use crate::error::{Error, ErrorKind};
use crate::store::Stored;
use crate::sync::Held;

/// A queue that nothing else uses yet.
pub struct Recovering(Arc<Queue>);

impl Recovering {
    /// Starts with the notes in the queue's scope. `was_clean` says whether the last stop was.
    pub fn new(
        queue: &Arc<Queue>,
        notes: &[(Vec<u8>, Vec<u8>)],
        was_clean: bool,
    ) -> Result<Recovering, Error> {
        let recovering: Recovering = Recovering(Arc::clone(queue));
        let restored =
            recovering.with_core(|core| core.backlog.restore_notes(notes, was_clean, &mut core.step));
        restored.map_err(|cause| recovering.damaged(cause.0)).map(|()| recovering)
    }

    /// Adds the next message.
    pub fn restore(&self, stored: Stored) -> Result<(), Error> {
        let meter = &self.0.services.meter;
        let fits: bool = self.with_core(|core| {
            core.step.is_memory_short = meter.is_pressed();
            let fits: bool = core.backlog.restore(stored, &mut core.step);
            core.step.deferred_drops.clear();
            core.gauge.set(core.backlog.resident_bytes());
            fits
        });
        if fits { Ok(()) } else { Err(self.damaged("a message has a priority that its queue lacks")) }
    }

    /// Lets the queue run. Every queue that it might forward messages to must be filled by now.
    pub fn start(self) {
        self.0.tell(|run| {
            run.core.backlog.restored(&mut run.core.step);
            run.note_use();
        });
    }

    fn with_core<R>(&self, access: impl FnOnce(&mut Core) -> R) -> R {
        let mut held: Held<'_, Core, Command> =
            self.0.turn.try_hold().expect("nothing else uses the queue yet");
        let result: R = access(held.state());
        assert!(held.release().is_ok(), "nothing else uses the queue yet");
        result
    }

    fn damaged(&self, cause: &str) -> Error {
        Error::new(
            ErrorKind::Damaged,
            format!("the stored state of queue '{}' cannot be read: {cause}", self.0.name),
        )
    }
}
