//! Declaring, finding, purging and deleting a virtual host's queues.

use std::sync::Arc;

use super::Vhost;
use crate::dispatch::{Depth, Queue};
use crate::engine::events::{Actor, Event};
use crate::engine::topology::arguments::Arguments;
use crate::engine::topology::names::{check_name, check_not_reserved, new_reply_name};
use crate::engine::topology::queue::{self, Caller, Declared, QueueSpec};
use crate::engine::topology::queue_type::QueueType;
use crate::engine::{closed, detach, unique_name};
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::queue::Storage;
use crate::stream;

impl Vhost {
    /// The queue called `name`, whoever it belongs to.
    pub fn find_queue(&self, name: &str) -> Result<Arc<Declared>, Error> {
        self.directory.find_queue(name)
    }

    /// The queue called `name`, if `caller` may use it.
    pub fn queue(&self, name: &str, caller: Caller) -> Result<Arc<Declared>, Error> {
        self.directory.queue(name, caller)
    }

    /// The queues, by name.
    pub fn queues(&self) -> Vec<Arc<Declared>> {
        let mut all = self.directory.all_queues();
        all.retain(|declared| !(declared.is_hidden() || declared.is_deleted()));
        all.sort_unstable_by(|one, other| one.queue.name.cmp(&other.queue.name));
        all
    }

    /// Every queue whose counters are not yet in [`Vhost::past`], reply queues included, in no order.
    pub fn counted_queues(&self) -> Vec<Arc<Declared>> {
        self.directory.all_queues()
    }

    /// Makes a queue, or checks that the one of that name is the same. An empty name has one chosen.
    /// Returns the queue, its counts, and whether it is new.
    pub async fn declare_queue(
        &self,
        name: &str,
        spec: QueueSpec,
        caller: Caller,
    ) -> Result<(Arc<Declared>, Depth, bool), Error> {
        let chosen = name.is_empty().then(|| unique_name("amq.gen-"));
        loop {
            let (declared, is_new) = self.find_or_create_queue(
                chosen.as_deref().unwrap_or(name),
                chosen.is_some(),
                &spec,
                caller,
            )?;
            let depth = match declared.queue.touch().await {
                // It expired or was deleted just now.
                Err(error) if error.kind() == ErrorKind::Deleted => continue,
                other => other?,
            };
            self.shared.churn.declared.add(1);
            self.journal.sync_if(declared.queue.storage == Storage::Durable).await?;
            return Ok((declared, depth, is_new));
        }
    }

    fn find_or_create_queue(
        &self,
        name: &str,
        is_server_named: bool,
        spec: &QueueSpec,
        caller: Caller,
    ) -> Result<(Arc<Declared>, bool), Error> {
        check_name("queue", name)?;
        let title = self.title("queue", name);
        let arguments = Arguments { table: &spec.arguments, owner: &title };
        arguments.check()?;
        self.try_edit(|editor| {
            let existing = self.find_queue(name).ok();
            let by_default = existing.as_ref().map_or(self.durable_by_default(), |it| it.spec.durable);
            let spec = QueueSpec { durable: spec.durable.or(by_default), ..spec.clone() };
            let (unfit, usual) = (spec.needs_classic(is_server_named), self.spec.load().default_queue_type);
            let takes_usual = unfit.is_none() && existing.as_ref().is_none_or(|it| it.kind == usual);
            let kind =
                arguments.queue_type()?.unwrap_or(if takes_usual { usual } else { QueueType::Classic });
            queue::rules(&arguments, kind, spec.auto_delete)?;
            if let Some(existing) = existing {
                existing.check_caller(caller)?;
                return existing.check_same(&spec, kind, &title).map(|()| (existing, false));
            }
            if !is_server_named {
                check_not_reserved("queue", name)?;
            }
            arguments.check_declaration(kind)?;
            if let Some(property) = unfit.filter(|_| kind != QueueType::Classic) {
                return Err(Error::invalid(format!("invalid property '{property}' for {title}")));
            }
            editor.check_room_for_queue()?;
            self.check_queue_limit(editor, name)?;
            self.policies.check_name(name)?;
            let declared = self.new_queue(self.services.ids.add(1), name, spec, caller, kind)?;
            arguments.log_ineffective_of_queue(&declared.queue.rules());
            editor.create_queue(&declared);
            Ok((declared, true))
        })
    }

    pub(super) fn durable_by_default(&self) -> Option<bool> {
        self.services.store.as_ref().map(|_| true)
    }

    pub(super) fn new_queue(
        &self,
        id: u64,
        name: &str,
        spec: QueueSpec,
        caller: Caller,
        kind: QueueType,
    ) -> Result<Arc<Declared>, Error> {
        let rules = self.policies.rules_of(name, &spec, kind, &self.title("queue", name))?;
        let durable = spec.durable == Some(true) && !spec.exclusive;
        let queue = Queue::new(id, name.into(), durable, rules, &self.services, self.me.clone());
        if kind == QueueType::Stream {
            stream::make(&queue);
        }
        Ok(Declared::new(queue, spec, caller, kind))
    }

    /// Makes the hidden queue through which a channel of the connection `owner` gets direct replies.
    pub fn declare_reply_queue(&self, owner: u64) -> Result<Arc<Queue>, Error> {
        self.try_edit(|editor| {
            editor.check_room_for_queue()?;
            let spec = QueueSpec {
                durable: Some(false),
                exclusive: true,
                auto_delete: true,
                arguments: Table::new(),
            };
            let declared = self.new_queue(
                self.services.ids.add(1),
                &new_reply_name(),
                spec,
                Some(owner),
                QueueType::Classic,
            )?;
            editor.create_queue(&declared);
            Ok(Arc::clone(&declared.queue))
        })
    }

    /// Whether a channel is waiting for direct replies under `name`.
    pub fn has_reply_queue(&self, name: &str) -> bool {
        self.directory.with_queue(name, |declared| declared.is_hidden()).unwrap_or(false)
    }

    /// Deletes a queue, and returns how many messages waited in it. One that is not there had none.
    pub async fn delete_queue(
        &self,
        name: &str,
        caller: Caller,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<u64, Error> {
        match async { self.delete_incarnation(&self.queue(name, caller)?.queue, if_unused, if_empty).await }
            .await
        {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Deleted) => {
                self.journal.sync_if(true).await.map(|()| 0)
            }
            other => other,
        }
    }

    /// Deletes `queue`, and no later one of its name. Returns how many messages waited in it.
    pub async fn delete_incarnation(
        &self,
        queue: &Arc<Queue>,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<u64, Error> {
        let (listed, doomed) = (self.listed(queue), Arc::clone(queue));
        listed.iter().for_each(|declared| declared.set_deleter(Actor::current()));
        let deleted = detach(async move {
            let deleted = doomed.delete(if_unused, if_empty).await;
            listed.filter(|_| doomed.ended().is_none()).inspect(|declared| declared.set_deleter(None));
            deleted
        });
        let count = deleted.await.unwrap_or_else(|| Err(closed()))?;
        if let Some(unbound) = self.edit(|editor| editor.await_unbound(queue)) {
            let _ = unbound.await;
        }
        // Its last bindings may have taken auto-delete exchanges with them.
        self.journal.sync_if(queue.storage == Storage::Durable).await?;
        Ok(count)
    }

    /// Removes all messages of `queue` that are not out with a consumer, and returns how many that was.
    pub async fn purge(self: &Arc<Vhost>, queue: &Arc<Queue>) -> Result<u64, Error> {
        let (vhost, queue) = (Arc::clone(self), Arc::clone(queue));
        let event = Event::new("queue.purged").named(&queue.name);
        // Detached, so that a client cannot avoid the event by hanging up.
        let purged = detach(async move {
            let count = queue.purge().await?;
            vhost.record(event.with("messages", count.cast_signed()));
            Ok(count)
        });
        purged.await.unwrap_or_else(|| Err(closed()))
    }

    /// Stops or resumes the deliveries and gets of `queue`, and returns once that is on disk.
    pub async fn set_paused(self: &Arc<Vhost>, queue: &Arc<Queue>, is_paused: bool) -> Result<(), Error> {
        queue.check_not_stream("a pause")?;
        let event = Event::new(if is_paused { "queue.paused" } else { "queue.resumed" }).named(&queue.name);
        let (vhost, changed) = (Arc::clone(self), Arc::clone(queue));
        // Detached, as a purge is.
        let set = detach(async move {
            if changed.set_paused(is_paused).await? {
                vhost.record(event);
            }
            Ok(())
        });
        set.await.unwrap_or_else(|| Err(closed()))?;
        queue.sync_if_durable().await
    }

    fn listed(&self, queue: &Arc<Queue>) -> Option<Arc<Declared>> {
        self.directory.listed_queue(&queue.name).filter(|declared| declared.queue == *queue)
    }

    /// Deletes the exclusive queues of a connection that has gone, and returns a future for that being done.
    pub fn delete_owned(&self, owner: u64) -> impl Future<Output = ()> + use<> {
        Queue::discard_all(self.edit(|editor| editor.take_owned(owner)))
    }

    /// The dead-letter exchange that `queue` names, if there is no such exchange.
    pub fn missing_dead_letter_exchange(&self, queue: &Queue) -> Option<String> {
        let name = queue.rules().dead_letter_exchange.clone()?;
        self.directory.with_exchange(&name, |_| ()).is_none().then_some(name)
    }
}
