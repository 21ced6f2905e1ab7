//! Keeps events in a stream. A group goes on where it stopped, and another consumer replays all of them.

use leveret::{Engine, Error, Offset};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let events = engine.stream("events").max_bytes(1 << 20).declare()?;
    events.publish_batch(["signed up", "ordered", "paid"])?;

    for expected in ["signed up", "ordered"] {
        // The offset counts only for the group's first consumer.
        let event = events.consumer().group("billing").start_at(Offset::First).start()?.recv()?;
        assert_eq!(event.body(), expected.as_bytes());
        event.ack();
    }
    assert_eq!(events.info()?.groups[0].lag, 1);

    let mut audit = events.consumer().start_at(Offset::First).auto_ack(true).start()?;
    while let Some(event) = audit.try_recv()? {
        println!("{:?}: {}", event.offset(), String::from_utf8_lossy(event.body()));
    }
    Ok(())
}
