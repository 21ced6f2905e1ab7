//! Every `unsafe` block and hand-written atomic protocol of the crate.
//!
//! Each protocol states its rules at the top of its file, and names the loom models that check them.

#![allow(unsafe_code)]

mod activity;
mod biased;
mod cells;
mod compact;
mod contain;
mod fast_path;
mod futex;
mod join;
mod lock;
mod meter;
mod notices;
mod park;
mod prefetch;
mod primitives;
mod ready;
mod receipt;
mod ring;
mod round_robin;
mod sequence;
mod stack;
#[cfg(all(test, not(leveret_loom)))]
mod tests;
mod turn;
mod window;

pub use activity::Activity;
pub use biased::{BiasedArc, BiasedOwner};
pub use cells::{Counter, Generation, Latch, Snapshot};
pub(crate) use compact::{Compact, SharedValue, View};
pub use contain::contain;
pub use fast_path::FastPath;
pub(crate) use join::{append, overwrite, push_with};
pub use lock::lock;
pub use meter::{Gauge, Meter};
pub use notices::Notices;
pub use park::{Parker, block_on, park_until};
pub(crate) use prefetch::{prefetch, prefetch_all};
#[cfg(leveret_loom)]
pub use primitives::ALLOWS_STALE_LOADS;
pub(crate) use primitives::{Arc, Mutex, thread_local};
pub use ready::{ReadyList, Signal};
pub use receipt::{Pledge, Receipt, Share, Verdict};
pub use ring::{
    Front, LIGHT_BYTES, MAX_RING_SLOTS, MAX_UNSETTLED, MAX_UNSETTLED_BYTES, Measure, Reader, Sent,
    SharedRing, Then, Wakeups, Want, Writer, ring,
};
pub use round_robin::RoundRobin;
pub use sequence::Sequence;
pub use stack::{Chain, Stack};
pub use turn::{Gate, Held, Spares, Turn};
pub use window::Window;
