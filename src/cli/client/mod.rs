//! A small AMQP 0-9-1 client, for the commands that talk to a broker, and an [`Api`] for its HTTP port.
//!
//! It has no thread of its own. [`Connection::call`] blocks for a reply. To stream, append to
//! [`Connection::output`], [`wait`] on any number of connections, and [`Connection::drain`] each.
//! Heartbeats are sent and checked only within those calls.

mod confirms;
mod connection;
mod events;
#[cfg(test)]
pub(super) mod fake;
mod http;
mod link;
mod requests;
mod secure;
mod url;

pub(super) use confirms::Confirms;
pub(super) use connection::{Connection, MAX_FRAME_BYTES, wait};
pub(super) use events::{Content, Event, MAX_BODY_BYTES};
pub(super) use http::{Api, segment};
pub(super) use link::{Link, transfer};
pub(super) use url::{LOCAL_URL, Url, without_login};
