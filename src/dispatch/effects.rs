//! Carries out what a hold of the turn has decided: first what must keep the turn's order, then, after
//! the release, what may run anybody's code.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Queue;
use super::group::Member;
use super::run::Run;
use super::slot::Slot;
use crate::error::{Error, ErrorKind};
use crate::queue::{Load, NEVER};
use crate::store::{Page, Read};
use crate::sync::{Published, Share, contain};

/// How much of a run is read back at once, and how much while memory is short.
const PAGE_BYTES: usize = 512 << 10;
const PRESSED_PAGE_BYTES: usize = 32 << 10;
/// How many queues a thread runs for the messages that it has forwarded. The timer runs the rest.
const MAX_FOLLOWED: usize = 64;

/// What waits for the release.
#[derive(Default)]
pub(super) struct After {
    wakers: SmallVec<[Waker; 16]>,
    deeds: Vec<Deed>,
}

pub(super) enum Deed {
    Confirm(Share),
    Join(Member),
    /// Run a queue whose inbox has forwarded messages.
    Follow(Arc<Queue>),
    Call(Box<dyn FnOnce() + Send>),
    Drop(Box<dyn Any + Send>),
}

impl After {
    pub(super) fn push(&mut self, deed: Deed) {
        self.deeds.push(deed);
    }

    pub(super) fn call(&mut self, call: impl FnOnce() + Send + 'static) {
        self.push(Deed::Call(Box::new(call)));
    }

    /// Leaves nothing to drop.
    #[inline(always)]
    pub(super) fn finish(&mut self) {
        if !(self.wakers.is_empty() && self.deeds.is_empty()) {
            std::mem::take(self).finish_all();
        }
    }

    #[inline(never)]
    fn finish_all(&mut self) {
        let mut followed: usize = 0;
        loop {
            self.wakers.drain(..).for_each(|waker| contain(|| waker.wake()));
            if self.deeds.is_empty() {
                return;
            }
            for deed in std::mem::take(&mut self.deeds) {
                match deed {
                    Deed::Confirm(share) => share.done(),
                    Deed::Join(member) => contain(|| member.done()),
                    Deed::Call(call) => contain(call),
                    Deed::Drop(trash) => contain(|| drop(trash)),
                    Deed::Follow(queue) if followed == MAX_FOLLOWED => queue.wake_at(0),
                    Deed::Follow(queue) => {
                        followed += 1;
                        if let Some(held) = queue.turn.resume() {
                            queue.work(held, |_| (), self);
                        }
                    }
                }
            }
        }
    }
}

impl Run<'_> {
    /// Empties the step's effects.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if self.core.step.has_effects()
            || self.core.step.wake_us < self.core.armed_us
            || !self.core.batch.ops.is_empty()
        {
            self.flush_step();
        }
        if !self.core.touched.is_empty() {
            let mut published: Option<Published> = None;
            for index in &self.core.touched {
                if let Some(slot) = self.core.consumers.slots.get_mut(*index as usize) {
                    slot.touched = false;
                    if let Some(waker) = slot.link.announce(&mut published) {
                        self.after.wakers.push(waker);
                    }
                }
                self.core.consumers.weigh_if(*index, Slot::has_gained, &self.queue.services);
            }
            self.core.touched.clear();
        }
        self.core.gauge.set(self.core.backlog.resident_bytes() + self.core.consumers.ring_bytes);
    }

    fn flush_step(&mut self) {
        self.forward_outbound(None);
        let core = &mut *self.core;
        if core.batch.ops.is_empty() {
            std::mem::swap(&mut core.batch.ops, &mut core.step.ops);
        } else {
            core.batch.ops.append(&mut core.step.ops);
        }
        if let Some(store) = &self.queue.services.store {
            if !core.batch.ops.is_empty() {
                store.submit(&mut core.batch);
            }
            let page_bytes: usize = if core.step.is_memory_short { PRESSED_PAGE_BYTES } else { PAGE_BYTES };
            core.step.loads.drain(..).for_each(|load| store.read(read_of(self.queue, load, page_bytes)));
        }
        self.after.deeds.extend(core.step.deferred_drops.drain(..).map(Deed::Drop));
        let wake_us: u64 = std::mem::replace(&mut core.step.wake_us, NEVER);
        if wake_us < core.armed_us {
            core.armed_us = wake_us;
            self.queue.wake_at(wake_us);
        }
    }

    fn paged(&mut self, load: Load, page: Result<Page, Error>) {
        if self.queue.ended().is_some() {
            return;
        }
        match page.map(|page| self.core.backlog.paged(load, page)) {
            Ok(true) => {}
            Ok(false) => {
                let text: String = format!("the store lacks messages of queue '{}'", self.queue.name);
                self.fail(Error::new(ErrorKind::Damaged, text));
            }
            Err(error) => self.fail(error),
        }
    }
}

fn read_of(queue: &Arc<Queue>, load: Load, page_bytes: usize) -> Read {
    let scope: u64 = queue.id;
    let queue = Arc::downgrade(queue);
    let reply = Box::new(move |page: Result<Page, Error>| {
        if let Some(queue) = queue.upgrade() {
            queue.tell(move |run| run.paged(load, page));
        }
    });
    Read {
        scope,
        first: load.first,
        last: load.last,
        max_bytes: if load.is_range { page_bytes } else { usize::MAX },
        reply,
    }
}
