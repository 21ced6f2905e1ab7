//! Which messages are live, and roughly where they are.
//!
//! An *extent* is a range of up to 256 seqs of one lane in one segment, with a bit for each that is
//! live. It knows where every *stripe* of 16 seqs ends; the entries between are chained on disk.
//! So memory grows by the extent, and is the same whatever the order of removal.

use std::collections::btree_map::BTreeMap;

use super::manifest::FileId;

/// The low bits of a seq count; the top eight name a lane.
pub const LANE_SHIFT: u32 = 56;
pub(super) const IN_LANE: u64 = (1 << LANE_SHIFT) - 1;
const EXTENT_SEQS: u64 = 256;
/// Reading one message takes in its stripe, and not its whole extent.
const STRIPE_SEQS: u64 = 16;
/// An extent of several messages holds no more than this, which bounds the work of reading one.
pub(super) const EXTENT_BYTES: u32 = 1 << 18;

/// One bit for each of [`EXTENT_SEQS`] seqs, counted from a first one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bits(pub(super) [u64; 4]);

impl Bits {
    pub(super) fn has(&self, bit: u64) -> bool {
        bit < EXTENT_SEQS && self.0[bit as usize / 64] >> (bit % 64) & 1 != 0
    }

    pub(super) fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    fn set(&mut self, bit: u64) {
        self.0[bit as usize / 64] |= 1 << (bit % 64);
    }

    /// Only the bits of the bits `low..=high`.
    fn within(self, low: u64, high: u64) -> Bits {
        let below = |bit: u64, word: usize| match bit.saturating_sub(word as u64 * 64) {
            64.. => u64::MAX,
            bits => (1 << bits) - 1,
        };
        Bits(std::array::from_fn(|word| {
            self.0[word] & below(high.saturating_add(1), word) & !below(low, word)
        }))
    }

    fn lowest(&self) -> Option<u64> {
        let word = self.0.iter().position(|&word| word != 0)?;
        Some(word as u64 * 64 + u64::from(self.0[word].trailing_zeros()))
    }

    fn highest(&self) -> Option<u64> {
        let word = self.0.iter().rposition(|&word| word != 0)?;
        Some(word as u64 * 64 + u64::from(self.0[word].ilog2()))
    }
}

/// A scope, and the first seq of one of its extents.
pub(super) type Key = (u64, u64);

#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) segment: FileId,
    first_offset: u64,
    pub(super) last_offset: u64,
    /// How far the last entry of each stripe lies from the first of the extent, or 0 if it has none.
    stripe_ends: [u32; (EXTENT_SEQS / STRIPE_SEQS) as usize],
    /// Never empty.
    pub(super) live: Bits,
    /// What a copy of the live messages would take, supposing those removed were of average size.
    pub(super) bytes: u32,
    /// The bit of the last entry, live or not.
    last: u8,
}

impl Extent {
    /// The live bits for the seqs `first..=last`, given that the extent starts at `start <= last`.
    pub(super) fn live_within(&self, start: u64, first: u64, last: u64) -> Bits {
        self.live.within(first.saturating_sub(start), last - start)
    }

    /// The offsets of two entries, with all the `wanted` ones between them.
    pub(super) fn offsets_around(&self, wanted: Bits) -> (u64, u64) {
        let stripe = |bit: Option<u64>| (bit.unwrap_or(0) / STRIPE_SEQS) as usize;
        let end_of = |ends: &[u32]| self.first_offset + u64::from(ends.iter().copied().max().unwrap_or(0));
        (
            end_of(&self.stripe_ends[..stripe(wanted.lowest())]),
            end_of(&self.stripe_ends[..=stripe(wanted.highest())]),
        )
    }
}

/// Where an entry lies, and its size with its message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub(super) segment: FileId,
    pub(super) offset: u64,
    pub(super) bytes: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    extents: BTreeMap<Key, Extent>,
    /// The sum of `bytes` over the extents of each segment that has any.
    live_bytes: BTreeMap<FileId, u64>,
    /// Bytes removed since this was last reset.
    pub(super) freed_bytes: u64,
}

impl Index {
    /// Adds a message after all others of its lane. Returns the offset that its entry links back to,
    /// or `None`, with nothing added, if `seq` is not above the others.
    pub(super) fn add(&mut self, scope: u64, seq: u64, location: Location) -> Option<u64> {
        let bytes = location.bytes.max(1);
        let mut back: u64 = 0;
        let mut joined = false;
        let mut lane = self.extents.range_mut((scope, seq & !IN_LANE)..=(scope, seq | IN_LANE));
        if let Some((&(_, start), extent)) = lane.next_back() {
            if seq <= start + u64::from(extent.last) {
                return None;
            }
            if extent.segment == location.segment {
                back = extent.last_offset;
                joined = seq - start < EXTENT_SEQS
                    && extent.bytes.saturating_add(bytes) <= EXTENT_BYTES
                    && location.offset - extent.first_offset <= u32::MAX.into();
            }
            if joined {
                extent.live.set(seq - start);
                extent.last = (seq - start) as u8;
                extent.last_offset = location.offset;
                extent.stripe_ends[((seq - start) / STRIPE_SEQS) as usize] =
                    (location.offset - extent.first_offset) as u32;
                extent.bytes += bytes;
            }
        }
        if !joined {
            let Location { segment, offset, .. } = location;
            let live = Bits([1, 0, 0, 0]);
            let extent = Extent {
                segment,
                first_offset: offset,
                last_offset: offset,
                stripe_ends: [0; _],
                live,
                bytes,
                last: 0,
            };
            self.extents.insert((scope, seq), extent);
        }
        *self.live_bytes.entry(location.segment).or_default() += u64::from(bytes);
        Some(back)
    }

    /// Returns whether any message of `first..=last` was live.
    pub(super) fn remove(&mut self, scope: u64, first: u64, last: u64) -> bool {
        if first > last {
            return false;
        }
        let mut any = false;
        let range = (scope, first.saturating_sub(EXTENT_SEQS - 1))..=(scope, last);
        let emptied = self.extents.extract_if(range, |&(_, start), extent| {
            let going = extent.live_within(start, first, last);
            if going == Bits::default() {
                return false;
            }
            let freed = u64::from(extent.bytes) * u64::from(going.count()) / u64::from(extent.live.count());
            extent.live = Bits(std::array::from_fn(|word| extent.live.0[word] & !going.0[word]));
            extent.bytes -= freed as u32;
            if let Some(bytes) = self.live_bytes.get_mut(&extent.segment) {
                *bytes -= freed;
            }
            self.freed_bytes += freed;
            any = true;
            extent.live == Bits::default()
        });
        emptied.for_each(drop);
        any
    }

    /// The first extent with a live message in `first..=last`: its start, itself, and that message's seq.
    pub(super) fn find(&self, scope: u64, first: u64, last: u64) -> Option<(u64, Extent, u64)> {
        if first > last {
            return None;
        }
        self.extents.range((scope, first.saturating_sub(EXTENT_SEQS - 1))..=(scope, last)).find_map(
            |(&(_, start), extent)| {
                Some((start, *extent, start + extent.live_within(start, first, last).lowest()?))
            },
        )
    }

    pub(super) fn is_live(&self, scope: u64, seq: u64) -> bool {
        self.find(scope, seq, seq).is_some()
    }

    pub(super) fn get(&self, key: Key) -> Option<Extent> {
        self.extents.get(&key).copied()
    }

    pub(super) fn extents(&self) -> impl ExactSizeIterator<Item = (Key, &Extent)> {
        self.extents.iter().map(|(&key, extent)| (key, extent))
    }

    /// Zero exactly if the segment holds no live message.
    pub(super) fn live_bytes(&self, segment: FileId) -> u64 {
        self.live_bytes.get(&segment).copied().unwrap_or(0)
    }

    /// Forgets the totals of the segments for which `is_listed` does not hold.
    pub(super) fn retain_segments(&mut self, is_listed: impl Fn(FileId) -> bool) {
        self.live_bytes.retain(|&segment, _| is_listed(segment));
    }

    /// Puts the extents of `copies` in place of those at `keys`, which hold the same messages.
    pub(super) fn replace(&mut self, keys: &[Key], copies: Index) {
        for key in keys {
            self.extents.remove(key);
        }
        self.extents.extend(copies.extents);
        self.live_bytes.extend(copies.live_bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn location(offset: u64) -> Location {
        Location { segment: FileId(1 + offset / 2_000_000), offset, bytes: 1024 }
    }

    #[test]
    fn the_index_agrees_with_a_set_of_messages() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut index, mut model) = (Index::default(), BTreeSet::new());
        let mut seq = 0;
        for step in 1..20_000 {
            seq += [1, 1, 1, 2, 70, 300][random.usize(..6)];
            index.add(7, seq, location(step * 1024)).unwrap();
            model.insert(seq);
            let first = random.u64(..=seq);
            let last = first + random.u64(..100);
            assert_eq!(
                index.find(7, first, last).map(|found| found.2),
                model.range(first..=last).next().copied()
            );
            assert_eq!(index.remove(7, first, last), model.extract_if(first..=last, |_| true).count() > 0);
        }
        index.remove(7, 0, u64::MAX);
        assert_eq!(index.extents().len(), 0);
        assert!(index.live_bytes.values().all(|&bytes| bytes == 0));
    }

    #[test]
    fn one_message_is_found_within_its_stripe() {
        let mut index = Index::default();
        (0..200)
            .filter(|seq| !(32..64).contains(seq))
            .for_each(|seq| _ = index.add(1, seq, location(seq + 1)));
        let extent = index.get((1, 0)).unwrap();
        let around = |first, last| extent.offsets_around(extent.live_within(0, first, last));
        assert_eq!([around(3, 3), around(70, 70), around(20, 199)], [(1, 16), (32, 80), (16, 200)]);
    }

    #[test]
    fn removing_every_other_message_adds_nothing_to_the_index() {
        let mut index = Index::default();
        (0..1024).for_each(|seq| assert!(index.add(1, seq, location(seq + 1)).is_some()));
        (0..1024).step_by(2).for_each(|seq| assert!(index.remove(1, seq, seq)));
        assert_eq!(index.extents().len(), 4);
    }
}
