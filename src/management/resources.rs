//! The broker's memory and disk, as the node, the metrics and the health checks report them.

use crate::engine::{Core, Health, Store, Usage};

/// `None` without a data folder.
pub(super) fn disk(core: &Core) -> Option<Usage> {
    core.services.store.as_ref().map(Store::usage)
}

pub(super) fn is_low_on_disk(core: &Core) -> bool {
    core.services.store.as_ref().is_some_and(|store| store.health() == Health::LowOnSpace)
}

/// Why the broker cannot do its work. An alarm is no such reason: consumers must still reach it.
pub(super) fn fault(core: &Core) -> Option<&'static str> {
    let has_stopped = core.services.store.as_ref().is_some_and(|store| store.health() == Health::Stopped);
    let closed = core.is_closed().then_some("the engine is closed");
    closed.or(has_stopped.then_some("the store has stopped after a disk error; the log says why"))
}
