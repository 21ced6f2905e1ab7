//! The form in which ops travel to a cluster's other nodes.
//!
//! Each op is a length (4) and the kind and fields of its [`Record`]. A message that several ops share is there
//! once: the later ones have, in place of an offset, its number among the messages before them.

use ahash::AHashMap;

use super::interface::Op;
use super::record::{self, Content, Enqueue, Link, Record};
use super::streams::Mark;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::message::wire::Cursor;

/// Ops, as they are being encoded.
#[derive(Default)]
pub struct Changes {
    bytes: Vec<u8>,
    /// The number of each shared message, by its identity.
    numbers: AHashMap<(usize, u8), u64>,
    message_count: u64,
    largest_bytes: usize,
}

impl Changes {
    /// Makes room for `bytes` more.
    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    /// Adds `op`, unless it is of a kind that means nothing on another node. The caller keeps `op` for as long as
    /// it adds more, since a message's identity is its own only while it lives.
    pub fn push(&mut self, op: &Op) {
        let names: Option<Vec<u8>>;
        let mut marks = Vec::new();
        let record = match *op {
            Op::Create { scope, durable: true } => Record::Create { scope },
            Op::Drop { scope } => Record::Drop { scope },
            Op::Put { scope, ref key, ref value } => Record::Put { scope, key, value },
            Op::Delete { scope, ref key } => Record::Delete { scope, key },
            Op::DeleteRange { scope, ref first, ref last } => Record::DeleteRange { scope, first, last },
            Op::IndexHeaders { scope, ref headers } => {
                names = headers.as_deref().map(record::encode_names);
                Record::Headers { scope, names: names.as_deref() }
            }
            Op::Enqueue { scope, seq, meta, ref message, durable: true, group } => {
                let (link, content) = (Link { seq, back: 0 }, self.content_of(message));
                Record::Enqueue(Enqueue {
                    scope,
                    link,
                    meta,
                    durable: true,
                    group: group.map(u64::from),
                    content,
                })
            }
            Op::Append { scope, time_us: meta, ref message } => {
                let (link, content) = (Link { seq: 0, back: 0 }, self.content_of(message));
                Record::Append(Enqueue { scope, link, meta, durable: true, group: None, content })
            }
            Op::Trim { scope, start } => {
                start.encode(&mut marks);
                Record::Stream { scope, marks: &marks }
            }
            Op::Remove { scope, first, last } => Record::Remove { scope, first, last },
            Op::Commit { group } => Record::Commit { group: group.get() },
            Op::Create { durable: false, .. }
            | Op::Enqueue { durable: false, .. }
            | Op::Barrier
            | Op::BeginEpoch
            | Op::Reserve { .. }
            | Op::Position(_) => return,
        };
        let start = self.bytes.len() + size_of::<u32>();
        self.bytes.resize(start, 0);
        record.encode_content(&mut self.bytes);
        let length = self.bytes.len() - start;
        self.bytes[start - size_of::<u32>()..start].copy_from_slice(&(length as u32).to_be_bytes());
        self.largest_bytes = self.largest_bytes.max(length);
    }

    fn content_of<'a>(&mut self, message: &'a Message) -> Content<'a> {
        let next = self.message_count;
        let number =
            message.identity().map_or(next, |identity| *self.numbers.entry(identity).or_insert(next));
        self.message_count += u64::from(number == next);
        if number == next { Content::of(message) } else { Content::of(message).shared_from(number) }
    }

    /// Whether no op is in it.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Its size without its largest op. Going by this, a large message stays together with its other copies.
    pub fn bytes_beside_largest(&self) -> usize {
        self.bytes.len() - self.largest_bytes
    }

    /// The encoded ops.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Appends the ops that `bytes` encode to `ops`.
    pub fn decode(bytes: &[u8], ops: &mut Vec<Op>) -> Result<(), Error> {
        let (mut from, mut messages) = (Cursor::new(bytes), Vec::new());
        while !from.is_empty() {
            let record =
                from.long().ok().and_then(|content| Record::decode_content(Cursor::new(content)).ok());
            let op = record.and_then(|record| op_of(record, &mut messages)).ok_or_else(|| {
                Error::new(
                    ErrorKind::Unsupported,
                    "the cluster's log has a change that this Leveret does not know",
                )
            })?;
            ops.push(op);
        }
        Ok(())
    }
}

fn op_of(record: Record<'_>, messages: &mut Vec<Message>) -> Option<Op> {
    Some(match record {
        Record::Create { scope } => Op::Create { scope, durable: true },
        Record::Drop { scope } => Op::Drop { scope },
        Record::Put { scope, key, value } => Op::Put { scope, key: key.into(), value: value.into() },
        Record::Delete { scope, key } => Op::Delete { scope, key: key.into() },
        Record::DeleteRange { scope, first, last } => {
            Op::DeleteRange { scope, first: first.into(), last: last.into() }
        }
        Record::Headers { scope, names } => {
            Op::IndexHeaders { scope, headers: names.map(record::decode_names).transpose().ok()? }
        }
        Record::Enqueue(Enqueue { scope, link, meta, durable, group, content }) => {
            let message = message_of(content, messages)?;
            let group = group.map(TryInto::try_into).transpose().ok()?;
            Op::Enqueue { scope, seq: link.seq, meta, message, durable, group }
        }
        Record::Append(Enqueue { scope, meta, content, .. }) => {
            Op::Append { scope, time_us: meta, message: message_of(content, messages)? }
        }
        Record::Stream { scope, marks } => {
            Op::Trim { scope, start: Mark::decode(&mut Cursor::new(marks)).ok()? }
        }
        Record::Remove { scope, first, last } => Op::Remove { scope, first, last },
        Record::Commit { group } => Op::Commit { group: group.try_into().ok()? },
        _ => return None,
    })
}

/// `messages` are those so far, to which a new one is added.
fn message_of(content: Content<'_>, messages: &mut Vec<Message>) -> Option<Message> {
    match content {
        Content::Shared { offset, .. } => messages.get(usize::try_from(offset).ok()?).cloned(),
        own => Some(messages.push_mut(own.to_message()?).clone()),
    }
}
