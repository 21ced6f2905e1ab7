//! What the clients know of each message, and what must follow from that.

use std::sync::{Mutex, PoisonError};

use crate::Result;

/// Confirmed or committed.
pub const PROMISED: u8 = 1;
/// Nacked or rolled back.
pub const REFUSED: u8 = 2;
pub const DELIVERED: u8 = 4;
/// A client has set out to ack it. The ack may have been cut off.
pub const ACK_SENT: u8 = 8;
/// The broker has answered something that came after the ack.
pub const ACK_TAKEN: u8 = 16;

/// A byte of flags for each message, by its id.
#[derive(Default)]
pub struct Ledger(Mutex<Vec<u8>>);

impl Ledger {
    fn with<T>(&self, act: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// A new message's id and body. The id says what all of the body is.
    pub fn issue(&self) -> (usize, Vec<u8>) {
        let id: usize = self.with(|flags| {
            flags.push(0);
            flags.len() - 1
        });
        (id, body(id))
    }

    pub fn mark(&self, id: usize, flag: u8) {
        self.with(|flags| flags[id] |= flag);
    }

    /// Checks a delivery, and returns its id.
    pub fn deliver(&self, received: &[u8]) -> Result<usize> {
        let id: usize = usize::from_be_bytes(*received.first_chunk().ok_or("a body is cut short")?);
        match self.with(|flags| flags.get(id).copied()) {
            Some(flags) if flags & ACK_TAKEN != 0 => {
                Err(format!("message {id} came again after its ack").into())
            }
            Some(_) if received == body(id) => {
                self.mark(id, DELIVERED);
                Ok(id)
            }
            _ => Err(format!("message {id} is not as it was published").into()),
        }
    }

    /// How many messages have all the flags of `set` and none of `clear`.
    pub fn count(&self, set: u8, clear: u8) -> usize {
        self.with(|flags| flags.iter().filter(|flags| **flags & (set | clear) == set).count())
    }
}

/// Most are small, and one in a thousand takes two frames.
fn body(id: usize) -> Vec<u8> {
    let mut random: fastrand::Rng = fastrand::Rng::with_seed(id as u64);
    let length: usize = match random.u32(..1000) {
        0 => 150_000,
        1..200 => random.usize(8..8000),
        _ => random.usize(8..200),
    };
    let mut body: Vec<u8> = vec![0; length];
    random.fill(&mut body);
    body[..size_of::<usize>()].copy_from_slice(&id.to_be_bytes());
    body
}
