//! The ways into the turn for a [`SharedLog`]'s own work.

use std::any::Any;
use std::sync::Arc;

use super::hold::Hold;
use super::questions::Answer;
use super::queue::Queue;
use super::shared_log::SharedLog;
use crate::error::Error;
use crate::queue::Step;
use crate::sync::Gate;

impl Queue {
    /// Has `log` take the place of the backlog, in a queue that nobody has used yet.
    pub fn keep_log(self: &Arc<Queue>, log: Box<dyn SharedLog>) {
        self.tell(Gate::Shut, |hold| hold.dispatcher().keep_log(log));
    }

    /// Runs `work` in the turn, unless the queue has ended. An error stops the queue.
    pub fn tell_log<L: SharedLog>(
        self: &Arc<Queue>,
        work: impl FnOnce(&mut L, &mut Step) -> Result<(), Error> + Send + 'static,
    ) {
        self.tell(Gate::Shut, |hold| match log_of(hold) {
            Some((log, step)) => work(log, step).unwrap_or_else(|error| hold.fail(error)),
            None => hold.deferred().drop_later(work),
        });
    }

    /// Runs `question` in the turn. It is refused if the queue has no such log.
    pub fn ask_log<L: SharedLog, T: Send + 'static>(
        self: &Arc<Queue>,
        question: impl FnOnce(&mut L, &mut Step) -> T + Send + 'static,
    ) -> Answer<T> {
        self.ask(Gate::Shut, |hold| match log_of(hold) {
            Some((log, step)) => Ok(question(log, step)),
            None => Err(Error::invalid(format!("{} is not a stream", hold.queue()))),
        })
    }
}

fn log_of<'a, L: SharedLog>(hold: &'a mut Hold<'_>) -> Option<(&'a mut L, &'a mut Step)> {
    let (log, step) = hold.dispatcher().log()?;
    Some(((log as &mut dyn Any).downcast_mut()?, step))
}
