//! All that the log amounts to, apart from the messages themselves. A checkpoint is this, as records.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::entries::{Entries, EntrySizes};
use super::extent::{self, Extent, Indexed};
use super::files::Lease;
use super::folder::Failure;
use super::index::{BAND_SHIFT, IN_BAND, Index};
use super::manifest::{FileId, FileKind, Manifest};
use super::record::{Enqueue, NextIds, PREFIX_BYTES};
use super::streams::{Stream, StreamFile, Streams};
use crate::message::wire::Malformed;

/// About what a scope takes in a checkpoint, and in memory.
const SCOPE_RECORD_BYTES: u64 = 24;
const SCOPE_MEMORY_BYTES: u64 = 96;
const EXTENT_RECORD_BYTES: u64 = (PREFIX_BYTES + 9 + extent::ENCODED_BYTES) as u64;
/// About what one of [`Members`] takes in memory.
const MEMBERS_MEMORY_BYTES: u64 = 96;

/// The names of the headers whose keys are in a scope's rows.
pub(super) type Headers = Arc<[String]>;

#[derive(Clone, Debug)]
struct Scope {
    durable: bool,
    /// `None` if only flagged messages get rows.
    headers: Option<Headers>,
    /// For each band, the last seq that was enqueued since the store was opened.
    bands: SmallVec<[u64; 1]>,
}

/// Messages of one group, with the consecutive seqs from `first` to `last`.
#[derive(Clone, Copy, Debug)]
struct Members {
    scope: u64,
    first: u64,
    last: u64,
}

/// The scopes with their entries and live messages, and the groups that wait for their commit.
#[derive(Debug)]
pub(super) struct State {
    scopes: BTreeMap<u64, Scope>,
    entries: Entries,
    index: Index,
    streams: Streams,
    /// The durable messages of each group that is not committed, and how many [`Members`] that makes.
    groups: BTreeMap<u64, Vec<Members>>,
    members_count: u64,
    next_ids: NextIds,
    /// A scope with messages has asked for rows since the last snapshot.
    has_new_headers: bool,
    /// How far a replica has come. Empty in any other store.
    position: Vec<u8>,
}

impl Default for State {
    fn default() -> State {
        let (scopes, entries, index, groups, next_ids, position) = Default::default();
        let mut state = State {
            scopes,
            entries,
            index,
            streams: Streams::default(),
            groups,
            members_count: 0,
            next_ids,
            has_new_headers: false,
            position,
        };
        state.create(0, true);
        state
    }
}

impl State {
    /// A copy that later changes do not reach. It shares the extents and entries, so it takes little time.
    pub(super) fn snapshot(&mut self) -> State {
        // A group that failed never commits, and is forgotten here once its messages are gone.
        self.groups.retain(|_, members| {
            // The search ends at the first that is live, as a group that is under way may have millions.
            let gone =
                members.iter().take_while(|it| !self.index.has_any(it.scope, it.first, it.last)).count();
            members.drain(..gone);
            !members.is_empty()
        });
        self.members_count = self.groups.values().map(|members| members.len() as u64).sum();
        State {
            scopes: self.scopes.clone(),
            entries: self.entries.snapshot(),
            index: self.index.clone(),
            streams: self.streams.clone(),
            groups: self.groups.clone(),
            position: self.position.clone(),
            ..*self
        }
    }

    /// Takes in a new checkpoint, which was made from `snapshot` and has entries of these `sizes`.
    pub(super) fn rebase(&mut self, snapshot: &State, sizes: EntrySizes, updated: &[(u64, Extent)]) {
        self.entries.rebase(&snapshot.entries, sizes, |scope| self.scopes.contains_key(&scope));
        for &(scope, extent) in updated {
            let are_rows_valid =
                self.headers(scope).map(Arc::as_ptr) == snapshot.headers(scope).map(Arc::as_ptr);
            self.index.update(scope, extent, |_| extent.rows().filter(|_| are_rows_valid));
        }
        self.index.forget_unused_files();
    }

    /// Takes in extents with exact totals. Their rows may have been given up since they were measured.
    pub(super) fn note_measured(&mut self, measured: &[(u64, Extent)]) {
        measured.iter().for_each(|&(scope, extent)| self.index.update(scope, extent, Extent::rows));
    }

    /// Returns whether the scope is new.
    pub(super) fn create(&mut self, scope: u64, durable: bool) -> bool {
        self.note_id(scope);
        let is_new = !self.scopes.contains_key(&scope);
        if is_new {
            self.scopes.insert(scope, Scope { durable, headers: None, bands: SmallVec::new() });
        }
        is_new
    }

    /// Returns whether a durable scope went.
    pub(super) fn drop_scope(&mut self, scope: u64) -> bool {
        if scope == 0 {
            return false;
        }
        self.index.remove(scope, 0, u64::MAX);
        self.entries.note_dropped(scope);
        self.streams.remove(scope);
        self.scopes.remove(&scope).is_some_and(|gone| gone.durable)
    }

    /// `None` if there is no such scope.
    pub(super) fn durability(&self, scope: u64) -> Option<bool> {
        self.scopes.get(&scope).map(|found| found.durable)
    }

    pub(super) fn is_durable(&self, scope: u64) -> bool {
        self.durability(scope) == Some(true)
    }

    pub(super) fn durable_scopes(&self) -> impl Iterator<Item = u64> {
        self.scopes.iter().filter(|(_, scope)| scope.durable).map(|(&id, _)| id)
    }

    /// Returns whether that changes anything.
    pub(super) fn set_headers(&mut self, scope: u64, headers: Option<Headers>) -> bool {
        let Some(found) = self.scopes.get_mut(&scope).filter(|it| it.durable && it.headers != headers) else {
            return false;
        };
        self.has_new_headers |= self.index.has_any(scope, 0, u64::MAX);
        found.headers = headers;
        self.index.forget_rows(scope);
        true
    }

    pub(super) fn headers(&self, scope: u64) -> Option<&Headers> {
        self.scopes.get(&scope)?.headers.as_ref()
    }

    /// Whether [`set_headers`](State::set_headers) has left messages without rows since this was last asked.
    pub(super) fn take_has_new_headers(&mut self) -> bool {
        std::mem::take(&mut self.has_new_headers)
    }

    /// Whether `extent`, of `scope`, should have rows and has none.
    pub(super) fn lacks_rows(&self, scope: u64, extent: &Extent) -> bool {
        extent.rows().is_none()
            && (extent.is_flagged() || self.headers(scope).is_some())
            && !extent.durable().is_empty()
    }

    pub(super) fn entries(&self) -> &Entries {
        &self.entries
    }

    pub(super) fn entries_mut(&mut self) -> &mut Entries {
        &mut self.entries
    }

    pub(super) fn index(&self) -> &Index {
        &self.index
    }

    /// Adds a message. Returns the offset that its record links back to, or `None`, with nothing added,
    /// if its scope is missing or its seq is not above all earlier ones of its band.
    pub(super) fn enqueue(&mut self, scope: u64, record: Indexed, group: Option<u64>) -> Option<u64> {
        let (bands, seq) = (&mut self.scopes.get_mut(&scope)?.bands, record.seq);
        match bands.binary_search_by_key(&(seq >> BAND_SHIFT), |last| last >> BAND_SHIFT) {
            Ok(at) if seq <= bands[at] => return None,
            Ok(at) => bands[at] = seq,
            Err(at) => bands.insert(at, seq),
        }
        let back = self.index.add(scope, record)?;
        self.note_seq(seq);
        if let Some(group) = group {
            self.note_id(group);
            if record.is_durable {
                self.join(group, scope, seq);
            }
        }
        Some(back)
    }

    pub(super) fn streams(&self) -> &Streams {
        &self.streams
    }

    /// Makes `scope` a stream, unless it is one. Returns it, and whether it is new.
    pub(super) fn ensure_stream(&mut self, scope: u64) -> (&Stream, bool) {
        self.streams.ensure(scope, &self.index)
    }

    /// Moves the end of a stream past a message that was just enqueued. Does nothing for any other scope.
    #[inline]
    pub(super) fn note_stream_message(&mut self, record: &Enqueue<'_>) {
        self.streams.note_message(record.scope, record.link.seq, record.meta, record.content.bytes());
    }

    /// Takes in a Stream record, and removes the messages before the stream's start.
    pub(super) fn apply_stream(&mut self, scope: u64, marks: &[u8]) -> Result<(), Malformed> {
        let start = self.streams.apply(scope, &self.index, marks)?;
        self.remove_before(scope, start.offset);
        Ok(())
    }

    /// Gives a stream a further file, and removes the messages in it from the log.
    pub(super) fn add_stream_file(&mut self, scope: u64, file: StreamFile) {
        self.streams.add_file(scope, file);
        self.remove_before(scope, file.end.offset);
    }

    fn remove_before(&mut self, scope: u64, seq: u64) {
        seq.checked_sub(1).map(|last| self.index.remove(scope, 0, last));
    }

    /// Adds an extent of a checkpoint. Returns false if it is out of order.
    pub(super) fn append_extent(&mut self, scope: u64, extent: Extent) -> bool {
        self.index.append(scope, extent)
    }

    /// Returns whether any message of `first..=last` was live.
    pub(super) fn remove(&mut self, scope: u64, first: u64, last: u64) -> bool {
        self.index.remove(scope, first, last)
    }

    pub(super) fn join(&mut self, group: u64, scope: u64, seq: u64) {
        let members = self.groups.entry(group).or_default();
        match members.last_mut() {
            Some(known) if known.scope == scope && known.last.checked_add(1) == Some(seq) => known.last = seq,
            _ => {
                members.push(Members { scope, first: seq, last: seq });
                self.members_count += 1;
            }
        }
    }

    /// Returns whether any message waited for this.
    pub(super) fn commit(&mut self, group: u64) -> bool {
        let members = self.groups.remove(&group).unwrap_or_default();
        self.members_count -= members.len() as u64;
        !members.is_empty()
    }

    /// Removes the messages of every group that is not committed.
    pub(super) fn abort_groups(&mut self) {
        for Members { scope, first, last } in std::mem::take(&mut self.groups).into_values().flatten() {
            self.index.remove(scope, first, last);
        }
        self.members_count = 0;
    }

    /// Leaves what a restart would: no open group, and nothing that serves only for paging.
    pub(super) fn begin_epoch(&mut self) {
        self.abort_groups();
        for (scope, _) in self.scopes.extract_if(.., |_, scope| !scope.durable) {
            self.index.remove(scope, 0, u64::MAX);
        }
        self.index.remove_transient();
    }

    pub(super) fn position(&self) -> &[u8] {
        &self.position
    }

    pub(super) fn set_position(&mut self, position: &[u8]) {
        position.clone_into(&mut self.position);
    }

    /// The group, scope and seq of each live message that waits for a commit.
    pub(super) fn uncommitted(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        let members =
            self.groups.iter().flat_map(|(&group, members)| members.iter().map(move |it| (group, it)));
        members
            .flat_map(|(group, it)| (it.first..=it.last).map(move |seq| (group, it.scope, seq)))
            .filter(|&(_, scope, seq)| self.index.has_any(scope, seq, seq))
    }

    pub(super) fn next_ids(&self) -> NextIds {
        self.next_ids
    }

    pub(super) fn note_ids(&mut self, other: NextIds) {
        self.next_ids.next_id = self.next_ids.next_id.max(other.next_id);
        self.next_ids.next_seq = self.next_ids.next_seq.max(other.next_seq);
    }

    pub(super) fn note_id(&mut self, id: u64) {
        self.note_ids(NextIds { next_id: id.saturating_add(1), next_seq: 0 });
    }

    pub(super) fn note_seq(&mut self, seq: u64) {
        self.note_ids(NextIds { next_id: 0, next_seq: (seq & IN_BAND) + 1 });
    }

    /// Whether nothing in a file matters any more, so `manifest` need not list it.
    pub(super) fn is_dead(&self, manifest: &Manifest, file: FileId, kind: FileKind) -> bool {
        match kind {
            FileKind::Stream => !self.streams.needs(file),
            _ => manifest.is_checkpointed(file) && self.index.usage(file).messages == 0,
        }
    }

    /// About how large a checkpoint would be.
    pub(super) fn checkpoint_bytes(&self) -> u64 {
        self.entries.max_bytes() + self.index_bytes()
    }

    /// What the scopes, their extents and the streams take in a checkpoint.
    pub(super) fn index_bytes(&self) -> u64 {
        self.scopes.len() as u64 * SCOPE_RECORD_BYTES
            + self.index.extent_count() as u64 * EXTENT_RECORD_BYTES
            + self.streams.checkpoint_bytes()
    }

    /// Has [`checkpoint_bytes`](State::checkpoint_bytes) count the entries exactly, until they change.
    pub(super) fn measure_entries(&mut self, files: &Lease) -> Result<(), Failure> {
        self.entries.measure(files, |scope| self.scopes.contains_key(&scope))
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.entries.memory_bytes()
            + self.index.memory_bytes()
            + self.streams.memory_bytes()
            + self.scopes.len() as u64 * SCOPE_MEMORY_BYTES
            + self.members_count * MEMBERS_MEMORY_BYTES
    }
}
