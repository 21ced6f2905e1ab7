//! A topic exchange gives each subscriber its own copy of the messages that it asks for.

use leveret::{Engine, Error, ExchangeKind};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let logs = engine.exchange("logs", ExchangeKind::Topic).declare()?;

    let subscribe = |pattern: &str| {
        // The engine names the queue, and deletes it when its consumer is dropped.
        let queue = engine.queue("").auto_delete(true).declare()?;
        logs.bind(&queue, pattern)?;
        queue.consumer().auto_ack(true).start()
    };
    let (archive, pager) = (subscribe("#")?, subscribe("*.error")?);

    logs.publish("disk.info", "mounted")?;
    logs.publish("disk.error", "no space left")?;

    for (name, mut subscriber, expected) in [("archive", archive, 2), ("pager", pager, 1)] {
        for _ in 0..expected {
            let line = subscriber.recv()?;
            println!("{name}: [{}] {}", line.routing_key(), line.body().escape_ascii());
        }
        assert!(subscriber.try_recv()?.is_none());
    }
    Ok(())
}
