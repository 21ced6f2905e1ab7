//! Adds up the memory that messages take, without a shared write for each of them.
//!
//! Each holder of messages keeps a [`Gauge`], and tells the [`Meter`] only when its own figure has
//! drifted by an eighth, or by 4 KiB if that is more.

use std::sync::{Arc, OnceLock};

use super::cells::Counter;

const MIN_DRIFT_BYTES: u64 = 4096;

/// The total, and its limit.
pub struct Meter {
    used: Counter,
    limit: u64,
    on_crossing: Box<dyn Fn() + Send + Sync>,
    on_half_full: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// One holder's part of the total.
pub struct Gauge {
    meter: Arc<Meter>,
    reported: u64,
}

impl Meter {
    /// `on_crossing` runs whenever the total passes `limit`, in either direction.
    pub fn new(limit: u64, on_crossing: impl Fn() + Send + Sync + 'static) -> Arc<Meter> {
        Arc::new(Meter {
            used: Counter::default(),
            limit,
            on_crossing: Box::new(on_crossing),
            on_half_full: OnceLock::new(),
        })
    }

    /// Has `call` run whenever the meter becomes [half full](Meter::is_half_full). Only the first such request counts.
    pub fn on_half_full(&self, call: impl Fn() + Send + Sync + 'static) {
        self.on_half_full.get_or_init(|| Box::new(call));
    }

    /// Bytes in use.
    #[inline]
    pub fn used(&self) -> u64 {
        self.used.get()
    }

    /// Bytes allowed.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether over half of what is allowed is in use.
    #[inline]
    pub fn is_half_full(&self) -> bool {
        self.used() > self.limit / 2
    }

    /// Whether more is in use than is allowed.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.used() > self.limit
    }

    /// Whether the limit is passed by a quarter. Publishers are held by then, so something else is adding to it.
    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.limit.saturating_add(self.limit / 4)
    }
}

impl Gauge {
    /// A part that is empty so far.
    pub fn new(meter: &Arc<Meter>) -> Gauge {
        Gauge { meter: Arc::clone(meter), reported: 0 }
    }

    /// States what the holder has now.
    #[inline]
    pub fn set(&mut self, bytes: u64) {
        if bytes.abs_diff(self.reported) > MIN_DRIFT_BYTES.max(self.reported / 8) {
            self.report(bytes);
        } else if bytes < self.reported && (bytes == 0 || self.meter.is_over()) {
            // While publishers are held, every byte that is freed counts. An empty holder may never
            // report again, so it must leave nothing behind.
            self.report(bytes);
        }
    }

    fn report(&mut self, bytes: u64) {
        let change: u64 = bytes.wrapping_sub(self.reported);
        let before: u64 = self.meter.used.add(change);
        self.reported = bytes;
        if (before > self.meter.limit) != (before.wrapping_add(change) > self.meter.limit) {
            (self.meter.on_crossing)();
        }
        if (before..before.wrapping_add(change)).contains(&(self.meter.limit / 2)) {
            self.meter.on_half_full.get().inspect(|call| call());
        }
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.report(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_drains_slowly_leaves_nothing_on_the_meter() {
        let meter = Meter::new(1 << 20, || ());
        let mut gauge = Gauge::new(&meter);
        (0..=100).rev().for_each(|hundreds| gauge.set(hundreds * 100));
        assert_eq!(meter.used(), 0);
    }
}
