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
/// A hash that stands for a value: it is too long for two values to share by chance. Digests are stored too.
pub(crate) type Digest = [u8; 16];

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

#[inline]
fn key_from(canonical: &[u8]) -> HeaderKey {
    if canonical.len() <= KEY_BYTES {
        return HeaderKey::from_slice(canonical);
    }
    let mut key = HeaderKey::from_slice(&[HASHED]);
    key.extend_from_slice(&digest_of(canonical));
    key
}

/// The digest of a value, given its canonical form or its key.
#[inline]
pub(crate) fn digest_of(key: &[u8]) -> Digest {
    let hashed = key.strip_prefix(&[HASHED]).and_then(|rest| rest.try_into().ok());
    hashed.unwrap_or_else(|| SipHasher13::new().hash(key).as_bytes())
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

    #[test]
    fn a_digest_is_the_same_from_a_value_and_from_its_key() {
        let canonical = [&b"S\0\0\0\x1e"[..], &[b'x'; 30]].concat();
        assert_eq!(digest_of(&key(&*"x".repeat(30))), digest_of(&canonical));
        assert_ne!(digest_of(&key("a")), digest_of(&key("b")));
    }
}
