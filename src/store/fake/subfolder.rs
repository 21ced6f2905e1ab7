//! A folder inside a [`FakeDisk`]: the files whose names start with its own and a slash.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::FakeDisk;
use crate::store::disk::{Disk, DiskFile, Volume};

/// It shares the locks of the whole disk, and syncing its names syncs all.
pub(super) struct Subfolder {
    disk: FakeDisk,
    path: PathBuf,
    prefix: String,
}

impl Subfolder {
    pub(super) fn new(disk: &FakeDisk, name: &str) -> Subfolder {
        Subfolder { disk: disk.clone(), path: disk.path().join(name), prefix: format!("{name}/") }
    }

    fn full(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

impl Disk for Subfolder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn lock(&self) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(()))
    }

    fn lock_across_hosts(&self, writable: bool) -> io::Result<Box<dyn Send>> {
        self.disk.lock_across_hosts(writable)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.disk.list_under(&self.prefix)
    }

    fn subfolder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        self.disk.subfolder(&self.full(name))
    }

    fn open(&self, name: &str, writable: bool) -> io::Result<Box<dyn DiskFile>> {
        self.disk.open(&self.full(name), writable)
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.disk.create(&self.full(name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.disk.rename(&self.full(from), &self.full(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.disk.remove(&self.full(name))
    }

    fn sync_names(&self) -> io::Result<()> {
        self.disk.sync_names()
    }

    fn sync_parents(&self) -> io::Result<()> {
        self.disk.sync_parents()
    }

    fn volume(&self) -> io::Result<Volume> {
        self.disk.volume()
    }
}
