//! A disk in memory that can fill up, fail, outlive a killed process, and lose power.
//!
//! It keeps what was synced apart from what was only asked for. At a power cut each unsynced sector,
//! truncation and change of name survives or not by itself, which also puts them out of order.

mod subfolder;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use subfolder::Subfolder;

use super::disk::{Disk, DiskFile, Volume};

/// What the device writes in one piece.
const PIECE_BYTES: usize = 512;
/// What an interrupted write can spoil.
const BLOCK_BYTES: usize = 4096;

/// A line of the store that asks for a sync.
pub type SyncSite = &'static Location<'static>;

/// A folder on a simulated volume. Clones are the same disk.
#[derive(Clone)]
pub struct FakeDisk(Arc<Mutex<Device>>);

#[derive(Default)]
struct Device {
    random: u64,
    total_bytes: u64,
    /// Taken up by somebody else.
    ballast_bytes: u64,
    files: BTreeMap<u64, Inode>,
    next_inode: u64,
    names: BTreeMap<String, u64>,
    synced_names: BTreeMap<String, u64>,
    unsynced_names: Vec<NameChange>,
    folder_synced: bool,
    locked: bool,
    /// How many more changes succeed before the machine is down.
    changes_left: Option<u64>,
    /// What `changes_left` becomes at the next rename.
    changes_after_rename: Option<u64>,
    down: bool,
    /// A file and an offset that cannot be read.
    bad_spot: Option<(u64, u64)>,
    /// How many more reads fail.
    failing_reads: u64,
    /// How many more writes fail for want of memory.
    failing_writes: u64,
    is_out_of_descriptors: bool,
    failing_sync: Option<io::ErrorKind>,
    skipped_sync: Option<SyncSite>,
    sync_sites: BTreeSet<SyncSite>,
    syncs: u64,
    reads: u64,
    read_bytes: u64,
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    /// Room that is taken but holds nothing.
    allocated_bytes: u64,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

/// A name that goes and a name that comes, in one step.
struct NameChange(Option<String>, Option<(String, u64)>);

impl FakeDisk {
    /// An empty folder on a volume of `total_bytes`. The seed decides what power cuts do.
    pub fn new(seed: u64, total_bytes: u64) -> FakeDisk {
        FakeDisk(Arc::new(Mutex::new(Device { random: seed, total_bytes, ..Device::default() })))
    }

    /// Lets `changes` more writes, syncs and changes of name succeed. Then the machine is down, and
    /// everything fails until [`restart`](FakeDisk::restart) or [`cut_power`](FakeDisk::cut_power).
    pub fn go_down_after(&self, changes: u64) {
        self.device().changes_left = Some(changes);
    }

    /// Like [`go_down_after`](FakeDisk::go_down_after), counted from the next rename.
    pub fn go_down_after_rename(&self, changes: u64) {
        self.device().changes_after_rename = Some(changes);
    }

    /// Fails every read that takes in the byte at `offset` of a file.
    pub fn make_unreadable(&self, name: &str, offset: u64) {
        let mut device = self.device();
        device.bad_spot = device.named(name).ok().map(|inode| (inode, offset));
    }

    /// Fails the next `count` reads, of whatever file.
    pub fn fail_reads(&self, count: u64) {
        self.device().failing_reads = count;
    }

    /// Fails the next `count` writes, as a system that is short of memory does.
    pub fn fail_writes(&self, count: u64) {
        self.device().failing_writes = count;
    }

    /// While this is on, no file can be opened or made, and the folder cannot be listed.
    pub fn exhaust_descriptors(&self, is_exhausted: bool) {
        self.device().is_out_of_descriptors = is_exhausted;
    }

    /// Whether the machine is down.
    pub fn is_down(&self) -> bool {
        self.device().down
    }

    /// Comes back as after a killed process: what is unsynced is still there, and still unsynced.
    pub fn restart(&self) {
        let mut device = self.device();
        (device.changes_left, device.down, device.failing_sync) = (None, false, None);
        device.changes_after_rename = None;
        (device.failing_reads, device.failing_writes, device.is_out_of_descriptors) = (0, 0, false);
    }

    /// Comes back as after a power cut. Every store on the disk must have been dropped.
    pub fn cut_power(&self) {
        self.device().cut_power();
        self.restart();
    }

    /// Has somebody else take all but `free_bytes` of the room, or with `None` give it back.
    pub fn leave_free(&self, free_bytes: Option<u64>) {
        let mut device = self.device();
        device.ballast_bytes = 0;
        device.ballast_bytes = free_bytes.map_or(0, |free| device.free_bytes().saturating_sub(free));
    }

    /// Fails the next sync of a file. As on Linux, what it covered can be read but is never written.
    pub fn fail_next_sync(&self, kind: io::ErrorKind) {
        self.device().failing_sync = Some(kind);
    }

    /// Makes the syncs of one call site do nothing.
    pub fn skip_sync(&self, site: SyncSite) {
        self.device().skipped_sync = Some(site);
    }

    /// Every call site that has asked for a sync.
    pub fn sync_sites(&self) -> BTreeSet<SyncSite> {
        self.device().sync_sites.clone()
    }

    /// How many syncs there were.
    pub fn syncs(&self) -> u64 {
        self.device().syncs
    }

    /// How many reads there were.
    pub fn reads(&self) -> u64 {
        self.device().reads
    }

    /// How many bytes were read.
    pub fn read_bytes(&self) -> u64 {
        self.device().read_bytes
    }

    /// Every file, as a reader would see it.
    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let device = self.device();
        device.names.iter().map(|(name, inode)| (name.clone(), device.files[inode].bytes.clone())).collect()
    }

    /// Adds or replaces a file, durably and whatever the room.
    pub fn put_file(&self, name: &str, bytes: &[u8]) {
        let mut device = self.device();
        let inode = device.add(Inode { bytes: bytes.to_vec(), synced: bytes.to_vec(), ..Inode::default() });
        device.names.insert(name.into(), inode);
        device.synced_names.insert(name.into(), inode);
        device.folder_synced = true;
    }

    fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn up(&self) -> io::Result<MutexGuard<'_, Device>> {
        Some(self.device()).filter(|device| !device.down).ok_or_else(down)
    }

    /// The files and subfolders of the folder whose names start with `prefix`.
    fn list_under(&self, prefix: &str) -> io::Result<Vec<String>> {
        self.take_descriptor()?;
        let device = self.up()?;
        let names = device.names.keys().filter_map(|name| name.strip_prefix(prefix)?.split('/').next());
        Ok(names.map(String::from).collect::<BTreeSet<String>>().into_iter().collect())
    }

    fn take_descriptor(&self) -> io::Result<()> {
        if self.device().is_out_of_descriptors { Err(rustix::io::Errno::MFILE.into()) } else { Ok(()) }
    }

    /// Counts one change, which may be the one at which the machine goes down.
    fn change(&self) -> io::Result<MutexGuard<'_, Device>> {
        let mut device = self.up()?;
        device.down = device.changes_left == Some(0);
        device.changes_left = device.changes_left.map(|left| left.saturating_sub(1));
        if device.down { Err(down()) } else { Ok(device) }
    }

    fn sync_at(&self, site: SyncSite, sync: impl FnOnce(&mut Device) -> io::Result<()>) -> io::Result<()> {
        let mut device = self.change()?;
        device.sync_sites.insert(site);
        device.syncs += 1;
        if device.skipped_sync == Some(site) { Ok(()) } else { sync(&mut device) }
    }
}

fn down() -> io::Error {
    io::Error::other("the simulated machine is down")
}

impl Device {
    /// SplitMix64.
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mut mixed = (self.random ^ self.random >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) % bound
    }

    fn free_bytes(&self) -> u64 {
        let files = self.names.values().map(|inode| &self.files[inode]);
        let used: u64 = files.map(|file| file.allocated_bytes + file.bytes.len() as u64).sum();
        self.total_bytes.saturating_sub(used + self.ballast_bytes)
    }

    fn add(&mut self, inode: Inode) -> u64 {
        self.next_inode += 1;
        self.files.insert(self.next_inode, inode);
        self.next_inode
    }

    fn inode(&mut self, inode: u64) -> io::Result<&mut Inode> {
        self.files.get_mut(&inode).ok_or_else(|| io::Error::other("the file was deleted"))
    }

    fn named(&self, name: &str) -> io::Result<u64> {
        self.names.get(name).copied().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn change_name(&mut self, change: NameChange) {
        change.apply(&mut self.names);
        self.unsynced_names.push(change);
    }

    fn sync_names(&mut self) {
        self.synced_names = self.names.clone();
        self.unsynced_names.clear();
        let named: BTreeSet<_> = self.names.values().collect();
        self.files.retain(|inode, _| named.contains(inode));
    }

    fn cut_power(&mut self) {
        // In eighths: some cuts keep nothing, some everything, and the rest are a mixture.
        let survival_eighths = [0, 4, 4, 7, 8][self.below(5) as usize];
        self.names = std::mem::take(&mut self.synced_names);
        for change in std::mem::take(&mut self.unsynced_names) {
            if self.below(8) < survival_eighths {
                change.apply(&mut self.names);
            }
        }
        if !self.folder_synced && self.below(2) == 0 {
            self.names.clear();
        }
        self.folder_synced = !self.names.is_empty();
        self.sync_names();
        let mut files = std::mem::take(&mut self.files);
        for file in files.values_mut() {
            for change in std::mem::take(&mut file.unsynced) {
                self.tear(change, &mut file.synced, survival_eighths);
            }
            file.bytes.clone_from(&file.synced);
        }
        self.files = files;
    }

    /// Applies some of `change`.
    fn tear(&mut self, change: Change, file: &mut Vec<u8>, survival_eighths: u64) {
        match change {
            Change::Truncate(bytes) if self.below(8) < survival_eighths => file.resize(bytes, 0),
            Change::Truncate(_) => {}
            Change::Write(offset, bytes) => {
                if self.below(8) < survival_eighths && file.len() < offset + bytes.len() {
                    file.resize(offset + bytes.len(), 0);
                }
                for (number, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                    if self.below(8) < survival_eighths {
                        overwrite(file, offset + number * PIECE_BYTES, piece);
                    }
                }
                if !bytes.is_empty() && self.below(8) == 0 {
                    let block = (offset + self.below(bytes.len() as u64) as usize) / BLOCK_BYTES;
                    if let Some(spoiled) = file.chunks_mut(BLOCK_BYTES).nth(block) {
                        spoiled.fill(self.below(256) as u8);
                    }
                }
            }
        }
    }
}

fn overwrite(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    if file.len() < offset {
        file.resize(offset, 0);
    }
    let (over, beyond) = bytes.split_at(bytes.len().min(file.len() - offset));
    file[offset..offset + over.len()].copy_from_slice(over);
    file.extend_from_slice(beyond);
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Change::Write(offset, bytes) => overwrite(file, *offset, bytes),
            Change::Truncate(bytes) => file.resize(*bytes, 0),
        }
    }
}

impl NameChange {
    fn apply(&self, names: &mut BTreeMap<String, u64>) {
        if let Some(name) = &self.0 {
            names.remove(name);
        }
        names.extend(self.1.clone());
    }
}

struct Claim(FakeDisk);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.device().locked = false;
    }
}

impl Disk for FakeDisk {
    fn path(&self) -> &Path {
        Path::new("fake")
    }

    fn lock(&self) -> io::Result<Box<dyn Send>> {
        if std::mem::replace(&mut self.up()?.locked, true) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(Claim(self.clone())))
    }

    fn lock_across_hosts(&self, _writable: bool) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(()))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.list_under("")
    }

    fn subfolder(&self, name: &str) -> io::Result<Arc<dyn Disk>> {
        Ok(Arc::new(Subfolder::new(self, name)))
    }

    fn open(&self, name: &str, _writable: bool) -> io::Result<Box<dyn DiskFile>> {
        self.take_descriptor()?;
        Ok(Box::new(FakeFile { disk: self.clone(), inode: self.up()?.named(name)? }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        self.take_descriptor()?;
        let mut device = self.change()?;
        let inode = device.named(name).unwrap_or_else(|_| {
            let inode = device.add(Inode::default());
            device.change_name(NameChange(None, Some((name.into(), inode))));
            inode
        });
        device.inode(inode)?.truncate(0);
        Ok(Box::new(FakeFile { disk: self.clone(), inode }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut device = self.change()?;
        let inode = device.named(from)?;
        device.changes_left = device.changes_after_rename.take().or(device.changes_left);
        device.change_name(NameChange(Some(from.into()), Some((to.into(), inode))));
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut device = self.change()?;
        device.named(name)?;
        device.change_name(NameChange(Some(name.into()), None));
        Ok(())
    }

    fn sync_names(&self) -> io::Result<()> {
        self.sync_at(Location::caller(), |device| {
            device.sync_names();
            Ok(())
        })
    }

    fn sync_parents(&self) -> io::Result<()> {
        self.sync_at(Location::caller(), |device| {
            device.folder_synced = true;
            Ok(())
        })
    }

    fn volume(&self) -> io::Result<Volume> {
        let device = self.device();
        Ok(Volume { total_bytes: device.total_bytes, free_bytes: device.free_bytes() })
    }
}

impl Inode {
    fn truncate(&mut self, bytes: usize) {
        self.bytes.truncate(bytes);
        self.allocated_bytes = self.allocated_bytes.min(bytes as u64);
        self.unsynced.push(Change::Truncate(self.bytes.len()));
    }
}

struct FakeFile {
    disk: FakeDisk,
    inode: u64,
}

impl DiskFile for FakeFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.up()?.inode(self.inode)?.bytes.len() as u64)
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut device = self.disk.up()?;
        device.reads += 1;
        device.read_bytes += into.len() as u64;
        if device.failing_reads > 0 {
            device.failing_reads -= 1;
            return Err(rustix::io::Errno::IO.into());
        }
        let span = offset..offset.saturating_add(into.len() as u64);
        if device.bad_spot.is_some_and(|(inode, at)| inode == self.inode && span.contains(&at)) {
            return Err(io::Error::other("the simulated medium is unreadable"));
        }
        let rest = device.inode(self.inode)?.bytes.get(offset as usize..);
        into.copy_from_slice(
            rest.and_then(|rest| rest.get(..into.len())).ok_or(io::ErrorKind::UnexpectedEof)?,
        );
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut device = self.disk.change()?;
        if device.failing_writes > 0 {
            device.failing_writes -= 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let free = device.free_bytes();
        let file = device.inode(self.inode)?;
        let room = (file.bytes.len() as u64).saturating_add(free).saturating_sub(offset);
        let fitting = &bytes[..room.min(bytes.len() as u64) as usize];
        overwrite(&mut file.bytes, offset as usize, fitting);
        file.unsynced.push(Change::Write(offset as usize, fitting.to_vec()));
        if fitting.len() < bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.disk.change()?.inode(self.inode)?.truncate(bytes as usize);
        Ok(())
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        let mut device = self.disk.change()?;
        if device.free_bytes() + device.inode(self.inode)?.allocated_bytes < bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        device.inode(self.inode)?.allocated_bytes = bytes;
        Ok(())
    }

    fn evict(&self, _offset: u64) {
        if let Ok(file) = self.disk.device().inode(self.inode) {
            file.bytes.clone_from(&file.synced);
            file.unsynced.iter().for_each(|change| change.apply(&mut file.bytes));
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.sync_at(Location::caller(), |device| {
            let failure = device.failing_sync.take();
            let file = device.inode(self.inode)?;
            for change in std::mem::take(&mut file.unsynced) {
                if failure.is_none() || matches!(change, Change::Truncate(_)) {
                    change.apply(&mut file.synced);
                }
            }
            failure.map_or(Ok(()), |kind| Err(kind.into()))
        })
    }
}
