//! Field tables, decoded ([`Table`]) and as they lie on the wire ([`TableBytes`]).

use std::collections::{BTreeMap, btree_map};
use std::fmt;

use super::value::{Value, deeper};
use super::wire::{Cursor, MAX_SHORT_BYTES, Malformed, put_short};

/// How deep tables and arrays may lie within one another.
pub(super) const MAX_NESTING: usize = 64;

/// Named values: a message's headers, or the arguments of a queue, exchange or binding.
///
/// ```
/// use leveret::{Table, Value};
///
/// let table = Table::new().with("format", "pdf").with("pages", 12);
/// assert_eq!(table.get("pages").and_then(Value::as_i64), Some(12));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Table(BTreeMap<String, Value>);

impl Table {
    /// An empty table.
    pub const fn new() -> Table {
        Table(BTreeMap::new())
    }

    /// This table with `name` set to `value`.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Table {
        self.insert(name, value);
        self
    }

    /// Sets `name`, and returns the value that it had.
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(name.into(), value.into())
    }

    /// Takes `name` out, and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name)
    }

    /// The value under `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Every name and value, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// How many names there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no names.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads the entries of a table, without their length in front. Of two entries with one name
    /// the first counts, as on RabbitMQ.
    pub(crate) fn decode(entries: &[u8]) -> Result<Table, Malformed> {
        Table::decode_at(entries, 0)
    }

    pub(super) fn decode_at(entries: &[u8], depth: usize) -> Result<Table, Malformed> {
        let mut table = Table::new();
        let mut from = Cursor::new(entries);
        while !from.is_empty() {
            let name = from.short()?;
            let mut name = String::from_utf8_lossy(name).into_owned();
            name.truncate(name.floor_char_boundary(MAX_SHORT_BYTES));
            table.0.entry(name).or_insert(Value::decode(&mut from, depth)?);
        }
        Ok(table)
    }

    /// Appends the entries, without their length in front.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        self.encode_with(out, Value::encode);
    }

    /// Appends an encoding that is the same for exactly those tables that are equal.
    pub(crate) fn encode_canonical(&self, out: &mut Vec<u8>) {
        self.encode_with(out, Value::encode_canonical);
    }

    /// About how much memory its entries take.
    pub(crate) fn weight(&self) -> usize {
        /// A tree's first node has room for several entries, and later ones may be half empty.
        const NODE_BYTES: usize = 640;
        const ENTRY_BYTES: usize = 128;
        fn heap_bytes(value: &Value) -> usize {
            match value {
                Value::String(bytes) | Value::Bytes(bytes) => bytes.len(),
                Value::Array(items) => items.iter().map(|item| ENTRY_BYTES + heap_bytes(item)).sum(),
                Value::Table(table) => table.weight(),
                _ => 0,
            }
        }
        let entries: usize =
            self.iter().map(|(name, value)| ENTRY_BYTES + name.len() + heap_bytes(value)).sum();
        if self.is_empty() { 0 } else { NODE_BYTES + entries }
    }

    fn encode_with(&self, out: &mut Vec<u8>, encode: fn(&Value, &mut Vec<u8>)) {
        for (name, value) in self.iter() {
            put_short(out, name.as_bytes());
            encode(value, out);
        }
    }

    /// Whether a table built by a caller can be encoded and read back.
    pub(crate) fn check(&self) -> Result<(), Malformed> {
        fn table(entries: &Table, depth: usize) -> Result<(), Malformed> {
            entries.iter().try_for_each(|(name, item)| match name.len() {
                0..=MAX_SHORT_BYTES => value(item, depth),
                _ => Err(Malformed("a name in a field table is longer than 255 bytes")),
            })
        }
        fn value(item: &Value, depth: usize) -> Result<(), Malformed> {
            match item {
                Value::Table(entries) => table(entries, deeper(depth)?),
                Value::Array(items) => {
                    let depth = deeper(depth)?;
                    items.iter().try_for_each(|item| value(item, depth))
                }
                _ => Ok(()),
            }
        }
        table(self, 0)
    }
}

impl<N: Into<String>, V: Into<Value>> FromIterator<(N, V)> for Table {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(entries: I) -> Table {
        Table(entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl IntoIterator for Table {
    type Item = (String, Value);
    type IntoIter = btree_map::IntoIter<String, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Table {
    type Item = (&'a str, &'a Value);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + Send + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.iter())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<N: Into<String>, V: Into<Value>> Extend<(N, V)> for Table {
    fn extend<I: IntoIterator<Item = (N, V)>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

/// The encoded entries of a table. Looking one up decodes only that one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableBytes<'a>(pub &'a [u8]);

impl<'a> TableBytes<'a> {
    /// Checks every entry, however deep, without allocating.
    pub(crate) fn check(self) -> Result<(), Malformed> {
        TableBytes::check_at(self.0, 0)
    }

    pub(super) fn check_at(entries: &[u8], depth: usize) -> Result<(), Malformed> {
        let mut from = Cursor::new(entries);
        while !from.is_empty() {
            from.short()?;
            Value::check(Value::skip(&mut from)?, depth)?;
        }
        Ok(())
    }

    /// Each name with its encoded value, type letter first.
    pub(crate) fn entries(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut from = Cursor::new(self.0);
        std::iter::from_fn(move || Some((from.short().ok()?, Value::skip(&mut from).ok()?)))
    }

    /// The encoded value under `name`, type letter first.
    pub(crate) fn find(self, name: &str) -> Option<&'a [u8]> {
        self.entries().find(|(found, _)| *found == name.as_bytes()).map(|(_, value)| value)
    }

    pub(crate) fn get(self, name: &str) -> Option<Value> {
        Value::decode(&mut Cursor::new(self.find(name)?), 0).ok()
    }

    /// These entries without the names in `remove`, and with those of `set`. The others keep their
    /// exact bytes.
    pub(crate) fn edited(self, remove: &[&str], set: &Table) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.0.len() + 32);
        for (name, value) in self.entries() {
            let dropped = |name: &str| remove.contains(&name) || set.get(name).is_some();
            if !str::from_utf8(name).is_ok_and(dropped) {
                put_short(&mut out, name);
                out.extend_from_slice(value);
            }
        }
        set.encode(&mut out);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(table: &Table) -> Vec<u8> {
        let mut out = Vec::new();
        table.encode(&mut out);
        out
    }

    fn nested(depth: usize) -> Table {
        (0..depth).fold(Table::new(), |inner, _| Table::new().with("in", inner))
    }

    #[test]
    fn every_type_reads_back_and_is_found_in_place() {
        let table = Table::new()
            .with("void", Value::Void)
            .with("bool", true)
            .with("ints", vec![(-1_i8).into(), 2_u8.into(), (-3_i16).into(), 4_u16.into(), 5_u32.into()])
            .with("floats", vec![1.5_f32.into(), f64::NAN.into()])
            .with("decimal", Value::Decimal { scale: 2, digits: -314 })
            .with("bytes", Value::Bytes(vec![0, 255]))
            .with("time", Value::Timestamp(7))
            .with("table", Table::new().with("long", i64::MIN).with("text", "é"));
        let bytes = encoded(&table);

        assert_eq!(TableBytes(&bytes).check(), Ok(()));
        assert_eq!(Table::decode(&bytes).as_ref(), Ok(&table));
        for (name, value) in table.iter() {
            assert_eq!(TableBytes(&bytes).get(name).as_ref(), Some(value));
        }
        for cut in 0..bytes.len() {
            assert_eq!(TableBytes(&bytes[..cut]).check().is_ok(), Table::decode(&bytes[..cut]).is_ok());
        }
    }

    #[test]
    fn the_nesting_limit_is_the_same_for_callers_and_for_the_wire() {
        for (depth, fits) in [(MAX_NESTING, true), (MAX_NESTING + 1, false)] {
            let bytes = encoded(&nested(depth));
            assert_eq!(nested(depth).check().is_ok(), fits);
            assert_eq!(TableBytes(&bytes).check().is_ok(), fits);
            assert_eq!(Table::decode(&bytes).is_ok(), fits);
        }
    }

    #[test]
    fn floats_of_either_width_are_one_value() {
        let canonical = |value: Value| {
            let (mut wire, mut whole) = (Vec::new(), Vec::new());
            value.encode(&mut wire);
            value.encode_canonical(&mut whole);
            Value::with_canonical(&wire, |seen| assert_eq!(seen, whole));
            (value, whole)
        };
        assert_eq!(canonical(1.5_f32.into()), canonical(1.5_f64.into()));
        assert_ne!(Value::from(0.1_f32), Value::from(0.1_f64));
    }

    #[test]
    fn an_edit_keeps_the_bytes_of_other_entries() {
        let bytes = b"\x01\xffb\x01\x01at\x01\x01bt\x01";
        let edited = TableBytes(bytes).edited(&["a"], &Table::new().with("b", false));
        assert_eq!(edited, b"\x01\xffb\x01\x01bt\x00");
    }
}
