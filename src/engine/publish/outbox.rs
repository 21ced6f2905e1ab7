//! Gathers the messages of one read, so that each queue takes its share of them in one turn.
//!
//! It keeps its last exchange and route until the topology's generation changes.

use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::is_ahead;
use crate::dispatch::{Queue, Targets};
use crate::engine::topology::{Destination, Exchange, Route, Vhost};
use crate::error::Error;
use crate::message::Message;
use crate::queue::Arrival;
use crate::routing::KEYS_AT_ONCE;
use crate::sync::{Receipt, push_with};

/// An empty outbox forgets its queues once it knows more than this, or has room for more messages.
const MAX_KEPT_BATCHES: usize = 4096;
const MAX_KEPT_MESSAGES: usize = 16_384;
/// A message that goes to more queues than this is *wide*. A batch of narrow ones is a short step by itself.
const MAX_NARROW_QUEUES: usize = 64;
/// How many copies of wide messages are made between two rests. With fewer, each queue would get too few at a
/// time to pay for bringing it into the cache. A persistent copy counts twice, as the store has to write it.
const MAX_WIDE_COPIES: usize = 65_536;

/// One publisher's messages, sorted by queue until the next [`flush`](Outbox::flush).
pub struct Outbox {
    /// How its messages come to their queues.
    pub arrival: Arrival,
    vhost: Arc<Vhost>,
    /// The generation of the topology in which `exchange` was chosen.
    generation: u64,
    /// What `generation` was at the last flush.
    flushed_generation: u64,
    exchange: Option<Arc<Exchange>>,
    /// Messages that have yet to be added to the counters of `exchange`.
    uncounted: u64,
    /// How many of the `uncounted` reached no queue and were not returned.
    dropped: u64,
    /// The exchanges after `exchange` on the last route, each with whether messages went on from there.
    passed: Vec<(Arc<Exchange>, bool)>,
    /// How many of the `uncounted` came before the last route, or are counted on `passed` already.
    counted_on_passed: u64,
    /// The key that `route` holds for, if `is_route_cached`.
    key: Vec<u8>,
    is_route_cached: bool,
    /// The queues of the last message, as indices into `batches`.
    route: SmallVec<[usize; 4]>,
    /// What else is known of that route.
    last: Route,
    /// Counts routes, so that a queue which is found twice in one is noticed.
    routes: u64,
    batches: Batches,
    /// The indices of the batches that hold messages.
    filled: Vec<usize>,
    fan_out: usize,
    /// The copies of wide messages since the publisher last rested.
    wide_copies: usize,
    /// About how many messages all batches have room for.
    capacity: usize,
}

/// One queue's part of the messages.
struct Batch {
    queue: Arc<Queue>,
    messages: Vec<(u32, Message)>,
    /// The value of `Outbox::routes` when a route last led to this queue.
    last_route: u64,
}

/// A batch for each queue that a route has led to.
#[derive(Default)]
struct Batches {
    all: Vec<Batch>,
    /// The index in `all` for the id of each queue.
    by_id: AHashMap<u64, usize>,
}

impl Batches {
    /// The index of the batch for `queue`, unless the route with that number has led there already.
    #[inline(always)]
    fn reach(&mut self, queue: &Arc<Queue>, route: u64) -> Option<usize> {
        let index = self.by_id.get(&queue.id).copied().unwrap_or_else(|| self.add(queue));
        (std::mem::replace(&mut self.all[index].last_route, route) != route).then_some(index)
    }

    #[cold]
    fn add(&mut self, queue: &Arc<Queue>) -> usize {
        self.by_id.insert(queue.id, self.all.len());
        self.all.push(Batch { queue: Arc::clone(queue), messages: Vec::new(), last_route: 0 });
        self.all.len() - 1
    }
}

/// Messages that go where the last one went. They are gathered for one queue, and copied for the others at the end.
pub struct Run<'a> {
    outbox: &'a mut Outbox,
    messages: Vec<(u32, Message)>,
    /// The length and the capacity that `messages` had at the start.
    before: (usize, usize),
}

impl Run<'_> {
    /// Like [`Outbox::add`].
    #[inline(always)]
    pub fn add(&mut self, position: u32, message: Message) {
        push_with(
            &mut self.messages,
            #[inline(always)]
            || (position, message),
        );
    }
}

impl Drop for Run<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.outbox.end_run(std::mem::take(&mut self.messages), self.before);
    }
}

/// Keeps empty slices from `memcmp`, whose masked load of their dangling pointers is very slow.
#[inline(always)]
fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && (one.is_empty() || one == other)
}

impl Outbox {
    /// An empty one.
    pub fn new(vhost: Arc<Vhost>) -> Outbox {
        Outbox {
            arrival: Arrival::default(),
            vhost,
            generation: 0,
            flushed_generation: 0,
            exchange: None,
            uncounted: 0,
            dropped: 0,
            passed: Vec::new(),
            counted_on_passed: 0,
            key: Vec::new(),
            is_route_cached: false,
            route: SmallVec::new(),
            last: Route::default(),
            routes: 0,
            batches: Batches::default(),
            filled: Vec::new(),
            fan_out: 0,
            wide_copies: 0,
            capacity: 0,
        }
    }

    /// Whether `exchange` is the one that was chosen, and the topology has not changed since.
    #[inline]
    pub fn has_exchange(&self, exchange: &[u8]) -> bool {
        self.generation == self.vhost.generation()
            && self.exchange.as_ref().is_some_and(|known| is_same(known.name.as_bytes(), exchange))
    }

    /// Routes the next messages through the exchange that `find` gives.
    pub fn choose_exchange(
        &mut self,
        find: impl FnOnce(&Vhost) -> Result<Arc<Exchange>, Error>,
    ) -> Result<(), Error> {
        self.forget_exchange();
        self.generation = self.vhost.generation();
        self.exchange = Some(find(&self.vhost)?);
        Ok(())
    }

    /// Makes the next message need a [`choose_exchange`](Outbox::choose_exchange).
    pub fn forget_exchange(&mut self) {
        self.count();
        self.passed.clear();
        (self.exchange, self.is_route_cached) = (None, false);
    }

    /// Counts the first `messages` of the `uncounted` on the exchanges that they passed.
    #[inline]
    fn count_passed(&mut self, messages: u64) {
        let new = messages - std::mem::replace(&mut self.counted_on_passed, messages);
        self.passed.iter().for_each(|(exchange, went_on)| exchange.count_forwarded(new, *went_on));
    }

    fn count(&mut self) {
        self.count_passed(self.uncounted);
        if let Some(exchange) = self.exchange.as_ref().filter(|_| self.uncounted > 0) {
            exchange.count(std::mem::take(&mut self.uncounted), std::mem::take(&mut self.dropped));
            self.counted_on_passed = 0;
        }
    }

    /// Notes that the message that has just found no queue goes back to its publisher.
    pub fn count_return(&mut self) {
        self.dropped = self.dropped.saturating_sub(1);
        self.exchange.as_ref().map(|exchange| exchange.returned.add(1));
    }

    /// Finds the queues of a message, and returns whether there are any.
    #[inline(always)]
    pub fn route(&mut self, key: &[u8], message: &Message) -> Result<bool, Error> {
        self.uncounted += 1;
        if !(self.is_route_cached
            && is_same(&self.key, key)
            && !Route::has_extra_keys(message.header_bytes()))
        {
            self.find_route(key, message)?;
        }
        if self.route.is_empty() {
            self.dropped += 1;
        }
        Ok(!self.route.is_empty())
    }

    fn find_route(&mut self, key: &[u8], message: &Message) -> Result<(), Error> {
        // The last of the `uncounted` is `message`.
        self.count_passed(self.uncounted - 1);
        let Outbox { vhost, exchange, passed, route, routes, batches, .. } = self;
        passed.clear();
        self.is_route_cached = false;
        route.clear();
        *routes += 1;
        let Some(exchange) = exchange else { return Ok(()) };
        let add_queue = |queue: &Arc<Queue>, _| {
            route.extend(batches.reach(queue, *routes));
        };
        let add_exchange = |next: &Arc<Exchange>, went_on| passed.push((Arc::clone(next), went_on));
        let found = vhost.router().trace(exchange, key, message, add_queue, add_exchange)?;
        (self.is_route_cached, self.last) = (!found.used_headers, found);
        key.clone_into(&mut self.key);
        Ok(())
    }

    /// Adds the message that was just routed. `position` names it in a verdict.
    #[inline(always)]
    pub fn add(&mut self, position: u32, message: Message) {
        if let ([only], false) = (&self.route[..], self.last.has_bcc) {
            return self.push(*only, position, message);
        }
        self.add_copies(position, message);
    }

    #[inline(never)]
    fn add_copies(&mut self, position: u32, message: Message) {
        let message = self.share(message);
        let route: SmallVec<[usize; 4]> = std::mem::take(&mut self.route);
        if self.last.has_bcc {
            route.iter().for_each(|index| self.push(*index, position, self.copy_for(*index, &message)));
        } else {
            route.iter().for_each(|index| self.push(*index, position, message.clone()));
        }
        self.route = route;
    }

    /// Counts the copies that the message which was just routed is about to get, and returns it ready for that.
    #[inline]
    pub fn share(&mut self, message: Message) -> Message {
        let copies = self.route.len();
        if copies > MAX_NARROW_QUEUES {
            self.wide_copies += if message.is_persistent() { 2 * copies } else { copies };
        }
        if message.is_small() { message } else { message.shared_by(copies, &self.vhost.services.meter) }
    }

    /// Whether a message with no headers, sent just as the last one was, goes to the same queues, and to
    /// some, and is not wide.
    #[inline]
    pub fn can_repeat(&self) -> bool {
        self.is_route_cached && (1..=MAX_NARROW_QUEUES).contains(&self.route.len())
    }

    /// Takes messages for which [`can_repeat`](Outbox::can_repeat) holds.
    #[inline(always)]
    pub fn repeats(&mut self) -> Run<'_> {
        let messages = std::mem::take(&mut self.batches.all[self.route[0]].messages);
        Run { before: (messages.len(), messages.capacity()), messages, outbox: self }
    }

    /// Gives the first queue of the route its `messages` back, and the others their copies of the new ones.
    fn end_run(&mut self, mut messages: Vec<(u32, Message)>, (start, capacity): (usize, usize)) {
        let (copies, new) = (self.route.len(), &mut messages[start..]);
        self.uncounted += new.len() as u64;
        if copies > 1 {
            for (_, message) in new.iter_mut().filter(|(_, message)| !message.is_small()) {
                *message = message.take().shared_by(copies, &self.vhost.services.meter);
            }
        }
        for index in &self.route[1..] {
            let others = &mut self.batches.all[*index].messages;
            self.filled.extend((others.is_empty() && !new.is_empty()).then_some(*index));
            self.capacity -= others.capacity().min(self.capacity);
            others.reserve(new.len());
            for (position, message) in &*new {
                push_with(
                    others,
                    #[inline(always)]
                    || (*position, message.clone()),
                );
            }
            self.capacity += others.capacity();
        }
        self.filled.extend((start == 0 && !new.is_empty()).then_some(self.route[0]));
        self.capacity += messages.capacity() - capacity;
        self.batches.all[self.route[0]].messages = messages;
    }

    /// Whether the exchange is not the default one, and goes by nothing but a message's key.
    #[inline]
    pub fn routes_by_key(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| !exchange.name.is_empty() && !exchange.reads_headers())
    }

    /// Where [`routes_by_key`](Outbox::routes_by_key) holds: routes and adds a message with no headers for each of
    /// `keys`, which `make` gives by the key's place among them. The first gets `position`, and the others the next.
    ///
    /// Returns how many it took. It stops at a message that is wide or goes on to another exchange, an alternate one
    /// included. Unless `may_drop`, it also stops at one that reaches no queue.
    #[inline]
    pub fn add_keyed(
        &mut self,
        position: u32,
        keys: &[&[u8]],
        may_drop: bool,
        mut make: impl FnMut(usize) -> Message,
    ) -> usize {
        self.count_passed(self.uncounted);
        self.passed.clear();
        self.is_route_cached = false;
        let Some(exchange) = &self.exchange else { return 0 };
        let (mut count, mut copies) = (keys.len(), [0; KEYS_AT_ONCE]);
        self.route.clear();
        let has_alternate = exchange.lookup_each(keys, |at, destination| match destination {
            Destination::Queue(queue) if copies[at] < MAX_NARROW_QUEUES => {
                if let Some(index) = self.batches.reach(queue, self.routes + 1 + at as u64) {
                    self.route.push(index);
                    copies[at] += 1;
                }
            }
            _ => count = count.min(at),
        });
        self.routes += keys.len() as u64;
        if has_alternate || !may_drop {
            count = copies[..count].iter().take_while(|copies| **copies > 0).count();
        }
        let all_routes = std::mem::take(&mut self.route);
        let mut rest: &[usize] = &all_routes;
        for (at, position) in (0..count).zip(position..) {
            let route: &[usize];
            (route, rest) = rest.split_at(copies[at]);
            match route {
                [] => self.dropped += 1,
                [only] => self.push(*only, position, make(at)),
                several => self.push_copies(several, position, make(at)),
            }
        }
        self.route = all_routes;
        self.route.clear();
        self.uncounted += count as u64;
        count
    }

    #[inline(never)]
    fn push_copies(&mut self, route: &[usize], position: u32, message: Message) {
        let message = message.shared_by(route.len(), &self.vhost.services.meter);
        route.iter().for_each(|index| self.push(*index, position, message.clone()));
    }

    /// Whether the publisher has made so many copies that it must flush and rest. Says so once.
    #[inline(always)]
    pub fn take_need_to_rest(&mut self) -> bool {
        self.wide_copies >= MAX_WIDE_COPIES && std::mem::take(&mut self.wide_copies) > 0
    }

    /// How many queues the last flush went to.
    #[inline]
    pub fn fan_out(&self) -> usize {
        self.fan_out
    }

    /// The queues of the message that was just routed.
    pub fn targets(&self) -> Targets {
        self.route.iter().map(|index| Arc::clone(&self.batches.all[*index].queue)).collect()
    }

    /// How many queues the message that was just routed has.
    pub fn routed_count(&self) -> usize {
        self.route.len()
    }

    /// Each queue of `message`, which was just routed, with its copy.
    pub fn copies(&self, message: &Message) -> impl Iterator<Item = (&Arc<Queue>, Message)> {
        self.route.iter().map(|index| (&self.batches.all[*index].queue, self.copy_for(*index, message)))
    }

    #[inline]
    fn copy_for(&self, index: usize, message: &Message) -> Message {
        self.last.copy_for(&self.batches.all[index].queue, message)
    }

    #[inline(always)]
    fn push(&mut self, index: usize, position: u32, message: Message) {
        let messages = &mut self.batches.all[index].messages;
        if messages.is_empty() {
            self.filled.push(index);
        }
        if messages.len() == messages.capacity() {
            self.capacity += messages.len().max(4);
        }
        push_with(
            messages,
            #[inline(always)]
            || (position, message),
        );
    }

    /// Hands the messages to their queues. Returns one that the publisher should let catch up.
    #[inline]
    pub fn flush(&mut self, receipt: Option<&Receipt>) -> Option<Arc<Queue>> {
        let mut behind: Option<Arc<Queue>> = None;
        self.fan_out = self.filled.len();
        let fence = receipt.and_then(|receipt| self.vhost.services.fence(receipt));
        for index in self.filled.drain(..) {
            let Batch { queue, messages, .. } = &mut self.batches.all[index];
            queue.publish_each(messages, self.arrival, receipt);
            if is_ahead(&self.vhost.services, queue) {
                behind = Some(Arc::clone(queue));
            }
        }
        drop(fence);
        self.count();
        // A queue that has been deleted is let go of here.
        let is_stale = std::mem::replace(&mut self.flushed_generation, self.generation) != self.generation;
        if is_stale || self.batches.all.len() > MAX_KEPT_BATCHES || self.capacity > MAX_KEPT_MESSAGES {
            self.batches.all.clear();
            self.batches.by_id.clear();
            (self.is_route_cached, self.capacity) = (false, 0);
        }
        behind
    }
}
