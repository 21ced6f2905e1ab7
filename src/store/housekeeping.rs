//! Decides when to start a segment, write a checkpoint, delete and compact. It touches no file.

use super::frame::SECTOR_BYTES;
use super::manifest::{FileId, ListedFile, Manifest};
use super::space::Space;
use super::state::State;

/// This many small neighbours are joined even if that frees nothing.
const MAX_SMALL_SEGMENTS: usize = 8;
/// A busy store compacts only with more garbage than this many segments.
const BUSY_SLACK_SEGMENTS: u64 = 3;

/// One piece of housekeeping.
pub(super) enum Task {
    /// Seal the active segment and start another, with a checkpoint between the two if asked.
    Roll { checkpoint: bool },
    /// Take the segments that hold nothing of use out of the manifest.
    DropDead,
    /// Copy what is live in the segments from `first` to `last` into one.
    Compact { first: FileId, last: FileId },
}

/// All that the decisions rest on.
pub(super) struct Planner<'a> {
    pub(super) manifest: &'a Manifest,
    pub(super) active: ListedFile,
    pub(super) state: &'a State,
    pub(super) space: &'a Space,
}

/// Neighbouring segments.
#[derive(Clone, Copy)]
struct SegmentRange {
    first: FileId,
    last: FileId,
    files: usize,
    bytes: u64,
    live_bytes: u64,
}

impl SegmentRange {
    fn garbage(&self) -> u64 {
        self.bytes.saturating_sub(self.live_bytes)
    }
}

impl Planner<'_> {
    /// The most pressing task. Unless `eager`, more garbage is left lying, as consumers may finish it off.
    pub(super) fn next_task(&self, eager: bool) -> Option<Task> {
        let is_full = self.active.bytes >= self.space.sizes().segment_bytes;
        let checkpoint = self.is_checkpoint_worthwhile(is_full, eager);
        if is_full || checkpoint {
            Some(Task::Roll { checkpoint })
        } else if self.manifest.sealed.iter().any(|segment| self.state.is_dead(self.manifest, segment.id)) {
            Some(Task::DropDead)
        } else {
            self.choose_range(eager).map(|range| Task::Compact { first: range.first, last: range.last })
        }
    }

    /// The room that it takes to write `buffered_bytes`, a checkpoint and a manifest.
    pub(super) fn checkpoint_cost(&self, buffered_bytes: u64) -> u64 {
        let files = [buffered_bytes, self.state.checkpoint_bytes(), SECTOR_BYTES];
        files.iter().map(|bytes| bytes.next_multiple_of(SECTOR_BYTES)).sum()
    }

    /// The garbage that a checkpoint would free, with `spare_bytes` for copying what is live.
    pub(super) fn reclaimable_bytes(&self, spare_bytes: u64) -> u64 {
        let garbage = |segment: &ListedFile| {
            let live = self.state.index.live_bytes(segment.id);
            (live <= segment.bytes.min(spare_bytes) / 2).then(|| segment.bytes - live)
        };
        self.manifest.sealed.iter().chain([&self.active]).filter_map(garbage).sum()
    }

    /// A checkpoint must make at least twice its own size reclaimable.
    fn is_checkpoint_worthwhile(&self, is_full: bool, eager: bool) -> bool {
        let (mut garbage, mut any_dead) = (0, false);
        for segment in self.manifest.sealed.iter().chain([&self.active]) {
            if !self.manifest.is_checkpointed(segment.id) {
                let live = self.state.index.live_bytes(segment.id);
                garbage += segment.bytes.saturating_sub(live);
                any_dead |= live == 0 && segment.id != self.active.id;
            }
        }
        let sizes = self.space.sizes();
        let least = if eager { sizes.min_gain_bytes() } else { sizes.segment_bytes / 2 };
        (is_full || eager || any_dead) && garbage >= least.max(2 * self.state.checkpoint_bytes())
    }

    /// The range with the most garbage among those that free more than they copy.
    fn choose_range(&self, eager: bool) -> Option<SegmentRange> {
        let sizes = self.space.sizes();
        let most_live = (sizes.segment_bytes / 2).min(self.space.free_and_reserved_bytes() / 2);
        let mut ranges: Vec<SegmentRange> = Vec::new();
        let (mut garbage, mut is_open) = (0, false);
        for &ListedFile { id, bytes } in
            self.manifest.sealed.iter().filter(|file| self.manifest.is_checkpointed(file.id))
        {
            let live_bytes = self.state.index.live_bytes(id);
            garbage += bytes.saturating_sub(live_bytes);
            let fits = live_bytes <= most_live && (live_bytes <= bytes / 2 || bytes < sizes.min_gain_bytes());
            match ranges.last_mut() {
                Some(range) if fits && is_open && range.live_bytes + live_bytes <= most_live => {
                    (range.last, range.files) = (id, range.files + 1);
                    (range.bytes, range.live_bytes) = (range.bytes + bytes, range.live_bytes + live_bytes);
                }
                _ if fits => ranges.push(SegmentRange { first: id, last: id, files: 1, bytes, live_bytes }),
                _ => {}
            }
            is_open = fits;
        }
        if !eager && garbage < BUSY_SLACK_SEGMENTS * sizes.segment_bytes {
            return None;
        }
        ranges.retain(|range| {
            range.first.next_generation().is_some()
                && (range.garbage() >= range.live_bytes.max(sizes.min_gain_bytes())
                    || range.files >= MAX_SMALL_SEGMENTS)
        });
        ranges.into_iter().max_by_key(SegmentRange::garbage)
    }
}
