//! A small AMQP 0-9-1 client, for the commands that talk to a broker, and an [`Api`] for its HTTP port.
//!
//! It has no thread of its own. [`Connection::call`] blocks for a reply. To stream, append to
//! [`Connection::output`], [`wait`] on any number of connections, and [`Connection::drain`] each.
//! Heartbeats are sent and checked only within those calls.

mod answers;
mod confirms;
mod connection;
mod events;
#[cfg(test)]
pub(super) mod fake;
mod http;
mod intake;
mod requests;
mod socket;
mod tls;
mod url;
mod url_options;

use std::hash::{BuildHasher, RandomState};

pub(super) use answers::{items, typed};
pub(super) use confirms::Confirms;
pub(super) use connection::{Connection, MAX_FRAME_BYTES, wait};
pub(super) use events::{Content, Event, MAX_BODY_BYTES};
pub(super) use http::{Api, segment};
pub(super) use intake::{Demand, Intake};
pub(super) use socket::{BufferedSocket, poll_sockets};
pub(super) use url::{LOCAL_URL, Url, without_login};

/// `prefix` and a random ending, for a queue or an exchange that no other run may share.
pub(super) fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:08x}", RandomState::new().hash_one(()) as u32)
}
