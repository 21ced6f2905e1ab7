//! One exchange: its declaration, and the bindings that lead from it.

use std::sync::{Arc, Mutex};

use super::arguments::Arguments;
use super::hashing::{self, Hashed};
use super::queue::QUEUE_BYTES;
use crate::dispatch::Queue;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::events::Event;
use crate::engine::record::{self, EXCHANGE, Record};
use crate::error::Error;
use crate::message::{Message, Table, Value};
use crate::routing::{Bindings, Matching, Router};
use crate::store::Op;
use crate::sync::{Counter, Latch, Snapshot, lock};

/// The memory of an exchange with no bindings.
const EXCHANGE_BYTES: usize = 1024;
pub(super) const DELAYED: &str = "x-delayed-message";
pub(super) const DELAYED_TYPE: &str = "x-delayed-type";
pub(super) const ALTERNATE: &str = "alternate-exchange";
pub(super) const HASH: &str = "x-consistent-hash";
/// The type that has no [`Matching`] hashes.
const KINDS: [(&str, Option<Matching>); 5] = [
    ("direct", Some(Matching::Direct)),
    ("fanout", Some(Matching::Fanout)),
    ("topic", Some(Matching::Topic)),
    ("headers", Some(Matching::Headers)),
    (HASH, None),
];

/// What a declaration asks for.
#[derive(Clone, Debug, Default)]
pub struct ExchangeSpec {
    /// `direct`, `fanout`, `topic`, `headers`, `x-consistent-hash` or `x-delayed-message`.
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

/// What a binding leads to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Destination {
    /// A queue.
    Queue(Arc<Queue>),
    /// An exchange. Named and not held, so that a loop of bindings can be freed.
    Exchange(Arc<str>),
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
    /// Messages that reached no queue, and were dropped.
    pub dropped: Counter,
    /// Messages that reached no queue, and went back to their publishers.
    pub returned: Counter,
    routing: Routing,
    /// Messages that came from another exchange, or as dead letters.
    pub forwarded_in: Counter,
    /// Those of `forwarded_in` that went on to a queue or an exchange.
    pub forwarded_out: Counter,
    routes: Snapshot<Routes>,
    /// What `routes` is a snapshot of. Publishers never lock it.
    bindings: Mutex<Bindings<Destination>>,
    deleted: Latch<()>,
    _claim: Claim,
}

/// How an exchange chooses among its bindings.
#[derive(PartialEq)]
pub(super) enum Routing {
    Match(Matching),
    Hash(Hashed),
}

#[derive(Clone)]
struct Routes {
    router: Router<Destination>,
    /// Where a message goes that no binding matches, by the exchange's arguments or its policy.
    alternate: Option<Destination>,
}

impl Destination {
    /// The bindings of a deleted queue may take a while to go.
    #[inline(always)]
    fn is_live(&self) -> bool {
        !matches!(self, Destination::Queue(queue) if queue.is_deleted())
    }

    /// What consistent hashing knows it by. A change here would move keys to other queues.
    fn lasting_name(&self) -> Vec<u8> {
        match self {
            Destination::Queue(queue) => [b"q", queue.name.as_bytes()].concat(),
            Destination::Exchange(name) => [b"x", name.as_bytes()].concat(),
        }
    }
}

impl ExchangeSpec {
    /// Whether Leveret has exchanges of the type `kind`.
    pub fn is_known_kind(kind: &str) -> bool {
        kind == DELAYED || KINDS.iter().any(|(name, _)| *name == kind)
    }

    /// Reads back what [`Exchange::record`] wrote.
    pub(super) fn restore(definition: &Record) -> Result<ExchangeSpec, Error> {
        Ok(ExchangeSpec {
            kind: definition.text("type")?.into(),
            durable: Some(true),
            auto_delete: definition.flag("auto_delete")?,
            internal: definition.flag("internal")?,
            arguments: definition.table("arguments")?,
        })
    }

    /// How such an exchange routes. `title` names it in the error.
    pub(super) fn routing(&self, title: &str) -> Result<Routing, Error> {
        let arguments = Arguments { table: &self.arguments, owner: title };
        let matching = if self.kind == DELAYED {
            let missing =
                || arguments.invalid(DELAYED_TYPE, "it must name the type by which the exchange routes");
            arguments.choice(DELAYED_TYPE, &KINDS)?.ok_or_else(missing)?
        } else {
            let known = KINDS.iter().find(|(name, _)| *name == self.kind).map(|(_, matching)| *matching);
            known.ok_or_else(|| Error::invalid(format!("unknown exchange type '{}'", self.kind)))?
        };
        matching.map_or_else(|| Hashed::of(&arguments).map(Routing::Hash), |it| Ok(Routing::Match(it)))
    }

    /// Logs the arguments that have no effect.
    pub(super) fn log_ineffective(&self, title: &str) {
        let arguments = Arguments { table: &self.arguments, owner: title };
        arguments.log_unknown(&[DELAYED_TYPE, ALTERNATE]);
        if self.kind != DELAYED {
            arguments.log_incomplete(DELAYED_TYPE, "the exchange type x-delayed-message");
        }
        if matches!(self.routing(title), Ok(Routing::Match(_))) {
            for name in [hashing::HEADER, hashing::PROPERTY] {
                arguments.log_incomplete(name, "the exchange type x-consistent-hash");
            }
        }
    }
}

impl Exchange {
    /// An exchange with no bindings and no alternate. If it delays, `new_holding` makes its queue.
    pub(super) fn new(
        id: u64,
        name: &str,
        spec: ExchangeSpec,
        title: &str,
        new_holding: impl FnOnce() -> Arc<Queue>,
    ) -> Result<Exchange, Error> {
        let routing = spec.routing(title)?;
        Arguments { table: &spec.arguments, owner: title }.name(ALTERNATE)?;
        let bindings = match routing {
            Routing::Match(matching) => Bindings::new(matching),
            Routing::Hash(_) => Bindings::hashed(Destination::lasting_name),
        };
        let holding = (spec.kind == DELAYED).then(new_holding);
        let holding_bytes = if holding.is_some() { QUEUE_BYTES } else { 0 };
        Ok(Exchange {
            id,
            name: name.into(),
            holding,
            published: Counter::default(),
            dropped: Counter::default(),
            returned: Counter::default(),
            routing,
            forwarded_in: Counter::default(),
            forwarded_out: Counter::default(),
            routes: Snapshot::new(Routes { router: bindings.router().clone(), alternate: None }),
            bindings: Mutex::new(bindings),
            deleted: Latch::default(),
            _claim: DECLARATIONS.claim(EXCHANGE_BYTES + name.len() + holding_bytes + spec.arguments.weight()),
            spec,
        })
    }

    /// Whether it was declared durable.
    pub fn is_durable(&self) -> bool {
        self.spec.durable.unwrap_or(false)
    }

    /// Whether it has been deleted.
    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.deleted.get().is_some()
    }

    /// Marks it as deleted. Returns false if it was already.
    pub(super) fn mark_deleted(&self) -> bool {
        self.deleted.set(())
    }

    /// Counts messages that were published to it, of which `dropped` reached no queue.
    #[inline]
    pub fn count(&self, published: u64, dropped: u64) {
        self.published.add(published);
        if dropped > 0 {
            self.dropped.add(dropped);
        }
    }

    /// Counts messages that came from another exchange or as dead letters. `went_on` says whether they matched.
    pub fn count_forwarded(&self, messages: u64, went_on: bool) {
        self.forwarded_in.add(messages);
        if went_on {
            self.forwarded_out.add(messages);
        }
    }

    /// Calls `found` with what each of `keys` is bound to, or with the alternate exchange if that is nothing.
    /// The first is the routing key, and hashing looks at no other.
    #[inline]
    pub(super) fn lookup<'k>(
        &self,
        mut keys: impl Iterator<Item = &'k [u8]>,
        message: &Message,
        mut found: impl FnMut(&Destination),
    ) {
        let (routes, mut has_match) = (self.routes.load(), false);
        let mut route = |key: &[u8]| {
            routes.router.route(key, message.header_bytes(), &mut |destination| {
                if destination.is_live() {
                    has_match = true;
                    found(destination);
                }
            });
        };
        match &self.routing {
            Routing::Match(_) => keys.for_each(route),
            Routing::Hash(hashed) => hashed.with_key(keys.next().unwrap_or_default(), message, &mut route),
        }
        routes.alternate.iter().filter(|_| !has_match).for_each(found);
    }

    /// For an exchange that [reads no headers](Exchange::reads_headers): calls `found` with the position of each of
    /// `keys` in turn, and with what it is bound to. Returns whether there is an alternate exchange for the others.
    #[inline]
    pub(in crate::engine) fn lookup_each(
        &self,
        keys: &[&[u8]],
        mut found: impl FnMut(usize, &Destination),
    ) -> bool {
        let routes = self.routes.load();
        routes.router.route_each(keys, &mut |at, destination| {
            if destination.is_live() {
                found(at, destination);
            }
        });
        routes.alternate.is_some()
    }

    /// Whether two messages with one key can go different ways from here.
    #[inline]
    pub(in crate::engine) fn reads_headers(&self) -> bool {
        matches!(
            self.routing,
            Routing::Match(Matching::Headers) | Routing::Hash(Hashed::Header(_) | Hashed::Property(_))
        ) || self.holding.is_some()
    }

    /// Whether it routes by patterns, at once or after a delay.
    pub fn is_topic(&self) -> bool {
        self.routing == Routing::Match(Matching::Topic)
    }

    pub(super) fn set_alternate(&self, name: Option<Arc<str>>) {
        let alternate = name.map(Destination::Exchange);
        if self.routes.load().alternate != alternate {
            self.routes.edit(|routes| routes.alternate = alternate);
        }
    }

    /// Adds a binding, and returns whether it is new. If so, `record` runs before any publisher can use it.
    pub(super) fn bind(
        &self,
        key: &str,
        arguments: &Table,
        destination: &Destination,
        record: impl FnOnce(),
    ) -> Result<bool, Error> {
        let mut bindings = lock(&self.bindings);
        let is_new = bindings.insert(key, arguments, destination.clone())?;
        if is_new {
            record();
            self.routes.edit(|routes| routes.router = bindings.router().clone());
        }
        Ok(is_new)
    }

    /// Takes out the bindings to `destination` with these keys and arguments, and returns whether any was there.
    /// Publishers get one new snapshot for them all, so no part of the old one is copied twice.
    pub(super) fn unbind<'a>(
        &self,
        all: impl Iterator<Item = (&'a str, &'a Table)>,
        destination: &Destination,
    ) -> bool {
        let mut bindings = lock(&self.bindings);
        let was_there =
            all.filter(|(key, arguments)| bindings.remove(key, arguments, destination)).count() > 0;
        self.routes.edit(|routes| routes.router = bindings.router().clone());
        was_there
    }

    pub(super) fn binding_count(&self) -> usize {
        lock(&self.bindings).len()
    }

    pub(super) fn has_bindings(&self) -> bool {
        !lock(&self.bindings).is_empty()
    }

    /// Calls `visit` with each binding's key, arguments and destination, in no particular order.
    pub(super) fn for_each_binding(&self, visit: impl FnMut(&str, &Table, &Destination)) {
        lock(&self.bindings).for_each(visit);
    }

    /// Refuses a declaration that asks for something else than this exchange. `title` names it in the error.
    pub(super) fn check_same(&self, spec: &ExchangeSpec, title: &str) -> Result<(), Error> {
        let (arguments, current) = (Arguments { table: &spec.arguments, owner: title }, &self.spec);
        arguments.check_same("type", Some(&Value::from(&spec.kind)), Some(&Value::from(&current.kind)))?;
        if let (Some(received), Some(current)) = (spec.durable, current.durable) {
            arguments.check_same_flag("durable", received, current)?;
        }
        arguments.check_same_flag("auto_delete", spec.auto_delete, current.auto_delete)?;
        arguments.check_same_flag("internal", spec.internal, current.internal)?;
        // RabbitMQ does not compare these two, so publishers leave them out.
        let is_given =
            |name: &&str| matches!(self.routing, Routing::Hash(_)) && spec.arguments.get(name).is_some();
        let hashed = [hashing::HEADER, hashing::PROPERTY].into_iter().filter(is_given);
        let mut compared =
            [ALTERNATE].into_iter().chain(self.holding.as_ref().map(|_| DELAYED_TYPE)).chain(hashed);
        compared.try_for_each(|name| {
            arguments.check_same(name, spec.arguments.get(name), current.arguments.get(name))
        })
    }

    /// An event that describes it.
    pub(super) fn event(&self, kind: &'static str) -> Event {
        Event::new(kind)
            .named(&self.name)
            .with("type", &self.spec.kind)
            .with("durable", self.is_durable())
            .with("auto_delete", self.spec.auto_delete)
            .with("internal", self.spec.internal)
            .with("arguments", self.spec.arguments.clone())
    }

    /// The record that defines it in the store.
    pub(super) fn record(&self, vhost: &str) -> Op {
        let fields = Table::new()
            .with("vhost", vhost)
            .with("name", &*self.name)
            .with("type", &self.spec.kind)
            .with("auto_delete", self.spec.auto_delete)
            .with("internal", self.spec.internal)
            .with("arguments", record::nested(&self.spec.arguments));
        record::put(self.id, EXCHANGE, &[], &fields)
    }
}
