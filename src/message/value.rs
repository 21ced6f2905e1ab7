//! One value of a field table, and its encoding under RabbitMQ's type letters.

use std::fmt;

use super::table::{MAX_NESTING, Table, TableBytes};
use super::wire::{Cursor, Malformed, put_long, put_sized};

/// A header or argument value.
///
/// Integers of any width are equal when they hold the same number, as clients differ in the width
/// that they choose. So are floats, but a float never equals an integer.
///
/// ```
/// use leveret::Value;
///
/// assert_eq!(Value::from(7_u8), Value::from(7_i64));
/// assert_eq!(Value::from("seven").as_str(), Some("seven"));
/// assert_eq!(format!("{:?}", Value::from(vec!["a".into(), 7.into()])), r#"["a", 7]"#);
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub enum Value {
    /// No value.
    Void,
    /// True or false.
    Bool(bool),
    /// A signed 8-bit integer.
    I8(i8),
    /// An unsigned 8-bit integer.
    U8(u8),
    /// A signed 16-bit integer.
    I16(i16),
    /// An unsigned 16-bit integer.
    U16(u16),
    /// A signed 32-bit integer.
    I32(i32),
    /// An unsigned 32-bit integer.
    U32(u32),
    /// A signed 64-bit integer.
    I64(i64),
    /// A 32-bit floating-point number.
    F32(f32),
    /// A 64-bit floating-point number.
    F64(f64),
    /// The number `digits` / 10<sup>`scale`</sup>.
    Decimal {
        /// How many of the digits stand after the point.
        scale: u8,
        /// The number without its point.
        digits: i32,
    },
    /// Text. AMQP does not require it to be UTF-8; [`as_str`](Value::as_str) checks.
    String(Vec<u8>),
    /// Bytes that are not text.
    Bytes(Vec<u8>),
    /// Seconds since 1970, UTC.
    Timestamp(u64),
    /// A list of values.
    Array(Vec<Value>),
    /// A nested table.
    Table(Table),
}

impl Value {
    /// The number, if this is an integer of any width.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Value::I8(number) => Some(number.into()),
            Value::U8(number) => Some(number.into()),
            Value::I16(number) => Some(number.into()),
            Value::U16(number) => Some(number.into()),
            Value::I32(number) => Some(number.into()),
            Value::U32(number) => Some(number.into()),
            Value::I64(number) => Some(number),
            _ => None,
        }
    }

    /// The number, if this is an integer that is not negative, or what a `u64` converts into.
    pub fn as_u64(&self) -> Option<u64> {
        match self.as_i64() {
            Some(number) => number.try_into().ok(),
            None => self.as_str()?.parse().ok().filter(|number| i64::try_from(*number).is_err()),
        }
    }

    /// The number, if this is an integer, a decimal or a floating-point number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Value::F32(number) => Some(number.into()),
            Value::F64(number) => Some(number),
            Value::Decimal { scale, digits } => Some(f64::from(digits) / 10_f64.powi(scale.into())),
            _ => self.as_i64().map(|number| number as f64),
        }
    }

    /// The truth value, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Value::Bool(truth) = *self { Some(truth) } else { None }
    }

    /// The text, if this is a string in UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = self { str::from_utf8(text).ok() } else { None }
    }

    /// The contents, if this is a string or bytes.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Value::String(bytes) | Value::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    /// The items, if this is an array.
    pub fn as_array(&self) -> Option<&[Value]> {
        if let Value::Array(items) = self { Some(items) } else { None }
    }

    /// The table, if this is one.
    pub fn as_table(&self) -> Option<&Table> {
        if let Value::Table(table) = self { Some(table) } else { None }
    }

    /// RabbitMQ's word for the type, for error messages.
    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Value::Void => "void",
            Value::Bool(_) => "bool",
            Value::I8(_) => "byte",
            Value::U8(_) => "unsignedbyte",
            Value::I16(_) => "short",
            Value::U16(_) => "unsignedshort",
            Value::I32(_) => "signedint",
            Value::U32(_) => "unsignedint",
            Value::I64(_) => "long",
            Value::F32(_) => "float",
            Value::F64(_) => "double",
            Value::Decimal { .. } => "decimal",
            Value::String(_) => "longstr",
            Value::Bytes(_) => "binary",
            Value::Timestamp(_) => "timestamp",
            Value::Array(_) => "array",
            Value::Table(_) => "table",
        }
    }

    /// Reads a type letter and its value. `depth` counts the tables and arrays around it.
    pub(crate) fn decode(from: &mut Cursor<'_>, depth: usize) -> Result<Value, Malformed> {
        Ok(match from.u8()? {
            b'V' => Value::Void,
            b't' => Value::Bool(from.u8()? != 0),
            b'b' => Value::I8(from.u8()? as i8),
            b'B' => Value::U8(from.u8()?),
            b's' => Value::I16(from.u16()? as i16),
            b'u' => Value::U16(from.u16()?),
            b'I' => Value::I32(from.u32()? as i32),
            b'i' => Value::U32(from.u32()?),
            b'l' | b'L' => Value::I64(from.u64()? as i64),
            b'f' => Value::F32(f32::from_bits(from.u32()?)),
            b'd' => Value::F64(f64::from_bits(from.u64()?)),
            b'D' => Value::Decimal { scale: from.u8()?, digits: from.u32()? as i32 },
            b'S' => Value::String(from.long()?.to_vec()),
            b'x' => Value::Bytes(from.long()?.to_vec()),
            b'T' => Value::Timestamp(from.u64()?),
            b'A' => {
                let (mut rest, depth) = (Cursor::new(from.long()?), deeper(depth)?);
                let mut items = Vec::new();
                while !rest.is_empty() {
                    items.push(Value::decode(&mut rest, depth)?);
                }
                Value::Array(items)
            }
            b'F' => Value::Table(Table::decode_at(from.long()?, deeper(depth)?)?),
            _ => return Err(UNKNOWN_TYPE),
        })
    }

    /// Steps over a type letter and its value, without looking inside an array or table.
    pub(super) fn skip<'a>(from: &mut Cursor<'a>) -> Result<&'a [u8], Malformed> {
        let start = from.rest();
        match from.u8()? {
            b'V' => from.take(0),
            b't' | b'b' | b'B' => from.take(1),
            b's' | b'u' => from.take(2),
            b'I' | b'i' | b'f' => from.take(4),
            b'D' => from.take(5),
            b'l' | b'L' | b'd' | b'T' => from.take(8),
            b'S' | b'x' | b'A' | b'F' => from.long(),
            _ => Err(UNKNOWN_TYPE),
        }?;
        Ok(&start[..start.len() - from.rest().len()])
    }

    /// Checks the inside of a value that [`skip`](Value::skip) returned, without allocating.
    pub(super) fn check(encoded: &[u8], depth: usize) -> Result<(), Malformed> {
        match encoded {
            [b'F', _, _, _, _, entries @ ..] => TableBytes::check_at(entries, deeper(depth)?),
            [b'A', _, _, _, _, items @ ..] => {
                let (mut rest, depth) = (Cursor::new(items), deeper(depth)?);
                while !rest.is_empty() {
                    Value::check(Value::skip(&mut rest)?, depth)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Appends the type letter and the value.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |letter: u8, bytes: &[u8]| {
            out.push(letter);
            out.extend_from_slice(bytes);
        };
        match self {
            Value::Void => put(b'V', &[]),
            Value::Bool(truth) => put(b't', &[u8::from(*truth)]),
            Value::I8(number) => put(b'b', &number.to_be_bytes()),
            Value::U8(number) => put(b'B', &number.to_be_bytes()),
            Value::I16(number) => put(b's', &number.to_be_bytes()),
            Value::U16(number) => put(b'u', &number.to_be_bytes()),
            Value::I32(number) => put(b'I', &number.to_be_bytes()),
            Value::U32(number) => put(b'i', &number.to_be_bytes()),
            Value::I64(number) => put(b'l', &number.to_be_bytes()),
            Value::F32(number) => put(b'f', &number.to_be_bytes()),
            Value::F64(number) => put(b'd', &number.to_be_bytes()),
            Value::Timestamp(seconds) => put(b'T', &seconds.to_be_bytes()),
            Value::Decimal { scale, digits } => {
                put(b'D', &[*scale]);
                out.extend_from_slice(&digits.to_be_bytes());
            }
            Value::String(bytes) | Value::Bytes(bytes) => {
                out.push(if matches!(self, Value::String(_)) { b'S' } else { b'x' });
                put_long(out, bytes);
            }
            Value::Array(items) => {
                out.push(b'A');
                put_sized(out, |out| items.iter().for_each(|item| item.encode(out)));
            }
            Value::Table(table) => {
                out.push(b'F');
                put_sized(out, |out| table.encode(out));
            }
        }
    }

    /// Shows `see` the canonical form of an encoded value, unless it is malformed. Only an array or a
    /// table is allocated for.
    pub(crate) fn with_canonical(encoded: &[u8], see: impl FnOnce(&[u8])) {
        if let [b'S' | b'x' | b'V' | b'd' | b'D' | b'T', ..] = encoded {
            return see(encoded);
        }
        let Ok(value) = Value::decode(&mut Cursor::new(encoded), 0) else { return };
        if let Some(number) = value.as_i64() {
            let mut wide: [u8; 9] = [b'l'; _];
            wide[1..].copy_from_slice(&number.to_be_bytes());
            see(&wide);
        } else if let Some(truth) = value.as_bool() {
            see(&[b't', truth.into()]);
        } else {
            let mut canonical = Vec::new();
            value.encode_canonical(&mut canonical);
            see(&canonical);
        }
    }

    /// Appends an encoding that is the same for exactly those values that are equal.
    pub(crate) fn encode_canonical(&self, out: &mut Vec<u8>) {
        match self {
            Value::Array(items) => {
                out.push(b'A');
                put_sized(out, |out| items.iter().for_each(|item| item.encode_canonical(out)));
            }
            Value::Table(table) => {
                out.push(b'F');
                put_sized(out, |out| table.encode_canonical(out));
            }
            Value::F32(number) => Value::F64((*number).into()).encode(out),
            other => match other.as_i64() {
                Some(number) => Value::I64(number).encode(out),
                None => other.encode(out),
            },
        }
    }
}

const UNKNOWN_TYPE: Malformed = Malformed("a field table holds a value of an unknown type");

pub(super) fn deeper(depth: usize) -> Result<usize, Malformed> {
    if depth < MAX_NESTING {
        Ok(depth + 1)
    } else {
        Err(Malformed("field tables and arrays are nested more than 64 deep"))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Value) -> bool {
        match (self, other) {
            (Value::Void, Value::Void) => true,
            (Value::Bool(a), Value::Bool(b)) => a == b,
            (Value::F32(_) | Value::F64(_), Value::F32(_) | Value::F64(_)) => {
                self.as_f64().map(f64::to_bits) == other.as_f64().map(f64::to_bits)
            }
            (Value::Decimal { scale, digits }, Value::Decimal { scale: s, digits: d }) => {
                (scale, digits) == (s, d)
            }
            (Value::String(a), Value::String(b)) | (Value::Bytes(a), Value::Bytes(b)) => a == b,
            (Value::Timestamp(a), Value::Timestamp(b)) => a == b,
            (Value::Array(a), Value::Array(b)) => a == b,
            (Value::Table(a), Value::Table(b)) => a == b,
            _ => self.as_i64().is_some_and(|number| other.as_i64() == Some(number)),
        }
    }
}

impl Eq for Value {}

/// As a Rust literal would state it.
impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Void => f.write_str("Void"),
            Value::Bool(truth) => truth.fmt(f),
            Value::F32(number) => number.fmt(f),
            Value::F64(number) => number.fmt(f),
            Value::Decimal { scale, digits } => write!(f, "Decimal({digits}e-{scale})"),
            Value::String(text) => String::from_utf8_lossy(text).fmt(f),
            Value::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Value::Timestamp(seconds) => write!(f, "Timestamp({seconds})"),
            Value::Array(items) => items.fmt(f),
            Value::Table(table) => table.fmt(f),
            integer => integer.as_i64().unwrap_or_default().fmt(f),
        }
    }
}

impl From<&String> for Value {
    fn from(text: &String) -> Value {
        text.as_str().into()
    }
}

/// AMQP has no type for a number above `i64::MAX`, so that becomes its digits. [`Value::as_u64`] reads both.
impl From<u64> for Value {
    fn from(number: u64) -> Value {
        i64::try_from(number).map_or_else(|_| number.to_string().into(), Value::I64)
    }
}

impl From<usize> for Value {
    fn from(number: usize) -> Value {
        Value::from(number as u64)
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(source: $source) -> Value {
                Value::$variant(source.into())
            }
        }
    )*};
}

value_from!(bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64);
value_from!(f32 => F32, f64 => F64, &str => String, String => String, Vec<Value> => Array, Table => Table);
