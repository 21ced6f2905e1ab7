//! A lock-free message dispatch engine.

#[cfg(feature = "server")]
mod amqp;
mod error;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod message;
mod routing;
mod store;
mod sync;

pub use error::{Error, ErrorKind};
pub use message::{Message, MessageBuilder, Table, Value};
