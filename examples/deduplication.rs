//! A publisher repeats itself, and the work is still done once. A manual clock stands in for the wait.

use std::time::Duration;

use leveret::{Engine, Error, ManualClock, Message};

const HOUR: Duration = Duration::from_secs(3600);

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let clock = ManualClock::new();
    let engine = Engine::builder().clock(&clock).in_memory()?;
    let charges = engine.queue("charges").deduplicate_for(HOUR).declare()?;
    let mut till = charges.consumer().auto_ack(true).start()?;
    let charge = Message::builder("charge 12.50").deduplication_key("order-42").build()?;

    charges.publish(charge.clone())?;
    charges.publish(charge.clone())?;
    println!("{}", till.recv()?.body().escape_ascii());

    charges.publish(charge.clone())?;
    assert!(till.try_recv()?.is_none());
    println!("both repeats were dropped");

    clock.advance(HOUR);
    charges.publish(charge)?;
    println!("an hour later the key is forgotten: {}", till.recv()?.body().escape_ascii());
    Ok(())
}
