//! All that the log amounts to, apart from the messages themselves. A checkpoint is this, as records.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::folder::Failure;
use super::index::{IN_LANE, Index, LANE_SHIFT};
use super::manifest::{FileId, Manifest};
use super::record::{NextIds, Record};

/// About what a record takes beside its key and value.
const RECORD_BYTES: u64 = 24;
const LIVE_RECORD_BYTES: u64 = 57;

type EntryKey = (u64, Vec<u8>);

#[derive(Clone, Debug)]
pub(super) struct Scope {
    pub(super) durable: bool,
    /// For each lane, the last seq that was enqueued since the store was opened.
    lanes: SmallVec<[u64; 1]>,
}

impl Scope {
    /// Takes `seq` as the last of its lane, unless one as high came before.
    pub(super) fn advance(&mut self, seq: u64) -> bool {
        match self.lanes.binary_search_by_key(&(seq >> LANE_SHIFT), |last| last >> LANE_SHIFT) {
            Ok(at) if seq <= self.lanes[at] => return false,
            Ok(at) => self.lanes[at] = seq,
            Err(at) => self.lanes.insert(at, seq),
        }
        true
    }
}

#[derive(Clone, Debug)]
pub(super) struct State {
    pub(super) scopes: BTreeMap<u64, Scope>,
    /// Of the durable scopes only: nothing reads entries before the next start.
    entries: BTreeMap<EntryKey, Vec<u8>>,
    entry_bytes: u64,
    pub(super) index: Index,
    /// The scope and seq of each durable message whose group is not committed.
    groups: BTreeMap<u64, Vec<(u64, u64)>>,
    pub(super) next_ids: NextIds,
}

impl Default for State {
    fn default() -> State {
        let mut state = State {
            scopes: BTreeMap::new(),
            entries: BTreeMap::new(),
            entry_bytes: 0,
            index: Index::default(),
            groups: BTreeMap::new(),
            next_ids: NextIds::default(),
        };
        state.create(0, true);
        state
    }
}

impl State {
    /// Returns whether the scope is new.
    pub(super) fn create(&mut self, scope: u64, durable: bool) -> bool {
        self.note_id(scope);
        let new = !self.scopes.contains_key(&scope);
        if new {
            self.scopes.insert(scope, Scope { durable, lanes: SmallVec::new() });
        }
        new
    }

    /// Returns whether a durable scope went.
    pub(super) fn drop_scope(&mut self, scope: u64) -> bool {
        if scope == 0 {
            return false;
        }
        self.index.remove(scope, 0, u64::MAX);
        for ((_, key), value) in self.entries.extract_if(entries_of(scope), |_, _| true) {
            self.entry_bytes -= entry_bytes(&key, &value);
        }
        self.scopes.remove(&scope).is_some_and(|gone| gone.durable)
    }

    pub(super) fn is_durable(&self, scope: u64) -> bool {
        self.scopes.get(&scope).is_some_and(|found| found.durable)
    }

    pub(super) fn put(&mut self, scope: u64, key: Vec<u8>, value: Vec<u8>) {
        let key_bytes = entry_bytes(&key, &[]);
        self.entry_bytes += key_bytes + value.len() as u64;
        if let Some(old) = self.entries.insert((scope, key), value) {
            self.entry_bytes -= key_bytes + old.len() as u64;
        }
    }

    /// Returns the key if there was such an entry.
    pub(super) fn delete(&mut self, scope: u64, key: Vec<u8>) -> Option<Vec<u8>> {
        let ((_, key), value) = self.entries.remove_entry(&(scope, key))?;
        self.entry_bytes -= entry_bytes(&key, &value);
        Some(key)
    }

    pub(super) fn entries(&self, scope: u64) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.entries.range(entries_of(scope)).map(|((_, key), value)| (&key[..], &value[..]))
    }

    pub(super) fn durable_scopes(&self) -> impl Iterator<Item = u64> {
        self.scopes.iter().filter(|(_, scope)| scope.durable).map(|(&id, _)| id)
    }

    pub(super) fn join(&mut self, group: u64, scope: u64, seq: u64) {
        self.groups.entry(group).or_default().push((scope, seq));
    }

    /// Returns whether any message waited for this.
    pub(super) fn commit(&mut self, group: u64) -> bool {
        self.groups.remove(&group).is_some()
    }

    /// Removes the messages of every group that is not committed.
    pub(super) fn abort_groups(&mut self) {
        for (scope, seq) in std::mem::take(&mut self.groups).into_values().flatten() {
            self.index.remove(scope, seq, seq);
        }
    }

    /// Forgets the members that were removed, and so every group that was given up.
    pub(super) fn prune_groups(&mut self) {
        self.groups.retain(|_, members| {
            members.retain(|&(scope, seq)| self.index.is_live(scope, seq));
            !members.is_empty()
        });
    }

    pub(super) fn note_id(&mut self, id: u64) {
        self.next_ids.next_id = self.next_ids.next_id.max(id.saturating_add(1));
    }

    pub(super) fn note_seq(&mut self, seq: u64) {
        self.next_ids.next_seq = self.next_ids.next_seq.max((seq & IN_LANE) + 1);
    }

    /// Whether nothing in `segment` matters any more, so that `manifest` need not list it.
    pub(super) fn is_dead(&self, manifest: &Manifest, segment: FileId) -> bool {
        manifest.is_checkpointed(segment) && self.index.live_bytes(segment) == 0
    }

    /// About how large a checkpoint would be.
    pub(super) fn checkpoint_bytes(&self) -> u64 {
        self.entry_bytes
            + self.scopes.len() as u64 * RECORD_BYTES
            + self.index.extents().len() as u64 * LIVE_RECORD_BYTES
    }

    /// Hands `emit` the records of a checkpoint.
    pub(super) fn describe(
        &self,
        mut emit: impl FnMut(Record<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.durable_scopes().try_for_each(|scope| emit(Record::Create { scope }))?;
        for ((scope, key), value) in &self.entries {
            emit(Record::Put { scope: *scope, key, value })?;
        }
        for ((scope, first), extent) in self.index.extents().filter(|(key, _)| self.is_durable(key.0)) {
            emit(Record::Live { scope, first, bits: extent.live })?;
        }
        for (&group, members) in &self.groups {
            members.iter().try_for_each(|&(scope, seq)| emit(Record::Pending { group, scope, seq }))?;
        }
        Ok(())
    }
}

fn entries_of(scope: u64) -> Range<EntryKey> {
    (scope, Vec::new())..(scope.saturating_add(1), Vec::new())
}

fn entry_bytes(key: &[u8], value: &[u8]) -> u64 {
    RECORD_BYTES + (key.len() + value.len()) as u64
}
