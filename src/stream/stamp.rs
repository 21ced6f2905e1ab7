//! Gives a message the header that tells its offset. A replay does this for every message, so it edits the
//! encoded properties in one pass, as the message is copied out of the file's buffer.

use crate::message::wire::{Cursor, put_short, put_sized};
use crate::message::{Head, Message, Property, TableBytes};

/// The header that holds a delivery's offset.
pub const OFFSET_HEADER: &str = "x-stream-offset";
/// The flag of [`Property::Headers`].
const HAS_HEADERS: u16 = 0x8000 >> Property::Headers as u16;

/// A copy of a message with its offset, in place of any that it has brought from another stream.
pub(super) fn stamped(offset: u64, head: Head<'_>, body: &[u8], properties: &mut Vec<u8>) -> Message {
    let mut from = Cursor::new(head.properties);
    properties.clear();
    properties.extend_from_slice(&(from.u16().unwrap_or(0) | HAS_HEADERS).to_be_bytes());
    for earlier in [Property::ContentType, Property::ContentEncoding] {
        if earlier.is_in(head.properties) {
            put_short(properties, from.short().unwrap_or_default());
        }
    }
    let headers =
        if Property::Headers.is_in(head.properties) { from.long().unwrap_or_default() } else { &[] };
    put_sized(properties, |out| {
        for (name, value) in
            TableBytes(headers).entries().filter(|(name, _)| *name != OFFSET_HEADER.as_bytes())
        {
            put_short(out, name);
            out.extend_from_slice(value);
        }
        put_short(out, OFFSET_HEADER.as_bytes());
        out.push(b'l');
        out.extend_from_slice(&offset.to_be_bytes());
    });
    properties.extend_from_slice(from.rest());
    Message::copied(Head { properties, ..head }, body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{Table, Value};

    #[test]
    fn only_the_offset_differs_whichever_properties_a_message_has() {
        for bits in 0..32 {
            let mut builder = Message::builder("body");
            let steps: [fn(crate::MessageBuilder) -> crate::MessageBuilder; 5] = [
                |it| it.content_type("text/plain"),
                |it| it.content_encoding("gzip"),
                |it| it.header("nested", Table::new().with("void", Value::Void)),
                |it| it.header(OFFSET_HEADER, "from another stream"),
                |it| it.persistent(true).app_id("shop"),
            ];
            for (_, step) in steps.into_iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1) {
                builder = step(builder);
            }
            let message = builder.build().unwrap();

            let copy = stamped(7, message.head(), message.body(), &mut vec![1, 2, 3]);

            let expected = message.with_headers(&[], &Table::new().with(OFFSET_HEADER, 7_i64));
            assert_eq!((copy.head(), copy.body()), (expected.head(), expected.body()));
        }
    }
}
