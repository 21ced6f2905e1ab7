//! Where a stream's messages are: in the store, or in memory if the engine has none.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::oneshot;

use super::stamp::stamped;
use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::Entry;
use crate::store::{Mark, Stored, StreamPage, StreamQuery};
use crate::sync::{Gauge, Meter};

/// A peek stops early once its messages weigh this much.
const MAX_PEEK_BYTES: usize = 64 << 20;
const PEEK_PAGE_BYTES: usize = 128 << 10;

/// The messages of a stream in an engine with no store, each with its offset in its headers.
pub(super) struct InMemory {
    /// Each message after the point that has its own time.
    messages: VecDeque<(Mark, Message)>,
    weight: u64,
    gauge: Gauge,
    scratch: Vec<u8>,
}

impl InMemory {
    pub(super) fn new(meter: &Arc<Meter>) -> InMemory {
        InMemory { messages: VecDeque::new(), weight: 0, gauge: Gauge::new(meter), scratch: Vec::new() }
    }

    pub(super) fn append(&mut self, mark: Mark, message: &Message) {
        let copy = stamped(mark.offset, message.head(), message.body(), &mut self.scratch);
        self.weight += copy.weight() as u64;
        self.gauge.set(self.weight);
        self.messages.push_back((mark, copy));
    }

    /// The first point that meets a condition which all later ones meet too, if there is one before the end.
    pub(super) fn seek(&self, is_reached: impl Fn(Mark) -> bool) -> Option<Mark> {
        self.messages
            .get(self.messages.partition_point(|(mark, _)| !is_reached(*mark)))
            .map(|(mark, _)| *mark)
    }

    /// Drops the messages before `offset`.
    pub(super) fn trim(&mut self, offset: u64) {
        while let Some((_, message)) = self.messages.pop_front_if(|(mark, _)| mark.offset < offset) {
            self.weight -= message.weight() as u64;
        }
        if self.messages.len() < self.messages.capacity() / 4 {
            self.messages.shrink_to(2 * self.messages.len());
        }
        self.gauge.set(self.weight);
    }

    /// The messages from `first` on, until they weigh `max_bytes` or are `max_count`.
    pub(super) fn read(&self, first: u64, max_bytes: usize, max_count: usize) -> StreamPage {
        let (from, mut bytes) = (self.messages.partition_point(|(mark, _)| mark.offset < first), 0);
        let wanted = self.messages.range(from..).take(max_count).take_while(|(_, message)| {
            bytes += message.weight();
            bytes - message.weight() < max_bytes
        });
        let entries: Vec<Stored> = wanted
            .map(|(mark, message)| Stored { seq: mark.offset, meta: 0, message: message.clone() })
            .collect();
        StreamPage { next: entries.last().map_or(first, |last| last.seq + 1), entries }
    }

    pub(super) fn peek(&self, first: u64, limit: usize) -> Vec<Entry> {
        self.read(first, MAX_PEEK_BYTES, limit).entries.into_iter().map(entry_of).collect()
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        self.weight
    }
}

fn entry_of(stored: Stored) -> Entry {
    Entry::plain(stored.seq, stored.message)
}

/// Asks the store for the messages of `scope` from `first` on, each with its offset in its headers.
pub(super) fn read(
    services: &Services,
    (scope, first, max_bytes): (u64, u64, usize),
    reply: impl FnOnce(Result<StreamPage, Error>) + Send + 'static,
) {
    if let Some(store) = &services.store {
        store.query_stream(
            scope,
            StreamQuery::Read { first, max_bytes, make: stamped, reply: Box::new(reply) },
        );
    }
}

/// Up to `limit` messages of `scope` from `first` on, out of the store.
pub(super) async fn peek(
    services: Arc<Services>,
    scope: u64,
    mut first: u64,
    limit: usize,
) -> Result<Vec<Entry>, Error> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    while entries.len() < limit && bytes < MAX_PEEK_BYTES {
        let (sender, answer) = oneshot::channel();
        read(&services, (scope, first, PEEK_PAGE_BYTES), |page| drop(sender.send(page)));
        let page = answer.await.map_err(|_| Error::new(ErrorKind::Closed, "the store is closed"))??;
        if page.entries.is_empty() {
            break;
        }
        bytes += page.entries.iter().map(|stored| stored.message.weight()).sum::<usize>();
        first = page.next;
        entries.extend(page.entries.into_iter().take(limit - entries.len()).map(entry_of));
    }
    Ok(entries)
}
