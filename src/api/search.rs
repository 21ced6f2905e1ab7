//! Finding, removing and redriving messages by condition.

use std::sync::Arc;
use std::time::Duration;

use super::place::{Place, Remote};
use super::{Exchange, Peeked, Queue};
use crate::engine::portable::{report_in, write_conditions};
use crate::engine::queues::{self, Conditions, Field, MessageState};
use crate::engine::search::{Purpose, Report, Search};
use crate::engine::topology::Vhost;
use crate::error::Error;
use crate::message::{Value, whole_ms};
use crate::remote::{Kind, Question};
use crate::sync::block_on;

/// Which messages [`Queue::find`], [`remove`](Queue::remove) and [`redrive`](Queue::redrive) mean. All of its
/// conditions must hold. A new one means every message that is ready or delayed.
///
/// ```
/// use leveret::{Engine, Filter, Message};
///
/// let jobs = Engine::in_memory().queue("jobs").declare()?;
/// for customer in ["ann", "bob", "ann"] {
///     jobs.publish(Message::builder("invoice").header("customer", customer).build()?)?;
/// }
///
/// let of_ann = Filter::new().header("customer", "ann");
/// assert_eq!(jobs.find(&of_ann, 10)?.matched, 2);
/// assert_eq!(jobs.remove(&of_ann)?, 2);
/// assert_eq!(jobs.counts()?.ready, 1);
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter(Conditions);

/// What [`Queue::find`] has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Found {
    /// How many messages matched.
    pub matched: u64,
    /// Copies of the first of them.
    pub messages: Vec<Match>,
    /// How many unacked messages were asked for and could not be looked at. A queue keeps no list of the transient
    /// messages that it has sent, unless one of its rules needs to.
    pub unacked_unseen: u64,
}

/// A copy of a message that matched.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Match {
    /// The message.
    pub peeked: Peeked,
    /// What it was doing.
    pub state: MessageState,
    /// The tag of the consumer that had it. One from [`Queue::get`] is unacked, and has none.
    pub consumer_tag: Option<String>,
}

/// What [`Queue::count_by`] has counted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counted {
    /// Each value with how many messages have it, the most common first. `None` stands for those without the field.
    pub values: Vec<(Option<Value>, u64)>,
    /// How many messages have another value: one of over 1 KiB, or past the first 10,000.
    pub other: u64,
}

/// What [`Queue::redrive`] has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "some messages may have stayed"]
pub struct Redriven {
    /// How many messages have left.
    pub moved: u64,
    /// How many of those their new queue has dropped as [duplicates](crate::QueueBuilder::deduplicate).
    pub duplicates: u64,
    /// Why some that matched have stayed, each reason with how many.
    pub stayed: Vec<(String, u64)>,
}

/// The queue that is searched. For an exchange, that is the one in which it holds what it delays.
type Searched<'a> = Place<(&'a Arc<Vhost>, Arc<queues::Queue>), &'a Remote>;

/// A [`Purpose`], for either kind of engine.
enum Task<'a> {
    Find(usize),
    CountBy(Field),
    Remove,
    Redrive(Option<Searched<'a>>),
}

impl Filter {
    /// Every message that is ready or delayed.
    pub fn new() -> Filter {
        Filter::default()
    }

    /// Looks at the messages in these states instead. Those that are unacked can only be found.
    pub fn states(mut self, states: impl IntoIterator<Item = MessageState>) -> Filter {
        self.0.states = states.into_iter().collect();
        self
    }

    /// Asks for this [`message_id`](crate::Message::message_id).
    pub fn message_id(self, id: impl Into<String>) -> Filter {
        self.equal(Field::MessageId, id.into())
    }

    /// Asks for this [`correlation_id`](crate::Message::correlation_id).
    pub fn correlation_id(self, id: impl Into<String>) -> Filter {
        self.equal(Field::CorrelationId, id.into())
    }

    /// Asks for this [`message_type`](crate::Message::message_type).
    pub fn message_type(self, name: impl Into<String>) -> Filter {
        self.equal(Field::Type, name.into())
    }

    /// Asks for this routing key.
    pub fn routing_key(self, key: impl Into<String>) -> Filter {
        self.equal(Field::RoutingKey, key.into())
    }

    /// Asks for a header with this value. Integers of any width are equal, but `1` and `"1"` are not.
    pub fn header(self, name: impl Into<String>, value: impl Into<Value>) -> Filter {
        self.equal(Field::Header(name.into()), value)
    }

    /// Asks for a dead letter that last died of `rejected`, `expired`, `maxlen` or `delivery_limit`.
    pub fn death_reason(self, reason: impl Into<String>) -> Filter {
        self.equal(Field::DeathReason, reason.into())
    }

    /// Asks for a dead letter that last died in the queue called `name`.
    pub fn death_queue(self, name: impl Into<String>) -> Filter {
        self.equal(Field::DeathQueue, name.into())
    }

    /// Asks for a body that contains these bytes.
    pub fn body_contains(mut self, part: impl AsRef<[u8]>) -> Filter {
        self.0.add_body_part(part.as_ref());
        self
    }

    /// Asks for a message that has been in the queue at least this long, as [`Queue::ages`] measures that.
    pub fn older_than(mut self, age: Duration) -> Filter {
        self.0.older_than_ms = Some(whole_ms(age).unsigned_abs());
        self
    }

    fn equal(mut self, field: Field, value: impl Into<Value>) -> Filter {
        self.0.fields.push((field, vec![value.into()]));
        self
    }

    async fn run(&self, within: &Searched<'_>, task: Task<'_>) -> Result<Report, Error> {
        match within {
            Place::Local((vhost, queue)) => {
                let purpose = task.into_purpose(vhost)?;
                Search::start((vhost, queue), self.0.clone(), purpose, false).await?.run(|_| ()).await
            }
            Place::Remote(remote) => report_in(&remote.ask(task.into_question(remote, &self.0)?).await?),
        }
    }

    async fn find(&self, within: Searched<'_>, limit: usize) -> Result<Found, Error> {
        let report = self.run(&within, Task::Find(limit)).await?;
        let name = match &within {
            Place::Local((_, queue)) => &queue.name,
            Place::Remote(remote) => &remote.target.name,
        };
        let messages = report.found.into_iter().map(|found| Match {
            peeked: Peeked::new(found.entry, name),
            state: found.state,
            consumer_tag: found.consumer_tag.as_deref().map(String::from),
        });
        Ok(Found {
            matched: report.matched,
            messages: messages.collect(),
            unacked_unseen: report.unacked_unseen,
        })
    }
}

fn elsewhere() -> Error {
    Error::invalid("a redrive cannot lead to another virtual host or engine")
}

impl Task<'_> {
    fn into_purpose(self, vhost: &Arc<Vhost>) -> Result<Purpose, Error> {
        Ok(match self {
            Task::Find(limit) => Purpose::Find { limit, count_by: None },
            Task::CountBy(field) => Purpose::Find { limit: 0, count_by: Some(field) },
            Task::Remove => Purpose::Remove,
            Task::Redrive(None) => Purpose::Redrive(None),
            Task::Redrive(Some(Place::Local((other, to)))) if Arc::ptr_eq(other, vhost) => {
                Purpose::Redrive(Some(to))
            }
            Task::Redrive(Some(_)) => return Err(elsewhere()),
        })
    }

    fn into_question(self, within: &Remote, conditions: &Conditions) -> Result<Question, Error> {
        let call = write_conditions(conditions).with("is_exchange", within.target.kind == Kind::Exchange);
        let question = match self {
            Task::Find(limit) => Question::new("find", call.with("limit", limit)),
            Task::CountBy(field) => Question::new("find", call.with("count_by", field.name())),
            Task::Remove => Question::new("remove", call).once_only(),
            Task::Redrive(None) => Question::new("redrive", call).once_only(),
            Task::Redrive(Some(Place::Remote(to))) if Arc::ptr_eq(&to.link, &within.link) => {
                Question::new("redrive", call.with("to", &*to.target.name)).once_only()
            }
            Task::Redrive(Some(_)) => return Err(elsewhere()),
        };
        Ok(question.search())
    }
}

/// These go through the whole queue, on the calling thread or a broker's, while it goes on delivering. They cover the messages that
/// are there at the call, and may miss one that changes its state meanwhile.
impl Queue {
    /// Counts the messages that match, and copies the first `limit` of them, or as many as come to 64 MiB. They are in
    /// the order of their priority and arrival, and delayed ones come last.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn find(&self, filter: &Filter, limit: usize) -> Result<Found, Error> {
        block_on(self.find_async(filter, limit))
    }

    /// [`find`](Queue::find), for a task.
    pub async fn find_async(&self, filter: &Filter, limit: usize) -> Result<Found, Error> {
        filter.find(self.searched()?, limit).await
    }

    /// Counts the messages that match by a field: `message_id`, `correlation_id`, `type`, `routing_key`,
    /// `headers.NAME`, `death.reason` or `death.queue`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such field.
    pub fn count_by(&self, filter: &Filter, field: &str) -> Result<Counted, Error> {
        block_on(self.count_by_async(filter, field))
    }

    /// [`count_by`](Queue::count_by), for a task.
    pub async fn count_by_async(&self, filter: &Filter, field: &str) -> Result<Counted, Error> {
        let report = filter.run(&self.searched()?, Task::CountBy(Field::parse(field)?)).await?;
        Ok(Counted { values: report.counts, other: report.counts_other })
    }

    /// Drops the messages that match, and returns how many that was once it is on disk. They are not dead-lettered.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the filter asks for unacked messages, and
    /// [`Io`](crate::ErrorKind::Io) if the change could not be written to disk.
    pub fn remove(&self, filter: &Filter) -> Result<u64, Error> {
        block_on(self.remove_async(filter))
    }

    /// [`remove`](Queue::remove), for a task.
    pub async fn remove_async(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(filter.run(&self.searched()?, Task::Remove).await?.taken)
    }

    /// Moves each dead letter that matches to the queue that it last died in, with its count of deliveries at zero.
    /// A crash leaves a persistent message in just one of the two queues. One whose queue is missing or full stays.
    ///
    /// # Errors
    ///
    /// As for [`remove`](Queue::remove).
    pub fn redrive(&self, filter: &Filter) -> Result<Redriven, Error> {
        block_on(self.redrive_async(filter))
    }

    /// [`redrive`](Queue::redrive), for a task.
    pub async fn redrive_async(&self, filter: &Filter) -> Result<Redriven, Error> {
        self.redrive_all(filter, None).await
    }

    /// Like [`redrive`](Queue::redrive), but moves any message that matches to `to`.
    ///
    /// # Errors
    ///
    /// As for [`remove`](Queue::remove), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is in
    /// another virtual host or engine.
    pub fn redrive_to(&self, filter: &Filter, to: &Queue) -> Result<Redriven, Error> {
        block_on(self.redrive_to_async(filter, to))
    }

    /// [`redrive_to`](Queue::redrive_to), for a task.
    pub async fn redrive_to_async(&self, filter: &Filter, to: &Queue) -> Result<Redriven, Error> {
        self.redrive_all(filter, Some(to.searched()?)).await
    }

    async fn redrive_all(&self, filter: &Filter, to: Option<Searched<'_>>) -> Result<Redriven, Error> {
        let Report { taken, duplicates, stayed, .. } =
            filter.run(&self.searched()?, Task::Redrive(to)).await?;
        Ok(Redriven { moved: taken, duplicates, stayed: stayed.into_iter().collect() })
    }

    fn searched(&self) -> Result<Searched<'_>, Error> {
        self.check_open()?;
        Ok(match &self.place {
            Place::Local(local) => Place::Local((&local.vhost, Arc::clone(&local.queue))),
            Place::Remote(remote) => Place::Remote(remote),
        })
    }
}

impl Exchange {
    fn searched(&self) -> Result<Searched<'_>, Error> {
        Ok(match &self.place {
            Place::Local(local) => Place::Local((&local.vhost, local.vhost.holding_queue(&local.exchange)?)),
            Place::Remote(remote) => Place::Remote(remote),
        })
    }

    /// Like [`Queue::find`], for what a [delaying](crate::ExchangeBuilder::delayed) exchange holds.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the exchange does not delay.
    pub fn find(&self, filter: &Filter, limit: usize) -> Result<Found, Error> {
        block_on(self.find_async(filter, limit))
    }

    /// [`find`](Exchange::find), for a task.
    pub async fn find_async(&self, filter: &Filter, limit: usize) -> Result<Found, Error> {
        filter.find(self.searched()?, limit).await
    }

    /// Like [`Queue::remove`], for what a [delaying](crate::ExchangeBuilder::delayed) exchange holds.
    ///
    /// # Errors
    ///
    /// As for [`find`](Exchange::find) and [`Queue::remove`].
    pub fn remove(&self, filter: &Filter) -> Result<u64, Error> {
        block_on(self.remove_async(filter))
    }

    /// [`remove`](Exchange::remove), for a task.
    pub async fn remove_async(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(filter.run(&self.searched()?, Task::Remove).await?.taken)
    }
}
