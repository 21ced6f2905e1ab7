//! Waits that double with each failure in a row.

use std::time::Duration;

pub(super) struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    /// A `first` wait that is longer than `longest` is kept to every time.
    pub(super) fn new(first: Duration, longest: Duration) -> Backoff {
        Backoff { first, longest: longest.max(first), failures: 0 }
    }

    /// The wait after one more failure. Up to a quarter is added at random, so that shovels which failed together
    /// do not all come back at once.
    pub(super) fn next_wait(&mut self) -> Duration {
        let wait = self.first.saturating_mul(2_u32.saturating_pow(self.failures)).min(self.longest);
        self.failures = self.failures.saturating_add(1);
        wait + wait.mul_f64(fastrand::f64() / 4.0)
    }

    pub(super) fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest_and_start_again_after_a_success() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        for least in [1.0, 2.0, 4.0, 8.0, 16.0].into_iter().chain([30.0; 100]) {
            assert!((least..=least * 1.25).contains(&backoff.next_wait().as_secs_f64()));
        }
        backoff.reset();
        assert!(backoff.next_wait() < Duration::from_secs(2));
    }
}
