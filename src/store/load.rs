//! Rebuilds the [`State`] from the files of a manifest, and changes none of them.
//!
//! A start reads the checkpoint and the *journal*, which is the segments after it. A check reads every byte, and
//! so does the start of a store of format 1, whose checkpoint does not say where the messages lie.
//!
//! A frame is written only once the one before it is synced. So a broken frame is a torn tail if it is the
//! last of the active segment and lies past the length in the manifest. Any other is damage.

use std::collections::BTreeMap;

use super::extent::{Bits, Extent};
use super::files::Lease;
use super::folder::NamedFile;
use super::interface::Role;
use super::manifest::{FileId, FileKind, ListedFile};
use super::record::{self, Enqueue, HEADER_BYTES, Header, Record};
use super::scan::{self, Gap, Scanned, Scanner};
use super::state::State;
use super::streams::StreamFile;
use crate::error::{Error, ErrorKind};
use crate::message::wire::Malformed;

/// The most faults that are kept in words.
const MAX_FAULTS: usize = 100;

/// What the state is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// To run the store, so damage is an error. The files before the checkpoint are verified too if they come
    /// to no more than `verify_bytes`.
    Open { verify_bytes: u64, role: Role },
    /// To check or salvage it. Damage is noted, and all that is readable is kept: a duplicate before a loss.
    Inspect,
}

#[derive(Debug, Default)]
pub(super) struct Loaded {
    pub(super) state: State,
    /// How much of the active segment counts. A closing frame does not.
    pub(super) active_bytes: u64,
    pub(super) closed: bool,
    pub(super) torn: Option<Gap>,
    /// The files that are known only to be there, and to be long enough.
    pub(super) unverified: Vec<(ListedFile, FileKind)>,
    pub(super) faults: Vec<Error>,
    pub(super) fault_count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Checkpoint,
    /// Before the checkpoint: only its messages count, and only if the checkpoint has them live.
    Checkpointed,
    /// A stream file: its messages count from their stream's start on.
    Archive,
    /// After the checkpoint: every record is applied.
    Journal,
}

struct Loader<'a> {
    files: &'a Lease,
    is_inspecting: bool,
    /// Whether the extents of the checkpoint are taken as they are, and not rebuilt from the segments.
    trusts_extents: bool,
    loaded: Loaded,
    /// What the checkpoint has live, by scope and first seq, if its extents are rebuilt.
    live: BTreeMap<(u64, u64), Bits>,
    /// The checkpoint is damaged, so its silence about a message means nothing.
    is_checkpoint_damaged: bool,
}

pub(super) fn load(files: &Lease, mode: Mode) -> Result<Loaded, Error> {
    let (manifest, is_inspecting) = (files.manifest(), mode == Mode::Inspect);
    let trusts_extents = !is_inspecting && manifest.format > 1;
    let (loaded, live) = Default::default();
    let mut loader =
        Loader { files, is_inspecting, trusts_extents, loaded, live, is_checkpoint_damaged: false };
    for (file, kind) in manifest.files() {
        match kind {
            FileKind::Checkpoint => {
                loader.file(file, kind, Part::Checkpoint)?;
                loader.is_checkpoint_damaged = loader.loaded.fault_count > 0;
            }
            FileKind::Segment if !manifest.is_checkpointed(file.id) => {
                loader.file(file, kind, Part::Journal)?
            }
            _ if trusts_extents => {
                scan::open_whole(files, file, kind)?;
                loader.loaded.unverified.push((file, kind));
            }
            FileKind::Stream => loader.file(file, kind, Part::Archive)?,
            _ => loader.file(file, kind, Part::Checkpointed)?,
        }
    }
    let mut loaded = loader.loaded;
    // A replica may yet be given the commit. And where there is damage, a commit may be what was lost.
    let is_following =
        matches!(mode, Mode::Open { role: Role::Replica, .. }) && !loaded.state.position().is_empty();
    if !is_following && loaded.fault_count == 0 {
        loaded.state.abort_groups();
    }
    if let Mode::Open { verify_bytes, .. } = mode {
        check_files_are_listed(files, &loaded.state)?;
        if loaded.unverified.iter().map(|(file, _)| file.bytes).sum::<u64>() <= verify_bytes {
            for (file, kind) in loaded.unverified.drain(..) {
                scan::records(files, file, kind, |_| Ok(true))?;
            }
        }
    }
    Ok(loaded)
}

fn check_files_are_listed(files: &Lease, state: &State) -> Result<(), Error> {
    let needed = state.index().extents().flat_map(|(_, extent)| {
        [Some((extent.segment(), FileKind::Segment)), extent.rows().map(|rows| (rows.file, FileKind::Index))]
    });
    let stream_files = state.streams().iter().flat_map(|(_, stream)| stream.files());
    let mut needed = needed.flatten().chain(stream_files.map(|file| (file.id, FileKind::Stream)));
    match needed.find(|&(id, kind)| !files.manifest().lists(id, kind)) {
        Some((id, kind)) => {
            let path = files.folder().path(&id.name(kind));
            Err(Error::new(ErrorKind::Damaged, format!("{} is missing from the manifest", path.display())))
        }
        None => Ok(()),
    }
}

impl Loader<'_> {
    fn file(&mut self, listed: ListedFile, kind: FileKind, part: Part) -> Result<(), Error> {
        match self.frames(listed, kind, part) {
            Err(error) if error.kind() != ErrorKind::Unsupported => self.fault(error),
            other => other,
        }
    }

    fn frames(&mut self, listed: ListedFile, kind: FileKind, part: Part) -> Result<(), Error> {
        let file = self.files.folder().open(&listed.id.name(kind), false)?;
        let size = file.size()?;
        if size < listed.bytes {
            self.fault(scan::cut_short(&file, size, listed))?;
        }
        let active = part == Part::Journal && listed.id == self.files.manifest().active.id;
        let end = if active { size } else { size.min(listed.bytes) };
        let mut scanner = Scanner::new(&file, self.files.seed(listed.id), end, self.is_inspecting);
        let mut counted = 0;
        loop {
            let start = scanner.position();
            let step = scanner.step(|scanned| match scanned {
                Scanned::Whole { header, records } => {
                    self.header(header);
                    self.records(&file, listed.id, part, records).map(|()| None)
                }
                Scanned::Broken(gap) => Ok(Some(gap)),
            })?;
            match step.transpose()? {
                None => break,
                Some(None) if self.loaded.closed => counted = start,
                Some(None) => counted = scanner.position(),
                Some(Some(gap)) if active && gap.end == end && gap.start >= listed.bytes => {
                    self.loaded.closed = false;
                    self.loaded.torn = Some(gap);
                }
                Some(Some(gap)) => {
                    self.fault(file.damaged(gap.offset, gap.why))?;
                    self.records(&file, listed.id, part, scanner.intact_records(gap)?)?;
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
        self.loaded.state.note_ids(header.next_ids);
        self.loaded.closed = header.closed && header.bytes == HEADER_BYTES as u64;
    }

    fn records<'r>(
        &mut self,
        file: &NamedFile,
        id: FileId,
        part: Part,
        records: impl IntoIterator<Item = (u64, Record<'r>)>,
    ) -> Result<(), Error> {
        for (offset, record) in records {
            let applied = match record {
                Record::Enqueue(record) if part != Part::Checkpoint => {
                    self.enqueue(record, part, (id, offset))
                }
                _ if matches!(part, Part::Checkpointed | Part::Archive) => Ok(()),
                _ => self.apply(record, part),
            };
            if let Err(Malformed(why)) = applied {
                self.fault(file.damaged(offset, why))?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, record: Record<'_>, part: Part) -> Result<(), Malformed> {
        let state = &mut self.loaded.state;
        match record {
            Record::Frame(header) => self.header(header),
            Record::Create { scope } => _ = state.create(scope, true),
            Record::Drop { scope } => _ = state.drop_scope(scope),
            Record::Headers { scope, names } => {
                state.set_headers(scope, names.map(record::decode_names).transpose()?.map(Into::into));
            }
            // A running store reads these from the checkpoint again when it needs them.
            Record::Put { scope, key, value } if part == Part::Checkpoint && !self.is_inspecting => {
                state.entries_mut().note_checkpointed(scope, key, value);
            }
            Record::Put { scope, key, value } => {
                state.create(scope, true);
                state.entries_mut().put(scope, key, value.into());
            }
            Record::Delete { scope, key } => state.entries_mut().delete(scope, key),
            Record::DeleteRange { scope, first, last } => {
                state.entries_mut().delete_range(scope, first, last)
            }
            Record::Remove { scope, first, last } => _ = state.remove(scope, first, last),
            Record::Commit { group } => _ = state.commit(group),
            Record::Live { scope, first, bits } => _ = self.live.insert((scope, first), bits),
            Record::Extent { scope, fields } => {
                let extent = Extent::decode(fields)?;
                if !self.trusts_extents {
                    self.live.insert((scope, extent.start()), extent.live());
                } else if !state.append_extent(scope, extent) {
                    return Err(Malformed("an extent is out of order"));
                }
            }
            Record::Pending { group, scope, seq } => state.join(group, scope, seq),
            Record::Epoch if self.loaded.fault_count == 0 => state.begin_epoch(),
            Record::Position(position) => state.set_position(position),
            Record::Stream { scope, marks } => {
                state.create(scope, true);
                state.apply_stream(scope, marks)?;
            }
            Record::StreamFile { scope, fields } => state.add_stream_file(scope, StreamFile::decode(fields)?),
            Record::Epoch
            | Record::Enqueue(_)
            | Record::Append(_)
            | Record::Rows { .. }
            | Record::Blocks(_)
            | Record::Optional => {}
        }
        Ok(())
    }

    fn enqueue(
        &mut self,
        record: Enqueue<'_>,
        part: Part,
        (id, offset): (FileId, u64),
    ) -> Result<(), Malformed> {
        if !record.durable || part == Part::Checkpointed && !self.was_live(record.scope, record.link.seq) {
            return Ok(());
        }
        let (state, group) = (&mut self.loaded.state, record.group.filter(|_| part == Part::Journal));
        // A checkpoint that is damaged or lost may be silent about the stream.
        if part == Part::Archive && (self.is_checkpoint_damaged || self.files.manifest().checkpoint.is_none())
        {
            state.ensure_stream(record.scope);
        }
        let start = state.streams().get(record.scope).map(|stream| stream.bounds().start.offset);
        if start.map_or(part == Part::Archive, |start| record.link.seq < start) {
            return Ok(());
        }
        // Only a scope that exists is written to, so this matters only if its `Create` was lost.
        if self.is_inspecting {
            state.create(record.scope, true);
        }
        let back = state.enqueue(record.scope, record.indexed(id, offset), group);
        state.note_stream_message(&record);
        // Without a sound manifest and checkpoint, a stream's message may be found in the log and in a file too.
        let is_copy = self.is_inspecting && start.is_some() && part != Part::Journal;
        if back.is_some() || is_copy { Ok(()) } else { Err(Malformed("a message is out of order")) }
    }

    fn was_live(&self, scope: u64, seq: u64) -> bool {
        self.is_checkpoint_damaged
            || (self.live.range((scope, 0)..=(scope, seq)).next_back())
                .is_some_and(|(&(_, first), bits)| bits.has(seq - first))
    }

    fn fault(&mut self, error: Error) -> Result<(), Error> {
        if !self.is_inspecting {
            return Err(error);
        }
        self.loaded.fault_count += 1;
        if self.loaded.faults.len() < MAX_FAULTS {
            self.loaded.faults.push(error);
        }
        Ok(())
    }
}
