//! The broker's memory and disk, as the node, the metrics and the health checks report them.

use crate::engine::{Core, Health, Store, Usage};
use crate::error::ErrorKind;

/// `None` without a data folder.
pub(super) fn disk(core: &Core) -> Option<Usage> {
    core.services.store.as_ref().map(Store::usage)
}

pub(super) fn is_low_on_disk(core: &Core) -> bool {
    core.services.store.as_ref().is_some_and(|store| store.health() == Health::LowOnSpace)
}

/// Why the broker cannot do its work. An alarm is no such reason: consumers must still reach it.
pub(super) fn fault(core: &Core) -> Option<&'static str> {
    let stopped = core.services.store.as_ref().and_then(Store::fault).map(|fault| match fault.kind() {
        ErrorKind::Damaged => "the store has stopped at a damaged file; the log names it",
        _ => "the store has stopped after a disk error; the log says why",
    });
    core.is_closed().then_some("the engine is closed").or(stopped)
}
