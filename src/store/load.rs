//! Rebuilds the [`State`] from the files of a manifest, checking every byte and changing none.
//!
//! A frame is written only once the one before it is synced. So a broken frame is a torn tail if it is
//! the last of the active segment and the manifest does not vouch for it. Any other is damage.

use std::collections::BTreeMap;

use super::folder::{Folder, NamedFile};
use super::index::{Bits, Key, Location};
use super::manifest::{FileId, FileKind, ListedFile, Manifest};
use super::record::{ChecksumSeed, Enqueue, HEADER_BYTES, Header, Record};
use super::scan::{Gap, Records, Scanned, Scanner};
use super::state::State;
use crate::error::{Error, ErrorKind};

/// The most faults that are kept in words.
const MAX_FAULTS: usize = 100;

/// What to do about damage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OnDamage {
    Fail,
    /// Note it and keep all that is readable, preferring a duplicate to a loss.
    Continue,
}

#[derive(Debug, Default)]
pub(super) struct Loaded {
    pub(super) state: State,
    /// How much of the active segment counts. A closing frame does not.
    pub(super) active_bytes: u64,
    pub(super) closed: bool,
    pub(super) torn: Option<Gap>,
    pub(super) faults: Vec<Error>,
    pub(super) fault_count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Checkpoint,
    /// Before the checkpoint: only its messages count, and only if the checkpoint has them live.
    Checkpointed,
    /// After the checkpoint: every record is applied.
    Journal,
}

struct Loader<'a> {
    folder: &'a Folder,
    manifest: &'a Manifest,
    on_damage: OnDamage,
    loaded: Loaded,
    /// What the checkpoint has live.
    live: BTreeMap<Key, Bits>,
    /// The checkpoint is damaged, so its silence about a message means nothing.
    is_checkpoint_damaged: bool,
}

pub(super) fn load(folder: &Folder, manifest: &Manifest, on_damage: OnDamage) -> Result<Loaded, Error> {
    let mut loader = Loader {
        folder,
        manifest,
        on_damage,
        loaded: Loaded::default(),
        live: BTreeMap::new(),
        is_checkpoint_damaged: false,
    };
    if let Some(checkpoint) = manifest.checkpoint {
        loader.file(checkpoint, Role::Checkpoint)?;
        loader.is_checkpoint_damaged = loader.loaded.fault_count > 0;
    }
    for segment in manifest.segments() {
        loader.file(
            segment,
            if manifest.is_checkpointed(segment.id) { Role::Checkpointed } else { Role::Journal },
        )?;
    }
    // Where there is damage, a commit may be what was lost.
    if loader.loaded.fault_count == 0 {
        loader.loaded.state.abort_groups();
    }
    Ok(loader.loaded)
}

impl Loader<'_> {
    fn file(&mut self, listed: ListedFile, role: Role) -> Result<(), Error> {
        match self.frames(listed, role) {
            Err(error) if error.kind() != ErrorKind::Unsupported => self.fault(error),
            other => other,
        }
    }

    fn frames(&mut self, listed: ListedFile, role: Role) -> Result<(), Error> {
        let kind = if role == Role::Checkpoint { FileKind::Checkpoint } else { FileKind::Segment };
        let file = self.folder.open(&listed.id.name(kind), false)?;
        let size = file.size()?;
        if size < listed.bytes {
            self.fault(
                file.damaged(size, &format!("it ends there, but {} bytes were synced", listed.bytes)),
            )?;
        }
        let active = role == Role::Journal && listed.id == self.manifest.active.id;
        let end = if active { size } else { size.min(listed.bytes) };
        let mut scanner = Scanner::new(
            &file,
            ChecksumSeed { salt: self.manifest.salt, file: listed.id },
            end,
            self.on_damage == OnDamage::Continue,
        );
        let mut counted: u64 = 0;
        loop {
            let start = scanner.position;
            let step = scanner.step(|piece| match piece {
                Scanned::Whole { header, records } => {
                    self.header(header);
                    self.records(&file, listed.id, role, records).map(|()| None)
                }
                Scanned::Broken(gap) => Ok(Some(gap)),
            })?;
            match step.transpose()? {
                None => break,
                Some(None) if self.loaded.closed => counted = start,
                Some(None) => counted = scanner.position,
                Some(Some(gap)) if active && gap.end == end && gap.start >= listed.bytes => {
                    self.loaded.closed = false;
                    self.loaded.torn = Some(gap);
                }
                Some(Some(gap)) => {
                    self.fault(file.damaged(gap.offset, gap.why))?;
                    self.records(&file, listed.id, role, scanner.intact_records(gap)?)?;
                    counted = gap.end;
                }
            }
        }
        if active {
            self.loaded.active_bytes = counted;
        }
        Ok(())
    }

    fn header(&mut self, header: Header) {
        let state = &mut self.loaded.state;
        state.next_ids.next_id = state.next_ids.next_id.max(header.next_ids.next_id);
        state.next_ids.next_seq = state.next_ids.next_seq.max(header.next_ids.next_seq);
        self.loaded.closed = header.closed && header.bytes == HEADER_BYTES as u64;
    }

    fn records(
        &mut self,
        file: &NamedFile,
        id: FileId,
        role: Role,
        records: Records<'_>,
    ) -> Result<(), Error> {
        for (offset, record) in records {
            let in_order = match record {
                Record::Enqueue(entry) if role != Role::Checkpoint => {
                    self.enqueue(entry, role, Location { segment: id, offset, bytes: entry.content.bytes() })
                }
                _ if role == Role::Checkpointed => true,
                _ => {
                    self.apply(record);
                    true
                }
            };
            if !in_order {
                self.fault(file.damaged(offset, "a message is out of order"))?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, record: Record<'_>) {
        match record {
            Record::Frame(header) => self.header(header),
            Record::Create { scope } => _ = self.loaded.state.create(scope, true),
            Record::Drop { scope } => _ = self.loaded.state.drop_scope(scope),
            Record::Put { scope, key, value } => {
                self.loaded.state.create(scope, true);
                self.loaded.state.put(scope, key.to_vec(), value.to_vec());
            }
            Record::Delete { scope, key } => _ = self.loaded.state.delete(scope, key.to_vec()),
            Record::Remove { scope, first, last } => _ = self.loaded.state.index.remove(scope, first, last),
            Record::Commit { group } => _ = self.loaded.state.commit(group),
            Record::Live { scope, first, bits } => _ = self.live.insert((scope, first), bits),
            Record::Pending { group, scope, seq } => self.loaded.state.join(group, scope, seq),
            Record::Enqueue(_) | Record::Optional => {}
        }
    }

    /// Returns whether the entry was in order.
    fn enqueue(&mut self, entry: Enqueue<'_>, role: Role, location: Location) -> bool {
        let (scope, seq) = (entry.scope, entry.link.seq);
        if !entry.durable || role == Role::Checkpointed && !self.was_live(scope, seq) {
            return true;
        }
        let state = &mut self.loaded.state;
        // Only a scope that exists is written to, so this matters only if its `Create` was lost.
        state.create(scope, true);
        state.note_seq(seq);
        if let (Role::Journal, Some(group)) = (role, entry.group) {
            state.note_id(group);
            state.join(group, scope, seq);
        }
        state.index.add(scope, seq, location).is_some()
    }

    fn was_live(&self, scope: u64, seq: u64) -> bool {
        self.is_checkpoint_damaged
            || (self.live.range((scope, 0)..=(scope, seq)).next_back())
                .is_some_and(|(&(_, first), bits)| bits.has(seq - first))
    }

    fn fault(&mut self, error: Error) -> Result<(), Error> {
        if self.on_damage == OnDamage::Fail {
            return Err(error);
        }
        self.loaded.fault_count += 1;
        if self.loaded.faults.len() < MAX_FAULTS {
            self.loaded.faults.push(error);
        }
        Ok(())
    }
}
