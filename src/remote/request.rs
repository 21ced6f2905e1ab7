//! What the handles ask of the driver.

use std::sync::Arc;

use super::feed::Feed;
use super::target::{Kind, Target};
use crate::engine::portable::encoded;
use crate::engine::queues::Outcome;
use crate::engine::topology::{ExchangeSpec, QueueSpec};
use crate::error::Error;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Message, Table};

/// Arguments have to fit in one frame, beside a few names that take up to this.
const NAME_BYTES: usize = 2 << 10;

/// A message and where it goes.
#[derive(Clone)]
pub struct Publish {
    /// The queue, or the exchange.
    pub target: Arc<Target>,
    /// The routing key, if `target` is an exchange.
    pub key: Box<str>,
    /// The message.
    pub message: Message,
}

/// A binding and its two ends.
#[derive(Clone, PartialEq, Eq)]
pub struct Binding {
    /// The exchange that it leads from.
    pub source: Arc<str>,
    /// What it leads to.
    pub destination: (Kind, Arc<str>),
    /// Its key or pattern.
    pub key: String,
    /// Its arguments.
    pub arguments: Table,
}

/// A transaction.
#[derive(Default)]
pub struct Commit {
    /// The one [source](super::Settler::source) of all its deliveries, if it has any.
    pub source: Option<u64>,
    /// The number of each delivery, and how it ends.
    pub settlements: Vec<(u64, Outcome)>,
    /// Its messages.
    pub publishes: Vec<Publish>,
}

/// One of Leveret's calls for the library that is about a queue or an exchange.
pub struct Question {
    /// The name of the call.
    pub verb: &'static str,
    pub(super) arguments: Table,
    pub(super) is_search: bool,
    pub(super) is_once_only: bool,
}

/// Something that the broker answers. It goes out once the publishes before it have been confirmed.
pub enum Request {
    /// Declares the queue of that name. The spec says whether it is durable.
    DeclareQueue(Arc<str>, QueueSpec),
    /// Changes the arguments of the queue of that name, if there is one.
    UpdateQueue(Arc<str>, QueueSpec),
    /// Declares the exchange of that name. The spec says whether it is durable.
    DeclareExchange(Arc<str>, ExchangeSpec),
    /// Fails unless there is an exchange of that name.
    FindExchange(Arc<str>),
    /// Adds a binding.
    Bind(Binding),
    /// Takes a binding out.
    Unbind(Binding),
    /// Deletes a queue, and gives the `count` of the messages that waited in it.
    DeleteQueue { name: Arc<str>, if_unused: bool, if_empty: bool },
    /// Deletes an exchange.
    DeleteExchange { name: Arc<str>, if_unused: bool },
    /// Purges the queue of that name, and gives the `count` of the messages that this removed.
    Purge(Arc<str>),
    /// Gives a [`Description`](super::Description) of the queue of that name.
    Describe(Arc<str>),
    /// Puts a question about the queue or exchange of that name.
    Ask(Arc<str>, Question),
    /// Fetches a message from the queue of that name.
    Get(Arc<str>),
    /// Starts a consumer.
    Subscribe(Arc<Feed>),
    /// Cancels a consumer.
    Cancel(Arc<Feed>),
    /// Does nothing but go to the broker and back, behind the deliveries of a consumer.
    Ping(Arc<Feed>),
    /// Extends the timeout of the delivery numbered `seq`.
    Extend { source: u64, seq: u64, time_ms: u64 },
    /// Has a crash count against the delivery numbered `seq`. Gives whether it `has_attempt` left.
    RecordAttempt { source: u64, seq: u64 },
    /// Commits a transaction.
    Commit(Commit),
}

impl Question {
    /// One that is quickly answered, and may be asked twice.
    pub fn new(verb: &'static str, arguments: Table) -> Question {
        Question { verb, arguments, is_search: false, is_once_only: false }
    }

    /// Says that it may take long. It then holds up only other searches.
    pub fn search(self) -> Question {
        Question { is_search: true, ..self }
    }

    /// Says that it must not be sent again if it may have taken effect.
    pub fn once_only(self) -> Question {
        Question { is_once_only: true, ..self }
    }
}

impl Request {
    /// Refuses what AMQP cannot say in frames of `frame_max` bytes. The broker would close the connection for it.
    pub(super) fn check(&self, frame_max: usize) -> Result<(), Error> {
        let check_arguments = |arguments: &Table| check_arguments(arguments, frame_max - NAME_BYTES);
        match self {
            Request::DeclareQueue(name, QueueSpec { arguments, .. })
            | Request::UpdateQueue(name, QueueSpec { arguments, .. })
            | Request::DeclareExchange(name, ExchangeSpec { arguments, .. })
            | Request::Ask(name, Question { arguments, .. }) => {
                check_name(name).and_then(|()| check_arguments(arguments))
            }
            Request::FindExchange(name) | Request::Describe(name) => check_name(name),
            Request::Bind(binding) | Request::Unbind(binding) => {
                check_key(&binding.key).and_then(|()| check_arguments(&binding.arguments))
            }
            Request::Subscribe(feed) => check_arguments(&feed.spec.arguments),
            _ => Ok(()),
        }
    }

    /// Whether it is asked only for its answer, so that it need not be sent once nobody waits for that.
    pub(super) fn is_only_a_look(&self) -> bool {
        match self {
            Request::FindExchange(_) | Request::Describe(_) | Request::Get(_) | Request::Ping(_) => true,
            Request::Ask(_, question) => question.is_search && !question.is_once_only,
            _ => false,
        }
    }
}

pub(super) fn check_key(key: &str) -> Result<(), Error> {
    match key.len() {
        0..=MAX_SHORT_BYTES => Ok(()),
        length => Err(Error::invalid(format!("a name or key has {length} bytes; the limit is 255"))),
    }
}

/// Brokers drop line breaks from a name, but not from a routing key, which would then miss its queue.
fn check_name(name: &str) -> Result<(), Error> {
    if name.contains(['\r', '\n']) {
        return Err(Error::invalid("the name of a remote queue or exchange cannot have a line break"));
    }
    check_key(name)
}

fn check_arguments(arguments: &Table, max_bytes: usize) -> Result<(), Error> {
    arguments.check().map_err(|cause| Error::invalid(format!("invalid arguments: {cause}")))?;
    match encoded(arguments).len() {
        bytes if bytes <= max_bytes => Ok(()),
        bytes => Err(Error::invalid(format!("arguments take {bytes} bytes; the limit is {max_bytes}"))),
    }
}
