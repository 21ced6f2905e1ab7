//! Latest value: a message replaces the ready one with the same value in a header, and takes its place in line.
//!
//! The new message has a sequence number and a record of its own, like any other. Only the line knows it by the
//! *place* of the one that it replaced.

use smallvec::SmallVec;

use super::Backlog;
use super::digests::DigestMap;
use super::entry::{Entry, Item};
use super::line::band_of;
use super::sorting::{Labels, MessageKeys};
use super::step::Step;
use crate::message::{Digest, Message, digest_of};

/// The ready messages by their values. A value has several only if messages of different priorities have come back,
/// as sequence numbers do not tell which of those is the later.
#[derive(Default)]
pub(super) struct Latest(DigestMap<SmallVec<[Ready; 1]>>);

#[derive(Clone, Copy)]
struct Ready {
    seq: u64,
    body_bytes: u32,
    keys: MessageKeys,
}

impl Latest {
    pub(super) fn resident(&self) -> u64 {
        self.0.resident()
    }

    /// Notes that the message `seq` is not ready any more.
    fn forget(&mut self, value: Digest, seq: u64) {
        let Some(mut all) = self.0.remove(&value) else { return };
        all.retain(|ready| ready.seq != seq);
        if !all.is_empty() {
            self.0.insert(value, all);
        }
    }
}

impl Backlog {
    fn value_of(&self, message: &Message) -> Option<Digest> {
        message.header_key(self.rules.latest_header.as_deref()?).map(|key| digest_of(&key))
    }

    /// Notes that `entry` is not ready any more.
    #[inline]
    pub(super) fn forget_value(&mut self, entry: &Entry) {
        if self.latest.is_some()
            && let Some((value, latest)) = self.value_of(&entry.message).zip(self.latest.as_mut())
        {
            latest.forget(value, entry.seq);
        }
    }

    /// The body bytes that `message` would replace, if it would replace any message.
    pub(super) fn replaced_bytes(&self, message: &Message) -> Option<u64> {
        let all = self.latest.as_ref().filter(|_| self.sorts_at_once())?.0.get(&self.value_of(message)?)?;
        Some(all.iter().map(|ready| u64::from(ready.body_bytes)).sum())
    }

    /// Drops the ready messages that `message` replaces. Returns the places that it may take, if it is of their band.
    #[inline(never)]
    pub(super) fn make_way(&mut self, message: &Message, step: &mut Step) -> SmallVec<[u64; 1]> {
        let labels = self.labels_of(message);
        let value = labels.value.filter(|_| self.sorts_at_once());
        let old = value.and_then(|value| self.latest.as_mut()?.0.remove(&value)).unwrap_or_default();
        // A message never overtakes its own key.
        let last_of_key = labels.keys.ordering.zip(self.keys.as_ref()).map(|(key, keys)| keys.last_of(key));
        let free = old.iter().filter(|old| last_of_key.is_none_or(|last| last == Some(old.seq)));
        let places = free.map(|old| self.line.places.of(old.seq)).collect();
        old.into_iter().for_each(|old| self.drop_ready(old, step));
        places
    }

    /// Lists a message that is about to be ready, and drops the earlier of two that share a value and a band.
    /// Returns the message, unless that is the one.
    pub(super) fn keep_latest(&mut self, item: Item, labels: Labels, step: &mut Step) -> Option<Item> {
        let Some((value, latest)) = labels.value.zip(self.latest.as_mut()) else { return Some(item) };
        let new = Ready { seq: item.seq(), body_bytes: item.tally().body_bytes as u32, keys: labels.keys };
        let mut all = latest.0.remove(&value).unwrap_or_default();
        let rival = all.iter_mut().find(|ready| band_of(ready.seq) == band_of(new.seq));
        let (is_stale, old) = match rival {
            Some(rival) if rival.seq < new.seq => (false, Some(std::mem::replace(rival, new))),
            Some(rival) => (rival.seq > new.seq, None),
            None => {
                all.push(new);
                (false, None)
            }
        };
        latest.0.insert(value, all);
        old.into_iter().for_each(|old| self.drop_ready(old, step));
        if is_stale {
            self.replaced += 1;
            self.drop_item(item, labels.keys, step);
            return None;
        }
        Some(item)
    }

    fn drop_ready(&mut self, Ready { seq, keys, .. }: Ready, step: &mut Step) {
        let parked = |backlog: &mut Backlog| backlog.keys.as_mut()?.extract(keys.ordering?, &[seq]).pop();
        let item =
            self.take_returned(seq).or_else(|| parked(self)).expect("a message that is listed is ready");
        self.replaced += 1;
        self.drop_item(item, keys, step);
    }
}
