//! Messages wait out a delay, and come out in order of deadline.

use std::time::{Duration, Instant};

use leveret::{Engine, Error, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let reminders = engine.queue("reminders").declare()?;
    let mut consumer = reminders.consumer().auto_ack(true).start()?;
    let after = |delay_ms, text| Message::builder(text).delay(Duration::from_millis(delay_ms)).build();

    let start = Instant::now();
    reminders.publish_batch([after(200, "later")?, after(50, "soon")?])?;

    for (delay_ms, text) in [(50, "soon"), (200, "later")] {
        assert_eq!(consumer.recv()?.body(), text.as_bytes());
        println!("{text}: asked for {delay_ms} ms, came after {:.0?}", start.elapsed());
    }
    Ok(())
}
