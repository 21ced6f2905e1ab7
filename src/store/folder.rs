//! A locked [`Disk`] whose errors name the file, and tell a full volume from any other failure.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::disk::{Disk, DiskFile};
use crate::error::{Error, ErrorKind};

/// A failed operation.
#[derive(Clone, Debug)]
pub(super) enum Failure {
    /// There was no room. It may be tried again from its beginning.
    Full(Error),
    Fatal(Error),
}

impl Failure {
    fn of(attempt: String, cause: &io::Error) -> Failure {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Failure::Full(Error::io(attempt, cause))
            }
            _ => Failure::Fatal(Error::io(attempt, cause)),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Fatal(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let (Failure::Full(error) | Failure::Fatal(error)) = failure;
        error
    }
}

pub(super) struct Folder {
    pub(super) disk: Arc<dyn Disk>,
    _claim: Box<dyn Send>,
}

impl Folder {
    pub(super) fn lock(disk: Arc<dyn Disk>) -> Result<Folder, Error> {
        match disk.lock() {
            Ok(claim) => Ok(Folder { disk, _claim: claim }),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Err(Error::new(
                ErrorKind::Locked,
                format!("{} is locked: it is in use by another Leveret", disk.path().display()),
            )),
            Err(cause) => Err(Error::io(format_args!("cannot open {}", disk.path().display()), &cause)),
        }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.disk.path().join(name)
    }

    /// In ascending order.
    pub(super) fn list(&self) -> Result<Vec<String>, Error> {
        let mut names: Vec<String> = self.disk.list().map_err(|cause| self.failure("list", "", &cause))?;
        names.sort_unstable();
        Ok(names)
    }

    pub(super) fn open(&self, name: &str, writable: bool) -> Result<NamedFile, Failure> {
        match self.disk.open(name, writable) {
            Ok(file) => Ok(NamedFile { file, path: self.path(name) }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(Error::new(ErrorKind::Damaged, format!("{} is missing", self.path(name).display()))
                    .into())
            }
            Err(cause) => Err(self.failure("open", name, &cause)),
        }
    }

    pub(super) fn create(&self, name: &str) -> Result<NamedFile, Failure> {
        let file: Box<dyn DiskFile> =
            self.disk.create(name).map_err(|cause| self.failure("create", name, &cause))?;
        Ok(NamedFile { file, path: self.path(name) })
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> Result<(), Failure> {
        self.disk.rename(from, to).map_err(|cause| self.failure("replace", to, &cause))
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
        Ok(self.disk.sync_names().map_err(|cause| self.failure("sync", "", &cause))?)
    }

    #[track_caller]
    pub(super) fn sync_parents(&self) -> Result<(), Error> {
        Ok(self.disk.sync_parents().map_err(|cause| self.failure("sync", "..", &cause))?)
    }

    fn failure(&self, verb: &str, name: &str, cause: &io::Error) -> Failure {
        Failure::of(format!("cannot {verb} {}", self.path(name).display()), cause)
    }
}

pub(super) struct NamedFile {
    file: Box<dyn DiskFile>,
    pub(super) path: PathBuf,
}

impl NamedFile {
    pub(super) fn size(&self) -> Result<u64, Error> {
        Ok(self.file.size().map_err(|cause| self.failure("measure", &cause))?)
    }

    /// Replaces the contents of `into` with `bytes` from `offset`.
    pub(super) fn read(&self, offset: u64, bytes: usize, into: &mut Vec<u8>) -> Result<(), Error> {
        into.resize(bytes, 0);
        self.file.read(offset, into).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged(offset, "the file ends too soon"),
            _ => self.failure(&format!("read offset {offset} of"), &cause).into(),
        })
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Failure> {
        self.file.write(offset, bytes).map_err(|cause| self.failure("write", &cause))
    }

    pub(super) fn truncate(&self, bytes: u64) -> Result<(), Failure> {
        self.file.truncate(bytes).map_err(|cause| self.failure("truncate", &cause))
    }

    pub(super) fn allocate(&self, bytes: u64) -> Result<(), Failure> {
        self.file.allocate(bytes).map_err(|cause| self.failure("allocate", &cause))
    }

    pub(super) fn evict(&self, offset: u64) {
        self.file.evict(offset);
    }

    #[track_caller]
    pub(super) fn sync(&self) -> Result<(), Failure> {
        self.file.sync().map_err(|cause| self.failure("sync", &cause))
    }

    pub(super) fn damaged(&self, offset: u64, why: &str) -> Error {
        Error::new(
            ErrorKind::Damaged,
            format!("{} is damaged at offset {offset}: {why}", self.path.display()),
        )
    }

    fn failure(&self, verb: &str, cause: &io::Error) -> Failure {
        Failure::of(format!("cannot {verb} {}", self.path.display()), cause)
    }
}
