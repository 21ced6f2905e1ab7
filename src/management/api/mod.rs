//! The handlers under `/api`, a file for each sort of thing.

pub(super) mod auth;
pub(super) mod backup;
pub(super) mod bindings;
pub(super) mod cluster;
pub(super) mod connections;
pub(super) mod consumers;
pub(super) mod events;
pub(super) mod exchanges;
pub(super) mod export;
pub(super) mod feature_flags;
pub(super) mod fetch;
pub(super) mod health;
pub(super) mod import;
pub(super) mod nodes;
pub(super) mod overview;
pub(super) mod policies;
pub(super) mod properties;
pub(super) mod publish;
pub(super) mod queues;
pub(super) mod shovels;
pub(super) mod unsupported;
pub(super) mod users;
pub(super) mod vhosts;
