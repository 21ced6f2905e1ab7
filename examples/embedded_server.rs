//! One engine with both of its doors: threads use the library, and other programs use AMQP.

use leveret::{Engine, Server};

/// Runs the example.
#[rustfmt::skip]
pub fn main() -> Result<(), leveret::Error> {
    let engine = Engine::in_memory();                // or Engine::open("data")?
    let jobs = engine.queue("jobs").declare()?;      // a handle: Clone + Send + Sync
    let mut worker = jobs.consumer().prefetch(16).start()?;

    jobs.publish("resize 42.png")?;                  // &str, &[u8], Vec<u8>, Bytes or a Message
    let delivery = worker.recv()?;                   // also try_recv() -> Result<Option<_>>, recv_timeout
    assert_eq!(delivery.body(), b"resize 42.png");
    delivery.ack();                                  // Send + 'static; dropped unsettled, it is requeued

    let server = Server::bind(&engine, "127.0.0.1:0")?;  // the same queues over AMQP; stops on drop
    println!("amqp://guest:guest@{}", server.local_addr());
    Ok(())
}
