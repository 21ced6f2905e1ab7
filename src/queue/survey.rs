//! What a search needs from a queue's turn, so that the rest of it can run outside.
//!
//! A search goes through the sequence numbers in order. It reads the store's messages from the store, and gets those
//! that the bands have in memory a window at a time. The other parts are not sorted that way, so a [`Survey`]
//! copies what they have in memory at the start. A ready message can move there from its band while the search runs, to be
//! parked or sorted. Those are the *stragglers*, and each window fetches them. A copy shares its message.

use std::collections::VecDeque;
use std::ops::Range;

use super::Backlog;
use super::ages::Ages;
use super::delays::{Due, WAITING_BAND};
use super::entry::{BACKUP, BAND_SHIFT, Entry, Flag, Item, WAITING, expires_us, stored_state};
use super::filter::MessageState;
use super::line::band_of;
use crate::store::Stored;

/// A copy of a message that is in a queue.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The message.
    pub entry: Entry,
    /// What it was doing.
    pub state: MessageState,
    /// For an unacked message, a number that the queue's dispatcher knows its holder by.
    pub holder: u32,
    /// Present if it has not joined the line.
    pub(super) wait: Option<Due>,
}

/// One queue at the start of a search.
pub struct Survey {
    /// The messages outside the bands that are in memory.
    warm: VecDeque<Listed>,
    /// The stragglers that are in memory, in order.
    stragglers: VecDeque<Listed>,
    /// For each band, where it began at the last look. Ready messages below that have been copied.
    band_starts: Vec<u64>,
    /// The messages that only the store has, and that are not just ready.
    cold: Vec<Known>,
    /// The sequence numbers that are to be searched: for each band its first, and the one after its last.
    spans: Vec<(u64, u64)>,
    redelivered_below: Vec<u64>,
    /// The first sequence number of this run, without a band.
    first_seq: u64,
    /// When the messages came.
    pub ages: Ages,
    /// How many purges the queue has had.
    pub purges: u64,
}

struct Known {
    seq: u64,
    state: MessageState,
    is_redelivered: bool,
    holder: u32,
}

impl Listed {
    fn new(entry: Entry, state: MessageState) -> Listed {
        Listed { entry, state, holder: 0, wait: None }
    }
}

impl Survey {
    fn add(&mut self, item: &Item, state: MessageState) {
        let is_redelivered = item.is(Flag::Redelivered);
        match item {
            Item::Warm(entry) => self.warm.push_back(Listed::new(entry.clone(), state)),
            Item::Cold { .. } if state == MessageState::Ready && !is_redelivered => {}
            Item::Cold { seq, .. } => self.cold.push(Known { seq: *seq, state, is_redelivered, holder: 0 }),
        }
    }

    /// Adds a message that is out with `holder`. It needs a `copy` unless the store has it.
    pub fn add_unacked(&mut self, seq: u64, copy: Option<&Entry>, is_redelivered: bool, holder: u32) {
        let state = MessageState::Unacked;
        match copy {
            Some(entry) => self.warm.push_back(Listed { holder, ..Listed::new(entry.clone(), state) }),
            None => self.cold.push(Known { seq, state, is_redelivered, holder }),
        }
    }

    /// Sorts what it has. Returns the spans of sequence numbers that may hold a message in a state that `is_wanted`.
    pub fn finish(&mut self, is_wanted: impl Fn(MessageState) -> bool) -> VecDeque<(u64, u64)> {
        self.warm.make_contiguous().sort_unstable_by_key(|listed| listed.entry.seq);
        self.cold.sort_unstable_by_key(|known| known.seq);
        // A message that came by the direct path has a number that the backlog did not give.
        let in_first_band = self.warm.partition_point(|listed| band_of(listed.entry.seq) == 0);
        if let Some(last) = self.warm.range(..in_first_band).next_back() {
            self.spans[0].1 = self.spans[0].1.max(last.entry.seq + 1);
        }
        let warm = self.warm.iter().filter(|listed| listed.wait.is_none()).map(|listed| listed.state);
        let in_line =
            is_wanted(MessageState::Ready) || warm.chain(self.cold.iter().map(|it| it.state)).any(&is_wanted);
        let is_searched = |(first, end): &(u64, u64)| {
            let band = band_of(*first);
            let is_line = band < self.redelivered_below.len();
            first < end
                && ((is_line && in_line)
                    || (band == usize::from(WAITING_BAND) && is_wanted(MessageState::Delayed)))
        };
        self.spans.iter().copied().filter(is_searched).collect()
    }

    /// Where the stragglers that it lacks can start, for a search that has come to `first`.
    pub fn stragglers_from(&self, first: u64) -> u64 {
        self.band_starts.get(band_of(first)).map_or(u64::MAX, |start| first.max(*start))
    }

    /// Takes in what [`Backlog::stragglers`] has returned for the band of `first`.
    pub fn add_stragglers(&mut self, first: u64, (mut copies, band_start): (Vec<Listed>, u64)) {
        copies.sort_unstable_by_key(|listed| listed.entry.seq);
        self.stragglers.extend(copies);
        self.band_starts.get_mut(band_of(first)).into_iter().for_each(|start| *start = band_start);
    }

    /// Takes up to `limit` of each kind of its copies from `first` on, and lowers `end` to where those end.
    pub fn take_window(&mut self, first: u64, end: &mut u64, limit: usize) -> Vec<Listed> {
        let mut kinds = [&mut self.warm, &mut self.stragglers];
        for copies in &mut kinds {
            copies.drain(..copies.partition_point(|listed| listed.entry.seq < first));
            *end = copies.get(limit).map_or(*end, |next| next.entry.seq.min(*end));
        }
        kinds.into_iter().flat_map(|it| it.drain(..it.partition_point(|it| it.entry.seq < *end))).collect()
    }

    /// What a message of the store is to the queue. `None` for the backup of a duplicate.
    pub fn identify(&self, Stored { seq, meta, message }: Stored) -> Option<Listed> {
        let mut entry = Entry { seq, state: stored_state(meta) | Flag::Stored as u64, message };
        if meta & WAITING != 0 {
            // A backup that a recovery has kept is a delayed message.
            let is_backup = meta & BACKUP != 0 && seq & ((1 << BAND_SHIFT) - 1) >= self.first_seq;
            let wait = Some(Due::cold(expires_us(meta).unwrap_or(0)));
            return (!is_backup).then(|| Listed { wait, ..Listed::new(entry, MessageState::Delayed) });
        }
        let known = self.cold.binary_search_by_key(&seq, |known| known.seq).ok().map(|at| &self.cold[at]);
        let is_recovered = self.redelivered_below.get(band_of(seq)).is_some_and(|below| seq < *below);
        entry.mark(Flag::Redelivered, is_recovered || known.is_some_and(|known| known.is_redelivered));
        let (state, holder) = known.map_or((MessageState::Ready, 0), |known| (known.state, known.holder));
        Some(Listed { holder, ..Listed::new(entry, state) })
    }
}

impl Backlog {
    /// Starts a search. `first_seq` is where this run's sequence numbers started.
    pub fn survey(&self, first_seq: u64) -> Survey {
        let mut survey = Survey {
            warm: VecDeque::new(),
            stragglers: VecDeque::new(),
            band_starts: (self.line.bands.iter().enumerate())
                .map(|(index, band)| band.front_seq().unwrap_or(self.end_of(index)))
                .collect(),
            cold: Vec::new(),
            spans: self.all_bands().map(|band| ((band as u64) << BAND_SHIFT, self.end_of(band))).collect(),
            redelivered_below: self.line.bands.iter().map(|band| band.redelivered_below).collect(),
            first_seq,
            ages: self.ages.clone(),
            purges: self.purges,
        };
        let parked = self.keys.iter().flat_map(|keys| keys.first_parked(usize::MAX));
        self.line.returned.values().chain(parked).for_each(|item| survey.add(item, MessageState::Ready));
        self.returns.retrying().for_each(|item| survey.add(item, MessageState::Delayed));
        let in_turn = self.fair.iter().flat_map(|fair| fair.warm());
        survey.warm.extend(in_turn.map(|entry| Listed::new(entry.clone(), MessageState::Ready)));
        let unrouted =
            self.unrouted.iter().flat_map(|unrouted| unrouted.warm()).map(|entry| (entry, Due::cold(0)));
        for (entry, wait) in self.delays.warm().chain(unrouted) {
            survey
                .warm
                .push_back(Listed { wait: Some(wait), ..Listed::new(entry.clone(), MessageState::Delayed) });
        }
        survey
    }

    /// Copies up to `limit` messages that a band has in memory from `first` on, and lowers `end` to where those end.
    pub fn window(&self, first: u64, end: &mut u64, limit: usize) -> Vec<Listed> {
        let band = self.line.bands.get(band_of(first));
        let mut entries =
            band.into_iter().flat_map(|band| band.warm_from(first)).take_while(|it| it.seq < *end);
        let copies =
            entries.by_ref().take(limit).map(|it| Listed::new(it.clone(), MessageState::Ready)).collect();
        *end = entries.next().map_or(*end, |next| next.seq);
        copies
    }

    /// Copies the ready messages among `seqs` that have left their band and are in memory. Also returns where
    /// that band now begins among `seqs`.
    pub fn stragglers(&self, seqs: Range<u64>) -> (Vec<Listed>, u64) {
        let front = self.line.bands.get(band_of(seqs.start)).and_then(|band| band.front_seq());
        let left = seqs.start..front.unwrap_or(seqs.end).min(seqs.end);
        if left.is_empty() {
            return (Vec::new(), seqs.start);
        }
        let parked = self.keys.iter().flat_map(|keys| keys.parked_within(left.clone()));
        let items = self.line.returned.range(left.clone()).map(|(_, item)| item).chain(parked);
        let warm = items.filter_map(|item| if let Item::Warm(entry) = item { Some(entry) } else { None });
        let in_turn = self.fair.iter().flat_map(|fair| fair.warm_within(left.clone()));
        // The returned messages are kept by place, and a later one may have taken over one of these.
        let entries = warm.chain(in_turn).filter(|entry| left.contains(&entry.seq));
        (entries.map(|entry| Listed::new(entry.clone(), MessageState::Ready)).collect(), left.end)
    }

    /// How many purges the queue has had.
    pub fn purges(&self) -> u64 {
        self.purges
    }
}
