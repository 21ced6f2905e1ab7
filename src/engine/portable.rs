//! The engine's own types as field tables, in which a remote handle and its broker ask and answer.
//!
//! Each form is written and read side by side here. A field that is missing reads as zero, false or empty.

use std::sync::Arc;

use super::search::{Found, Report};
use crate::dispatch::{GroupStats, StreamStats};
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Head, Message, Properties, Table, Value};
use crate::queue::{Conditions, Entry, Field, Flag, MessageState};

/// The most messages in one answer, and the memory at which it takes no further one.
pub const MAX_COPIES: usize = 10_000;
/// See [`MAX_COPIES`].
pub const MAX_COPIED_BYTES: u64 = 16 << 20;
/// The most conditions of a search, and the most values in one.
const MAX_CONDITIONS: usize = 64;
const MAX_VALUES: usize = 1;

/// The kinds of error that keep their meaning on the way. Any other becomes the first.
const KINDS: [ErrorKind; 14] = [
    ErrorKind::Internal,
    ErrorKind::NotFound,
    ErrorKind::InvalidInput,
    ErrorKind::Conflict,
    ErrorKind::AccessRefused,
    ErrorKind::Locked,
    ErrorKind::QueueFull,
    ErrorKind::ResourceLimit,
    ErrorKind::ConsumerTimedOut,
    ErrorKind::Deleted,
    ErrorKind::Unsupported,
    ErrorKind::Io,
    ErrorKind::Damaged,
    ErrorKind::Closed,
];

/// Reads the fields of a table that may lack them.
pub trait Fields {
    /// The field as a number.
    fn number(&self, name: &str) -> u64;
    /// The field as a truth value.
    fn flag(&self, name: &str) -> bool;
    /// The field as text.
    fn text(&self, name: &str) -> &str;
    /// The field as bytes.
    fn bytes(&self, name: &str) -> &[u8];
    /// The items of the field.
    fn list(&self, name: &str) -> &[Value];

    /// Those of its items that are tables.
    fn tables(&self, name: &str) -> impl Iterator<Item = &Table> {
        self.list(name).iter().filter_map(Value::as_table)
    }
}

impl Fields for Table {
    fn number(&self, name: &str) -> u64 {
        self.get(name).and_then(Value::as_u64).unwrap_or(0)
    }

    fn flag(&self, name: &str) -> bool {
        self.get(name).and_then(Value::as_bool).unwrap_or(false)
    }

    fn text(&self, name: &str) -> &str {
        self.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    fn bytes(&self, name: &str) -> &[u8] {
        self.get(name).and_then(Value::as_bytes).unwrap_or_default()
    }

    fn list(&self, name: &str) -> &[Value] {
        self.get(name).and_then(Value::as_array).unwrap_or_default()
    }
}

/// An array of `items`.
pub fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Value {
    Value::Array(items.into_iter().map(Into::into).collect())
}

/// The entries of `table`, without their length in front.
pub fn encoded(table: &Table) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.encode(&mut bytes);
    bytes
}

fn unreadable() -> Error {
    Error::new(ErrorKind::Damaged, "the broker's answer cannot be read")
}

/// An answer as it is sent.
pub fn write_outcome(outcome: Result<Table, Error>) -> Vec<u8> {
    encoded(&outcome.unwrap_or_else(|error| {
        let kind = KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0);
        Table::new().with("error", error.to_string()).with("kind", kind)
    }))
}

/// Undoes [`write_outcome`].
pub fn outcome_in(bytes: &[u8]) -> Result<Table, Error> {
    let answer = Table::decode(bytes).map_err(|_| unreadable())?;
    if answer.get("error").is_none() {
        return Ok(answer);
    }
    Err(Error::new(*KINDS.get(answer.number("kind") as usize).unwrap_or(&KINDS[0]), answer.text("error")))
}

/// The conditions of a search.
pub fn write_conditions(conditions: &Conditions) -> Table {
    let field = |(field, values): &(Field, Vec<Value>)| {
        Table::new().with("name", field.name()).with("values", values.clone())
    };
    let mut table = Table::new()
        .with("states", list(conditions.states.iter().map(|state| state.as_str())))
        .with("fields", list(conditions.fields.iter().map(field)))
        .with("body_parts", list(conditions.body_parts.iter().map(|it| Value::Bytes(it.needle().into()))));
    table.extend(conditions.older_than_ms.map(|age_ms| ("older_than_ms", age_ms)));
    table
}

/// Undoes [`write_conditions`].
pub fn conditions_in(table: &Table) -> Result<Conditions, Error> {
    if table.list("fields").len() + table.list("body_parts").len() > MAX_CONDITIONS
        || table.tables("fields").any(|field| field.list("values").len() > MAX_VALUES)
    {
        return Err(Error::invalid(format!("a remote search has more than {MAX_CONDITIONS} conditions")));
    }
    let field = |field: &Table| Ok((Field::parse(field.text("name"))?, field.list("values").to_vec()));
    let is_listed = |state: &MessageState| table.list("states").contains(&state.as_str().into());
    let mut conditions = Conditions {
        states: MessageState::ALL.into_iter().filter(is_listed).collect(),
        fields: table.tables("fields").map(field).collect::<Result<_, Error>>()?,
        body_parts: Vec::new(),
        older_than_ms: table.get("older_than_ms").and_then(Value::as_u64),
    };
    table.list("body_parts").iter().filter_map(Value::as_bytes).for_each(|it| conditions.add_body_part(it));
    Ok(conditions)
}

/// Copies of as many of `items` as one answer takes. `add` gives each its further fields.
pub fn write_copies<T>(items: &[T], entry_of: fn(&T) -> &Entry, add: fn(&T, &mut Table)) -> Value {
    let mut bytes = 0;
    let fitting = items.iter().take(MAX_COPIES).take_while(|item| {
        let before = bytes;
        bytes += entry_of(item).message.weight() as u64;
        before < MAX_COPIED_BYTES
    });
    list(fitting.map(|item| {
        let entry = entry_of(item);
        let Head { exchange, key, properties } = entry.message.head();
        let parts = [("exchange", exchange), ("properties", properties), ("body", entry.message.body())];
        let parts = parts.into_iter().chain(key.map(|key| ("key", key)));
        let mut copy = Table::from_iter(parts.map(|(name, part)| (name, Value::Bytes(part.into()))));
        copy.insert("redelivered", entry.is_redelivered());
        add(item, &mut copy);
        copy
    }))
}

/// One of the copies of [`write_copies`].
pub fn entry_in(copy: &Table) -> Result<Entry, Error> {
    let (exchange, properties) = (copy.bytes("exchange"), copy.bytes("properties"));
    Properties::parse(properties).and_then(|it| it.headers().check()).map_err(|_| unreadable())?;
    if exchange.len().max(copy.bytes("key").len()) > MAX_SHORT_BYTES {
        return Err(unreadable());
    }
    let head = Head { exchange, key: copy.get("key").and_then(Value::as_bytes), properties };
    let mut entry = Entry::plain(0, Message::copied(head, copy.bytes("body")));
    entry.mark(Flag::Redelivered, copy.flag("redelivered"));
    Ok(entry)
}

/// What a search has done.
pub fn write_report(report: &Report) -> Table {
    let add = |found: &Found, copy: &mut Table| {
        copy.insert("state", found.state.as_str());
        copy.extend(found.consumer_tag.as_deref().map(|tag| ("consumer_tag", tag)));
    };
    // A header's value may be nested as deeply as a table can be, so it is packed in one of its own.
    let count = |(value, count): &(Option<Value>, u64)| {
        let packed = encoded(&Table::from_iter(value.clone().map(|value| ("value", value))));
        Table::new().with("packed", Value::Bytes(packed)).with("count", *count)
    };
    let stayed = |(reason, count): (&String, &u64)| Table::new().with("reason", reason).with("count", *count);
    Table::new()
        .with("matched", report.matched)
        .with("unacked_unseen", report.unacked_unseen)
        .with("found", write_copies(&report.found, |found| &found.entry, add))
        .with("counts", list(report.counts.iter().map(count)))
        .with("counts_other", report.counts_other)
        .with("taken", report.taken)
        .with("duplicates", report.duplicates)
        .with("stayed", list(report.stayed.iter().map(stayed)))
}

/// Undoes [`write_report`].
pub fn report_in(table: &Table) -> Result<Report, Error> {
    let found = |copy: &Table| {
        let state = MessageState::ALL.into_iter().find(|state| state.as_str() == copy.text("state"));
        let consumer_tag = copy.get("consumer_tag").and_then(Value::as_str).map(Arc::from);
        Ok(Found { entry: entry_in(copy)?, state: state.ok_or_else(unreadable)?, holder: None, consumer_tag })
    };
    let count = |count: &Table| {
        let mut packed = Table::decode(count.bytes("packed")).map_err(|_| unreadable())?;
        Ok((packed.remove("value"), count.number("count")))
    };
    Ok(Report {
        matched: table.number("matched"),
        unacked_unseen: table.number("unacked_unseen"),
        found: table.tables("found").map(found).collect::<Result<_, Error>>()?,
        counts: table.tables("counts").map(count).collect::<Result<_, Error>>()?,
        counts_other: table.number("counts_other"),
        taken: table.number("taken"),
        duplicates: table.number("duplicates"),
        stayed: table.tables("stayed").map(|it| (it.text("reason").into(), it.number("count"))).collect(),
        ..Report::default()
    })
}

/// A stream's offsets and groups.
pub fn write_stream(stream: &StreamStats) -> Table {
    let group = |GroupStats { name, offset, lag, consumers }: &GroupStats| {
        Table::new()
            .with("name", &**name)
            .with("offset", *offset)
            .with("lag", *lag)
            .with("consumers", *consumers)
    };
    Table::new()
        .with("first_offset", stream.first_offset)
        .with("next_offset", stream.next_offset)
        .with("skipped", stream.skipped)
        .with("groups", list(stream.groups.iter().map(group)))
}

/// Undoes [`write_stream`].
pub fn stream_in(table: &Table) -> StreamStats {
    let group = |group: &Table| GroupStats {
        name: group.text("name").into(),
        offset: group.number("offset"),
        lag: group.number("lag"),
        consumers: group.number("consumers") as u32,
    };
    StreamStats {
        first_offset: table.number("first_offset"),
        next_offset: table.number("next_offset"),
        skipped: table.number("skipped"),
        groups: table.tables("groups").map(group).collect(),
    }
}
