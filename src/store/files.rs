//! The files that make up a store: installs each new manifest, and deletes what it no longer lists.
//!
//! Whoever reads files away from the writer's thread holds a [`Lease`]. A file is deleted only once every
//! lease that was taken while the manifest listed it has ended. A lease thereby keeps all later files too, so a
//! reader that may take long holds a [`Pin`] for each of its files instead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use super::folder::{Failure, Folder};
use super::frame::Appender;
use super::manifest::{FileId, FileKind, ListedFile, Manifest};
use super::record::ChecksumSeed;

/// Keeps the files of one manifest from being deleted, and knows how to read them.
#[derive(Clone)]
pub(super) struct Lease(Arc<Listing>);

type Listing = (Folder, Manifest);

impl Lease {
    pub(super) fn new(folder: Folder, manifest: Manifest) -> Lease {
        Lease(Arc::new((folder, manifest)))
    }

    pub(super) fn folder(&self) -> &Folder {
        &self.0.0
    }

    pub(super) fn manifest(&self) -> &Manifest {
        &self.0.1
    }

    pub(super) fn seed(&self, file: FileId) -> ChecksumSeed {
        ChecksumSeed { salt: self.manifest().salt, file }
    }

    /// Starts a file, which counts only once a manifest lists it.
    pub(super) fn create(&self, id: FileId, kind: FileKind) -> Result<Appender, Failure> {
        Ok(Appender::new(self.folder().create(&id.name(kind))?, self.seed(id), 0))
    }
}

/// Keeps one file from being deleted, for as long as its store is open.
pub(super) struct Pin {
    pub(super) name: String,
    _holder: Arc<()>,
    store: Weak<()>,
}

impl Pin {
    /// False once the store has closed. The name may then stand for a file of another store.
    pub(super) fn holds(&self) -> bool {
        self.store.strong_count() > 0
    }
}

/// The manifest in force, and the files that wait to be deleted.
pub(super) struct Files {
    current: Lease,
    inactive_bytes: u64,
    /// Earlier manifests, oldest first, each with the files that its successor left out.
    replaced: VecDeque<(Weak<Listing>, Vec<String>)>,
    /// The files that have been pinned, by name.
    pins: BTreeMap<String, Weak<()>>,
    /// The files that only a pin has kept from being deleted.
    kept: Vec<String>,
    /// What tells a pin that the store is open.
    open: Arc<()>,
}

impl Files {
    pub(super) fn new(current: Lease) -> Files {
        let (replaced, pins, kept, open) = Default::default();
        Files { inactive_bytes: current.manifest().inactive_bytes(), current, replaced, pins, kept, open }
    }

    pub(super) fn current(&self) -> &Lease {
        &self.current
    }

    pub(super) fn manifest(&self) -> &Manifest {
        self.current.manifest()
    }

    /// Makes `next` the manifest. `active` is the segment that is being written, with its synced length.
    pub(super) fn install(&mut self, mut next: Manifest, active: ListedFile) -> Result<(), Failure> {
        // Files go on the strength of removals in the active segment, so losing those must count as damage.
        if next.active.id == active.id {
            next.active = active;
        }
        next.install(self.current.folder())?;
        let unlisted = self.manifest().files().filter(|&(file, kind)| !next.lists(file.id, kind));
        let names = unlisted.map(|(file, kind)| file.id.name(kind)).collect();
        self.replaced.push_back((Arc::downgrade(&self.current.0), names));
        self.inactive_bytes = next.inactive_bytes();
        self.current = Lease::new(self.current.folder().clone(), next);
        Ok(())
    }

    /// The size of the listed files, but for the active segment.
    pub(super) fn inactive_bytes(&self) -> u64 {
        self.inactive_bytes
    }

    /// Adds files that were never listed to those that [`take_unused`](Files::take_unused) gives.
    pub(super) fn delete_later(&mut self, names: Vec<String>) {
        self.replaced.push_front((Weak::new(), names));
    }

    /// Pins a file that is listed.
    pub(super) fn pin(&mut self, name: String) -> Pin {
        let known = self.pins.entry(name.clone()).or_default();
        let holder = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&holder);
        Pin { name, _holder: holder, store: Arc::downgrade(&self.open) }
    }

    fn is_pinned(&self, name: &str) -> bool {
        self.pins.get(name).is_some_and(|holders| holders.strong_count() > 0)
    }

    /// Takes the names of the files that are not listed, leased or pinned. The caller deletes them.
    pub(super) fn take_unused(&mut self) -> Vec<String> {
        let mut unleased = std::mem::take(&mut self.kept);
        while let Some((_, names)) = self.replaced.pop_front_if(|(lease, _)| lease.strong_count() == 0) {
            unleased.extend(names);
        }
        let unused: Vec<String>;
        (self.kept, unused) = unleased.into_iter().partition(|name| self.is_pinned(name));
        unused.iter().for_each(|name| drop(self.pins.remove(name)));
        unused
    }

    pub(super) fn has_unused(&self) -> bool {
        let unleased = self.replaced.iter().take_while(|(lease, _)| lease.strong_count() == 0);
        unleased.flat_map(|(_, names)| names).chain(&self.kept).any(|name| !self.is_pinned(name))
    }

    /// Whether some file waits to be deleted.
    pub(super) fn has_unlisted(&self) -> bool {
        !self.kept.is_empty() || self.replaced.iter().any(|(_, names)| !names.is_empty())
    }
}
