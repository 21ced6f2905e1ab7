//! Copies a running store as one stream of bytes, for a backup or for another node.
//!
//! The stream is the manifest after its length (4), and then each file that the manifest lists, at its listed length.

use std::collections::VecDeque;
use std::sync::Arc;

use super::disk::Disk;
use super::files::{Lease, Pin};
use super::folder::{Folder, FolderLock, NamedFile};
use super::log::Log;
use super::manifest::{FileKind, ListedFile, MAX_MANIFEST_BYTES, Manifest};
use super::reads::closed;
use super::scan;
use crate::error::{Error, ErrorKind};
use crate::message::wire::put_long;

/// The most that one piece of an [`Export`] holds, the manifest apart.
const PIECE_BYTES: u64 = 1 << 20;

/// The reading end of a copy: the files of a store at one moment, of which it has one open at a time.
pub struct Export {
    folder: Folder,
    manifest: Option<Vec<u8>>,
    /// The files that are not read to their ends, with their lengths. The store keeps them until they are.
    unread: VecDeque<(Pin, u64)>,
    /// The first of those, and how much of it is read.
    open: Option<NamedFile>,
    offset: u64,
}

/// The writing end of a copy. The folder holds no store until [`finish`](Import::finish) has succeeded.
pub struct Import {
    folder: Folder,
    /// The start of the stream, until the manifest in it is whole.
    head: Vec<u8>,
    files: Option<Lease>,
    /// The files that are not whole yet.
    missing: VecDeque<(ListedFile, FileKind)>,
    /// The first of those, and how much of it is written.
    open: Option<(NamedFile, u64)>,
    _lock: FolderLock,
}

impl Export {
    /// A copy of what `log` has synced.
    pub(super) fn new(log: &mut Log) -> Export {
        let listed = Manifest { active: log.active(), ..log.manifest().clone() };
        let unread = listed.files().map(|(file, kind)| (log.pin(file.id.name(kind)), file.bytes)).collect();
        let mut manifest = Vec::new();
        put_long(&mut manifest, &listed.encode());
        let folder = log.lease().folder().clone();
        Export { folder, manifest: Some(manifest), unread, open: None, offset: 0 }
    }

    /// Reads the next piece, which may block. `None` at the end.
    pub fn next_piece(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if let Some(manifest) = self.manifest.take() {
            return Ok(Some(manifest));
        }
        while self.unread.pop_front_if(|(_, bytes)| *bytes == self.offset).is_some() {
            (self.open, self.offset) = (None, 0);
        }
        let Some((pin, bytes)) = self.unread.front() else { return Ok(None) };
        let file = match &mut self.open {
            Some(file) => file,
            None => {
                let opened = self.folder.open(&pin.name, false);
                if !pin.holds() {
                    return Err(closed());
                }
                self.open.insert(opened?)
            }
        };
        let mut piece = Vec::new();
        file.read(self.offset, (bytes - self.offset).min(PIECE_BYTES) as usize, &mut piece)?;
        self.offset += piece.len() as u64;
        Ok(Some(piece))
    }
}

impl Import {
    /// Begins a copy into a folder that must be empty.
    pub fn new(disk: Arc<dyn Disk>) -> Result<Import, Error> {
        Import::into_folder(Folder::new(disk))
    }

    pub(super) fn into_folder(folder: Folder) -> Result<Import, Error> {
        let lock = folder.lock()?;
        folder.check_is_empty()?;
        Ok(Import {
            folder,
            head: Vec::new(),
            files: None,
            missing: VecDeque::new(),
            open: None,
            _lock: lock,
        })
    }

    /// Takes the next bytes of the stream, however it was cut. Each file is synced and checked as it ends.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if let Some(files) = self.files.clone() {
            return self.write_files(&files, bytes);
        }
        self.head.extend_from_slice(bytes);
        let Some((length, rest)) = self.head.split_first_chunk() else { return Ok(()) };
        let length = u32::from_be_bytes(*length);
        if u64::from(length) > MAX_MANIFEST_BYTES {
            return Err(self.unusable("does not start with a manifest"));
        }
        let Some((manifest, rest)) = rest.split_at_checked(length as usize) else { return Ok(()) };
        let files = Lease::new(self.folder.clone(), Manifest::parse(&self.folder, manifest, true)?);
        let rest = rest.to_vec();
        (self.head, self.missing) = (Vec::new(), files.manifest().files().collect());
        self.files = Some(files);
        self.write(&rest)
    }

    fn write_files(&mut self, files: &Lease, mut bytes: &[u8]) -> Result<(), Error> {
        while let Some(&(listed, kind)) = self.missing.front() {
            let (file, written) = match &mut self.open {
                Some(open) => open,
                None => self.open.insert((self.folder.create(&listed.id.name(kind))?, 0)),
            };
            let (own, rest) = bytes.split_at((listed.bytes - *written).min(bytes.len() as u64) as usize);
            file.write(*written, own)?;
            (*written, bytes) = (*written + own.len() as u64, rest);
            if *written < listed.bytes {
                return Ok(());
            }
            file.sync()?;
            scan::records(files, listed, kind, |_| Ok(true))?;
            self.open = None;
            self.missing.pop_front();
        }
        if bytes.is_empty() { Ok(()) } else { Err(self.unusable("goes on past its last file")) }
    }

    /// Makes the folder a store, if the stream was whole.
    pub fn finish(self) -> Result<(), Error> {
        let files = self.files.as_ref().filter(|_| self.missing.is_empty());
        let files = files.ok_or_else(|| self.unusable("was cut short"))?;
        self.folder.sync_parents()?;
        Ok(files.manifest().install(&self.folder)?)
    }

    fn unusable(&self, why: &str) -> Error {
        Error::new(ErrorKind::Damaged, format!("the copy into {} {why}", self.folder.root().display()))
    }
}
