//! The large bodies that all of a server's connections have announced, and are still sending.
//!
//! A connection that has stalled runs no code, so it cannot take itself off the count. So a count lasts only for the
//! period in which it was made and the next, and a connection that makes progress renews its own.

use std::sync::Mutex;

use crate::sync::lock;

const PERIOD_US: u64 = 500_000;

/// The bytes that count, by the period in which they were last renewed.
#[derive(Default)]
pub(super) struct LargeBodies(Mutex<[Count; 2]>);

/// Some bytes, and their period.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    period: u64,
    bytes: u64,
}

impl LargeBodies {
    /// The announced bytes of the connections that have made progress in the last second or so.
    pub(super) fn coming_bytes(&self, now_us: u64) -> u64 {
        let counts = lock(&self.0);
        counts.iter().filter(|count| count.period + 1 >= now_us / PERIOD_US).map(|count| count.bytes).sum()
    }

    /// Makes a connection's `own` count `bytes`, as of now.
    pub(super) fn renew(&self, own: &mut Count, bytes: u64, now_us: u64) {
        let (mut counts, period) = (lock(&self.0), now_us / PERIOD_US);
        if let Some(count) = counts.iter_mut().find(|count| count.period == own.period) {
            count.bytes = count.bytes.saturating_sub(own.bytes);
        }
        let count = &mut counts[(period % 2) as usize];
        *count = Count { period, bytes: bytes + if count.period == period { count.bytes } else { 0 } };
        *own = Count { period, bytes };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_progress_of_one_connection_does_not_keep_a_stalled_one_counted() {
        let (all, [mut stalled, mut busy]) = (LargeBodies::default(), [Count::default(); 2]);
        all.renew(&mut stalled, 900, 10 * PERIOD_US);

        let coming = [10, 11, 12, 13].map(|period| {
            all.renew(&mut busy, 5, period * PERIOD_US);
            all.coming_bytes(period * PERIOD_US)
        });

        assert_eq!(coming, [905, 905, 5, 5]);
        all.renew(&mut stalled, 0, 13 * PERIOD_US);
        assert_eq!(all.coming_bytes(13 * PERIOD_US), 5);
    }
}
