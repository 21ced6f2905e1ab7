//! How a hold ends a consumer or its queue: by request, by a rule, by a timeout or by a fault.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Hold;
use crate::dispatch::queue::State;
use crate::dispatch::subscriber::{End, SubscriberId};
use crate::error::{Error, ErrorKind};
use crate::store::Op;
use crate::sync::Gate;

impl Hold<'_> {
    /// Stops deliveries to a consumer. If it was the last, and `may_delete`, an auto-delete queue goes too.
    /// Returns false if they had stopped already.
    pub(in crate::dispatch) fn cancel(&mut self, id: SubscriberId, end: End, may_delete: bool) -> bool {
        let was_running = self.state.dispatcher.cancel(id, end, &mut self.after.deferred);
        if was_running && self.dispatcher().consumer_count() == 0 {
            if may_delete && self.dispatcher().backlog().rules().auto_delete {
                self.delete_by_rule(|hold| hold.dispatcher().consumer_count() == 0);
            }
            self.note_use();
        }
        was_running
    }

    pub(super) fn time_out_consumers(&mut self) {
        for consumer in self.dispatcher().overdue() {
            self.cancel(consumer.id(), End::TimedOut, true);
            self.state.dispatcher.reclaim(&consumer, &mut self.after.deferred);
            let queue = Arc::clone(&self.queue.name);
            self.deferred().call(move || {
                let tag = &consumer.spec.tag;
                tracing::warn!(?queue, ?tag, "a consumer held a delivery past its timeout, and is cancelled");
            });
        }
    }

    /// Starts the count of `x-expires` again.
    pub(in crate::dispatch) fn note_use(&mut self) {
        let State { dispatcher, lifetime, .. } = self.state;
        dispatcher.edit(|backlog, step, _| lifetime.note_use(backlog.rules(), step));
        self.expire_if_unused();
    }

    pub(super) fn expire_if_unused(&mut self) {
        if self.has_expired() {
            self.delete_by_rule(|hold| hold.has_expired());
        }
    }

    fn has_expired(&mut self) -> bool {
        let State { dispatcher, lifetime, .. } = self.state;
        dispatcher.consumer_count() == 0
            && dispatcher.edit(|backlog, step, _| lifetime.has_expired(backlog.rules(), step))
    }

    /// Deletes the queue if it `is_due` then, once all that has left it is in its next queues. Nobody has asked for this
    /// delete and nobody waits for it, so it also waits for messages that wait for memory.
    fn delete_by_rule(&mut self, is_due: fn(&mut Hold<'_>) -> bool) {
        self.forward_outbound();
        let (queue, is_due_now) = (Arc::clone(self.queue), self.queue.ended().is_none() && is_due(self));
        match self.state.forwarder.as_mut().filter(|forwarder| !forwarder.is_empty()) {
            _ if !is_due_now => {}
            Some(forwarder) => {
                forwarder.at_last(move || queue.tell(Gate::Checked, move |hold| hold.delete_by_rule(is_due)))
            }
            None => self.delete(false),
        }
    }

    /// `as_empty` says that the delete was asked for only if the queue held no message.
    pub(in crate::dispatch) fn delete(&mut self, as_empty: bool) {
        let had_scope = self.dispatcher().backlog().has_scope();
        if self.end(Error::new(ErrorKind::Deleted, format!("{} was deleted", self.queue))) {
            self.state.was_deleted_as_empty = as_empty;
            self.forget(had_scope);
        }
    }

    /// Removes a queue that has ended from the store and from its host.
    pub(in crate::dispatch) fn forget(&mut self, has_scope: bool) {
        let queue = Arc::clone(self.queue);
        if has_scope {
            self.dispatcher().step().ops.push(Op::Drop { scope: queue.id });
        }
        self.deferred().call(move || queue.host().into_iter().for_each(|host| host.forget(&queue)));
    }

    /// Stops the queue and all who wait for it. Returns false if it had stopped already.
    pub(in crate::dispatch) fn end(&mut self, error: Error) -> bool {
        self.forward_outbound();
        if let Some(forwarder) = &mut self.state.forwarder {
            let is_deleted = error.kind() == ErrorKind::Deleted;
            self.state.dispatcher.edit(|_, step, totals| {
                totals.unroutable += if is_deleted { step.unforwarded.count } else { 0 };
                forwarder.abandon(is_deleted, step, &mut self.after.deferred);
            });
        }
        let is_first = self.queue.set_ended(error.clone(), self.state.dispatcher.final_totals());
        if is_first {
            self.state.dispatcher.end(&error, &mut self.after.deferred);
        }
        is_first
    }

    /// Stops a queue that cannot go on. What it has on disk is there again after a restart.
    #[cold]
    pub(in crate::dispatch) fn fail(&mut self, error: Error) {
        let (queue, logged) = (Arc::clone(&self.queue.name), error.clone());
        self.deferred().call(move || tracing::error!(?queue, "{logged}"));
        self.end(error);
    }

    #[cold]
    pub(super) fn fail_after_panic(&mut self) {
        let error =
            Error::new(ErrorKind::Internal, format!("queue '{}' has stopped after a panic", self.queue.name));
        // A second panic must not leave the turn held for ever, with the queue looking alive.
        let stopped = catch_unwind(AssertUnwindSafe(|| {
            self.state.records.abandon_part(self.state.dispatcher.step());
            self.fail(error.clone());
            // Publishers of earlier steps wait for records that are still here.
            self.flush();
        }));
        if stopped.is_err() {
            self.queue.set_ended(error, Default::default());
        }
    }
}
