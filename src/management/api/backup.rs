//! A copy of the running store, as one stream.

use crate::error::{Error, ErrorKind};
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply};

/// The copy has all that was confirmed before the request. `leveret backup` makes a folder of it.
pub async fn backup(call: Call) -> Reply {
    let services = &call.core().services;
    let store =
        services.store.as_ref().ok_or_else(|| Failure::bad_request("this broker keeps nothing on disk"))?;
    // In a cluster this shows that no other node leads.
    services.sync().await?;
    let mut export = store.export().await?;
    let _memory = call.app.budget.reserve(2 << 20).await?;
    let mut output = call.output("application/octet-stream");
    loop {
        let piece: Option<Vec<u8>>;
        (export, piece) = blocking(|| export.next_piece().map(|piece| (export, piece))).await?;
        match piece {
            Some(piece) => output.write(&piece).await?,
            None => return output.finish().await,
        }
    }
}

async fn blocking<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let read = tokio::task::spawn_blocking(read).await;
    let read = read.map_err(|cause| Error::new(ErrorKind::Internal, cause.to_string())).flatten();
    read.inspect_err(|error| tracing::error!("a backup has failed: {error}"))
}
