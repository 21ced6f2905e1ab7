//! The files that make up a store: installs each new manifest, and deletes what it no longer lists.
//!
//! Whoever reads files away from the writer's thread holds a [`Lease`]. A file is deleted only once every
//! lease that was taken while the manifest listed it has ended.

use std::collections::VecDeque;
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

/// The manifest in force, and the files that wait to be deleted.
pub(super) struct Files {
    current: Lease,
    inactive_bytes: u64,
    /// Earlier manifests, oldest first, each with the files that its successor left out.
    replaced: VecDeque<(Weak<Listing>, Vec<String>)>,
}

impl Files {
    pub(super) fn new(current: Lease) -> Files {
        Files { inactive_bytes: current.manifest().inactive_bytes(), current, replaced: VecDeque::new() }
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

    /// Takes the names of the files that are neither listed nor leased. The caller deletes them.
    pub(super) fn take_unused(&mut self) -> Vec<String> {
        let ended = || self.replaced.pop_front_if(|(lease, _)| lease.strong_count() == 0);
        std::iter::from_fn(ended).flat_map(|(_, names)| names).collect()
    }

    pub(super) fn has_unused(&self) -> bool {
        self.replaced
            .iter()
            .take_while(|(lease, _)| lease.strong_count() == 0)
            .any(|(_, names)| !names.is_empty())
    }

    /// Whether some file waits to be deleted.
    pub(super) fn has_unlisted(&self) -> bool {
        self.replaced.iter().any(|(_, names)| !names.is_empty())
    }
}
