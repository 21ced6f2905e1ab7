//! What the API writes, as types. The command line reads the same ones.
//!
//! Field names are those of the JSON, which are RabbitMQ's wherever it has the field. A field that an
//! answer lacks, as after `?columns=`, is read as its default.

/// Declares structs that are written and read as JSON objects.
macro_rules! objects {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        $item
    )*};
}

mod broker;
mod clients;
mod cluster;
mod definitions;
mod effects;
mod queues;
mod search;
mod shovels;
mod stats;

pub use broker::*;
pub use clients::*;
pub use cluster::*;
pub use definitions::*;
pub use effects::*;
pub use queues::*;
pub use search::*;
pub use shovels::*;
pub use stats::*;
