//! What the rooms above the engine see of a queue: its handle, consumers, deliveries and statistics.
//!
//! The doors import these from here, and nothing from `dispatch`, `queue` or `store`. What is left out, such
//! as an entry's flags, is not theirs to use.

pub use crate::dispatch::{
    Answer, ConsumerSpec, ConsumerState, ConsumerStats, Depth, End, Got, Handle, Queue, Services,
    SharedWindow, Stats, Subscription, Targets, Totals, all_applied,
};
pub use crate::queue::{Arrival, Cause, Entry, Outcome, Overflow, RetryOn, Rules};
