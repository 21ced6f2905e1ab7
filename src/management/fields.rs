//! Reads JSON as people and tools write it, and turns it into field tables and back.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value as Json};

use super::json::Object;
use crate::error::Error;
use crate::message::{Table, Value};

/// The fields of one object. `null` counts as absent. An error names a field but never quotes its value,
/// which may be a secret.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(&'a Map<String, Json>);

impl<'a> Fields<'a> {
    pub(super) fn of(json: &'a Json) -> Result<Fields<'a>, Error> {
        json.as_object()
            .map(Fields)
            .ok_or_else(|| Error::invalid(format!("expected a JSON object, not {}", type_of(json))))
    }

    pub(super) fn get(self, key: &str) -> Option<&'a Json> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// Like [`get`](Fields::get), where `null` is a value.
    pub(super) fn get_any(self, key: &str) -> Option<&'a Json> {
        self.0.get(key)
    }

    pub(super) fn keys(self) -> impl Iterator<Item = &'a str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether the field is there, and is more than an empty list or object.
    pub(super) fn has_content(self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !is_empty(value))
    }

    fn read<T>(
        self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Json) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let wrong = |value| Error::invalid(format!("'{key}' must be {expected}; it is {}", type_of(value)));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub(super) fn text(self, key: &str) -> Result<Option<&'a str>, Error> {
        self.read(key, "a string", Json::as_str)
    }

    /// A string, or a number in its digits. People write `"expiration": 60000`.
    pub(super) fn text_or_number(self, key: &str) -> Result<Option<String>, Error> {
        self.read(key, "a string", |value| match value {
            Json::Number(number) => {
                Some(whole(value).map_or_else(|| number.to_string(), |it| it.to_string()))
            }
            other => other.as_str().map(String::from),
        })
    }

    pub(super) fn needed(self, key: &str) -> Result<&'a str, Error> {
        self.text(key)?.ok_or_else(|| absent(key))
    }

    /// Command-line tools send `"true"`.
    pub(super) fn flag(self, key: &str) -> Result<Option<bool>, Error> {
        self.read(key, "true or false", |value| {
            value.as_bool().or_else(|| value.as_str()?.to_ascii_lowercase().parse().ok())
        })
    }

    /// Command-line tools send `"5"`, and languages with one type of number send `5.0`.
    pub(super) fn number<T: TryFrom<i64>>(self, key: &str, expected: &str) -> Result<Option<T>, Error> {
        self.read(key, expected, |value| {
            whole(value).or_else(|| value.as_str()?.trim().parse().ok())?.try_into().ok()
        })
    }

    /// Erlang writes an empty object as `[]`.
    pub(super) fn object(self, key: &str) -> Result<Option<Fields<'a>>, Error> {
        let read =
            |value: &'a Json| if is_empty(value) { Some(None) } else { Fields::of(value).ok().map(Some) };
        Ok(self.read(key, "an object", read)?.flatten())
    }

    pub(super) fn table(self, key: &str) -> Result<Table, Error> {
        self.object(key)?.map_or(Ok(Table::new()), |fields| to_table(fields.0))
    }

    /// A list of strings, or one string with commas.
    pub(super) fn words(self, key: &str) -> Result<Option<Vec<String>>, Error> {
        self.read(key, "a list of strings, or one string with commas", |value| {
            let words: Vec<&str> = match value {
                Json::String(text) => text.split(',').collect(),
                other => other.as_array()?.iter().map(Json::as_str).collect::<Option<_>>()?,
            };
            Some(words.into_iter().map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect())
        })
    }

    /// Bytes in base64, which may be broken into lines.
    pub(super) fn base64(self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.read(key, "a string in base64", |value| {
            BASE64_STANDARD.decode(value.as_str()?.split_ascii_whitespace().collect::<String>()).ok()
        })
    }
}

pub(super) fn absent(key: &str) -> Error {
    Error::invalid(format!("'{key}' is missing"))
}

fn whole(value: &Json) -> Option<i64> {
    let float = || value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < i64::MAX as f64);
    value.as_i64().or_else(|| float().map(|float| float as i64))
}

fn type_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "a boolean",
        Json::Number(_) => "a number",
        Json::String(_) => "a string",
        Json::Array(_) => "a list",
        Json::Object(_) => "an object",
    }
}

fn is_empty(value: &Json) -> bool {
    value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty)
}

fn to_table(object: &Map<String, Json>) -> Result<Table, Error> {
    object.iter().map(|(key, value)| Ok((key.as_str(), to_value(value)?))).collect()
}

pub(super) fn to_value(json: &Json) -> Result<Value, Error> {
    Ok(match json {
        Json::Null => Value::Void,
        Json::Bool(truth) => Value::Bool(*truth),
        Json::Number(number) => (number.as_i64().map(Value::I64))
            .or_else(|| number.as_f64().filter(|_| number.is_f64()).map(Value::F64))
            .ok_or_else(|| Error::invalid(format!("{number} does not fit a signed 64-bit integer")))?,
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => Value::Array(items.iter().map(to_value).collect::<Result<_, _>>()?),
        Json::Object(object) => Value::Table(to_table(object)?),
    })
}

pub(super) fn from_table(table: &Table) -> Object {
    table.iter().map(|(key, value)| (key.to_owned(), from_value(value))).collect()
}

/// Bytes that are not text are marked and encoded, in RabbitMQ's words.
pub(super) fn from_bytes(bytes: &[u8]) -> String {
    str::from_utf8(bytes)
        .map_or_else(|_| format!("Not UTF-8, base64 is: {}", BASE64_STANDARD.encode(bytes)), String::from)
}

pub(super) fn from_value(value: &Value) -> Json {
    match value {
        Value::Bool(truth) => (*truth).into(),
        Value::String(bytes) | Value::Bytes(bytes) => from_bytes(bytes).into(),
        Value::Timestamp(seconds) => (*seconds).into(),
        Value::Array(items) => items.iter().map(from_value).collect(),
        Value::Table(table) => from_table(table).into(),
        other => other.as_i64().map_or_else(|| other.as_f64().into(), Json::from),
    }
}
