//! Each account's messages go out one at a time and in order, while other accounts carry on.

use leveret::{Engine, Error, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let ledger = engine.queue("ledger").order_by_header("account").declare()?;
    for (account, step) in [(1, "open 1"), (1, "pay into 1"), (2, "open 2")] {
        ledger.publish(Message::builder(step).header("account", account).build()?)?;
    }
    let mut worker = ledger.consumer().start()?;

    let (first, other) = (worker.recv()?, worker.recv()?);
    assert_eq!((first.body(), other.body()), (&b"open 1"[..], &b"open 2"[..]));
    println!("{} message waits behind its key", ledger.counts()?.behind_key);

    first.ack();
    let second = worker.recv()?;
    assert_eq!(second.body(), b"pay into 1");
    println!("and goes out once the first is acked");
    second.ack();
    other.ack();
    Ok(())
}
