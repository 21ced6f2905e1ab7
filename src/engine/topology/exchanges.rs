//! Declaring, finding and deleting exchanges.

use std::sync::{Arc, Mutex};

use super::arguments::Arguments;
use super::bindings::Destination;
use super::{Index, Vhost, check_name, check_not_reserved};
use crate::dispatch::Queue;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, EXCHANGE, Record};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::queue::Rules;
use crate::routing::{Bindings, Matching, Router};
use crate::store::Op;
use crate::sync::{Counter, Latch, Snapshot, lock};

const MAX_EXCHANGES: usize = 1_000_000;
/// The memory of an exchange with no bindings.
const EXCHANGE_BYTES: usize = 1024;
const DELAYED: &str = "x-delayed-message";
const DELAYED_TYPE: &str = "x-delayed-type";
pub(super) const ALTERNATE: &str = "alternate-exchange";
const KINDS: [(&str, Matching); 4] = [
    ("direct", Matching::Direct),
    ("fanout", Matching::Fanout),
    ("topic", Matching::Topic),
    ("headers", Matching::Headers),
];
/// What every virtual host has. The one with no name sends to the queue that the routing key names.
const STANDARD: [(&str, &str); 6] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
];

/// What a declaration asks for.
#[derive(Clone, Debug, Default)]
pub struct ExchangeSpec {
    /// `direct`, `fanout`, `topic`, `headers` or `x-delayed-message`.
    pub kind: String,
    /// `None` takes an exchange as it is, and makes a new one durable if the engine has a store.
    pub durable: Option<bool>,
    /// Whether it goes with the last binding that leads from it.
    pub auto_delete: bool,
    /// Whether only other exchanges may send to it.
    pub internal: bool,
    /// `alternate-exchange`, `x-delayed-type`, and any others.
    pub arguments: Table,
}

/// One incarnation of an exchange.
pub struct Exchange {
    /// Its scope in the store.
    pub id: u64,
    /// Its name.
    pub name: Arc<str>,
    /// As it was declared. `durable` is `None` only where it could make no difference.
    pub spec: ExchangeSpec,
    /// Where a delaying exchange keeps messages until they are due.
    pub holding: Option<Arc<Queue>>,
    /// Messages published to it.
    pub published: Counter,
    /// Those that reached no queue, and were dropped.
    pub dropped: Counter,
    /// Those that reached no queue, and went back to their publishers.
    pub returned: Counter,
    pub(super) matching: Matching,
    pub(super) routes: Snapshot<Routes>,
    /// What `routes` is a snapshot of. Publishers never lock it.
    pub(super) bindings: Mutex<Bindings<Destination>>,
    deleted: Latch<()>,
    _claim: Claim,
}

#[derive(Clone)]
pub(super) struct Routes {
    pub(super) router: Router<Destination>,
    /// From its arguments or its policy.
    pub(super) alternate: Option<Arc<str>>,
}

impl Exchange {
    /// Whether it was declared durable.
    pub fn is_durable(&self) -> bool {
        self.spec.durable.unwrap_or(false)
    }

    /// Counts messages that were published to it, of which `dropped` reached no queue.
    #[inline]
    pub fn count(&self, published: u64, dropped: u64) {
        self.published.add(published);
        if dropped > 0 {
            self.dropped.add(dropped);
        }
    }

    /// Whether it has been deleted.
    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.deleted.get().is_some()
    }
}

/// Deletes the holding queues of exchanges that have gone. Not to be called under the lock.
pub(super) fn discard(orphans: Vec<Arc<Queue>>) {
    orphans.iter().for_each(Queue::discard);
}

/// Refuses the exchange with no name, which can only be published to.
pub fn check_not_default(name: &str) -> Result<(), Error> {
    if name.is_empty() {
        return Err(Error::new(ErrorKind::AccessRefused, "operation not permitted on the default exchange"));
    }
    Ok(())
}

fn matching_of(kind: &str, arguments: &Arguments<'_>) -> Result<Matching, Error> {
    if kind == DELAYED {
        let missing =
            || arguments.invalid(DELAYED_TYPE, "it must name the type by which the exchange routes");
        return arguments.choice(DELAYED_TYPE, &KINDS)?.ok_or_else(missing);
    }
    let known: Option<Matching> = KINDS.iter().find(|(name, _)| *name == kind).map(|(_, matching)| *matching);
    known.ok_or_else(|| Error::invalid(format!("unknown exchange type '{kind}'")))
}

impl Vhost {
    /// The exchange called `name`.
    pub fn exchange(&self, name: &str) -> Result<Arc<Exchange>, Error> {
        let found: Option<Arc<Exchange>> = self.exchanges.load().get(name).cloned();
        found.filter(|_| self.ended().is_none()).ok_or_else(|| self.not_found("exchange", name))
    }

    /// The exchanges, by name.
    pub fn exchanges(&self) -> Vec<Arc<Exchange>> {
        let mut all: Vec<Arc<Exchange>> = self.exchanges.load().values().cloned().collect();
        all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        all
    }

    /// Makes an exchange, or checks that the one of that name is the same. Returns it, and whether it is new.
    pub async fn declare_exchange(
        &self,
        name: &str,
        spec: ExchangeSpec,
    ) -> Result<(Arc<Exchange>, bool), Error> {
        let (exchange, is_new) = self.find_or_make_exchange(name, spec)?;
        self.sync_if(exchange.is_durable()).await.map(|()| (exchange, is_new))
    }

    fn find_or_make_exchange(
        &self,
        name: &str,
        mut spec: ExchangeSpec,
    ) -> Result<(Arc<Exchange>, bool), Error> {
        check_not_default(name)?;
        check_name("exchange", name)?;
        let title: String = self.title("exchange", name);
        let arguments: Arguments<'_> = Arguments { table: &spec.arguments, owner: &title };
        arguments.check()?;
        matching_of(&spec.kind, &arguments)?;
        let _index = self.change()?;
        if let Ok(existing) = self.exchange(name) {
            let current: &ExchangeSpec = &existing.spec;
            arguments.check_same(
                "type",
                Some(&Value::from(spec.kind.as_str())),
                Some(&Value::from(current.kind.as_str())),
            )?;
            if let (Some(received), Some(current)) = (spec.durable, current.durable) {
                arguments.check_same_flag("durable", received, current)?;
            }
            arguments.check_same_flag("auto_delete", spec.auto_delete, current.auto_delete)?;
            arguments.check_same_flag("internal", spec.internal, current.internal)?;
            for name in [ALTERNATE].into_iter().chain(existing.holding.as_ref().map(|_| DELAYED_TYPE)) {
                arguments.check_same(name, spec.arguments.get(name), current.arguments.get(name))?;
            }
            return Ok((existing, false));
        }
        check_not_reserved("exchange", name)?;
        self.check_count(self.exchanges.load().size(), MAX_EXCHANGES, "exchanges")?;
        DECLARATIONS.check()?;
        arguments.log_unknown(&[DELAYED_TYPE, ALTERNATE]);
        if spec.kind != DELAYED {
            arguments.log_incomplete(DELAYED_TYPE, "the exchange type x-delayed-message");
        }
        spec.durable = spec.durable.or(self.services.store.as_ref().map(|_| true));
        Ok((self.make_exchange(name, spec)?, true))
    }

    fn make_exchange(&self, name: &str, spec: ExchangeSpec) -> Result<Arc<Exchange>, Error> {
        let exchange: Arc<Exchange> = self.new_exchange(self.services.ids.add(1), name, spec)?;
        if exchange.is_durable() {
            let fields: Table = Table::new()
                .with("vhost", &*self.name)
                .with("name", name)
                .with("type", exchange.spec.kind.as_str())
                .with("auto_delete", exchange.spec.auto_delete)
                .with("internal", exchange.spec.internal)
                .with("arguments", record::sealed(&exchange.spec.arguments));
            self.record(vec![
                Op::Create { scope: exchange.id, durable: true },
                record::put(exchange.id, EXCHANGE, &[], &fields),
            ]);
        }
        self.insert_exchange(&exchange);
        Ok(exchange)
    }

    fn new_exchange(&self, id: u64, name: &str, spec: ExchangeSpec) -> Result<Arc<Exchange>, Error> {
        let title: String = self.title("exchange", name);
        let arguments: Arguments<'_> = Arguments { table: &spec.arguments, owner: &title };
        let matching: Matching = matching_of(&spec.kind, &arguments)?;
        arguments.name(ALTERNATE)?;
        let hold = || {
            let rules: Rules = Rules { forwards: true, ..Rules::default() };
            Queue::new(id, name.into(), spec.durable == Some(true), rules, &self.services, self.me.clone())
        };
        let holding_bytes: usize = if spec.kind == DELAYED { super::queues::QUEUE_BYTES } else { 0 };
        Ok(Arc::new(Exchange {
            id,
            name: name.into(),
            holding: (spec.kind == DELAYED).then(hold),
            published: Counter::default(),
            dropped: Counter::default(),
            returned: Counter::default(),
            matching,
            bindings: Mutex::new(Bindings::new(matching)),
            routes: Snapshot::new(Routes {
                router: Bindings::new(matching).router().clone(),
                alternate: self.alternate_of(name, &spec),
            }),
            deleted: Latch::default(),
            _claim: DECLARATIONS.claim(EXCHANGE_BYTES + name.len() + holding_bytes + spec.arguments.weight()),
            spec,
        }))
    }

    fn insert_exchange(&self, exchange: &Arc<Exchange>) {
        self.exchanges.edit(|names| names.insert_mut(Arc::clone(&exchange.name), Arc::clone(exchange)));
        self.generation.advance();
    }

    /// Adds those that are missing.
    pub(in crate::engine) fn add_standard_exchanges(&self) {
        let _index = lock(&self.index);
        for (name, kind) in STANDARD.into_iter().filter(|(name, _)| self.exchange(name).is_err()) {
            let spec: ExchangeSpec =
                ExchangeSpec { kind: kind.into(), durable: Some(true), ..ExchangeSpec::default() };
            self.make_exchange(name, spec).expect("the standard exchanges are valid");
        }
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
        if name.starts_with("amq.") {
            let text: String = format!("deletion of system {} not allowed", self.title("exchange", name));
            return Err(Error::new(ErrorKind::AccessRefused, text));
        }
        let orphans: Vec<Arc<Queue>> = {
            let mut index = self.change()?;
            match self.exchange(name).ok().filter(|found| only.is_none_or(|only| only.id == found.id)) {
                Some(exchange) if if_unused && !lock(&exchange.bindings).is_empty() => {
                    return Err(Error::new(
                        ErrorKind::Conflict,
                        format!("{} in use", self.title("exchange", name)),
                    ));
                }
                Some(exchange) => self.remove_exchanges(&mut index, vec![exchange], Vec::new()),
                None => Vec::new(),
            }
        };
        discard(orphans);
        self.sync_if(true).await
    }

    /// Removes exchanges, and those that go with their last binding as a result, in one batch with `ops`.
    /// Returns what [`discard`] needs.
    pub(super) fn remove_exchanges(
        &self,
        index: &mut Index,
        mut doomed: Vec<Arc<Exchange>>,
        mut ops: Vec<Op>,
    ) -> Vec<Arc<Queue>> {
        let mut orphans: Vec<Arc<Queue>> = Vec::new();
        while let Some(exchange) = doomed.pop() {
            if !exchange.deleted.set(()) {
                continue;
            }
            self.cut_outbound(index, &exchange, &mut ops);
            self.exchanges.edit(|names| names.remove_mut(&exchange.name));
            self.past.add_exchange(&exchange);
            self.cut_inbound(index, &Destination::Exchange(Arc::clone(&exchange.name)), &mut doomed);
            ops.extend(exchange.is_durable().then_some(Op::Drop { scope: exchange.id }));
            orphans.extend(exchange.holding.clone());
        }
        if self.ended().is_none() {
            self.record(ops);
        }
        self.generation.advance();
        orphans
    }

    /// Returns `None` if a newer exchange has the name.
    pub(in crate::engine) fn restore_exchange(
        &self,
        id: u64,
        definition: &Record,
    ) -> Result<Option<Arc<Exchange>>, Error> {
        let name: &str = definition.text("name")?;
        if self.exchange(name).is_ok() {
            return Ok(None);
        }
        let spec: ExchangeSpec = ExchangeSpec {
            kind: definition.text("type")?.into(),
            durable: Some(true),
            auto_delete: definition.flag("auto_delete")?,
            internal: definition.flag("internal")?,
            arguments: definition.table("arguments")?,
        };
        let exchange: Arc<Exchange> = self.new_exchange(id, name, spec).map_err(record::damaged)?;
        self.insert_exchange(&exchange);
        Ok(Some(exchange))
    }
}
