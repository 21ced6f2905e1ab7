//! The round robin: which consumer gets the next message.
//!
//! Consumers keep stable slots. Each priority has a bitmap of the slots that may have room, and a
//! counter that is the slot after the last one chosen. A consumer that turns out to be full leaves
//! the bitmap until it is resumed, so the cost does not grow with the number of full consumers.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use ahash::AHashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::Queue;
use super::bitmap::Bitmap;
use super::link::{Link, Place};
use super::services::Services;
use super::slot::Slot;
use crate::queue::Rules;
use crate::sync::{Counter, Want};

pub(super) struct Consumers {
    pub(super) slots: Slab<Slot>,
    /// The highest priority first.
    tiers: SmallVec<[Tier; 1]>,
    /// Those that are not cancelled.
    pub(super) count: u32,
    /// Those of them that have a timeout of their own.
    pub(super) timed: u32,
    pub(super) subscriptions: u64,
    pub(super) has_exclusive: bool,
    /// What the heavy rings held when they were last weighed.
    pub(super) ring_bytes: u64,
    tags: AHashMap<Arc<str>, u32>,
    single: Option<Single>,
}

struct Tier {
    priority: i64,
    members: u32,
    ready: Bitmap,
    /// Those that left `ready` with credit to spare, as their rings were full.
    full_rings: Bitmap,
    next: Counter,
}

/// For a queue with a single active consumer.
#[derive(Default)]
struct Single {
    active: Option<u32>,
    /// Whether a consumer of a higher priority takes over, as on RabbitMQ's quorum queues.
    is_preemptive: bool,
    /// The best priority first, then the longest waiting.
    standby: BTreeSet<(Reverse<i64>, u64, u32)>,
}

fn standing(link: &Link) -> (Reverse<i64>, u64, u32) {
    (Reverse(link.spec.priority), link.place.order, link.place.slot)
}

impl Consumers {
    pub(super) fn new(rules: &Rules) -> Consumers {
        Consumers {
            slots: Slab::new(),
            tiers: SmallVec::new(),
            count: 0,
            timed: 0,
            subscriptions: 0,
            has_exclusive: false,
            ring_bytes: 0,
            tags: AHashMap::new(),
            single: rules.single_active.then(|| Single { is_preemptive: rules.quorum, ..Single::default() }),
        }
    }

    /// Claims room for a body of that size with the next consumer that has any. If the message
    /// `is_at_risk` of being dropped while it waits, credit is room enough.
    #[inline(always)]
    pub(super) fn choose(
        &mut self,
        body_bytes: u64,
        is_at_risk: bool,
        queue: &Arc<Queue>,
    ) -> Option<&mut Slot> {
        for tier in &mut self.tiers {
            while let Some(index) = tier.ready.next_around(tier.next.get() as usize) {
                if self.slots[index].claim(body_bytes, queue) {
                    tier.next.set(index as u64 + 1);
                    return Some(&mut self.slots[index]);
                }
                tier.ready.remove(index);
                if self.slots[index].lacks(body_bytes) != Some(Want::Credit) {
                    tier.full_rings.insert(index);
                }
            }
        }
        if is_at_risk { self.choose_overflow(body_bytes, queue) } else { None }
    }

    #[cold]
    fn choose_overflow(&mut self, body_bytes: u64, queue: &Arc<Queue>) -> Option<&mut Slot> {
        if queue.services.meter.is_pressed() {
            return None;
        }
        for tier in &mut self.tiers {
            while let Some(index) = tier.full_rings.next_around(tier.next.get() as usize) {
                let spec = &self.slots[index].link.spec;
                // A refusal loses nothing, and it is all that paces a publisher whose consumer in this
                // process never acks.
                let is_pacing = spec.auto_ack && spec.signal.is_none() && queue.can_refuse();
                if !is_pacing && self.slots[index].claim_overflow(body_bytes, queue) {
                    tier.next.set(index as u64 + 1);
                    return Some(&mut self.slots[index]);
                }
                tier.full_rings.remove(index);
            }
        }
        None
    }

    /// Whether the consumer at `place` has room, and so would get the next message if it were at hand.
    pub(super) fn is_waiting(&mut self, place: Place) -> bool {
        let Some(slot) = self.at(place) else { return false };
        let priority = slot.link.spec.priority;
        slot.taken() == slot.delivered
            && self.tier_of(priority).is_ok_and(|tier| self.tiers[tier].ready.contains(place.slot as usize))
    }

    /// Whether any consumer may have room.
    #[inline]
    pub(super) fn any_ready(&self) -> bool {
        self.tiers.iter().any(|tier| tier.ready.next_around(0).is_some())
    }

    /// The one consumer that may have room, if it is plain to see that there is no other.
    #[inline(always)]
    pub(super) fn only_ready(&mut self) -> Option<&mut Slot> {
        let [tier] = &self.tiers[..] else { return None };
        self.slots.get_mut(tier.ready.only()?)
    }

    /// Brings `ring_bytes` up to date for one slot, if it `is_due`.
    #[inline(always)]
    pub(super) fn weigh_if(&mut self, index: u32, is_due: impl FnOnce(&Slot) -> bool, services: &Services) {
        if let Some(slot) = self.slots.get_mut(index as usize).filter(|slot| is_due(slot)) {
            self.ring_bytes -= slot.heavy_bytes;
            slot.weigh(services.meter.is_over());
            self.ring_bytes += slot.heavy_bytes;
        }
    }

    pub(super) fn next_place(&self) -> Place {
        Place { slot: self.slots.vacant_key() as u32, order: self.subscriptions }
    }

    pub(super) fn has_tag(&self, tag: &str) -> bool {
        self.tags.contains_key(tag)
    }

    /// The consumer at `place`, unless it has gone.
    #[inline]
    pub(super) fn at(&mut self, place: Place) -> Option<&mut Slot> {
        self.slots.get_mut(place.slot as usize).filter(|slot| slot.link.place == place)
    }

    #[inline]
    fn tier_of(&self, priority: i64) -> Result<usize, usize> {
        self.tiers.binary_search_by_key(&Reverse(priority), |tier| Reverse(tier.priority))
    }

    /// Adds a consumer whose link names [`next_place`](Consumers::next_place).
    pub(super) fn add(&mut self, slot: Slot) {
        let link: Arc<Link> = Arc::clone(&slot.link);
        self.slots.insert(slot);
        self.subscriptions += 1;
        self.count += 1;
        self.timed += u32::from(link.spec.timeout_ms.is_some());
        self.has_exclusive |= link.spec.exclusive;
        *self.tags.entry(Arc::clone(&link.spec.tag)).or_default() += 1;
        let priority: i64 = link.spec.priority;
        let tier: usize = self.tier_of(priority).unwrap_or_else(|place| {
            self.tiers.insert(
                place,
                Tier {
                    priority,
                    members: 0,
                    ready: Bitmap::default(),
                    full_rings: Bitmap::default(),
                    next: Counter::default(),
                },
            );
            place
        });
        self.tiers[tier].members += 1;
        if let Some(single) = &mut self.single {
            single.standby.insert(standing(&link));
        }
        self.elect();
        self.review(link.place.slot);
    }

    /// Takes a consumer out of the rotation for good. Its slot stays until it has settled everything.
    pub(super) fn cancel(&mut self, link: &Link) {
        let index: u32 = link.place.slot;
        self.slots[index as usize].close();
        self.review(index);
        self.count -= 1;
        self.timed -= u32::from(link.spec.timeout_ms.is_some());
        self.has_exclusive &= !link.spec.exclusive;
        match self.tags.get_mut(&link.spec.tag) {
            Some(uses @ 2..) => *uses -= 1,
            _ => drop(self.tags.remove(&link.spec.tag)),
        }
        if let Ok(tier) = self.tier_of(link.spec.priority) {
            self.tiers[tier].members -= 1;
            if self.tiers[tier].members == 0 {
                self.tiers.remove(tier);
            }
        }
        if let Some(single) = &mut self.single {
            single.standby.remove(&standing(link));
            single.active.take_if(|active| *active == index);
        }
        self.elect();
    }

    /// Makes a consumer the active one, if there is none or an outranked one has settled everything.
    pub(super) fn elect(&mut self) {
        if let Some(outranked) = self.outranked() {
            self.review(outranked);
            let slot = &mut self.slots[outranked as usize];
            if let (true, Some(single)) = (slot.is_settled(), &mut self.single) {
                single.standby.insert(standing(&slot.link));
                single.active = None;
            }
        }
        if let Some(single) = self.single.as_mut().filter(|single| single.active.is_none())
            && let Some((.., index)) = single.standby.pop_first()
        {
            single.active = Some(index);
            self.review(index);
        }
    }

    /// The active consumer, if it is to make way for one of a higher priority.
    #[inline]
    fn outranked(&self) -> Option<u32> {
        let single = self.single.as_ref().filter(|single| single.is_preemptive)?;
        let (Reverse(best), ..) = single.standby.first()?;
        single.active.filter(|active| self.slots[*active as usize].link.spec.priority < *best)
    }

    #[inline]
    pub(super) fn is_standby(&self, index: u32) -> bool {
        self.single.as_ref().is_some_and(|single| single.active != Some(index))
    }

    /// Puts a slot in the bitmap if it may be sent anything, and takes it out if not.
    #[inline]
    pub(super) fn review(&mut self, index: u32) {
        let Some(slot) = self.slots.get(index as usize) else { return };
        let Ok(tier) = self.tier_of(slot.link.spec.priority) else { return };
        self.tiers[tier].full_rings.remove(index as usize);
        if slot.ring.is_some() && !slot.paused && !self.is_standby(index) && self.outranked().is_none() {
            self.tiers[tier].ready.insert(index as usize);
        } else {
            self.tiers[tier].ready.remove(index as usize);
        }
    }
}
