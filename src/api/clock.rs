//! A clock for users' tests.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::engine::{Clock, Manual};

/// A clock that stands still until it is moved, so that a test of delays or expiry need not sleep.
///
/// Clones share the time, and one clock can serve an engine across a restart. It does not govern
/// [`recv_timeout`](crate::Consumer::recv_timeout) or a server's heartbeats.
///
/// ```
/// use std::time::Duration;
/// use leveret::{Engine, ManualClock};
///
/// let clock = ManualClock::new();
/// let engine = Engine::builder().clock(&clock).in_memory()?;
/// let offers = engine.queue("offers").message_ttl(Duration::from_secs(3600)).declare()?;
/// offers.publish("half price")?;
///
/// clock.advance(Duration::from_secs(3600));
///
/// assert!(offers.get()?.is_none());
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct ManualClock(pub(super) Arc<Manual>);

impl ManualClock {
    /// A clock that has stopped at the present.
    #[must_use]
    pub fn new() -> ManualClock {
        ManualClock::default()
    }

    /// Moves on by `duration`, stopping at each deadline on the way to do what falls due there.
    pub fn advance(&self, duration: Duration) {
        self.0.advance(duration);
    }

    /// The time that it shows.
    #[must_use]
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.0.now_us())
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}
