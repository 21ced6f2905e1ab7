//! What a shovel is doing, for other threads to see. No text in it holds a login.

use std::time::SystemTime;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// It has neither connected nor failed yet.
    #[default]
    Starting,
    Running,
    /// It is connected, but the target takes no messages.
    Blocked,
    /// An end has failed.
    Down,
}

/// The counts start from zero whenever the shovel is saved or restarted.
#[derive(Clone, Debug, Default)]
pub(crate) struct Status {
    pub(crate) state: State,
    /// When it came into that state.
    pub(crate) since: Option<SystemTime>,
    /// Why it is blocked or down.
    pub(crate) reason: Option<String>,
    /// Of the URIs for the source and for the target, the position of the one that was last connected to.
    pub(crate) uri_indexes: [usize; 2],
    /// Messages that the target has confirmed.
    pub(crate) forwarded: u64,
    /// Those of them that its exchange routed to no queue.
    pub(crate) unroutable: u64,
    /// Messages taken from the source and not yet confirmed.
    pub(crate) pending: u64,
    /// How many are still to be moved, if the shovel then deletes itself.
    pub(crate) remaining: Option<u64>,
    /// How often an end was lost or could not be reached.
    pub(crate) failures: u64,
}

impl Status {
    /// Returns whether the state or the reason is new.
    pub(super) fn enter(&mut self, state: State, reason: Option<&str>) -> bool {
        if self.state != state {
            self.since = Some(SystemTime::now());
        } else if self.reason.as_deref() == reason {
            return false;
        }
        (self.state, self.reason) = (state, reason.map(String::from));
        true
    }
}
