//! The library on real threads. Choices come from a seed; the schedule is the system's.
//!
//! `LEVERET_STRESS_ROUNDS` says how many seeds each test runs, and `LEVERET_STRESS_SEED` the first.
//! Consumers wait with no timeout, so a lost wake-up is a stall, which the watchdog reports.

mod ending;
mod harness;
mod passing;
mod sharing;
