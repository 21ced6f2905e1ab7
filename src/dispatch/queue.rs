//! What all threads share of a queue: its name, its turn with the commands that wait for it, and its direct path.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::deferred::Deferred;
use super::direct::DirectPath;
use super::dispatcher::Dispatcher;
use super::forward::{Forwarder, Messages};
use super::group::Participant;
use super::lifetime::Lifetime;
use super::records::Records;
use super::services::Services;
use super::stats::Totals;
use super::subscriber::SubscriberId;
use super::watchers::Watchers;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Entry, NEVER, Outbound, Outcome, Rules, Storage};
use crate::sync::{Counter, Gate, Gauge, Generation, Latch, Share, Snapshot, Spares, Turn, thread_local};

/// Publishers wait for a queue whose inbox holds more than this.
const INBOX_BYTES: u64 = 1 << 20;

/// The queues that a message goes to, each once.
pub type Targets = SmallVec<[Arc<Queue>; 4]>;

/// The calls from a queue up to whatever it is part of. Those that are made in its turn take no lock, log
/// nothing and run no queue.
pub trait Host: Send + Sync {
    /// The name of the virtual host.
    fn name(&self) -> &str;

    /// Asks for [`Queue::tick`] to be called once `at_us` has come. Called in the queue's turn.
    fn request_tick(&self, queue: &Arc<Queue>, at_us: u64);

    /// Has the timers look at the requests, the earliest of which is for `at_us`. Called after the release.
    fn wake_timers(&self, at_us: u64);

    /// Finds the queues that an outbound message goes on to, and returns it as they are to get it. Called in
    /// the turn of `from`.
    fn route(&self, from: &Queue, rules: &Rules, outbound: &Outbound, to: &mut Targets) -> Message;

    /// Asks for [`Queue::evict`] to be called once memory is short. Called after the release. A host that never
    /// does so leaves the queue's messages where they are.
    fn request_eviction(&self, _queue: &Arc<Queue>) {}

    /// Asks for the sample of the time that has just been taken to be ended once it is old. Called in the turn.
    /// Returns true if that needs a [`wake_timers`](Host::wake_timers).
    fn request_sample_end(&self) -> bool {
        false
    }

    /// Forgets a queue that was deleted. Called after the release.
    fn forget(&self, queue: &Arc<Queue>);
}

/// One incarnation of a queue. Two are equal only if they are the same.
pub struct Queue {
    /// Never used for anything else, also after a restart. The queue's scope in the store.
    pub id: u64,
    /// Its name in its virtual host.
    pub name: Arc<str>,
    /// What the store does for it.
    pub storage: Storage,
    turn: Turn<State, Command>,
    direct: DirectPath,
    services: Arc<Services>,
    host: Weak<dyn Host>,
    ended: Latch<Error>,
    final_totals: Latch<Box<Totals>>,
    rules: Snapshot<Arc<Rules>>,
    /// The memory of the messages that wait in the inbox.
    inbox_bytes: Counter,
    /// Odd while the queue is [behind](Dispatcher::commit).
    behind: Generation,
    sealed: Latch<()>,
}

/// What the turn guards.
pub(super) struct State {
    pub(super) dispatcher: Dispatcher,
    pub(super) records: Records,
    /// Present once a message has left for other queues.
    pub(super) forwarder: Option<Box<Forwarder>>,
    /// The rest of a command that is too large for one hold. It comes before all that is in the inbox.
    pub(super) unfinished: Option<Call>,
    pub(super) lifetime: Lifetime,
    pub(super) extractors: Extractors,
    /// Present while anybody waits, and once the queue is sealed.
    pub(super) watchers: Option<Box<Watchers>>,
    pub(super) gauge: Gauge,
    /// When the host will next call [`Queue::tick`].
    pub(super) next_tick_us: u64,
    /// Whether a delete that asked for an empty queue has ended it.
    pub(super) was_deleted_as_empty: bool,
}

/// While a scan takes messages out of a queue: the calls that let the next ones start.
pub(super) type Extractors = Option<VecDeque<Box<dyn FnOnce() + Send>>>;

/// What one thread has to do once it has released the turn.
#[derive(Default)]
pub(super) struct AfterRelease {
    pub(super) deferred: Deferred,
    /// Queues that it has left dead letters for.
    pub(super) to_run: Vec<Arc<Queue>>,
}

/// What a thread leaves for the holder of the turn.
pub(super) enum Command {
    Publish(QueuedPublish),
    Settle(Settlement),
    /// The consumer at this index may have room again.
    Resume(u32),
    /// Anything that is too rare to need a form of its own.
    Call(Call),
}

pub(super) type Call = Box<dyn FnOnce(&Arc<Queue>, &mut State, &mut AfterRelease) + Send>;

/// Messages that wait in an inbox.
pub(super) struct QueuedPublish {
    pub(super) messages: Messages,
    pub(super) arrival: Arrival,
    pub(super) share: Option<Share>,
    pub(super) participant: Option<Participant>,
    memory_bytes: u64,
}

/// Deliveries of one consumer that end the same way.
pub(super) struct Settlement {
    /// `None` for fetched messages.
    pub(super) holder: Option<SubscriberId>,
    pub(super) outcome: Outcome,
    pub(super) entries: SmallVec<[Entry; 1]>,
    pub(super) participant: Option<Participant>,
}

thread_local! {
    static SPARES: RefCell<Spares<Command>> = RefCell::default();
}

/// Lends this thread's spare nodes, or none if the thread is ending.
pub(super) fn with_spares<R>(lend: impl FnOnce(&mut Spares<Command>) -> R) -> R {
    let mut spares = SPARES.try_with(RefCell::take).unwrap_or_default();
    let result = lend(&mut spares);
    drop(SPARES.try_with(|kept| kept.replace(spares)));
    result
}

impl Queue {
    /// An empty queue. A durable one needs its scope created in the store before its first message.
    pub fn new(
        id: u64,
        name: Arc<str>,
        durable: bool,
        rules: Rules,
        services: &Arc<Services>,
        host: Weak<dyn Host>,
    ) -> Arc<Queue> {
        let storage = match services.store {
            None => Storage::Memory,
            Some(_) if durable => Storage::Durable,
            Some(_) => Storage::Paged,
        };
        let (rules, direct) = (rules.shared(), DirectPath::default());
        let mut dispatcher = Dispatcher::new(id, Arc::clone(&rules), storage, services);
        let gate = dispatcher.gate(&direct);
        let state = State {
            dispatcher,
            records: Records::default(),
            forwarder: None,
            unfinished: None,
            lifetime: Lifetime::default(),
            extractors: None,
            watchers: None,
            gauge: Gauge::new(&services.meter),
            next_tick_us: NEVER,
            was_deleted_as_empty: false,
        };
        Arc::new(Queue {
            id,
            name,
            storage,
            turn: Turn::new(state, gate),
            direct,
            services: Arc::clone(services),
            host,
            ended: Latch::default(),
            final_totals: Latch::default(),
            rules: Snapshot::new(rules),
            inbox_bytes: Counter::default(),
            behind: Generation::default(),
            sealed: Latch::default(),
        })
    }

    /// Why the queue has stopped, if it has: it was deleted, the engine closed, or it failed.
    #[inline]
    pub fn ended(&self) -> Option<&Error> {
        self.ended.get()
    }

    /// Whether it has been [sealed](Queue::seal).
    pub fn is_sealed(&self) -> bool {
        self.sealed.get().is_some()
    }

    /// For the turn.
    pub(super) fn mark_sealed(&self) {
        self.sealed.set(());
    }

    /// All that the queue did, once it has stopped.
    pub fn final_totals(&self) -> Option<Totals> {
        self.final_totals.get().map(|totals| **totals)
    }

    /// The rules in force.
    pub fn rules(&self) -> Arc<Rules> {
        Arc::clone(&**self.rules.load())
    }

    /// Asks the rules in force one thing. Unlike a clone, that writes nothing which other queues share.
    #[inline]
    pub fn has_rule(&self, holds: impl FnOnce(&Rules) -> bool) -> bool {
        holds(&self.rules.load())
    }

    /// Whether it keeps its messages for every consumer to read.
    pub fn is_stream(&self) -> bool {
        self.rules.load().stream.is_some()
    }

    /// Refuses `action`, which would take messages out, if the queue is a stream.
    pub fn check_not_stream(&self, action: &str) -> Result<(), Error> {
        let refusal = || {
            Error::new(ErrorKind::Unsupported, format!("{self} is a stream, and does not support {action}"))
        };
        if self.is_stream() { Err(refusal()) } else { Ok(()) }
    }

    /// Whether publishers have outrun the holder of the turn.
    #[inline]
    pub fn is_inbox_full(&self) -> bool {
        self.inbox_bytes() > INBOX_BYTES
    }

    #[inline(always)]
    pub(super) fn turn(&self) -> &Turn<State, Command> {
        &self.turn
    }

    #[inline(always)]
    pub(super) fn direct(&self) -> &DirectPath {
        &self.direct
    }

    /// What it shares with the other queues of its engine.
    #[inline(always)]
    pub fn services(&self) -> &Arc<Services> {
        &self.services
    }

    /// `None` once the engine is going.
    pub(super) fn host(&self) -> Option<Arc<dyn Host>> {
        self.host.upgrade()
    }

    /// Whether it has stopped because it was deleted.
    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.ended().is_some_and(|error| error.kind() == ErrorKind::Deleted)
    }

    /// For the turn. Returns false if the queue had stopped already.
    pub(super) fn set_ended(&self, error: Error, totals: Totals) -> bool {
        self.final_totals.set(Box::new(totals));
        self.ended.set(error)
    }

    /// For the turn.
    pub(super) fn publish_rules(&self, rules: Arc<Rules>) {
        self.rules.store(rules);
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.behind.get() % 2 == 1
    }

    /// For the turn.
    #[inline(always)]
    pub(super) fn set_behind(&self, is_behind: bool) {
        if is_behind != self.is_behind() {
            self.behind.advance();
        }
    }

    #[inline]
    pub(super) fn inbox_bytes(&self) -> u64 {
        self.inbox_bytes.get()
    }

    /// A command that publishes `messages`. They count as in the inbox until [`unqueue`](Queue::unqueue).
    pub(super) fn queued(
        &self,
        messages: Messages,
        arrival: Arrival,
        share: Option<Share>,
        participant: Option<Participant>,
    ) -> Command {
        let memory_bytes = messages.iter().map(|(_, message)| message.weight() as u64).sum();
        self.inbox_bytes.add(memory_bytes);
        Command::Publish(QueuedPublish { messages, arrival, share, participant, memory_bytes })
    }

    pub(super) fn unqueue(&self, publish: &QueuedPublish) {
        self.inbox_bytes.sub(publish.memory_bytes);
    }

    /// Leaves a command without running it. The caller must see to it that somebody runs the inbox.
    pub(super) fn leave(&self, command: Command, gate: Gate) {
        with_spares(|spares| self.turn.leave(command, gate, spares));
    }
}

/// As errors name it: `queue 'jobs' in vhost '/'`.
impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue '{}'", self.name)?;
        self.host().map_or(Ok(()), |host| write!(f, " in vhost '{}'", host.name()))
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Queue) -> bool {
        self.id == other.id
    }
}

impl Eq for Queue {}

/// By age. What is done to several queues is done in this order, so that a simulation can be replayed.
impl Ord for Queue {
    fn cmp(&self, other: &Queue) -> Ordering {
        self.id.cmp(&other.id)
    }
}

impl PartialOrd for Queue {
    fn partial_cmp(&self, other: &Queue) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Queue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
