//! Walks JSON text without building it, so that a large document costs no memory beyond its text.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value as Json};

use crate::error::Error;

/// The most text that is parsed into one tree.
pub(super) const MAX_TREE_TEXT_BYTES: usize = 1 << 20;
/// A tree takes up to this many times the bytes of its text, as for `[0,0,0]`.
pub(super) const TREE_FACTOR: usize = 40;

/// The text of one well-formed JSON value.
#[derive(Clone, Copy)]
pub(super) struct Raw<'a>(&'a str);

/// The values inside a list or an object, keys included.
#[derive(Default)]
pub(super) struct Values<'a>(&'a str);

/// Decodes UTF-8, or whatever a byte-order mark announces.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if is_damaged {
        return Err(Error::invalid(format!("the text is not valid {}; save it as UTF-8", encoding.name())));
    }
    Ok(text)
}

fn not_json(cause: serde_json::Error) -> Error {
    Error::invalid(format!("the text is not JSON: {cause}"))
}

impl<'a> Raw<'a> {
    pub(super) fn new(text: &'a str) -> Result<Raw<'a>, Error> {
        serde_json::from_str::<IgnoredAny>(text).map(|_| Raw(text.trim())).map_err(not_json)
    }

    pub(super) fn as_str(self) -> &'a str {
        self.0
    }

    pub(super) fn parse(self) -> Result<Json, Error> {
        if self.0.len() > MAX_TREE_TEXT_BYTES {
            return Err(Error::invalid(format!(
                "it has {} bytes; the limit is {MAX_TREE_TEXT_BYTES}",
                self.0.len()
            )));
        }
        serde_json::from_str(self.0).map_err(not_json)
    }

    /// For a string of any length.
    pub(super) fn parse_string(self) -> Result<String, Error> {
        serde_json::from_str(self.0).map_err(not_json)
    }

    /// `None` unless this is a list.
    pub(super) fn items(self) -> Option<Values<'a>> {
        self.0.strip_prefix('[').map(Values)
    }

    /// The keys and values, or `None` unless this is an object.
    pub(super) fn members(self) -> Option<impl Iterator<Item = (String, Raw<'a>)>> {
        let mut values = Values(self.0.strip_prefix('{')?);
        // A key with half a surrogate pair is no `String`. It keeps its quotes, and so names no field.
        let name = |key: Raw<'_>| serde_json::from_str(key.0).unwrap_or_else(|_| key.0.to_owned());
        Some(std::iter::from_fn(move || Some((name(values.next()?), values.next()?))))
    }

    pub(super) fn get(self, key: &str) -> Option<Raw<'a>> {
        self.members()?.find(|(name, _)| name == key).map(|(_, value)| value)
    }
}

impl<'a> Iterator for Values<'a> {
    type Item = Raw<'a>;

    fn next(&mut self) -> Option<Raw<'a>> {
        let rest = self.0.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        let mut values = Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        // The text is well-formed, so the only error is at the closing bracket.
        values.next()?.ok()?;
        let (value, rest) = rest.split_at(values.byte_offset());
        self.0 = rest;
        Some(Raw(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_found_whatever_it_holds() {
        let text = r#" { "\ud800": 1, "a\"]" : [ -1.5e3,"],", {"b":[]} , null,true ], "z":0 } "#;
        let all = Raw::new(text).unwrap();
        let items: Vec<&str> = all.get("a\"]").unwrap().items().unwrap().map(Raw::as_str).collect();
        assert_eq!(items, ["-1.5e3", r#""],""#, r#"{"b":[]}"#, "null", "true"]);
        assert_eq!(all.get("z").unwrap().as_str(), "0");
    }
}
