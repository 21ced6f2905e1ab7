//! Dead letters are counted by customer. One customer's are removed, and the rest go back to their queue.

use leveret::{Engine, Error, Filter, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let failed = engine.queue("failed").declare()?;
    let orders = engine.queue("orders").dead_letter_queue(failed.name()).declare()?;
    for customer in ["ann", "test", "ann"] {
        orders.publish(Message::builder("order").header("customer", customer).build()?)?;
        orders.get()?.expect("one is ready").reject();
    }

    for (customer, count) in failed.count_by(&Filter::new(), "headers.customer")?.values {
        println!("{count} of {customer:?}");
    }
    assert_eq!(failed.find(&Filter::new().death_reason("rejected"), 10)?.matched, 3);
    assert_eq!(failed.remove(&Filter::new().header("customer", "test"))?, 1);
    assert_eq!(failed.redrive(&Filter::new())?.moved, 2);
    assert_eq!(orders.counts()?.ready, 2);
    Ok(())
}
