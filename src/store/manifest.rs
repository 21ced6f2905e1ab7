//! The names of a store's files, and the manifest that says which of them count.
//!
//! Replacing the manifest is the one step by which a file joins or leaves the store.

use std::hash::{BuildHasher, RandomState};

use super::disk::LOCK_FILE;
use super::folder::{Failure, Folder, damaged};
use crate::error::{Error, ErrorKind};
use crate::message::wire::{Cursor, Malformed};

/// The format that is written. Every earlier one is read.
pub(super) const FORMAT: u32 = 2;
pub(super) const MANIFEST: &str = "manifest";
pub(super) const RESERVE: &str = "reserve";
/// Lies in a folder for as long as a salvage is filling it.
pub(super) const UNFINISHED: &str = "unfinished-salvage";
/// A checkpoint has this name until it is whole.
pub(super) const NEXT_CHECKPOINT: &str = "checkpoint.new";
/// The subfolders of a cluster's node: its Raft log, a snapshot that it is receiving, and what it has set aside.
pub const RAFT_FOLDER: &str = "raft";
pub(super) const INCOMING_FOLDER: &str = "incoming";
pub(super) const DAMAGED_FOLDER: &str = "damaged";
const NEXT_MANIFEST: &str = "manifest.new";
const TITLE: &str = "leveret store, format ";
/// Room for four million segments.
pub(super) const MAX_MANIFEST_BYTES: u64 = 64 << 20;
const GENERATION_BITS: u32 = 24;

/// A number, and below it a generation that counts compactions. Ascending ids are the log's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct FileId(pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    Segment,
    Checkpoint,
    /// Rows, written together with the checkpoint of the same id.
    Index,
    /// Messages of one stream. Its id is a later generation of that of the checkpoint that it was written with.
    Stream,
}

impl FileId {
    const FIRST: FileId = FileId(1 << GENERATION_BITS);

    pub(super) fn next_number(self) -> Result<FileId, Error> {
        let next = (self.0 - self.generation()).checked_add(FileId::FIRST.0);
        next.map(FileId)
            .ok_or_else(|| Error::new(ErrorKind::ResourceLimit, "the store has no file numbers left"))
    }

    pub(super) fn next_generation(self) -> Option<FileId> {
        (self.generation() + 1 < FileId::FIRST.0).then(|| FileId(self.0 + 1))
    }

    /// One of `0..count`, which differs between most files that follow one another.
    pub(super) fn spread(self, count: usize) -> usize {
        ((self.0 >> GENERATION_BITS) + self.generation()) as usize % count
    }

    fn generation(self) -> u64 {
        self.0 % FileId::FIRST.0
    }

    pub(super) fn name(self, kind: FileKind) -> String {
        let ending = match kind {
            FileKind::Segment => "log",
            FileKind::Checkpoint => "checkpoint",
            FileKind::Index => "index",
            FileKind::Stream => "stream",
        };
        format!("{:010x}-{:06x}.{ending}", self.0 >> GENERATION_BITS, self.generation())
    }

    pub(super) fn parse(name: &str) -> Option<(FileId, FileKind)> {
        let id = FileId(u64::from_str_radix(&name.get(..17)?.replacen('-', "", 1), 16).ok()?);
        [FileKind::Segment, FileKind::Checkpoint, FileKind::Index, FileKind::Stream]
            .into_iter()
            .find(|&kind| id.name(kind) == name)
            .map(|kind| (id, kind))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ListedFile {
    pub(super) id: FileId,
    /// How much is known to be synced. Only the active segment has more that counts.
    pub(super) bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Manifest {
    /// It changes only together with the checkpoint, which is what the formats differ in.
    pub(super) format: u32,
    pub(super) salt: u64,
    pub(super) checkpoint: Option<ListedFile>,
    /// Ascending, as are the next two.
    pub(super) index_files: Vec<ListedFile>,
    pub(super) stream_files: Vec<ListedFile>,
    pub(super) sealed: Vec<ListedFile>,
    pub(super) active: ListedFile,
}

impl Manifest {
    /// `None` if the folder holds no store and may be given one. Changes nothing.
    pub(super) fn find(folder: &Folder) -> Result<Option<Manifest>, Error> {
        let names = folder.list()?;
        let has_files = names.iter().any(|name| FileId::parse(name).is_some());
        if names.iter().any(|name| name == UNFINISHED) {
            let path = folder.root().display();
            return Err(Error::invalid(format!(
                "the salvage into {path} did not finish: delete it, and salvage again"
            )));
        }
        if names.iter().any(|name| name == MANIFEST) {
            return Manifest::read(folder, has_files).map(Some);
        }
        // What a first start leaves if it is cut short.
        let first = FileId::FIRST.name(FileKind::Segment);
        let harmless = ["lost+found", LOCK_FILE, NEXT_MANIFEST, RAFT_FOLDER, INCOMING_FOLDER, DAMAGED_FOLDER];
        for name in names.iter().filter(|&name| !harmless.contains(&&name[..])) {
            if *name == first && folder.open(name, false)?.size()? == 0 {
                continue;
            }
            if has_files {
                let text = format!("{} is missing", folder.path(MANIFEST).display());
                return Err(Error::new(ErrorKind::Damaged, text));
            }
            return Err(foreign(folder, name));
        }
        Ok(None)
    }

    pub(super) fn create(folder: &Folder) -> Result<Manifest, Error> {
        let manifest = Manifest {
            format: FORMAT,
            index_files: Vec::new(),
            stream_files: Vec::new(),
            salt: RandomState::new().hash_one(std::time::SystemTime::now()),
            checkpoint: None,
            sealed: Vec::new(),
            active: ListedFile { id: FileId::FIRST, bytes: 0 },
        };
        folder.sync_parents()?;
        folder.create(&FileId::FIRST.name(FileKind::Segment))?;
        manifest.install(folder)?;
        Ok(manifest)
    }

    /// Makes this the store's manifest. Unless the failure is fatal, the old one still stands after it.
    pub(super) fn install(&self, folder: &Folder) -> Result<(), Failure> {
        let file = folder.create(NEXT_MANIFEST)?;
        file.write(0, &self.encode())?;
        file.sync()?;
        // The files that it lists must be found by whoever finds it.
        folder.sync_names().map_err(Failure::Fatal)?;
        folder.rename(NEXT_MANIFEST, MANIFEST)?;
        folder.sync_names().map_err(Failure::Fatal)
    }

    /// Deletes the files with a store's names that this does not list.
    pub(super) fn delete_unlisted(&self, folder: &Folder) -> Result<(), Error> {
        for name in folder.list()? {
            let unlisted = FileId::parse(&name).is_some_and(|(id, kind)| !self.lists(id, kind));
            if unlisted || name == NEXT_MANIFEST || name == NEXT_CHECKPOINT {
                folder.discard(&name);
            }
        }
        Ok(())
    }

    pub(super) fn lists(&self, id: FileId, kind: FileKind) -> bool {
        match kind {
            FileKind::Segment => id == self.active.id || self.sealed_bytes(id).is_some(),
            FileKind::Checkpoint => self.checkpoint.is_some_and(|listed| listed.id == id),
            FileKind::Index => self.index_files.binary_search_by_key(&id, |listed| listed.id).is_ok(),
            FileKind::Stream => self.stream_files.binary_search_by_key(&id, |listed| listed.id).is_ok(),
        }
    }

    pub(super) fn sealed_bytes(&self, id: FileId) -> Option<u64> {
        self.sealed.binary_search_by_key(&id, |listed| listed.id).ok().map(|at| self.sealed[at].bytes)
    }

    /// Whether the checkpoint covers a segment or an index file, so that only its messages still matter.
    pub(super) fn is_checkpointed(&self, id: FileId) -> bool {
        self.checkpoint.is_some_and(|checkpoint| id <= checkpoint.id)
    }

    pub(super) fn segments(&self) -> impl Iterator<Item = ListedFile> {
        self.sealed.iter().copied().chain([self.active])
    }

    /// Every file, in the order in which a start reads them.
    pub(super) fn files(&self) -> impl Iterator<Item = (ListedFile, FileKind)> {
        let checkpoint = self.checkpoint.map(|file| (file, FileKind::Checkpoint));
        let index_files = self.index_files.iter().map(|&file| (file, FileKind::Index));
        let stream_files = self.stream_files.iter().map(|&file| (file, FileKind::Stream));
        let segments = self.segments().map(|file| (file, FileKind::Segment));
        checkpoint.into_iter().chain(index_files).chain(stream_files).chain(segments)
    }

    /// The size of every file but the active segment.
    pub(super) fn inactive_bytes(&self) -> u64 {
        self.files().map(|(file, _)| file.bytes).sum::<u64>() - self.active.bytes
    }

    /// Takes out the sealed segments, index files and stream files for which `is_gone` holds.
    pub(super) fn remove_if(&mut self, is_gone: impl Fn(&Manifest, FileId, FileKind) -> bool) {
        let kept = |files: &[ListedFile], kind: FileKind| {
            files.iter().copied().filter(|file| !is_gone(self, file.id, kind)).collect()
        };
        (self.sealed, self.index_files, self.stream_files) = (
            kept(&self.sealed, FileKind::Segment),
            kept(&self.index_files, FileKind::Index),
            kept(&self.stream_files, FileKind::Stream),
        );
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = format!("{TITLE}{}\n", self.format).into_bytes();
        out.extend_from_slice(&self.salt.to_be_bytes());
        let mut side_files = [&self.index_files[..], &self.stream_files].concat();
        side_files.sort_by_key(|file| file.id);
        if self.format > 1 {
            out.extend_from_slice(&(side_files.len() as u64).to_be_bytes());
        }
        let checkpoint = self.checkpoint.unwrap_or(ListedFile { id: FileId(0), bytes: 0 });
        for listed in side_files.into_iter().chain([checkpoint]).chain(self.segments()) {
            out.extend_from_slice(&listed.id.0.to_be_bytes());
            out.extend_from_slice(&listed.bytes.to_be_bytes());
        }
        let checksum = crc32fast::hash(&out);
        out.extend_from_slice(&checksum.to_be_bytes());
        out
    }

    fn read(folder: &Folder, has_files: bool) -> Result<Manifest, Error> {
        let file = folder.open(MANIFEST, false)?;
        let mut bytes: Vec<u8> = Vec::new();
        file.read(0, file.size()?.min(MAX_MANIFEST_BYTES) as usize, &mut bytes)?;
        Manifest::parse(folder, &bytes, has_files)
    }

    /// Reads the manifest of `folder` from `bytes`. `has_files` says whether the folder is known for a store's.
    pub(super) fn parse(folder: &Folder, bytes: &[u8], has_files: bool) -> Result<Manifest, Error> {
        let damaged = |why: &str| damaged(&folder.path(MANIFEST), 0, why);
        let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let format: Option<u32> =
            str::from_utf8(line).ok().and_then(|line| line.strip_prefix(TITLE)?.parse().ok());
        match format {
            Some(format @ 1..=FORMAT) => {
                Manifest::decode(format, bytes, line.len() + 1).map_err(|why| damaged(why.0))
            }
            Some(newer) if newer > FORMAT => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{} holds a store of format {newer}, which is newer than this Leveret's format {FORMAT}",
                    folder.root().display()
                ),
            )),
            _ if has_files => Err(damaged("its first line does not name a format")),
            _ => Err(foreign(folder, MANIFEST)),
        }
    }

    fn decode(format: u32, bytes: &[u8], line_bytes: usize) -> Result<Manifest, Malformed> {
        let mut from = match bytes.split_last_chunk() {
            Some((content, checksum)) if crc32fast::hash(content) == u32::from_be_bytes(*checksum) => {
                Cursor::new(content)
            }
            _ => return Err(Malformed("it does not match its checksum")),
        };
        from.take(line_bytes)?;
        let salt = from.u64()?;
        let side_count = if format > 1 { from.u64()? } else { 0 };
        let mut files = Vec::new();
        while !from.is_empty() {
            files.push(ListedFile { id: FileId(from.u64()?), bytes: from.u64()? });
        }
        let Some((side_files, [checkpoint, sealed @ .., active])) =
            files.split_at_checked(side_count as usize)
        else {
            return Err(Malformed("it lists too few files"));
        };
        let ascends = |files: &[ListedFile]| files.is_sorted_by(|a, b| a.id < b.id);
        if !(ascends(side_files) && ascends(&files[side_files.len() + 1..]) && checkpoint.id < active.id) {
            return Err(Malformed("its files are not in order"));
        }
        let (index_files, stream_files) = side_files.iter().partition(|file| file.id.generation() == 0);
        Ok(Manifest {
            format,
            salt,
            checkpoint: (checkpoint.id.0 != 0).then_some(*checkpoint),
            index_files,
            stream_files,
            sealed: sealed.to_vec(),
            active: *active,
        })
    }
}

fn foreign(folder: &Folder, name: &str) -> Error {
    Error::invalid(format!(
        "{} is neither empty nor a Leveret store: it holds {name:?}",
        folder.root().display()
    ))
}
