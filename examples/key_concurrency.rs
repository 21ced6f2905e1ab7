//! No customer has more than two of the workers at once.

use leveret::{Engine, Error, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let exports =
        Engine::in_memory().queue("exports").order_by_header("customer").key_concurrency(2).declare()?;
    for (customer, export) in [("ann", "a1"), ("ann", "a2"), ("ann", "a3"), ("bob", "b1")] {
        exports.publish(Message::builder(export).header("customer", customer).build()?)?;
    }

    let mut worker = exports.consumer().start()?;
    let (first, second, third) = (worker.recv()?, worker.recv()?, worker.recv()?);
    assert_eq!([first.body(), second.body(), third.body()], [b"a1", b"a2", b"b1"]);
    second.ack();
    assert_eq!(worker.recv()?.body(), b"a3");
    println!("a3 started once a2 was done");
    Ok(())
}
