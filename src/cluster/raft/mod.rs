//! What openraft is given, and how an engine's batches get into it.

pub(super) mod line;
pub(super) mod log;
pub(super) mod network;
pub(super) mod protocol;
pub(super) mod replica;
pub(super) mod stores;
pub(super) mod types;
