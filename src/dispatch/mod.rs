//! Runs one queue: its consumers, its direct path, and its turn.
//!
//! A message reaches a consumer's ring in one of two ways. While a plain queue has no backlog, its publisher
//! sends it there itself and waits for nobody (`direct`). Everything else happens in the queue's turn, in one
//! order: a caller that wins the turn does its own work and then a bounded amount of others', and one that
//! does not leaves a command (`hold`).
//!
//! The files import one another in one direction. From the top:
//!
//! | Files | Hold |
//! | --- | --- |
//! | `publish`, `questions`, `subscription`, `waits`, `attempts`, `pending`, `scan`, `recover`, `log_calls` | What callers can do with a queue |
//! | `slices` | Commands that take several holds |
//! | `hold` | One hold of the turn, and the effects of what is decided in it |
//! | `queue` | What all threads share of a queue |
//! | `dispatcher`, `forward`, `records`, `lifetime`, `watchers` | What the turn guards |
//! | `shared_log` | What takes the place of the backlog in a stream |
//! | `consumers`, `account`, `ledger`, `outstanding`, `single_active`, `fetches` | The dispatcher's parts |
//! | `direct`, `subscriber`, `window`, `group` and the rest | What those have in common |

mod account;
mod attempts;
mod bitmap;
mod chunks;
mod consumers;
mod deferred;
mod direct;
mod dispatcher;
mod fetches;
mod forward;
mod group;
mod hold;
mod ledger;
mod lifetime;
mod log_calls;
mod outstanding;
mod pending;
mod publish;
mod questions;
mod queue;
mod records;
mod recover;
mod scan;
mod services;
mod shared_log;
mod single_active;
mod slices;
mod stats;
mod subscriber;
mod subscription;
#[cfg(test)]
mod tests;
mod waits;
mod watchers;
mod window;

pub use account::SMALL_RING_SLOTS;
pub use chunks::Chunks;
pub use group::Group;
pub use pending::PendingSettlement;
pub use publish::{Reservation, Unsent};
pub use questions::{Answer, Depth, all_applied};
pub use queue::{Host, Queue, Targets};
pub use recover::{LateRows, Recovering};
pub use scan::{Move, Scan};
pub use services::Services;
pub use shared_log::{Outlets, Peek, SharedLog};
pub use stats::{ConsumerState, ConsumerStats, GroupStats, Stats, StreamStats, Totals};
pub use subscriber::{ConsumerSpec, End, Subscriber, SubscriberId};
pub use subscription::{Acker, Acks, Departure, Next, Subscription};
pub use window::SharedWindow;
