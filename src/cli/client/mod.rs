//! What the commands talk to a broker with: the AMQP [client](crate::client), and an [`Api`] for its HTTP port.

mod answers;
mod http;

pub(super) use answers::{items, typed};
pub(super) use http::{Api, segment};

pub(super) use crate::client::*;
