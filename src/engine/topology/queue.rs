//! A queue's declaration: what it may ask for, when two are the same, and how it is stored.

use std::sync::{Arc, Mutex};

use super::arguments::Arguments;
use super::names::REPLY_TO;
use super::queue_type::QueueType;
use super::stream_arguments;
use crate::dispatch::Queue;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::events::{Actor, Event};
use crate::engine::record::{self, QUEUE, Record};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::queue::{Priorities, Rules};
use crate::store::Op;
use crate::sync::lock;

/// The memory of an empty queue.
pub(super) const QUEUE_BYTES: usize = 2560;
/// The memory of each priority that a queue has.
const PRIORITY_BYTES: usize = 256;

/// A connection's number, for its exclusive queues. The library and HTTP have none.
pub type Caller = Option<u64>;

/// What a declaration asks for.
#[derive(Clone, Debug, Default)]
pub struct QueueSpec {
    /// `None` takes a queue as it is, and makes a new one durable if the engine has a store.
    pub durable: Option<bool>,
    /// Whether it belongs to the caller's connection, and goes with it.
    pub exclusive: bool,
    /// Whether it goes with its last consumer.
    pub auto_delete: bool,
    /// The `x-` arguments, and any others.
    pub arguments: Table,
}

/// A queue with its declaration.
pub struct Declared {
    /// The queue.
    pub queue: Arc<Queue>,
    /// As it was declared. `durable` is `None` only where it could make no difference.
    pub spec: QueueSpec,
    /// The connection that an exclusive queue belongs to.
    pub owner: Caller,
    /// Its type.
    pub kind: QueueType,
    /// Who has asked for it to be deleted. Whichever thread holds its turn carries that out.
    deleter: Mutex<Option<Box<Actor>>>,
    _claim: Claim,
}

impl QueueSpec {
    /// Reads back what [`Declared::record`] wrote.
    pub(super) fn restore(definition: &Record) -> Result<QueueSpec, Error> {
        let (auto_delete, arguments) = (definition.flag("auto_delete")?, definition.table("arguments")?);
        Ok(QueueSpec { durable: Some(true), exclusive: false, auto_delete, arguments })
    }

    /// RabbitMQ's word for what keeps such a queue from being of any type but classic, if anything does.
    pub(super) fn needs_classic(&self, is_server_named: bool) -> Option<&'static str> {
        let properties = [
            (self.auto_delete, "auto-delete"),
            (self.exclusive, "exclusive-owner"),
            (is_server_named, "server-named"),
            (self.durable == Some(false), "non-durable"),
        ];
        properties.into_iter().find_map(|(holds, word)| holds.then_some(word))
    }
}

/// The rules of a queue of the type `kind` with these arguments.
pub(super) fn rules(arguments: &Arguments<'_>, kind: QueueType, auto_delete: bool) -> Result<Rules, Error> {
    match kind {
        QueueType::Stream => stream_arguments::rules(arguments),
        _ => arguments.rules(kind == QueueType::Quorum, auto_delete),
    }
}

impl Declared {
    pub(super) fn new(queue: Arc<Queue>, spec: QueueSpec, caller: Caller, kind: QueueType) -> Arc<Declared> {
        let priorities =
            if let Priorities::UpTo(max) = queue.rules().priorities { usize::from(max) } else { 0 };
        let bytes = QUEUE_BYTES + queue.name.len() + priorities * PRIORITY_BYTES + spec.arguments.weight();
        let owner = caller.filter(|_| spec.exclusive);
        Arc::new(Declared {
            queue,
            spec,
            owner,
            kind,
            deleter: Mutex::default(),
            _claim: DECLARATIONS.claim(bytes),
        })
    }

    /// Whether it was declared durable.
    pub fn is_durable(&self) -> bool {
        self.spec.durable.unwrap_or(false)
    }

    /// Whether the queue was deleted. It stays in the directory for a moment after that.
    #[inline]
    pub(super) fn is_deleted(&self) -> bool {
        self.queue.ended().is_some_and(|error| error.kind() == ErrorKind::Deleted)
    }

    /// Whether it is a channel's reply queue, which only publishers can find.
    pub(in crate::engine) fn is_hidden(&self) -> bool {
        self.queue.name.starts_with(REPLY_TO)
    }

    /// Refuses an exclusive queue of another connection.
    pub(super) fn check_caller(&self, caller: Caller) -> Result<(), Error> {
        if self.owner.is_none() || self.owner == caller { Ok(()) } else { Err(self.locked()) }
    }

    fn locked(&self) -> Error {
        let text = format!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on another \
             connection or the exclusive property value does not match that of the original declaration.",
            self.queue
        );
        Error::new(ErrorKind::Locked, text)
    }

    /// Refuses a declaration that asks for something else than this queue. `title` names it in the error.
    pub(super) fn check_same(&self, spec: &QueueSpec, kind: QueueType, title: &str) -> Result<(), Error> {
        let arguments = Arguments { table: &spec.arguments, owner: title };
        if spec.exclusive != self.spec.exclusive {
            return Err(self.locked());
        }
        // An exclusive queue outlives nothing, whatever it was declared as.
        if let (Some(received), Some(current), false) = (spec.durable, self.spec.durable, spec.exclusive) {
            arguments.check_same_flag("durable", received, current)?;
        }
        arguments.check_same_flag("auto_delete", spec.auto_delete, self.spec.auto_delete)?;
        let [received, current] = [kind, self.kind].map(|kind| Value::from(kind.as_str()));
        arguments.check_same("x-queue-type", Some(&received), Some(&current))?;
        arguments.check_same_queue(&self.spec.arguments)
    }

    pub(super) fn set_deleter(&self, actor: Option<Actor>) {
        *lock(&self.deleter) = actor.map(Box::new);
    }

    pub(super) fn deleter(&self) -> Option<Actor> {
        lock(&self.deleter).as_deref().cloned()
    }

    /// An event that describes it, unless it is hidden.
    pub(super) fn event(&self, kind: &'static str) -> Option<Event> {
        let describe = || {
            Event::new(kind)
                .named(&self.queue.name)
                .with("type", format!("rabbit_{}_queue", self.kind.as_str()))
                .with("durable", self.is_durable())
                .with("auto_delete", self.spec.auto_delete)
                .with("exclusive", self.spec.exclusive)
                .with("arguments", self.spec.arguments.clone())
                .routine_if(self.spec.exclusive)
        };
        (!self.is_hidden()).then(describe)
    }

    /// The record that defines it in the store.
    pub(super) fn record(&self, vhost: &str) -> Op {
        let fields = Table::new()
            .with("vhost", vhost)
            .with("name", &*self.queue.name)
            .with("auto_delete", self.spec.auto_delete)
            .with("arguments", record::nested(&self.spec.arguments));
        record::put(self.queue.id, QUEUE, &[], &self.kind.add_to(fields))
    }
}
