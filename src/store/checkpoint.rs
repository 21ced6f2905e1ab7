//! Writes a checkpoint, with the stream files, the compacted segments and the index file that it points to.
//!
//! A checkpoint says where every message lies. So messages move only together with one.

use std::ops::RangeInclusive;

use super::archive::{self, Run};
use super::compact::compact;
use super::entries::EntrySizes;
use super::extent::{Extent, RowsLocation};
use super::fetch::Fetcher;
use super::folder::Failure;
use super::frame::Appender;
use super::job::{Cancel, Snapshot};
use super::manifest::{FORMAT, FileId, FileKind, ListedFile, Manifest, NEXT_CHECKPOINT};
use super::output::Output;
use super::record::{self, Record};
use super::rows::RowReader;
use super::state::State;
use super::streams::StreamFile;

/// What a checkpoint is to be made from.
pub(super) struct CheckpointJob {
    /// The state at the end of the segment before `id`.
    pub(super) snapshot: Snapshot,
    pub(super) id: FileId,
    /// Each range of segments is replaced by a copy of its live messages.
    pub(super) compactions: Vec<RangeInclusive<FileId>>,
    /// Each run is moved to a stream file, whose blocks take about `block_bytes`.
    pub(super) archives: Vec<Run>,
    pub(super) block_bytes: usize,
    /// About how much may be read to make rows.
    pub(super) row_budget_bytes: u64,
    pub(super) frame_bytes: usize,
}

/// A checkpoint that is synced, and that no manifest lists yet.
pub(super) struct Checkpoint {
    state: State,
    file: ListedFile,
    /// The ranges of segments that were compacted, and their copies.
    compacted: Vec<RangeInclusive<FileId>>,
    segments: Vec<ListedFile>,
    index_file: Option<ListedFile>,
    archived: Vec<Archived>,
    entry_sizes: EntrySizes,
    /// The extents that differ from those of `state`, ascending.
    updated: Vec<(u64, Extent)>,
    /// The budget ran out before every extent had its rows.
    lacks_rows: bool,
}

/// A new stream file with its scope, as the manifest and as its stream are to know it.
type Archived = (u64, ListedFile, StreamFile);

impl CheckpointJob {
    /// After a failure, none of the job's files is left.
    pub(super) fn run(mut self, cancel: &Cancel) -> Result<Checkpoint, Failure> {
        let mut work = Work::new(&self, cancel, Vec::new());
        let (archived, created) = (work.write_stream_files(), work.created);
        // All that follows goes by a log from which those messages are gone.
        for &(scope, _, file) in archived.iter().flatten() {
            self.snapshot.state.add_stream_file(scope, file);
        }
        let mut work = Work::new(&self, cancel, created);
        let written = archived.and_then(|archived| Ok((archived, work.write_rest()?)));
        let Work { created, updated, lacks_rows, .. } = work;
        let (archived, (segments, index_file, (file, entry_sizes))) = written
            .inspect_err(|_| created.iter().for_each(|name| self.snapshot.files.folder().discard(name)))?;
        Ok(Checkpoint {
            state: self.snapshot.state,
            file,
            compacted: self.compactions,
            segments,
            index_file,
            archived,
            entry_sizes,
            updated,
            lacks_rows,
        })
    }
}

impl Checkpoint {
    /// Puts the new files in `manifest`, and takes out those that they replace or that are dead with them.
    pub(super) fn add_to(
        &self,
        manifest: &mut Manifest,
        is_dead: impl Fn(&Manifest, FileId, FileKind) -> bool,
    ) {
        manifest.format = FORMAT;
        manifest.checkpoint = Some(self.file);
        manifest.remove_if(is_dead);
        manifest.sealed.retain(|segment| !self.compacted.iter().any(|range| range.contains(&segment.id)));
        manifest.index_files.extend(self.index_file);
        manifest.stream_files.extend(self.archived.iter().map(|(_, listed, _)| listed));
        manifest.sealed.extend(&self.segments);
        manifest.sealed.sort_unstable_by_key(|segment| segment.id);
    }

    /// Points `state` to the new files.
    pub(super) fn rebase(self, state: &mut State) {
        self.archived.iter().for_each(|&(scope, _, file)| state.add_stream_file(scope, file));
        state.rebase(&self.state, self.entry_sizes, &self.updated);
    }

    pub(super) fn file_names(&self) -> Vec<String> {
        let segments = self.segments.iter().map(|file| file.id.name(FileKind::Segment));
        let index_file = self.index_file.map(|file| file.id.name(FileKind::Index));
        let stream_files = self.archived.iter().map(|(_, file, _)| file.id.name(FileKind::Stream));
        segments
            .chain(index_file)
            .chain(stream_files)
            .chain([self.file.id.name(FileKind::Checkpoint)])
            .collect()
    }

    pub(super) fn lacks_rows(&self) -> bool {
        self.lacks_rows
    }
}

/// The compacted segments, the index file, and the checkpoint with the sizes of its entries.
type Written = (Vec<ListedFile>, Option<ListedFile>, (ListedFile, EntrySizes));

/// A [`CheckpointJob`] that is running.
struct Work<'a> {
    job: &'a CheckpointJob,
    cancel: &'a Cancel,
    created: Vec<String>,
    /// Ascending between the stages.
    updated: Vec<(u64, Extent)>,
    lacks_rows: bool,
}

impl<'a> Work<'a> {
    fn new(job: &'a CheckpointJob, cancel: &'a Cancel, created: Vec<String>) -> Work<'a> {
        Work { job, cancel, created, updated: Vec::new(), lacks_rows: false }
    }

    fn write_stream_files(&mut self) -> Result<Vec<Archived>, Failure> {
        let (mut archived, mut id) = (Vec::new(), self.job.id);
        for &run in &self.job.archives {
            id = id.next_generation().expect("a checkpoint archives fewer streams than it has generations");
            let out = self.create(id, id.name(FileKind::Stream), self.job.block_bytes)?;
            let (listed, file) = archive::write(&self.job.snapshot, run, out)?;
            archived.push((run.scope, listed, file));
        }
        Ok(archived)
    }

    fn write_rest(&mut self) -> Result<Written, Failure> {
        Ok((self.write_segments()?, self.write_rows()?, self.write_checkpoint()?))
    }

    fn write_segments(&mut self) -> Result<Vec<ListedFile>, Failure> {
        let mut segments = Vec::new();
        for range in &self.job.compactions {
            let id = range.start().next_generation().expect("the planner picks no segment that lacks one");
            let mut out = self.create(id, id.name(FileKind::Segment), self.job.frame_bytes)?;
            compact(&self.job.snapshot, range, &mut out, &mut self.updated)?;
            segments.push(out.finish()?);
        }
        self.updated.sort_unstable_by_key(key_of);
        Ok(segments)
    }

    /// A compacted extent gets new rows too, so that an index file does not outlive its segments.
    fn write_rows(&mut self) -> Result<Option<ListedFile>, Failure> {
        let (snapshot, id) = (&self.job.snapshot, self.job.id);
        let (mut fetcher, mut reader) = (Fetcher::default(), RowReader::default());
        let (mut out, mut read_bytes, copies) = (None, 0, self.updated.len());
        for (scope, original) in snapshot.state.index().extents() {
            let copy = self.updated[..copies].binary_search_by_key(&(scope, original.start()), key_of).ok();
            let extent = copy.map_or(*original, |at| self.updated[at].1);
            if !snapshot.state.lacks_rows(scope, &extent) {
                continue;
            }
            if read_bytes >= self.job.row_budget_bytes {
                self.lacks_rows = true;
                break;
            }
            read_bytes += extent.record_bytes();
            self.cancel.check()?;
            let headers = snapshot.state.headers(scope).map_or(&[][..], |headers| headers);
            let rows = reader.make((&mut fetcher, snapshot.source()), (scope, original), headers)?;
            let out = match &mut out {
                Some(out) => out,
                None => out.insert(self.create(id, id.name(FileKind::Index), self.job.frame_bytes)?),
            };
            let offset = out.next_offset();
            let bytes = out.push(&Record::Rows { scope, start: extent.start(), rows })? as u32;
            let extent = extent.with_rows(Some(RowsLocation { file: id, offset, bytes }));
            match copy {
                Some(at) => self.updated[at].1 = extent,
                None => self.updated.push((scope, extent)),
            }
        }
        self.updated.sort_unstable_by_key(key_of);
        out.map(Output::finish).transpose()
    }

    /// The file gets its name only when it is whole, so a salvage that has no manifest can trust it.
    fn write_checkpoint(&mut self) -> Result<(ListedFile, EntrySizes), Failure> {
        let Snapshot { state, files, .. } = &self.job.snapshot;
        let mut out = self.create(self.job.id, NEXT_CHECKPOINT.into(), self.job.frame_bytes)?;
        if !state.position().is_empty() {
            out.push(&Record::Position(state.position()))?;
        }
        for scope in state.durable_scopes() {
            out.push(&Record::Create { scope })?;
            if let Some(headers) = state.headers(scope) {
                out.push(&Record::Headers { scope, names: Some(&record::encode_names(headers)) })?;
            }
        }
        let mut sizes = EntrySizes::default();
        state.entries().for_each(files, |scope, key, value| {
            if state.is_durable(scope) {
                sizes.add(scope, key, value);
                out.push(&Record::Put { scope, key, value })?;
            }
            Ok(())
        })?;
        let (mut updated, mut fields) = (self.updated.iter().peekable(), Vec::new());
        for (scope, stream) in state.streams().iter() {
            fields.clear();
            stream.encode(&mut fields);
            out.push(&Record::Stream { scope, marks: &fields })?;
            for file in stream.files() {
                fields.clear();
                file.encode(&mut fields);
                out.push(&Record::StreamFile { scope, fields: &fields })?;
            }
        }
        for (scope, extent) in state.index().extents() {
            let newer = updated.next_if(|it| key_of(it) == (scope, extent.start()));
            if let Some(durable) = newer.map_or(extent, |(_, extent)| extent).durable_part() {
                fields.clear();
                durable.encode(&mut fields);
                out.push(&Record::Extent { scope, fields: &fields })?;
            }
        }
        for (group, scope, seq) in state.uncommitted() {
            out.push(&Record::Pending { group, scope, seq })?;
        }
        let file = out.finish()?;
        files.folder().rename(NEXT_CHECKPOINT, &file.id.name(FileKind::Checkpoint))?;
        Ok((file, sizes))
    }

    fn create(&mut self, id: FileId, name: String, frame_bytes: usize) -> Result<Output<'a>, Failure> {
        let Snapshot { state, files, .. } = &self.job.snapshot;
        let file = Appender::new(files.folder().create(&name)?, files.seed(id), 0);
        self.created.push(name);
        Ok(Output::new(file, frame_bytes, state.next_ids(), self.cancel))
    }
}

fn key_of((scope, extent): &(u64, Extent)) -> (u64, u64) {
    (*scope, extent.start())
}
