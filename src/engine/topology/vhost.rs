//! One virtual host, and the operations on its queues, exchanges, bindings and policies.

use std::sync::{Arc, Mutex, Weak};

use super::arguments::Arguments;
use super::bindings::{Binding, Inbound, Target};
use super::death;
use super::directory::Directory;
use super::editor::{self, Churn, Editor, Indexes};
use super::exchange::{Destination, Exchange, ExchangeSpec};
use super::journal::Journal;
use super::names::{check_name, check_not_default, check_not_reserved, new_reply_name};
use super::policies::{self, MAX_POLICIES, Policies};
use super::policy::Policy;
use super::queue::{Caller, Declared, QueueSpec};
use super::route::Router;
use super::traffic::{PastTraffic, Traffic};
use crate::dispatch::{Depth, Host, Queue, Services, Targets, all_applied};
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, Entries, POLICY, Record};
use crate::engine::timers::Timers;
use crate::engine::unique_name;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Message, Table};
use crate::queue::{Outbound, Rules, Storage};
use crate::sync::Snapshot;

/// The memory of a virtual host without its exchanges.
const VHOST_BYTES: usize = 4096;
/// What every virtual host has. The one with no name sends to the queue that the routing key names.
const STANDARD_EXCHANGES: [(&str, &str); 6] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
];

/// A virtual host's description and defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VhostSpec {
    /// Free text, for people to read.
    pub description: String,
    /// Free labels, for people to read.
    pub tags: Vec<String>,
    /// Whether a durable queue that names no type is a quorum queue.
    pub quorum_by_default: bool,
}

/// One virtual host.
pub struct Vhost {
    /// Its scope in the store.
    pub id: u64,
    /// Its name.
    pub name: Arc<str>,
    /// What its queues share with all others.
    pub services: Arc<Services>,
    /// What its deleted queues and exchanges did.
    pub past: PastTraffic,
    spec: Snapshot<VhostSpec>,
    directory: Directory,
    policies: Policies,
    journal: Journal,
    indexes: Mutex<Indexes>,
    timers: Arc<Timers>,
    churn: Arc<Churn>,
    /// What its queues call back to.
    me: Weak<Vhost>,
    _claim: Claim,
}

impl Vhost {
    pub(super) fn new(
        id: u64,
        name: &str,
        spec: VhostSpec,
        services: &Arc<Services>,
        timers: &Arc<Timers>,
        churn: &Arc<Churn>,
    ) -> Arc<Vhost> {
        let name = Arc::from(name);
        Arc::new_cyclic(|me| Vhost {
            id,
            directory: Directory::new(&name),
            name,
            services: Arc::clone(services),
            past: PastTraffic::default(),
            spec: Snapshot::new(spec),
            policies: Policies::default(),
            journal: Journal::new(services),
            indexes: Mutex::default(),
            timers: Arc::clone(timers),
            churn: Arc::clone(churn),
            me: Weak::clone(me),
            _claim: DECLARATIONS.claim(VHOST_BYTES),
        })
    }

    /// Its description and defaults.
    pub fn spec(&self) -> Arc<VhostSpec> {
        Arc::clone(&self.spec.load())
    }

    pub(super) fn set_spec(&self, spec: VhostSpec) {
        self.spec.store(spec);
    }

    /// What finds the queues of a message.
    #[inline]
    pub fn router(&self) -> Router<'_> {
        Router(&self.directory)
    }

    /// While this stays the same, so does every route that does not depend on headers.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.directory.generation()
    }

    /// Why it takes no more changes, if it was deleted or the engine closed.
    #[inline]
    pub fn ended(&self) -> Option<&Error> {
        self.directory.ended()
    }

    /// `queue 'jobs' in vhost '/'`, and the like.
    pub fn title(&self, noun: &str, name: &str) -> String {
        self.directory.title(noun, name)
    }

    /// Stops further changes, and returns every queue, those of delaying exchanges and for replies included.
    pub(super) fn end(&self, why: Error) -> Vec<Arc<Queue>> {
        self.edit(|editor| {
            editor.end(why);
            let holding = self.exchanges().into_iter().filter_map(|exchange| exchange.holding.clone());
            self.directory.all_queues().iter().map(|it| Arc::clone(&it.queue)).chain(holding).collect()
        })
    }

    /// All that it ever did. Its queues must have stopped.
    pub(super) fn final_traffic(&self) -> Traffic {
        let sum = PastTraffic::default();
        sum.add(&self.past.get());
        self.counted_queues().iter().for_each(|declared| sum.add_queue(&declared.queue));
        self.exchanges().iter().for_each(|exchange| sum.add_exchange(exchange));
        sum.get()
    }

    /// Runs `change` under the lock.
    fn edit<T>(&self, change: impl FnOnce(&mut Editor<'_>) -> T) -> T {
        editor::edit(&self.indexes, &self.directory, &self.journal, &self.churn, &self.past, change)
    }

    /// Runs `change` under the lock, unless the virtual host has ended.
    fn try_edit<T>(&self, change: impl FnOnce(&mut Editor<'_>) -> Result<T, Error>) -> Result<T, Error> {
        self.edit(|editor| self.ended().cloned().map_or_else(|| change(editor), Err))
    }
}

/// Queues.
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
            self.churn.declared.add(1);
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
            let unfit = spec.unfit_for_quorum(is_server_named);
            let quorum = arguments.is_quorum()?.unwrap_or_else(|| {
                self.spec.load().quorum_by_default
                    && unfit.is_none()
                    && existing.as_ref().is_none_or(|it| it.quorum)
            });
            arguments.rules(quorum, spec.auto_delete)?;
            if let Some(existing) = existing {
                existing.check_caller(caller)?;
                return existing.check_same(&spec, quorum, &title).map(|()| (existing, false));
            }
            if !is_server_named {
                check_not_reserved("queue", name)?;
            }
            arguments.check_declaration(quorum)?;
            if let Some(property) = unfit.filter(|_| quorum) {
                return Err(Error::invalid(format!("invalid property '{property}' for {title}")));
            }
            editor.check_room_for_queue()?;
            self.policies.check_name(name)?;
            let declared = self.new_queue(self.services.ids.add(1), name, spec, caller, quorum)?;
            arguments.log_ineffective_of_queue(&declared.queue.rules());
            editor.create_queue(&declared);
            Ok((declared, true))
        })
    }

    fn durable_by_default(&self) -> Option<bool> {
        self.services.store.as_ref().map(|_| true)
    }

    fn new_queue(
        &self,
        id: u64,
        name: &str,
        spec: QueueSpec,
        caller: Caller,
        quorum: bool,
    ) -> Result<Arc<Declared>, Error> {
        let rules = self.policies.rules_of(name, &spec, quorum, &self.title("queue", name))?;
        let durable = spec.durable == Some(true) && !spec.exclusive;
        let queue = Queue::new(id, name.into(), durable, rules, &self.services, self.me.clone());
        Ok(Declared::new(queue, spec, caller, quorum))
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
            let declared =
                self.new_queue(self.services.ids.add(1), &new_reply_name(), spec, Some(owner), false)?;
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
        match async { self.queue(name, caller)?.queue.delete(if_unused, if_empty).await }.await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Deleted) => Ok(0),
            other => other,
        }
    }

    /// Deletes the exclusive queues of a connection that has gone, and returns a future for that being done.
    pub fn delete_owned(&self, owner: u64) -> impl Future<Output = ()> + use<> {
        let owned = self.edit(|editor| editor.take_owned(owner));
        owned.iter().for_each(Queue::discard);
        all_applied(owned.iter().map(Queue::catch_up).collect())
    }

    /// The dead-letter exchange that `queue` names, if there is no such exchange.
    pub fn missing_dead_letter_exchange(&self, queue: &Queue) -> Option<String> {
        let name = queue.rules().dead_letter_exchange.clone()?;
        self.directory.with_exchange(&name, |_| ()).is_none().then_some(name)
    }
}

/// Exchanges and bindings.
impl Vhost {
    /// The exchange called `name`.
    pub fn exchange(&self, name: &str) -> Result<Arc<Exchange>, Error> {
        self.directory.exchange(name)
    }

    /// The exchanges, by name.
    pub fn exchanges(&self) -> Vec<Arc<Exchange>> {
        self.directory.exchanges()
    }

    /// Fails if `exchange` was deleted, or this virtual host has ended.
    #[inline]
    pub fn check_alive(&self, exchange: &Exchange) -> Result<(), Error> {
        if exchange.is_deleted() {
            let text = format!("{} was deleted", self.title("exchange", &exchange.name));
            return Err(Error::new(ErrorKind::Deleted, text));
        }
        self.ended().cloned().map_or(Ok(()), Err)
    }

    /// Makes an exchange, or checks that the one of that name is the same. Returns it, and whether it is new.
    pub async fn declare_exchange(
        &self,
        name: &str,
        spec: ExchangeSpec,
    ) -> Result<(Arc<Exchange>, bool), Error> {
        check_not_default(name)?;
        check_name("exchange", name)?;
        let title = self.title("exchange", name);
        Arguments { table: &spec.arguments, owner: &title }.check()?;
        spec.matching(&title)?;
        let (exchange, is_new) = self.try_edit(|editor| {
            if let Ok(existing) = self.exchange(name) {
                return existing.check_same(&spec, &title).map(|()| (existing, false));
            }
            check_not_reserved("exchange", name)?;
            editor.check_room_for_exchange()?;
            self.policies.check_name(name)?;
            spec.log_ineffective(&title);
            let spec = ExchangeSpec { durable: spec.durable.or(self.durable_by_default()), ..spec };
            let exchange = self.new_exchange(self.services.ids.add(1), name, spec)?;
            editor.create_exchange(&exchange);
            Ok((exchange, true))
        })?;
        self.journal.sync_if(exchange.is_durable()).await.map(|()| (exchange, is_new))
    }

    fn new_exchange(&self, id: u64, name: &str, spec: ExchangeSpec) -> Result<Arc<Exchange>, Error> {
        let (durable, rules) = (spec.durable == Some(true), Rules { forwards: true, ..Rules::default() });
        let new_holding = || Queue::new(id, name.into(), durable, rules, &self.services, self.me.clone());
        let exchange = Exchange::new(id, name, spec, &self.title("exchange", name), new_holding)?;
        exchange.set_alternate(self.policies.alternate_of(&exchange));
        Ok(Arc::new(exchange))
    }

    /// Adds those of the [`STANDARD_EXCHANGES`] that are missing.
    pub(in crate::engine) fn add_standard_exchanges(&self) {
        self.edit(|editor| {
            for (name, kind) in
                STANDARD_EXCHANGES.into_iter().filter(|(name, _)| self.exchange(name).is_err())
            {
                let spec = ExchangeSpec { kind: kind.into(), durable: Some(true), ..ExchangeSpec::default() };
                let exchange = self.new_exchange(self.services.ids.add(1), name, spec);
                editor.create_exchange(&exchange.expect("the standard exchanges are valid"));
            }
        });
    }

    /// Deletes an exchange with its bindings. One that is not there is no error. With `only`, no other
    /// incarnation is deleted.
    pub async fn delete_exchange(
        &self,
        name: &str,
        only: Option<&Exchange>,
        if_unused: bool,
    ) -> Result<(), Error> {
        check_not_default(name)?;
        let title = self.title("exchange", name);
        if name.starts_with("amq.") {
            return Err(Error::new(
                ErrorKind::AccessRefused,
                format!("deletion of system {title} not allowed"),
            ));
        }
        self.try_edit(|editor| {
            let found = self.exchange(name).ok().filter(|found| only.is_none_or(|only| only.id == found.id));
            let Some(exchange) = found else { return Ok(()) };
            if if_unused && exchange.has_bindings() {
                return Err(Error::new(ErrorKind::Conflict, format!("{title} in use")));
            }
            editor.remove_exchange(exchange);
            Ok(())
        })?;
        self.journal.sync_if(true).await
    }

    /// Adds a binding, unless it is there.
    pub async fn bind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let is_durable = self.try_edit(|editor| {
            let (source, destination, inbound) = self.resolve(source, target, key, arguments)?;
            editor.bind(&source, destination, inbound)
        })?;
        self.journal.sync_if(is_durable).await
    }

    /// Whether [`bind`](Vhost::bind) would find the binding there already.
    pub fn has_binding(&self, source: &str, target: Target<'_>, key: &str, arguments: &Table) -> bool {
        let resolved = self.resolve(source, target, key, arguments);
        resolved.is_ok_and(|(_, destination, inbound)| self.edit(|it| it.has_binding(&destination, &inbound)))
    }

    /// Takes a binding out. One that is not there is no error.
    pub async fn unbind(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        let is_durable = self.try_edit(|editor| match self.resolve(source, target, key, arguments) {
            Ok((source, destination, inbound)) => Ok(editor.unbind(&source, &destination, &inbound)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        })?;
        self.journal.sync_if(is_durable).await
    }

    /// Checks a binding as a caller names it, and finds its two ends.
    fn resolve(
        &self,
        source: &str,
        target: Target<'_>,
        key: &str,
        arguments: &Table,
    ) -> Result<(Arc<Exchange>, Destination, Inbound), Error> {
        check_not_default(source)?;
        if key.len() > MAX_SHORT_BYTES {
            return Err(Error::invalid("a binding key is longer than 255 bytes"));
        }
        Arguments { table: arguments, owner: "a binding" }.check()?;
        if let Target::Exchange(name) = target {
            check_not_default(name)?;
        }
        let source = self.exchange(source)?;
        let destination = match target {
            Target::Queue(name, caller) => Destination::Queue(Arc::clone(&self.queue(name, caller)?.queue)),
            Target::Exchange(name) => Destination::Exchange(Arc::clone(&self.exchange(name)?.name)),
        };
        let inbound = Inbound::new(&source.name, key, arguments);
        Ok((source, destination, inbound))
    }

    /// The bindings that lead from `source`, in no particular order.
    pub fn bindings_from(&self, source: &Exchange) -> Vec<Binding> {
        let mut all = Vec::new();
        source.for_each_binding(|key, arguments, destination| {
            let (source, destination) = (Arc::clone(&source.name), destination.clone());
            all.push(Binding { source, destination, key: key.into(), arguments: arguments.clone() });
        });
        all
    }

    /// The bindings that lead to `destination`, in no particular order.
    pub fn bindings_to(&self, destination: &Destination) -> Vec<Binding> {
        self.edit(|editor| editor.bindings_to(destination))
    }
}

/// Policies.
impl Vhost {
    /// The policies, the best priority first.
    pub fn policies(&self) -> Vec<Arc<Policy>> {
        self.policies.all()
    }

    /// The policy of a queue.
    pub fn queue_policy(&self, name: &str, quorum: bool) -> Option<Arc<Policy>> {
        self.policies.of_queue(name, quorum)
    }

    /// The policy of an exchange.
    pub fn exchange_policy(&self, name: &str) -> Option<Arc<Policy>> {
        self.policies.of_exchange(name)
    }

    /// Adds or replaces a policy, and returns whether it is new. Live queues follow it at once.
    pub async fn put_policy(&self, policy: Policy) -> Result<bool, Error> {
        policy.check_keys()?;
        Ok(self.put_policies(vec![policy]).await? > 0)
    }

    /// Adds or replaces all of `policies` or none, and returns how many are new.
    ///
    /// They take effect together. One at a time, a low policy could trim a queue that a higher one spares.
    pub async fn put_policies(&self, policies: Vec<Policy>) -> Result<usize, Error> {
        policies.iter().try_for_each(Policy::check)?;
        let check = |name: &str| policies.iter().try_for_each(|policy| policy.matches(name).map(drop));
        self.directory.all_queues().iter().try_for_each(|declared| check(&declared.queue.name))?;
        self.exchanges().iter().try_for_each(|exchange| check(&exchange.name))?;
        let added = self.try_edit(|_| {
            let (mut all, mut ops) = (self.policies(), Vec::new());
            let before = all.len();
            for policy in policies {
                all.retain(|other| other.name != policy.name);
                self.directory.check_count(all.len(), MAX_POLICIES, "policies")?;
                ops.push(policies::record(&policy, self.id));
                all.push(Arc::new(policy));
            }
            self.policies.check_room(&all)?;
            self.journal.record(ops);
            let added = all.len() - before;
            self.install_policies(all);
            Ok(added)
        })?;
        self.apply_policies_to_queues().await.map(|()| added)
    }

    /// Deletes a policy.
    pub async fn delete_policy(&self, name: &str) -> Result<(), Error> {
        self.try_edit(|_| {
            let mut all = self.policies();
            let removed = all.extract_if(.., |policy| policy.name == name).last();
            removed.ok_or_else(|| self.directory.not_found("policy", name))?;
            self.journal.record(vec![record::delete(self.id, POLICY, name.as_bytes())]);
            self.install_policies(all);
            Ok(())
        })?;
        self.apply_policies_to_queues().await
    }

    /// Replaces the policies, and applies them to the exchanges. Only for the holder of the lock.
    fn install_policies(&self, all: Vec<Arc<Policy>>) {
        self.policies.replace(all);
        self.exchanges().iter().for_each(|it| it.set_alternate(self.policies.alternate_of(it)));
        self.directory.invalidate_routes();
    }

    async fn apply_policies_to_queues(&self) -> Result<(), Error> {
        for declared in self.directory.all_queues() {
            let Declared { queue, spec, quorum, .. } = &*declared;
            // Worked out anew after each change, in case another policy was set meanwhile.
            loop {
                let rules =
                    self.policies.rules_of(&queue.name, spec, *quorum, &self.title("queue", &queue.name))?;
                if rules == *queue.rules() || queue.set_rules(rules).await.is_err() {
                    break;
                }
            }
        }
        self.journal.sync_if(true).await
    }
}

/// Recovery, which checks no limit and records nothing that the store has already.
impl Vhost {
    pub(super) fn restore_policies(&self, entries: &Entries) -> Result<(), Error> {
        policies::restore(entries).map(|all| self.install_policies(all))
    }

    /// Returns `None` if a newer queue has the name.
    pub(in crate::engine) fn restore_queue(
        &self,
        id: u64,
        stored: &Record,
    ) -> Result<Option<Arc<Queue>>, Error> {
        let name = stored.text("name")?;
        if self.find_queue(name).is_ok() {
            return Ok(None);
        }
        let (spec, quorum) = (QueueSpec::restore(stored)?, stored.flag("quorum")?);
        let declared = self.new_queue(id, name, spec, None, quorum).map_err(record::damaged)?;
        self.edit(|editor| editor.list_queue(&declared));
        Ok(Some(Arc::clone(&declared.queue)))
    }

    /// Makes a queue around stored messages whose own definition is lost. It has a band for any priority.
    pub(in crate::engine) fn adopt_messages(&self, id: u64) -> Result<Arc<Queue>, Error> {
        let arguments = Table::new().with("x-max-priority", 255);
        let spec = QueueSpec { durable: Some(true), arguments, ..QueueSpec::default() };
        let declared = self.new_queue(id, &unique_name("salvaged-"), spec, None, false)?;
        self.journal.record(vec![declared.record(&self.name)]);
        self.edit(|editor| editor.list_queue(&declared));
        Ok(Arc::clone(&declared.queue))
    }

    /// Returns `None` if a newer exchange has the name.
    pub(in crate::engine) fn restore_exchange(
        &self,
        id: u64,
        stored: &Record,
    ) -> Result<Option<Arc<Exchange>>, Error> {
        let name = stored.text("name")?;
        if self.exchange(name).is_ok() {
            return Ok(None);
        }
        let exchange =
            self.new_exchange(id, name, ExchangeSpec::restore(stored)?).map_err(record::damaged)?;
        self.edit(|_| self.directory.insert_exchange(&exchange));
        Ok(Some(exchange))
    }

    pub(in crate::engine) fn restore_binding(&self, to: &Destination, stored: &Record) -> Result<(), Error> {
        // Only a salvaged store can lack the source.
        let Ok(source) = self.exchange(stored.text("source")?) else { return Ok(()) };
        let inbound = Inbound::new(&source.name, stored.text("key")?, &stored.table("arguments")?);
        self.edit(|editor| editor.insert_binding(&source, to.clone(), inbound, None)).map_err(record::damaged)
    }
}

impl Host for Vhost {
    fn name(&self) -> &str {
        &self.name
    }

    fn request_tick(&self, queue: &Arc<Queue>, at_us: u64) {
        self.timers.request(queue, at_us);
    }

    fn wake_timers(&self, at_us: u64) {
        self.timers.wake(at_us);
    }

    fn route(&self, from: &Queue, rules: &Rules, letter: &Outbound, to: &mut Targets) -> Message {
        death::route(&self.directory, from, rules, letter, self.services.clock.wall_us(), to)
    }

    fn request_eviction(&self, queue: &Arc<Queue>) {
        self.timers.request_eviction(queue);
    }

    fn forget(&self, queue: &Arc<Queue>) {
        self.timers.forget(queue);
        self.edit(|editor| editor.remove_queue(queue));
        self.past.add_queue(queue);
    }
}
