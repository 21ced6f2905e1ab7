//! Tokio tasks work on up to 8 jobs at once. Nothing here but the timer and the spawn is tied to Tokio.

use std::time::Duration;

use futures::TryStreamExt;
use leveret::{Delivery, Engine, Error, ErrorKind, Queue};

/// Runs the example.
#[tokio::main]
pub async fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let urls = engine.queue("urls").declare()?;
    let pages = engine.queue("pages").declare()?;
    let mut fetched = pages.consumer().auto_ack(true).start()?;

    // The prefetch is what bounds the number of tasks.
    let workers = tokio::spawn(urls.consumer().prefetch(8).start()?.try_for_each(move |url| {
        tokio::spawn(fetch(url, pages.clone()));
        async { Ok(()) }
    }));

    for number in 1..=20 {
        urls.publish_async(format!("/page/{number}")).await?;
    }
    for _ in 1..=20 {
        println!("{}", fetched.recv_async().await?.body().escape_ascii());
    }

    engine.close()?;
    let ended = workers.await.expect("the task does not panic");
    assert_eq!(ended.map_err(|error| error.kind()), Err(ErrorKind::Closed));
    Ok(())
}

/// If this fails or is cancelled, the delivery is dropped and goes back to its queue.
async fn fetch(url: Delivery, pages: Queue) -> Result<(), Error> {
    tokio::time::sleep(Duration::from_millis(1)).await;
    pages.publish_confirmed([b"fetched ", url.body()].concat()).await?;
    url.ack();
    Ok(())
}
