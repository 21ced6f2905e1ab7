//! Sorting ready messages by their headers, on a queue that is fair or keeps the latest of each value.
//!
//! A new message is sorted as it comes. One whose headers are not at hand is *unsorted* until it has been read back:
//! it has returned without its message, or it was in a band when the rule was turned on. Nothing goes out meanwhile,
//! as it might be the next in turn. A queue that only keeps the latest has a single tenant.

use std::collections::BTreeSet;

use super::Backlog;
use super::entry::{Entry, Flag, Item, stored_state};
use super::fair::{Fair, Owner, Pick};
use super::keys::KeyHash;
use super::latest::Latest;
use super::line::{LOAD_ITEMS, band_of, load_items};
use super::rules::Rules;
use super::step::{Demand, Reason, Step};
use crate::message::{DEDUPLICATION_HEADER, Digest, HeaderKey, Message, digest_of};

/// The messages that are yet to be sorted.
#[derive(Default)]
pub(super) struct Unsorted {
    /// Places among the line's returned messages.
    pub(super) returned: BTreeSet<u64>,
    /// Whether the bands hold any. New messages then line up behind those.
    pub(super) is_in_bands: bool,
    /// How many of those are older than the rule. Deliveries do not wait for later ones, which might never end.
    owed: u64,
}

/// What the rules need to know of a message's headers.
#[derive(Clone, Copy)]
pub(super) struct Labels {
    pub(super) owner: Owner,
    /// The value of the latest header.
    pub(super) value: Option<Digest>,
    pub(super) keys: MessageKeys,
}

/// What has to be freed when a message leaves.
#[derive(Clone, Copy)]
pub(super) struct MessageKeys {
    pub(super) ordering: Option<KeyHash>,
    pub(super) deduplication: Option<Digest>,
}

/// The headers that decide where a message is sorted, if any do.
pub(super) fn sorted_by(rules: &Rules) -> Option<[&Option<String>; 3]> {
    (rules.fair_header.is_some() || rules.latest_header.is_some()).then_some([
        &rules.fair_header,
        &rules.latest_header,
        &rules.order_header,
    ])
}

impl Backlog {
    #[inline]
    pub(super) fn labels_of(&self, message: &Message) -> Labels {
        self.labels(|name| message.header_key(name))
    }

    /// `key_of` gives a message's key for a header.
    #[inline]
    pub(super) fn labels(&self, key_of: impl Fn(&str) -> Option<HeaderKey>) -> Labels {
        let of = |name: &Option<String>| key_of(name.as_deref()?);
        let ordering = self.keys.as_ref().and_then(|keys| Some(keys.hash(&key_of(&keys.header)?)));
        let pins = ordering.is_some() && self.rules.fair_header != self.rules.order_header;
        let value = self.fair.as_ref().map_or(0, |fair| fair.hash(of(&self.rules.fair_header).as_deref()));
        let deduplication = self.dedup.as_ref().and_then(|_| key_of(DEDUPLICATION_HEADER));
        Labels {
            owner: Owner { value, key: ordering.filter(|_| pins && self.rules.fair_header.is_some()) },
            value: of(&self.rules.latest_header).map(|key| digest_of(&key)),
            keys: MessageKeys { ordering, deduplication: deduplication.map(|key| digest_of(&key)) },
        }
    }

    /// Puts the tenants' messages back in their bands.
    pub(super) fn stop_sorting(&mut self) {
        let Some(fair) = self.fair.take() else { return };
        (self.latest, self.unsorted) = (None, None);
        let mut all = fair.into_sorted().peekable();
        for band in 0..self.line.bands.len() {
            let own = std::iter::from_fn(|| all.next_if(|(seq, _)| band_of(*seq) == band));
            self.line.prepend(band, own, self.end_of(band));
        }
    }

    /// Has all ready messages sorted by the rules in force.
    pub(super) fn start_sorting(&mut self) {
        let parked = self.keys.as_mut().map(|keys| keys.take_parked()).unwrap_or_default();
        parked.into_iter().for_each(|item| _ = self.line.put_back(item));
        self.fair = Some(Box::new(Fair::new(self.line.bands.len())));
        self.latest = self.rules.latest_header.as_ref().map(|_| Box::new(Latest::default()));
        let returned: BTreeSet<u64> = self.line.returned.keys().copied().collect();
        let owed = self.line.tally.count - returned.len() as u64;
        self.unsorted = Some(Box::new(Unsorted { returned, is_in_bands: owed > 0, owed }));
    }

    /// Whether a new message is sorted at once.
    #[inline]
    pub(super) fn sorts_at_once(&self) -> bool {
        self.unsorted.as_ref().is_some_and(|unsorted| !unsorted.is_in_bands)
    }

    /// Gives a message that is ready again its place in the line.
    pub(super) fn put_back(&mut self, item: Item) {
        let place = self.line.put_back(item);
        self.unsorted.iter_mut().for_each(|unsorted| _ = unsorted.returned.insert(place));
    }

    /// Sorts an entry just admitted.
    #[inline(never)]
    pub(super) fn sort_new(&mut self, mut entry: Entry, is_heavy: bool, step: &mut Step) {
        if is_heavy {
            if step.is_memory_short && !entry.is(Flag::Stored) {
                self.record_tail(band_of(entry.seq), step);
            }
            let meta = stored_state(entry.state);
            self.record_for_paging(&mut entry, meta, step);
        }
        self.sort_entry(entry, is_heavy && !self.line.is_empty(), step);
    }

    #[inline]
    fn sort_entry(&mut self, entry: Entry, evict: bool, step: &mut Step) {
        let labels = self.labels_of(&entry.message);
        self.sort_fresh(Item::new(entry, evict, step), labels, step);
    }

    /// Sorts a message that was never out, and is later than all such of its band.
    #[inline]
    pub(super) fn sort_fresh(&mut self, item: Item, labels: Labels, step: &mut Step) {
        let Some(fair) = &mut self.fair else { return };
        if !item.is(Flag::Stored) {
            fair.note_unrecorded(item.seq());
        }
        if labels.value.is_some() {
            return self.sort_returned(item, labels, step);
        }
        fair.may_expire |= item.expires_us().is_some();
        match item {
            Item::Warm(entry) => fair.push(entry, labels.owner, &mut self.line.tally),
            Item::Cold { seq, body_bytes, .. } => {
                fair.push_cold(seq, body_bytes.into(), labels.owner, &mut self.line.tally);
            }
        }
    }

    /// Puts a message among the returned ones and gives it a tenant, unless a later one replaces it.
    pub(super) fn sort_returned(&mut self, item: Item, labels: Labels, step: &mut Step) {
        if let Some(item) = self.keep_latest(item, labels, step)
            && let Some(fair) = &mut self.fair
        {
            fair.may_expire |= item.expires_us().is_some();
            fair.place(self.line.put_back(item), labels.owner);
        }
    }

    /// Sorts what it can, oldest first. Returns whether the next message in turn is known.
    #[inline]
    pub(super) fn sort(&mut self, step: &mut Step) -> bool {
        self.unsorted.as_ref().is_none_or(|it| it.returned.is_empty() && !it.is_in_bands)
            || self.sort_more(step)
    }

    #[inline(never)]
    fn sort_more(&mut self, step: &mut Step) -> bool {
        while let Some(unsorted) = &mut self.unsorted {
            let bands = self.line.bands.iter().take_while(|_| unsorted.is_in_bands);
            let in_band = { bands }.find_map(|band| band.front_seq());
            if let Some(&place) =
                unsorted.returned.first().filter(|place| in_band.is_none_or(|seq| **place < seq))
            {
                if !matches!(self.line.returned.get(&place), Some(Item::Warm(_))) {
                    self.read_unsorted(step);
                    return false;
                }
                if !step.spend() {
                    return false;
                }
                unsorted.returned.pop_first();
                let is_many = unsorted.returned.len() > LOAD_ITEMS;
                let entry = self.line.pop_at(place).expect("it is in memory");
                let (labels, evict) =
                    (self.labels_of(&entry.message), is_many && self.is_too_heavy(self.ready(), step));
                self.sort_returned(Item::new(entry, evict, step), labels, step);
                continue;
            }
            let Some(band) = in_band.map(|seq| &mut self.line.bands[band_of(seq)]) else {
                (unsorted.is_in_bands, unsorted.owed) = (false, 0);
                break;
            };
            band.read_ahead(Demand::Now, step);
            let can_sort = band.front().is_some() && step.spend();
            let Some(entry) = can_sort.then(|| band.pop(&mut self.line.tally)).flatten() else {
                return unsorted.owed == 0 && unsorted.returned.is_empty();
            };
            unsorted.owed = unsorted.owed.saturating_sub(1);
            self.sort_entry(entry, self.is_too_heavy(self.ready(), step), step);
        }
        true
    }

    fn read_unsorted(&mut self, step: &mut Step) {
        let Some(places) = self.unsorted.as_ref().map(|unsorted| &unsorted.returned) else { return };
        let Some(first) = places.first().filter(|first| self.line.returned[first].is_unasked()) else {
            return;
        };
        let next = self.line.returned.range_mut(first..).take(LOAD_ITEMS);
        load_items(next.filter(|(place, _)| places.contains(place)).map(|(_, item)| item), step);
    }

    /// Ends the oldest message if its time has come, whoever's turn it is. Returns whether it did.
    #[inline]
    pub(super) fn expire_oldest(&mut self, step: &mut Step) -> bool {
        let Some(fair) = self.fair.as_mut().filter(|fair| fair.may_expire) else { return false };
        let expires_us =
            fair.front(Pick::Oldest, &mut self.line, Demand::None, step).and_then(Entry::expires_us);
        let is_due = expires_us.is_some_and(|expires_us| step.has_come(expires_us)) && step.spend();
        let expired =
            is_due.then(|| fair.pop(Pick::Oldest, false, &mut self.line, self.keys.as_deref())).flatten();
        expired.map(|entry| self.dead_letter_or_drop(entry, Reason::Expired, step)).is_some()
    }
}
