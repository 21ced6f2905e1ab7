//! A lock-free message dispatch engine.

#[cfg(feature = "server")]
mod amqp;
<<<<<<< HEAD
#[cfg(feature = "cli")]
mod cli;
=======
mod dispatch;
mod engine;
>>>>>>> 422dba8 (Add the engine: topology, publishing, access, timers and recovery)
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
