//! Lets a client that forwards messages go on at the memory limit, where other publishers are stopped.
//!
//! Such a client publishes first and acks afterwards, so stopping it would stop the very work that frees
//! memory. Instead it may publish *in advance* of its acks:
//!
//! 1. What it has published in advance never comes to more than the deliveries that it holds.
//! 2. An ack pays an advance off. Handing a delivery back does not, since that frees nothing.
//!
//! A connection has its own [`Holdings`]. In the library, each thread has.

use std::cell::Cell;

use crate::dispatch::Services;
use crate::engine::Core;
use crate::message::Message;

/// The least that a message costs, which is the weight of the smallest.
const MIN_COST_BYTES: u64 = 64;
/// This much of a message's properties is free, so that a stage can add a header to what it forwards.
const FREE_PROPERTY_BYTES: usize = 256;

/// The memory that one client's unsettled deliveries take, and what it has published against them.
#[derive(Clone, Copy, Default)]
pub struct Holdings {
    held_bytes: u64,
    advance_bytes: u64,
}

/// The [`Holdings`] of a thread in the library.
struct OfThread {
    /// The address of the services of the engine that the thread last received from. Only its deliveries count.
    engine: Cell<usize>,
    holdings: Cell<Holdings>,
    /// The cost of the latest advance, in case its queue refuses the message.
    latest_bytes: Cell<u64>,
}

thread_local! {
    static OF_THREAD: OfThread = const {
        OfThread {
            engine: Cell::new(0),
            holdings: Cell::new(Holdings { held_bytes: 0, advance_bytes: 0 }),
            latest_bytes: Cell::new(0),
        }
    };
}

/// What one copy of a message counts for as an advance. It is never more than [`Message::weight`], so a
/// delivery always covers the forwarding of its own message, whatever the new route.
pub fn cost(body_bytes: u64, properties: &[u8]) -> u64 {
    let property_bytes = properties.len().saturating_sub(FREE_PROPERTY_BYTES) as u64;
    body_bytes.saturating_add(property_bytes).max(MIN_COST_BYTES)
}

/// [`cost`] for a whole message.
pub fn cost_of(message: &Message) -> u64 {
    cost(message.body().len() as u64, message.head().properties)
}

impl Holdings {
    /// The weight of the unsettled deliveries.
    #[inline]
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// Counts a delivery.
    #[inline(always)]
    pub fn hold(&mut self, message: &Message) {
        self.held_bytes += message.weight() as u64;
    }

    /// Counts the end of a delivery. In the library, another thread may have received it.
    #[inline(always)]
    pub fn release(&mut self, message: &Message, is_acked: bool) {
        self.release_bytes(message.weight() as u64, is_acked);
    }

    /// Like [`release`](Holdings::release), given the weight.
    #[inline(always)]
    pub fn release_bytes(&mut self, weight: u64, is_acked: bool) {
        self.held_bytes = self.held_bytes.saturating_sub(weight);
        if is_acked {
            self.refund(weight);
        }
    }

    /// Whether `cost_bytes` more may be published in advance.
    pub fn covers(&self, cost_bytes: u64, core: &Core) -> bool {
        // A thread that passes its deliveries to others never sees them settled, hence the cap.
        let cap_bytes = core.services.meter.limit() / 2 + core.max_body_bytes as u64;
        self.advance_bytes.saturating_add(cost_bytes) <= self.held_bytes.min(cap_bytes)
    }

    /// Counts an advance.
    pub fn charge(&mut self, cost_bytes: u64) {
        self.advance_bytes += cost_bytes;
    }

    /// Corrects an advance of `cost_bytes`, now that its message is known to have reached `copies` queues.
    fn count_copies(&mut self, cost_bytes: u64, copies: usize) {
        self.charge(cost_bytes * copies as u64);
        self.refund(cost_bytes);
    }

    /// Takes back an advance for messages that reached no queue after all.
    #[inline(always)]
    pub fn refund(&mut self, cost_bytes: u64) {
        self.advance_bytes = self.advance_bytes.saturating_sub(cost_bytes);
    }
}

impl OfThread {
    #[inline(always)]
    fn is_of(&self, services: &Services) -> bool {
        self.engine.get() == std::ptr::from_ref(services).addr()
    }

    #[inline(always)]
    fn edit(&self, edit: impl FnOnce(&mut Holdings)) {
        let mut holdings = self.holdings.get();
        edit(&mut holdings);
        self.holdings.set(holdings);
    }
}

/// [`Holdings::hold`] for this thread.
#[inline(always)]
pub fn hold_on_thread(services: &Services, message: &Message) {
    OF_THREAD.with(|thread| {
        if !thread.is_of(services) {
            thread.engine.set(std::ptr::from_ref(services).addr());
            thread.holdings.take();
        }
        thread.edit(|holdings| holdings.hold(message));
    });
}

/// [`Holdings::release`] for this thread.
#[inline(always)]
pub fn release_on_thread(services: &Services, message: &Message, is_acked: bool) {
    services.activity.note();
    OF_THREAD.with(|thread| {
        if thread.is_of(services) {
            thread.edit(|holdings| holdings.release(message, is_acked));
        }
    });
}

/// Charges this thread an advance if its deliveries cover it, and returns whether they do.
pub(super) fn advance_on_thread(core: &Core, cost_bytes: u64) -> bool {
    OF_THREAD.with(|thread| {
        let is_covered = thread.is_of(&core.services) && thread.holdings.get().covers(cost_bytes, core);
        if is_covered {
            thread.edit(|holdings| holdings.charge(cost_bytes));
            thread.latest_bytes.set(cost_bytes);
        }
        is_covered
    })
}

/// Takes back this thread's latest advance, as the message was refused and may be tried again.
pub fn refund_on_thread() {
    OF_THREAD.with(|thread| thread.edit(|holdings| holdings.refund(thread.latest_bytes.take())));
}

/// Corrects this thread's latest advance, now that the message is known to have reached `copies` queues.
pub(super) fn count_copies_on_thread(copies: usize) {
    OF_THREAD.with(|thread| {
        let cost_bytes = thread.latest_bytes.get();
        thread.edit(|holdings| holdings.count_copies(cost_bytes, copies));
    });
}
