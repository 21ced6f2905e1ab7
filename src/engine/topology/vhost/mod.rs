//! One virtual host. The operations on its queues, exchanges and policies each have a file here.

mod announce;
mod exchanges;
mod limits;
mod policies;
mod preview;
mod queues;
mod recovery;
mod update;

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::death;
use super::directory::Directory;
use super::editor::{self, Churn, Editor, Indexes};
use super::journal::Journal;
use super::policies::Policies;
use super::queue_type::QueueType;
use super::route::Router;
use super::traffic::{PastTraffic, Traffic};
use crate::dispatch::{Host, Queue, Services, Targets};
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::events::Events;
use crate::engine::limits::Limits;
use crate::engine::timers::Timers;
use crate::error::Error;
use crate::message::Message;
use crate::queue::{Outbound, Rules};
use crate::sync::{Snapshot, lock};

/// The memory of a virtual host without its exchanges.
const VHOST_BYTES: usize = 4096;
/// How long the lock is left to others between two steps of removing a deleted queue's bindings.
const UNBIND_PAUSE: Duration = Duration::from_micros(200);

type Work = Box<dyn FnOnce(&Vhost) + Send>;

/// What all virtual hosts of an engine use.
#[derive(Clone)]
pub(super) struct Shared {
    pub(super) services: Arc<Services>,
    pub(super) timers: Arc<Timers>,
    pub(super) churn: Arc<Churn>,
    pub(super) events: Arc<Events>,
}

/// A virtual host's description and defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VhostSpec {
    /// Free text, for people to read.
    pub description: String,
    /// Free labels, for people to read.
    pub tags: Vec<String>,
    /// The type of a durable queue that names none.
    pub default_queue_type: QueueType,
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
    limits: Snapshot<Limits>,
    directory: Directory,
    policies: Policies,
    journal: Journal,
    indexes: Mutex<Indexes>,
    shared: Shared,
    /// What its queues call back to.
    me: Weak<Vhost>,
    _claim: Claim,
}

impl Vhost {
    pub(super) fn new(id: u64, name: &str, spec: VhostSpec, shared: &Shared) -> Arc<Vhost> {
        let (name, services) = (Arc::from(name), &shared.services);
        Arc::new_cyclic(|me| Vhost {
            id,
            directory: Directory::new(&name),
            name,
            services: Arc::clone(services),
            past: PastTraffic::default(),
            spec: Snapshot::new(spec),
            limits: Snapshot::default(),
            policies: Policies::default(),
            journal: Journal::new(services),
            indexes: Mutex::default(),
            shared: shared.clone(),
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
        self.unsorted_exchanges().iter().for_each(|exchange| sum.add_exchange(exchange));
        sum.get()
    }

    /// Runs `change` under the lock, and then records its events.
    fn edit<T>(&self, change: impl FnOnce(&mut Editor<'_>) -> T) -> T {
        let change = |editor: &mut Editor<'_>| (change(editor), editor.claim_leftovers());
        let ((result, has_leftovers), events) = editor::edit(
            &self.indexes,
            &self.directory,
            &self.journal,
            &self.shared.churn,
            &self.past,
            change,
        );
        events.into_iter().for_each(|event| self.record(event));
        if has_leftovers {
            self.on_own_thread(Box::new(Vhost::unbind_leftovers));
        }
        result
    }

    fn unbind_leftovers(&self) {
        while self.edit(|editor| editor.unbind_leftovers()) {
            std::thread::sleep(UNBIND_PAUSE);
        }
    }

    /// Runs `work`, which removes very many bindings, on a new thread. If the system refuses one, it runs on this.
    fn on_own_thread(&self, work: Work) {
        let (me, shared) = (self.me.upgrade(), Arc::new(Mutex::new(Some(work))));
        let own = Arc::clone(&shared);
        let run = |work: &Mutex<Option<Work>>, vhost: &Vhost| {
            let work = lock(work).take();
            work.into_iter().for_each(|work| work(vhost));
        };
        let threads = self.shared.timers.threads();
        if threads.spawn("leveret-unbind", move || me.iter().for_each(|me| run(&shared, me))).is_err() {
            run(&own, self);
        }
    }

    /// Runs `change` under the lock, unless the virtual host has ended.
    fn try_edit<T>(&self, change: impl FnOnce(&mut Editor<'_>) -> Result<T, Error>) -> Result<T, Error> {
        self.edit(|editor| self.ended().cloned().map_or_else(|| change(editor), Err))
    }
}

impl Host for Vhost {
    fn name(&self) -> &str {
        &self.name
    }

    fn request_tick(&self, queue: &Arc<Queue>, at_us: u64) {
        self.shared.timers.request(queue, at_us);
    }

    fn wake_timers(&self, at_us: u64) {
        self.shared.timers.wake(at_us);
    }

    fn route(&self, from: &Queue, rules: &Rules, letter: &Outbound, to: &mut Targets) -> Message {
        death::route(&self.directory, from, rules, letter, self.services.clock.wall_us(), to)
    }

    fn request_eviction(&self, queue: &Arc<Queue>) {
        self.shared.timers.request_eviction(queue);
    }

    fn request_sample_end(&self) -> bool {
        self.shared.timers.request_sample_end()
    }

    fn forget(&self, queue: &Arc<Queue>) {
        self.shared.timers.forget(queue);
        self.edit(|editor| editor.remove_queue(queue));
        self.past.add_queue(queue);
    }
}
