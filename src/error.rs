//! The one error type. Every room reports through it, and each door translates its kind.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

/// Why an operation failed. Match on [`kind`](Error::kind); the text is for people and may change.
///
/// ```
/// let engine = leveret::Engine::in_memory();
/// let jobs = match engine.find_queue("jobs") {
///     Err(error) if error.kind() == leveret::ErrorKind::NotFound => engine.queue("jobs").declare()?,
///     found => found?,
/// };
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Arc<Inner>);

struct Inner {
    kind: ErrorKind,
    text: String,
    source: Option<BoxError>,
}

/// It never changes once it is made, so a panic cannot leave it half changed.
impl RefUnwindSafe for Inner {}

/// Any error, as a [`Codec`](crate::Codec) gives it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The sort of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no queue, exchange, consumer, user or virtual host of that name.
    NotFound,
    /// A name, argument, setting or message is malformed or past a limit.
    InvalidInput,
    /// The request contradicts what exists: other settings under the same name, or a queue that is
    /// in use or not empty.
    Conflict,
    /// The login is wrong, a right is missing, or the name is reserved.
    AccessRefused,
    /// The queue belongs to one connection, or the data folder is open elsewhere.
    Locked,
    /// A consumer with that tag is running already.
    TagInUse,
    /// The queue is at its length limit and refuses more.
    QueueFull,
    /// The engine is at its memory or free-disk limit.
    ResourceLimit,
    /// Publishers have outrun the engine, and the call does not wait for it.
    WouldBlock,
    /// Nothing arrived in the time allowed.
    TimedOut,
    /// Somebody cancelled the consumer.
    Cancelled,
    /// The consumer held a delivery past its timeout, and what it held has gone to others.
    ConsumerTimedOut,
    /// A consumer's callback panicked.
    Panicked,
    /// The queue or exchange behind this handle was deleted.
    Deleted,
    /// The engine was closed, or the queue was closed to publishers.
    Closed,
    /// The consumer's queue is empty, and nothing more can come to it.
    Drained,
    /// The request is well formed, but Leveret does not do that; or the data is of a newer format.
    Unsupported,
    /// A file or socket operation failed, or the connection to a remote engine was lost.
    Io,
    /// Data that was known to be on disk is missing or altered.
    Damaged,
    /// Leveret itself is at fault: a queue stopped after a panic.
    Internal,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Error {
        Error(Arc::new(Inner { kind, text: text.into(), source: None }))
    }

    /// An error whose text is `attempt`, followed by that of its `source`.
    #[cold]
    pub(crate) fn caused_by(kind: ErrorKind, attempt: impl fmt::Display, source: BoxError) -> Error {
        Error(Arc::new(Inner { kind, text: format!("{attempt}: {source}"), source: Some(source) }))
    }

    #[cold]
    pub(crate) fn invalid(text: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidInput, text)
    }

    /// An operating-system failure, with what was being attempted: "cannot open data/manifest".
    #[cold]
    pub(crate) fn io(attempt: impl fmt::Display, cause: &std::io::Error) -> Error {
        let copy = match cause.raw_os_error() {
            Some(code) => std::io::Error::from_raw_os_error(code),
            None => std::io::Error::new(cause.kind(), cause.to_string()),
        };
        Error::caused_by(ErrorKind::Io, attempt, Box::new(copy))
    }

    /// The sort of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

/// The source is the `std::io::Error` of a failed system call, or a codec's own error.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&**self.0.source.as_ref()?)
    }
}
