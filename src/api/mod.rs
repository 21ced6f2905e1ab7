//! The library's handles and builders. They translate, and leave every rule to the engine.
//!
//! Each handle, consumer and delivery has a share in the engine's [`Owner`](crate::engine::Owner), as its last
//! field, so the engine closes only after the rest has been given back. No user's code, and no
//! `Owner`, is ever passed into a queue's turn.

mod callback;
mod clock;
mod consumer;
mod consumer_builder;
mod delivery;
mod engine;
mod exchange;
mod exchange_builder;
mod inspect;
mod publish;
mod queue;
mod queue_builder;
mod receipt;
mod search;
mod steering;
mod transaction;

pub use callback::CallbackConsumer;
pub use clock::ManualClock;
pub use consumer::{Consumer, Wait};
pub use consumer_builder::{ConsumerBuilder, SharedPrefetch};
pub use delivery::Delivery;
pub use engine::{Engine, EngineBuilder};
pub use exchange::{Binding, Destination, Exchange};
pub use exchange_builder::{ExchangeBuilder, ExchangeKind};
pub use inspect::{ConsumerInfo, Counts, Peeked};
pub use publish::Refused;
pub use queue::Queue;
pub use queue_builder::{QueueBuilder, Retry};
pub use receipt::Receipt;
pub use search::{Counted, Filter, Found, Match, Redriven};
pub use steering::Ages;
pub use transaction::Transaction;
