//! One consumer's cursor in a stream, and the pages that it has read ahead.

use std::collections::VecDeque;
use std::sync::Arc;

use super::reading::Reading;
use crate::dispatch::SubscriberId;
use crate::store::{Stored, StreamPage};
use crate::sync::{Gauge, Meter};

/// A reader's first page is small, and each later one twice as large, so one that wants little reads little.
const FIRST_PAGE_BYTES: usize = 32 << 10;
const MAX_PAGE_BYTES: usize = 512 << 10;
/// A reader has the page that it is at, and the next.
const MAX_PAGES: usize = 2;

/// Messages that follow one another. Readers that are at the same offset share one page.
pub(super) struct Page {
    entries: Vec<Stored>,
    next: u64,
    weight: u64,
    _gauge: Gauge,
}

/// What a reader waits for, beside room in its consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    Nothing,
    /// To become the active one of its group.
    Turn,
    /// To be told the offset of its start.
    Seek,
    /// The page that begins at this offset.
    Page(u64),
    /// A further message to be appended, or the store to recover.
    Append,
}

pub(super) struct Reader {
    pub(super) id: SubscriberId,
    pub(super) reading: Arc<Reading>,
    pub(super) wait: Wait,
    /// Whether it is among those that the next pump serves.
    pub(super) is_due: bool,
    /// None is empty, and the first has an entry at `position`.
    pages: VecDeque<Arc<Page>>,
    position: usize,
    /// The offset after those pages.
    unread: u64,
    page_bytes: usize,
}

impl Page {
    pub(super) fn new(StreamPage { entries, next }: StreamPage, meter: &Arc<Meter>) -> Arc<Page> {
        let weight = entries.iter().map(|stored| stored.message.weight() as u64).sum();
        let mut gauge = Gauge::new(meter);
        gauge.set(weight);
        Arc::new(Page { entries, next, weight, _gauge: gauge })
    }

    /// The offset of its first message. If it has none, the offset at which to go on.
    pub(super) fn first(&self) -> u64 {
        self.entries.first().map_or(self.next, |stored| stored.seq)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl Reader {
    /// A reader that has no offset yet.
    pub(super) fn new(id: SubscriberId, reading: Arc<Reading>) -> Reader {
        let (pages, page_bytes) = (VecDeque::new(), FIRST_PAGE_BYTES);
        Reader { id, reading, wait: Wait::Turn, is_due: false, pages, position: 0, unread: 0, page_bytes }
    }

    pub(super) fn start_at(&mut self, offset: u64) {
        (self.wait, self.unread) = (Wait::Nothing, offset);
    }

    /// The offset of the next message that it will look at, once it has started.
    pub(super) fn offset(&self) -> Option<u64> {
        let has_started = !matches!(self.wait, Wait::Turn | Wait::Seek);
        has_started.then(|| self.front().map_or(self.unread, |stored| stored.seq))
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Stored> {
        self.pages.front().map(|page| &page.entries[self.position])
    }

    /// Moves past the [`front`](Reader::front).
    #[inline]
    pub(super) fn advance(&mut self) {
        self.position += 1;
        if self.pages.pop_front_if(|page| page.entries.len() == self.position).is_some() {
            self.position = 0;
        }
    }

    /// Where the page begins that it should ask for now, if any.
    pub(super) fn wanted_page(&self, is_memory_short: bool) -> Option<u64> {
        let most = if is_memory_short { 1 } else { MAX_PAGES };
        (self.wait == Wait::Nothing && self.pages.len() < most).then_some(self.unread)
    }

    /// The size of its next page, which is at most `most_bytes` unless that is very little.
    pub(super) fn take_page_bytes(&mut self, most_bytes: usize) -> usize {
        let bytes = self.page_bytes.min(most_bytes).max(FIRST_PAGE_BYTES);
        self.page_bytes = MAX_PAGE_BYTES.min(2 * bytes);
        bytes
    }

    /// Takes the answer to a read from `first`. Returns how many messages were gone before it could get them.
    pub(super) fn take_page(&mut self, first: u64, page: &Arc<Page>) -> u64 {
        // An eviction has moved it back meanwhile.
        if first != self.unread {
            return 0;
        }
        self.pages.extend((!page.is_empty()).then(|| Arc::clone(page)));
        self.unread = page.next;
        page.first().saturating_sub(first)
    }

    /// Lets go of its pages, which it will read again.
    pub(super) fn evict(&mut self) {
        // It is no longer at the end. Its consumer resumes it once that has room.
        if self.wait == Wait::Append && !self.pages.is_empty() {
            self.wait = Wait::Nothing;
        }
        self.unread = self.front().map_or(self.unread, |stored| stored.seq);
        (self.pages, self.position) = (VecDeque::new(), 0);
    }

    /// Its share of the memory of its pages.
    pub(super) fn memory_bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.weight / Arc::strong_count(page) as u64).sum()
    }
}
