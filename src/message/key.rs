//! The value of a header as a key, for ordering and for deduplication.

use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;

use super::Message;

/// The most bytes in a key. A longer value is replaced by its hash.
const KEY_BYTES: usize = 24;
/// Starts a hash. A value starts with the letter of its type, and no type has this one.
const HASHED: u8 = b'#';

/// Equal for equal values. Keys are stored, so the form of a key must never change.
pub(crate) type HeaderKey = SmallVec<[u8; KEY_BYTES]>;

impl Message {
    /// The key for the header `name`. A void header is no key.
    #[inline]
    pub(crate) fn header_key(&self, name: &str) -> Option<HeaderKey> {
        let encoded = self.header_bytes().find(name)?;
        match encoded.first() {
            // Strings, and the form that every integer takes, are canonical as they are.
            Some(b'S' | b'l') => Some(key_from(encoded)),
            Some(b'V') => None,
            _ => {
                let mut canonical = Vec::with_capacity(16);
                self.header(name)?.encode_canonical(&mut canonical);
                Some(key_from(&canonical))
            }
        }
    }
}

/// The key for a value in canonical form. Given a key, it returns that key.
#[inline]
pub(crate) fn key_from(canonical: &[u8]) -> HeaderKey {
    if canonical.len() <= KEY_BYTES {
        return HeaderKey::from_slice(canonical);
    }
    let mut key = HeaderKey::from_slice(&[HASHED]);
    key.extend_from_slice(&SipHasher13::new().hash(canonical).as_bytes());
    key
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Value;

    fn key(value: impl Into<Value>) -> HeaderKey {
        Message::builder("").header("id", value).build().unwrap().header_key("id").unwrap()
    }

    #[test]
    fn keys_are_equal_just_for_equal_values_and_never_leave_their_inline_room() {
        let long = "x".repeat(1000);
        assert!(key(7) == key(7_u8) && key(7) != key("7"));
        assert!(key(&*long) == key(&*long) && key(&*long) != key(&long[1..]) && !key(&*long).spilled());
    }
}
