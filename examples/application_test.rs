//! How to test an application that talks AMQP: each test starts its own broker, in the same process,
//! and looks into the queues through the library. A manual clock makes an hour pass at once.

use std::error::Error;
use std::time::Duration;

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{BasicProperties, Connection, ConnectionProperties};
use leveret::{Engine, ManualClock, Server};

/// The code under test, which knows only a URL.
async fn place_order(url: &str, item: &str) -> lapin::Result<()> {
    let connection = Connection::connect(url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    let (options, for_an_hour) =
        (BasicPublishOptions::default(), BasicProperties::default().with_expiration("3600000".into()));
    channel.basic_publish("".into(), "orders".into(), options, item.as_bytes(), for_an_hour).await?.await?;
    connection.close(200, "done".into()).await
}

/// The test. In a project of your own it would be marked `#[tokio::test]`.
#[tokio::main]
pub async fn main() -> Result<(), Box<dyn Error>> {
    let clock = ManualClock::new();
    let engine = Engine::builder().clock(&clock).in_memory()?;
    let abandoned = engine.queue("abandoned").declare()?;
    let orders = engine.queue("orders").dead_letter_queue(abandoned.name()).declare()?;
    let server = Server::bind(&engine, "127.0.0.1:0")?;

    place_order(&format!("amqp://guest:guest@{}", server.local_addr()), "carrots").await?;
    assert_eq!(orders.peek(0, 1)?[0].body(), b"carrots");

    clock.advance(Duration::from_secs(3601));
    assert_eq!(abandoned.consumer().start()?.recv_async().await?.body(), b"carrots");
    println!("an order that nobody takes is abandoned after an hour");
    Ok(())
}
