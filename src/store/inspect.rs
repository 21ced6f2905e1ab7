//! Checks a store that is not running, and copies what is readable of it into a new one.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::apply::Application;
use super::disk::Disk;
use super::files::Lease;
use super::folder::{Folder, FolderLock, NamedFile};
use super::housekeeping::Housekeeper;
use super::interface::{Batch, Op, Role};
use super::load::{Loaded, Mode, load};
use super::log::Log;
use super::manifest::{FORMAT, FileId, FileKind, ListedFile, Manifest, UNFINISHED};
use super::real_disk::{existing, real_disk};
use super::record::{self, ChecksumSeed, Content, HEADER_BYTES, Record};
use super::scan::{Gap, Scanned, Scanner};
use super::space::Sizes;
use super::state::State;
use crate::error::{Error, ErrorKind};
use crate::message::Message;

/// What a check or a salvage found in a data folder. Its `Display` form is for people and may change.
#[derive(Clone, Debug)]
pub struct Report {
    path: PathBuf,
    format: u32,
    segments: usize,
    scopes: usize,
    pub(crate) messages: u64,
    pub(crate) closed: bool,
    torn: Option<(PathBuf, Gap)>,
    pub(crate) faults: Vec<Error>,
    pub(crate) fault_count: u64,
    /// Where a salvage copied to, and how many messages.
    pub(crate) copy: Option<(PathBuf, u64)>,
}

impl Report {
    /// Whether everything that was known to be on disk is intact, so that the folder can be opened.
    ///
    /// An unsynced tail, as a crash leaves it, is no fault. After a salvage this still describes the
    /// original, not the copy.
    pub fn is_sound(&self) -> bool {
        self.fault_count == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.path.display(), if self.is_sound() { "sound" } else { "damaged" })?;
        writeln!(f, "format: {}\nsegments: {}", self.format, self.segments)?;
        writeln!(f, "queues and exchanges: {}\nmessages: {}", self.scopes, self.messages)?;
        write!(f, "last stop: {}", if self.closed { "clean" } else { "unclean" })?;
        if let Some((path, Gap { start, end, .. })) = &self.torn {
            write!(f, "\nunsynced tail: {} bytes at offset {start} of {}", end - start, path.display())?;
        }
        self.faults.iter().try_for_each(|fault| write!(f, "\nfault: {fault}"))?;
        if self.fault_count > self.faults.len() as u64 {
            write!(f, "\nfurther faults: {}", self.fault_count - self.faults.len() as u64)?;
        }
        if let Some((path, messages)) = &self.copy {
            write!(f, "\nmessages copied to {}: {messages}", path.display())?;
        }
        Ok(())
    }
}

/// Reads every file of the data folder `dir` and reports on it. Changes nothing.
///
/// # Errors
///
/// If the folder is in use, holds no store, or is of a newer format. Damage is not an error: see
/// [`Report::is_sound`].
pub fn check(dir: &Path) -> Result<Report, Error> {
    Ok(Inspection::of(existing(dir)?)?.report)
}

/// Copies all that is readable in the data folder `dir` into a new store in `new_dir`, and leaves
/// `dir` as it is. Where an acknowledgement was lost to damage, its message comes back.
///
/// # Errors
///
/// As for [`check`], and if `new_dir` is neither missing nor empty, or cannot be written.
pub fn salvage(dir: &Path, new_dir: &Path) -> Result<Report, Error> {
    let inspection = Inspection::of(existing(dir)?)?;
    let resolved = |path: &Path| path.ancestors().find_map(|folder| folder.canonicalize().ok());
    let target = std::path::absolute(new_dir).ok().and_then(|path| resolved(&path));
    if target.zip(resolved(dir)).is_some_and(|(target, source)| target.starts_with(source)) {
        return Err(Error::invalid(format!("{} is inside the folder to be salvaged", new_dir.display())));
    }
    inspection.copy_to(real_disk(new_dir)?)
}

/// A store, loaded as far as it can be.
pub(super) struct Inspection {
    files: Lease,
    state: State,
    pub(super) report: Report,
    _lock: FolderLock,
}

impl Inspection {
    pub(super) fn of(disk: Arc<dyn Disk>) -> Result<Inspection, Error> {
        let folder = Folder::new(disk);
        let mut lock = folder.lock()?;
        folder.lock_across_hosts(&mut lock, false)?;
        let path = folder.root().to_owned();
        let (manifest, lost) = match Manifest::find(&folder) {
            Ok(Some(manifest)) => (manifest, None),
            Ok(None) => {
                return Err(Error::new(ErrorKind::NotFound, format!("{} holds no store", path.display())));
            }
            Err(error) if error.kind() == ErrorKind::Damaged => {
                (guess_manifest(&folder)?.ok_or_else(|| error.clone())?, Some(error))
            }
            Err(error) => return Err(error),
        };
        let files = Lease::new(folder.clone(), manifest.clone());
        let Loaded { state, closed, torn, faults, fault_count, .. } = load(&files, Mode::Inspect)?;
        let report = Report {
            path,
            format: manifest.format,
            segments: manifest.segments().count(),
            scopes: state.durable_scopes().count() - 1,
            messages: state.index().extents().map(|(_, extent)| extent.live().count()).sum(),
            closed,
            torn: torn.map(|gap| (folder.path(&manifest.active.id.name(FileKind::Segment)), gap)),
            fault_count: fault_count + u64::from(lost.is_some()),
            faults: lost.into_iter().chain(faults).collect(),
            copy: None,
        };
        Ok(Inspection { files, state, report, _lock: lock })
    }

    pub(super) fn copy_to(mut self, disk: Arc<dyn Disk>) -> Result<Report, Error> {
        let path = disk.path().to_owned();
        let folder = Folder::new(Arc::clone(&disk));
        folder.check_is_empty()?;
        let sizes = Sizes::for_volume(disk.volume().ok(), Some(0), u64::MAX);
        let log = Log::open(disk, sizes, Role::Single)?.0;
        let mut copy = SalvageTarget { log, housekeeper: Housekeeper::default(), messages: 0 };
        folder.create(UNFINISHED)?;
        folder.sync_names()?;
        // The copy may lack what a clean stop recorded, so it counts as unclean unless all is well.
        copy.log.continue_from(self.state.next_ids(), self.report.closed && self.report.is_sound());
        for scope in self.state.durable_scopes() {
            copy.push(Op::Create { scope, durable: true });
            let headers = self.state.headers(scope).map(|headers| headers.to_vec());
            copy.push(Op::IndexHeaders { scope, headers });
        }
        for (scope, stream) in self.state.streams().iter() {
            copy.push(Op::Trim { scope, start: stream.bounds().start });
        }
        self.state.entries().for_each(&self.files, |scope, key, value| {
            copy.push(Op::Put { scope, key: key.to_vec(), value: value.to_vec() });
            Ok(())
        })?;
        let holds_messages = |(_, kind): &(_, FileKind)| matches!(kind, FileKind::Stream | FileKind::Segment);
        for (file, kind) in self.files.clone().manifest().files().filter(holds_messages) {
            // What cannot be read now could not be read before, and is in the report.
            let _ = self.copy_messages(file.id, kind, &mut copy);
        }
        self.report.copy = Some((path, copy.messages));
        copy.log.close()?;
        folder.discard(UNFINISHED);
        folder.sync_names()?;
        Ok(self.report)
    }

    /// Scans the file, as damage may have broken the chains through it.
    fn copy_messages(&mut self, id: FileId, kind: FileKind, copy: &mut SalvageTarget) -> Result<(), Error> {
        let file = self.files.folder().open(&id.name(kind), false)?;
        let seed = self.files.seed(id);
        let size = file.size()?;
        let mut scanner = Scanner::new(&file, seed, size, true);
        let mut keep = |records: &mut dyn Iterator<Item = (u64, Record<'_>)>| {
            for (_, record) in records {
                let Record::Enqueue(entry) = record else { continue };
                let (scope, seq, meta) = (entry.scope, entry.link.seq, entry.meta);
                let message = match entry.content {
                    _ if !self.state.index().has_any(scope, seq, seq) => None,
                    Content::Shared { offset, bytes, .. } => shared_message(&file, seed, size, offset, bytes),
                    own => own.to_message(),
                };
                if let Some(message) = message {
                    self.state.remove(scope, seq, seq);
                    copy.messages += 1;
                    copy.push(Op::Enqueue { scope, seq, meta, message, durable: true, group: None });
                }
            }
        };
        while let Some(gap) = scanner.step(|piece| match piece {
            Scanned::Whole { mut records, .. } => {
                keep(&mut records);
                None
            }
            Scanned::Broken(gap) => Some(gap),
        })? {
            if let Some(gap) = gap {
                keep(&mut scanner.intact_records(gap)?.into_iter());
            }
        }
        Ok(())
    }
}

/// The store that a salvage fills.
struct SalvageTarget {
    log: Log,
    housekeeper: Housekeeper,
    messages: u64,
}

impl SalvageTarget {
    /// After a failure this does nothing, and closing the log tells why.
    fn push(&mut self, op: Op) {
        if self.log.fault().is_some() {
            return;
        }
        self.log.apply(&mut Application::new(Batch { ops: vec![op], shares: Vec::new() }));
        if self.log.buffered_bytes() >= self.log.sizes().frame_bytes {
            self.log.flush();
            while self.housekeeper.run_inline(&mut self.log, false) {}
        }
    }
}

/// The message of the entry at `offset`, which takes `bytes` and perhaps a group id.
fn shared_message(
    file: &NamedFile,
    seed: ChecksumSeed,
    size: u64,
    offset: u64,
    bytes: u32,
) -> Option<Message> {
    let mut held: Vec<u8> = Vec::new();
    file.read(offset, size.checked_sub(offset)?.min(u64::from(bytes) + 8) as usize, &mut held).ok()?;
    match Record::decode(seed, offset, &held) {
        Ok((Record::Enqueue(entry), _)) => entry.content.to_message(),
        _ => None,
    }
}

/// What the manifest probably said, going by the names of the files. `None` if there is no segment.
fn guess_manifest(folder: &Folder) -> Result<Option<Manifest>, Error> {
    let mut salt: Option<u64> = None;
    let [mut sealed, mut checkpoints, mut stream_files]: [Vec<ListedFile>; 3] = Default::default();
    for name in folder.list()? {
        let Some((id, kind)) = FileId::parse(&name) else { continue };
        let file = folder.open(&name, false)?;
        let listed = ListedFile { id, bytes: file.size()? };
        salt = salt.or_else(|| salt_of(&file, id));
        match kind {
            FileKind::Segment => sealed.push(listed),
            FileKind::Checkpoint => checkpoints.push(listed),
            FileKind::Stream => stream_files.push(listed),
            // A salvage needs no rows.
            FileKind::Index => {}
        }
    }
    Ok(sealed.pop().map(|last| Manifest {
        format: FORMAT,
        index_files: Vec::new(),
        stream_files,
        salt: salt.unwrap_or_default(),
        // One that no segment follows was never put in force.
        checkpoint: checkpoints.into_iter().rfind(|checkpoint| checkpoint.id < last.id),
        sealed,
        active: ListedFile { id: last.id, bytes: 0 },
    }))
}

fn salt_of(file: &NamedFile, id: FileId) -> Option<u64> {
    let mut header: Vec<u8> = Vec::new();
    file.read(0, HEADER_BYTES, &mut header).ok()?;
    record::peek_salt(&header)
        .filter(|&salt| Record::decode(ChecksumSeed { salt, file: id }, 0, &header).is_ok())
}
