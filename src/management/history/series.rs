//! The counts of one subject over time.
//!
//! Only changes are kept, as variable-length differences, so a quiet queue takes a few bytes.

/// Every point of the last hour is kept. A minute is added, as a range may start before a full hour ago.
const FINE_AGE_S: u64 = 3660;
/// The least time between two points.
pub(super) const FINE_STEP_S: u64 = 5;
const COARSE_AGE_S: u64 = 25 * 3600;
const COARSE_STEP_S: u64 = 300;
/// A shorter log is not worth thinning.
const MIN_THINNED_BYTES: usize = 256;

/// The values from `at_s` on, until the next point.
#[derive(Clone, Copy)]
struct Point<const N: usize> {
    at_s: u64,
    values: [u64; N],
}

/// `N` numbers over time, which are all zero before the first point. `N` is at most 64.
pub(super) struct Series<const N: usize> {
    /// For each point: the seconds since the one before, a mask of the values that differ, and their differences.
    log: Vec<u8>,
    latest: Point<N>,
    /// The length of `log` when it was last thinned.
    thinned_bytes: usize,
}

impl<const N: usize> Point<N> {
    const ZERO: Point<N> = Point { at_s: 0, values: [0; N] };
}

impl<const N: usize> Series<N> {
    pub(super) fn new() -> Series<N> {
        Series { log: Vec::new(), latest: Point::ZERO, thinned_bytes: 0 }
    }

    /// The memory that it owns beside its own size.
    pub(super) fn heap_bytes(&self) -> usize {
        self.log.capacity()
    }

    /// Adds a point, unless nothing has changed. Returns whether it did.
    pub(super) fn add(&mut self, at_s: u64, values: [u64; N]) -> bool {
        let before = self.latest;
        let changed = || (0..N).filter(|index| values[*index] != before.values[*index]);
        let mask: u64 = changed().map(|index| 1 << index).sum();
        if mask == 0 {
            return false;
        }
        // The wall clock may have been set back.
        self.latest = Point { at_s: at_s.max(before.at_s), values };
        put(&mut self.log, self.latest.at_s - before.at_s);
        put(&mut self.log, mask);
        for index in changed() {
            let difference = values[index].wrapping_sub(before.values[index]).cast_signed();
            put(&mut self.log, ((difference << 1) ^ (difference >> 63)).cast_unsigned());
        }
        true
    }

    /// The oldest first.
    fn points(&self) -> impl Iterator<Item = Point<N>> {
        let (mut rest, mut point) = (&self.log[..], Point::ZERO);
        std::iter::from_fn(move || {
            point.at_s += take(&mut rest)?;
            let mask = take(&mut rest)?;
            for index in (0..N).filter(|index| mask & (1 << index) != 0) {
                let zigzag = take(&mut rest)?;
                let difference = (zigzag >> 1) ^ (zigzag & 1).wrapping_neg();
                point.values[index] = point.values[index].wrapping_add(difference);
            }
            Some(point)
        })
    }

    /// The values at each of `times_s`, which ascend.
    pub(super) fn values_at(&self, times_s: impl Iterator<Item = u64>) -> impl Iterator<Item = [u64; N]> {
        let (mut points, mut values) = (self.points().peekable(), [0; N]);
        times_s.map(move |at_s| {
            while let Some(point) = points.next_if(|point| point.at_s <= at_s) {
                values = point.values;
            }
            values
        })
    }

    /// Drops the points that age has made needless, once they may be a third of all. If it then takes more than
    /// `max_bytes`, makes all of it coarser until it takes half of that.
    pub(super) fn trim(&mut self, now_s: u64, max_bytes: usize) {
        if self.log.len() > MIN_THINNED_BYTES.max(self.thinned_bytes / 2 * 3) {
            self.thin(now_s, 1);
        }
        if self.heap_bytes() > max_bytes {
            for factor in (0..16).map(|power| 1 << power) {
                self.thin(now_s, factor);
                if self.log.len() <= max_bytes / 2 {
                    break;
                }
            }
        }
    }

    /// Keeps the last point of each step, with steps `factor` times their usual length.
    fn thin(&mut self, now_s: u64, factor: u64) {
        let step_of = |point: &Point<N>| match now_s.saturating_sub(point.at_s) {
            ..=FINE_AGE_S => (0, point.at_s.div_ceil(FINE_STEP_S * factor)),
            age_s if age_s <= COARSE_AGE_S => (1, point.at_s.div_ceil(COARSE_STEP_S * factor)),
            _ => (2, 0),
        };
        let old = std::mem::replace(self, Series::new());
        let mut points = old.points().peekable();
        while let Some(point) = points.next() {
            if points.peek().is_none_or(|next| step_of(next) != step_of(&point)) {
                self.add(point.at_s, point.values);
            }
        }
        self.log.shrink_to_fit();
        self.thinned_bytes = self.log.len();
    }
}

/// Appends `number` in LEB128.
fn put(log: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        log.push(number as u8 | 0x80);
        number >>= 7;
    }
    log.push(number as u8);
}

fn take(rest: &mut &[u8]) -> Option<u64> {
    let bytes = rest.split_off(..=rest.iter().position(|byte| *byte < 0x80)?)?;
    Some(bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const START_S: u64 = 1_800_000_000;
    const END_S: u64 = START_S + 2 * 86_400;

    fn truth(at_s: u64) -> [u64; 3] {
        [fastrand::Rng::with_seed(at_s).u64(..5000), (at_s - START_S) * 1000, u64::MAX - at_s % 2]
    }

    /// Two days of a busy queue, and the most memory that they took after any trim.
    fn two_days(max_bytes: usize) -> (Series<3>, usize) {
        let (mut series, mut most_bytes) = (Series::new(), 0);
        for at_s in (START_S..=END_S).step_by(5) {
            series.add(at_s, truth(at_s));
            series.trim(at_s, max_bytes);
            most_bytes = most_bytes.max(series.heap_bytes());
        }
        (series, most_bytes)
    }

    #[test]
    fn the_last_hour_is_exact_to_five_seconds_and_the_last_day_to_five_minutes() {
        let (series, most_bytes) = two_days(usize::MAX);
        for (age_s, step_s) in [(3600, 5), (86_400, 300)] {
            let times = || (END_S - age_s..=END_S).step_by(step_s);
            assert!(series.values_at(times()).eq(times().map(truth)), "{age_s}");
        }
        assert!(most_bytes < 20 << 10, "{most_bytes}");
    }

    #[test]
    fn a_series_that_is_short_of_memory_gets_coarser_and_keeps_its_latest_values() {
        let (series, most_bytes) = two_days(512);
        assert!(most_bytes <= 512, "{most_bytes}");
        assert!(series.values_at([END_S].into_iter()).eq([truth(END_S)]));
        assert!(series.points().all(|point| point.values == truth(point.at_s)));
        assert!(series.points().any(|point| (40_000..86_400).contains(&(END_S - point.at_s))));
    }

    #[test]
    fn values_hold_until_they_change_and_are_zero_before_the_first() {
        let mut series = Series::new();
        let added = [(10, 0), (20, 7), (25, 7), (40, 3), (35, 4)].map(|(at_s, it)| series.add(at_s, [it]));
        assert_eq!(added, [false, true, false, true, true]);
        assert!(series.values_at([15, 20, 39, 40, 9999].into_iter()).eq([[0], [7], [7], [4], [4]]));
    }
}
