//! Replaces the store of a cluster's node as a whole: by a snapshot, or by nothing once it is damaged.
//!
//! Each function needs the store closed, unless it says otherwise, and a crash at any point leaves a folder that
//! opens as the old store, as the new one, or as damaged.

use std::path::PathBuf;
use std::sync::Arc;

use super::copy::Import;
use super::disk::{Disk, LOCK_FILE};
use super::folder::Folder;
use super::manifest::{DAMAGED_FOLDER, FileId, INCOMING_FOLDER, MANIFEST, RAFT_FOLDER, RESERVE};
use crate::error::Error;

/// The manifest of a snapshot has this name from the moment that the snapshot counts, until its files are in place.
const ADOPTED_MANIFEST: &str = "manifest.adopted";

/// Begins to receive a snapshot, in place of any earlier one. The store may be running.
pub fn receive_incoming(disk: Arc<dyn Disk>) -> Result<Import, Error> {
    let incoming = Folder::new(disk).subfolder(INCOMING_FOLDER)?;
    discard_files(&incoming)?;
    Import::into_folder(incoming)
}

/// Makes the snapshot that was received the store.
pub fn adopt_incoming(disk: Arc<dyn Disk>) -> Result<(), Error> {
    let folder = Folder::new(Arc::clone(&disk));
    folder.rename(&format!("{INCOMING_FOLDER}/{MANIFEST}"), ADOPTED_MANIFEST)?;
    folder.sync_names()?;
    finish_adoption(disk)
}

/// Completes an adoption that was cut short, and deletes a snapshot that was never adopted.
pub fn finish_adoption(disk: Arc<dyn Disk>) -> Result<(), Error> {
    let folder = Folder::new(disk);
    let _lock = folder.lock()?;
    let names = folder.list()?;
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if !has(INCOMING_FOLDER) && !has(ADOPTED_MANIFEST) {
        return Ok(());
    }
    let incoming = folder.subfolder(INCOMING_FOLDER)?;
    if has(ADOPTED_MANIFEST) {
        // An old file of the same name is replaced. The others are deleted as the store opens.
        for name in incoming.list()?.iter().filter(|name| FileId::parse(name).is_some()) {
            folder.rename(&format!("{INCOMING_FOLDER}/{name}"), name)?;
        }
        incoming.sync_names()?;
        folder.sync_names()?;
        folder.rename(ADOPTED_MANIFEST, MANIFEST)?;
        folder.sync_names()?;
    }
    discard_files(&incoming)
}

/// Moves the store and the Raft log into a subfolder, in place of what was set aside before, and returns its path.
pub fn set_aside(disk: Arc<dyn Disk>) -> Result<PathBuf, Error> {
    let folder = Folder::new(disk);
    let _lock = folder.lock()?;
    let (raft, aside) = (folder.subfolder(RAFT_FOLDER)?, folder.subfolder(DAMAGED_FOLDER)?);
    let raft_aside = aside.subfolder(RAFT_FOLDER)?;
    // Left by itself, it would make the folder look like somebody else's.
    [&raft, &folder].into_iter().for_each(|folder| folder.discard(RESERVE));
    folder.sync_names()?;
    // The Raft log goes first, and the node's id with it. So without one, this goes on with an earlier attempt.
    if !store_files(&raft)?.is_empty() {
        discard_files(&raft_aside)?;
        discard_files(&aside)?;
    }
    for (prefix, from, to) in
        [(format!("{RAFT_FOLDER}/"), &raft, &raft_aside), (String::new(), &folder, &aside)]
    {
        for name in store_files(from)? {
            folder.rename(&format!("{prefix}{name}"), &format!("{DAMAGED_FOLDER}/{prefix}{name}"))?;
        }
        to.sync_names()?;
        from.sync_names()?;
    }
    Ok(aside.root().into())
}

/// Deletes the Raft log, and the node's id with it.
pub fn discard_raft_log(disk: Arc<dyn Disk>) -> Result<(), Error> {
    let raft = Folder::new(disk).subfolder(RAFT_FOLDER)?;
    discard_files(&raft)?;
    raft.sync_names()
}

fn store_files(folder: &Folder) -> Result<Vec<String>, Error> {
    let subfolders = [RAFT_FOLDER, INCOMING_FOLDER, DAMAGED_FOLDER, "lost+found"];
    let mut names = folder.list()?;
    names.retain(|name| name != LOCK_FILE && !subfolders.contains(&name.as_str()));
    Ok(names)
}

fn discard_files(folder: &Folder) -> Result<(), Error> {
    store_files(folder)?.iter().for_each(|name| folder.discard(name));
    Ok(())
}
