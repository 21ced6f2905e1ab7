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
