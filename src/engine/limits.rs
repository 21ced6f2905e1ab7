//! What an operator allows one virtual host or one user.

use crate::error::Error;
use crate::message::Table;

/// Something that can be limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Limit {
    /// Open connections.
    Connections,
    /// Queues, apart from those for direct replies.
    Queues,
    /// Open channels, over all connections.
    Channels,
}

/// A value for some of the limits. As on RabbitMQ, a negative one is kept, and limits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits([Option<i64>; Limit::ALL.len()]);

impl Limit {
    const ALL: [Limit; 3] = [Limit::Connections, Limit::Queues, Limit::Channels];
    /// Those that a virtual host can have.
    pub const OF_VHOST: [Limit; 2] = [Limit::Connections, Limit::Queues];
    /// Those that a user can have.
    pub const OF_USER: [Limit; 2] = [Limit::Connections, Limit::Channels];

    /// RabbitMQ's name for it.
    pub fn as_str(self) -> &'static str {
        ["max-connections", "max-queues", "max-channels"][self as usize]
    }

    /// The one of `known` that is called `name`.
    pub fn parse(name: &str, known: [Limit; 2]) -> Result<Limit, Error> {
        let [one, other] = known.map(Limit::as_str);
        let found = known.into_iter().find(|limit| limit.as_str() == name);
        found.ok_or_else(|| {
            Error::invalid(format!("'{name}' is not a limit here; those are {one} and {other}"))
        })
    }
}

impl Limits {
    /// The most that `limit` allows, unless that is any number.
    pub fn get(self, limit: Limit) -> Option<u64> {
        self.0[limit as usize]?.try_into().ok()
    }

    /// The same with `limit` set to `value`, or removed.
    #[must_use]
    pub fn with(mut self, limit: Limit, value: Option<i64>) -> Limits {
        self.0[limit as usize] = value;
        self
    }

    /// The same with all that `given` sets.
    #[must_use]
    pub fn updated(self, given: Limits) -> Limits {
        Limits(std::array::from_fn(|at| given.0[at].or(self.0[at])))
    }

    /// The limits that allow more here than in `other`.
    pub fn looser_than(self, other: Limits) -> impl Iterator<Item = Limit> {
        let most = |limits: Limits, limit| limits.get(limit).unwrap_or(u64::MAX);
        Limit::ALL.into_iter().filter(move |limit| most(self, *limit) > most(other, *limit))
    }

    /// Those that are set, by name.
    pub fn to_table(self) -> Table {
        Limit::ALL.into_iter().filter_map(|limit| Some((limit.as_str(), self.0[limit as usize]?))).collect()
    }

    /// The reverse of [`to_table`](Limits::to_table).
    pub(super) fn from_table(table: &Table) -> Limits {
        Limits(Limit::ALL.map(|limit| table.get(limit.as_str())?.as_i64()))
    }
}
