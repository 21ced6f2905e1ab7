//! Every `unsafe` block and hand-written atomic protocol of the crate.
//!
//! Each protocol states its rules at the top of its file, and names the loom models that check them.

#![allow(unsafe_code)]

mod bell;
mod cells;
mod compact;
mod contain;
mod credit;
mod join;
mod loan;
mod lock;
mod meter;
mod notices;
mod park;
mod prefetch;
mod primitives;
mod ready;
mod receipt;
mod ring;
mod stack;
#[cfg(all(test, not(leveret_loom)))]
mod tests;
mod turn;
mod window;

pub use bell::{Bell, Published};
pub use cells::{Counter, Generation, Latch, Snapshot};
pub(crate) use compact::{Compact, View};
pub use contain::contain;
pub use credit::{Credit, MAX_UNSETTLED, MAX_UNSETTLED_BYTES, Returned, Then, Want};
pub(crate) use join::append;
pub use loan::{Lender, Loan};
pub use lock::lock;
pub use meter::{Gauge, Meter};
pub use notices::Notices;
pub use park::{block_on, park_until};
pub(crate) use prefetch::prefetch;
pub(crate) use primitives::thread_local;
pub use ready::{ReadyList, Signal};
pub use receipt::{Pledge, Receipt, Share, Verdict};
pub use ring::{MAX_RING_SLOTS, Reader, Writer, ring};
pub use stack::{Chain, Stack};
pub use turn::{Held, Spares, Turn};
pub use window::Window;
