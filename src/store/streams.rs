//! What the store knows of each stream: where it starts and ends, and where its messages lie.
//!
//! A stream is a scope whose seqs, its *offsets*, the store hands out itself, so they have no gaps. Its newest
//! messages lie in the log like any others. Older ones have been [archived](super::archive) in files of its own.

use std::collections::{BTreeMap, VecDeque};

use super::index::Index;
use super::manifest::FileId;
use super::record::Content;
use crate::message::Message;
use crate::message::wire::{Cursor, Malformed};

/// In the log a stream has a mark after this many bytes, which bounds what a seek reads.
const MARK_BYTES: u64 = if cfg!(test) { 2 << 10 } else { 256 << 10 };

/// A point of a stream, just before one message. No field decreases from one point to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// The offset of the message.
    pub offset: u64,
    /// A time from that of the message before it to its own, in microseconds since 1970.
    pub time_us: u64,
    /// The [size](Mark::size_of) of all messages before it, also of those that are gone.
    pub bytes: u64,
}

/// Where a stream starts and ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    /// Before its oldest message.
    pub start: Mark,
    /// After its newest message.
    pub end: Mark,
}

/// A file with a run of one stream's messages.
#[derive(Clone, Copy, Debug)]
pub(super) struct StreamFile {
    pub(super) id: FileId,
    /// Where its Blocks record lies.
    pub(super) blocks_offset: u64,
    /// After its last message.
    pub(super) end: Mark,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stream {
    bounds: Bounds,
    /// Ascending. Each ends after the stream's start.
    files: VecDeque<StreamFile>,
    /// Some of the points after [`log_start`](Stream::log_start), ascending.
    marks: VecDeque<Mark>,
}

/// The streams, by scope.
#[derive(Clone, Debug, Default)]
pub(super) struct Streams {
    by_scope: BTreeMap<u64, Stream>,
    /// The scope of every file that some stream needs.
    files: BTreeMap<FileId, u64>,
    mark_count: usize,
}

impl Mark {
    pub(super) const ENCODED_BYTES: usize = 24;

    /// What a message adds to the size of a stream: its record.
    pub fn size_of(message: &Message) -> u64 {
        Content::of(message).bytes().into()
    }

    /// The point after the message that follows this one, which has that time and size.
    #[must_use]
    pub fn after(self, time_us: u64, bytes: u64) -> Mark {
        Mark { offset: self.offset + 1, time_us: self.time_us.max(time_us), bytes: self.bytes + bytes }
    }

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        out.extend([self.offset, self.time_us, self.bytes].into_iter().flat_map(u64::to_be_bytes));
    }

    pub(super) fn decode(from: &mut Cursor<'_>) -> Result<Mark, Malformed> {
        Ok(Mark { offset: from.u64()?, time_us: from.u64()?, bytes: from.u64()? })
    }
}

impl StreamFile {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.id.0, self.blocks_offset].into_iter().flat_map(u64::to_be_bytes));
        self.end.encode(out);
    }

    pub(super) fn decode(fields: &[u8]) -> Result<StreamFile, Malformed> {
        let mut from = Cursor::new(fields);
        Ok(StreamFile { id: FileId(from.u64()?), blocks_offset: from.u64()?, end: Mark::decode(&mut from)? })
    }
}

impl Stream {
    /// The stream that the messages of `scope` in `index` make. There are some only if a salvage has lost the
    /// record that made the scope a stream.
    pub(super) fn around(scope: u64, index: &Index) -> Stream {
        let mut stream = Stream::default();
        for (extent, live) in index.within(scope, 0, u64::MAX) {
            let Bounds { start, end } = &mut stream.bounds;
            if end.offset == 0 {
                start.offset = extent.start() + live.lowest().unwrap_or(0);
            }
            end.offset = extent.start() + live.highest().unwrap_or(0) + 1;
            end.bytes += extent.record_bytes();
        }
        stream
    }

    pub(super) fn bounds(&self) -> Bounds {
        self.bounds
    }

    pub(super) fn files(&self) -> &VecDeque<StreamFile> {
        &self.files
    }

    /// Before the oldest message that lies in the log.
    pub(super) fn log_start(&self) -> Mark {
        self.files.back().map_or(self.bounds.start, |file| file.end)
    }

    /// The known points after [`log_start`](Stream::log_start), ascending. The last is the end.
    pub(super) fn log_marks(&self) -> impl Iterator<Item = Mark> {
        self.marks.iter().copied().chain([self.bounds.end])
    }

    /// The fields of its Stream record: its start, the marks between, and its end.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        [self.bounds.start].into_iter().chain(self.log_marks()).for_each(|mark| mark.encode(out));
    }
}

impl Streams {
    pub(super) fn get(&self, scope: u64) -> Option<&Stream> {
        self.by_scope.get(&scope)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Stream)> {
        self.by_scope.iter().map(|(&scope, stream)| (scope, stream))
    }

    pub(super) fn needs(&self, file: FileId) -> bool {
        self.files.contains_key(&file)
    }

    /// Makes `scope` a stream, unless it is one. Returns it, and whether it is new.
    pub(super) fn ensure(&mut self, scope: u64, index: &Index) -> (&Stream, bool) {
        let mut is_new = false;
        let stream = self.by_scope.entry(scope).or_insert_with(|| {
            is_new = true;
            Stream::around(scope, index)
        });
        (stream, is_new)
    }

    pub(super) fn remove(&mut self, scope: u64) {
        let stream = self.by_scope.remove(&scope).unwrap_or_default();
        stream.files.iter().for_each(|file| _ = self.files.remove(&file.id));
        self.mark_count -= stream.marks.len();
    }

    /// Notes a message that the log has gained, if its scope is a stream.
    #[inline]
    pub(super) fn note_message(&mut self, scope: u64, offset: u64, time_us: u64, bytes: u32) {
        let Some(stream) = self.by_scope.get_mut(&scope).filter(|it| offset >= it.bounds.end.offset) else {
            return;
        };
        let (last, before) = (stream.marks.back().copied().unwrap_or(stream.log_start()), stream.bounds.end);
        if before.bytes.saturating_sub(last.bytes) >= MARK_BYTES {
            stream.marks.push_back(before);
            self.mark_count += 1;
        }
        // Only a salvage leaves offsets out.
        if stream.bounds.start.offset == before.offset {
            stream.bounds.start.offset = offset;
        }
        stream.bounds.end = Mark { offset, ..before }.after(time_us, bytes.into());
    }

    /// Takes in the fields of a Stream record, and returns the stream's start.
    pub(super) fn apply(&mut self, scope: u64, index: &Index, fields: &[u8]) -> Result<Mark, Malformed> {
        let mut from = Cursor::new(fields);
        let start = Mark::decode(&mut from)?;
        self.trim(scope, index, start);
        let stream = self.by_scope.entry(scope).or_default();
        while !from.is_empty() {
            let mark = Mark::decode(&mut from)?;
            if mark.offset <= stream.bounds.end.offset {
                continue;
            }
            stream.bounds.end = mark;
            if !from.is_empty() {
                stream.marks.push_back(mark);
                self.mark_count += 1;
            }
        }
        Ok(stream.bounds.start)
    }

    /// Makes `scope` a stream that starts no earlier than `start`. The caller removes the messages before that
    /// from the log.
    fn trim(&mut self, scope: u64, index: &Index, start: Mark) {
        let stream = self.by_scope.entry(scope).or_insert_with(|| Stream::around(scope, index));
        if start.offset < stream.bounds.start.offset {
            return;
        }
        stream.bounds.start = start;
        if start.offset > stream.bounds.end.offset {
            stream.bounds.end = start;
        }
        while let Some(file) = stream.files.pop_front_if(|file| file.end.offset <= start.offset) {
            self.files.remove(&file.id);
        }
        while stream.marks.pop_front_if(|mark| mark.offset <= start.offset).is_some() {
            self.mark_count -= 1;
        }
    }

    /// Adds a file after the others of its stream, unless all of its messages are gone by now.
    pub(super) fn add_file(&mut self, scope: u64, file: StreamFile) {
        let is_needed = |stream: &&mut Stream| file.end.offset > stream.log_start().offset;
        let Some(stream) = self.by_scope.get_mut(&scope).filter(is_needed) else { return };
        stream.files.push_back(file);
        self.files.insert(file.id, scope);
        while stream.marks.pop_front_if(|mark| mark.offset <= file.end.offset).is_some() {
            self.mark_count -= 1;
        }
    }

    /// About what the streams take in a checkpoint.
    pub(super) fn checkpoint_bytes(&self) -> u64 {
        (self.by_scope.len() * 72 + self.files.len() * 64 + self.mark_count * Mark::ENCODED_BYTES) as u64
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        3 * self.checkpoint_bytes()
    }
}
