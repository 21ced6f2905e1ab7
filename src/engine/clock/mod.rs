//! The two clocks: the system's, and one for tests that stands still until it is moved.

mod manual;
mod system;

use std::time::{Duration, SystemTime};

pub use manual::Manual;
pub(super) use system::System;

fn whole_us(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

/// The wall clock, in microseconds since 1970. Never zero.
fn wall_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, whole_us).max(1)
}
