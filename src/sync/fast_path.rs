//! Lets a benchmark turn one fast path off, to time the plain way beside it. Without the feature `internals`, all are
//! always on and asking costs nothing.
//!
//! The switch guards no data, and either way is right at any moment. So it is relaxed, and has no loom model.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// The fast path that is off, or zero.
static OFF: AtomicU8 = AtomicU8::new(0);

/// The fast paths that no choice of input avoids.
#[derive(Clone, Copy)]
pub enum FastPath {
    /// Asking for a cache line before it is needed.
    Prefetch = 1,
    /// Looking again at a held turn, before leaving a command.
    LookAgain,
    /// Appending to a backlog without the rest of a hold.
    ShortHold,
    /// Keeping away from a ring while deliveries gather in it.
    Gather,
    /// Taking a publish's three frames in one step.
    WholeContent,
    /// Routing the publishes of one read together, although their keys differ.
    KeyedBurst,
    /// Waking a connection's many consumers through shared words of bits.
    BundledSignals,
}

impl FastPath {
    /// Whether to take it.
    #[inline(always)]
    pub fn is_on(self) -> bool {
        !cfg!(feature = "internals") || OFF.load(Relaxed) != self as u8
    }

    /// Runs `work` with this path off in all threads, unless it `stays_on`.
    #[cfg(feature = "internals")]
    pub fn switched<T>(self, stays_on: bool, work: impl FnOnce() -> T) -> T {
        OFF.store(if stays_on { 0 } else { self as u8 }, Relaxed);
        let result: T = work();
        OFF.store(0, Relaxed);
        result
    }
}
