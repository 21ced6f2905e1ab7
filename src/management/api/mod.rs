//! The handlers under `/api`, a file for each sort of thing.

pub(super) mod bindings;
pub(super) mod connections;
pub(super) mod definitions;
pub(super) mod exchanges;
pub(super) mod health;
pub(super) mod messages;
pub(super) mod overview;
pub(super) mod policies;
pub(super) mod queues;
pub(super) mod unsupported;
pub(super) mod users;
pub(super) mod vhosts;
