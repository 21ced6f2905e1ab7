//! The library's handles and builders. They translate, and leave every rule to the engine.
//!
//! Each handle, consumer and delivery has a share in the engine's [`Owner`](crate::engine::Owner), as its last
//! field, so the engine closes only after the rest has been given back. No user's code, and no
//! `Owner`, is ever passed into a queue's turn.
//!
//! A handle's `Place` says whether it leads to an engine in this process or to a remote one. A call that can wait
//! is written once, as a future, and its blocking form parks on that.

mod callback;
mod clock;
mod codec;
mod consumer;
mod consumer_builder;
mod deadline;
mod delivery;
mod delivery_calls;
mod engine;
mod exchange;
mod exchange_builder;
mod grant;
mod inspect;
mod iter;
mod job;
mod local_publish;
mod metrics;
mod place;
mod publish;
mod queue;
mod queue_builder;
mod queue_calls;
mod receipt;
mod remote_calls;
mod remote_transaction;
mod replies;
mod search;
mod select;
mod steering;
mod stream;
mod trace;
mod transaction;
mod typed;
mod wait;
mod worker;

use std::panic::{RefUnwindSafe, UnwindSafe};

pub use callback::CallbackConsumer;
pub use clock::ManualClock;
pub use codec::Codec;
#[cfg(feature = "serde")]
pub use codec::Json;
pub use consumer::Consumer;
pub use consumer_builder::{ConsumerBuilder, SharedPrefetch};
pub use delivery::Delivery;
pub use engine::{Engine, EngineBuilder};
pub use exchange::{Binding, Destination, Exchange};
pub use exchange_builder::{ExchangeBuilder, ExchangeKind};
pub use inspect::{ConsumerInfo, Counts, Peeked, Totals};
pub use iter::{IntoIter, Iter};
pub use job::Job;
pub use publish::Refused;
pub use queue::Queue;
pub use queue_builder::{QueueBuilder, Retry};
pub use receipt::Receipt;
pub use search::{Counted, Filter, Found, Match, Redriven};
pub use select::Select;
pub use steering::Ages;
pub use stream::{GroupInfo, Offset, StreamBuilder, StreamInfo, StreamQueue};
pub use trace::TraceContext;
pub use transaction::Transaction;
pub use typed::{TypedConsumer, TypedDelivery, TypedQueue};
pub use wait::Wait;
pub use worker::Worker;

/// No code of the user's runs while a handle's state is half changed, so a panic cannot leave it so.
macro_rules! unwind_safe {
    ($($handle:ty),*) => {$(
        impl UnwindSafe for $handle {}
        impl RefUnwindSafe for $handle {}
    )*};
}

unwind_safe!(
    Engine,
    Queue,
    Exchange,
    Consumer,
    CallbackConsumer,
    Delivery,
    Receipt,
    SharedPrefetch,
    ManualClock
);
impl<T> UnwindSafe for TypedQueue<T> {}
impl<T> RefUnwindSafe for TypedQueue<T> {}
