//! What the crate's own benchmarks, models and fuzz targets reach for. None of it is stable.

#[cfg(feature = "server")]
pub use crate::amqp::codec::{
    ContentHeader, Deliver, Frame, FrameError, FrameKind, Method, put_content, put_heartbeat,
};
#[cfg(feature = "cluster")]
pub use crate::cluster::rewrite_frame as rewrite_peer_frame;
#[cfg(feature = "management")]
pub use crate::management::{
    Broker, Management,
    definitions::{Report, import_file},
    guarded_routes,
};
pub use crate::message::TableBytes;
pub use crate::routing::{Bindings, Matching};
#[cfg(feature = "server")]
pub use crate::server::bind;
pub use crate::sync::{BiasedOwner, FastPath, Measure, ring};

/// The ways of reading and writing a field table, which have to agree with one another.
pub mod table {
    use crate::message::{Table, TableBytes, Value};

    /// Decodes all of the entries.
    pub fn decode(entries: &[u8]) -> Option<Table> {
        Table::decode(entries).ok()
    }

    /// Checks the entries in place.
    pub fn check(entries: &[u8]) -> bool {
        TableBytes(entries).check().is_ok()
    }

    /// Decodes the entry called `name` alone.
    pub fn get(entries: &[u8], name: &str) -> Option<Value> {
        TableBytes(entries).get(name)
    }

    /// Encodes the entries.
    pub fn encode(table: &Table) -> Vec<u8> {
        let mut out: Vec<u8> = Vec::new();
        table.encode(&mut out);
        out
    }
}

/// The store, and a simulated disk to open it on with `Store::open_on`.
pub mod store {
    pub use crate::store::{
        Batch, Bounds, Disk, DiskFile, FakeDisk, Health, Mark, Op, Opened, Options, Page, ROW_FLAG, Read,
        Recovered, Row, Span, Stepper, Store, Stored, SyncSite, Usage, Visitor, Volume,
    };
    pub use crate::sync::{Receipt, Share};
}

/// One connection's state machine, with no socket and no clock.
#[cfg(feature = "server")]
pub mod amqp {
    pub use crate::amqp::{Config, Connection};
    pub use crate::session::{Peer, Registry};
}

/// The engine below its doors, which can start on a simulated disk.
pub mod engine {
    pub use crate::dispatch::{Acker, Acks, ConsumerSpec, End, Group, Queue, Stats, Subscription};
    #[cfg(feature = "server")]
    pub use crate::engine::access::{Algorithm, Password, Permission, Right};
    pub use crate::engine::publish::{Transaction, catch_up, is_ahead};
    pub use crate::engine::search::{Purpose, Report, Search};
    pub use crate::engine::topology::{
        ApplyTo, Destination, Dialect, ExchangeSpec, Policy, QueueSpec, QueueType, Target, Tier, Vhost,
        VhostSpec,
    };
    pub use crate::engine::{Manual, Owner, Pattern, Settings, Threads};
    pub use crate::queue::{Arrival, Cause, Conditions, Entry, Field, Flag, Outcome};
    pub use crate::session::Publisher;
    pub use crate::sync::{Gauge, block_on};

    /// The public handle for an engine that was started here.
    pub fn handle_of(owner: Owner) -> crate::Engine {
        crate::Engine::with_owner(owner, crate::engine::DEFAULT_VHOST)
    }

    /// What lies behind a public handle.
    pub fn owner_of(engine: &crate::Engine) -> &Owner {
        engine.owner()
    }
}

/// What the loom models drive.
#[cfg(leveret_loom)]
pub mod concurrent {
    pub use crate::dispatch::*;
    pub use crate::engine::timers::Timers;
    pub use crate::queue::{Arrival, Cause, Clock, Entry, Flag, Outbound, Outcome, Overflow, Rules};
    pub use crate::sync::*;

    /// What an engine closes its queues with.
    pub fn closed() -> crate::Error {
        crate::Error::new(crate::ErrorKind::Closed, "the engine is closed")
    }
}
