//! Moves a stream's older messages out of the log, into a *stream file* that never changes.
//!
//! That keeps the index, the checkpoint and compaction free of a stream's length. Like any move of messages, it
//! happens together with a checkpoint. A stream file is frames of Enqueue records, its *blocks*, and then one
//! frame that says where each block lies and at which [`Mark`] it begins.

use super::fetch::Fetcher;
use super::folder::Failure;
use super::job::Snapshot;
use super::log::Log;
use super::manifest::ListedFile;
use super::output::Output;
use super::record::{Content, Enqueue, HEADER_BYTES, Link, Record};
use super::streams::{Mark, Stream, StreamFile};
use crate::message::wire::{Cursor, Malformed};

/// A stream that has this many extents in the log is archived however small it is.
const MAX_EXTENTS: usize = 1024;
/// The most streams that one checkpoint archives.
const MAX_FILES: usize = 256;

/// The messages of a stream that one new file is to take.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) scope: u64,
    start: Mark,
    end: Mark,
}

/// One frame of a stream file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub(super) file_offset: u64,
    pub(super) start: Mark,
}

fn log_bytes(stream: &Stream) -> u64 {
    stream.bounds().end.bytes.saturating_sub(stream.log_start().bytes)
}

/// A shorter run is left in the log, so that a slow stream does not make a file at every checkpoint.
fn min_run_bytes(log: &Log) -> u64 {
    log.sizes().segment_bytes / 4
}

/// Whether archiving calls for a checkpoint by itself. A busy store writes one soon enough, unless it is far behind.
pub(super) fn is_due(log: &Log, is_idle: bool) -> bool {
    let least_bytes = if is_idle { min_run_bytes(log) } else { 2 * log.sizes().segment_bytes };
    log.state().streams().iter().any(|(_, stream)| log_bytes(stream) >= least_bytes)
}

/// The runs for a checkpoint that is to copy about `budget_bytes`, and has room for `room_bytes`.
pub(super) fn plan(log: &Log, mut budget_bytes: u64, mut room_bytes: u64) -> Vec<Run> {
    let (state, min_bytes) = (log.state(), min_run_bytes(log));
    let is_scattered = |scope: u64| state.index().within(scope, 0, u64::MAX).nth(MAX_EXTENTS).is_some();
    let mut streams: Vec<(u64, &Stream)> = state.streams().iter().collect();
    streams.retain(|&(scope, stream)| log_bytes(stream) >= min_bytes || is_scattered(scope));
    streams.sort_by_key(|(_, stream)| std::cmp::Reverse(log_bytes(stream)));
    let mut runs = Vec::new();
    for (scope, stream) in streams.into_iter().take(MAX_FILES) {
        let start = stream.log_start();
        let size = |end: &Mark| end.bytes.saturating_sub(start.bytes);
        let least_bytes = log_bytes(stream).min(min_bytes);
        // The first that is long enough may be past the budget, as when one message is larger than that.
        let mut ends = stream.log_marks().filter(|end| (least_bytes..=room_bytes).contains(&size(end)));
        let Some(shortest) = ends.next().filter(|_| budget_bytes >= least_bytes) else { continue };
        let end = ends.take_while(|end| size(end) <= budget_bytes).last().unwrap_or(shortest);
        (budget_bytes, room_bytes) = (budget_bytes.saturating_sub(size(&end)), room_bytes - size(&end));
        runs.push(Run { scope, start, end });
    }
    runs
}

/// Copies the messages of `run` to `out`, each with its own body.
pub(super) fn write(
    snapshot: &Snapshot,
    Run { scope, start, end }: Run,
    mut out: Output<'_>,
) -> Result<(ListedFile, StreamFile), Failure> {
    let (mut fetcher, mut blocks) = (Fetcher::default(), Vec::new());
    let (mut mark, mut block_offset) = (start, None);
    for (extent, wanted) in snapshot.state.index().within(scope, start.offset, end.offset - 1) {
        let mut segment = fetcher.open(snapshot.source(), extent.segment())?;
        for (seq, offset) in segment.locate(extent, wanted)? {
            let (meta, content) = match segment.record(scope, seq, offset)? {
                Enqueue { meta, content: Content::Shared { offset, .. }, .. } => {
                    (meta, segment.content(offset).map(|(head, body)| Content::Own(head, body))?)
                }
                Enqueue { meta, content, .. } => (meta, content),
            };
            if block_offset.replace(out.frame_offset()) != Some(out.frame_offset()) {
                blocks.extend(out.frame_offset().to_be_bytes());
                mark.encode(&mut blocks);
            }
            let link = Link { seq, back: 0 };
            out.push(&Record::Enqueue(Enqueue { scope, link, meta, durable: true, group: None, content }))?;
            mark = Mark { offset: seq, ..mark }.after(meta, content.bytes().into());
        }
    }
    out.end_frame()?;
    let file = StreamFile { id: out.id(), blocks_offset: out.frame_offset() + HEADER_BYTES as u64, end };
    out.push(&Record::Blocks(&blocks))?;
    Ok((out.finish()?, file))
}

/// Reads the fields of a Blocks record.
pub(super) fn decode_blocks(fields: &[u8]) -> Result<Vec<Block>, Malformed> {
    let (mut from, mut blocks) = (Cursor::new(fields), Vec::new());
    while !from.is_empty() {
        blocks.push(Block { file_offset: from.u64()?, start: Mark::decode(&mut from)? });
    }
    Ok(blocks)
}
