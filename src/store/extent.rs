//! The unit of the index: up to 256 consecutive seqs of one band in one segment.
//!
//! An extent has a bit for each live message, and knows where every *stripe* of 16 seqs ends. The records in
//! between are chained on disk. So memory grows by the extent, whatever the order of removal.

use std::ops::{BitAnd, Not};

use super::interface::ROW_FLAG;
use super::manifest::FileId;
use crate::message::wire::{Cursor, Malformed};

pub(super) const EXTENT_SEQS: u64 = 256;
/// An extent of several records holds no more than this, which bounds the work of reading one.
pub(super) const EXTENT_BYTES: u32 = 1 << 18;
/// Reading one message walks its stripe, and not its whole extent.
const STRIPE_SEQS: u64 = 16;
const STRIPES: usize = (EXTENT_SEQS / STRIPE_SEQS) as usize;
/// The size of [`Extent::encode`]'s output.
pub(super) const ENCODED_BYTES: usize = 154;

const TOTALS_MASK: u8 = 3;
const SHARES_BODIES: u8 = 4;
const FLAGGED: u8 = 8;
const HAS_META: u8 = 16;

/// One bit for each of [`EXTENT_SEQS`] seqs, counted from a first one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Bits(pub(super) [u64; 4]);

impl Bits {
    pub(super) fn has(&self, bit: u64) -> bool {
        bit < EXTENT_SEQS && self.0[bit as usize / 64] >> (bit % 64) & 1 != 0
    }

    pub(super) fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Bits::default()
    }

    pub(super) fn lowest(&self) -> Option<u64> {
        let word = self.0.iter().position(|&word| word != 0)?;
        Some(word as u64 * 64 + u64::from(self.0[word].trailing_zeros()))
    }

    pub(super) fn highest(&self) -> Option<u64> {
        let word = self.0.iter().rposition(|&word| word != 0)?;
        Some(word as u64 * 64 + u64::from(self.0[word].ilog2()))
    }

    fn set(&mut self, bit: u64) {
        self.0[bit as usize / 64] |= 1 << (bit % 64);
    }

    /// The bits below `end`.
    fn below(end: u64) -> Bits {
        Bits(std::array::from_fn(|word| match end.saturating_sub(word as u64 * 64) {
            64.. => u64::MAX,
            bits => (1 << bits) - 1,
        }))
    }
}

impl BitAnd for Bits {
    type Output = Bits;

    fn bitand(self, other: Bits) -> Bits {
        Bits(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl Not for Bits {
    type Output = Bits;

    fn not(self) -> Bits {
        Bits(self.0.map(|word| !word))
    }
}

/// What the index takes from the record of one message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Indexed {
    pub(super) seq: u64,
    pub(super) segment: FileId,
    pub(super) offset: u64,
    pub(super) record_bytes: u32,
    /// `None` for a shared body of format 1, whose record does not say.
    pub(super) body_bytes: Option<u32>,
    pub(super) is_durable: bool,
    /// The body is in another record.
    pub(super) is_shared: bool,
    pub(super) meta: u64,
}

/// How far the totals of an extent can be trusted. A removal names no sizes, so it takes away the average.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Totals {
    /// All live messages are of one size, so the totals stay exact.
    Uniform = 0,
    /// They are exact until the next removal.
    Exact = 1,
    Estimated = 2,
}

/// Where the rows of an extent lie in an index file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RowsLocation {
    pub(super) file: FileId,
    pub(super) offset: u64,
    pub(super) bytes: u32,
}

/// Some messages of one band. An extent in the index has at least one that is live.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    /// The seq that bit 0 stands for.
    start: u64,
    /// The bit of the last record, live or not.
    last_bit: u8,
    live: Bits,
    /// The messages that serve only for paging.
    transient: Bits,
    segment: FileId,
    first_offset: u64,
    /// How far the last record of each stripe lies from the first of the extent, or 0 if it has none.
    stripe_ends: [u32; STRIPES],
    /// The size of the live records, without the bodies that they share with others.
    record_bytes: u32,
    /// The size of the bodies of the live, durable messages.
    body_bytes: u64,
    totals: Totals,
    shares_bodies: bool,
    /// Some durable message has [`ROW_FLAG`], and some has a `meta` other than 0. Removals change neither.
    is_flagged: bool,
    has_meta: bool,
    rows: Option<RowsLocation>,
}

impl Extent {
    /// An extent from the seq `start` on, whose first record is `first`.
    pub(super) fn new(start: u64, first: Indexed) -> Extent {
        let mut extent = Extent {
            start,
            last_bit: 0,
            live: Bits::default(),
            transient: Bits::default(),
            segment: first.segment,
            first_offset: first.offset,
            stripe_ends: [0; STRIPES],
            record_bytes: 0,
            body_bytes: 0,
            totals: Totals::Uniform,
            shares_bodies: false,
            is_flagged: false,
            has_meta: false,
            rows: None,
        };
        extent.push(first);
        extent
    }

    /// Whether [`push`](Extent::push) may take `record`, whose seq is above all of this extent's.
    pub(super) fn has_room_for(&self, record: &Indexed) -> bool {
        record.segment == self.segment
            && record.seq - self.start < EXTENT_SEQS
            && self.record_bytes.saturating_add(record.record_bytes) <= EXTENT_BYTES
            && record.offset - self.first_offset <= u32::MAX.into()
    }

    pub(super) fn push(&mut self, record: Indexed) {
        let (bit, body_bytes) = (record.seq - self.start, u64::from(record.body_bytes.unwrap_or(0)));
        if record.body_bytes.is_none() {
            self.totals = Totals::Estimated;
        } else if self.totals == Totals::Uniform
            && (u64::from(self.record_bytes) != u64::from(record.record_bytes) * self.live.count()
                || record.is_durable && self.body_bytes != body_bytes * self.durable().count())
        {
            self.totals = Totals::Exact;
        }
        self.live.set(bit);
        if record.is_durable {
            self.body_bytes += body_bytes;
        } else {
            self.transient.set(bit);
        }
        self.last_bit = bit as u8;
        self.stripe_ends[(bit / STRIPE_SEQS) as usize] = (record.offset - self.first_offset) as u32;
        self.record_bytes = self.record_bytes.saturating_add(record.record_bytes);
        self.shares_bodies |= record.is_shared;
        self.is_flagged |= record.is_durable && record.meta & ROW_FLAG != 0;
        self.has_meta |= record.is_durable && record.meta != 0;
    }

    /// Keeps only the messages among `kept`.
    pub(super) fn retain(&mut self, kept: Bits) {
        let before = *self;
        self.live = self.live & kept;
        if self.live != before.live {
            let part = |total: u64, now: Bits, was: Bits| total * now.count() / was.count().max(1);
            self.record_bytes = part(before.record_bytes.into(), self.live, before.live) as u32;
            self.body_bytes = part(before.body_bytes, self.durable(), before.durable());
            if self.totals == Totals::Exact {
                self.totals = Totals::Estimated;
            }
        }
    }

    /// What a restart keeps of this, if anything.
    pub(super) fn durable_part(&self) -> Option<Extent> {
        let mut part = *self;
        part.retain(self.durable());
        // `body_bytes`, which is what recovery relies on, never counted the others.
        (!part.live.is_empty()).then_some(Extent { totals: self.totals, transient: Bits::default(), ..part })
    }

    /// Takes the totals of `measured`, which was made from this extent's live records.
    pub(super) fn with_totals_of(self, measured: &Extent) -> Extent {
        let Extent { record_bytes, body_bytes, totals, shares_bodies, .. } = *measured;
        Extent { record_bytes, body_bytes, totals, shares_bodies, ..self }
    }

    pub(super) fn with_rows(self, rows: Option<RowsLocation>) -> Extent {
        Extent { rows, ..self }
    }

    pub(super) fn start(&self) -> u64 {
        self.start
    }

    /// The seq of the last record, live or not.
    pub(super) fn last_seq(&self) -> u64 {
        self.start + u64::from(self.last_bit)
    }

    pub(super) fn live(&self) -> Bits {
        self.live
    }

    pub(super) fn durable(&self) -> Bits {
        self.live & !self.transient
    }

    /// The live messages among the seqs `first..=last`.
    pub(super) fn live_within(&self, first: u64, last: u64) -> Bits {
        let end = last.checked_sub(self.start).map_or(0, |bit| bit.saturating_add(1));
        self.live & Bits::below(end) & !Bits::below(first.saturating_sub(self.start))
    }

    pub(super) fn segment(&self) -> FileId {
        self.segment
    }

    /// The offset of the last record, live or not.
    pub(super) fn last_offset(&self) -> u64 {
        self.first_offset + u64::from(self.stripe_ends[usize::from(self.last_bit) / STRIPE_SEQS as usize])
    }

    /// The offsets of two records, with all the `wanted` ones between them.
    pub(super) fn offsets_around(&self, wanted: Bits) -> (u64, u64) {
        let stripe = |bit: Option<u64>| (bit.unwrap_or(0) / STRIPE_SEQS) as usize;
        let end_of = |ends: &[u32]| self.first_offset + u64::from(ends.iter().copied().max().unwrap_or(0));
        (
            end_of(&self.stripe_ends[..stripe(wanted.lowest())]),
            end_of(&self.stripe_ends[..=stripe(wanted.highest())]),
        )
    }

    pub(super) fn record_bytes(&self) -> u64 {
        self.record_bytes.into()
    }

    /// About what the records of the `wanted` messages take.
    pub(super) fn record_bytes_of(&self, wanted: Bits) -> u64 {
        self.record_bytes() * wanted.count() / self.live.count().max(1)
    }

    /// The size of the bodies of the live, durable messages, if it is known exactly.
    pub(super) fn body_bytes(&self) -> Option<u64> {
        (!self.is_estimated()).then_some(self.body_bytes)
    }

    pub(super) fn is_estimated(&self) -> bool {
        self.totals == Totals::Estimated
    }

    pub(super) fn shares_bodies(&self) -> bool {
        self.shares_bodies
    }

    pub(super) fn is_flagged(&self) -> bool {
        self.is_flagged
    }

    pub(super) fn has_meta(&self) -> bool {
        self.has_meta
    }

    pub(super) fn rows(&self) -> Option<RowsLocation> {
        self.rows
    }

    /// The fields of an Extent record. Only a [`durable_part`](Extent::durable_part) is ever encoded.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let rows = self.rows.unwrap_or(RowsLocation { file: FileId(0), offset: 0, bytes: 0 });
        let [a, b, c, d] = self.live.0;
        let words = [self.start, a, b, c, d, self.segment.0, self.first_offset, self.body_bytes];
        out.extend(words.into_iter().chain([rows.file.0, rows.offset]).flat_map(u64::to_be_bytes));
        out.extend(
            [rows.bytes, self.record_bytes].into_iter().chain(self.stripe_ends).flat_map(u32::to_be_bytes),
        );
        let flag = |holds: bool, flag: u8| if holds { flag } else { 0 };
        let flags = self.totals as u8
            | flag(self.shares_bodies, SHARES_BODIES)
            | flag(self.is_flagged, FLAGGED)
            | flag(self.has_meta, HAS_META);
        out.extend([self.last_bit, flags]);
    }

    pub(super) fn decode(fields: &[u8]) -> Result<Extent, Malformed> {
        let mut from = Cursor::new(fields);
        let (start, live) = (from.u64()?, Bits([from.u64()?, from.u64()?, from.u64()?, from.u64()?]));
        let (segment, first_offset, body_bytes) = (FileId(from.u64()?), from.u64()?, from.u64()?);
        let rows = RowsLocation { file: FileId(from.u64()?), offset: from.u64()?, bytes: from.u32()? };
        let (record_bytes, mut stripe_ends) = (from.u32()?, [0; STRIPES]);
        for end in &mut stripe_ends {
            *end = from.u32()?;
        }
        let (last_bit, flags) = (from.u8()?, from.u8()?);
        let is_sound = live.highest().is_some_and(|bit| bit <= last_bit.into())
            && start.checked_add(last_bit.into()).is_some()
            && first_offset.max(body_bytes) < 1 << 48;
        if !is_sound {
            return Err(Malformed("an extent contradicts itself"));
        }
        Ok(Extent {
            start,
            last_bit,
            live,
            transient: Bits::default(),
            segment,
            first_offset,
            stripe_ends,
            record_bytes,
            body_bytes,
            totals: match flags & TOTALS_MASK {
                0 => Totals::Uniform,
                1 => Totals::Exact,
                _ => Totals::Estimated,
            },
            shares_bodies: flags & SHARES_BODIES != 0,
            is_flagged: flags & FLAGGED != 0,
            has_meta: flags & HAS_META != 0,
            rows: (rows.file.0 != 0).then_some(rows),
        })
    }
}
