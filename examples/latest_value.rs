//! A slow reader gets only the newest price of each stock.

use leveret::{Engine, Error, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let prices = Engine::in_memory().queue("prices").latest_by_header("stock").declare()?;
    for (stock, price) in [("tea", 10), ("milk", 3), ("tea", 11), ("tea", 12)] {
        prices.publish(Message::builder(format!("{stock} {price}")).header("stock", stock).build()?)?;
    }

    let mut reader = prices.consumer().auto_ack(true).start()?;
    for expected in ["tea 12", "milk 3"] {
        assert_eq!(reader.recv()?.body(), expected.as_bytes());
        println!("{expected}");
    }
    Ok(())
}
