//! Counts the handles that can publish, so that a consumer ends once nothing more can come to it.
//!
//! Every `Engine`, `Queue` and `Exchange` has a [`Grant`], which its clones share. A queue that the library consumes
//! from is listed under one grant that can still reach it. When that goes, the queue is listed under another. If
//! there is none, it is sealed as soon as it and the queues that feed it are empty. Publishing never comes here.

use std::sync::{Arc, Mutex, Weak};

use ahash::AHashMap;

use super::place::LocalQueue;
use super::replies::Replies;
use crate::engine::topology::{Feeders, Vhost};
use crate::engine::{detach, queues};
use crate::sync::lock;

/// In the place of an id: an `Engine` can reach every queue.
const EVERYTHING: u64 = u64::MAX;

/// The ability to publish to one queue or exchange, or to all.
pub(super) struct Grant {
    id: u64,
    shared: Arc<Shared>,
}

/// What all handles on one engine share.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    replies: Replies,
}

#[derive(Default)]
struct State {
    /// How many grants there are for each id.
    counts: AHashMap<u64, usize>,
    /// Under the id of a grant, the queues that it keeps open, each under its own id.
    kept_open: AHashMap<u64, AHashMap<u64, Consumed>>,
    /// By virtual host. They are made only once no `Engine` is left, and so nothing more is declared.
    feeders: AHashMap<u64, Feeders>,
}

type Consumed = (Weak<queues::Queue>, Weak<Vhost>);

impl Grant {
    /// The first grant of a new engine.
    pub(super) fn for_engine() -> Arc<Grant> {
        Grant::new(&Arc::default(), EVERYTHING)
    }

    /// A grant for the queue or exchange `id` of the same engine.
    pub(super) fn narrowed_to(&self, id: u64) -> Arc<Grant> {
        Grant::new(&self.shared, id)
    }

    fn new(shared: &Arc<Shared>, id: u64) -> Arc<Grant> {
        *lock(&shared.state).counts.entry(id).or_default() += 1;
        Arc::new(Grant { id, shared: Arc::clone(shared) })
    }

    pub(super) fn replies(&self) -> &Replies {
        &self.shared.replies
    }

    /// Has the consumers of this grant's own queue ended once nothing more can come.
    pub(super) fn watch(&self, LocalQueue { queue, vhost, .. }: &LocalQueue) {
        lock(&self.shared.state).list(self.id, queue, vhost);
    }

    /// To be called after a route has been taken away.
    pub(super) fn review(&self) {
        let mut state = lock(&self.shared.state);
        if !state.counts.contains_key(&EVERYTHING) {
            let all = std::mem::take(&mut state.kept_open);
            let endings = state.relist(all.into_values().flat_map(AHashMap::into_values));
            drop(state);
            endings.into_iter().for_each(|ending| drop(detach(ending)));
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        let count = state.counts.entry(self.id).or_insert(1);
        *count -= 1;
        if *count == 0 {
            state.counts.remove(&self.id);
            let queues = state.kept_open.remove(&self.id).unwrap_or_default();
            let endings = state.relist(queues.into_values());
            drop(state);
            endings.into_iter().for_each(|ending| drop(detach(ending)));
        }
    }
}

impl State {
    fn list(&mut self, grant: u64, queue: &Arc<queues::Queue>, vhost: &Arc<Vhost>) {
        let queues = self.kept_open.entry(grant).or_default();
        if queues.len() == queues.capacity() {
            queues.retain(|_, (queue, _)| queue.upgrade().is_some_and(|queue| queue.ended().is_none()));
            let kept = queues.len();
            queues.reserve(kept);
        }
        queues.insert(queue.id, (Arc::downgrade(queue), Arc::downgrade(vhost)));
    }

    /// Lists each queue under a grant that reaches it. For each of the rest, returns the work that ends it.
    fn relist<I: Iterator<Item = Consumed>>(&mut self, queues: I) -> Vec<impl Future<Output = ()> + use<I>> {
        let mut endings = Vec::new();
        for (queue, vhost) in queues.filter_map(|(queue, vhost)| queue.upgrade().zip(vhost.upgrade())) {
            if queue.ended().is_some() {
                continue;
            }
            if self.counts.contains_key(&EVERYTHING) {
                self.list(EVERYTHING, &queue, &vhost);
                continue;
            }
            let upstream =
                self.feeders.entry(vhost.id).or_insert_with(|| Feeders::of(&vhost)).upstream_of(&queue);
            match upstream.ids.iter().find(|id| self.counts.contains_key(id)) {
                Some(grant) => self.list(*grant, &queue, &vhost),
                None => endings.push(async move {
                    upstream.drained().await;
                    // An error means that the queue has ended by itself.
                    drop(queue.seal().await);
                }),
            }
        }
        endings
    }
}
