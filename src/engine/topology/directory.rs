//! A virtual host's queues and exchanges by name, as snapshots that readers never wait for.

use std::sync::{Arc, LazyLock};

use rpds::{HashTrieMap, HashTrieMapSync};

use super::exchange::Exchange;
use super::queue::{Caller, Declared};
use crate::error::{Error, ErrorKind};
use crate::sync::{Generation, Latch, Snapshot};

/// How many pieces the queue table has, so that a change disturbs the readers of only one.
const SHARDS: usize = 16;

/// Things by name. A copy shares all but the path to a change.
type Names<T> = HashTrieMapSync<Arc<str>, Arc<T>>;

/// What one virtual host has. The methods that change it are only for the holder of that host's lock.
pub(super) struct Directory {
    vhost: Arc<str>,
    queues: [Snapshot<Names<Declared>>; SHARDS],
    exchanges: Snapshot<Names<Exchange>>,
    /// Advances with every change that could alter a route.
    generation: Generation,
    ended: Latch<Error>,
}

impl Directory {
    pub(super) fn new(vhost: &Arc<str>) -> Directory {
        Directory {
            vhost: Arc::clone(vhost),
            queues: std::array::from_fn(|_| Snapshot::new(HashTrieMap::new_sync())),
            exchanges: Snapshot::new(HashTrieMap::new_sync()),
            generation: Generation::default(),
            ended: Latch::default(),
        }
    }

    /// The name of the virtual host.
    pub(super) fn vhost(&self) -> &str {
        &self.vhost
    }

    #[inline]
    pub(super) fn generation(&self) -> u64 {
        self.generation.get()
    }

    /// Tells publishers that the routes which they have cached may be wrong. Comes after the change.
    pub(super) fn invalidate_routes(&self) {
        self.generation.advance();
    }

    #[inline]
    pub(super) fn ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    /// From now on [`queue`](Directory::queue) and [`exchange`](Directory::exchange) fail with `why`.
    pub(super) fn end(&self, why: Error) {
        self.ended.set(why);
        self.invalidate_routes();
    }

    pub(super) fn title(&self, noun: &str, name: &str) -> String {
        format!("{noun} '{name}' in vhost '{}'", self.vhost)
    }

    pub(super) fn not_found(&self, noun: &str, name: &str) -> Error {
        let missing = || Error::new(ErrorKind::NotFound, format!("no {}", self.title(noun, name)));
        self.ended().cloned().unwrap_or_else(missing)
    }

    /// Refuses one more of `what` if `count` has reached `limit`.
    pub(super) fn check_count(&self, count: usize, limit: usize, what: &str) -> Result<(), Error> {
        if count < limit {
            return Ok(());
        }
        let text = format!("vhost '{}' has {limit} {what}, which is the limit", self.vhost);
        Err(Error::new(ErrorKind::ResourceLimit, text))
    }

    fn shard(&self, name: &str) -> &Snapshot<Names<Declared>> {
        static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(ahash::RandomState::new);
        &self.queues[HASHER.hash_one(name) as usize % SHARDS]
    }

    /// Calls `found` with the queue called `name`, hidden or not, unless it was deleted.
    #[inline]
    pub(super) fn with_queue<T>(&self, name: &str, found: impl FnOnce(&Arc<Declared>) -> T) -> Option<T> {
        self.shard(name).load().get(name).filter(|declared| !declared.is_deleted()).map(found)
    }

    /// What is listed under `name`, even if it was deleted and is yet to be removed.
    pub(super) fn listed_queue(&self, name: &str) -> Option<Arc<Declared>> {
        self.shard(name).load().get(name).cloned()
    }

    pub(super) fn find_queue(&self, name: &str) -> Result<Arc<Declared>, Error> {
        let found = self.with_queue(name, Arc::clone).filter(|it| !it.is_hidden() && self.ended().is_none());
        found.ok_or_else(|| self.not_found("queue", name))
    }

    pub(super) fn queue(&self, name: &str, caller: Caller) -> Result<Arc<Declared>, Error> {
        let declared = self.find_queue(name)?;
        declared.check_caller(caller).map(|()| declared)
    }

    /// Every listed queue, hidden and deleted ones included, in no particular order.
    pub(super) fn all_queues(&self) -> Vec<Arc<Declared>> {
        self.queues.iter().flat_map(|shard| shard.load().values().cloned().collect::<Vec<_>>()).collect()
    }

    pub(super) fn insert_queue(&self, declared: &Arc<Declared>) {
        let name = &declared.queue.name;
        self.shard(name).edit(|names| names.insert_mut(Arc::clone(name), Arc::clone(declared)));
        self.invalidate_routes();
    }

    pub(super) fn remove_queue(&self, name: &str) {
        self.shard(name).edit(|names| names.remove_mut(name));
    }

    /// Calls `found` with the exchange called `name`, even if the virtual host has ended.
    #[inline]
    pub(super) fn with_exchange<T>(&self, name: &str, found: impl FnOnce(&Arc<Exchange>) -> T) -> Option<T> {
        self.exchanges.load().get(name).map(found)
    }

    pub(super) fn exchange(&self, name: &str) -> Result<Arc<Exchange>, Error> {
        let found = self.with_exchange(name, Arc::clone).filter(|_| self.ended().is_none());
        found.ok_or_else(|| self.not_found("exchange", name))
    }

    /// The exchanges, in no particular order.
    pub(super) fn all_exchanges(&self) -> Vec<Arc<Exchange>> {
        self.exchanges.load().values().cloned().collect()
    }

    pub(super) fn exchange_count(&self) -> usize {
        self.exchanges.load().size()
    }

    pub(super) fn insert_exchange(&self, exchange: &Arc<Exchange>) {
        self.exchanges.edit(|names| names.insert_mut(Arc::clone(&exchange.name), Arc::clone(exchange)));
        self.invalidate_routes();
    }

    pub(super) fn remove_exchange(&self, name: &str) {
        self.exchanges.edit(|names| names.remove_mut(name));
    }
}
