//! What a hold of the turn puts off until its release, as it may be slow or run anybody's code.

use std::any::Any;

use crate::queue::Entry;
use crate::sync::{Share, Wakeups, contain};

#[derive(Default)]
pub(super) struct Deferred {
    wakeups: Wakeups<Entry>,
    actions: Vec<Action>,
}

enum Action {
    Confirm(Share),
    Call(Box<dyn FnOnce() + Send>),
    Drop(Box<dyn Any + Send>),
}

impl Deferred {
    #[inline(always)]
    pub(super) fn wakeups(&mut self) -> &mut Wakeups<Entry> {
        &mut self.wakeups
    }

    pub(super) fn confirm(&mut self, share: Share) {
        self.actions.push(Action::Confirm(share));
    }

    pub(super) fn call(&mut self, call: impl FnOnce() + Send + 'static) {
        self.actions.push(Action::Call(Box::new(call)));
    }

    pub(super) fn drop_later(&mut self, value: impl Any + Send) {
        self.drop_all_later([Box::new(value) as Box<dyn Any + Send>]);
    }

    pub(super) fn drop_all_later(&mut self, values: impl IntoIterator<Item = Box<dyn Any + Send>>) {
        self.actions.extend(values.into_iter().map(Action::Drop));
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.wakeups.is_empty() && self.actions.is_empty()
    }

    /// Wakes the consumers, and then does the rest in order. Not to be called in a turn.
    pub(super) fn run(&mut self) {
        self.wakeups.wake();
        for action in self.actions.drain(..) {
            match action {
                Action::Confirm(share) => share.done(),
                Action::Call(call) => contain(call),
                Action::Drop(value) => contain(|| drop(value)),
            }
        }
    }
}
