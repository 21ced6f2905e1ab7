//! A connection's consumers, and the order in which those that have deliveries get the socket.

use std::collections::VecDeque;
use std::rc::Rc;

use slab::Slab;
use smallvec::SmallVec;

use super::session::Key;
use crate::dispatch::{Handle, Subscription};
use crate::engine::allowance::{CLIENTS, Claim};
use crate::sync::prefetch;

/// The memory of an idle consumer.
const CONSUMER_BYTES: usize = 2560;

/// One consumer.
pub(super) struct Feed {
    pub(super) channel: u16,
    pub(super) subscription: Subscription,
    pub(super) origin: Rc<Origin>,
    is_due: bool,
    _claim: Claim,
}

/// Where a delivery came from. Counted without atomics, as each unsettled delivery holds it.
pub(super) struct Origin {
    pub(super) handle: Handle,
    /// The consumer's tag. `None` for a fetch. One of the usual length saves each delivery a pointer.
    pub(super) tag: Option<SmallVec<[u8; 40]>>,
}

#[derive(Default)]
pub(super) struct Feeds {
    pub(super) all: Slab<Feed>,
    /// Those that may have deliveries.
    due: VecDeque<usize>,
}

impl Feeds {
    pub(super) fn add(&mut self, channel: u16, subscription: Subscription) -> usize {
        let tag: SmallVec<[u8; 40]> = subscription.link().spec.tag.as_bytes().into();
        let _claim: Claim =
            CLIENTS.claim(CONSUMER_BYTES + 3 * tag.len() + subscription.link().spec.arguments.weight());
        let origin: Rc<Origin> = Rc::new(Origin { handle: subscription.handle().clone(), tag: Some(tag) });
        if let Some(signal) = &subscription.link().spec.signal {
            signal.set_key(Key::Feed(self.all.vacant_key()).into());
        }
        let key: usize = self.all.insert(Feed { channel, subscription, origin, is_due: false, _claim });
        self.mark_due(key);
        key
    }

    #[inline]
    pub(super) fn mark_due(&mut self, key: usize) {
        if self.all.get_mut(key).is_some_and(|feed| !std::mem::replace(&mut feed.is_due, true)) {
            self.due.push_back(key);
        }
    }

    #[inline]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The next consumer to serve, and its channel.
    #[inline]
    pub(super) fn next_due(&mut self) -> Option<(usize, u16)> {
        loop {
            let key: usize = self.due.pop_front()?;
            if let Some(feed) = self.all.get_mut(key) {
                feed.is_due = false;
                let channel: u16 = feed.channel;
                self.warm_the_next();
                return Some((key, channel));
            }
        }
    }

    /// Asks for the memory of those that come next, one pointer further at each step.
    #[inline]
    fn warm_the_next(&self) {
        let due = |place: usize| self.all.get(*self.due.get(place)?);
        if let Some(feed) = due(0) {
            feed.subscription.warm();
            prefetch::<false, _>(Rc::as_ptr(&feed.origin));
            due(1).into_iter().for_each(|feed| prefetch::<false, _>(&raw const feed.subscription));
        }
    }
}
