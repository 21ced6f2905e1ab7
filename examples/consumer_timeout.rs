//! A worker that hangs is cancelled, and its job goes to another.

use std::time::Duration;

use leveret::{Engine, Error, ErrorKind, ManualClock};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let clock = ManualClock::new();
    let engine = Engine::builder().clock(&clock).in_memory()?;
    let jobs = engine.queue("jobs").consumer_timeout(TIMEOUT).declare()?;
    let mut stuck = jobs.consumer().tag("stuck").start()?;
    jobs.publish("render 42.svg")?;
    let held = stuck.recv()?;
    let mut healthy = jobs.consumer().start()?;

    clock.advance(TIMEOUT);

    let job = healthy.recv()?;
    assert!(job.is_redelivered());
    job.ack();

    // The late ack does nothing.
    held.ack();
    let notice = stuck.recv().expect_err("it was cancelled");
    assert_eq!(notice.kind(), ErrorKind::ConsumerTimedOut);
    println!("{notice}");
    Ok(())
}
