//! How a message lies in memory: 40 bytes, and at most one allocation unless its body is large.

use std::sync::Arc;

use bytes::Bytes;

use super::properties::{PERSISTENT_MODE, Properties, Property};
use crate::sync::concat;

/// The longest body that lies in the message itself. A ring slot is then one cache line.
const INLINE_BYTES: usize = 37;
/// An owned body up to this size is copied beside its properties; a longer one is kept as it is.
const PACKED_BYTES: usize = 2048;

const PERSISTENT: u8 = 1;
/// The routing key is not kept, as it is the name of the queue that holds the message.
const TO_QUEUE: u8 = 2;
/// The properties are one of the two constants below, chosen by `PERSISTENT`, and are not kept.
const BARE: u8 = 4;

pub(crate) const NO_PROPERTIES: &[u8] = &[0, 0];
const ONLY_PERSISTENT: &[u8] = &[0x10, 0, 2];

/// A body with its properties and headers. Cloning never copies more than 40 bytes.
///
/// Text and bytes convert into a message with no properties; [`Message::builder`] sets them.
///
/// ```
/// use leveret::Message;
///
/// let plain = Message::from("resize 42.png");
/// let rich = Message::builder("{}").content_type("application/json").header("attempt", 1).build()?;
///
/// assert_eq!(plain.body(), b"resize 42.png");
/// assert_eq!(rich.content_type(), Some("application/json"));
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Message(Layout);

#[derive(Clone)]
enum Layout {
    Inline {
        flags: u8,
        length: u8,
        body: [u8; INLINE_BYTES],
    },
    /// Exchange, routing key, properties and body, end to end.
    Packed {
        flags: u8,
        ends: Ends,
        bytes: Arc<[u8]>,
    },
    Split {
        flags: u8,
        ends: Ends,
        parts: Arc<(Box<[u8]>, Bytes)>,
    },
}

/// Where each part of the head stops.
#[derive(Clone, Copy)]
struct Ends {
    exchange: u16,
    key: u16,
    properties: u32,
}

/// All of a message but its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head<'a> {
    /// At most 255 bytes.
    pub(crate) exchange: &'a [u8],
    /// At most 255 bytes. `None` stands for the name of the queue that holds the message.
    pub(crate) key: Option<&'a [u8]>,
    /// Flags and fields, as in a content header.
    pub(crate) properties: &'a [u8],
}

impl<'a> Head<'a> {
    /// Straight to a queue, with no properties.
    pub(crate) const PLAIN: Head<'static> = Head { exchange: &[], key: None, properties: NO_PROPERTIES };

    /// The flags, and the parts that have to be kept.
    #[inline]
    fn pack(self) -> (u8, Ends, [&'a [u8]; 3]) {
        let (mut flags, properties): (u8, &[u8]) = match self.properties {
            NO_PROPERTIES => (BARE, &[]),
            ONLY_PERSISTENT => (BARE | PERSISTENT, &[]),
            other if is_persistent(other) => (PERSISTENT, other),
            other => (0, other),
        };
        if self.key.is_none() {
            flags |= TO_QUEUE;
        }
        let key: &[u8] = self.key.unwrap_or_default();
        let key_end: usize = self.exchange.len() + key.len();
        let ends: Ends = Ends {
            exchange: self.exchange.len() as u16,
            key: key_end as u16,
            properties: (key_end + properties.len()) as u32,
        };
        (flags, ends, [self.exchange, key, properties])
    }
}

fn is_persistent(properties: &[u8]) -> bool {
    Property::DeliveryMode.is_in(properties)
        && Properties::parse(properties)
            .is_ok_and(|all| all.get(Property::DeliveryMode) == Some(PERSISTENT_MODE))
}

impl Message {
    /// Copies `head` and `body`. The caller has checked the properties.
    #[inline]
    pub(crate) fn copied(head: Head<'_>, body: &[u8]) -> Message {
        let (flags, ends, [exchange, key, properties]) = head.pack();
        if ends.properties == 0 && body.len() <= INLINE_BYTES {
            let mut inline: [u8; INLINE_BYTES] = [0; INLINE_BYTES];
            inline[..body.len()].copy_from_slice(body);
            return Message(Layout::Inline { flags, length: body.len() as u8, body: inline });
        }
        Message(Layout::Packed { flags, ends, bytes: concat([exchange, key, properties, body]) })
    }

    /// Like [`copied`](Message::copied), but a long body is kept and not copied.
    pub(crate) fn owned(head: Head<'_>, body: impl AsRef<[u8]> + Into<Bytes>) -> Message {
        if body.as_ref().len() <= PACKED_BYTES {
            return Message::copied(head, body.as_ref());
        }
        let (flags, ends, parts) = head.pack();
        Message(Layout::Split { flags, ends, parts: Arc::new((parts.concat().into(), body.into())) })
    }

    /// The same body under another head.
    pub(crate) fn with_head(&self, head: Head<'_>) -> Message {
        match &self.0 {
            Layout::Split { parts, .. } => Message::owned(head, parts.1.clone()),
            _ => Message::copied(head, self.body()),
        }
    }

    /// The payload.
    #[inline]
    pub fn body(&self) -> &[u8] {
        match &self.0 {
            Layout::Inline { length, body, .. } => &body[..usize::from(*length)],
            Layout::Packed { ends, bytes, .. } => &bytes[ends.properties as usize..],
            Layout::Split { parts, .. } => &parts.1,
        }
    }

    #[inline]
    pub(crate) fn head(&self) -> Head<'_> {
        let (flags, ends, bytes): (u8, Ends, &[u8]) = match &self.0 {
            Layout::Inline { flags, .. } => (*flags, Ends { exchange: 0, key: 0, properties: 0 }, &[]),
            Layout::Packed { flags, ends, bytes } => (*flags, *ends, bytes),
            Layout::Split { flags, ends, parts } => (*flags, *ends, &parts.0),
        };
        Head {
            exchange: &bytes[..ends.exchange.into()],
            key: (flags & TO_QUEUE == 0).then(|| &bytes[ends.exchange.into()..ends.key.into()]),
            properties: match (flags & BARE != 0, flags & PERSISTENT != 0) {
                (true, false) => NO_PROPERTIES,
                (true, true) => ONLY_PERSISTENT,
                (false, _) => &bytes[ends.key.into()..ends.properties as usize],
            },
        }
    }

    /// Whether the message is to outlive a restart, when its queue is durable.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.flags() & PERSISTENT != 0
    }

    /// Whether there are no properties, apart from the persistent delivery mode.
    #[inline]
    pub(crate) fn is_bare(&self) -> bool {
        self.flags() & BARE != 0
    }

    /// Makes the message persistent, unless it states a delivery mode of its own.
    #[inline]
    pub(crate) fn default_to_persistent(&mut self) {
        let (Layout::Inline { flags, .. } | Layout::Packed { flags, .. } | Layout::Split { flags, .. }) =
            &mut self.0;
        if *flags & BARE != 0 {
            *flags |= PERSISTENT;
        } else if !Property::DeliveryMode.is_in(self.head().properties) {
            *self =
                self.with_properties(self.properties().with(Property::DeliveryMode, Some(PERSISTENT_MODE)));
        }
    }

    /// Roughly the memory that holding the message takes, its place in a queue included.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        match &self.0 {
            Layout::Inline { .. } => 64,
            Layout::Packed { bytes, .. } => 96 + bytes.len(),
            Layout::Split { parts, .. } => 192 + parts.0.len() + parts.1.len(),
        }
    }

    /// Whether the body is still its publisher's own buffer, so that dropping it may run their code.
    #[inline]
    pub(crate) fn has_foreign_body(&self) -> bool {
        matches!(self.0, Layout::Split { .. })
    }

    /// The same for clones of one message while any of them lives, and for no other. `None` for a
    /// message too small to share.
    pub(crate) fn identity(&self) -> Option<(usize, u8)> {
        match &self.0 {
            Layout::Inline { .. } => None,
            Layout::Packed { flags, bytes, .. } => Some((bytes.as_ptr().addr(), *flags)),
            Layout::Split { flags, parts, .. } => Some((Arc::as_ptr(parts).addr(), *flags)),
        }
    }

    #[inline]
    fn flags(&self) -> u8 {
        let (Layout::Inline { flags, .. } | Layout::Packed { flags, .. } | Layout::Split { flags, .. }) =
            &self.0;
        *flags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_back_what_went_in() {
        assert_eq!(size_of::<Message>(), 40);
        let heads = [
            Head::PLAIN,
            Head { exchange: b"", key: Some(b""), properties: ONLY_PERSISTENT },
            Head { exchange: b"logs", key: Some(b"a.b"), properties: b"\x90\x00\x01t\x02" },
        ];
        for head in heads {
            for length in [0, INLINE_BYTES, INLINE_BYTES + 1, PACKED_BYTES + 1] {
                let body = vec![7; length];
                for message in [Message::copied(head, &body), Message::owned(head, body.clone())] {
                    assert_eq!((message.head(), message.body()), (head, &body[..]));
                    assert_eq!(message.is_persistent(), head != Head::PLAIN);
                }
            }
        }
    }
}
