//! Bounds the memory of what is not a message, so that a client which leaks queues or channels is refused
//! before the process runs out. Like the memory itself, an allowance is shared by all engines of a process.
//!
//! Sizes are estimates, rounded up from what was measured. A check comes before each claim that can be
//! refused, so what a restart recovers always has room.

use super::memory;
use crate::error::{Error, ErrorKind};
use crate::sync::Counter;

/// For queues, exchanges and bindings, the virtual hosts that they are in, policies, and users with their rights.
pub static DECLARATIONS: Allowance = Allowance::new("users, policies, queues, exchanges and bindings", 3);
/// For AMQP's channels and consumers. It is apart, so that one can always connect to delete something.
#[cfg(feature = "server")]
pub static CLIENTS: Allowance = Allowance::new("channels and consumers", 1);
/// For the rings of AMQP's consumers. Past it, new consumers get small ones.
#[cfg(feature = "server")]
pub static RINGS: Allowance = Allowance::new("rings", 1);
/// For the frames that AMQP's sockets and channels hold back. Past it, reads are small, and a connection whose channels
/// hold any is not read.
#[cfg(feature = "server")]
pub static HELD_INPUT: Allowance = Allowance::new("held frames", 1);

/// A part of the memory that there is.
pub struct Allowance {
    holders: &'static str,
    tenths: u64,
    used_bytes: Counter,
}

/// What one thing takes of an allowance, until it is dropped.
pub struct Claim {
    allowance: &'static Allowance,
    bytes: u64,
}

impl Allowance {
    const fn new(holders: &'static str, tenths: u64) -> Allowance {
        Allowance { holders, tenths, used_bytes: Counter::new(0) }
    }

    /// Refuses once it is used up.
    pub fn check(&self) -> Result<(), Error> {
        self.check_after(0)
    }

    /// Whether any of it is left.
    pub fn has_room(&self) -> bool {
        self.used_bytes.get() < self.limit()
    }

    fn limit(&self) -> u64 {
        memory::available_bytes() / 10 * self.tenths
    }

    /// Refuses if it would be used up after a change of `change_bytes`.
    pub fn check_after(&self, change_bytes: isize) -> Result<(), Error> {
        let (holders, limit) = (self.holders, self.limit());
        if self.used_bytes.get().saturating_add_signed(change_bytes as i64) < limit {
            return Ok(());
        }
        let text =
            format!("{holders} take {limit} bytes of memory, which is the limit; remove some, or add memory");
        Err(Error::new(ErrorKind::ResourceLimit, text))
    }

    /// Takes `bytes`, whether or not there is room.
    pub fn claim(&'static self, bytes: usize) -> Claim {
        self.used_bytes.add(bytes as u64);
        Claim { allowance: self, bytes: bytes as u64 }
    }
}

impl Claim {
    /// How much it takes.
    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Claim").field(&self.bytes).finish()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.allowance.used_bytes.sub(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allowance_refuses_only_while_it_is_used_up() {
        static BURROWS: Allowance = Allowance::new("burrows", 1);
        let _most = BURROWS.claim((memory::available_bytes() / 10 - 1) as usize);
        assert!(BURROWS.check().is_ok());
        let rest = BURROWS.claim(1);
        assert_eq!(BURROWS.check().unwrap_err().kind(), ErrorKind::ResourceLimit);
        drop(rest);
        assert!(BURROWS.check().is_ok());
    }
}
