//! The lock-free ring that carries deliveries to one consumer, with the consumer's prefetch credit.
//!
//! A ring that claims a slot and then writes it is not lock-free: a producer that stops in between keeps
//! the slot and the credit, and at a prefetch of 1 that is all there is. So a producer here writes first
//! and commits last. It writes into a *lane*, a buffer that it has to itself for the moment, and then one
//! exchange on the ring's *commit word* both spends the credit and publishes the values.
//!
//! 1. The commit word counts the values sent. A value's *ticket* is that count before it.
//! 2. The word also names the lane that committed last. Whoever is about to replace another lane's name
//!    first records in that lane how far it had come. So every committed value can be found.
//! 3. A producer writes a slot only if the ticket is less than `capacity` past what the reader has taken.
//!    Every lane has that many slots, so none overruns.
//! 4. The [`Reader`] takes tickets in order, and looks only at lanes that have committed past its own.
//! 5. Any thread can [`send`](Ring::send), through a lane that it borrows. The one [`Writer`], which moves
//!    with the queue's turn, has a lane of its own. It cannot take a decision back, so it first sets
//!    `RESERVED` in the word, which makes every other commit fail.
//! 6. Nothing is committed once the word is `CLOSED`.
//!
//! Models: `a_ring_hands_over_every_value_once_and_in_order`, `two_senders_and_the_writer_share_a_ring`,
//! `a_ring_drops_what_is_left_once_whichever_end_goes_last`, `a_sender_that_stops_before_its_commit_holds_up_nobody`.

mod bell;
mod credit;
mod lane;
mod reader;
mod send;
mod shared;
mod slots;
#[cfg(all(test, not(leveret_loom)))]
mod tests;
mod writer;

pub use credit::{MAX_UNSETTLED, MAX_UNSETTLED_BYTES, Then, Want};
pub use lane::Measure;
pub use reader::{Front, Reader};
pub use send::Sent;
pub use shared::LIGHT_BYTES;
use shared::Ring;
pub use slots::MAX_RING_SLOTS;
pub use writer::{Wakeups, Writer};

use super::Signal;
use super::primitives::Arc;

/// A ring that any thread can hold.
pub type SharedRing<T> = Arc<Ring<T>>;

/// A ring for `capacity` values, brought within 1 and [`MAX_RING_SLOTS`], with no limit on credit so far.
/// Every commit raises `signal`, if there is one. Otherwise the reader can [`listen`](Reader::listen).
pub fn ring<T: Measure>(capacity: u32, signal: Option<Signal>) -> (Writer<T>, Reader<T>) {
    let ring = Arc::new(Ring::new(capacity.clamp(1, slots::CHUNK_ENDS[2]), signal));
    (Writer::new(Arc::clone(&ring)), Reader::new(ring))
}
