//! What a start needs to know of single messages, kept in index files so that it reads no body.
//!
//! Most queues start from their extents alone. A message that waits for a time, or whose queue goes by a
//! header, also has a *row*. Rows are made from the records by each checkpoint, and cost a publish nothing.

use super::extent::{Extent, RowsLocation};
use super::fetch::{Fetcher, Source};
use super::folder::{Failure, NamedFile};
use super::manifest::{FileId, FileKind};
use super::record::{Content, Record};
use crate::error::Error;
use crate::message::Message;
use crate::message::wire::{Cursor, Malformed, put_short};

/// One message, without its body.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// Its seq.
    pub seq: u64,
    /// As given to `Enqueue`.
    pub meta: u64,
    /// The size of its body.
    pub body_bytes: u32,
    /// Each key follows its length, which is 0 for none.
    keys: &'a [u8],
}

impl<'a> Row<'a> {
    /// The message's key for the header at `position` among those that were asked for.
    pub fn key(&self, position: usize) -> Option<&'a [u8]> {
        let mut from = Cursor::new(self.keys);
        std::iter::from_fn(|| from.short().ok()).nth(position).filter(|key| !key.is_empty())
    }
}

/// Makes rows, and reads them back.
#[derive(Default)]
pub(super) struct RowReader {
    /// The index file that was last read.
    open: Option<(FileId, NamedFile)>,
    bytes: Vec<u8>,
}

impl RowReader {
    /// The encoded rows of an extent, from the index file that has them at `at`.
    pub(super) fn load(
        &mut self,
        source: Source<'_>,
        (scope, start): (u64, u64),
        at: RowsLocation,
    ) -> Result<&[u8], Error> {
        let open = match self.open.take() {
            Some(open) if open.0 == at.file => open,
            _ => (at.file, source.files.folder().open(&at.file.name(FileKind::Index), false)?),
        };
        let (_, file) = self.open.insert(open);
        file.read(at.offset, at.bytes as usize, &mut self.bytes)?;
        match Record::decode(source.files.seed(at.file), at.offset, &self.bytes) {
            Ok((Record::Rows { scope: of, start: from, rows }, _)) if (of, from) == (scope, start) => {
                Ok(rows)
            }
            _ => Err(file.damaged(at.offset, "a record does not match its checksum")),
        }
    }

    /// The encoded rows of the durable messages of `extent`, from their records.
    pub(super) fn make(
        &mut self,
        (fetcher, source): (&mut Fetcher, Source<'_>),
        (scope, extent): (u64, &Extent),
        headers: &[String],
    ) -> Result<&[u8], Failure> {
        self.bytes.clear();
        let mut segment = fetcher.open(source, extent.segment())?;
        for (seq, offset) in segment.locate(extent, extent.durable())? {
            let record = segment.record(scope, seq, offset)?;
            let (meta, known_bytes) = (record.meta, record.content.body_bytes());
            self.bytes.push((seq - extent.start()) as u8);
            self.bytes.extend_from_slice(&meta.to_be_bytes());
            let (head, body) = match (record.content, known_bytes) {
                (_, Some(body_bytes)) if headers.is_empty() => {
                    self.bytes.extend_from_slice(&body_bytes.to_be_bytes());
                    continue;
                }
                (Content::Own(head, body), _) => (head, body),
                (Content::Shared { offset, .. }, _) => segment.content(offset)?,
            };
            self.bytes.extend_from_slice(&(body.len() as u32).to_be_bytes());
            let bodiless = Message::copied(head, &[]);
            for name in headers {
                put_short(&mut self.bytes, &bodiless.header_key(name).unwrap_or_default());
            }
        }
        Ok(&self.bytes)
    }
}

/// Hands `visit` those of `rows` that are live in `extent`. Each has `key_count` keys.
pub(super) fn decode(
    rows: &[u8],
    extent: &Extent,
    key_count: usize,
    mut visit: impl FnMut(Row<'_>),
) -> Result<(), Malformed> {
    let (mut from, mut found) = (Cursor::new(rows), 0);
    while !from.is_empty() {
        let (bit, meta, body_bytes) = (u64::from(from.u8()?), from.u64()?, from.u32()?);
        let keys = from.rest();
        (0..key_count).try_for_each(|_| from.short().map(drop))?;
        if extent.live().has(bit) {
            found += 1;
            visit(Row {
                seq: extent.start() + bit,
                meta,
                body_bytes,
                keys: &keys[..keys.len() - from.rest().len()],
            });
        }
    }
    if found == extent.live().count() { Ok(()) } else { Err(Malformed("a message has no row")) }
}
