//! When messages came, from a time that is sampled: no message has a timestamp, or reads the clock.
//!
//! Sequence numbers ascend with time, so a few *marks* of a number and a time date them all. Old marks are
//! thinned, which makes a message seem younger than it is, by at most a sixteenth.

use smallvec::SmallVec;

use super::Backlog;
use super::delays::WAITING_BAND;
use super::entry::BAND_SHIFT;
use super::line::band_of;
use super::notes::AGES;
use super::paging::Storage;
use super::step::Step;
use crate::message::wire::{Cursor, Malformed};

/// Two marks are merged once they are this many times as old as they are apart.
const PRECISION: u64 = 16;
/// Room for this many marks is kept, or a steady flow would allocate it again with each sample of the time.
const KEPT_MARKS: usize = 16;
/// A band's marks are written to the store at most this often.
const NOTE_INTERVAL_US: u64 = 5_000_000;

/// Dates numbers that ascend with time.
#[derive(Clone, Default)]
pub struct Marks(SmallVec<[Mark; 2]>);

/// The numbers below `end` that no earlier mark has, and their time.
#[derive(Clone, Copy)]
struct Mark {
    end: u64,
    time_us: u64,
}

impl Marks {
    /// Dates the numbers below `end` that have no time yet. Returns true if that took a new mark, after which the
    /// caller should [`thin`](Marks::thin) them.
    #[inline]
    pub fn note(&mut self, end: u64, time_us: u64) -> bool {
        match self.0.last_mut() {
            Some(last) if end <= last.end || time_us <= last.time_us => last.end = last.end.max(end),
            None if end == 0 => {}
            _ => {
                self.0.push(Mark { end, time_us });
                return true;
            }
        }
        false
    }

    /// The time of `number`, if it has one.
    pub fn time_of(&self, number: u64) -> Option<u64> {
        self.0.get(self.0.partition_point(|mark| mark.end <= number)).map(|mark| mark.time_us)
    }

    /// Forgets the numbers below `floor`, and merges old marks. The newest mark stays.
    pub fn thin(&mut self, floor: u64) {
        let Some(&newest) = self.0.last() else { return };
        self.0.drain(..self.0.partition_point(|mark| mark.end <= floor.min(newest.end - 1)));
        let mut kept = 1;
        for at in 1..self.0.len() {
            let is_close = |next: &Mark| {
                (next.time_us - self.0[kept - 1].time_us) * PRECISION < newest.time_us - next.time_us
            };
            if !self.0.get(at + 1).is_some_and(is_close) {
                self.0[kept] = self.0[at];
                kept += 1;
            }
        }
        self.0.truncate(kept);
        if self.0.capacity() > KEPT_MARKS && self.0.len() * 4 <= self.0.capacity() {
            self.0.shrink_to_fit();
        }
    }

    fn heap_bytes(&self) -> u64 {
        if self.0.spilled() { (self.0.capacity() * size_of::<Mark>()) as u64 } else { 0 }
    }
}

/// When the messages of a queue came.
#[derive(Clone, Default)]
pub struct Ages {
    /// By band, as far as any has had a message.
    bands: SmallVec<[BandAges; 1]>,
    waiting: Option<Box<BandAges>>,
    pub(super) resident: u64,
}

#[derive(Clone, Default)]
struct BandAges {
    marks: Marks,
    /// The store's copy is renewed with the first mark from this time on. So all that it lacks came earlier.
    note_due_us: u64,
}

impl Ages {
    /// When the message `seq` came, if that is known.
    pub fn time_of(&self, seq: u64) -> Option<u64> {
        self.get(band_of(seq))?.marks.time_of(seq)
    }

    fn get(&self, band: usize) -> Option<&BandAges> {
        if band == usize::from(WAITING_BAND) { self.waiting.as_deref() } else { self.bands.get(band) }
    }

    #[inline]
    fn band(&mut self, band: usize) -> &mut BandAges {
        if band >= self.bands.len() {
            if band == usize::from(WAITING_BAND) {
                return self.waiting.get_or_insert_default();
            }
            self.bands.resize(band + 1, BandAges::default());
        }
        &mut self.bands[band]
    }

    fn count_memory(&mut self) {
        self.resident =
            self.bands.iter().chain(self.waiting.as_deref()).map(|it| it.marks.heap_bytes()).sum();
    }

    /// Takes back a note of an earlier run.
    pub(super) fn restore(&mut self, name: &[u8], value: &[u8]) -> Result<(), Malformed> {
        let (ages, mut from) = (self.band(Cursor::new(name).u8()?.into()), Cursor::new(value));
        ages.note_due_us = from.u64()?;
        while !from.is_empty() {
            ages.marks.note(from.u64()?, from.u64()?);
        }
        Ok(())
    }
}

impl BandAges {
    fn write(&self, band: usize, step: &mut Step) {
        let numbers = self.marks.0.iter().flat_map(|mark| [mark.end, mark.time_us]);
        step.note(
            AGES,
            &[band as u8],
            [self.note_due_us].into_iter().chain(numbers).flat_map(u64::to_be_bytes).collect(),
        );
    }
}

impl Backlog {
    /// Dates the message `seq`, and the earlier ones of its band that have no time yet.
    #[inline]
    pub(super) fn date(&mut self, seq: u64, step: &mut Step) {
        if self.ages.band(band_of(seq)).marks.note(seq + 1, step.sampled_us()) {
            self.tidy_marks(band_of(seq), step);
        }
    }

    /// Dates the plain messages that have joined the line.
    #[inline]
    pub fn date_plain(&mut self, step: &mut Step) {
        if !self.line.is_empty() {
            self.date(self.next_seqs[0].saturating_sub(1), step);
        }
    }

    #[cold]
    fn tidy_marks(&mut self, band: usize, step: &mut Step) {
        let is_waiting = band == usize::from(WAITING_BAND) && self.delayed() > 0;
        let may_return = step.tracked_out > 0 || self.returns.tally.count > 0;
        let floor = if is_waiting || may_return { 0 } else { self.oldest_place(band).unwrap_or(u64::MAX) };
        let (now_us, ages) = (step.sampled_us(), self.ages.band(band));
        ages.marks.thin(floor);
        if self.storage == Storage::Durable && now_us >= ages.note_due_us {
            ages.note_due_us = now_us + NOTE_INTERVAL_US;
            ages.write(band, step);
        }
        self.ages.count_memory();
    }

    /// The first place in line among the ready messages of `band`.
    fn oldest_place(&mut self, band: usize) -> Option<u64> {
        let (in_band, start) = (self.line.bands.get(band)?.front_seq(), (band as u64) << BAND_SHIFT);
        let returned = self.line.returned.range(start..).next().map(|(place, _)| *place);
        let parked = self.keys.as_ref().and_then(|keys| keys.first_parked_from(start));
        let in_turn = self.fair.as_mut().and_then(|fair| fair.oldest_place(band));
        [in_band, returned, parked, in_turn]
            .into_iter()
            .flatten()
            .filter(|place| band_of(*place) == band)
            .min()
    }

    /// For how long the oldest ready message has been in the queue.
    pub fn oldest_ready_us(&mut self, step: &mut Step) -> Option<u64> {
        let band_count = self.line.bands.len();
        let age_us = |band: usize| {
            let place = self.oldest_place(band)?;
            Some(self.ages.time_of(place).map_or(0, |time_us| step.now_us().saturating_sub(time_us)))
        };
        (0..band_count).filter_map(age_us).max()
    }

    /// After a recovery: dates the messages that the notes lack.
    pub(super) fn date_recovered(&mut self, step: &mut Step) {
        let has_messages = self.ready().count + self.delayed() > 0;
        for band in self.all_bands() {
            let end = self.end_of(band);
            if !has_messages && self.ages.get(band).is_none() {
                continue;
            }
            let ages = self.ages.band(band);
            let time_us = Some(std::mem::take(&mut ages.note_due_us)).filter(|time_us| *time_us != 0);
            let old = std::mem::take(&mut ages.marks);
            if has_messages && end > 0 {
                // Numbers that only transient messages had are used again.
                old.0.iter().for_each(|mark| _ = ages.marks.note(mark.end.min(end), mark.time_us));
                ages.marks.note(end, time_us.unwrap_or(u64::MAX).min(step.now_us()));
            }
        }
        self.ages.count_memory();
    }

    /// For a clean stop: writes the marks that the store lacks.
    pub(super) fn note_ages(&self, step: &mut Step) {
        for band in self.all_bands() {
            self.ages
                .get(band)
                .filter(|ages| !ages.marks.0.is_empty())
                .inspect(|ages| ages.write(band, step));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_marks_stays_short_and_makes_nothing_seem_older_or_much_younger() {
        let (mut marks, end) = (Marks::default(), 86_400);
        for second in 1..=end {
            assert!(marks.note(second + 1, second * 1_000_000));
            marks.thin(0);
        }

        assert!(marks.0.len() < 300, "{}", marks.0.len());
        for second in 1..=end {
            let (age, seen) = (end - second, end - marks.time_of(second).unwrap() / 1_000_000);
            assert!(seen <= age && age - seen <= age / PRECISION, "{age} s seem {seen} s");
        }
        marks.thin(end);
        assert_eq!((marks.0.len(), marks.heap_bytes()), (1, 0));
    }
}
