//! A lock-free message dispatch engine.

mod error;
mod message;
mod routing;
mod sync;

pub use error::{Error, ErrorKind};
pub use message::{Message, MessageBuilder, Table, Value};
