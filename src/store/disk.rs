//! The seam between the store and the file system.
//!
//! The sync methods track their caller, so that a fake disk can leave out one call site at a time.

use std::io;
use std::path::Path;
use std::sync::Arc;

/// The empty file whose lock keeps out other hosts.
pub(super) const LOCK_FILE: &str = "lock";

/// One folder.
pub trait Disk: Send + Sync {
    /// Where the folder is, for messages.
    fn path(&self) -> &Path;
    /// Locks the folder on this host until the result is dropped. Fails with `WouldBlock` if it is locked.
    fn lock(&self) -> io::Result<Box<dyn Send>>;
    /// The same for every host that mounts the folder. Only a `writable` lock may add a file to the folder.
    fn lock_across_hosts(&self, writable: bool) -> io::Result<Box<dyn Send>>;
    /// The names in the folder.
    fn list(&self) -> io::Result<Vec<String>>;
    /// The folder `name` inside this one, which is made if it is missing.
    fn subfolder(&self, name: &str) -> io::Result<Arc<dyn Disk>>;
    /// Opens a file that exists.
    fn open(&self, name: &str, writable: bool) -> io::Result<Box<dyn DiskFile>>;
    /// Makes an empty file, in place of any of that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Renames a file in one step, in place of any called `to`. Either may be `subfolder/name`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Deletes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the folder's names durable.
    #[track_caller]
    fn sync_names(&self) -> io::Result<()>;
    /// Makes the folder's own name durable.
    #[track_caller]
    fn sync_parents(&self) -> io::Result<()>;
    /// The size of the volume and what is free on it.
    fn volume(&self) -> io::Result<Volume>;
}

/// One open file.
pub trait DiskFile: Send {
    /// Its length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills all of `into`.
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    /// Writes all of `bytes`.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Cuts it to `bytes`.
    fn truncate(&self, bytes: u64) -> io::Result<()>;
    /// Makes the file take up `bytes` of the volume.
    fn allocate(&self, bytes: u64) -> io::Result<()>;
    /// Asks the system to forget the pages from `offset` on that it takes to be written already.
    fn evict(&self, offset: u64);
    /// Makes its contents and length durable.
    #[track_caller]
    fn sync(&self) -> io::Result<()>;
}

/// The room on a file system.
#[derive(Clone, Copy, Debug)]
pub struct Volume {
    /// Its size.
    pub total_bytes: u64,
    /// What an ordinary user may still take.
    pub free_bytes: u64,
}
