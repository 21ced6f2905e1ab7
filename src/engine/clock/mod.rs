//! The two clocks: the system's, and one for tests that stands still until it is moved.

mod manual;
mod system;

use std::time::{Duration, SystemTime};

pub use manual::Manual;
pub(super) use system::System;

/// What a cluster knows of the time at which an engine starts. Its nodes' wall clocks may disagree.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resume {
    /// What the last leader's clock would show now, if that is known.
    pub now_us: Option<u64>,
    /// The time of the last change that was committed.
    pub not_before_us: u64,
}

impl Resume {
    /// The time to start at, on a machine that by itself would start at `own_us`.
    pub fn time_us(self, own_us: u64) -> u64 {
        self.now_us.unwrap_or(own_us).max(self.not_before_us)
    }
}

fn whole_us(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

/// The wall clock, in microseconds since 1970. Never zero.
fn wall_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, whole_us).max(1)
}
