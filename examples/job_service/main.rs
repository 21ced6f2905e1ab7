//! A Tokio service with typed, scheduled, rate-limited and recurring jobs, in one process.
//!
//! `job_service_split` runs the same service in two.

mod service;

use leveret::{BoxError, Engine};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let engine = Engine::open_async(folder.path()).await?;
    let (stop, stopped) = tokio::sync::watch::channel(());
    let workers = tokio::spawn(service::workers(engine.clone(), stopped));

    service::front_end(&engine).await?;

    drop(stop);
    workers.await??;
    Ok(engine.close_async().await?)
}
