//! Reads a file frame by frame, and finds how far a stretch that is not a whole frame reaches.

use super::files::Lease;
use super::folder::{Failure, NamedFile};
use super::frame::SECTOR_BYTES;
use super::manifest::{FileKind, ListedFile};
use super::record::{self, ChecksumSeed, HEADER_BYTES, Header, Record, Unreadable};
use crate::error::{Error, ErrorKind};

/// How much is read at once, unless one frame is longer.
const READ_BYTES: u64 = 1 << 18;

/// The records of a frame that is known to be whole, each with its offset.
pub(super) struct Records<'a> {
    offset: u64,
    rest: &'a [u8],
}

impl<'a> Iterator for Records<'a> {
    type Item = (u64, Record<'a>);

    fn next(&mut self) -> Option<(u64, Record<'a>)> {
        let (offset, (record, size)) = (self.offset, Record::decode_checked(self.rest)?);
        (self.offset, self.rest) = (offset + size as u64, &self.rest[size..]);
        Some((offset, record))
    }
}

/// Hands `visit` the records of a file that is no longer written, for as long as it returns true. Any frame
/// that is not whole is damage.
pub(super) fn records(
    files: &Lease,
    listed: ListedFile,
    kind: FileKind,
    mut visit: impl FnMut(Record<'_>) -> Result<bool, Failure>,
) -> Result<(), Failure> {
    let file = open_whole(files, listed, kind)?;
    let mut scanner = Scanner::new(&file, files.seed(listed.id), listed.bytes, false);
    let mut visit_frame = |scanned: Scanned<'_>| match scanned {
        Scanned::Whole { records, .. } => records
            .map(|(_, record)| visit(record))
            .find(|went| !matches!(went, Ok(true)))
            .unwrap_or(Ok(true)),
        Scanned::Broken(gap) => Err(file.damaged(gap.offset, gap.why).into()),
    };
    while scanner.step(&mut visit_frame)?.transpose()? == Some(true) {}
    Ok(())
}

/// The records of the frame in `bytes`, which lies at `start` of its file. Each is checked as it is taken, and an
/// error is the offset of the damage and what is wrong.
pub(super) fn frame(
    seed: ChecksumSeed,
    start: u64,
    bytes: &[u8],
) -> impl Iterator<Item = Result<Record<'_>, (u64, &'static str)>> {
    let (mut at, mut used) = (0, HEADER_BYTES);
    std::iter::from_fn(move || {
        let (offset, rest) = (start + at as u64, bytes.get(at..).filter(|_| at < used)?);
        let Ok((record, size)) = Record::decode(seed, offset, rest) else {
            used = 0;
            return Some(Err((offset, "a record does not match its checksum")));
        };
        if let Record::Frame(header) = record {
            used = header.bytes as usize;
        }
        at += size;
        Some(Ok(record))
    })
}

/// Opens a file, and checks that it is as long as the manifest says.
pub(super) fn open_whole(files: &Lease, listed: ListedFile, kind: FileKind) -> Result<NamedFile, Failure> {
    let file = files.folder().open(&listed.id.name(kind), false)?;
    let size = file.size()?;
    if size < listed.bytes { Err(cut_short(&file, size, listed).into()) } else { Ok(file) }
}

pub(super) fn cut_short(file: &NamedFile, size: u64, listed: ListedFile) -> Error {
    file.damaged(size, &format!("it ends there, but {} bytes were synced", listed.bytes))
}

pub(super) enum Scanned<'a> {
    Whole { header: Header, records: Records<'a> },
    Broken(Gap),
}

/// From a frame that does not check out to the next frame header, or to the end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gap {
    pub(super) start: u64,
    pub(super) end: u64,
    /// Of the first thing that is wrong.
    pub(super) offset: u64,
    pub(super) why: &'static str,
}

pub(super) struct Scanner<'f> {
    window: Window<'f>,
    seed: ChecksumSeed,
    position: u64,
}

/// The part of a file that was last read.
struct Window<'f> {
    file: &'f NamedFile,
    end: u64,
    start: u64,
    bytes: Vec<u8>,
    /// A sector that the device cannot read is taken as garbage, and not as an error.
    skips_bad_sectors: bool,
}

impl Window<'_> {
    /// Up to `bytes` from `offset`: fewer only at the end.
    fn get(&mut self, offset: u64, bytes: u64) -> Result<&[u8], Error> {
        let left = self.end.saturating_sub(offset);
        let bytes = bytes.min(left);
        if offset < self.start || offset + bytes > self.start + self.bytes.len() as u64 {
            self.start = offset;
            match self.file.read(offset, bytes.max(READ_BYTES).min(left) as usize, &mut self.bytes) {
                Err(_) if self.skips_bad_sectors => self.read_by_sector(),
                other => other?,
            }
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..bytes as usize])
    }

    fn read_by_sector(&mut self) {
        let mut one = Vec::new();
        for (number, sector) in self.bytes.chunks_mut(SECTOR_BYTES as usize).enumerate() {
            match self.file.read(self.start + number as u64 * SECTOR_BYTES, sector.len(), &mut one) {
                Ok(()) => sector.copy_from_slice(&one),
                Err(_) => sector.fill(u8::MAX),
            }
        }
    }
}

impl<'f> Scanner<'f> {
    /// Scans the first `end` bytes of `file`, which has that many.
    pub(super) fn new(
        file: &'f NamedFile,
        seed: ChecksumSeed,
        end: u64,
        skips_bad_sectors: bool,
    ) -> Scanner<'f> {
        Scanner {
            window: Window { file, end, start: 0, bytes: Vec::new(), skips_bad_sectors },
            seed,
            position: 0,
        }
    }

    /// Where the next frame starts.
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// Hands the next frame, or gap, to `visit`. `None` at the end.
    pub(super) fn step<T>(&mut self, visit: impl FnOnce(Scanned<'_>) -> T) -> Result<Option<T>, Error> {
        let (start, file) = (self.position, self.window.file);
        if start >= self.window.end {
            return Ok(None);
        }
        let (offset, why) = match self.header_at(start)? {
            None => (start, "a frame header does not match its checksum"),
            Some(header) if header.bytes > self.window.end - start => (start, "a frame is cut short"),
            Some(header) => {
                let padded = header.bytes.next_multiple_of(SECTOR_BYTES);
                match split(self.seed, start, header.bytes as usize, self.window.get(start, padded)?) {
                    Ok(records) => {
                        self.position += padded;
                        return Ok(Some(visit(Scanned::Whole { header, records })));
                    }
                    Err((offset, Unreadable::Broken(why))) => (offset, why),
                    Err((offset, Unreadable::Unknown(kind))) => return Err(too_new(file, offset, kind)),
                }
            }
        };
        let mut end = start + SECTOR_BYTES;
        while end < self.window.end && self.header_at(end)?.is_none() {
            end += SECTOR_BYTES;
        }
        self.position = end.min(self.window.end);
        Ok(Some(visit(Scanned::Broken(Gap { start, end: self.position, offset, why }))))
    }

    /// The records of a gap that are still whole.
    pub(super) fn intact_records(&mut self, gap: Gap) -> Result<Vec<(u64, Record<'_>)>, Error> {
        let bytes = self.window.get(gap.start, gap.end - gap.start)?;
        let (mut records, mut at) = (Vec::new(), 0);
        while at < bytes.len() {
            let offset = gap.start + at as u64;
            match record::peek_known(&bytes[at..]).then(|| Record::decode(self.seed, offset, &bytes[at..])) {
                Some(Ok((record, size))) => {
                    records.push((offset, record));
                    at += size;
                }
                _ => at += 1,
            }
        }
        Ok(records)
    }

    fn header_at(&mut self, offset: u64) -> Result<Option<Header>, Error> {
        let seed = self.seed;
        Ok(match Record::decode(seed, offset, self.window.get(offset, HEADER_BYTES as u64)?) {
            Ok((Record::Frame(header), _)) => {
                Some(header).filter(|header| header.salt == seed.salt && header.bytes >= HEADER_BYTES as u64)
            }
            _ => None,
        })
    }
}

/// The records after the header of a frame at `start`, which has `used` bytes before its padding.
fn split(
    seed: ChecksumSeed,
    start: u64,
    used: usize,
    frame: &[u8],
) -> Result<Records<'_>, (u64, Unreadable)> {
    let mut at = HEADER_BYTES;
    while at < used {
        let offset = start + at as u64;
        at += Record::decode(seed, offset, &frame[at..used]).map_err(|why| (offset, why))?.1;
    }
    if !(frame.len() as u64).is_multiple_of(SECTOR_BYTES) {
        return Err((start + frame.len() as u64, Unreadable::Broken("a frame is cut short")));
    }
    if frame[used..].iter().fold(0, |all, byte| all | byte) != 0 {
        return Err((start + used as u64, Unreadable::Broken("the padding of a frame is not zero")));
    }
    Ok(Records { offset: start + HEADER_BYTES as u64, rest: &frame[HEADER_BYTES..used] })
}

fn too_new(file: &NamedFile, offset: u64, kind: u8) -> Error {
    let path = file.path().display();
    Error::new(
        ErrorKind::Unsupported,
        format!(
            "{path} was written by a newer Leveret: this one cannot read the record of kind {kind} at offset {offset}"
        ),
    )
}
