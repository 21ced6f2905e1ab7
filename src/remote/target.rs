//! What is known of a remote queue or exchange.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, ErrorKind};
use crate::sync::Latch;

/// Whether a [`Target`] is a queue or an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A queue.
    Queue,
    /// An exchange.
    Exchange,
}

/// One incarnation of a queue or an exchange, as far as this process can tell. All handles on it share this.
pub struct Target {
    /// What it is.
    pub kind: Kind,
    /// Its name.
    pub name: Arc<str>,
    /// Set for a queue that counts how often its messages come back.
    pub counts_returns: Latch<()>,
    /// Set for a queue that is known to be a stream.
    pub is_stream: Latch<()>,
    /// Set once it is known to refuse messages when it is full.
    pub(super) can_refuse: Latch<()>,
    /// Set once the broker has taken a message for it, which shows that the user may publish there.
    pub(super) is_proven: Latch<()>,
    deleted: Latch<Error>,
}

impl Target {
    pub(super) fn new(kind: Kind, name: &str) -> Target {
        let (counts_returns, is_stream, can_refuse, is_proven, deleted) = Default::default();
        Target { kind, name: name.into(), counts_returns, is_stream, can_refuse, is_proven, deleted }
    }

    /// Fails if it is known to have been deleted.
    pub fn check_alive(&self) -> Result<(), Error> {
        self.deleted.get().cloned().map_or(Ok(()), Err)
    }

    /// Notes that it has gone, and returns the error that its handles give from now on.
    pub fn mark_deleted(&self) -> Error {
        let error = Error::new(ErrorKind::Deleted, format!("{self} was deleted"));
        self.deleted.set(error.clone());
        error
    }

    /// `error`, unless that says that the broker does not know this target, which was then deleted.
    pub fn explain(&self, error: Error) -> Error {
        let is_missing = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Deleted)
            && error.to_string().contains(&self.to_string());
        if is_missing { self.mark_deleted() } else { error }
    }

    /// Whether a publisher has to wait for the broker's verdict.
    pub fn needs_verdict(&self) -> bool {
        self.can_refuse.get().is_some() || self.is_proven.get().is_none()
    }
}

/// As brokers name it: `queue 'jobs'`.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} '{}'", if self.kind == Kind::Queue { "queue" } else { "exchange" }, self.name)
    }
}
