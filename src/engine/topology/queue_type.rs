//! The types of queue, and their names.

use crate::engine::record::Record;
use crate::error::Error;
use crate::message::Table;

/// What `x-queue-type` says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueType {
    /// Gives each message to one consumer.
    #[default]
    Classic,
    /// The same, with the defaults of RabbitMQ's quorum queues.
    Quorum,
    /// Keeps its messages, for every consumer to read.
    Stream,
}

impl QueueType {
    pub(super) const ALL: [QueueType; 3] = [QueueType::Classic, QueueType::Quorum, QueueType::Stream];

    /// RabbitMQ's word for it.
    pub fn as_str(self) -> &'static str {
        ["classic", "quorum", "stream"][self as usize]
    }

    /// The reverse of [`as_str`](QueueType::as_str).
    pub fn parse(word: &str) -> Option<QueueType> {
        QueueType::ALL.into_iter().find(|kind| kind.as_str() == word)
    }

    /// Adds it to the fields of a stored definition.
    pub(super) fn add_to(self, fields: Table) -> Table {
        let fields = fields.with("quorum", self == QueueType::Quorum);
        if self == QueueType::Stream { fields.with("stream", true) } else { fields }
    }

    /// Reads back what [`add_to`](QueueType::add_to) wrote.
    pub(super) fn restore(definition: &Record) -> Result<QueueType, Error> {
        Ok(match definition.flag("quorum")? {
            true => QueueType::Quorum,
            false if definition.flag("stream").unwrap_or(false) => QueueType::Stream,
            false => QueueType::Classic,
        })
    }
}
