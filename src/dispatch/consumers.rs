//! A queue's consumers, and the round robin that says which of them gets the next message.
//!
//! Each consumer keeps its index. Each priority has a bitmap of the indexes that may have room, and a
//! counter that is the index after the last one chosen, which direct publishers advance too. A consumer
//! that turns out to be full leaves the bitmap until it is resumed, so full consumers cost nothing.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use ahash::AHashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::account::{Account, Subscribed};
use super::bitmap::Bitmap;
use super::direct::ConsumerSet;
use super::single_active::SingleActive;
use super::stats::Stats;
use super::subscriber::{ConsumerSpec, End, SubscriberId};
use super::window::Resume;
use crate::error::ErrorKind;
use crate::queue::{Entry, Intake, Rules, Step, TakePlain};
use crate::sync::{Meter, RoundRobin, Wakeups, Want};

/// The most consumers of one queue.
const MAX_CONSUMERS: u32 = 1_000_000;

pub(super) struct Consumers {
    /// A cancelled consumer keeps its account until it has settled everything.
    accounts: Slab<Account>,
    /// The highest priority first.
    tiers: SmallVec<[Tier; 1]>,
    /// The positions in `tiers`, after the first, whose `ready` or `full_rings` may have a member.
    ready_tiers: Bitmap,
    full_ring_tiers: Bitmap,
    /// The indexes that were delivered to in this hold, or found full.
    uncommitted: SmallVec<[u32; 4]>,
    /// The indexes whose rings keep direct publishers out.
    reserved: Vec<u32>,
    /// How many are not cancelled, and how many of those are not [plain](Account::is_plain).
    count: u32,
    ruled_count: u32,
    subscriptions: u64,
    has_exclusive: bool,
    /// The indexes of the consumers in this process that never ack.
    local_auto_ack: Vec<u32>,
    heavy_bytes: u64,
    /// How many consumers have each tag.
    tags: AHashMap<Arc<str>, u32>,
    single_active: Option<Box<SingleActive>>,
    meter: Arc<Meter>,
}

/// The consumers of one priority.
struct Tier {
    priority: i64,
    members: u32,
    ready: Bitmap,
    /// Those that left `ready` with credit to spare, as their rings were full.
    full_rings: Bitmap,
    round_robin: Arc<RoundRobin>,
}

/// What could happen to a message that no ring has space for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Risk {
    /// It would wait.
    None,
    /// It could be refused.
    Refusal,
    /// It could expire, or be pushed out.
    Loss,
}

/// Takes the tier at `position`, which has nobody left, out of `tiers`. Returns the position of the next.
#[inline(always)]
fn next_tier(tiers: &mut Bitmap, position: usize) -> usize {
    if tiers.is_empty() {
        return usize::MAX;
    }
    tiers.remove(position);
    tiers.next(position + 1).unwrap_or(usize::MAX)
}

impl Consumers {
    pub(super) fn new(rules: &Rules, meter: &Arc<Meter>) -> Consumers {
        Consumers {
            accounts: Slab::new(),
            tiers: SmallVec::new(),
            ready_tiers: Bitmap::default(),
            full_ring_tiers: Bitmap::default(),
            uncommitted: SmallVec::new(),
            reserved: Vec::new(),
            count: 0,
            ruled_count: 0,
            subscriptions: 0,
            has_exclusive: false,
            local_auto_ack: Vec::new(),
            heavy_bytes: 0,
            tags: AHashMap::new(),
            single_active: rules.single_active.then(|| Box::new(SingleActive::new(rules.quorum))),
            meter: Arc::clone(meter),
        }
    }

    /// How many are not cancelled.
    pub(super) fn count(&self) -> u32 {
        self.count
    }

    /// Whether any of them may have any message, with nothing but credit and space to decide.
    pub(super) fn are_plain(&self) -> bool {
        self.ruled_count == 0 && self.single_active.is_none()
    }

    /// The memory of the deliveries that are on their way to consumers who are slow to take them.
    #[inline]
    pub(super) fn heavy_bytes(&self) -> u64 {
        self.heavy_bytes
    }

    /// The account of the consumer `id`, unless it has been closed.
    #[inline]
    pub(super) fn get(&mut self, id: SubscriberId) -> Option<&mut Account> {
        self.accounts.get_mut(id.index as usize).filter(|account| account.subscriber().id() == id)
    }

    pub(super) fn iter(&mut self) -> impl Iterator<Item = &mut Account> {
        self.accounts.iter_mut().map(|(_, account)| account)
    }

    /// Claims room for a body of that size with the next consumer that has any. The caller must deliver
    /// to it. For a message that is at `risk`, credit is room enough.
    #[inline(always)]
    pub(super) fn choose(&mut self, body_bytes: u64, risk: Risk) -> Option<&mut Account> {
        let mut position = 0;
        while let Some(tier) = self.tiers.get_mut(position) {
            while let Some(index) = tier.ready.next_around(tier.round_robin.get() as usize) {
                let account = &mut self.accounts[index];
                if account.reserve() {
                    self.reserved.push(index as u32);
                }
                // A full consumer is listed too. The direct publisher that has filled it may have stopped
                // before waking it, and the commit then does that.
                if !account.has_uncommitted() {
                    self.uncommitted.push(index as u32);
                }
                if account.claim(body_bytes) {
                    tier.round_robin.set(index as u32 + 1);
                    return Some(&mut self.accounts[index]);
                }
                tier.ready.remove(index);
                if account.lacks(body_bytes) != Some(Want::Credit) {
                    tier.full_rings.insert(index);
                    self.full_ring_tiers.set(position, position > 0);
                }
            }
            position = next_tier(&mut self.ready_tiers, position);
        }
        if risk == Risk::None { None } else { self.choose_overflow(body_bytes, risk) }
    }

    /// For plain consumers: hands out up to `most` of `entries`, for as long as any has room. Returns how many.
    #[inline(never)]
    pub(super) fn deal(&mut self, mut entries: TakePlain<'_>, most: u32) -> u32 {
        let mut count: u32 = 0;
        while count < most && entries.has_next() {
            if let Some(account) = self.only_ready() {
                return count + account.deliver_all(&mut entries, (most - count).into()) as u32;
            }
            // The size of a body means nothing to a plain consumer.
            let Some(account) = self.choose(0, Risk::None) else { break };
            account.deliver_next(&mut entries);
            count += 1;
        }
        count
    }

    #[inline(never)]
    fn choose_overflow(&mut self, body_bytes: u64, risk: Risk) -> Option<&mut Account> {
        if self.meter.is_half_full() {
            return None;
        }
        let mut position = 0;
        while let Some(tier) = self.tiers.get_mut(position) {
            while let Some(index) = tier.full_rings.next_around(tier.round_robin.get() as usize) {
                let account = &mut self.accounts[index];
                if account.reserve() {
                    self.reserved.push(index as u32);
                }
                // A refusal loses nothing, and it is all that paces a publisher whose consumer is in this
                // process and never acks.
                let is_pacing =
                    risk == Risk::Refusal && !account.needs_ack() && !account.subscriber().is_remote();
                if !is_pacing && account.claim_overflow(body_bytes) {
                    tier.round_robin.set(index as u32 + 1);
                    if self.uncommitted.last() != Some(&(index as u32)) {
                        self.uncommitted.push(index as u32);
                    }
                    return Some(&mut self.accounts[index]);
                }
                tier.full_rings.remove(index);
            }
            position = next_tier(&mut self.full_ring_tiers, position);
        }
        None
    }

    /// Claims room for a body of that size with the consumer at `index`. The caller must deliver to it.
    #[inline]
    pub(super) fn claim(&mut self, index: u32, body_bytes: u64) -> Option<&mut Account> {
        let account = self.accounts.get_mut(index as usize).filter(|account| account.takes_deliveries())?;
        if account.reserve() {
            self.reserved.push(index);
        }
        if !account.has_uncommitted() {
            self.uncommitted.push(index);
        }
        account.claim(body_bytes).then_some(account)
    }

    /// The consumer that was chosen last, if it is plain to see that no other has room.
    #[inline(always)]
    pub(super) fn only_ready(&mut self) -> Option<&mut Account> {
        let [tier] = &self.tiers[..] else { return None };
        self.accounts.get_mut(tier.ready.only()?).filter(|account| account.has_uncommitted())
    }

    /// Whether any consumer may have room.
    #[inline]
    pub(super) fn any_ready(&self) -> bool {
        self.tiers.first().is_some_and(|tier| !tier.ready.is_empty()) || !self.ready_tiers.is_empty()
    }

    /// False only if [`choose`](Consumers::choose) would find nobody.
    #[inline]
    pub(super) fn may_take(&self, risk: Risk) -> bool {
        self.any_ready() || (risk != Risk::None && self.count > 0)
    }

    /// Whether the consumer `id` has an empty ring and may have room.
    pub(super) fn is_waiting(&mut self, id: SubscriberId) -> bool {
        let Some(account) = self.get(id) else { return false };
        let priority = account.priority();
        account.is_drained() && self.tier(priority).is_some_and(|tier| tier.ready.contains(id.index as usize))
    }

    /// Shows consumers what they were delivered in this hold.
    #[inline(always)]
    pub(super) fn commit(&mut self, wakeups: &mut Wakeups<Entry>, step: &mut Step) {
        for position in 0..self.uncommitted.len() {
            let index = self.uncommitted[position];
            let Some(account) = self.accounts.get_mut(index as usize) else { continue };
            let is_due_for_weighing = account.commit(wakeups);
            account.date(step);
            if is_due_for_weighing {
                self.weigh(index);
            }
        }
        self.uncommitted.clear();
    }

    /// Lets direct publishers into the rings again, after a [`commit`](Consumers::commit).
    #[inline]
    pub(super) fn unreserve(&mut self) {
        for index in self.reserved.drain(..) {
            self.accounts.get_mut(index as usize).map(Account::unreserve);
        }
    }

    /// Keeps direct publishers out of every ring.
    pub(super) fn reserve_all(&mut self) {
        for (index, account) in &mut self.accounts {
            self.reserved.extend(account.reserve().then_some(index as u32));
        }
    }

    /// Counts the memory in the ring of the consumer at `index` again.
    pub(super) fn weigh(&mut self, index: u32) {
        if let Some(account) = self.accounts.get_mut(index as usize) {
            self.heavy_bytes -= account.heavy_bytes();
            account.weigh(self.meter.is_over());
            self.heavy_bytes += account.heavy_bytes();
        }
    }

    /// How many deliveries the consumers in this process that never ack have been sent, and have not received.
    pub(super) fn unreceived(&mut self) -> u64 {
        self.local_auto_ack.iter().map(|index| self.accounts[*index as usize].unreceived()).sum()
    }

    /// Looks again at the consumer at `index`, which may have room. Returns its account if that can be closed.
    #[inline]
    pub(super) fn resume(&mut self, index: u32) -> Option<Account> {
        let account = self.accounts.get_mut(index as usize)?;
        account.prefetch();
        if account.drain_overflow() {
            self.uncommitted.push(index);
            self.reserved.extend(account.reserve().then_some(index));
        }
        let (is_heavy, is_finished) = (account.heavy_bytes() != 0, account.is_finished());
        if is_heavy {
            self.weigh(index);
        }
        if is_finished {
            // The list would otherwise grow with every consumer of a queue whose gate never opens.
            if self.reserved.len() > 2 * self.accounts.len() {
                self.reserved.sort_unstable();
                self.reserved.dedup();
            }
            self.local_auto_ack.retain(|other| *other != index);
            return Some(self.accounts.remove(index as usize));
        }
        if self.single_active.is_some() {
            self.elect();
        }
        self.review(index);
        None
    }

    /// Adds a consumer.
    ///
    /// # Errors
    ///
    /// Why not, as the end of a sentence about the queue.
    pub(super) fn add(
        &mut self,
        spec: ConsumerSpec,
        queue: Weak<dyn Resume>,
    ) -> Result<Subscribed, (ErrorKind, String)> {
        self.check(&spec)?;
        let id = SubscriberId { index: self.accounts.vacant_key() as u32, order: self.subscriptions };
        let (account, subscribed) = Account::new(spec, id, queue, &self.meter);
        let spec = &subscribed.subscriber.spec;
        self.subscriptions += 1;
        self.count += 1;
        self.ruled_count += u32::from(!account.is_plain());
        self.has_exclusive |= spec.exclusive;
        self.local_auto_ack.extend((spec.auto_ack && !subscribed.subscriber.is_remote()).then_some(id.index));
        *self.tags.entry(Arc::clone(&spec.tag)).or_default() += 1;
        // Many queues only ever have one consumer, and a slab would start with room for four.
        self.accounts.reserve_exact(usize::from(self.accounts.capacity() == 0));
        self.accounts.insert(account);
        let position = self.tier_position(spec.priority).unwrap_or_else(|position| {
            let (ready, full_rings, round_robin) = Default::default();
            self.tiers.insert(
                position,
                Tier { priority: spec.priority, members: 0, ready, full_rings, round_robin },
            );
            self.index_tiers();
            position
        });
        self.tiers[position].members += 1;
        self.single_active.iter_mut().for_each(|single| single.add(&subscribed.subscriber));
        self.elect();
        self.review(id.index);
        Ok(subscribed)
    }

    fn check(&self, spec: &ConsumerSpec) -> Result<(), (ErrorKind, String)> {
        Err(if self.has_exclusive || (spec.exclusive && self.count > 0) {
            (ErrorKind::AccessRefused, "in exclusive use".into())
        } else if spec.exclusive && self.single_active.is_some() {
            (ErrorKind::AccessRefused, "has a single active consumer, so none can be exclusive".into())
        } else if spec.unique_tag && self.tags.contains_key(&spec.tag) {
            (ErrorKind::TagInUse, format!("has a consumer with the tag '{}' already", spec.tag))
        } else if self.count >= MAX_CONSUMERS {
            (ErrorKind::ResourceLimit, format!("has {MAX_CONSUMERS} consumers, which is the limit"))
        } else {
            return Ok(());
        })
    }

    /// Takes a consumer out of the round robin for good. Returns false if it was out already.
    pub(super) fn cancel(&mut self, id: SubscriberId, end: End, wakeups: &mut Wakeups<Entry>) -> bool {
        let Some(account) = self.get(id).filter(|account| !account.is_cancelled()) else { return false };
        account.cancel(end, wakeups);
        let (subscriber, is_plain) = (Arc::clone(account.subscriber()), account.is_plain());
        let spec = &subscriber.spec;
        self.review(id.index);
        self.count -= 1;
        self.ruled_count -= u32::from(!is_plain);
        self.has_exclusive &= !spec.exclusive;
        match self.tags.get_mut(&spec.tag) {
            Some(uses @ 2..) => *uses -= 1,
            _ => drop(self.tags.remove(&spec.tag)),
        }
        if let Ok(position) = self.tier_position(spec.priority) {
            self.tiers[position].members -= 1;
            if self.tiers[position].members == 0 {
                self.tiers.remove(position);
                self.index_tiers();
            }
        }
        self.single_active.iter_mut().for_each(|single| single.remove(&subscriber));
        self.elect();
        true
    }

    /// Makes a consumer the single active one, if there is none or an outranked one has settled everything.
    fn elect(&mut self) {
        let Some(single) = &mut self.single_active else { return };
        let outranked = single.outranked();
        if outranked.is_some_and(|index| self.accounts[index as usize].is_settled()) {
            single.demote();
        }
        single.elect();
        outranked.into_iter().chain(single.active()).for_each(|index| self.review(index));
    }

    /// Puts the consumer at `index` in its bitmap if it may be sent anything, and takes it out if not.
    #[inline]
    fn review(&mut self, index: u32) {
        let Some(account) = self.accounts.get(index as usize) else { return };
        let may_serve =
            |single: &SingleActive| single.active() == Some(index) && single.outranked().is_none();
        let is_ready = account.takes_deliveries() && self.single_active.as_deref().is_none_or(may_serve);
        let Ok(position) = self.tier_position(account.priority()) else { return };
        let tier = &mut self.tiers[position];
        tier.full_rings.remove(index as usize);
        tier.ready.set(index as usize, is_ready);
        if position > 0 {
            self.ready_tiers.set(position, !tier.ready.is_empty());
        }
    }

    /// To be called once a tier has come or gone, which moves those after it.
    fn index_tiers(&mut self) {
        (self.ready_tiers, self.full_ring_tiers) = Default::default();
        for (position, tier) in self.tiers.iter().enumerate().skip(1) {
            self.ready_tiers.set(position, !tier.ready.is_empty());
            self.full_ring_tiers.set(position, !tier.full_rings.is_empty());
        }
    }

    #[inline]
    fn tier_position(&self, priority: i64) -> Result<usize, usize> {
        self.tiers.binary_search_by_key(&Reverse(priority), |tier| Reverse(tier.priority))
    }

    #[inline]
    fn tier(&mut self, priority: i64) -> Option<&mut Tier> {
        self.tier_position(priority).ok().map(|position| &mut self.tiers[position])
    }

    /// How many accounts a [`snapshot`](Consumers::snapshot) has to look at.
    pub(super) fn snapshot_cost(&self) -> u64 {
        self.accounts.capacity() as u64
    }

    /// The consumers that direct publishers may send to, if there are any.
    pub(super) fn snapshot(&self, intake: Intake) -> Option<ConsumerSet> {
        let tier = self.tiers.first()?;
        let accounts = self.accounts.iter().map(|(_, account)| account);
        let members =
            accounts.filter(|account| account.takes_deliveries() && account.priority() == tier.priority);
        let targets: Box<[_]> = members.map(Account::target).collect();
        (!targets.is_empty()).then(|| ConsumerSet {
            targets,
            round_robin: Arc::clone(&tier.round_robin),
            intake,
        })
    }

    /// Adds their counts to `stats`.
    pub(super) fn report(&mut self, stats: &mut Stats, step: &mut Step) {
        stats.consumers.reserve(self.count as usize);
        for (index, account) in &mut self.accounts {
            account.add_to(&mut stats.totals);
            let is_standby =
                self.single_active.as_ref().is_some_and(|single| single.active() != Some(index as u32));
            let (consumer, unacked_bytes) = account.stats(is_standby);
            let age_us =
                account.oldest_unsettled_us(step).map(|sent_us| step.now_us().saturating_sub(sent_us));
            stats.oldest_unacked_us = stats.oldest_unacked_us.max(age_us);
            stats.unacked += consumer.unacked;
            stats.unacked_bytes += unacked_bytes;
            if !account.is_cancelled() {
                stats.consumers.push(consumer);
            }
        }
    }
}
