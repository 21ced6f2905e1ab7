//! Reading a stream and seeking in it. The writer's thread plans a query, and any thread answers it.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use super::archive::{Block, decode_blocks};
use super::extent::{Bits, Extent};
use super::fetch::{Fetcher, Source};
use super::files::Lease;
use super::folder::NamedFile;
use super::interface::{Role, Stored};
use super::log::Log;
use super::manifest::{FileId, FileKind, ListedFile};
use super::record::{Content, Enqueue, HEADER_BYTES, Record};
use super::scan;
use super::state::State;
use super::streams::{Mark, Stream, StreamFile};
use crate::error::{Error, ErrorKind};
use crate::message::{Head, Message};
use crate::sync::contain;

/// How many files' lists of blocks one reader keeps, and the largest buffer that it keeps while it is idle.
const KEPT_FILES: usize = 8;
const KEPT_BUFFER_BYTES: usize = 512 << 10;

/// Makes a message from its offset, head and body. The last argument is a buffer for it to use.
pub(crate) type MakeMessage = fn(u64, Head<'_>, &[u8], &mut Vec<u8>) -> Message;
/// Picks a point of a stream. Once it holds for a mark, it must hold for every mark that is no less in any field.
pub type Condition = Box<dyn Fn(Mark) -> bool + Send>;
/// Takes the answer to a query, on a thread of the store. It is dropped instead if the store closes first.
pub type Reply<T> = Box<dyn FnOnce(Result<T, Error>) + Send>;

/// A question about a stream.
pub(crate) enum StreamQuery {
    /// For messages from the offset `first` on, until they weigh `max_bytes`. It gives only those that are safe.
    Read { first: u64, max_bytes: usize, make: MakeMessage, reply: Reply<StreamPage> },
    /// For the first point that meets a condition, or else the end.
    Seek { is_reached: Condition, reply: Reply<Mark> },
}

/// A run of a stream's messages.
#[derive(Debug, Default)]
pub struct StreamPage {
    /// Ascending. Each has its offset for a seq, and its time for a `meta`.
    pub entries: Vec<Stored>,
    /// The offset at which to go on.
    pub next: u64,
}

/// All that it takes to answer one query.
pub(super) struct Plan {
    files: Lease,
    active: ListedFile,
    /// Whether the writer's buffer holds only what a cluster has committed.
    is_buffer_safe: bool,
    scope: u64,
    /// Where reading begins, and for a seek the answer if nothing in `part` meets the condition.
    from: Mark,
    until: Mark,
    part: Part,
}

/// Where the messages of a plan lie.
enum Part {
    File(StreamFile),
    Log(Vec<(Extent, Bits)>),
}

/// What a thread keeps from one read of a stream file to the next.
#[derive(Default)]
pub(super) struct FileReader {
    /// The most recently used first.
    blocks: VecDeque<(FileId, Vec<Block>)>,
    buffer: Vec<u8>,
}

/// What a thread reads with.
pub(super) struct Tools<'a> {
    pub(super) fetcher: &'a mut Fetcher,
    pub(super) files: &'a mut FileReader,
    /// The writer's buffer, if the plan [needs](Plan::needs_buffer) it.
    pub(super) buffer: &'a [u8],
}

/// Is shown the offset, time, head and body of each message.
type Visit<'v> = &'v mut dyn FnMut(u64, u64, Head<'_>, &[u8]) -> ControlFlow<()>;

impl Plan {
    pub(super) fn new(log: &Log, scope: u64, query: &StreamQuery) -> Plan {
        let plan = Plan::on((log.lease(), log.active()), log.state(), scope, query);
        Plan { is_buffer_safe: log.role() == Role::Replica, ..plan }
    }

    pub(super) fn on(
        (files, active): (Lease, ListedFile),
        state: &State,
        scope: u64,
        query: &StreamQuery,
    ) -> Plan {
        let index = state.index();
        let unknown = state.streams().get(scope).is_none().then(|| Stream::around(scope, index));
        let stream = state.streams().get(scope).or(unknown.as_ref()).expect("it is one or the other");
        let (start, end) = (stream.bounds().start, stream.bounds().end);
        let file_where = |is_reached: &dyn Fn(Mark) -> bool| {
            stream.files().get(stream.files().partition_point(|file| !is_reached(file.end))).copied()
        };
        let in_log = |first: u64, end: u64, mut bytes_left: u64| {
            let extents = index.within(scope, first, end.saturating_sub(1)).filter(|_| first < end);
            let is_needed = |&(extent, wanted): &(&Extent, Bits)| {
                let rest = bytes_left.saturating_sub(extent.record_bytes_of(wanted));
                std::mem::replace(&mut bytes_left, rest) > 0
            };
            Part::Log(extents.take_while(is_needed).map(|(extent, wanted)| (*extent, wanted)).collect())
        };
        let (from, until, part) = match query {
            StreamQuery::Read { first, max_bytes, .. } => {
                let from = Mark { offset: start.offset.max(*first), ..start };
                let file = file_where(&|end| end.offset > from.offset).map(Part::File);
                (from, end, file.unwrap_or_else(|| in_log(from.offset, end.offset, 1.max(*max_bytes as u64))))
            }
            StreamQuery::Seek { is_reached, .. } if is_reached(start) => {
                (start, start, Part::Log(Vec::new()))
            }
            StreamQuery::Seek { is_reached, .. } => match file_where(is_reached) {
                Some(file) => (start, file.end, Part::File(file)),
                None => {
                    let from = stream.log_marks().take_while(|mark| !is_reached(*mark)).last();
                    let from = from.unwrap_or(stream.log_start());
                    let until = stream.log_marks().find(|mark| is_reached(*mark)).unwrap_or(end);
                    (from, until, in_log(from.offset, until.offset, u64::MAX))
                }
            },
        };
        Plan { files, active, is_buffer_safe: false, scope, from, until, part }
    }

    /// The stream file that it reads, unless it reads the log.
    pub(super) fn file(&self) -> Option<FileId> {
        if let Part::File(file) = self.part { Some(file.id) } else { None }
    }

    /// Whether some of the records are still in the writer's buffer.
    pub(super) fn needs_buffer(&self) -> bool {
        let is_buffered = |(extent, wanted): &(Extent, Bits)| {
            self.is_buffered(extent.segment(), extent.offsets_around(*wanted).1)
        };
        matches!(&self.part, Part::Log(extents) if extents.iter().any(is_buffered))
    }

    /// Whether a flush would let it give more.
    pub(super) fn needs_flush(&self) -> bool {
        !self.is_buffer_safe && self.needs_buffer()
    }

    fn is_buffered(&self, segment: FileId, offset: u64) -> bool {
        segment == self.active.id && offset >= self.active.bytes
    }

    /// Answers `query`. Returns the error if that has met damage.
    pub(super) fn answer(self, query: StreamQuery, tools: Tools<'_>) -> Option<Error> {
        fn send<T>(reply: Reply<T>, answer: Result<T, Error>, plan: Plan) -> Option<Error> {
            drop(plan);
            let damage = answer.as_ref().err().filter(|error| error.kind() == ErrorKind::Damaged).cloned();
            contain(|| reply(answer));
            damage
        }
        match query {
            StreamQuery::Read { max_bytes, make, reply, .. } => {
                send(reply, self.read(tools, max_bytes, make), self)
            }
            StreamQuery::Seek { is_reached, reply } => send(reply, self.seek(tools, &is_reached), self),
        }
    }

    fn read(&self, tools: Tools<'_>, max_bytes: usize, make: MakeMessage) -> Result<StreamPage, Error> {
        let (first, mut entries, mut bytes, mut scratch) = (self.from.offset, Vec::new(), 0, Vec::new());
        let mut take = |seq: u64, meta: u64, head: Head<'_>, body: &[u8]| {
            if seq >= first {
                let message = make(seq, head, body, &mut scratch);
                bytes += message.weight();
                entries.push(Stored { seq, meta, message });
            }
            if bytes < max_bytes.max(1) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        match &self.part {
            Part::Log(extents) => self.visit_log(extents, tools, self.is_buffer_safe, &mut take)?,
            Part::File(file) => {
                let mut file = tools.files.open(&self.files, *file)?;
                let at = file.blocks.partition_point(|block| block.start.offset <= first);
                for block in at.saturating_sub(1)..file.blocks.len() {
                    if file.visit(block, &mut take)?.is_break() {
                        break;
                    }
                }
            }
        }
        Ok(StreamPage { next: entries.last().map_or(first, |last| last.seq + 1), entries })
    }

    fn seek(&self, tools: Tools<'_>, is_reached: &Condition) -> Result<Mark, Error> {
        let mut search = Search { is_reached, mark: self.from, found: None };
        let until = match &self.part {
            Part::Log(extents) => {
                self.visit_log(extents, tools, true, &mut |seq, meta, head, body| {
                    search.look_at(seq, meta, head, body)
                })?;
                self.until
            }
            Part::File(file) => {
                let mut file = tools.files.open(&self.files, *file)?;
                let at = file.blocks.partition_point(|block| !is_reached(block.start));
                if let Some(block) = at.checked_sub(1) {
                    search.mark = file.blocks[block].start;
                    _ = file
                        .visit(block, &mut |seq, meta, head, body| search.look_at(seq, meta, head, body))?;
                }
                file.blocks.get(at).map_or(self.until, |block| block.start)
            }
        };
        Ok(search.found.unwrap_or(until))
    }

    /// Stops at the writer's buffer, unless it `sees_buffer`.
    fn visit_log(
        &self,
        extents: &[(Extent, Bits)],
        Tools { fetcher, buffer, .. }: Tools<'_>,
        sees_buffer: bool,
        visit: Visit<'_>,
    ) -> Result<(), Error> {
        let source = Source { files: &self.files, active: self.active, buffer };
        for (extent, wanted) in extents {
            let mut segment = fetcher.open(source, extent.segment())?;
            for (seq, offset) in segment.locate(extent, *wanted)? {
                if !sees_buffer && self.is_buffered(extent.segment(), offset) {
                    return Ok(());
                }
                let (meta, (head, body)) = match segment.record(self.scope, seq, offset)? {
                    Enqueue { meta, content: Content::Shared { offset, .. }, .. } => {
                        (meta, segment.content(offset)?)
                    }
                    Enqueue { meta, content: Content::Own(head, body), .. } => (meta, (head, body)),
                };
                if visit(seq, meta, head, body).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}

/// A walk over messages that follow one another, up to the first that meets a condition.
struct Search<'a> {
    is_reached: &'a Condition,
    /// Before the next message.
    mark: Mark,
    found: Option<Mark>,
}

impl Search<'_> {
    fn look_at(&mut self, offset: u64, time_us: u64, head: Head<'_>, body: &[u8]) -> ControlFlow<()> {
        let mark = Mark { offset, time_us, ..self.mark };
        if (self.is_reached)(mark) {
            self.found = Some(mark);
            return ControlFlow::Break(());
        }
        self.mark = mark.after(time_us, Content::Own(head, body).bytes().into());
        ControlFlow::Continue(())
    }
}

/// A stream file, open for reading.
struct OpenFile<'a> {
    files: &'a Lease,
    entry: StreamFile,
    file: NamedFile,
    blocks: &'a [Block],
    buffer: &'a mut Vec<u8>,
}

impl FileReader {
    /// Frees a buffer that a large message has left.
    pub(super) fn release(&mut self) {
        if self.buffer.capacity() > KEPT_BUFFER_BYTES {
            self.buffer = Vec::new();
        }
    }

    fn open<'a>(&'a mut self, files: &'a Lease, entry: StreamFile) -> Result<OpenFile<'a>, Error> {
        let StreamFile { id, blocks_offset, .. } = entry;
        let file = files.folder().open(&id.name(FileKind::Stream), false)?;
        let kept = self.blocks.iter().position(|(of, _)| *of == id).and_then(|at| self.blocks.remove(at));
        let blocks = match kept {
            Some((_, blocks)) => blocks,
            None => {
                file.read(
                    blocks_offset,
                    file.size()?.saturating_sub(blocks_offset) as usize,
                    &mut self.buffer,
                )?;
                let blocks = match Record::decode(files.seed(id), blocks_offset, &self.buffer) {
                    Ok((Record::Blocks(fields), _)) => decode_blocks(fields).ok(),
                    _ => None,
                };
                blocks.ok_or_else(|| file.damaged(blocks_offset, "its list of blocks cannot be read"))?
            }
        };
        self.blocks.truncate(KEPT_FILES - 1);
        self.blocks.push_front((id, blocks));
        Ok(OpenFile { files, entry, file, blocks: &self.blocks[0].1, buffer: &mut self.buffer })
    }
}

impl OpenFile<'_> {
    fn visit(&mut self, block: usize, visit: Visit<'_>) -> Result<ControlFlow<()>, Error> {
        let (start, last) = (self.blocks[block].file_offset, self.entry.blocks_offset - HEADER_BYTES as u64);
        let end = self.blocks.get(block + 1).map_or(last, |next| next.file_offset);
        self.file.read(start, end.saturating_sub(start) as usize, self.buffer)?;
        for record in scan::frame(self.files.seed(self.entry.id), start, self.buffer) {
            let record = record.map_err(|(offset, why)| self.file.damaged(offset, why))?;
            if let Record::Enqueue(Enqueue { link, meta, content: Content::Own(head, body), .. }) = record
                && visit(link.seq, meta, head, body).is_break()
            {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
