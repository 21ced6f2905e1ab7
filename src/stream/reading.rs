//! What a consumer of a stream asks for: where to start, which messages, and as a member of which group.

use std::sync::Arc;

use crate::message::Message;

/// The header by which a [`Filter`] picks messages.
const FILTER_HEADER: &str = "x-stream-filter-value";

/// A consumer's options.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// Where it starts, unless its group has a place.
    pub start: Start,
    /// Without one it gets every message.
    pub filter: Option<Filter>,
    /// The group whose place it takes and moves.
    pub group: Option<Arc<str>>,
}

/// Where a reader starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// With the oldest message that is kept.
    First,
    /// With the newest.
    Last,
    /// With the next to be published.
    #[default]
    Next,
    /// At this offset, or with the oldest message if that one is gone.
    Offset(u64),
    /// With the first message that came at or after this time, in microseconds since 1970.
    Time(u64),
    /// The same for this many microseconds before the reader starts.
    Ago(u64),
}

/// Picks messages by their header `x-stream-filter-value`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Ascending.
    values: Vec<Vec<u8>>,
    takes_unmarked: bool,
}

impl Filter {
    /// For messages with any of `values`. If it `takes_unmarked`, also for those whose header is missing or no text.
    pub fn new(mut values: Vec<Vec<u8>>, takes_unmarked: bool) -> Filter {
        values.sort_unstable();
        Filter { values, takes_unmarked }
    }

    pub(super) fn takes(&self, message: &Message) -> bool {
        match message.header_bytes().find(FILTER_HEADER) {
            Some([b'S' | b'x', _, _, _, _, text @ ..]) => {
                self.values.binary_search_by(|value| value[..].cmp(text)).is_ok()
            }
            _ => self.takes_unmarked,
        }
    }
}
