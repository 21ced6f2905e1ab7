//! How definitions lie in the store: a key that starts with a letter, and a field table for a value.
//!
//! A reader passes over letters and fields that it does not know. `docs/storage.md` lists them. Recovery takes the
//! letters of a queue's notes on messages for such notes in every scope but 0, so no definition there may use one.

use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::queue::UNDELIVERED;
use crate::store::Op;

/// In scope 0: the first virtual host has been made.
pub(super) const SEEDED: u8 = b'i';
/// In scope 0: how the engine's clock stands to the wall clock.
pub(super) const CLOCK: u8 = b't';
/// These three are whole keys, each in the scope that it defines.
pub(super) const VHOST: u8 = b'v';
pub(super) const QUEUE: u8 = b'q';
pub(super) const EXCHANGE: u8 = b'x';
/// In the scope of the binding's destination, followed by what tells it from other bindings.
pub(super) const BINDING: u8 = b'b';
/// In a virtual host's scope, followed by the policy's name.
pub(super) const POLICY: u8 = b'y';
/// Likewise.
pub(super) const OPERATOR_POLICY: u8 = b'z';
/// A whole key in a virtual host's scope.
pub(super) const LIMITS: u8 = b'n';

/// The entries of one scope.
pub(super) type Entries = [(Vec<u8>, Vec<u8>)];

/// A stored value.
pub(super) struct Record(Table);

/// Whether a later version has defined the scope, as something that this one does not know.
pub(super) fn is_of_unknown_kind(entries: &Entries) -> bool {
    let mut letters = entries.iter().filter(|(key, _)| key.len() == 1).map(|(key, _)| key[0]);
    letters.clone().any(|letter| letter != UNDELIVERED)
        && !letters.any(|letter| [QUEUE, EXCHANGE].contains(&letter))
}

pub(super) fn put(scope: u64, letter: u8, name: &[u8], fields: &Table) -> Op {
    Op::Put { scope, key: [&[letter], name].concat(), value: encoded(fields) }
}

pub(super) fn delete(scope: u64, letter: u8, name: &[u8]) -> Op {
    Op::Delete { scope, key: [&[letter], name].concat() }
}

fn encoded(table: &Table) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.encode(&mut bytes);
    bytes
}

/// A user's table as a field. It goes in as bytes, since it may be nested as deep as a table can be.
pub(super) fn nested(table: &Table) -> Value {
    Value::Bytes(encoded(table))
}

pub(super) fn list(texts: &[String]) -> Value {
    Value::Array(texts.iter().map(|text| text.as_str().into()).collect())
}

/// The records under `letter`.
pub(super) fn all(entries: &Entries, letter: u8) -> impl Iterator<Item = Result<Record, Error>> {
    let values = entries.iter().filter(move |(key, _)| key.first() == Some(&letter));
    values.map(|(_, value)| decoded(value).map(Record))
}

fn decoded(bytes: &[u8]) -> Result<Table, Error> {
    Table::decode(bytes).map_err(|cause| damaged(cause.0))
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("a stored definition cannot be read: {cause}"))
}

impl Record {
    fn field<'a, T>(&'a self, name: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Result<T, Error> {
        self.0.get(name).and_then(read).ok_or_else(|| damaged(format_args!("it has no usable '{name}'")))
    }

    pub(super) fn text(&self, name: &str) -> Result<&str, Error> {
        self.field(name, Value::as_str)
    }

    pub(super) fn bytes(&self, name: &str) -> Result<&[u8], Error> {
        self.field(name, Value::as_bytes)
    }

    pub(super) fn integer(&self, name: &str) -> Result<i64, Error> {
        self.field(name, Value::as_i64)
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool, Error> {
        self.field(name, Value::as_bool)
    }

    pub(super) fn list(&self, name: &str) -> Result<Vec<String>, Error> {
        self.field(name, |value| {
            value.as_array()?.iter().map(|item| item.as_str().map(String::from)).collect()
        })
    }

    /// A field that [`nested`] made.
    pub(super) fn table(&self, name: &str) -> Result<Table, Error> {
        decoded(self.bytes(name)?)
    }
}
