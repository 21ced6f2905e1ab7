//! The series of all subjects, within one bound on their memory.

use std::sync::Mutex;

use ahash::AHashMap;
use tokio::sync::Semaphore;

use super::series::Series;
use crate::management::counts::{Count, Counts};
use crate::management::rates::Subject;
use crate::sync::lock;

/// The counts that the API shows with a rate.
const KEPT: [Count; 20] = {
    use Count::*;
    [
        Ready,
        Unacked,
        Enqueued,
        Delivered,
        Acked,
        Published,
        DeliveredAutoAck,
        Delayed,
        Got,
        GotAutoAck,
        GotNothing,
        Redelivered,
        DeadLettered,
        DeadLettersDropped,
        Discarded,
        Duplicates,
        Dropped,
        Returned,
        ForwardedIn,
        ForwardedOut,
    ]
};
/// A subject's entry in the map, which may be half empty.
const ENTRY_BYTES: usize = 2 * size_of::<(Subject, Entry)>();
/// A subject gets a series only if every one could have this much for its points.
const MIN_SHARE_BYTES: usize = 256;
/// How many requests may hold samples at once. One row of them can take a megabyte.
const MAX_READERS: usize = 8;

/// The history of the broker and of its virtual hosts, queues and exchanges.
pub(in crate::management) struct History {
    entries: Mutex<AHashMap<Subject, Entry>>,
    max_bytes: usize,
    pub(in crate::management) readers: Semaphore,
}

struct Entry {
    series: Series<{ KEPT.len() }>,
    /// Whether the sweep under way has come by.
    is_seen: bool,
}

impl History {
    /// It takes up to a sixteenth of `memory_limit`.
    pub(in crate::management) fn new(memory_limit: u64) -> History {
        let max_bytes = (memory_limit / 16).clamp(1 << 20, 256 << 20) as usize;
        History { entries: Mutex::default(), max_bytes, readers: Semaphore::new(MAX_READERS) }
    }

    pub(in crate::management) fn used_bytes(&self) -> usize {
        used_bytes(&lock(&self.entries))
    }

    /// Notes the counts of `subject` at `at_s`, and returns whether that added a point.
    pub(in crate::management) fn note(&self, subject: Subject, at_s: u64, counts: &Counts) -> bool {
        let (values, mut entries) = (KEPT.map(|count| counts[count]), lock(&self.entries));
        if let Some(entry) = entries.get_mut(&subject) {
            entry.is_seen = true;
            return entry.series.add(at_s, values);
        }
        let has_room = matches!(subject, Subject::Broker | Subject::Vhost(_))
            || entries.len() < self.max_bytes / (ENTRY_BYTES + MIN_SHARE_BYTES);
        let mut series = Series::new();
        let is_added = has_room && series.add(at_s, values);
        if is_added {
            entries.insert(subject, Entry { series, is_seen: true });
        }
        is_added
    }

    /// Forgets the subjects that were not [noted](History::note) since the last call. If memory is short, the
    /// series that take more than an even share become coarser.
    pub(in crate::management) fn end_sweep(&self, now_s: u64) {
        let mut entries = lock(&self.entries);
        entries.retain(|_, entry| std::mem::take(&mut entry.is_seen));
        let count = entries.len();
        entries.shrink_to(2 * count);
        let even_share = (self.max_bytes / count.max(1)).saturating_sub(ENTRY_BYTES).max(MIN_SHARE_BYTES);
        let is_short = used_bytes(&entries) > self.max_bytes;
        for (subject, entry) in entries.iter_mut() {
            let is_limited = is_short && *subject != Subject::Broker;
            entry.series.trim(now_s, if is_limited { even_share } else { usize::MAX });
        }
    }

    /// Adds what `subject` had at each time, in seconds, to the counts beside it. The times ascend.
    pub(in crate::management) fn add_to(&self, subject: Subject, samples: &mut [(u64, Counts)]) {
        let entries = lock(&self.entries);
        let Some(entry) = entries.get(&subject) else { return };
        let found: Vec<_> = entry.series.values_at(samples.iter().map(|(at_s, _)| *at_s)).collect();
        for ((_, counts), values) in samples.iter_mut().zip(found) {
            KEPT.into_iter().zip(values).for_each(|(count, value)| counts.0[count as usize] += value);
        }
    }

    /// Forgets everything.
    pub(in crate::management) fn reset(&self) {
        *lock(&self.entries) = AHashMap::new();
    }
}

fn used_bytes(entries: &AHashMap<Subject, Entry>) -> usize {
    entries.values().map(|entry| ENTRY_BYTES + entry.series.heap_bytes()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ready(count: u64) -> Counts {
        let mut counts = Counts::default();
        counts.0[Count::Ready as usize] = count;
        counts
    }

    fn ready_at(history: &History, subject: Subject, at_s: u64) -> u64 {
        let mut sample = [(at_s, Counts::default())];
        history.add_to(subject, &mut sample);
        sample[0].1[Count::Ready]
    }

    #[test]
    fn more_busy_queues_than_there_is_memory_for_leave_the_brokers_history_whole() {
        let history = History::new(0);
        for at_s in (5..=400).step_by(5) {
            (0..2000).for_each(|id| _ = history.note(Subject::Queue(id), at_s, &ready(at_s << 30)));
            history.note(Subject::Broker, at_s, &ready(at_s));
            history.end_sweep(at_s);
            assert!(history.used_bytes() <= history.max_bytes + 4096, "{}", history.used_bytes());
        }
        assert_eq!(ready_at(&history, Subject::Queue(0), 400), 400 << 30);
        assert!((5..=400).step_by(5).all(|at_s| ready_at(&history, Subject::Broker, at_s) == at_s));
    }

    #[test]
    fn a_queue_that_was_never_used_or_has_gone_takes_no_memory() {
        let history = History::new(0);
        assert!(!history.note(Subject::Queue(1), 5, &ready(0)));
        assert_eq!(history.used_bytes(), 0);
        assert!(history.note(Subject::Queue(2), 5, &ready(1)));
        history.end_sweep(5);
        assert_eq!(ready_at(&history, Subject::Queue(2), 5), 1);
        history.end_sweep(10);
        assert_eq!(history.used_bytes(), 0);
    }
}
