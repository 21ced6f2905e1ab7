//! How a message lies in memory: 40 bytes, and at most one allocation unless its body is large.

use std::any::Any;
use std::sync::Arc;

use bytes::Bytes;

use super::properties::{PERSISTENT_MODE, Property};
use crate::sync::{Compact, Gauge, Meter, SharedValue, View};

/// An owned body up to this size is copied beside its properties; a longer one is kept as it is.
const PACKED_BYTES: usize = 2048;

const PERSISTENT: u8 = 1;
/// The routing key is not kept, as it is the name of the queue that holds the message.
const TO_QUEUE: u8 = 2;
/// The properties are one of the three constants below, chosen by the other flags, and are not kept.
const BARE: u8 = 4;
/// With `BARE`: the properties state the transient delivery mode, as opposed to none.
const TRANSIENT: u8 = 8;
/// The body is on the memory meter by itself, for as long as anybody holds it. See [`Message::shared_by`].
const METERED: u8 = 16;
/// The properties include headers or an expiration, which a queue has to look at.
const INSTRUCTED: u8 = 32;

/// A shared body is metered if it is longer than this, and its further copies would count for `MIN_SPARED_BYTES`.
pub(crate) const MIN_METERED_BYTES: usize = 4096;
const MIN_SPARED_BYTES: usize = 32 << 10;

pub(crate) const NO_PROPERTIES: &[u8] = &[0, 0];
const ONLY_TRANSIENT: &[u8] = &[0x10, 0, 1];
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
pub struct Message(Compact<Split>);

impl Clone for Message {
    #[inline(always)]
    fn clone(&self) -> Message {
        Message(self.0.clone())
    }
}

/// A message whose body is long: the head, and the body, which is still its publisher's own buffer. In any
/// other message the exchange, routing key, properties and body lie end to end.
type Split = (Box<[u8]>, Bytes);

/// A body that is on the meter until it is dropped.
struct MeteredBody {
    body: Bytes,
    _gauge: Gauge,
}

impl AsRef<[u8]> for MeteredBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// A message's flags, and where each part of its head ends. It is the spare word of the [`Compact`].
#[derive(Clone, Copy)]
struct Layout(u64);

impl Layout {
    #[inline(always)]
    fn new(flags: u8, [exchange, key, properties]: [usize; 3]) -> Layout {
        let (key_end, end) = (exchange + key, exchange + key + properties);
        Layout(u64::from(flags) | (exchange as u64) << 8 | (key_end as u64) << 16 | (end as u64) << 32)
    }

    #[inline(always)]
    fn has(self, flag: u8) -> bool {
        self.0 as u8 & flag != 0
    }

    #[inline(always)]
    fn ends(self) -> [usize; 3] {
        [usize::from((self.0 >> 8) as u8), usize::from((self.0 >> 16) as u16), (self.0 >> 32) as usize]
    }
}

/// All of a message but its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head<'a> {
    /// The exchange's name, of at most 255 bytes.
    pub(crate) exchange: &'a [u8],
    /// The routing key, of at most 255 bytes. `None` stands for the name of the queue that holds the message.
    pub(crate) key: Option<&'a [u8]>,
    /// Flags and fields, as in a content header.
    pub(crate) properties: &'a [u8],
}

impl<'a> Head<'a> {
    /// Straight to a queue, with no properties.
    pub(crate) const PLAIN: Head<'static> = Head { exchange: &[], key: None, properties: NO_PROPERTIES };

    /// The flags, and the parts that have to be kept.
    #[inline(always)]
    fn pack(self) -> (Layout, [&'a [u8]; 3]) {
        let (flags, properties): (u8, &[u8]) = match self.properties {
            NO_PROPERTIES => (BARE, &[]),
            ONLY_TRANSIENT => (BARE | TRANSIENT, &[]),
            ONLY_PERSISTENT => (BARE | PERSISTENT, &[]),
            other => (flags_of(other), other),
        };
        let parts: [&[u8]; 3] = [self.exchange, self.key.unwrap_or_default(), properties];
        (Layout::new(flags | if self.key.is_none() { TO_QUEUE } else { 0 }, parts.map(<[u8]>::len)), parts)
    }
}

fn flags_of(properties: &[u8]) -> u8 {
    let is_persistent = Property::DeliveryMode.is_in(properties)
        && Property::DeliveryMode.find_in(properties) == Some(PERSISTENT_MODE);
    let is_instructed = Property::Headers.is_in(properties) || Property::Expiration.is_in(properties);
    (if is_persistent { PERSISTENT } else { 0 }) | (if is_instructed { INSTRUCTED } else { 0 })
}

impl Message {
    /// Copies `head` and `body`. The caller has checked the properties.
    #[inline(always)]
    pub(crate) fn copied(head: Head<'_>, body: &[u8]) -> Message {
        let (note, [exchange, key, properties]) = head.pack();
        Message(Compact::joined(note.0, [exchange, key, properties, body]))
    }

    /// Like [`copied`](Message::copied), but a long body is kept and not copied.
    pub(crate) fn owned(head: Head<'_>, body: impl AsRef<[u8]> + Into<Bytes>) -> Message {
        if body.as_ref().len() <= PACKED_BYTES {
            return Message::copied(head, body.as_ref());
        }
        let (note, parts) = head.pack();
        Message(Compact::boxed(note.0, (parts.concat().into(), body.into())))
    }

    /// Like [`owned`](Message::owned), for a long body that the caller keeps on the meter while it lives.
    pub(crate) fn metered(head: Head<'_>, body: Bytes) -> Message {
        let (note, parts) = head.pack();
        Message(Compact::boxed(note.0 | u64::from(METERED), (parts.concat().into(), body)))
    }

    /// The message as it is to be cloned for `copies` queues. If that spares much, its body counts on `meter` once,
    /// until the last clone has gone, and its holders count only their [`own_weight`](Message::own_weight).
    pub(crate) fn shared_by(self, copies: usize, meter: &Arc<Meter>) -> Message {
        let body_bytes = self.body().len();
        if body_bytes <= MIN_METERED_BYTES
            || body_bytes.saturating_mul(copies.saturating_sub(1)) < MIN_SPARED_BYTES
            || self.note().has(METERED)
        {
            return self;
        }
        let body = match self.0.view() {
            View::Boxed((_, body)) => body.clone(),
            _ => Bytes::copy_from_slice(self.body()),
        };
        let mut gauge = Gauge::new(meter);
        gauge.set(body_bytes as u64);
        Message::metered(self.head(), Bytes::from_owner(MeteredBody { body, _gauge: gauge }))
    }

    /// Asks for the start of the memory that it points to, if it has any.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        self.0.prefetch();
    }

    /// Moves the message out, and leaves an empty one.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Message {
        std::mem::replace(self, Message::copied(Head::PLAIN, &[])).by_words()
    }

    /// See [`Compact::by_words`].
    #[inline(always)]
    pub(crate) fn by_words(self) -> Message {
        Message(self.0.by_words())
    }

    /// The same body under another head.
    #[inline]
    pub(crate) fn with_head(&self, head: Head<'_>) -> Message {
        match self.0.view() {
            View::Boxed((_, body)) if self.note().has(METERED) => Message::metered(head, body.clone()),
            View::Boxed((_, body)) => Message::owned(head, body.clone()),
            View::Value(value) => {
                let (note, parts) = head.pack();
                Message(value.with_bytes(note.0, parts))
            }
            _ => Message::copied(head, self.body()),
        }
    }

    /// The payload.
    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        if let Some(body) = self.0.tail() {
            return body;
        }
        if let View::Boxed((_, body)) = self.0.view() { body } else { &[] }
    }

    /// The payload, as `Bytes`. One above 2 KiB is shared and not copied.
    pub fn body_bytes(&self) -> Bytes {
        /// Lends its body.
        struct Owner(Message);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.body()
            }
        }
        match self.0.view() {
            View::Boxed((_, body)) => body.clone(),
            _ if self.body().len() > PACKED_BYTES => Bytes::from_owner(Owner(self.clone())),
            _ => Bytes::copy_from_slice(self.body()),
        }
    }

    /// Like [`from_value`](Message::from_value), for a value that is in an `Arc` already. It allocates nothing.
    #[inline]
    pub fn from_shared_value<T: Any + Send + Sync>(value: Arc<T>) -> Message {
        Message(Compact::value(Head::PLAIN.pack().0.0, value))
    }

    #[inline(always)]
    pub(crate) fn any_value(&self) -> Option<&dyn Any> {
        if let View::Value(value) = self.0.view() { Some(value.get()) } else { None }
    }

    pub(super) fn shared_value(&self) -> Option<SharedValue> {
        if let View::Value(value) = self.0.view() { Some(value.share()) } else { None }
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> Head<'_> {
        let note = self.note();
        let [exchange_end, key_end, end] = note.ends();
        let [exchange, key, properties]: [&[u8]; 3] = match self.0.view() {
            View::Inline(bytes) | View::Joined(bytes) => {
                [&bytes[..exchange_end], &bytes[exchange_end..key_end], &bytes[key_end..end]]
            }
            View::Boxed((head, _)) => [&head[..exchange_end], &head[exchange_end..key_end], &head[key_end..]],
            View::Value(value) => {
                let head = value.bytes();
                [&head[..exchange_end], &head[exchange_end..key_end], &head[key_end..]]
            }
        };
        let properties = match () {
            () if !note.has(BARE) => properties,
            () if note.has(PERSISTENT) => ONLY_PERSISTENT,
            () if note.has(TRANSIENT) => ONLY_TRANSIENT,
            () => NO_PROPERTIES,
        };
        Head { exchange, key: (!note.has(TO_QUEUE)).then_some(key), properties }
    }

    /// Whether the message lies wholly in its 40 bytes, with no allocation.
    #[inline(always)]
    pub(crate) fn is_small(&self) -> bool {
        matches!(self.0.view(), View::Inline(_))
    }

    /// The body, if both messages are small, and have the same head and the same length.
    #[inline(always)]
    pub(crate) fn body_if_like(&self, other: &Message) -> Option<&[u8]> {
        if self.0.is_like(&other.0, other.note().ends()[2]) { self.0.tail() } else { None }
    }

    /// Whether the message is to outlive a restart, when its queue is durable.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.note().has(PERSISTENT)
    }

    /// Whether there are no properties, apart from a delivery mode.
    #[inline]
    pub(crate) fn is_bare(&self) -> bool {
        self.note().has(BARE)
    }

    /// Whether it has headers or an expiration.
    #[inline(always)]
    pub(crate) fn is_instructed(&self) -> bool {
        self.note().has(INSTRUCTED)
    }

    /// Whether it has a routing key of its own.
    #[inline(always)]
    pub(crate) fn has_key(&self) -> bool {
        !self.note().has(TO_QUEUE)
    }

    /// Makes the message persistent, unless it states a delivery mode of its own.
    #[inline(always)]
    pub(crate) fn default_to_persistent(&mut self) {
        if !self.is_bare() {
            self.add_delivery_mode();
        } else if !self.note().has(TRANSIENT) {
            self.0.add_to_note(PERSISTENT);
        }
    }

    fn add_delivery_mode(&mut self) {
        if !Property::DeliveryMode.is_in(self.head().properties) {
            *self =
                self.with_properties(self.properties().with(Property::DeliveryMode, Some(PERSISTENT_MODE)));
        }
    }

    /// Roughly the memory that holding the message takes, its place in a queue included.
    #[inline(always)]
    pub(crate) fn weight(&self) -> usize {
        match self.0.view() {
            View::Inline(_) => 64,
            View::Joined(bytes) => 96 + bytes.len(),
            View::Boxed((head, body)) => 192 + head.len() + body.len(),
            View::Value(value) => 96 + value.size_bytes(),
        }
    }

    /// The part of the [`weight`](Message::weight) that is on the meter by itself.
    #[inline(always)]
    pub(crate) fn metered_bytes(&self) -> usize {
        match self.0.view() {
            View::Boxed((_, body)) if self.note().has(METERED) => body.len(),
            _ => 0,
        }
    }

    /// What a holder of the message has to put on the meter.
    #[inline(always)]
    pub(crate) fn own_weight(&self) -> usize {
        match self.0.view() {
            View::Boxed((head, _)) if self.note().has(METERED) => 192 + head.len(),
            _ => self.weight(),
        }
    }

    /// Whether the body is still its publisher's own buffer or value, so that dropping it may run their code.
    #[inline]
    pub(crate) fn has_foreign_body(&self) -> bool {
        matches!(self.0.view(), View::Boxed(_) | View::Value(_))
    }

    /// A number that the clones of one message share while any lives, and no other has. `None` for a
    /// message too small to share.
    pub(crate) fn identity(&self) -> Option<(usize, u8)> {
        let address = match self.0.view() {
            View::Inline(_) | View::Value(_) => return None,
            View::Joined(bytes) => bytes.as_ptr().addr(),
            View::Boxed(split) => std::ptr::from_ref(split).addr(),
        };
        Some((address, self.note().0 as u8))
    }

    /// How many clones share the message's memory at this moment, itself included.
    #[inline]
    pub(crate) fn holders(&self) -> usize {
        self.0.holders()
    }

    #[inline(always)]
    fn note(&self) -> Layout {
        Layout(self.0.note())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_body_is_on_the_meter_once_and_until_its_last_holder_has_gone() {
        let meter = Meter::new(u64::MAX, || ());
        assert_eq!(Message::copied(Head::PLAIN, &[7; 5000]).shared_by(2, &meter).metered_bytes(), 0);
        let shared = Message::copied(Head::PLAIN, &[7; 5000]).shared_by(100, &meter).shared_by(100, &meter);
        let renamed = shared.with_head(Head { exchange: b"logs", ..Head::PLAIN });
        drop(shared);

        assert_eq!((meter.used(), renamed.body()), (5000, &[7; 5000][..]));
        assert_eq!(renamed.own_weight() + 5000, renamed.weight());
        drop(renamed);
        assert_eq!(meter.used(), 0);
    }

    #[test]
    fn every_layout_gives_back_what_went_in() {
        assert_eq!(size_of::<Message>(), 40);
        let heads = [
            Head::PLAIN,
            Head { properties: ONLY_TRANSIENT, ..Head::PLAIN },
            Head { exchange: b"", key: Some(b""), properties: ONLY_PERSISTENT },
            Head { exchange: b"logs", key: Some(b"a.b"), properties: b"\x90\x00\x01t\x02" },
        ];
        for head in heads {
            for length in (0..40).chain([PACKED_BYTES + 1]) {
                let body = vec![7; length];
                for message in [Message::copied(head, &body), Message::owned(head, body.clone())] {
                    assert_eq!((message.head(), message.body()), (head, &body[..]));
                    assert_eq!(message.is_persistent(), head.key.is_some());
                }
            }
        }
    }
}
