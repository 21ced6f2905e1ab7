//! The thread `leveret-login`, which works out Argon2 hashes one at a time, so that no loop waits for one and
//! only one takes memory.
//!
//! No job is refused, since after a restart every client logs in at once. A job leaves the line when its caller
//! stops waiting, so the limit on connections bounds the line.

use std::collections::BTreeMap;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;

use crate::engine::Threads;
use crate::error::{Error, ErrorKind};
use crate::sync::{Counter, lock};

/// The jobs that wait, by their tickets.
type Line = Mutex<BTreeMap<u64, Box<dyn FnOnce() + Send>>>;

/// The thread starts with the first job, and ends once this is dropped.
pub(super) struct LoginThread {
    threads: Threads,
    line: Arc<Line>,
    tickets: Counter,
    /// Tells the thread to look at the line. `None` until it has started.
    wake: Mutex<Option<SyncSender<()>>>,
}

/// Takes a job out of the line when dropped.
struct Ticket<'a> {
    line: &'a Line,
    number: u64,
}

impl LoginThread {
    pub(super) fn new(threads: Threads) -> LoginThread {
        LoginThread { threads, line: Arc::default(), tickets: Counter::default(), wake: Mutex::new(None) }
    }

    /// Runs `work` on the thread, after the jobs that came before it.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, result) = oneshot::channel();
        let ticket = Ticket { line: &self.line, number: self.tickets.add(1) };
        lock(&self.line).insert(ticket.number, Box::new(move || drop(sender.send(work()))));
        self.wake()?;
        result.await.map_err(|_| Error::new(ErrorKind::Internal, "the check of a password has panicked"))
    }

    fn wake(&self) -> Result<(), Error> {
        let mut wake = lock(&self.wake);
        // A full channel holds a wake-up already.
        if wake
            .as_ref()
            .is_some_and(|sender| !matches!(sender.try_send(()), Err(TrySendError::Disconnected(()))))
        {
            return Ok(());
        }
        let (line, (sender, woken)) = (Arc::clone(&self.line), sync_channel(1));
        let serve = move || {
            for () in std::iter::once(()).chain(woken) {
                std::iter::from_fn(|| lock(&line).pop_first()).for_each(|(_, job)| job());
            }
        };
        let started = self.threads.spawn("leveret-login", serve);
        started.map_err(|cause| Error::io("cannot start the thread that checks passwords", &cause))?;
        *wake = Some(sender);
        Ok(())
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(self.line).remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;
    use crate::sync::block_on;

    #[test]
    fn every_job_waits_its_turn_and_one_that_is_given_up_leaves_the_line() {
        let thread = LoginThread::new(Threads::default());
        let (context, gate) = (&mut Context::from_waker(Waker::noop()), Arc::new(Mutex::new(0)));
        let closed = lock(&gate);
        let start = |_| {
            let gate = Arc::clone(&gate);
            let mut job = Box::pin(thread.run(move || {
                let mut done = lock(&gate);
                *done += 1;
                *done
            }));
            assert!(job.as_mut().poll(context).is_pending());
            job
        };
        let mut jobs: Vec<_> = (0..5000).map(start).collect();

        jobs.drain(1..2001);
        assert!(lock(&thread.line).len() <= 3000);
        drop(closed);

        assert!(jobs.into_iter().map(|job| block_on(job).unwrap()).eq(1..=3000));
    }
}
