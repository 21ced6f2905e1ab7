//! Filling a queue from the store at the start. Nothing expires or is delivered until it is done.

use std::sync::Arc;

use super::queue::Queue;
use crate::error::{Error, ErrorKind};
use crate::queue::{Backlog, Step};
use crate::store::Stored;
use crate::sync::Gate;

/// A queue that nothing else uses yet.
pub struct Recovering(Arc<Queue>);

impl Recovering {
    /// Starts with the notes in the queue's scope. `was_clean` says whether the last stop was.
    pub fn new(
        queue: &Arc<Queue>,
        notes: &[(Vec<u8>, Vec<u8>)],
        was_clean: bool,
    ) -> Result<Recovering, Error> {
        let recovering = Recovering(Arc::clone(queue));
        let restored = recovering.edit(|backlog, step| backlog.restore_notes(notes, was_clean, step));
        restored.map_err(|cause| recovering.damaged(cause.0)).map(|()| recovering)
    }

    /// Adds the next message.
    pub fn restore(&self, stored: Stored) -> Result<(), Error> {
        let fits = self.edit(|backlog, step| backlog.restore(stored, step));
        if fits { Ok(()) } else { Err(self.damaged("a message has a priority that its queue lacks")) }
    }

    /// Lets the queue run. Every queue that it might send letters to must be filled by now.
    pub fn start(self) {
        self.0.tell(Gate::Shut, |hold| {
            hold.dispatcher().edit(|backlog, step, _| backlog.restored(step));
            hold.note_use();
        });
    }

    /// Changes the backlog, and leaves the effects of that to [`start`](Recovering::start).
    fn edit<R>(&self, edit: impl FnOnce(&mut Backlog, &mut Step) -> R) -> R {
        let (turn, meter) = (self.0.turn(), &self.0.services().meter);
        let mut held = turn.try_hold(Gate::Shut).expect("nothing else uses the queue yet");
        let state = held.state();
        state.dispatcher.step().is_memory_short = meter.is_pressed();
        let result = state.dispatcher.edit(|backlog, step, _| edit(backlog, step));
        state.dispatcher.step().deferred_drops.clear();
        state.gauge.set(state.dispatcher.memory_bytes());
        assert!(held.release(turn.gate()).is_ok(), "nothing else uses the queue yet");
        result
    }

    fn damaged(&self, cause: &str) -> Error {
        Error::new(
            ErrorKind::Damaged,
            format!("the stored state of queue '{}' cannot be read: {cause}", self.0.name),
        )
    }
}
