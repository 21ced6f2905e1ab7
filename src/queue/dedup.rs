//! Deduplication: the keys of the messages in a queue, and of those that were finished lately.
//!
//! The first message with a key is the *original*. A duplicate is confirmed to its publisher and then
//! dropped, so that must never be the end of both:
//!
//! 1. An original that has expired while it waited no longer counts, wherever it is in the queue.
//! 2. A key is remembered only if its message was acked or purged. One that was rejected, expired or
//!    pushed out can be published again.
//! 3. If a restart would keep the duplicate but might lose the original, the duplicate is written to the
//!    store as a *backup*. Only recovery reads a backup, and delivers it if the original is missing.
//!
//! A restart loses an original that is transient, or whose group has no commit record. A duplicate
//! cannot wait for that record: its own group may be what the other group is waiting for.

use std::cell::Cell;
use std::num::NonZeroU64;

use ahash::{AHashMap, AHashSet};
use smallvec::SmallVec;

use super::digests::DigestMap;
use super::entry::Entry;
use super::remembered::Remembered;
use super::rules::Deduplication;
use super::step::{NEVER, Step};
use crate::message::{DEATH_HEADER, DEDUPLICATION_HEADER, Digest, Message, digest_of};

/// Roughly what a key with a backup costs.
const BACKUP_BYTES: u64 = 80;
/// Roughly what the key of an original costs.
const ORIGINAL_BYTES: u64 = 56;

pub(super) struct Dedup {
    pub(super) rule: Deduplication,
    /// The messages that are ready, delayed or unacked.
    originals: DigestMap<Original>,
    backups: AHashMap<Digest, SmallVec<[Backup; 1]>>,
    /// The groups that wrote an original or a backup and have not committed, each with the keys whose
    /// backups its commit may make needless. A group that failed stays here.
    uncommitted: AHashMap<NonZeroU64, Vec<Digest>>,
    pub(super) remembered: Remembered,
    /// Present while the keys of recovered messages are still being read.
    late: Option<Box<LateKeys>>,
}

/// What has become of recovered messages whose keys may not have been read yet.
#[derive(Default)]
struct LateKeys {
    /// How many rows are still to come.
    unread: u64,
    /// The messages that have left, and those that a consumer holds although they expire.
    gone: AHashSet<u64>,
    out: AHashSet<u64>,
    /// The keys of those that were acked, which makes their backups needless.
    acked: AHashSet<Digest>,
}

struct Original {
    seq: u64,
    expires_us: u64,
    /// Whether the store has a durable record of the message.
    is_recorded: bool,
    /// The group that wrote that record.
    group: Option<NonZeroU64>,
    /// Whether a consumer holds the message, which keeps it from expiring.
    is_out: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Backup {
    seq: u64,
    group: Option<NonZeroU64>,
}

/// Whether a message is a duplicate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Match {
    /// It is not.
    New,
    /// It is, and a restart cannot lose the original and keep the step that is under way.
    Safe,
    /// It is, but a restart may lose the original.
    AtRisk,
}

#[inline]
fn key_of(message: &Message) -> Option<Digest> {
    message.header_key(DEDUPLICATION_HEADER).map(|key| digest_of(&key))
}

impl Dedup {
    pub(super) fn new(rule: Deduplication, is_durable: bool) -> Dedup {
        let (originals, backups, uncommitted) = Default::default();
        Dedup { rule, originals, backups, uncommitted, remembered: Remembered::new(is_durable), late: None }
    }

    pub(super) fn resident(&self) -> u64 {
        let late =
            self.late.as_ref().map_or(0, |late| late.unread + (late.gone.len() + late.out.len()) as u64);
        let others = self.backups.len() as u64 * BACKUP_BYTES + late * ORIGINAL_BYTES;
        self.originals.resident() + self.remembered.resident() + others
    }

    /// Says that the rows of `count` more recovered messages will come while the queue runs. Nothing may be published
    /// until [`end_late_keys`](Dedup::end_late_keys).
    pub(super) fn expect_late_keys(&mut self, count: u64) {
        self.late.get_or_insert_default().unread += count;
    }

    pub(super) fn count_late_row(&mut self) {
        self.late.iter_mut().for_each(|late| late.unread -= 1);
    }

    pub(super) fn end_late_keys(&mut self, step: &mut Step) {
        step.deferred_drops.extend(self.late.take().map(|late| late as _));
    }

    /// Notes a recovered message of the line, unless it has left since.
    pub(super) fn restore(&mut self, key: Digest, seq: u64, expires_us: Option<u64>, step: &mut Step) {
        let (is_gone, is_out) = self
            .late
            .as_ref()
            .map_or((false, false), |late| (late.gone.contains(&seq), late.out.contains(&seq)));
        let expires_us = expires_us.unwrap_or(NEVER);
        // An expired message may have been replaced by a later one with its key.
        if !is_gone && (is_out || expires_us == NEVER || expires_us > step.now_us()) {
            let original =
                Original { seq, expires_us, is_recorded: true, group: None, is_out: Cell::new(is_out) };
            self.originals.insert(key, original);
        }
    }

    /// Whether the original of a recovered backup has survived. All originals must have been restored.
    pub(super) fn has_original(&mut self, key: Digest, is_dead_letter: bool, step: &mut Step) -> bool {
        self.late.as_ref().is_some_and(|late| late.acked.contains(&key))
            || self.find_key(key, || is_dead_letter, step) != Match::New
    }

    pub(super) fn build_tables(&self) {
        self.originals.build_all();
    }

    /// Looks for the original of `message`. `is_forwarded` says that it comes from another queue.
    pub(super) fn find(&mut self, message: &Message, is_forwarded: bool, step: &mut Step) -> Match {
        let is_dead_letter = || is_forwarded && message.header_bytes().find(DEATH_HEADER).is_some();
        key_of(message).map_or(Match::New, |key| self.find_key(key, is_dead_letter, step))
    }

    /// Like [`find`](Dedup::find), given the message's key.
    fn find_key(&mut self, key: Digest, is_dead_letter: impl Fn() -> bool, step: &mut Step) -> Match {
        if let Some(original) = self.originals.get(&key) {
            if original.expires_us == NEVER || original.is_out.get() || original.expires_us > step.now_us() {
                let survives = |group| group == step.group || self.is_committed(group);
                let mut backups = self.backups.get(&key).into_iter().flatten();
                let is_safe = (original.is_recorded && survives(original.group))
                    || backups.any(|backup| survives(backup.group));
                return if is_safe { Match::Safe } else { Match::AtRisk };
            }
            self.originals.remove(&key);
            self.remove_backups(&key, step);
        }
        // A message that was moved out of a dead-letter queue and fails again left its own key there.
        if self.remembered.contains(&key, self.rule, step) && !is_dead_letter() {
            Match::Safe
        } else {
            Match::New
        }
    }

    fn is_committed(&self, group: Option<NonZeroU64>) -> bool {
        group.is_none_or(|group| !self.uncommitted.contains_key(&group))
    }

    /// Notes a message that has joined the queue, or that has a new sequence number in it.
    pub(super) fn joined(&mut self, entry: &Entry, is_recorded: bool, step: &Step) {
        if let Some(key) = key_of(&entry.message) {
            self.joined_with(key, entry.seq, entry.expires_us(), is_recorded, step);
        }
    }

    /// Like [`joined`](Dedup::joined), given the message's key.
    pub(super) fn joined_with(
        &mut self,
        key: Digest,
        seq: u64,
        expires_us: Option<u64>,
        is_recorded: bool,
        step: &Step,
    ) {
        let group = step.group.filter(|_| is_recorded);
        if let Some(group) = group {
            self.uncommitted.entry(group).or_default();
        }
        let expires_us = expires_us.unwrap_or(NEVER);
        let original = Original { seq, expires_us, is_recorded, group, is_out: Cell::new(false) };
        self.originals.insert(key, original);
    }

    /// Notes that `duplicate` was written as a backup under `seq`.
    pub(super) fn backed_up(&mut self, duplicate: &Message, seq: u64, step: &mut Step) {
        let Some(key) = key_of(duplicate) else { return };
        self.backups.entry(key).or_default().push(Backup { seq, group: step.group });
        let of_original = self.originals.get(&key).and_then(|original| original.group);
        for group in [of_original, step.group].into_iter().flatten() {
            self.uncommitted.entry(group).or_default().push(key);
        }
    }

    /// Whether [`committed`](Dedup::committed) must be called for `group`.
    pub(super) fn awaits(&self, group: NonZeroU64) -> bool {
        self.uncommitted.contains_key(&group)
    }

    /// Notes that the store has been given the commit record of `group`, and removes needless backups.
    pub(super) fn committed(&mut self, group: NonZeroU64, step: &mut Step) {
        for key in self.uncommitted.remove(&group).into_iter().flatten() {
            let Some(mut backups) = self.backups.remove(&key) else { continue };
            let original = self.originals.get(&key);
            let kept = match original.is_some_and(|it| it.is_recorded && self.is_committed(it.group)) {
                true => SmallVec::new(),
                false => match backups.iter().position(|backup| self.is_committed(backup.group)) {
                    Some(at) => [backups.remove(at)].into(),
                    None => std::mem::take(&mut backups),
                },
            };
            backups.iter().for_each(|backup| step.remove(backup.seq, backup.seq));
            if !kept.is_empty() {
                self.backups.insert(key, kept);
            }
        }
    }

    /// Notes that a consumer has been given `entry`, or has given it back.
    #[inline]
    pub(super) fn set_out(&mut self, entry: &Entry, is_out: bool) {
        if entry.expires_us().is_none() {
            return;
        }
        if let Some(late) = &mut self.late {
            _ = if is_out { late.out.insert(entry.seq) } else { late.out.remove(&entry.seq) };
        }
        if let Some(key) = key_of(&entry.message)
            && let Some(original) = self.originals.get(&key).filter(|original| original.seq == entry.seq)
        {
            original.is_out.set(is_out);
        }
    }

    /// Notes a message that has left for good.
    pub(super) fn left(&mut self, entry: &Entry, was_acked: bool, step: &mut Step) {
        key_of(&entry.message).into_iter().for_each(|key| self.left_with(key, entry.seq, was_acked, step));
    }

    /// Like [`left`](Dedup::left), given the message's key.
    pub(super) fn left_with(&mut self, key: Digest, seq: u64, was_acked: bool, step: &mut Step) {
        if let Some(late) = &mut self.late {
            late.gone.insert(seq);
            if was_acked {
                late.acked.insert(key);
                self.remembered.add(key, self.rule, step);
            }
        }
        if let Some(original) = self.originals.remove(&key) {
            if original.seq != seq {
                self.originals.insert(key, original);
                return;
            }
            self.remove_backups(&key, step);
            if was_acked {
                self.remembered.add(key, self.rule, step);
            }
        }
    }

    /// Notes that the messages for which `is_gone` holds were purged.
    pub(super) fn purged(&mut self, is_gone: impl Fn(u64) -> bool, step: &mut Step) {
        let (mut gone, leaves_trace) = (Vec::new(), self.rule.cache_ttl_ms > 0 || !self.backups.is_empty());
        self.originals
            .extract(|original| is_gone(original.seq), |entry| gone.extend(leaves_trace.then_some(entry)));
        gone.sort_unstable_by_key(|(_, original)| original.seq);
        for (key, original) in gone {
            self.remove_backups(&key, step);
            if original.expires_us > step.now_us() {
                self.remembered.add(key, self.rule, step);
            }
        }
    }

    fn remove_backups(&mut self, key: &Digest, step: &mut Step) {
        if !self.backups.is_empty() {
            self.backups.remove(key).iter().flatten().for_each(|backup| step.remove(backup.seq, backup.seq));
        }
    }

    /// Forgets the keys that are past their time, or past the size of the cache.
    pub(super) fn forget_old(&mut self, step: &mut Step) {
        self.remembered.forget_old(self.rule, step);
    }
}
