//! What exists: virtual hosts, and in each its queues, exchanges, bindings and policies.
//!
//! Readers see snapshots and never wait. Changes to one virtual host take its lock among themselves,
//! hand their records to the store under it, and never run a queue while they hold it.

mod arguments;
mod bindings;
mod death;
mod exchanges;
mod policies;
mod policy;
mod queues;
mod route;
mod traffic;
mod vhosts;

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use ahash::{AHashMap, AHashSet};
use rpds::{HashTrieMap, HashTrieMapSync};

pub use arguments::{consumer_options, nearest, unknown_queue_arguments};
pub use bindings::{Binding, Destination, Target};
pub use exchanges::{Exchange, ExchangeSpec, check_not_default};
pub use policy::{ApplyTo, Dialect, Policy};
pub use queues::{Declared, QueueSpec, REPLY_TO, is_direct_reply};
pub use route::{Route, without_bcc};
pub use traffic::{PastTraffic, Traffic};
pub use vhosts::{VhostSpec, Vhosts};

use super::timers::Timers;
use crate::dispatch::{Host, Queue, Services, Targets};
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::message::wire::MAX_SHORT_BYTES;
use crate::queue::{Outbound, Rules};
use crate::store::Op;
use crate::sync::{Counter, Generation, Latch, Snapshot, lock};

/// How many pieces the queue table has, so that a change disturbs the readers of only one.
const SHARDS: usize = 16;
/// The memory of a virtual host without its exchanges.
const VHOST_BYTES: usize = 4096;

/// Things by name. A copy shares all but the path to a change.
type Names<T> = HashTrieMapSync<Arc<str>, Arc<T>>;

/// A connection's number, for its exclusive queues. The library and HTTP have none.
pub type Caller = Option<u64>;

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
    timers: Arc<Timers>,
    churn: Arc<Churn>,
    me: Weak<Vhost>,
    queues: [Snapshot<Names<Declared>>; SHARDS],
    exchanges: Snapshot<Names<Exchange>>,
    /// The best priority first.
    policies: Snapshot<Vec<Arc<Policy>>>,
    /// Advances with every change that could alter a route.
    generation: Generation,
    /// How many changes have gone to the store, and how many of them are known to be on disk.
    recorded: Generation,
    synced: Counter,
    index: Mutex<Index>,
    ended: Latch<Error>,
    _claim: Claim,
}

/// What has happened to the queues of all virtual hosts since the start.
#[derive(Default)]
pub struct Churn {
    /// Declarations, of new queues or not.
    pub declared: Counter,
    /// Queues that were made or recovered.
    pub created: Counter,
    /// Queues that were deleted or expired.
    pub deleted: Counter,
}

/// What only changes need to know.
#[derive(Default)]
struct Index {
    /// The bindings that lead to each queue and exchange.
    inbound: AHashMap<Destination, AHashSet<bindings::Inbound>>,
    /// The exclusive queues of each connection.
    owned: AHashMap<u64, AHashSet<Arc<Queue>>>,
    queue_count: usize,
    binding_count: usize,
}

impl Vhost {
    fn new(
        id: u64,
        name: &str,
        spec: VhostSpec,
        services: &Arc<Services>,
        timers: &Arc<Timers>,
        churn: &Arc<Churn>,
    ) -> Arc<Vhost> {
        Arc::new_cyclic(|me| Vhost {
            id,
            name: name.into(),
            services: Arc::clone(services),
            past: PastTraffic::default(),
            spec: Snapshot::new(spec),
            timers: Arc::clone(timers),
            churn: Arc::clone(churn),
            me: Weak::clone(me),
            queues: std::array::from_fn(|_| Snapshot::new(HashTrieMap::new_sync())),
            exchanges: Snapshot::new(HashTrieMap::new_sync()),
            policies: Snapshot::default(),
            generation: Generation::default(),
            recorded: Generation::default(),
            synced: Counter::default(),
            index: Mutex::default(),
            ended: Latch::default(),
            _claim: DECLARATIONS.claim(VHOST_BYTES),
        })
    }

    /// Its description and defaults.
    pub fn spec(&self) -> Arc<VhostSpec> {
        Arc::clone(&self.spec.load())
    }

    /// While this stays the same, so does every route that does not depend on headers.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.get()
    }

    /// Why it takes no more changes, if it was deleted or the engine closed.
    #[inline]
    pub fn ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    /// Takes the lock for a change.
    fn change(&self) -> Result<MutexGuard<'_, Index>, Error> {
        let index: MutexGuard<'_, Index> = lock(&self.index);
        self.ended().cloned().map_or(Ok(index), Err)
    }

    /// Hands the records of a change to the store, before readers can see the change.
    fn record(&self, ops: Vec<Op>) {
        if !ops.is_empty() {
            self.services.record(ops);
            self.recorded.advance();
        }
    }

    /// Waits until every change so far is on disk. A repeated declaration waits too, as whoever made
    /// the first may not have had its answer yet.
    async fn sync_if(&self, is_durable: bool) -> Result<(), Error> {
        let recorded: u64 = self.recorded.get();
        if is_durable && self.synced.get() < recorded {
            self.services.sync().await?;
            self.synced.set(recorded);
        }
        Ok(())
    }

    /// Stops further changes, and returns every queue, the hidden ones included.
    fn end(&self, why: Error) -> Vec<Arc<Queue>> {
        let mut index: MutexGuard<'_, Index> = lock(&self.index);
        self.ended.set(why);
        self.generation.advance();
        index.owned.clear();
        let holding = self.exchanges().into_iter().filter_map(|exchange| exchange.holding.clone());
        self.all_queues().iter().map(|declared| Arc::clone(&declared.queue)).chain(holding).collect()
    }

    /// `queue 'jobs' in vhost '/'`, and the like.
    pub fn title(&self, noun: &str, name: &str) -> String {
        format!("{noun} '{name}' in vhost '{}'", self.name)
    }

    fn not_found(&self, noun: &str, name: &str) -> Error {
        self.ended()
            .cloned()
            .unwrap_or_else(|| Error::new(ErrorKind::NotFound, format!("no {}", self.title(noun, name))))
    }

    fn check_count(&self, count: usize, limit: usize, what: &str) -> Result<(), Error> {
        if count < limit {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::ResourceLimit,
            format!("vhost '{}' has {limit} {what}, which is the limit", self.name),
        ))
    }
}

/// Checks that a name can be said over AMQP.
pub(in crate::engine) fn check_name(noun: &str, name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_SHORT_BYTES => Ok(()),
        length => Err(Error::invalid(format!("the {noun} name must have 1 to 255 bytes, not {length}"))),
    }
}

fn check_not_reserved(noun: &str, name: &str) -> Result<(), Error> {
    if name.starts_with("amq.") {
        return Err(Error::new(
            ErrorKind::AccessRefused,
            format!("{noun} name '{name}' contains reserved prefix 'amq.*'"),
        ));
    }
    Ok(())
}

impl Host for Vhost {
    fn name(&self) -> &str {
        &self.name
    }

    fn wake_at(&self, queue: &Arc<Queue>, at_us: u64) {
        self.timers.wake_at(queue, at_us);
    }

    fn route(&self, from: &Queue, rules: &Rules, letter: &Outbound, to: &mut Targets) -> Message {
        self.route_outbound(from, rules, letter, to)
    }

    fn forget(&self, queue: &Arc<Queue>) {
        self.timers.forget(queue);
        let orphans: Vec<Arc<Queue>> = self.forget_queue(&mut lock(&self.index), queue);
        self.past.add_queue(queue);
        exchanges::discard(orphans);
    }
}
