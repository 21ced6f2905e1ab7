//! The value of a header as a key, for ordering and for deduplication.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::message::Message;

pub(super) type Key = SmallVec<[u8; 24]>;

/// The header `name` in a form that is equal for equal values. A void header is no key.
#[inline(always)]
pub(super) fn key_of<'a>(message: &'a Message, name: &str) -> Option<Cow<'a, [u8]>> {
    let encoded: &[u8] = message.header_bytes().find(name)?;
    match encoded.first() {
        Some(b'S') => Some(Cow::Borrowed(encoded)),
        Some(b'V') => None,
        // The form that every integer takes.
        Some(b'l') => Some(Cow::Borrowed(encoded)),
        _ => canonical(message, name).map(Cow::Owned),
    }
}

fn canonical(message: &Message, name: &str) -> Option<Vec<u8>> {
    let value = message.header(name)?;
    let mut canonical: Vec<u8> = Vec::with_capacity(16);
    value.encode_canonical(&mut canonical);
    Some(canonical)
}
