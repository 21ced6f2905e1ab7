//! A *front* is a handle that looks like the store to an engine, while a cluster stands between the two.
//!
//! The store cannot undo a batch, so it may be given only what the cluster has committed. Reads keep their place
//! in the same line, since each must see every batch before it.

use std::sync::Arc;
use std::task::{Poll, Waker};

use atomic_waker::AtomicWaker;

use super::handle::{Backing, Store};
use super::inbox::{Inbox, Receiver};
use super::interface::{Batch, Options};
use super::log::Log;
use super::recovered::Opened;
use super::worker::Request;
use crate::error::Error;
use crate::sync::Counter;

/// What an engine has sent to a front, in order. Once this is dropped, its batches fail and so do its reads.
pub struct Submissions {
    inbox: Inbox<Request>,
    task: Arc<AtomicWaker>,
    held_bytes: Arc<Counter>,
}

/// One thing that an engine has sent.
pub enum Submission {
    /// A batch, and the weight to [`release`](Submissions::release) once the store has it.
    Write(Batch, u64),
    /// To be [passed](Store::pass) to the store after all batches before it.
    Query(Query),
    /// The engine has closed.
    Close,
}

/// A request that changes nothing.
pub struct Query(Request);

impl Store {
    /// Makes a front for this store. It shows the store's health and room.
    pub fn front(&self) -> (Store, Submissions) {
        let submissions =
            Submissions { inbox: Inbox::new(), task: Arc::default(), held_bytes: Arc::default() };
        let mut requests = submissions.inbox.sender();
        requests.wake_on_send(Receiver::Task(Arc::clone(&submissions.task)));
        let front = Store {
            requests,
            status: Arc::clone(&self.status),
            disk: Arc::clone(&self.disk),
            free_limit: self.free_limit,
            backing: Backing::Front { held_bytes: Arc::clone(&submissions.held_bytes) },
        };
        (front, submissions)
    }

    /// Takes a request that a front was sent.
    pub fn pass(&self, query: Query) {
        self.requests.send(query.0);
    }

    /// What opening the store would find, as of all batches so far, for an engine to start from.
    pub async fn contents(&self) -> Result<Opened, Error> {
        self.look(Log::contents).await
    }

    /// Counts memory on the meter of `options` from now on, and tells their `on_health`.
    pub fn report_to(&self, options: Options) {
        self.requests.send(Request::ReportTo(options));
    }
}

impl Submissions {
    /// The oldest that was not taken yet. If there is none, `waker` is woken by the next.
    pub fn poll_next(&mut self, waker: &Waker) -> Poll<Submission> {
        let request = self.inbox.try_next().or_else(|| {
            self.task.register(waker);
            self.inbox.try_next()
        });
        request.map_or(Poll::Pending, |request| {
            Poll::Ready(match request {
                Request::Write { batch, weight } => Submission::Write(batch, weight),
                Request::Close => Submission::Close,
                other => Submission::Query(Query(other)),
            })
        })
    }

    /// Stops counting `weight` as the front's backlog.
    pub fn release(&self, weight: u64) {
        self.held_bytes.sub(weight);
    }
}
