//! What holds deliveries back although a message and a consumer are ready: a pause, and a rate limit.
//!
//! The limit is a token bucket, kept as the one time at which it will be full again.

use super::Backlog;
use super::notes::{PAUSED, RATE};
use super::paging::Storage;
use super::rules::Rate;
use super::step::{NEVER, Step};
use crate::message::wire::{Cursor, Malformed};

/// A queue that gains several tokens in this time waits for all of them, so that its timer need not spin.
const BATCH_NS: u128 = 1_000_000;
/// The store is told of this much more than has been spent, so that most deliveries need not tell it again.
const NOTED_AHEAD_NS: u128 = 100_000_000;

pub(super) struct Bucket {
    /// The time in which it gains one token.
    interval_ns: u128,
    /// The time in which it fills from empty.
    fill_ns: u128,
    full_at_ns: u128,
    /// What the store has for `full_at_ns`.
    noted_ns: u128,
}

fn now_ns(step: &mut Step) -> u128 {
    u128::from(step.now_us()) * 1000
}

fn whole_us(time_ns: u128) -> u64 {
    time_ns.div_ceil(1000).min((NEVER - 1).into()) as u64
}

impl Bucket {
    /// A bucket that lacks as many tokens as `old` does.
    pub(super) fn new(rate: Rate, old: Option<&Bucket>, step: &mut Step) -> Bucket {
        // The cast saturates.
        let interval_ns = u128::from((1e9 / rate.per_second).ceil() as u64);
        let fill_ns = interval_ns * u128::from(rate.burst);
        let full_at_ns = old.map_or(0, |old| {
            let spent = old.full_at_ns.saturating_sub(now_ns(step)) as f64 / old.interval_ns as f64;
            now_ns(step) + fill_ns.min((spent * interval_ns as f64) as u128)
        });
        Bucket { interval_ns, fill_ns, full_at_ns, noted_ns: 0 }
    }

    fn next_token_ns(&self) -> u128 {
        (self.full_at_ns + self.interval_ns).saturating_sub(self.fill_ns)
    }

    /// Whether there is a token. If not, asks to be woken when there is.
    fn has_token(&self, step: &mut Step) -> bool {
        let has_token = self.next_token_ns() <= now_ns(step);
        if !has_token {
            // The bucket must not fill up during the wait, or tokens would be lost.
            let spare_ns = (self.fill_ns - self.interval_ns) / 2;
            let batch_ns = if self.interval_ns < BATCH_NS { BATCH_NS.min(spare_ns) } else { 0 };
            step.wake_us = step.wake_us.min(whole_us(self.next_token_ns() + batch_ns));
        }
        has_token
    }

    pub(super) fn spend(&mut self, storage: Storage, step: &mut Step) {
        self.full_at_ns = self.full_at_ns.max(now_ns(step)) + self.interval_ns;
        if storage == Storage::Durable && self.full_at_ns > self.noted_ns {
            self.noted_ns = self.full_at_ns + NOTED_AHEAD_NS;
            step.note(RATE, &[], whole_us(self.noted_ns).to_be_bytes().into());
        }
    }

    /// Takes back the note of an earlier run, so that a restart grants no new burst.
    pub(super) fn restore(&mut self, value: &[u8], step: &mut Step) -> Result<(), Malformed> {
        self.noted_ns = u128::from(Cursor::new(value).u64()?) * 1000;
        self.full_at_ns = self.noted_ns.min(now_ns(step) + self.fill_ns);
        Ok(())
    }
}

impl Backlog {
    /// Whether a message may go out now. If only the rate forbids it, `step` asks to be woken once it does not.
    #[inline(always)]
    pub fn may_deliver(&self, step: &mut Step) -> bool {
        self.is_plain || (!self.is_paused && self.bucket.as_ref().is_none_or(|bucket| bucket.has_token(step)))
    }

    /// The opposite of [`may_deliver`](Backlog::may_deliver), and it asks for no wake.
    #[inline]
    pub fn is_throttled(&self, step: &mut Step) -> bool {
        self.is_paused || self.bucket.as_ref().is_some_and(|bucket| bucket.next_token_ns() > now_ns(step))
    }

    /// Whether deliveries are stopped.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Stops or resumes deliveries. Returns whether that is a change.
    pub fn set_paused(&mut self, is_paused: bool, step: &mut Step) -> bool {
        let is_change = std::mem::replace(&mut self.is_paused, is_paused) != is_paused;
        if is_change && self.storage == Storage::Durable {
            if is_paused { step.note(PAUSED, &[], Vec::new()) } else { step.erase(PAUSED, &[]) }
        }
        self.review();
        is_change
    }
}
