//! From where a message can come to a queue: through bindings, alternates and dead letters.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::exchange::{ALTERNATE, Destination};
use super::vhost::Vhost;
use crate::dispatch::Queue;
use crate::message::Table;

/// What leads to each exchange, apart from bindings. It holds for as long as nothing is declared.
pub struct Feeders {
    vhost: Arc<Vhost>,
    by_exchange: AHashMap<String, Vec<Destination>>,
    /// The queues whose dead letters go by name to one other, under that name.
    by_queue: AHashMap<String, Vec<Destination>>,
}

/// A queue, and all that can send a message on to it. Routing keys are left aside, so it may be too much.
#[derive(Default)]
pub struct Upstream {
    /// The ids of the queues and exchanges.
    pub ids: AHashSet<u64>,
    /// The queues, those of delaying exchanges included.
    pub queues: Vec<Arc<Queue>>,
}

impl Feeders {
    /// Looks at every queue and exchange of `vhost`.
    pub fn of(vhost: &Arc<Vhost>) -> Feeders {
        let mut feeders =
            Feeders { vhost: Arc::clone(vhost), by_exchange: AHashMap::new(), by_queue: AHashMap::new() };
        for declared in vhost.queues() {
            let rules = declared.queue.rules();
            let list = match (&rules.dead_letter_exchange, &rules.dead_letter_key) {
                (None, _) => continue,
                (Some(exchange), Some(key)) if exchange.is_empty() => feeders.by_queue.entry(key.clone()),
                (Some(exchange), _) => feeders.by_exchange.entry(exchange.clone()),
            };
            list.or_default().push(Destination::Queue(Arc::clone(&declared.queue)));
        }
        for exchange in vhost.exchanges() {
            let named = |table: &Table| table.get(ALTERNATE)?.as_str().map(String::from);
            let of_policy = || named(&vhost.exchange_policy(&exchange.name)?.definition);
            if let Some(alternate) = named(&exchange.spec.arguments).or_else(of_policy) {
                let feeder = Destination::Exchange(Arc::clone(&exchange.name));
                feeders.by_exchange.entry(alternate).or_default().push(feeder);
            }
        }
        feeders
    }

    /// What is upstream of `queue`, under the bindings that there are now.
    pub fn upstream_of(&self, queue: &Arc<Queue>) -> Upstream {
        let mut found = Upstream::default();
        let mut to_visit = vec![Destination::Exchange("".into()), Destination::Queue(Arc::clone(queue))];
        while let Some(next) = to_visit.pop() {
            let (id, queue, feeders) = match &next {
                Destination::Queue(queue) => {
                    (queue.id, Some(Arc::clone(queue)), self.by_queue.get(&*queue.name))
                }
                Destination::Exchange(name) => {
                    let Ok(exchange) = self.vhost.exchange(name) else { continue };
                    (exchange.id, exchange.holding.clone(), self.by_exchange.get(&**name))
                }
            };
            if found.ids.insert(id) {
                found.queues.extend(queue);
                to_visit.extend(feeders.into_iter().flatten().cloned());
                to_visit.extend(
                    self.vhost.bindings_to(&next).into_iter().map(|it| Destination::Exchange(it.source)),
                );
            }
        }
        found
    }
}

impl Upstream {
    /// Ends once all of the queues are empty at one moment. Nothing may be published to them meanwhile.
    pub async fn drained(self) {
        let mut before = None;
        loop {
            let mut published = Vec::with_capacity(self.queues.len());
            for queue in &self.queues {
                published.push(queue.await_empty().await.ok());
                // A queue that has ended sends nothing more.
                drop(queue.await_forwarded().await);
            }
            // A queue that was empty twice, and was sent nothing in between, was empty all the while.
            if before.as_ref() == Some(&published) {
                return;
            }
            before = Some(published);
        }
    }
}
