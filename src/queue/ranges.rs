//! A set of sequence numbers that is small if they are mostly consecutive.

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
