//! What lies behind a handle: an engine in this process, or a link to one in another.

use std::sync::Arc;

use crate::engine::topology::{self, Vhost};
use crate::engine::{Owner, Threads, queues};
use crate::error::Error;
use crate::remote::{Link, Target, unsupported};

/// One thing in its two forms.
#[derive(Clone)]
pub(super) enum Place<L, R> {
    Local(L),
    Remote(R),
}

/// A queue in this process.
#[derive(Clone)]
pub(super) struct LocalQueue {
    pub(super) queue: Arc<queues::Queue>,
    pub(super) vhost: Arc<Vhost>,
    pub(super) owner: Arc<Owner>,
}

/// An exchange in this process.
#[derive(Clone)]
pub(super) struct LocalExchange {
    pub(super) exchange: Arc<topology::Exchange>,
    pub(super) vhost: Arc<Vhost>,
    pub(super) owner: Arc<Owner>,
}

/// A queue or an exchange in another process.
#[derive(Clone)]
pub(super) struct Remote {
    pub(super) target: Arc<Target>,
    pub(super) link: Arc<Link>,
}

pub(super) type EnginePlace = Place<Arc<Owner>, Arc<Link>>;
pub(super) type QueuePlace = Place<LocalQueue, Remote>;
pub(super) type ExchangePlace = Place<LocalExchange, Remote>;

impl<L, R> Place<L, R> {
    /// For a `call` that a remote engine does not have.
    pub(super) fn local(&self, call: &str) -> Result<&L, Error> {
        match self {
            Place::Local(local) => Ok(local),
            Place::Remote(_) => Err(unsupported(call)),
        }
    }
}

impl QueuePlace {
    pub(super) fn local_queue(
        queue: &Arc<queues::Queue>,
        vhost: &Arc<Vhost>,
        owner: &Arc<Owner>,
    ) -> QueuePlace {
        Place::Local(LocalQueue {
            queue: Arc::clone(queue),
            vhost: Arc::clone(vhost),
            owner: Arc::clone(owner),
        })
    }

    pub(super) fn name(&self) -> &Arc<str> {
        match self {
            Place::Local(local) => &local.queue.name,
            Place::Remote(remote) => &remote.target.name,
        }
    }

    pub(super) fn host(&self) -> Host {
        match self {
            Place::Local(local) => Place::Local((Arc::clone(&local.vhost), Arc::clone(&local.owner))),
            Place::Remote(remote) => Place::Remote(Arc::clone(&remote.link)),
        }
    }
}

impl ExchangePlace {
    pub(super) fn local_exchange(
        exchange: Arc<topology::Exchange>,
        vhost: &Arc<Vhost>,
        owner: &Arc<Owner>,
    ) -> ExchangePlace {
        Place::Local(LocalExchange { exchange, vhost: Arc::clone(vhost), owner: Arc::clone(owner) })
    }

    pub(super) fn host(&self) -> Host {
        match self {
            Place::Local(local) => Place::Local((Arc::clone(&local.vhost), Arc::clone(&local.owner))),
            Place::Remote(remote) => Place::Remote(Arc::clone(&remote.link)),
        }
    }
}

/// A virtual host.
pub(super) type Host = Place<(Arc<Vhost>, Arc<Owner>), Arc<Link>>;

impl Host {
    pub(super) fn name(&self) -> &Arc<str> {
        match self {
            Place::Local((vhost, _)) => &vhost.name,
            Place::Remote(link) => &link.vhost,
        }
    }

    pub(super) fn engine(&self) -> EnginePlace {
        match self {
            Place::Local((_, owner)) => Place::Local(Arc::clone(owner)),
            Place::Remote(link) => Place::Remote(Arc::clone(link)),
        }
    }
}

impl EnginePlace {
    pub(super) fn threads(&self) -> &Threads {
        match self {
            Place::Local(owner) => &owner.threads,
            Place::Remote(link) => &link.threads,
        }
    }

    pub(super) fn is_same(&self, other: &EnginePlace) -> bool {
        match (self, other) {
            (Place::Local(one), Place::Local(other)) => Arc::ptr_eq(one, other),
            (Place::Remote(one), Place::Remote(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}
