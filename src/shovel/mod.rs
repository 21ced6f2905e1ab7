//! Shovels: long-lived moves of messages from a source to a target, each on this broker or on any other.
//!
//! A shovel is a runtime parameter of the engine, which `definition` reads. [`Shovels`] keeps a `worker`
//! thread for each. Both ends are AMQP connections of the client; one to this broker has no socket, and goes
//! through `local` to the same state machine that serves the network. So it meets the same rules and rights.
//!
//! The [`Transfer`], and the [`Forwarder`] that addresses its messages, also serve `leveret move`.

mod backoff;
mod definition;
mod endpoint;
mod fanout;
mod forward;
mod local;
mod pump;
mod status;
mod supervisor;
mod transfer;
mod worker;

pub(crate) use definition::{Definition, without_logins};
pub(crate) use fanout::Fanout;
pub(crate) use forward::{CHANNEL, Edits, Forwarder, Route};
pub(crate) use pump::{Broken, pump};
pub(crate) use status::{State, Status};
pub(crate) use supervisor::Shovels;
pub(crate) use transfer::{Holdup, Transfer};
