//! The records that segments and checkpoints are made of, and their encoding.
//!
//! A record is its length, a checksum, a kind and fields. The checksum starts from a value that depends
//! on the store, the file and the offset, so a record is valid only where it was written.

use super::extent::{Bits, Indexed};
use super::manifest::FileId;
use crate::message::wire::{Cursor, Malformed, put_long, put_short};
use crate::message::{Head, Message, Properties};

/// The length and the checksum.
pub(super) const PREFIX_BYTES: usize = 8;
/// The most that one message, or one key with its value, may weigh.
pub const MAX_OP_BYTES: usize = 1 << 30;
/// The size of a [`Record::Frame`].
pub(super) const HEADER_BYTES: usize = PREFIX_BYTES + 34;
/// How much of a [`Record::Enqueue`] holds its [`Link`].
pub(super) const LINK_BYTES: usize = PREFIX_BYTES + 17;
/// The size of a [`Record::Enqueue`] whose body is shared.
const SHARED_RECORD_BYTES: u32 = LINK_BYTES as u32 + 33;

const FRAME: u8 = 1;
const CREATE: u8 = 2;
const DROP: u8 = 3;
const PUT: u8 = 4;
const DELETE: u8 = 5;
const ENQUEUE: u8 = 6;
const REMOVE: u8 = 7;
const COMMIT: u8 = 8;
const LIVE: u8 = 9;
const PENDING: u8 = 10;
const EXTENT: u8 = 11;
const HEADERS: u8 = 12;
const ROWS: u8 = 13;
const DELETE_RANGE: u8 = 14;
const EPOCH: u8 = 15;
const POSITION: u8 = 16;
const STREAM: u8 = 17;
const STREAM_FILE: u8 = 18;
const BLOCKS: u8 = 19;
const APPEND: u8 = 20;
/// A reader may pass over a kind from here on that it does not know.
const FIRST_OPTIONAL: u8 = 128;

const DURABLE: u8 = 1;
const GROUPED: u8 = 2;
const SHARED: u8 = 4;
const KEYED: u8 = 8;

/// What ties a record to its store and file.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChecksumSeed {
    pub(super) salt: u64,
    pub(super) file: FileId,
}

impl ChecksumSeed {
    fn checksum(self, offset: u64, content: &[u8]) -> u32 {
        let start = self.salt.wrapping_add(self.file.0.wrapping_mul(0x9E37_79B1)).wrapping_add(offset);
        let mut hasher = crc32fast::Hasher::new_with_initial((start ^ start >> 32) as u32);
        hasher.update(content);
        hasher.finalize()
    }
}

/// The lowest id and seq that were never used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct NextIds {
    pub(super) next_id: u64,
    pub(super) next_seq: u64,
}

/// The first record of a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) salt: u64,
    /// Of the frame, with this record and without the padding.
    pub(super) bytes: u64,
    pub(super) next_ids: NextIds,
    /// The store stopped in good order with this frame.
    pub(super) closed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Record<'a> {
    Frame(Header),
    Create {
        scope: u64,
    },
    Drop {
        scope: u64,
    },
    Put {
        scope: u64,
        key: &'a [u8],
        value: &'a [u8],
    },
    Delete {
        scope: u64,
        key: &'a [u8],
    },
    Enqueue(Enqueue<'a>),
    Remove {
        scope: u64,
        first: u64,
        last: u64,
    },
    Commit {
        group: u64,
    },
    /// What format 1 has instead of `Extent`.
    Live {
        scope: u64,
        first: u64,
        bits: Bits,
    },
    Extent {
        scope: u64,
        fields: &'a [u8],
    },
    /// `names` is as [`encode_names`] gives it.
    Headers {
        scope: u64,
        names: Option<&'a [u8]>,
    },
    Rows {
        scope: u64,
        start: u64,
        rows: &'a [u8],
    },
    DeleteRange {
        scope: u64,
        first: &'a [u8],
        last: &'a [u8],
    },
    Pending {
        group: u64,
        scope: u64,
        seq: u64,
    },
    Epoch,
    Position(&'a [u8]),
    /// `marks` begin with the stream's start. If there are more, the last is its end.
    Stream {
        scope: u64,
        marks: &'a [u8],
    },
    StreamFile {
        scope: u64,
        fields: &'a [u8],
    },
    Blocks(&'a [u8]),
    /// A stream's message that has no offset yet. It travels between nodes, and is in no file.
    Append(Enqueue<'a>),
    Optional,
}

/// One message of one scope.
#[derive(Clone, Copy, Debug)]
pub(super) struct Enqueue<'a> {
    pub(super) scope: u64,
    pub(super) link: Link,
    pub(super) meta: u64,
    pub(super) durable: bool,
    pub(super) group: Option<u64>,
    pub(super) content: Content<'a>,
}

/// Following `back` from a record passes every earlier record of its extent that is live. The chain may end there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub(super) seq: u64,
    /// An offset in the same file, or 0 for none.
    pub(super) back: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Content<'a> {
    Own(Head<'a>, &'a [u8]),
    /// The message is in the earlier record at `offset` of the same file, and has this many `bytes`.
    Shared {
        offset: u64,
        bytes: u32,
        /// `None` in a record of format 1.
        body_bytes: Option<u32>,
    },
}

impl<'a> Content<'a> {
    pub(super) fn of(message: &'a Message) -> Content<'a> {
        Content::Own(message.head(), message.body())
    }

    /// The size of a record that holds this message itself.
    pub(super) fn bytes(&self) -> u32 {
        match *self {
            Content::Own(head, body) => {
                let names = 1 + head.exchange.len() + head.key.map_or(0, |key| 1 + key.len());
                (LINK_BYTES + 21 + names + head.properties.len() + body.len()) as u32
            }
            Content::Shared { bytes, .. } => bytes,
        }
    }

    pub(super) fn body_bytes(&self) -> Option<u32> {
        match *self {
            Content::Own(_, body) => Some(body.len() as u32),
            Content::Shared { body_bytes, .. } => body_bytes,
        }
    }

    /// A pointer to this message, as the record at `offset` holds it.
    pub(super) fn shared_from(&self, offset: u64) -> Content<'static> {
        Content::Shared { offset, bytes: self.bytes(), body_bytes: self.body_bytes() }
    }

    /// `None` if the message is elsewhere, or its properties are malformed.
    pub(super) fn to_message(self) -> Option<Message> {
        match self {
            Content::Own(head, body) if Properties::parse(head.properties).is_ok() => {
                Some(Message::copied(head, body))
            }
            _ => None,
        }
    }
}

/// Why some bytes are not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    Broken(&'static str),
    /// The checksum is right, but this version does not know the kind, or one of its flags.
    Unknown(u8),
}

impl From<Malformed> for Unreadable {
    fn from(malformed: Malformed) -> Unreadable {
        Unreadable::Broken(malformed.0)
    }
}

impl<'a> Record<'a> {
    /// Appends the record to `out`, to lie at `offset` of its file.
    pub(super) fn encode(&self, seed: ChecksumSeed, offset: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0; PREFIX_BYTES]);
        self.encode_content(out);
        let (prefix, content) = out[start..].split_at_mut(PREFIX_BYTES);
        prefix[..4].copy_from_slice(&(content.len() as u32).to_be_bytes());
        prefix[4..].copy_from_slice(&seed.checksum(offset, content).to_be_bytes());
    }

    /// Appends the kind and the fields alone.
    pub(super) fn encode_content(&self, out: &mut Vec<u8>) {
        match *self {
            Record::Frame(Header { salt, bytes, next_ids, closed }) => {
                put_fields(out, FRAME, [salt, bytes, next_ids.next_id, next_ids.next_seq]);
                out.push(closed.into());
            }
            Record::Create { scope } => put_fields(out, CREATE, [scope]),
            Record::Drop { scope } => put_fields(out, DROP, [scope]),
            Record::Put { scope, key, value } => {
                put_fields(out, PUT, [scope]);
                put_long(out, key);
                out.extend_from_slice(value);
            }
            Record::Delete { scope, key } => {
                put_fields(out, DELETE, [scope]);
                out.extend_from_slice(key);
            }
            Record::Enqueue(entry) => entry.encode(ENQUEUE, out),
            Record::Append(entry) => entry.encode(APPEND, out),
            Record::Remove { scope, first, last } => put_fields(out, REMOVE, [scope, first, last]),
            Record::Commit { group } => put_fields(out, COMMIT, [group]),
            Record::Live { scope, first, bits: Bits([a, b, c, d]) } => {
                put_fields(out, LIVE, [scope, first, a, b, c, d]);
            }
            Record::Pending { group, scope, seq } => put_fields(out, PENDING, [group, scope, seq]),
            Record::Extent { scope, fields } => {
                put_fields(out, EXTENT, [scope]);
                out.extend_from_slice(fields);
            }
            Record::Headers { scope, names } => {
                put_fields(out, HEADERS, [scope]);
                out.push(names.is_some().into());
                out.extend_from_slice(names.unwrap_or_default());
            }
            Record::Rows { scope, start, rows } => {
                put_fields(out, ROWS, [scope, start]);
                out.extend_from_slice(rows);
            }
            Record::DeleteRange { scope, first, last } => {
                put_fields(out, DELETE_RANGE, [scope]);
                put_long(out, first);
                out.extend_from_slice(last);
            }
            Record::Epoch => out.push(EPOCH),
            Record::Position(position) => {
                out.push(POSITION);
                out.extend_from_slice(position);
            }
            Record::Stream { scope, marks } => {
                put_fields(out, STREAM, [scope]);
                out.extend_from_slice(marks);
            }
            Record::StreamFile { scope, fields } => {
                put_fields(out, STREAM_FILE, [scope]);
                out.extend_from_slice(fields);
            }
            Record::Blocks(blocks) => {
                out.push(BLOCKS);
                out.extend_from_slice(blocks);
            }
            Record::Optional => out.push(FIRST_OPTIONAL),
        }
    }

    /// Reads the record at the front of `bytes`, which lie at `offset` of their file, and its size.
    pub(super) fn decode(
        seed: ChecksumSeed,
        offset: u64,
        bytes: &'a [u8],
    ) -> Result<(Record<'a>, usize), Unreadable> {
        let mut cursor = Cursor::new(bytes);
        let (length, checksum) = (cursor.u32()?, cursor.u32()?);
        let content = cursor.take(length as usize)?;
        if content.is_empty() || seed.checksum(offset, content) != checksum {
            return Err(Unreadable::Broken("a record does not match its checksum"));
        }
        Ok((Record::decode_content(Cursor::new(content))?, PREFIX_BYTES + content.len()))
    }

    /// Like [`decode`](Record::decode), for a record whose checksum was found right before.
    pub(super) fn decode_checked(bytes: &'a [u8]) -> Option<(Record<'a>, usize)> {
        let size = peek_size(bytes)?;
        Some((Record::decode_content(Cursor::new(bytes.get(PREFIX_BYTES..size)?)).ok()?, size))
    }

    pub(super) fn decode_content(mut from: Cursor<'a>) -> Result<Record<'a>, Unreadable> {
        Ok(match from.u8()? {
            FRAME => Record::Frame(Header {
                salt: from.u64()?,
                bytes: from.u64()?,
                next_ids: NextIds { next_id: from.u64()?, next_seq: from.u64()? },
                closed: from.u8()? & 1 != 0,
            }),
            CREATE => Record::Create { scope: from.u64()? },
            DROP => Record::Drop { scope: from.u64()? },
            PUT => Record::Put { scope: from.u64()?, key: from.long()?, value: from.rest() },
            DELETE => Record::Delete { scope: from.u64()?, key: from.rest() },
            ENQUEUE => Record::Enqueue(Enqueue::decode(from)?),
            REMOVE => Record::Remove { scope: from.u64()?, first: from.u64()?, last: from.u64()? },
            COMMIT => Record::Commit { group: from.u64()? },
            LIVE => Record::Live {
                scope: from.u64()?,
                first: from.u64()?,
                bits: Bits([from.u64()?, from.u64()?, from.u64()?, from.u64()?]),
            },
            PENDING => Record::Pending { group: from.u64()?, scope: from.u64()?, seq: from.u64()? },
            EXTENT => Record::Extent { scope: from.u64()?, fields: from.rest() },
            HEADERS => Record::Headers { scope: from.u64()?, names: (from.u8()? != 0).then(|| from.rest()) },
            ROWS => Record::Rows { scope: from.u64()?, start: from.u64()?, rows: from.rest() },
            DELETE_RANGE => {
                Record::DeleteRange { scope: from.u64()?, first: from.long()?, last: from.rest() }
            }
            EPOCH => Record::Epoch,
            POSITION => Record::Position(from.rest()),
            STREAM => Record::Stream { scope: from.u64()?, marks: from.rest() },
            STREAM_FILE => Record::StreamFile { scope: from.u64()?, fields: from.rest() },
            BLOCKS => Record::Blocks(from.rest()),
            APPEND => Record::Append(Enqueue::decode(from)?),
            FIRST_OPTIONAL.. => Record::Optional,
            unknown => return Err(Unreadable::Unknown(unknown)),
        })
    }
}

impl<'a> Enqueue<'a> {
    /// What the index keeps of this record, which lies at `offset` of `segment`.
    pub(super) fn indexed(&self, segment: FileId, offset: u64) -> Indexed {
        let is_shared = matches!(self.content, Content::Shared { .. });
        Indexed {
            seq: self.link.seq,
            segment,
            offset,
            record_bytes: if is_shared { SHARED_RECORD_BYTES } else { self.content.bytes() },
            body_bytes: self.content.body_bytes(),
            is_durable: self.durable,
            is_shared,
            meta: self.meta,
        }
    }

    fn encode(&self, kind: u8, out: &mut Vec<u8>) {
        put_fields(out, kind, [self.link.seq, self.link.back, self.scope, self.meta]);
        let layout = match self.content {
            Content::Own(Head { key: Some(_), .. }, _) => KEYED,
            Content::Own(..) => 0,
            Content::Shared { .. } => SHARED,
        };
        out.push(layout | if self.durable { DURABLE } else { 0 } | self.group.map_or(0, |_| GROUPED));
        if let Some(group) = self.group {
            out.extend_from_slice(&group.to_be_bytes());
        }
        match self.content {
            Content::Own(head, body) => {
                put_short(out, head.exchange);
                if let Some(key) = head.key {
                    put_short(out, key);
                }
                put_long(out, head.properties);
                reserve_for_body(out, body.len());
                out.extend_from_slice(body);
            }
            Content::Shared { offset, bytes, body_bytes } => {
                out.extend_from_slice(&offset.to_be_bytes());
                out.extend_from_slice(&bytes.to_be_bytes());
                out.extend(body_bytes.into_iter().flat_map(u32::to_be_bytes));
            }
        }
    }

    fn decode(mut from: Cursor<'a>) -> Result<Enqueue<'a>, Unreadable> {
        let link = Link { seq: from.u64()?, back: from.u64()? };
        let (scope, meta, flags) = (from.u64()?, from.u64()?, from.u8()?);
        if flags & !(DURABLE | GROUPED | SHARED | KEYED) != 0 {
            return Err(Unreadable::Unknown(ENQUEUE));
        }
        let group = (flags & GROUPED != 0).then(|| from.u64()).transpose()?;
        let content = if flags & SHARED != 0 {
            Content::Shared { offset: from.u64()?, bytes: from.u32()?, body_bytes: from.u32().ok() }
        } else {
            let exchange = from.short()?;
            let key = (flags & KEYED != 0).then(|| from.short()).transpose()?;
            Content::Own(Head { exchange, key, properties: from.long()? }, from.rest())
        };
        Ok(Enqueue { scope, link, meta, durable: flags & DURABLE != 0, group, content })
    }
}

/// Makes room for a large body and for what usually follows it in its frame. Left to itself, `out` would grow to fit
/// the body exactly, and then double for the next few bytes.
#[inline]
fn reserve_for_body(out: &mut Vec<u8>, body_bytes: usize) {
    const LARGE_BYTES: usize = 1 << 20;
    const FOLLOWING_BYTES: usize = 256 << 10;
    if body_bytes >= LARGE_BYTES && out.capacity() - out.len() < body_bytes + FOLLOWING_BYTES {
        out.reserve_exact(body_bytes + FOLLOWING_BYTES.max(out.len() / 4));
    }
}

/// The names of a Headers record, each after its length.
pub(super) fn encode_names(headers: &[String]) -> Vec<u8> {
    let mut out = Vec::new();
    headers.iter().for_each(|name| put_long(&mut out, name.as_bytes()));
    out
}

pub(super) fn decode_names(names: &[u8]) -> Result<Vec<String>, Malformed> {
    let (mut from, mut headers) = (Cursor::new(names), Vec::new());
    while !from.is_empty() {
        headers.push(String::from_utf8_lossy(from.long()?).into_owned());
    }
    Ok(headers)
}

/// The size that the record at the front of `bytes` claims. Not yet checked.
pub(super) fn peek_size(bytes: &[u8]) -> Option<usize> {
    Some(PREFIX_BYTES + Cursor::new(bytes).u32().ok()? as usize)
}

/// Whether the front of `bytes` claims a kind that this version knows. Not yet checked.
pub(super) fn peek_known(bytes: &[u8]) -> bool {
    matches!(bytes.get(PREFIX_BYTES), Some(FRAME..=BLOCKS))
}

/// The link that the record at the front of `bytes` claims. Not yet checked.
pub(super) fn peek_link(bytes: &[u8]) -> Option<Link> {
    let mut from = Cursor::new(bytes.get(PREFIX_BYTES..)?);
    (from.u8() == Ok(ENQUEUE)).then_some(Link { seq: from.u64().ok()?, back: from.u64().ok()? })
}

/// The salt that the frame header at the front of `bytes` claims. Not yet checked.
pub(super) fn peek_salt(bytes: &[u8]) -> Option<u64> {
    let mut from = Cursor::new(bytes.get(PREFIX_BYTES..)?);
    (from.u8() == Ok(FRAME)).then_some(from.u64().ok()?)
}

#[inline]
fn put_fields<const N: usize>(out: &mut Vec<u8>, kind: u8, fields: [u64; N]) {
    out.push(kind);
    out.extend_from_slice(fields.map(u64::to_be_bytes).as_flattened());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_with_an_unknown_flag_is_the_work_of_a_newer_version() {
        let (message, link) = (Message::from("packed"), Link { seq: 1, back: 0 });
        let mut content = Vec::new();
        Enqueue { scope: 1, link, meta: 0, durable: true, group: None, content: Content::of(&message) }
            .encode(ENQUEUE, &mut content);
        assert!(Record::decode_content(Cursor::new(&content)).is_ok());

        content[33] |= 16;

        assert_eq!(Record::decode_content(Cursor::new(&content)).err(), Some(Unreadable::Unknown(ENQUEUE)));
    }
}
