//! An AMQP 0-9-1 client, in two layers.
//!
//! The state machines have no socket, thread or clock. They are given bytes and the time, and append what
//! is to be sent to a buffer of the caller's: `Protocol` for a connection, [`Intake`] for a consumer and
//! [`Confirms`] for a publisher. None of them waits for an answer, so any driver can pipeline.
//!
//! [`Connection`] is a driver that runs on its caller's thread. [`Connection::call`] blocks for a reply. To
//! stream, append to [`Connection::output`], [`wait`] on any number of connections, and
//! [`Connection::drain`] each. Heartbeats are sent and checked only within those calls.

mod confirms;
mod connection;
mod dial;
mod events;
#[cfg(test)]
pub(crate) mod fake;
mod handshake;
mod intake;
mod protocol;
mod refusal;
mod requests;
mod socket;
#[cfg(feature = "tls")]
pub(crate) mod tls;
mod transport;
mod url;
mod url_options;
mod wire;

use std::hash::{BuildHasher, RandomState};

pub(crate) use confirms::Confirms;
pub(crate) use connection::{Connection, Opening, wait};
pub(crate) use events::{Content, Event, MAX_BODY_BYTES};
pub(crate) use handshake::MAX_FRAME_BYTES;
pub(crate) use intake::{Demand, Intake};
pub(crate) use socket::{BufferedSocket, poll_sockets};
pub(crate) use transport::{Cancellation, Transport, wait_for};
pub(crate) use url::{LOCAL_URL, Login, Url, without_login};
pub(crate) use url_options::TlsOptions;
pub(crate) use wire::{Waiter, Wire};

/// `prefix` and a random ending, for a queue or an exchange that no other run may share.
pub(crate) fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:08x}", RandomState::new().hash_one(()) as u32)
}
