//! A partner allows 50 calls a second, however many workers there are.

use std::time::{Duration, Instant};

use leveret::{Engine, Error};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let calls = Engine::in_memory().queue("calls").max_delivery_rate(50.0).max_delivery_burst(2).declare()?;
    let start = Instant::now();
    calls.publish_batch(["call"; 6])?;

    let mut worker = calls.consumer().start()?;
    for _ in 0..6 {
        worker.recv()?.ack();
        println!("a call after {:.0?}", start.elapsed());
    }
    assert!(start.elapsed() >= Duration::from_millis(79), "two go at once, and then one every 20 ms");
    Ok(())
}
