//! When a queue that nobody uses is to be deleted: `x-expires`.

use crate::queue::{NEVER, Rules, Step};

#[derive(Default)]
pub(super) struct Lifetime {
    /// When a consumer, a fetch or a declaration last showed interest, on a queue that expires.
    used_us: u64,
}

impl Lifetime {
    /// Starts the count again.
    pub(super) fn note_use(&mut self, rules: &Rules, step: &mut Step) {
        if rules.expires_ms.is_some() {
            self.used_us = step.now_us();
        }
    }

    /// For a queue with no consumer: whether its time is up. If not, `step` asks for a tick when it is.
    pub(super) fn has_expired(&self, rules: &Rules, step: &mut Step) -> bool {
        let end_us =
            |expires_ms: u64| self.used_us.saturating_add(expires_ms.saturating_mul(1000)).min(NEVER - 1);
        rules.expires_ms.is_some_and(|expires_ms| step.has_come(end_us(expires_ms)))
    }
}
