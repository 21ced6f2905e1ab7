//! Three or five nodes that replicate one store through openraft, and run one engine on their leader.
//! `docs/cluster.md` has the design.
//!
//! | Part | Its job |
//! | --- | --- |
//! | `raft` | What openraft is given: a log, a state machine and a network, and the line that an engine's batches wait in |
//! | `node` | One node's life: meeting the others, following, leading, healing and changing the membership |
//! | `net` | Sockets, TLS and threads: the peers' port, and the relay for clients |
//! | `machine` | The seam between a node and the world, which the simulation fills with fakes |
//! | `detach` | The way back from a node's folder to a single broker's |

mod detach;
mod machine;
mod member;
mod net;
mod node;
mod raft;
#[cfg(test)]
mod tests;

pub use detach::detach;
pub use machine::{Client, Service, Serving, Stream};
pub use member::Member;
pub use net::{Cluster, MIN_SECRET_BYTES, Reached};
pub use node::{Leader, MemberReport, Report, Role, Settings};
#[cfg(feature = "internals")]
pub use raft::protocol::rewrite_frame;
