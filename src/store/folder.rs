//! A [`Disk`] whose errors name the file, and say whether it is safe to try again.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::{Disk, DiskFile};
use crate::error::{Error, ErrorKind};

/// A failed operation.
#[derive(Clone, Debug)]
pub(super) enum Failure {
    /// There was no room. It may be tried again from its beginning.
    Full(Error),
    /// The cause may pass, as a lack of descriptors does, and nothing on disk is in doubt. It may be tried again.
    Transient(Error),
    /// A read failed. That may pass too, but if it lasts the file is as good as damaged.
    Unreadable(Error),
    /// Data is damaged, or it is unknown what the disk holds.
    Fatal(Error),
}

/// What a failed operation may have done to the disk.
#[derive(Clone, Copy)]
enum Effect {
    /// Nothing that the store relies on: it opens, lists, reads or makes a new file.
    None,
    /// It may have written part of its bytes, which can be written again.
    Partial,
    /// Anything. After a failed sync the system may have dropped the data, and will not say so twice.
    Unknown,
}

impl Failure {
    fn of(attempt: String, effect: Effect, cause: &io::Error) -> Failure {
        use io::ErrorKind::{OutOfMemory, QuotaExceeded, ResourceBusy, StorageFull, WouldBlock};
        let error = Error::io(attempt, cause);
        match (cause.kind(), effect) {
            (StorageFull | QuotaExceeded, _) => Failure::Full(error),
            (_, Effect::None) | (OutOfMemory | ResourceBusy | WouldBlock, Effect::Partial) => {
                Failure::Transient(error)
            }
            _ => Failure::Fatal(error),
        }
    }
}

/// For the errors of reading, where all but a failed system call is damage.
impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        if error.kind() == ErrorKind::Io { Failure::Unreadable(error) } else { Failure::Fatal(error) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let (Failure::Full(error)
        | Failure::Transient(error)
        | Failure::Unreadable(error)
        | Failure::Fatal(error)) = failure;
        error
    }
}

/// The store's folder.
#[derive(Clone)]
pub(super) struct Folder {
    disk: Arc<dyn Disk>,
}

/// Keeps other users out of a folder until it is dropped.
pub(super) struct FolderLock(Vec<Box<dyn Send>>);

impl Folder {
    pub(super) fn new(disk: Arc<dyn Disk>) -> Folder {
        Folder { disk }
    }

    /// Locks the folder on this host, which adds no file to it.
    pub(super) fn lock(&self) -> Result<FolderLock, Error> {
        Ok(FolderLock(vec![self.disk.lock().map_err(|cause| self.lock_error(&cause))?]))
    }

    /// Extends `lock` to the other hosts that mount the folder.
    pub(super) fn lock_across_hosts(&self, lock: &mut FolderLock, writable: bool) -> Result<(), Error> {
        lock.0.push(self.disk.lock_across_hosts(writable).map_err(|cause| self.lock_error(&cause))?);
        Ok(())
    }

    fn lock_error(&self, cause: &io::Error) -> Error {
        let path = self.root().display();
        match cause.kind() {
            io::ErrorKind::WouldBlock => {
                Error::new(ErrorKind::Locked, format!("{path} is locked: it is in use by another Leveret"))
            }
            _ => Error::io(format_args!("cannot lock {path}"), cause),
        }
    }

    /// A volume that does not tell is taken to have room without end.
    pub(super) fn free_bytes(&self) -> u64 {
        let volume = self.disk.volume().ok().filter(|volume| volume.total_bytes > 0);
        volume.map_or(u64::MAX, |volume| volume.free_bytes)
    }

    pub(super) fn root(&self) -> &Path {
        self.disk.path()
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.disk.path().join(name)
    }

    /// The folder `name` inside this one, which is made if it is missing.
    #[cfg(feature = "cluster")]
    pub(super) fn subfolder(&self, name: &str) -> Result<Folder, Error> {
        let disk =
            self.disk.subfolder(name).map_err(|cause| self.failure("create", name, Effect::None, &cause))?;
        Ok(Folder::new(disk))
    }

    /// The names in the folder, in ascending order.
    pub(super) fn list(&self) -> Result<Vec<String>, Error> {
        let mut names = self.disk.list().map_err(|cause| self.failure("list", "", Effect::None, &cause))?;
        names.sort_unstable();
        Ok(names)
    }

    /// Refuses a folder that holds anything.
    pub(super) fn check_is_empty(&self) -> Result<(), Error> {
        match self.list()?.iter().all(|name| name == "lost+found") {
            true => Ok(()),
            false => Err(Error::invalid(format!("{} is not empty", self.root().display()))),
        }
    }

    pub(super) fn open(&self, name: &str, writable: bool) -> Result<NamedFile, Failure> {
        match self.disk.open(name, writable) {
            Ok(file) => Ok(NamedFile { file, path: self.path(name) }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(Error::new(ErrorKind::Damaged, format!("{} is missing", self.path(name).display()))
                    .into())
            }
            Err(cause) => Err(self.failure("open", name, Effect::None, &cause)),
        }
    }

    pub(super) fn create(&self, name: &str) -> Result<NamedFile, Failure> {
        let file =
            self.disk.create(name).map_err(|cause| self.failure("create", name, Effect::None, &cause))?;
        Ok(NamedFile { file, path: self.path(name) })
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> Result<(), Failure> {
        self.disk.rename(from, to).map_err(|cause| self.failure("replace", to, Effect::Unknown, &cause))
    }

    /// Deletes a file that nothing refers to. If that fails, the next start tries again.
    pub(super) fn discard(&self, name: &str) {
        match self.disk.remove(name) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot delete {}: {cause}", self.path(name).display());
            }
            _ => {}
        }
    }

    /// A failure is fatal whatever its cause, as it leaves unknown which names are durable.
    #[track_caller]
    pub(super) fn sync_names(&self) -> Result<(), Error> {
        Ok(self.disk.sync_names().map_err(|cause| self.failure("sync", "", Effect::Unknown, &cause))?)
    }

    #[track_caller]
    pub(super) fn sync_parents(&self) -> Result<(), Error> {
        Ok(self.disk.sync_parents().map_err(|cause| self.failure("sync", "..", Effect::Unknown, &cause))?)
    }

    fn failure(&self, verb: &str, name: &str, effect: Effect, cause: &io::Error) -> Failure {
        Failure::of(format!("cannot {verb} {}", self.path(name).display()), effect, cause)
    }
}

/// An open file that knows its path, for messages.
pub(super) struct NamedFile {
    file: Box<dyn DiskFile>,
    path: PathBuf,
}

impl NamedFile {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn size(&self) -> Result<u64, Error> {
        Ok(self.file.size().map_err(|cause| self.failure("measure", Effect::None, &cause))?)
    }

    /// Replaces the contents of `into` with `bytes` from `offset`.
    pub(super) fn read(&self, offset: u64, bytes: usize, into: &mut Vec<u8>) -> Result<(), Error> {
        into.resize(bytes, 0);
        self.file.read(offset, into).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged(offset, "the file ends too soon"),
            _ => self.failure(&format!("read offset {offset} of"), Effect::None, &cause).into(),
        })
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Failure> {
        self.file.write(offset, bytes).map_err(|cause| self.failure("write", Effect::Partial, &cause))
    }

    pub(super) fn truncate(&self, bytes: u64) -> Result<(), Failure> {
        self.file.truncate(bytes).map_err(|cause| self.failure("truncate", Effect::Partial, &cause))
    }

    pub(super) fn allocate(&self, bytes: u64) -> Result<(), Failure> {
        self.file.allocate(bytes).map_err(|cause| self.failure("allocate", Effect::None, &cause))
    }

    pub(super) fn evict(&self, offset: u64) {
        self.file.evict(offset);
    }

    #[track_caller]
    pub(super) fn sync(&self) -> Result<(), Failure> {
        self.file.sync().map_err(|cause| self.failure("sync", Effect::Unknown, &cause))
    }

    pub(super) fn damaged(&self, offset: u64, why: &str) -> Error {
        damaged(&self.path, offset, why)
    }

    fn failure(&self, verb: &str, effect: Effect, cause: &io::Error) -> Failure {
        Failure::of(format!("cannot {verb} {}", self.path.display()), effect, cause)
    }
}

pub(super) fn damaged(path: &Path, offset: u64, why: &str) -> Error {
    Error::new(ErrorKind::Damaged, format!("{} is damaged at offset {offset}: {why}", path.display()))
}
