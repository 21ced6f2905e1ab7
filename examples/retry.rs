//! A job that keeps failing waits twice as long each time, and ends in a dead-letter queue.

use std::time::{Duration, Instant};

use leveret::{Engine, Error, Retry};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let failed = engine.queue("failed").declare()?;
    let emails = engine
        .queue("emails")
        .retry(Retry::after(Duration::from_millis(10)).multiplier(2.0).max(Duration::from_secs(60)))
        .delivery_limit(3)
        .dead_letter_queue(failed.name())
        .declare()?;

    let start = Instant::now();
    let _sender = emails.consumer().spawn(move |email| {
        let returns = email.message().header("x-delivery-count").and_then(|count| count.as_i64());
        println!("attempt {} fails after {:.0?}", returns.unwrap_or(0) + 1, start.elapsed());
        email.nack();
    })?;
    emails.publish("welcome")?;

    let dead = failed.consumer().auto_ack(true).start()?.recv()?;
    assert_eq!(dead.message().header("x-first-death-reason"), Some("delivery_limit".into()));
    println!("gave up on '{}'", dead.body().escape_ascii());
    Ok(())
}
