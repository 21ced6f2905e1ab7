//! A thread to which the writer's thread hands slow work. It starts with its first task.

use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use super::inbox::{Inbox, Sender};
use super::interface::Spawn;

/// How long the thread waits for a further task before it counts as idle. A backlog that is being drained asks for
/// its next page well within this, and so finds the file open and the buffers allocated.
const LINGER: Duration = Duration::from_millis(20);

/// Runs with the helper's own state. `None` ends the thread.
type Task<S> = Option<Box<dyn FnOnce(&mut S) + Send>>;

/// Runs tasks in order. While there is no thread, as in a simulation or when the system refuses one, they
/// run on the caller's.
pub(super) struct Helper<S> {
    name: &'static str,
    spawn: Option<Spawn>,
    /// Runs whenever no further task has come for `LINGER`.
    on_idle: fn(&mut S),
    thread: Option<(Sender<Task<S>>, JoinHandle<()>)>,
    thread_id: Arc<OnceLock<ThreadId>>,
    /// The state for tasks that run on the caller's thread.
    local: S,
}

impl<S: Default + 'static> Helper<S> {
    pub(super) fn new(name: &'static str, spawn: Option<Spawn>, on_idle: fn(&mut S)) -> Helper<S> {
        Helper { name, spawn, on_idle, thread: None, thread_id: Arc::default(), local: S::default() }
    }

    /// Set by the thread before its first task.
    pub(super) fn thread_id(&self) -> Arc<OnceLock<ThreadId>> {
        Arc::clone(&self.thread_id)
    }

    /// # Panics
    ///
    /// If an earlier task has panicked.
    pub(super) fn run(&mut self, task: impl FnOnce(&mut S) + Send + 'static) {
        if self.thread.is_none() {
            self.thread = self.start();
        }
        match &self.thread {
            Some((tasks, _)) => assert!(tasks.send(Some(Box::new(task))), "{} has panicked", self.name),
            None => {
                task(&mut self.local);
                (self.on_idle)(&mut self.local);
            }
        }
    }

    fn start(&self) -> Option<(Sender<Task<S>>, JoinHandle<()>)> {
        let spawn = self.spawn.as_ref()?;
        let mut inbox: Inbox<Task<S>> = Inbox::new();
        let (mut tasks, on_idle, thread_id) = (inbox.sender(), self.on_idle, self.thread_id());
        let serve = move || {
            thread_id.get_or_init(|| thread::current().id());
            let mut state = S::default();
            loop {
                let task = inbox.next_before(Some(Instant::now() + LINGER)).or_else(|| {
                    on_idle(&mut state);
                    inbox.next_before(None)
                });
                let Some(task) = task.flatten() else { return };
                task(&mut state);
            }
        };
        let thread = spawn(self.name, Box::new(serve)).ok()?;
        tasks.wake_on_send(thread.thread().clone());
        Some((tasks, thread))
    }
}

/// Waits for the tasks that were handed over.
impl<S> Drop for Helper<S> {
    fn drop(&mut self) {
        if let Some((tasks, thread)) = self.thread.take() {
            tasks.send(None);
            let _ = thread.join();
        }
    }
}
