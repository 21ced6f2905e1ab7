//! Rebuilding a backlog after a restart, from its notes and the store's index.
//!
//! The notes come first, then the messages in the order of their sequence numbers. Most come as whole
//! [`Stretch`]es. A rule that has to know of each message gets its [`Row`], and none needs a body.

use super::Backlog;
use super::band::PagedRange;
use super::entry::{BACKUP, BAND_SHIFT, Entry, Flag, Item, UNROUTED, WAITING, expires_us, stored_state};
use super::line::band_of;
use super::notes::{
    AGES, BCC_KEYS, PAUSED, PLACE, RATE, REMEMBERED, REMEMBERED_SINGLY, RETURNS, UNDELIVERED,
};
use super::paging::Storage;
use super::rules::Rules;
use super::sorting::Labels;
use super::step::{NEVER, Step};
use crate::message::wire::{Cursor, Malformed};
use crate::message::{DEDUPLICATION_HEADER, Digest, HeaderKey, Message, digest_of};
use crate::store::{Op, Row};

const NO_SUCH_BAND: Malformed = Malformed("a message has a priority that its queue lacks");

/// Recovered messages of one band, none of which waits outside the line.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// The sequence number of the first.
    pub first: u64,
    /// The sequence number of the last.
    pub last: u64,
    /// How many there are.
    pub count: u64,
    /// The sum of their bodies.
    pub body_bytes: u64,
    /// False if none of them expires.
    pub may_expire: bool,
}

/// The headers whose keys a queue with `rules` needs in its rows. `None` if it needs rows only for waiting messages.
pub fn indexed_headers(rules: &Rules) -> Option<Vec<String>> {
    let deduplicated = rules.deduplication.map(|_| DEDUPLICATION_HEADER.into());
    let named = [&rules.order_header, &rules.fair_header, &rules.latest_header];
    let headers: Vec<String> = deduplicated.into_iter().chain(named.into_iter().flatten().cloned()).collect();
    (!headers.is_empty() || rules.retry.is_some()).then_some(headers)
}

impl Backlog {
    /// Starts a recovery. Every message may have been delivered before, unless a note says otherwise.
    pub fn begin_restore(&mut self) {
        for (index, band) in self.line.bands.iter_mut().enumerate() {
            band.redelivered_below = ((index as u64) << BAND_SHIFT) | self.next_seqs[index];
        }
    }

    /// Takes back a note. The scope's other keys, such as bindings, are passed over.
    pub fn restore_note(
        &mut self,
        key: &[u8],
        value: &[u8],
        was_clean: bool,
        step: &mut Step,
    ) -> Result<(), Malformed> {
        match (key.split_first(), &mut self.dedup) {
            (Some((&RETURNS, name)), _) => self.returns.restore(name, value)?,
            (Some((&PLACE, name)), _) => self.line.places.restore(name, value)?,
            (Some((&AGES, name)), _) => self.ages.restore(name, value)?,
            (Some((&PAUSED, [])), _) => {
                self.is_paused = true;
                self.review();
            }
            (Some((&RATE, [])), _) => match &mut self.bucket {
                Some(bucket) => bucket.restore(value, step)?,
                None => step.erase(RATE, &[]),
            },
            (Some((&BCC_KEYS, name)), _) => self.bcc.get_or_insert_default().restore(name, value)?,
            (Some((&REMEMBERED, name)), Some(dedup)) => dedup.remembered.restore(name, value)?,
            (Some((&REMEMBERED_SINGLY, name)), Some(dedup)) => {
                dedup.remembered.restore_single(name, value)?
            }
            (Some((&prefix @ (REMEMBERED | REMEMBERED_SINGLY), _)), None) => {
                let is_erased =
                    matches!(step.ops.last(), Some(Op::DeleteRange { first, .. }) if first[..] == [prefix]);
                if !is_erased {
                    step.erase_all(prefix);
                }
            }
            (Some((&UNDELIVERED, _)), _) => {
                step.erase(UNDELIVERED, &[]);
                let mut from = Cursor::new(value);
                for band in self.line.bands.iter_mut().filter(|_| was_clean) {
                    // Numbers that only transient messages had are used again.
                    band.redelivered_below = band.redelivered_below.min(from.u64()?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends the notes.
    pub fn notes_restored(&mut self, step: &mut Step) {
        if let Some(dedup) = &mut self.dedup {
            dedup.remembered.restored(step);
        }
    }

    /// Whether the messages from `first` to `last`, which are next, have to come as rows.
    pub fn needs_rows(&self, first: u64, last: u64, step: &mut Step) -> bool {
        (self.dedup.is_some() && !self.has_late_rows)
            || self.is_ordered_by_rows()
            || (self.keys.is_some() && self.returns.has_unclaimed_from(first))
            || self.returns.has_unclaimed_wait(first..=last, step)
    }

    /// Whether it takes the row of every message to know which goes out next.
    pub(super) fn is_ordered_by_rows(&self) -> bool {
        self.fair.is_some() || self.keys.as_ref().is_some_and(|keys| keys.tracks_members())
    }

    /// Takes back messages that need no rows. `contains` says whether a sequence number is among them.
    pub fn restore_stretch(
        &mut self,
        stretch: Stretch,
        contains: impl Fn(u64) -> bool,
    ) -> Result<(), Malformed> {
        let Stretch { first, last, count, body_bytes, may_expire } = stretch;
        self.line.bands.get(band_of(first)).ok_or(NO_SUCH_BAND)?;
        self.claim_notes(first, last, contains);
        let first_expires_us = (!may_expire).then_some(NEVER);
        self.line.push_cold(PagedRange { first, last, count, body_bytes, first_expires_us });
        Ok(())
    }

    /// Takes back one message, whose row has the keys of `headers`, which are the [`indexed_headers`]. With `message`, it stays in memory.
    pub fn restore_row(
        &mut self,
        (row, headers): (Row<'_>, &[String]),
        message: Option<Message>,
        step: &mut Step,
    ) -> Result<(), Malformed> {
        let Row { seq, meta, body_bytes, .. } = row;
        let digest =
            self.dedup.as_ref().filter(|_| !self.has_late_rows).and_then(|_| row.key(0)).map(digest_of);
        let item = |state: u64| match message {
            Some(message) => Item::Warm(Entry { seq, state, message }),
            None => Item::Cold { seq, state, body_bytes, asked: false },
        };
        if meta & WAITING != 0 {
            self.restore_waiting(item, meta, digest, step);
        } else {
            let state = self.line.bands.get(band_of(seq)).ok_or(NO_SUCH_BAND)?.restored_state(seq, meta);
            let key_of = |name: &str| {
                row.key(headers.iter().position(|header| header == name)?).map(HeaderKey::from_slice)
            };
            let labels = self.fair.is_some().then(|| self.labels(key_of));
            self.restore_ready(item(state), digest, (row.key(self.dedup.is_some().into()), labels), step);
        }
        Ok(())
    }

    fn restore_ready(
        &mut self,
        item: Item,
        digest: Option<Digest>,
        (order_key, labels): (Option<&[u8]>, Option<Labels>),
        step: &mut Step,
    ) {
        let (seq, expires_us) = (item.seq(), item.expires_us());
        if let Some(keys) = &mut self.keys {
            keys.joined_with(seq, order_key);
        }
        if let Some((dedup, digest)) = self.dedup.as_mut().zip(digest) {
            dedup.restore(digest, seq, expires_us, step);
        }
        // A message may wait out a retry only if it holds its ordering key. So keys are given out in order, up
        // to the last message that has a count of returns.
        let is_free = self.returns.has_unclaimed_from(seq)
            && self.keys.as_mut().is_none_or(|keys| keys.try_hold_with(seq, order_key));
        self.claim_notes(seq, seq, |_| true);
        if self.latest.is_some() {
            self.line.places.claim(seq);
        }
        match (self.returns.due_us(seq, step).filter(|_| is_free), item, labels) {
            (Some(due_us), item, _) => {
                self.line.bands[band_of(seq)].leave_out(seq);
                self.returns.await_retry(due_us, item);
            }
            (None, item, Some(labels)) => self.sort_fresh(item, labels, step),
            (None, Item::Warm(entry), None) => self.line.push(entry),
            (None, Item::Cold { body_bytes, .. }, None) => {
                self.line.push_cold(PagedRange::single(seq, body_bytes.into(), expires_us))
            }
        }
    }

    /// Takes back a message that has not joined the line. `item` makes it, given its state.
    pub(super) fn restore_waiting(
        &mut self,
        item: impl FnOnce(u64) -> Item,
        meta: u64,
        digest: Option<Digest>,
        step: &mut Step,
    ) {
        if meta & UNROUTED != 0 {
            return self.restore_unrouted(item(stored_state(meta) | Flag::Stored as u64), step);
        }
        let item = item(Flag::Stored as u64 | (meta & Flag::Forwarded as u64));
        let seq = item.seq();
        if let Some((dedup, digest)) = self.dedup.as_mut().zip(digest) {
            // A row does not tell a dead letter from another forwarded message. In doubt, the message is kept.
            let is_dead_letter = meta & Flag::Forwarded as u64 != 0;
            // Waiting messages are recovered last, so an original that survived is known by now.
            if meta & BACKUP != 0 && dedup.has_original(digest, is_dead_letter, step) {
                return step.remove(seq, seq);
            }
            dedup.joined_with(digest, seq, None, true, step);
        }
        let due_us = expires_us(meta).unwrap_or(0);
        match item {
            Item::Warm(entry) => self.delays.push(entry, due_us, false, step),
            Item::Cold { body_bytes, .. } => self.delays.push_cold(seq, body_bytes, due_us),
        }
    }

    fn claim_notes(&mut self, first: u64, last: u64, is_recovered: impl Fn(u64) -> bool) {
        self.returns.claim(first..=last, &is_recovered);
        if let Some(bcc) = &mut self.bcc {
            bcc.claim(first..=last, &is_recovered);
        }
    }

    /// Builds now the tables of keys that would be built at their first use. The lists that they are built from are
    /// freed only slowly, so this is for a start that may have no room for both.
    pub fn build_tables(&self) {
        self.dedup.iter().for_each(|dedup| dedup.build_tables());
    }

    /// Ends the recovery, after the last message.
    pub fn restored(&mut self, step: &mut Step) {
        self.returns.forget_unclaimed(step);
        self.line.places.forget_unclaimed(step);
        self.date_recovered(step);
        if let Some(bcc) = &mut self.bcc {
            bcc.forget_unclaimed(step);
        }
        // A crash may have come between a change of policy and the record of what it meant for the index.
        step.ops.push(Op::IndexHeaders { scope: step.scope, headers: indexed_headers(&self.rules) });
    }

    /// For a clean stop: records when messages came, and for each band from where on none was ever delivered, so that
    /// the next start flags only earlier ones as redelivered.
    pub fn note_stop(&self, step: &mut Step) {
        if self.storage != Storage::Durable {
            return;
        }
        if self.ready().count > 0 {
            let marks = self.line.bands.iter().map(|band| band.handed_out_below.max(band.redelivered_below));
            step.note(UNDELIVERED, &[], marks.flat_map(u64::to_be_bytes).collect());
        }
        if self.ready().count + self.delayed() + step.tracked_out > 0 {
            self.note_ages(step);
        }
    }
}
