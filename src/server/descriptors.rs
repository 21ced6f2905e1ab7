//! Shares out the process's file descriptors, so that connections can never take those of the store.

use rustix::process::{Resource, getrlimit};

/// Descriptors kept for the store, the listeners, the standard streams and sockets that are being refused.
const RESERVED: u64 = 64;
/// Each event loop has a poll and a waker.
const FOR_EACH_LOOP: u64 = 2;
const MAX_AMQP_CONNECTIONS: u64 = 1_000_000;
const MAX_HTTP_CONNECTIONS: u64 = 1024;

fn total() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// How many HTTP connections may be open. At least 2, since `http` and `https` each hold a permit while they
/// wait.
pub fn http_connection_limit() -> u64 {
    (total() / 8).clamp(2, MAX_HTTP_CONNECTIONS)
}

/// How many AMQP connections may be open on `loops` loops, if `wanted` are asked for.
pub(super) fn connection_limit(wanted: Option<usize>, loops: usize) -> u64 {
    let others = RESERVED + FOR_EACH_LOOP * loops as u64 + http_connection_limit();
    let room = total().saturating_sub(others).clamp(1, MAX_AMQP_CONNECTIONS);
    wanted.map_or(room, |max| room.min(max as u64))
}

/// How many AMQP connections a cluster's follower may relay, each with two descriptors.
#[cfg(feature = "cluster")]
pub fn relay_limit() -> usize {
    (connection_limit(None, 0).saturating_sub(http_connection_limit()) / 2).max(1) as usize
}
