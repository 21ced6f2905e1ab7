//! Sets of sequence numbers: one that is small if they are mostly consecutive, and taking one out of a deque.

use std::collections::VecDeque;
use std::ops::Range;

/// Takes the items that have one of `seqs` out of `items`. Both ascend. The other items are moved only once.
pub(super) fn extract_sorted<T>(items: &mut VecDeque<T>, seqs: &[u64], seq_of: impl Fn(&T) -> u64) -> Vec<T> {
    let Some((first, last)) = seqs.first().zip(seqs.last()) else { return Vec::new() };
    let mut kept = items.partition_point(|item| seq_of(item) < *first);
    let (start, end) = (kept, items.partition_point(|item| seq_of(item) <= *last));
    for at in start..end {
        if seqs.binary_search(&seq_of(&items[at])).is_err() {
            items.swap(kept, at);
            kept += 1;
        }
    }
    items.drain(kept..end).collect()
}

/// Ranges, each a first and a last sequence number. They ascend, and none touches the next.
pub(super) struct SeqRanges(Vec<(u64, u64)>);

impl SeqRanges {
    /// The union of `ranges`, which may come in any order.
    pub(super) fn of(ranges: impl Iterator<Item = (u64, u64)>) -> SeqRanges {
        let mut all: Vec<(u64, u64)> = Vec::new();
        ranges.for_each(|(first, last)| match all.last_mut() {
            Some((_, end)) if *end + 1 == first => *end = last,
            _ => all.push((first, last)),
        });
        all.sort_unstable();
        all.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1 + 1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        SeqRanges(all)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().copied()
    }

    /// Which range has `seq`, if any does.
    pub(super) fn position(&self, seq: u64) -> Option<usize> {
        let at = self.0.partition_point(|range| range.1 < seq);
        self.0.get(at).is_some_and(|range| range.0 <= seq).then_some(at)
    }
}

/// Those of `all`, which ascend by `seq_of`, that are among `seqs`.
pub(super) fn sorted_within<T>(
    all: &VecDeque<T>,
    seqs: Range<u64>,
    seq_of: fn(&T) -> u64,
) -> impl Iterator<Item = &T> {
    let start = all.partition_point(|it| seq_of(it) < seqs.start);
    all.range(start..).take_while(move |it| seq_of(it) < seqs.end)
}
