//! What the broker and its virtual hosts, queues and exchanges held and did: the last hour at steps of five
//! seconds, and the last day at steps of five minutes.
//!
//! The `sampler` fills it, and a request reads it through its `ranges`.

mod series;
mod table;

pub(super) use table::History;

/// The least time between two samples.
pub(super) const STEP_S: u64 = series::FINE_STEP_S;
