//! Taking chosen messages out of a backlog, wherever they wait.
//!
//! A [`Survey`](super::Survey) and reads of the store find the messages, and the queue goes on meanwhile. So each is
//! looked up again here, and one that has left is passed over. Two things cannot be seen that way, and the caller must rule
//! them out: a purge, and another extraction of the same message.

use super::Backlog;
use super::entry::{Entry, Flag, Item, Tally};
use super::filter::MessageState;
use super::keys::HeldKey;
use super::line::band_of;
use super::sorting::{Labels, MessageKeys};
use super::step::Step;
use super::survey::Listed;

/// The messages that are being taken out, in order, and what has been found of each.
struct Extraction<'a> {
    listed: &'a [Listed],
    labels: Vec<Labels>,
    items: Vec<Option<Item>>,
}

impl Extraction<'_> {
    /// The numbers of those still missing from the line, in order within each of their `part`s.
    fn missing_by<P: Copy + Ord>(&self, part: impl Fn(u64, Labels) -> Option<P>) -> Vec<(P, Vec<u64>)> {
        let is_missing = |at: &usize| self.items[*at].is_none() && self.listed[*at].wait.is_none();
        let seq = |at: usize| self.listed[at].entry.seq;
        let missing = (0..self.listed.len()).filter(is_missing);
        let mut all: Vec<(P, u64)> =
            missing.filter_map(|at| Some((part(seq(at), self.labels[at])?, seq(at)))).collect();
        all.sort_unstable();
        let runs = all.chunk_by(|one, next| one.0 == next.0);
        runs.map(|run| (run[0].0, run.iter().map(|(_, seq)| *seq).collect())).collect()
    }

    fn position(&self, seq: u64) -> usize {
        self.listed.partition_point(|listed| listed.entry.seq < seq)
    }

    fn add(&mut self, item: Item) -> Labels {
        let at = self.position(item.seq());
        self.items[at] = Some(item);
        self.labels[at]
    }

    /// Adds messages from a band or a tenant, and takes them off `tally`.
    fn add_fresh(
        &mut self,
        (warm, cold): (Vec<Entry>, Vec<u64>),
        tally: &mut Tally,
        mut each: impl FnMut(Labels),
    ) {
        for entry in warm {
            *tally -= Tally::of(&entry);
            each(self.add(Item::Warm(entry)));
        }
        for seq in cold {
            let body_bytes = self.listed[self.position(seq)].entry.body_bytes();
            *tally -= Tally { count: 1, body_bytes, resident: 0 };
            each(self.add(Item::Cold {
                seq,
                state: Flag::Stored as u64,
                body_bytes: body_bytes as u32,
                asked: false,
            }));
        }
    }
}

impl Backlog {
    /// Ends those of `listed`, which ascend, that are still ready or delayed. Returns for each whether it was.
    ///
    /// If the step is part of a group, [`extraction_committed`](Backlog::extraction_committed) must follow its commit.
    pub fn extract(&mut self, listed: &[Listed], step: &mut Step) -> Vec<bool> {
        let labels = listed.iter().map(|listed| self.labels_of(&listed.entry.message)).collect();
        let items = listed.iter().map(|listed| self.take_single(listed)).collect();
        let mut all = Extraction { listed, labels, items };
        if let Some(keys) = &mut self.keys {
            for (key, seqs) in all.missing_by(|_, labels| labels.keys.ordering) {
                keys.extract(key, &seqs).into_iter().for_each(|item| _ = all.add(item));
            }
        }
        if let Some(fair) = &mut self.fair {
            for (tenant, seqs) in all.missing_by(|seq, labels| fair.find(band_of(seq), labels.owner)) {
                let found = fair.extract(tenant, &seqs);
                all.add_fresh(found, &mut self.line.tally, |labels| fair.unpin(labels.owner.key));
            }
        }
        for (band, seqs) in all.missing_by(|seq, _| Some(band_of(seq))) {
            if let Some(band) = self.line.bands.get_mut(band) {
                all.add_fresh(band.extract(&seqs, step.group.is_some()), &mut self.line.tally, drop);
            }
        }
        let was_found = all.items.iter().map(Option::is_some).collect();
        for ((item, labels), listed) in all.items.into_iter().zip(all.labels).zip(listed) {
            let Some(item) = item else { continue };
            self.removed += 1;
            self.forget_value(&listed.entry);
            let (seq, mut ordering) =
                (listed.entry.seq, labels.keys.ordering.filter(|_| listed.wait.is_none()));
            if step.group.is_some() {
                if let Some((keys, key)) = self.keys.as_mut().zip(ordering.take()) {
                    keys.hold_for_leaving(HeldKey { key, seq });
                    step.held_keys.push(HeldKey { key, seq });
                }
                self.leaving_delays.extend(listed.wait.map(|_| seq));
            }
            self.drop_item(item, MessageKeys { ordering, ..labels.keys }, step);
        }
        was_found
    }

    /// Notes that the store has been given the commit record of the group that extracted `seqs`.
    pub fn extraction_committed(&mut self, seqs: &[u64]) {
        for seq in seqs {
            self.leaving_delays.remove(seq);
            self.line.bands.get_mut(band_of(*seq)).into_iter().for_each(|band| band.close_hole(*seq));
        }
    }

    /// Takes a message out of a part that can find it by itself.
    fn take_single(&mut self, listed: &Listed) -> Option<Item> {
        let seq = listed.entry.seq;
        match listed.wait {
            Some(_) if self.leaving_delays.contains(&seq) => None,
            Some(wait) => (self.unrouted.as_mut().and_then(|unrouted| unrouted.extract(seq)))
                .or_else(|| self.delays.extract(&listed.entry, wait)),
            None if listed.state == MessageState::Delayed => self.returns.extract(seq),
            None => self.take_returned(seq),
        }
    }

    /// Takes the message `seq` from among the line's returned ones.
    pub(super) fn take_returned(&mut self, seq: u64) -> Option<Item> {
        let (place, item) = self.line.take_returned(seq)?;
        self.fair.iter_mut().for_each(|fair| fair.unplace(place));
        self.unsorted.iter_mut().for_each(|unsorted| _ = unsorted.returned.remove(&place));
        Some(item)
    }

    /// Ends a message that was not out. It leaves no dead letter, and no deduplication key.
    pub(super) fn drop_item(&mut self, item: Item, keys: MessageKeys, step: &mut Step) {
        let seq = item.seq();
        self.returns.forget(seq, step);
        self.line.places.forget(seq, step);
        self.bcc.iter_mut().for_each(|bcc| _ = bcc.remove(seq, step));
        if let Some((dedup, key)) = self.dedup.as_mut().zip(keys.deduplication) {
            dedup.left_with(key, seq, false, step);
        }
        match item {
            Item::Warm(entry) => step.discard(entry),
            Item::Cold { .. } => step.remove(seq, seq),
        }
        keys.ordering.into_iter().for_each(|key| self.release(HeldKey { key, seq }, step));
    }
}
