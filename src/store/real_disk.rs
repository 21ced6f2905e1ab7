//! The file system of a Unix behind a [`Disk`].

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::disk::{Disk, DiskFile, LOCK_FILE, Volume};
use crate::error::Error;

/// The folder `dir` of the operating system, which is made if it is missing.
pub fn real_disk(dir: &Path) -> Result<Arc<dyn Disk>, Error> {
    let disk = RealDisk::made_if_missing(dir)
        .map_err(|cause| Error::io(format_args!("cannot create the folder {}", dir.display()), &cause))?;
    Ok(Arc::new(disk))
}

/// The folder `dir` of the operating system, which must exist.
pub(super) fn existing(dir: &Path) -> Result<Arc<dyn Disk>, Error> {
    let disk = RealDisk::existing(dir)
        .map_err(|cause| Error::io(format_args!("cannot open {}", dir.display()), &cause))?;
    Ok(Arc::new(disk))
}

/// A folder of the operating system.
struct RealDisk {
    path: PathBuf,
    /// Stays open, so that syncing the names cannot fail for want of a descriptor.
    folder: File,
    /// How many folders were made to get this one, itself included.
    made: usize,
}

impl RealDisk {
    fn existing(path: &Path) -> io::Result<RealDisk> {
        // Absolute, so that the host may change its working directory.
        Ok(RealDisk { path: std::path::absolute(path)?, folder: File::open(path)?, made: 0 })
    }

    fn made_if_missing(path: &Path) -> io::Result<RealDisk> {
        let path = std::path::absolute(path)?;
        let made = path.ancestors().take_while(|folder| !folder.exists()).count();
        fs::DirBuilder::new().recursive(true).mode(0o750).create(&path)?;
        Ok(RealDisk { folder: File::open(&path)?, path, made })
    }
}

impl Disk for RealDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn lock(&self) -> io::Result<Box<dyn Send>> {
        Lock::take(File::open(&self.path)?, File::try_lock)
    }

    /// NFS sends the lock of a regular file to its server, but keeps that of a directory to itself. It
    /// grants an exclusive lock only on a file that is open for writing.
    fn lock_across_hosts(&self, writable: bool) -> io::Result<Box<dyn Send>> {
        let mut options = OpenOptions::new();
        options.read(true).write(writable).create(writable).mode(0o640);
        match options.open(self.path.join(LOCK_FILE)) {
            Ok(file) => Lock::take(file, if writable { File::try_lock } else { File::try_lock_shared }),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !writable => Ok(Box::new(())),
            Err(cause) => Err(cause),
        }
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn subfolder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        Ok(Arc::new(RealDisk::made_if_missing(&self.path.join(name))?))
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(OpenOptions::new().read(true).write(writable).open(self.path.join(name))?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true).mode(0o640);
        Ok(Box::new(options.open(self.path.join(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        self.folder.sync_all()
    }

    fn sync_parents(&self) -> io::Result<()> {
        for (level, parent) in self.path.ancestors().skip(1).take(self.made.max(1)).enumerate() {
            match File::open(parent).and_then(|parent| parent.sync_all()) {
                Err(cause) if level < self.made => return Err(cause),
                // A folder that was handed to us may lie in one that is unreadable or read-only.
                _ => {}
            }
        }
        Ok(())
    }

    fn volume(&self) -> io::Result<Volume> {
        let status = rustix::fs::statvfs(&self.path)?;
        Ok(Volume {
            total_bytes: status.f_blocks.saturating_mul(status.f_frsize),
            free_bytes: status.f_bavail.saturating_mul(status.f_frsize),
        })
    }
}

/// Unlocks by hand, as a child process that is being started shares the descriptor for a moment.
struct Lock(File);

impl Lock {
    fn take(file: File, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Box<dyn Send>> {
        try_lock(&file)?;
        Ok(Box::new(Lock(file)))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.set_len(bytes)
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        let allocated = rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, bytes)
        });
        allocated.or_else(|cause| allocate_by_writing(self, bytes, cause))
    }

    #[cfg(target_os = "linux")]
    fn evict(&self, offset: u64) {
        let _ = rustix::fs::fadvise(self, offset, None, rustix::fs::Advice::DontNeed);
    }

    #[cfg(not(target_os = "linux"))]
    fn evict(&self, _offset: u64) {}

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Takes room by writing zeros, after `fallocate` has failed with `cause`. File systems and sandboxes that
/// lack the call each say so in their own way, so only a lack of room is final.
pub(super) fn allocate_by_writing(file: &File, bytes: u64, cause: Errno) -> io::Result<()> {
    const STEP_BYTES: usize = 1 << 16;
    if matches!(cause, Errno::NOSPC | Errno::DQUOT) {
        return Err(cause.into());
    }
    let zeros = vec![0; STEP_BYTES];
    (0..bytes).step_by(STEP_BYTES).try_for_each(|offset| {
        file.write_all_at(&zeros[..(bytes - offset).min(STEP_BYTES as u64) as usize], offset)
    })
}
