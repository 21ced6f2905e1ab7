//! The library's promises, checked through its public API alone.

mod callbacks;
mod consuming;
mod dispatch;
mod endings;
mod examples;
mod jobs;
mod lifetimes;
mod memory_limit;
mod messages;
#[cfg(feature = "cli")]
mod outages;
mod paging;
mod pipelines;
mod publishing;
#[cfg(feature = "cli")]
mod remote;
mod restart;
mod routing;
mod search;
mod steering;
mod streams;
mod tasks;
mod topology;
mod transactions;
mod workers;

use std::fmt::Debug;
use std::time::Duration;

use leveret::{Consumer, Delivery, Engine, Error, ErrorKind, ManualClock, Message, Queue};

type Test = Result<(), Error>;

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// An engine in memory. While the tests are run again by `remote`, it is reached over the network.
fn new_engine() -> Engine {
    reached(Engine::in_memory())
}

fn reached(engine: Engine) -> Engine {
    #[cfg(feature = "cli")]
    if std::env::var_os(remote::SWITCH).is_some() {
        return remote::connect_to(&engine);
    }
    engine
}

fn plain_queue() -> Queue {
    new_engine().queue("jobs").declare().unwrap()
}

fn clocked() -> (Engine, ManualClock) {
    let clock = ManualClock::new();
    (Engine::builder().clock(&clock).in_memory().unwrap(), clock)
}

#[track_caller]
fn kind<T: Debug>(result: Result<T, Error>) -> ErrorKind {
    result.unwrap_err().kind()
}

fn text(body: &[u8]) -> String {
    String::from_utf8_lossy(body).into()
}

#[track_caller]
fn next(consumer: &mut Consumer) -> Delivery {
    consumer.recv_timeout(PATIENCE).unwrap()
}

#[track_caller]
fn fetch(queue: &Queue) -> Delivery {
    queue.get().unwrap().expect("a message is ready")
}

/// What the consumer has been sent so far, unsettled.
fn arrived(consumer: &mut Consumer) -> Vec<Delivery> {
    std::iter::from_fn(|| consumer.try_recv().unwrap()).collect()
}

fn bodies(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(|delivery| text(delivery.body())).collect()
}

/// Fetches and acks all that is ready.
fn drain(queue: &Queue) -> Vec<String> {
    let take = |delivery: Delivery| {
        let body = text(delivery.body());
        delivery.ack();
        body
    };
    std::iter::from_fn(|| queue.get().unwrap()).map(take).collect()
}

fn delayed(body: &str, delay: Duration) -> Message {
    Message::builder(body).delay(delay).build().unwrap()
}

/// Its key, in the header `key`, is the first letter of its body.
fn keyed(body: &str) -> Message {
    Message::builder(body).header("key", &body[..1]).build().unwrap()
}

/// Its deduplication key is the first letter of its body.
fn named(body: &str) -> Message {
    Message::builder(body).deduplication_key(&body[..1]).build().unwrap()
}

fn number(body: &[u8]) -> u32 {
    u32::from_le_bytes(*body.first_chunk().unwrap())
}
