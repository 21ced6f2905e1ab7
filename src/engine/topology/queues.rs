//! The queue table: declaring, finding and forgetting queues.

use std::sync::{Arc, LazyLock};

use ahash::AHashSet;

use super::arguments::Arguments;
use super::bindings::Destination;
use super::{Caller, Index, Names, SHARDS, Vhost, check_name, check_not_reserved, exchanges};
use crate::dispatch::{Depth, Queue, all_applied};
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, QUEUE, Record};
use crate::engine::unique_name;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::queue::{Priorities, Rules, Storage};
use crate::store::Op;
use crate::sync::{Snapshot, lock};

/// The name that stands for a channel's own reply queue.
pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";
const MAX_QUEUES: usize = 1_000_000;
/// The memory of an empty queue, and of each priority that it has.
pub(super) const QUEUE_BYTES: usize = 2560;
const PRIORITY_BYTES: usize = 128;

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
    /// Whether it is of the quorum type.
    pub quorum: bool,
    _claim: Claim,
}

impl Declared {
    /// Whether it was declared durable.
    pub fn is_durable(&self) -> bool {
        self.spec.durable.unwrap_or(false)
    }

    fn is_gone(&self) -> bool {
        self.queue.ended().is_some_and(|error| error.kind() == ErrorKind::Deleted)
    }

    /// Whether it is a channel's reply queue, which only publishers can find.
    pub(super) fn is_hidden(&self) -> bool {
        self.queue.name.starts_with(REPLY_TO)
    }

    fn check_caller(&self, caller: Caller) -> Result<(), Error> {
        if self.owner.is_none() || self.owner == caller { Ok(()) } else { Err(self.locked()) }
    }

    fn locked(&self) -> Error {
        let text: String = format!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on another \
             connection or the exclusive property value does not match that of the original declaration.",
            self.queue
        );
        Error::new(ErrorKind::Locked, text)
    }
}

/// A name of the shape that clients expect of RabbitMQ: [`REPLY_TO`] and two pieces of base64, the second
/// of 16 bytes.
fn new_reply_name() -> String {
    format!("{REPLY_TO}.{}.{}A==", &unique_name("")[..20], &unique_name("")[..21])
}

/// Whether this is the address of a direct reply, whose requester may or may not still be there.
pub fn is_direct_reply(exchange: &[u8], key: &[u8]) -> bool {
    let pieces = key.strip_prefix(REPLY_TO.as_bytes()).and_then(|rest| rest.strip_prefix(b"."));
    exchange.is_empty() && pieces.is_some_and(|pieces| pieces.contains(&b'.') && pieces.ends_with(b"=="))
}

impl Vhost {
    fn shard(&self, name: &str) -> &Snapshot<Names<Declared>> {
        static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);
        &self.queues[HASHER.hash_one(name) as usize % SHARDS]
    }

    /// Calls `found` with the queue called `name`, hidden or not.
    #[inline]
    pub(super) fn with_queue(&self, name: &str, found: impl FnOnce(&Arc<Declared>)) {
        if let Some(declared) = self.shard(name).load().get(name).filter(|declared| !declared.is_gone()) {
            found(declared);
        }
    }

    /// The queue called `name`, whoever it belongs to.
    pub fn find_queue(&self, name: &str) -> Result<Arc<Declared>, Error> {
        let mut found: Option<Arc<Declared>> = None;
        self.with_queue(name, |declared| found = Some(Arc::clone(declared)));
        found
            .filter(|declared| !declared.is_hidden() && self.ended().is_none())
            .ok_or_else(|| self.not_found("queue", name))
    }

    /// The queue called `name`, if `caller` may use it.
    pub fn queue(&self, name: &str, caller: Caller) -> Result<Arc<Declared>, Error> {
        let declared: Arc<Declared> = self.find_queue(name)?;
        declared.check_caller(caller).map(|()| declared)
    }

    pub(super) fn all_queues(&self) -> Vec<Arc<Declared>> {
        self.queues.iter().flat_map(|shard| shard.load().values().cloned().collect::<Vec<_>>()).collect()
    }

    /// The queues, by name.
    pub fn queues(&self) -> Vec<Arc<Declared>> {
        let mut all: Vec<Arc<Declared>> = self.all_queues();
        all.retain(|declared| !(declared.is_hidden() || declared.is_gone()));
        all.sort_unstable_by(|one, other| one.queue.name.cmp(&other.queue.name));
        all
    }

    /// Makes a queue, or checks that the one of that name is the same. An empty name has one chosen.
    /// Returns the queue, its counts, and whether it is new.
    pub async fn declare_queue(
        &self,
        name: &str,
        spec: QueueSpec,
        caller: Caller,
    ) -> Result<(Arc<Declared>, Depth, bool), Error> {
        let chosen: Option<String> = name.is_empty().then(|| unique_name("amq.gen-"));
        loop {
            let (declared, is_new) =
                self.find_or_make(chosen.as_deref().unwrap_or(name), chosen.is_some(), &spec, caller)?;
            let depth: Depth = match declared.queue.touch().await {
                // It expired or was deleted just now.
                Err(error) if error.kind() == ErrorKind::Deleted => continue,
                other => other?,
            };
            self.churn.declared.add(1);
            self.sync_if(declared.queue.storage == Storage::Durable).await?;
            return Ok((declared, depth, is_new));
        }
    }

    fn find_or_make(
        &self,
        name: &str,
        is_chosen: bool,
        spec: &QueueSpec,
        caller: Caller,
    ) -> Result<(Arc<Declared>, bool), Error> {
        check_name("queue", name)?;
        let title: String = self.title("queue", name);
        let arguments: Arguments<'_> = Arguments { table: &spec.arguments, owner: &title };
        arguments.check()?;
        let mut index = self.change()?;
        let existing: Option<Arc<Declared>> = self.find_queue(name).ok();
        let has_store: bool = self.services.store.is_some();
        let durable: Option<bool> = spec
            .durable
            .or_else(|| existing.as_ref().map_or(has_store.then_some(true), |it| it.spec.durable));
        let can_be_quorum: bool =
            durable != Some(false) && !spec.exclusive && !spec.auto_delete && !is_chosen;
        let by_default = || {
            existing.as_ref().is_none_or(|it| it.quorum)
                && can_be_quorum
                && self.spec.load().quorum_by_default
        };
        let quorum: bool = arguments.is_quorum()?.unwrap_or_else(by_default);
        arguments.rules(quorum, spec.auto_delete)?;
        if let Some(existing) = existing {
            existing.check_caller(caller)?;
            if spec.exclusive != existing.spec.exclusive {
                return Err(existing.locked());
            }
            // An exclusive queue outlives nothing, whatever it was declared as.
            if let (Some(received), Some(current), false) = (durable, existing.spec.durable, spec.exclusive) {
                arguments.check_same_flag("durable", received, current)?;
            }
            arguments.check_same_flag("auto_delete", spec.auto_delete, existing.spec.auto_delete)?;
            let kind = |quorum: bool| Value::from(if quorum { "quorum" } else { "classic" });
            arguments.check_same("x-queue-type", Some(&kind(quorum)), Some(&kind(existing.quorum)))?;
            return arguments.check_same_queue(&existing.spec.arguments).map(|()| (existing, false));
        }
        if !is_chosen {
            check_not_reserved("queue", name)?;
        }
        arguments.check_declaration(quorum)?;
        if quorum && !can_be_quorum {
            let unfit = [
                (spec.auto_delete, "auto-delete"),
                (spec.exclusive, "exclusive-owner"),
                (is_chosen, "server-named"),
            ];
            let property: &str =
                unfit.iter().find(|(holds, _)| *holds).map_or("non-durable", |(_, word)| word);
            return Err(Error::invalid(format!("invalid property '{property}' for {title}")));
        }
        self.check_count(index.queue_count, MAX_QUEUES, "queues")?;
        DECLARATIONS.check()?;
        let spec: QueueSpec = QueueSpec { durable, ..spec.clone() };
        let declared: Arc<Declared> = self.new_queue(self.services.ids.add(1), name, spec, caller, quorum)?;
        arguments.log_ineffective_of_queue(&declared.queue.rules());
        // A deleted queue of that name may not have been forgotten yet.
        let stale: Option<Arc<Declared>> = self.shard(name).load().get(name).cloned();
        let orphans: Vec<Arc<Queue>> =
            stale.map(|stale| self.forget_queue(&mut index, &stale.queue)).unwrap_or_default();
        if declared.queue.storage == Storage::Durable {
            self.record(vec![
                Op::Create { scope: declared.queue.id, durable: true },
                self.queue_record(&declared),
            ]);
        }
        self.insert_queue(&mut index, &declared);
        drop(index);
        exchanges::discard(orphans);
        Ok((declared, true))
    }

    fn new_queue(
        &self,
        id: u64,
        name: &str,
        spec: QueueSpec,
        caller: Caller,
        quorum: bool,
    ) -> Result<Arc<Declared>, Error> {
        let rules: Rules = self.rules_of(name, &spec, quorum)?;
        let priorities: usize = if let Priorities::UpTo(max) = rules.priorities { max.into() } else { 0 };
        let _claim: Claim = DECLARATIONS
            .claim(QUEUE_BYTES + name.len() + priorities * PRIORITY_BYTES + spec.arguments.weight());
        let durable: bool = spec.durable == Some(true) && !spec.exclusive;
        let queue: Arc<Queue> = Queue::new(id, name.into(), durable, rules, &self.services, self.me.clone());
        Ok(Arc::new(Declared { queue, owner: caller.filter(|_| spec.exclusive), spec, quorum, _claim }))
    }

    fn insert_queue(&self, index: &mut Index, declared: &Arc<Declared>) {
        let name: &Arc<str> = &declared.queue.name;
        self.shard(name).edit(|names| names.insert_mut(Arc::clone(name), Arc::clone(declared)));
        index.queue_count += 1;
        self.churn.created.add(u64::from(!declared.is_hidden()));
        if let Some(owner) = declared.owner {
            index.owned.entry(owner).or_default().insert(Arc::clone(&declared.queue));
        }
        self.generation.advance();
    }

    fn queue_record(&self, declared: &Declared) -> Op {
        let fields: Table = Table::new()
            .with("vhost", &*self.name)
            .with("name", &*declared.queue.name)
            .with("auto_delete", declared.spec.auto_delete)
            .with("quorum", declared.quorum)
            .with("arguments", record::sealed(&declared.spec.arguments));
        record::put(declared.queue.id, QUEUE, &[], &fields)
    }

    /// Makes the hidden queue through which a channel gets direct replies.
    pub fn declare_reply_queue(&self, owner: u64) -> Result<Arc<Queue>, Error> {
        let mut index = self.change()?;
        self.check_count(index.queue_count, MAX_QUEUES, "queues")?;
        DECLARATIONS.check()?;
        let spec: QueueSpec =
            QueueSpec { durable: Some(false), exclusive: true, auto_delete: true, arguments: Table::new() };
        let name: String = new_reply_name();
        let declared: Arc<Declared> =
            self.new_queue(self.services.ids.add(1), &name, spec, Some(owner), false)?;
        self.insert_queue(&mut index, &declared);
        Ok(Arc::clone(&declared.queue))
    }

    /// Whether a channel is waiting for direct replies under `name`.
    pub fn has_reply_queue(&self, name: &str) -> bool {
        let mut found: bool = false;
        self.with_queue(name, |declared| found = declared.is_hidden());
        found
    }

    /// Deletes a queue, and returns how many messages waited in it. One that is not there had none.
    pub async fn delete_queue(
        &self,
        name: &str,
        caller: Caller,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<u64, Error> {
        let deleted: Result<u64, Error> =
            async { self.queue(name, caller)?.queue.delete(if_unused, if_empty).await }.await;
        match deleted {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Deleted) => Ok(0),
            other => other,
        }
    }

    /// Deletes the exclusive queues of a connection that has gone, and returns a future for that being done.
    pub fn delete_owned(&self, owner: u64) -> impl Future<Output = ()> + use<> {
        let owned: AHashSet<Arc<Queue>> = lock(&self.index).owned.remove(&owner).unwrap_or_default();
        owned.iter().for_each(Queue::discard);
        all_applied(owned.iter().map(Queue::catch_up).collect())
    }

    /// Takes a deleted queue out of the table, with its bindings. Returns what [`exchanges::discard`] needs.
    pub(super) fn forget_queue(&self, index: &mut Index, queue: &Arc<Queue>) -> Vec<Arc<Queue>> {
        let found: Option<Arc<Declared>> = self.shard(&queue.name).load().get(&queue.name).cloned();
        let Some(declared) = found.filter(|declared| declared.queue == *queue) else { return Vec::new() };
        self.shard(&queue.name).edit(|names| names.remove_mut(&queue.name));
        index.queue_count -= 1;
        self.churn.deleted.add(u64::from(!declared.is_hidden()));
        declared.owner.and_then(|owner| index.owned.get_mut(&owner)).map(|owned| owned.remove(queue));
        self.remove_destination(index, Destination::Queue(Arc::clone(queue)))
    }

    /// Returns `None` if a newer queue has the name.
    pub(in crate::engine) fn restore_queue(
        &self,
        id: u64,
        definition: &Record,
    ) -> Result<Option<Arc<Queue>>, Error> {
        let name: &str = definition.text("name")?;
        if self.find_queue(name).is_ok() {
            return Ok(None);
        }
        let (auto_delete, arguments) = (definition.flag("auto_delete")?, definition.table("arguments")?);
        let spec: QueueSpec = QueueSpec { durable: Some(true), exclusive: false, auto_delete, arguments };
        let declared: Arc<Declared> =
            self.new_queue(id, name, spec, None, definition.flag("quorum")?).map_err(record::damaged)?;
        self.insert_queue(&mut lock(&self.index), &declared);
        Ok(Some(Arc::clone(&declared.queue)))
    }

    /// Makes a queue around stored messages whose own definition is lost. It has a lane for any priority.
    pub(in crate::engine) fn adopt_messages(&self, id: u64) -> Result<Arc<Queue>, Error> {
        let spec: QueueSpec = QueueSpec {
            durable: Some(true),
            arguments: Table::new().with("x-max-priority", 255),
            ..QueueSpec::default()
        };
        let declared: Arc<Declared> = self.new_queue(id, &unique_name("salvaged-"), spec, None, false)?;
        self.record(vec![self.queue_record(&declared)]);
        self.insert_queue(&mut lock(&self.index), &declared);
        Ok(Arc::clone(&declared.queue))
    }
}
