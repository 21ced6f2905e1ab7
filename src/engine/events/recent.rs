//! The latest events, in bounded memory.

use std::collections::VecDeque;
use std::sync::Arc;

use super::event::{Class, Event, Recorded};

/// For each [`Class`]. Without the HTTP API nobody could ask for them.
const KEPT_BYTES: usize = if cfg!(feature = "management") { 1 << 20 } else { 0 };

#[derive(Default)]
pub(super) struct Recent {
    last_id: u64,
    classes: [Kept; 3],
}

#[derive(Default)]
struct Kept {
    events: VecDeque<Arc<Recorded>>,
    bytes: usize,
}

impl Recent {
    /// Numbers `event` and keeps it, in place of the oldest of its class if there is no room.
    pub(super) fn add(&mut self, event: Event, now_us: u64) -> Arc<Recorded> {
        // The time as a floor keeps the numbers growing across a restart.
        self.last_id = now_us.max(self.last_id + 1);
        let event = Arc::new(event.stamp(self.last_id, now_us / 1000));
        let kept = &mut self.classes[match event.class {
            Class::Change => 0,
            Class::Routine => 1,
            Class::Refusal { .. } => 2,
        }];
        kept.bytes += event.weight();
        kept.events.push_back(Arc::clone(&event));
        while kept.bytes > KEPT_BYTES
            && let Some(oldest) = kept.events.pop_front()
        {
            kept.bytes -= oldest.weight();
        }
        event
    }

    #[cfg(feature = "management")]
    pub(super) fn all(&self) -> Vec<Arc<Recorded>> {
        self.classes.iter().flat_map(|kept| kept.events.iter().cloned()).collect()
    }
}

#[cfg(all(test, feature = "management"))]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_class_stays_within_its_memory_and_spares_the_others() {
        let mut recent = Recent::default();
        recent.add(Event::new("user.deleted"), 7);
        for _ in 0..20_000 {
            recent.add(Event::new("connection.created").named("client").routine_if(true), 7);
        }
        let all = recent.all();
        assert_eq!((all[0].kind, all[0].id, all[all.len() - 1].id), ("user.deleted", 7, 20_007));
        assert!(all[1..].iter().map(|event| event.weight()).sum::<usize>() <= KEPT_BYTES);
    }
}
