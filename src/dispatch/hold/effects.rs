//! Carrying out what a hold has decided: commits to rings, records and reads for the store, and ticks.

use std::sync::Arc;

use super::Hold;
use crate::dispatch::queue::{Queue, State};
use crate::error::{Error, ErrorKind};
use crate::queue::{Load, NEVER};
use crate::store::{Page, Read};
use crate::sync::Gate;

/// How much of a backlog is read back at once, and how much while memory is short.
const PAGE_BYTES: usize = 512 << 10;
const SMALL_PAGE_BYTES: usize = 32 << 10;

impl Hold<'_> {
    /// Carries out what has been decided so far.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        let State { dispatcher, records, next_tick_us, .. } = &mut *self.state;
        if dispatcher.step().has_effects() || dispatcher.step().wake_us < *next_tick_us || !records.is_empty()
        {
            self.flush_step();
        }
        self.queue.set_behind(self.state.dispatcher.commit(&mut self.after.deferred));
        self.state.gauge.set(self.state.dispatcher.memory_bytes());
        if self.state.dispatcher.step().has_sampled {
            self.time_sample();
        }
    }

    /// Has the timers end the sample of the time that this hold has taken.
    #[cold]
    fn time_sample(&mut self) {
        let (step, host) = (self.state.dispatcher.step(), self.queue.host());
        step.has_sampled = false;
        if let Some(host) = host.filter(|host| host.request_sample_end()) {
            self.after.deferred.call(move || host.wake_timers(0));
        }
    }

    fn flush_step(&mut self) {
        self.forward_outbound();
        let step = self.state.dispatcher.step();
        if let Some(store) = &self.queue.services().store {
            self.state.records.submit(step, store);
            let page_bytes = if step.is_memory_short { SMALL_PAGE_BYTES } else { PAGE_BYTES };
            step.loads.drain(..).for_each(|load| store.read(read_of(self.queue, load, page_bytes)));
        }
        if std::mem::take(&mut step.has_become_evictable) {
            let queue = Arc::clone(self.queue);
            self.after
                .deferred
                .call(move || queue.host().into_iter().for_each(|host| host.request_eviction(&queue)));
        }
        self.after.deferred.drop_all_later(step.deferred_drops.drain(..));
        let wake_us = std::mem::replace(&mut step.wake_us, NEVER);
        if wake_us < self.state.next_tick_us {
            self.state.next_tick_us = wake_us;
            self.queue.request_tick(wake_us, &mut self.after.deferred);
        }
    }

    fn take_page(&mut self, load: Load, page: Result<Page, Error>) {
        if self.queue.ended().is_some() {
            return;
        }
        let State { dispatcher, forwarder, .. } = &mut *self.state;
        let is_whole = page.map(|page| {
            forwarder.as_mut().is_none_or(|it| it.restore_bodies(load, &page, dispatcher.step()))
                && dispatcher.edit(|backlog, _, _| backlog.paged(load, page))
        });
        match is_whole {
            Ok(true) => {}
            Ok(false) => {
                let text = format!("the store lacks messages of queue '{}'", self.queue.name);
                self.fail(Error::new(ErrorKind::Damaged, text));
            }
            Err(error) => self.fail(error),
        }
    }
}

fn read_of(queue: &Arc<Queue>, load: Load, page_bytes: usize) -> Read {
    let (scope, queue) = (queue.id, Arc::downgrade(queue));
    let reply = Box::new(move |page: Result<Page, Error>| {
        if let Some(queue) = queue.upgrade() {
            queue.tell(Gate::Shut, move |hold| hold.take_page(load, page));
        }
    });
    let max_bytes = if load.is_range { page_bytes } else { usize::MAX };
    Read { scope, first: load.first, last: load.last, max_bytes, reply }
}
