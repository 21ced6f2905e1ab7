//! When publishers must be held.

use std::fmt;

use super::Core;
use crate::error::{Error, ErrorKind};
use crate::store::Health;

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

impl Core {
    /// The alarm in force, if any.
    #[inline]
    pub fn alarm(&self) -> Option<Alarm> {
        if self.services.meter.is_over() {
            return Some(Alarm::Memory);
        }
        self.storage_alarm()
    }

    /// The alarm in force, leaving memory aside.
    #[inline]
    pub fn storage_alarm(&self) -> Option<Alarm> {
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
        let advice = match self {
            Alarm::Memory | Alarm::Disk => "consume or purge messages, or raise the limit",
            Alarm::Store => "mend the fault that the log names, and restart it",
        };
        Error::new(ErrorKind::ResourceLimit, format!("the engine is {self}: {advice}"))
    }
}
