//! A lock-free message dispatch engine.

#[cfg(feature = "server")]
mod amqp;
#[cfg(feature = "cli")]
mod cli;
mod dispatch;
mod engine;
mod error;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod message;
mod queue;
mod routing;
mod store;
mod sync;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command;
pub use error::{Error, ErrorKind};
pub use message::{Message, MessageBuilder, Table, Value};
