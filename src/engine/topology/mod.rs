//! What exists: virtual hosts, and in each its queues, exchanges, bindings and policies.
//!
//! Readers see snapshots and never wait. Changes to one virtual host take its lock among themselves,
//! hand their records to the store under it, and never run a queue while they hold it.
//!
//! | Type | Its job |
//! | --- | --- |
//! | [`Vhosts`] | The virtual hosts of an engine |
//! | [`Vhost`] | The operations on one, each made from the parts below |
//! | `Editor` | One change under the lock, which keeps the next three in step |
//! | `Directory` | Queues and exchanges by name, for readers |
//! | `BindingIndex` | Bindings by their destination |
//! | `Journal` | Records for the store, and the wait for their sync |
//! | `Router` | From an exchange to queues |
//! | `Policies` | Which policy applies to a name |
//! | [`Declared`], [`Exchange`] | One queue or exchange, with its declaration |

mod arguments;
mod bindings;
mod consumer;
mod death;
mod directory;
mod editor;
mod exchange;
mod hashing;
mod ignored;
mod journal;
mod names;
mod policies;
mod policy;
mod queue;
mod queue_type;
mod route;
mod stream_arguments;
mod traffic;
mod upstream;
mod vhost;
mod vhosts;

pub use arguments::{nearest, unknown_queue_arguments};
pub use bindings::{Binding, Target};
pub use consumer::consumer_options;
pub use editor::Churn;
pub use exchange::{Destination, Exchange, ExchangeSpec};
pub use ignored::{ignored_exchange_arguments, ignored_queue_arguments};
pub(in crate::engine) use names::check_name;
pub use names::{REPLY_TO, check_not_default, is_direct_reply};
pub use policies::Tier;
pub use policy::{ApplyTo, Dialect, Policy};
pub use queue::{Caller, Declared, QueueSpec};
pub use queue_type::QueueType;
pub use route::Route;
pub use traffic::Traffic;
pub use upstream::Feeders;
pub use vhost::{Vhost, VhostSpec};
pub use vhosts::Vhosts;
