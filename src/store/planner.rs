//! Decides what is worth a checkpoint, a compaction or a measurement. It touches no file.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::frame::SECTOR_BYTES;
use super::index::FileUsage;
use super::log::Log;
use super::manifest::{FileId, ListedFile};

/// This many small neighbours are joined even if that frees nothing.
const MAX_SMALL_SEGMENTS: u64 = 8;
/// Consumers usually finish a segment off, so one that they are still draining is copied only when there is
/// more garbage than this many segments.
const BUSY_SLACK_SEGMENTS: u64 = 3;
/// A segment counts as left behind once no message of it was removed for this many polls.
const STALE_POLLS: u8 = 4;
/// The log between two checkpoints, which a start has to read, may be this many times as long as one of them.
const JOURNAL_CHECKPOINTS: u64 = 4;

/// What the planner remembers of one segment.
#[derive(Clone, Copy, Default)]
struct History {
    /// Its live messages at the last poll, and for how many polls that has not changed.
    messages: u64,
    quiet_polls: u8,
    /// At the last measurement: its live messages, and the bytes that only others' pointers kept in use.
    measured: Option<(u64, u64)>,
}

/// One segment, as the planner sees it.
struct Segment {
    id: FileId,
    bytes: u64,
    live_bytes: u64,
    usage: FileUsage,
    is_stale: bool,
    /// It shares bodies or has estimated totals, and was not measured lately. It may hold far more than `live_bytes`.
    is_uncertain: bool,
}

/// Neighbouring segments that could be copied into one.
struct Candidate {
    range: RangeInclusive<FileId>,
    files: u64,
    bytes: u64,
    live_bytes: u64,
}

/// What a checkpoint would be good for.
#[derive(Default)]
pub(super) struct Reclaim {
    pub(super) compactions: Vec<RangeInclusive<FileId>>,
    /// Whether it frees enough to be worth writing for that alone.
    pub(super) is_worthwhile: bool,
}

/// Watches the segments over time.
#[derive(Default)]
pub(super) struct Planner {
    segments: BTreeMap<FileId, History>,
}

impl Planner {
    /// Notes which segments consumers have touched since the last poll.
    pub(super) fn poll(&mut self, log: &Log) {
        let earlier = std::mem::take(&mut self.segments);
        self.segments.extend(log.segments().map(|ListedFile { id, .. }| {
            let history = earlier.get(&id).copied().unwrap_or_default();
            let messages = log.state().index().usage(id).messages;
            let quiet_polls =
                if messages == history.messages { history.quiet_polls.saturating_add(1) } else { 0 };
            (id, History { messages, quiet_polls, ..history })
        }));
    }

    /// Whether further polls may find a segment left behind.
    pub(super) fn needs_poll(&self) -> bool {
        self.segments.values().any(|history| history.quiet_polls < STALE_POLLS)
    }

    pub(super) fn note_measured(&mut self, segment: FileId, messages: u64, borrowed_bytes: u64) {
        self.segments.entry(segment).or_default().measured = Some((messages, borrowed_bytes));
    }

    /// The garbage that a checkpoint could free. When `eager`, that takes in the active segment and those that
    /// consumers are still draining. Unless `may_compact`, it takes in only segments with no live message.
    pub(super) fn reclaim(&self, log: &Log, eager: bool, may_compact: bool) -> Reclaim {
        let (sizes, checkpoint_bytes) = (log.sizes(), log.state().checkpoint_bytes());
        let most_live = most_live_bytes(log);
        let (mut candidates, mut is_open) = (Vec::<Candidate>::new(), false);
        let mut gain = log.state().entries().dropped_bytes();
        for (segment, may_copy) in self.eligible(log, eager) {
            let Segment { id, bytes, live_bytes, .. } = segment;
            if segment.usage.messages == 0 && (eager || id != log.active().id) {
                gain += bytes;
                continue;
            }
            let is_small = bytes < sizes.min_gain_bytes();
            let fits =
                may_copy && (is_small || is_mostly_garbage(&segment, most_live) && !segment.is_uncertain);
            match candidates.last_mut() {
                Some(last) if fits && is_open && last.live_bytes + live_bytes <= most_live => {
                    last.range = *last.range.start()..=id;
                    (last.files, last.bytes, last.live_bytes) =
                        (last.files + 1, last.bytes + bytes, last.live_bytes + live_bytes);
                }
                _ if fits => candidates.push(Candidate { range: id..=id, files: 1, bytes, live_bytes }),
                _ => {}
            }
            is_open = fits;
        }
        let gain_of = |it: &Candidate| match it.bytes.saturating_sub(it.live_bytes) {
            _ if it.range.start().next_generation().is_none() => 0,
            garbage if it.files >= MAX_SMALL_SEGMENTS => garbage.max(it.files * sizes.min_gain_bytes()),
            garbage if garbage >= it.live_bytes.max(sizes.min_gain_bytes()) => garbage,
            _ => 0,
        };
        candidates.sort_by_key(|it| std::cmp::Reverse(gain_of(it)));
        let mut budget = work_budget_bytes(log).min(spare_bytes(log) / 2);
        let mut compactions = Vec::new();
        for candidate in candidates.into_iter().filter(|it| may_compact && gain_of(it) > 0) {
            if let Some(left) = budget.checked_sub(candidate.live_bytes) {
                (budget, gain) = (left, gain + gain_of(&candidate));
                compactions.push(candidate.range);
            }
        }
        Reclaim { compactions, is_worthwhile: gain >= sizes.min_gain_bytes().max(2 * checkpoint_bytes) }
    }

    /// A segment that would be compacted if its sizes were certain, or that was left behind with estimates.
    pub(super) fn segment_to_measure(&self, log: &Log, eager: bool) -> Option<FileId> {
        let (most_live, min_bytes) = (most_live_bytes(log), log.sizes().min_gain_bytes());
        let is_wanted = |(segment, may_copy): &(Segment, bool)| {
            let may_be_garbage =
                *may_copy && segment.bytes >= min_bytes && is_mostly_garbage(segment, most_live);
            may_be_garbage && segment.is_uncertain || segment.is_stale && segment.usage.estimated_extents > 0
        };
        self.eligible(log, eager).find(is_wanted).map(|(segment, _)| segment.id)
    }

    /// Whether a checkpoint that costs `cost_bytes` may have the last of the reserve: it must fit, and lead to so
    /// much room that the reserve can be taken again.
    pub(super) fn is_worth_the_reserve(&self, log: &Log, cost_bytes: u64) -> bool {
        let spare_bytes = log.space().free_and_reserved_bytes().checked_sub(cost_bytes);
        spare_bytes.is_some_and(|spare| self.reclaimable_bytes(log, spare) >= log.space().reserve_bytes())
    }

    /// The garbage that a checkpoint would free, with `spare_bytes` for copying what is live.
    fn reclaimable_bytes(&self, log: &Log, spare_bytes: u64) -> u64 {
        let segments = self.view(log).filter(|it| it.live_bytes <= it.bytes.min(spare_bytes) / 2);
        let stream_files =
            log.manifest().stream_files.iter().filter(|it| !log.state().streams().needs(it.id));
        segments.map(|it| it.bytes - it.live_bytes).chain(stream_files.map(|it| it.bytes)).sum()
    }

    /// The segments that hold anything, each with whether this is the time to copy it.
    fn eligible(&self, log: &Log, eager: bool) -> impl Iterator<Item = (Segment, bool)> {
        let garbage: u64 = self.view(log).map(|it| it.bytes.saturating_sub(it.live_bytes)).sum();
        let has_slack = garbage < BUSY_SLACK_SEGMENTS * log.sizes().segment_bytes;
        let active = log.active().id;
        self.view(log).filter(|it| it.bytes > 0).map(move |segment| {
            let may_copy = eager || segment.id != active && (segment.is_stale || !has_slack);
            (segment, may_copy)
        })
    }

    fn view(&self, log: &Log) -> impl Iterator<Item = Segment> {
        log.segments().map(|ListedFile { id, bytes }| {
            let (usage, history) =
                (log.state().index().usage(id), self.segments.get(&id).copied().unwrap_or_default());
            let (measured_messages, borrowed_bytes) = history.measured.unwrap_or_default();
            let still_borrowed =
                borrowed_bytes * usage.messages.min(measured_messages) / measured_messages.max(1);
            Segment {
                id,
                bytes,
                live_bytes: usage.record_bytes + still_borrowed,
                usage,
                is_stale: history.quiet_polls >= STALE_POLLS && history.messages == usage.messages,
                is_uncertain: usage.sharing_extents + usage.estimated_extents > 0
                    && usage.messages.abs_diff(measured_messages) > measured_messages / 8,
            }
        })
    }
}

/// Whether a start would have so much to read that a checkpoint is due.
pub(super) fn is_journal_long(log: &Log) -> bool {
    let journal = log.segments().filter(|segment| !log.manifest().is_checkpointed(segment.id));
    let limit = log.sizes().segment_bytes.max(JOURNAL_CHECKPOINTS * log.state().checkpoint_bytes());
    journal.map(|segment| segment.bytes).sum::<u64>() >= limit
}

/// Whether the changes to entries take so much memory that a checkpoint is due.
pub(super) fn has_many_changes(log: &Log) -> bool {
    let (entries, sizes) = (log.state().entries(), log.sizes());
    entries.memory_bytes()
        >= sizes.max_changes_bytes.min(entries.checkpointed_bytes().max(sizes.segment_bytes / 4))
}

/// How much one checkpoint may copy, and how much it may read for rows. That keeps each job short.
pub(super) fn work_budget_bytes(log: &Log) -> u64 {
    2 * log.sizes().segment_bytes.max(JOURNAL_CHECKPOINTS * log.state().checkpoint_bytes())
}

/// The room that it takes to write `buffered_bytes`, a checkpoint and a manifest.
pub(super) fn checkpoint_cost(log: &Log, buffered_bytes: u64) -> u64 {
    let files = [buffered_bytes, log.state().checkpoint_bytes(), SECTOR_BYTES];
    files.iter().map(|bytes| bytes.next_multiple_of(SECTOR_BYTES)).sum()
}

/// The room for copies, beside the checkpoint that points to them.
pub(super) fn spare_bytes(log: &Log) -> u64 {
    log.space().free_and_reserved_bytes().saturating_sub(checkpoint_cost(log, 0))
}

/// The most that one compacted segment may hold.
fn most_live_bytes(log: &Log) -> u64 {
    log.sizes().segment_bytes.min(spare_bytes(log)) / 2
}

fn is_mostly_garbage(segment: &Segment, most_live: u64) -> bool {
    segment.live_bytes <= most_live.min(segment.bytes / 2)
}
