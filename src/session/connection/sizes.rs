//! A histogram of the sizes of published bodies.
//!
//! A connection counts in its own memory, and adds that to the shared histogram once for each read.

use crate::sync::Counter;

/// The largest body of each bucket but the last, in bytes. They are RabbitMQ's, which its dashboard names.
pub const SIZE_BOUNDS: [u64; 8] =
    [100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000];
const BUCKETS: usize = SIZE_BOUNDS.len() + 1;

/// The bodies that one server's connections have published.
#[derive(Default)]
pub struct SizeHistogram {
    /// How many fell in each bucket.
    pub buckets: [Counter; BUCKETS],
    /// Their bytes together.
    pub total_bytes: Counter,
}

/// What a connection has counted since it last added to the [`SizeHistogram`].
#[derive(Default)]
pub(super) struct SizeCounts {
    buckets: [u64; BUCKETS],
    total_bytes: u64,
}

impl SizeCounts {
    #[inline(always)]
    pub(super) fn count(&mut self, body_bytes: usize, messages: u64) {
        let body_bytes = body_bytes as u64;
        self.buckets[SIZE_BOUNDS.iter().take_while(|bound| body_bytes > **bound).count()] += messages;
        self.total_bytes += body_bytes * messages;
    }

    #[inline]
    pub(super) fn move_to(&mut self, histogram: &SizeHistogram) {
        let shared = histogram.buckets.iter().chain([&histogram.total_bytes]);
        for (own, shared) in self.buckets.iter_mut().chain([&mut self.total_bytes]).zip(shared) {
            if *own > 0 {
                shared.add(std::mem::take(own));
            }
        }
    }
}
