//! A lock-free message dispatch engine: work queues for the threads and tasks of one process, which can
//! also be served to RabbitMQ's clients over AMQP 0-9-1.
//!
//! Unlike a channel, a queue keeps a message until a consumer acks it, shares work by how much each
//! consumer holds, and can outlive a restart.
//!
//! ```
//! use leveret::Engine;
//!
//! let engine = Engine::in_memory(); // or Engine::open("data")?
//! let jobs = engine.queue("jobs").declare()?;
//! let mut worker = jobs.consumer().prefetch(16).start()?;
//!
//! jobs.publish("resize 42.png")?;
//! let delivery = worker.recv()?;
//! assert_eq!(delivery.body(), b"resize 42.png");
//! delivery.ack(); // dropped unsettled, it would be requeued
//! # Ok::<(), leveret::Error>(())
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! | --- | --- |
//! | start, configure and close | [`Engine`], [`EngineBuilder`] |
//! | set limits, expiry, retries, order by key and deduplication | [`QueueBuilder`] |
//! | publish | [`Queue::publish`], [`Queue::publish_confirmed`], [`Message::builder`] |
//! | route to many queues | [`Exchange`] |
//! | consume, on a thread or in a task | [`Consumer`], [`CallbackConsumer`], [`Delivery`] |
//! | run typed background jobs | [`TypedQueue`], [`Worker`], [`Job`] |
//! | build a pipeline | [`Message::from_value`], [`Queue::publish_timeout`], [`Select`], [`Queue::request`] |
//! | use a broker or a cluster in place of an engine in this process | `Engine::connect` |
//! | keep messages for every consumer to read and replay | [`StreamQueue`] |
//! | publish and ack all or nothing | [`Transaction`] |
//! | share fairly, limit the rate, pause | [`QueueBuilder::fair_by_header`], [`QueueBuilder::max_delivery_rate`], [`Queue::pause`] |
//! | find, remove and redrive messages | [`Filter`] |
//! | test delays and expiry without sleeping | [`ManualClock`] |
//!
//! # Threads and async
//!
//! Messages are dispatched on the threads that publish and settle them. Publishing a transient message to a
//! queue with no backlog and no rules such as a TTL, receiving it and acking it are lock-free: a thread that stops halfway
//! holds up no other. Everything else goes through the queue's *turn*, a combining lock, where a thread that
//! is descheduled delays that queue.
//!
//! No async runtime is needed, and any will do. These never park a thread: methods named `*_async`,
//! `publish_confirmed` and awaiting its [`Receipt`], a [`Consumer`] as a stream, and settling a [`Delivery`].
//! Methods named `try_*` never wait for room or for a new message, only for work that the queue has in hand.
//! Other calls, such as declaring, may park for a moment, for a sync of the disk or for a broker's answer. In a
//! task, use their `*_async` forms, which give the same errors.
//!
//! # Features
//!
//! With `default-features = false` the crate is the engine and its store alone.
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `server` | The AMQP server, with one user |
//! | `serde` | Typed messages as JSON |
//! | `client` | `Engine::connect` |
//! | `tls` | `server`, and TLS for it and for the client, with rustls |
//! | `management` | `server`, `serde` and `client`; the HTTP API, the metrics and the web console; and with those, more users, definitions and shovels |
//! | `cli` | All of those, and the `leveret` command |
//! | `cluster`, the default | The same, with a command that can run as a node of a cluster |
//!
//! The only types of other crates in the API are [`Bytes`] of `bytes` 1 and [`Stream`] of `futures-core` 0.3, which
//! are re-exported, and with its feature the traits of `serde` 1.
//!
//! `internals` is for the crate's own benchmarks, models and fuzz targets, and is not part of the stable API.

// The lower rooms have parts that only the upper ones call. The full build is the one that finds dead code.
#![cfg_attr(
    not(feature = "cluster"),
    expect(unused, reason = "some of the doors onto the engine are left out")
)]

/// Makes `cargo test` run the README's example.
#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(any(feature = "client", feature = "server"))]
mod amqp;
mod api;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "client")]
mod client;
#[cfg(feature = "cluster")]
mod cluster;
mod dispatch;
#[cfg(feature = "server")]
mod embedded;
mod engine;
mod error;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
#[cfg(feature = "management")]
mod management;
mod message;
#[cfg(feature = "cli")]
mod oauth;
mod queue;
mod remote;
mod routing;
#[cfg(feature = "server")]
mod server;
mod session;
#[cfg(feature = "management")]
mod shovel;
mod store;
mod stream;
mod sync;
#[cfg(any(feature = "client", feature = "tls"))]
mod text_file;

#[cfg(feature = "serde")]
pub use api::Json;
pub use api::{
    Ages, Binding, CallbackConsumer, Codec, Consumer, ConsumerBuilder, ConsumerInfo, Counted, Counts,
    Delivery, Destination, Engine, EngineBuilder, Exchange, ExchangeBuilder, ExchangeKind, Filter, Found,
    IntoIter, Iter, Job, ManualClock, Match, Peeked, Queue, QueueBuilder, Receipt, Redriven, Refused, Retry,
    Select, SharedPrefetch, Totals, TraceContext, Transaction, TypedConsumer, TypedDelivery, TypedQueue,
    Wait, Worker,
};
pub use api::{GroupInfo, Offset, StreamBuilder, StreamInfo, StreamQueue};
#[doc(no_inline)]
pub use bytes::Bytes;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command;
pub use engine::queues::{MessageState, Overflow, RetryOn};
pub use error::{BoxError, Error, ErrorKind};
#[doc(no_inline)]
pub use futures_core::Stream;
pub use message::{Message, MessageBuilder, Table, Value};
#[cfg(feature = "tls")]
pub use server::tls::{Tls, TlsBuilder};
#[cfg(feature = "server")]
pub use {
    amqp::LivePrefetch,
    embedded::{Server, ServerBuilder},
};
