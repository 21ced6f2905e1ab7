//! Carries events and frames between a [`Transfer`] and its two connections.

use std::time::Instant;

use super::forward::Forwarder;
use super::transfer::Transfer;
use crate::client::Connection;
use crate::error::Error;

/// Which connection has failed, and why.
pub(crate) enum Broken {
    Source(Error),
    Target(Error),
}

/// Handles all that the connections have read, and appends what follows from it. It never waits. The source
/// is read no further while the transfer holds more than `max_held_bytes`.
pub(crate) fn pump(
    transfer: &mut Transfer<'_>,
    source: &mut Connection,
    mut target: Option<(&mut Connection, &mut Forwarder)>,
    max_held_bytes: usize,
) -> Result<(), Broken> {
    if let Some((target, forwarder)) = &mut target {
        target.drain(|event, _| transfer.on_target(event.method, forwarder)).map_err(Broken::Target)?;
    }
    let drained = source.drain(|event, _| {
        transfer.on_source(event);
        Ok(())
    });
    drained.map_err(Broken::Source)?;
    if let Some((target, forwarder)) = target {
        transfer.publish(forwarder, target.output());
    }
    transfer.advance(source.output(), Instant::now());
    source.as_mut().paused = !transfer.wants_input(max_held_bytes);
    Ok(())
}
