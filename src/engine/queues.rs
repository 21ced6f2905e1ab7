//! What the rooms above the engine see of a queue: the queue itself, its consumers, deliveries and statistics.
//!
//! The doors import these from here, and nothing from `stream`, `dispatch`, `queue` or `store`. What is left out, such
//! as an entry's flags, is not theirs to use.

pub use crate::dispatch::{
    Acker, Acks, Answer, Chunks, ConsumerSpec, ConsumerState, ConsumerStats, Depth, End, GroupStats, Next,
    Queue, Reservation, Services, SharedWindow, Stats, StreamStats, Subscription, Targets, Totals, Unsent,
    all_applied,
};
pub use crate::queue::{
    Arrival, Cause, Conditions, Entry, Field, Flag, MessageState, Outcome, Overflow, RetryOn, Rules, delay_ms,
};
pub use crate::stream::{OFFSET_HEADER, delete_group};
