//! The service of `job_service`, split over two processes with no change to its code.
//!
//! This process serves the queues, as a broker would, and has the front end. It starts a second one for the workers.
//! Both halves differ from `job_service` only in the line that gets their engine.

#[path = "job_service/service.rs"]
mod service;

use std::process::{Command, Stdio};

use leveret::{BoxError, Engine, Server};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let Some(url) = std::env::args().nth(1) {
        return run_workers(&url).await;
    }
    let folder = tempfile::tempdir()?;
    let broker = Server::bind(&Engine::open_async(folder.path()).await?, "127.0.0.1:0")?;
    let url = format!("amqp://{}", broker.local_addr());
    let mut workers = Command::new(std::env::current_exe()?).arg(&url).stdin(Stdio::piped()).spawn()?;

    let engine = Engine::connect_async(&url).await?;
    service::front_end(&engine).await?;
    engine.close_async().await?;

    // Waiting closes their standard input.
    assert!(workers.wait()?.success());
    Ok(())
}

/// Works until standard input is closed.
async fn run_workers(url: &str) -> Result<(), BoxError> {
    let (stop, stopped) = tokio::sync::watch::channel(());
    std::thread::spawn(|| {
        std::io::stdin().lines().map_while(Result::ok).for_each(drop);
        drop(stop);
    });
    let engine = Engine::connect_async(url).await?;
    service::workers(engine.clone(), stopped).await?;
    Ok(engine.close_async().await?)
}
