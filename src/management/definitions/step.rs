//! One change that an import makes.

use super::read::Secret;
use crate::engine::access::Permission;
use crate::engine::limits::Limits;
use crate::engine::topology::{ExchangeSpec, Policy, QueueSpec, Target, Tier, VhostSpec};
use crate::message::Table;

pub(super) struct Step {
    pub(super) subject: Subject,
    pub(super) change: Change,
}

/// What an item of the file is about.
#[derive(Clone)]
pub(super) struct Subject {
    pub(super) noun: &'static str,
    pub(super) name: String,
    /// `None` for what belongs to the whole broker.
    pub(super) vhost: Option<String>,
}

pub(super) enum Change {
    /// The broker has it already, just as the file does.
    Nothing,
    /// With no secret, the user keeps the password.
    User {
        tags: Vec<String>,
        secret: Option<Secret>,
        limits: Limits,
    },
    Vhost(VhostSpec),
    Permission(Permission),
    TopicPermission {
        exchange: String,
        write: String,
        read: String,
    },
    /// Of the subject's virtual host, which keeps those that are not set here.
    Limits(Limits),
    /// A value in JSON.
    Global(String),
    Policy(Tier, Policy),
    Exchange(ExchangeSpec),
    Queue(QueueSpec),
    /// From the exchange that the subject names.
    Binding(Binding),
    Shovel {
        value: Table,
        author: Option<String>,
    },
}

pub(super) struct Binding {
    pub(super) to_queue: bool,
    pub(super) destination: String,
    pub(super) key: String,
    pub(super) arguments: Table,
}

impl Change {
    /// The memory of what has been compiled for it, which may be far more than that of its text.
    pub(super) fn weight(&self) -> usize {
        match self {
            Change::Permission(permission) => permission.weight(),
            Change::Policy(_, policy) => policy.weight() + policy.pattern.weight(),
            _ => 0,
        }
    }
}

impl Subject {
    pub(super) fn vhost(&self) -> &str {
        self.vhost.as_deref().unwrap_or_default()
    }
}

/// As reports name it: `queue 'jobs' in vhost '/'`.
impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} '{}'", self.noun, self.name)?;
        self.vhost.as_ref().map_or(Ok(()), |vhost| write!(f, " in vhost '{vhost}'"))
    }
}

impl Binding {
    pub(super) fn target(&self) -> Target<'_> {
        if self.to_queue {
            Target::Queue(&self.destination, None)
        } else {
            Target::Exchange(&self.destination)
        }
    }
}
