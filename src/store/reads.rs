//! Reads that have yet to be answered, and the wait before one that failed is tried again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::interface::{Page, Read};
use crate::error::{Error, ErrorKind};
use crate::sync::{Meter, contain};

/// The wait after a read's first failure. It doubles with each further one.
const FIRST_WAIT: Duration = Duration::from_millis(2);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The largest page while memory is short, and once three quarters of it are in use.
const PRESSED_PAGE_BYTES: usize = 32 << 10;
const SCARCE_PAGE_BYTES: usize = 4 << 10;

/// A read that is answered whatever happens: with an error, if it is dropped.
pub(super) struct PendingRead {
    read: Option<Read>,
    failures: u32,
    max_failures: u32,
}

impl PendingRead {
    /// `read` is answered with the error of a system call only after `max_failures` of them.
    pub(super) fn new(read: Read, max_failures: u32) -> PendingRead {
        PendingRead { read: Some(read), failures: 0, max_failures }
    }

    /// The scope, and the first and last seq.
    pub(super) fn range(&self) -> (u64, u64, u64) {
        let Read { scope, first, last, .. } = *self.request();
        (scope, first, last)
    }

    /// Memory may have run short since the read was asked for, as when many queues ask at once.
    pub(super) fn max_bytes(&self, meter: &Meter) -> usize {
        match self.request().max_bytes {
            bytes if bytes < usize::MAX && meter.used() > meter.limit() / 4 * 3 => {
                bytes.min(SCARCE_PAGE_BYTES)
            }
            bytes if bytes < usize::MAX && meter.is_half_full() => bytes.min(PRESSED_PAGE_BYTES),
            bytes => bytes,
        }
    }

    fn request(&self) -> &Read {
        self.read.as_ref().expect("a read is taken only as it is answered")
    }

    /// Answers the read, or returns it if it should be tried again.
    pub(super) fn answer(mut self, page: Result<Page, Error>) -> Option<PendingRead> {
        if let Err(error) = &page {
            self.failures = self.failures.saturating_add(1);
            if error.kind() == ErrorKind::Io && self.failures < self.max_failures {
                if self.failures.is_power_of_two() && self.failures.ilog2().is_multiple_of(3) {
                    tracing::warn!(failures = self.failures, "the store will try a read again: {error}");
                }
                return Some(self);
            }
            tracing::error!("the store cannot read messages back: {error}");
        }
        let reply = self.read.take()?.reply;
        contain(|| reply(page));
        None
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        if let Some(read) = self.read.take() {
            (read.reply)(Err(closed()));
        }
    }
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

/// The reads that have failed, each with the time of its next attempt, soonest first.
#[derive(Default)]
pub(super) struct Retries(VecDeque<(Instant, PendingRead)>);

impl Retries {
    pub(super) fn push(&mut self, read: PendingRead, now: Instant) {
        let at = now + (FIRST_WAIT * (1 << (read.failures - 1).min(16))).min(LONGEST_WAIT);
        self.0.insert(self.0.partition_point(|(other, _)| *other <= at), (at, read));
    }

    pub(super) fn next_at(&self) -> Option<Instant> {
        self.0.front().map(|(at, _)| *at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<PendingRead> {
        self.0.pop_front_if(|(at, _)| *at <= now).map(|(_, read)| read)
    }
}
