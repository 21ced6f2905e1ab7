//! What the clients of all engines were told, and the audit of that.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::time::Duration;

use super::streams::Readings;

pub const MUST_BE_SEEN: [&str; 9] = [
    "a group that resumes",
    "a confirm",
    "a confirm of a group",
    "a confirm of an unroutable message",
    "a redelivery",
    "a paged message",
    "an engine after the first",
    "a publish to a deposed leader",
    "a lost disk",
];

#[derive(Default)]
pub struct Ledger {
    pub now: Duration,
    is_loud: bool,
    digest: DefaultHasher,
    pub seen: BTreeMap<&'static str, u64>,
    /// The first promise that a task has seen broken. A panic there would go unnoticed.
    pub broken: Option<String>,
    pub has_fourth_host: bool,
    pub has_full_disks: bool,
    /// How many engines have started, and where the last one has.
    pub engines: u64,
    pub last_host: usize,
    /// The latest time on an engine's clock before something that was then confirmed.
    pub confirmed_time_us: u64,
    /// The time at which each engine has started, on its own clock and on the world's.
    pub starts: Vec<(u64, Duration)>,
    /// Each message goes to the queues `work` and `kept`, and to the stream `log`.
    pub published: u64,
    pub confirmed: BTreeSet<u64>,
    pub worked: BTreeSet<u64>,
    pub worked_unflagged: BTreeSet<u64>,
    /// Those whose ack is known to be safe, each with the number of engines that had started by then.
    pub acked: BTreeMap<u64, u64>,
    /// What `kept` holds in the end, in order.
    pub kept: Vec<u64>,
    pub stream: Readings,
    /// Whether each exchange exists, by the last answer about it.
    pub exchanges: BTreeMap<String, bool>,
    pub is_reckoning: bool,
    pub should_drain: bool,
    pub is_drained: bool,
}

impl Ledger {
    pub fn new(is_loud: bool) -> Ledger {
        Ledger { is_loud, ..Ledger::default() }
    }

    pub fn say(&mut self, text: std::fmt::Arguments<'_>) {
        let line = format!("{:>6} ms: {text}", self.now.as_millis());
        self.digest.write(line.as_bytes());
        if self.is_loud {
            println!("{line}");
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn count(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    pub fn require(&mut self, holds: bool, otherwise: std::fmt::Arguments<'_>) {
        if !holds {
            self.broken.get_or_insert_with(|| otherwise.to_string());
        }
    }

    pub fn audit(&self) {
        let kept: BTreeSet<u64> = self.kept.iter().copied().collect();
        assert_eq!(kept.len(), self.kept.len(), "a queue holds a message twice");
        assert_eq!(Vec::from_iter(self.confirmed.difference(&kept)), [&0; 0], "confirmed, and not kept");
        assert_eq!(
            Vec::from_iter(self.confirmed.difference(&self.worked)),
            [&0; 0],
            "confirmed, and never delivered"
        );
        assert!(kept.iter().all(|id| *id < self.published), "a message was made up");
        let logged: BTreeSet<u64> = self.stream.ids.values().copied().collect();
        assert_eq!(logged.len(), self.stream.ids.len(), "the stream holds a message twice");
        assert_eq!(
            Vec::from_iter(self.confirmed.difference(&logged)),
            [&0; 0],
            "confirmed, and not in the stream"
        );
        assert!(logged.symmetric_difference(&kept).all(|id| id % 2 == 0), "half a group is in the stream");
        // Even ids are plain publishes, and odd ones groups.
        let confirmed_publishes = self.kept.iter().filter(|id| *id % 2 == 0 && self.confirmed.contains(id));
        assert!(confirmed_publishes.is_sorted(), "messages are out of order: {:?}", self.kept);
        assert_eq!(
            Vec::from_iter(kept.difference(&self.worked).filter(|id| *id % 2 == 1)),
            [&0; 0],
            "half a group"
        );
    }
}
