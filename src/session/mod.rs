//! What every door needs between its protocol and the engine.
//!
//! The [`Publisher`] makes all checks of a publish, for the library, AMQP and HTTP alike. A `Session` is
//! the state of one connection to a virtual host, whatever protocol it speaks: its user's rights, its
//! publishes, consumers and unsettled deliveries, and giving all of that back at the end.

#[cfg(feature = "server")]
mod connection;
pub mod holdings;
mod publisher;

#[cfg(feature = "server")]
pub use connection::*;
pub use publisher::Publisher;

use crate::dispatch::Acker;
use crate::queue::{Entry, Flag, Outcome};

/// Acks a delivery as it is handed to a consumer that sends no acks of its own.
#[inline(always)]
pub fn auto_ack(acker: &Acker, entry: &Entry) {
    // It spent no credit, so only a queue that tracks it has to hear of it.
    if entry.is(Flag::Tracked) {
        acker.settle([entry.clone()], Outcome::Ack, None);
    }
}
