//! A connection's consumers, and the order in which those that have deliveries get the socket.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use slab::Slab;
use smallvec::SmallVec;

use super::Origin;
use crate::dispatch::{SMALL_RING_SLOTS, Subscription};
use crate::engine::allowance::{CLIENTS, Claim, RINGS};
use crate::error::Error;
use crate::queue::{Entry, Flag};
use crate::sync::{FastPath, ReadyList, Signal, prefetch};

/// The memory of a consumer with a small ring.
const CONSUMER_BYTES: usize = 2560;
/// What each further slot takes, in a ring with the three lanes that it usually comes to at most.
const SLOT_BYTES: usize = 3 * 64;
const MAX_CONSUMERS: usize = 1_000_000;
/// A consumer that finds this many on its connection gets a bundled signal. Those are cheaper in a crowd, but dearer
/// alone, and lose the order in which consumers got their deliveries.
const UNBUNDLED_CONSUMERS: usize = 16;

/// What has woken a connection. It is one number on the connection's `ReadyList`.
#[derive(Clone, Copy)]
pub enum WakeKey {
    /// A channel, by its number. Channel 0 is the connection itself.
    Channel(u16),
    /// A consumer, by its key in [`Feeds`].
    Feed(usize),
}

/// The connection's end of one consumer.
pub struct Feed {
    /// Where its deliveries come from.
    pub subscription: Subscription,
    /// What its deliveries are settled through.
    pub origin: Rc<Origin>,
    channel: u16,
    /// Whether it is in `Feeds::due`.
    is_due: bool,
    /// Boxed, so that a feed fits few cache lines.
    _claims: Box<[Claim; 2]>,
}

/// All consumers of a connection, by the key that [`add`](Feeds::add) gave them.
#[derive(Default)]
pub struct Feeds {
    all: Slab<Feed>,
    /// The keys of the consumers that may have deliveries, in the order in which they are served.
    due: VecDeque<usize>,
}

impl From<WakeKey> for usize {
    fn from(key: WakeKey) -> usize {
        match key {
            WakeKey::Channel(number) => usize::from(number) * 2,
            WakeKey::Feed(index) => index * 2 + 1,
        }
    }
}

impl From<usize> for WakeKey {
    #[inline]
    fn from(key: usize) -> WakeKey {
        if key.is_multiple_of(2) { WakeKey::Channel((key / 2) as u16) } else { WakeKey::Feed(key / 2) }
    }
}

impl Feed {
    /// For a consumer that needs no acks, right after `first` was taken from it. Shows `send` the body of
    /// each further delivery that differs from `first` in nothing else, and takes it if `send` returns true.
    #[inline(always)]
    pub fn take_alike(&mut self, first: &Entry, mut send: impl FnMut(&[u8]) -> bool) {
        let (model, is_redelivered) = (&first.message, first.is(Flag::Redelivered));
        self.subscription.drop_while(
            #[inline(always)]
            |entry| {
                let is_plain = !entry.is(Flag::Tracked) && entry.is(Flag::Redelivered) == is_redelivered;
                if is_plain && let Some(body) = entry.message.body_if_like(model) {
                    send(body)
                } else {
                    false
                }
            },
        );
    }
}

impl Feeds {
    /// Refuses once the connection, or the process, has as many consumers as it may.
    pub fn check_room(&self) -> Result<(), Error> {
        if self.all.len() >= MAX_CONSUMERS {
            let text = format!("the connection has {MAX_CONSUMERS} consumers, which is the limit");
            return Err(Error::invalid(text));
        }
        CLIENTS.check()
    }

    /// The signal for a consumer that is about to subscribe. It names the connection until [`add`](Feeds::add).
    pub fn new_signal(&self, ready: &mut ReadyList) -> Signal {
        let key: usize = WakeKey::Channel(0).into();
        let is_one_of_many: bool = self.all.len() >= UNBUNDLED_CONSUMERS && FastPath::BundledSignals.is_on();
        if is_one_of_many { ready.bundled_signal(key) } else { ready.signal(key) }
    }

    /// Adds a consumer of `channel`, and returns its key.
    pub fn add(&mut self, channel: u16, subscription: Subscription) -> usize {
        let spec = &subscription.subscriber().spec;
        let tag = SmallVec::from(spec.tag.as_bytes());
        let _claims = Box::new([
            CLIENTS.claim(CONSUMER_BYTES + 3 * tag.len() + spec.arguments.weight()),
            RINGS.claim(subscription.ring_slots().saturating_sub(SMALL_RING_SLOTS) as usize * SLOT_BYTES),
        ]);
        let origin = Rc::new(Origin { acker: subscription.acker().clone(), tag: Some(tag) });
        if let Some(signal) = &spec.signal {
            signal.set_key(WakeKey::Feed(self.all.vacant_key()).into());
        }
        // Many connections only ever have one consumer, and a slab would start with room for four.
        self.all.reserve_exact(usize::from(self.all.capacity() == 0));
        let key = self.all.insert(Feed { channel, subscription, origin, is_due: false, _claims });
        self.mark_due(key);
        key
    }

    /// Takes a consumer out.
    pub fn remove(&mut self, key: usize) -> Feed {
        self.all.remove(key)
    }

    /// Puts a consumer in line to be served, unless it is there or has gone.
    #[inline]
    pub fn mark_due(&mut self, key: usize) {
        if self.all.get_mut(key).is_some_and(|feed| !std::mem::replace(&mut feed.is_due, true)) {
            self.due.push_back(key);
        }
    }

    /// Whether any consumer is in line.
    #[inline]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The key of the next consumer to serve, and its channel.
    #[inline]
    pub fn next_due(&mut self) -> Option<(usize, u16)> {
        loop {
            let key = self.due.pop_front()?;
            if let Some(feed) = self.all.get_mut(key) {
                feed.is_due = false;
                let channel = feed.channel;
                self.prefetch_next();
                return Some((key, channel));
            }
        }
    }

    /// Starts loading the next two consumers into the cache: the ring of the first, and the `Feed` of the
    /// second, which leads to its ring one call later.
    #[inline]
    fn prefetch_next(&self) {
        let due = |position: usize| self.all.get(*self.due.get(position)?);
        if let Some(feed) = due(0) {
            feed.subscription.prefetch();
            prefetch::<false, _>(Rc::as_ptr(&feed.origin));
            due(1).into_iter().for_each(|feed| prefetch::<false, _>(&raw const feed.subscription));
        }
    }
}

impl Index<usize> for Feeds {
    type Output = Feed;

    #[inline(always)]
    fn index(&self, key: usize) -> &Feed {
        &self.all[key]
    }
}

impl IndexMut<usize> for Feeds {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut Feed {
        &mut self.all[key]
    }
}
