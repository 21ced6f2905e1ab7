//! When publishers must be held, and how those who hold them hear of a change.

use std::fmt;
use std::sync::Mutex;
use std::task::Waker;

use super::{Core, lock};
use crate::error::{Error, ErrorKind};
use crate::store::Health;
use crate::sync::{Generation, Published, Snapshot};

/// Why publishers are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// Messages take more memory than they may.
    Memory,
    /// Too little of the disk is free.
    Disk,
    /// The store has stopped, and has as much in memory as it may of what it will never write.
    Store,
}

/// Says that an alarm, a right or a virtual host may have changed. Listeners look for themselves.
#[derive(Default)]
pub struct Notices {
    posted: Generation,
    listeners: Snapshot<Vec<Waker>>,
    changing: Mutex<()>,
}

impl Core {
    /// The alarm in force, if any.
    #[inline]
    pub fn alarm(&self) -> Option<Alarm> {
        if self.services.meter.is_over() {
            return Some(Alarm::Memory);
        }
        match self.services.store.as_ref()?.health() {
            Health::Good => None,
            Health::LowOnSpace => Some(Alarm::Disk),
            Health::Stopped => self.services.is_store_behind().then_some(Alarm::Store),
        }
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Alarm::Memory => "low on memory",
            Alarm::Disk => "low on disk",
            Alarm::Store => "unable to write to its disk",
        })
    }
}

impl Alarm {
    /// For a publisher that cannot be held.
    pub fn to_error(self) -> Error {
        let advice: &str = match self {
            Alarm::Memory | Alarm::Disk => "consume or purge messages, or raise the limit",
            Alarm::Store => "mend the fault that the log names, and restart it",
        };
        Error::new(ErrorKind::ResourceLimit, format!("the engine is {self}: {advice}"))
    }
}

impl Notices {
    /// How many there have been.
    #[cfg(feature = "internals")]
    pub fn count(&self) -> u64 {
        self.posted.get()
    }

    /// Has `waker` woken at each notice. It may be woken in a queue's turn.
    pub fn listen(&self, waker: &Waker) {
        let _changing = lock(&self.changing);
        self.listeners.edit(|listeners| listeners.push(waker.clone()));
        // As with a bell: either the listener sees the next count, or its poster sees the listener.
        Published::now();
    }

    /// Undoes [`listen`](Notices::listen).
    pub fn unlisten(&self, waker: &Waker) {
        let _changing = lock(&self.changing);
        self.listeners.edit(|listeners| listeners.retain(|other| other.data() != waker.data()));
    }

    /// Posts one.
    pub fn post(&self) {
        self.posted.advance();
        Published::now();
        self.listeners.load().iter().for_each(Waker::wake_by_ref);
    }
}
