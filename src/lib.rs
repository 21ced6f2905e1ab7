//! A lock-free message dispatch engine.

#[cfg(feature = "server")]
mod amqp;
mod api;
#[cfg(feature = "cli")]
mod cli;
mod dispatch;
#[cfg(feature = "server")]
mod embedded;
mod engine;
mod error;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod message;
mod queue;
mod routing;
#[cfg(feature = "server")]
mod server;
mod store;
mod sync;

pub use api::{
    Binding, CallbackConsumer, Consumer, ConsumerBuilder, ConsumerInfo, Counts, Delivery, Destination,
    Engine, EngineBuilder, Exchange, ExchangeBuilder, ExchangeKind, ManualClock, Peeked, Queue, QueueBuilder,
    Receipt, Refused, Retry, SharedPrefetch, Transaction, Wait,
};
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command;
pub use error::{Error, ErrorKind};
pub use message::{Message, MessageBuilder, Table, Value};
pub use queue::{Overflow, RetryOn};
#[cfg(feature = "server")]
pub use {
    amqp::LivePrefetch,
    embedded::{Server, ServerBuilder},
};
