//! Watches the room on the volume, and holds some back in a file for when it runs out.

use super::disk::Volume;
use super::folder::{Failure, Folder, NamedFile};
use super::frame::SECTOR_BYTES;
use super::manifest::RESERVE;

const MIB: u64 = 1 << 20;

/// The sizes by which a store works.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// A segment is sealed once it is this long.
    pub(super) segment_bytes: u64,
    /// A frame takes no further batch once it is this long.
    pub(super) frame_bytes: usize,
    /// The room held back for acks and compaction.
    pub(super) reserve_bytes: u64,
    /// Health is low with less than this free.
    pub(super) free_limit: u64,
}

impl Sizes {
    /// What suits a volume. One that does not tell its size is taken to be large.
    pub(super) fn for_volume(volume: Option<Volume>, free_limit: Option<u64>) -> Sizes {
        let total = volume.map(|volume| volume.total_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        Sizes {
            segment_bytes: (total / 16).clamp(MIB / 4, 64 * MIB),
            frame_bytes: 2 * MIB as usize,
            reserve_bytes: (total / 32).clamp(SECTOR_BYTES, 16 * MIB),
            free_limit: free_limit.unwrap_or((total / 8).min(256 * MIB)),
        }
    }

    /// The part of the reserve that no frame may take: only housekeeping, which gives room back.
    pub(super) fn last_reserve_bytes(&self) -> u64 {
        self.reserve_bytes / 2
    }
}

pub(super) struct Space {
    /// As last measured.
    pub(super) free_bytes: u64,
    pub(super) low: bool,
    reserved_bytes: u64,
    /// Stays open, so that giving part of it up needs no descriptor.
    reserve: Option<NamedFile>,
    /// The reserve could not be taken although there was room. That is logged once, and holds no publisher.
    is_reserve_faulty: bool,
}

impl Space {
    pub(super) fn new() -> Space {
        Space { free_bytes: u64::MAX, low: false, reserved_bytes: 0, reserve: None, is_reserve_faulty: false }
    }

    pub(super) fn measure(&mut self, folder: &Folder) {
        let volume = folder.disk.volume().ok().filter(|volume| volume.total_bytes > 0);
        self.free_bytes = volume.map_or(u64::MAX, |volume| volume.free_bytes);
    }

    /// What housekeeping can have.
    pub(super) fn free_and_reserved_bytes(&self) -> u64 {
        self.free_bytes.saturating_add(self.reserved_bytes)
    }

    /// Measures, takes as much of the reserve as leaves the same again free, and decides if room is low.
    pub(super) fn refresh(&mut self, folder: &Folder, sizes: &Sizes) {
        self.measure(folder);
        for bytes in [sizes.reserve_bytes, sizes.last_reserve_bytes()] {
            if self.reserved_bytes < bytes && self.free_bytes / 2 >= bytes {
                self.take_reserve(folder, bytes);
                self.measure(folder);
            }
        }
        // The margin keeps publishers from being held and let go with every frame.
        let margin = if self.low { sizes.reserve_bytes / 4 } else { 0 };
        self.low = self.reserved_bytes < sizes.reserve_bytes && !self.is_reserve_faulty
            || self.free_bytes < sizes.free_limit.saturating_add(margin);
    }

    fn take_reserve(&mut self, folder: &Folder, bytes: u64) {
        let file = self.reserve.take().map_or_else(|| folder.create(RESERVE), Ok);
        let taken = file.and_then(|file| file.allocate(bytes).map(|()| file));
        let was_faulty = std::mem::take(&mut self.is_reserve_faulty);
        match taken {
            Ok(file) => {
                (self.reserve, self.reserved_bytes) = (Some(file), bytes);
                return;
            }
            Err(Failure::Full(_)) => {}
            Err(Failure::Transient(error) | Failure::Fatal(error)) => {
                self.is_reserve_faulty = true;
                if !was_faulty {
                    tracing::warn!("the store holds no room back for a full disk: {error}");
                }
            }
        }
        self.reserved_bytes = 0;
        folder.discard(RESERVE);
    }

    /// Gives up the reserve, down to `keep_bytes`. Returns whether that freed anything.
    pub(super) fn release(&mut self, folder: &Folder, keep_bytes: u64) -> bool {
        self.low = true;
        if self.reserved_bytes <= keep_bytes {
            return false;
        }
        let kept =
            keep_bytes > 0 && self.reserve.as_ref().is_some_and(|file| file.truncate(keep_bytes).is_ok());
        self.reserved_bytes = if kept { keep_bytes } else { 0 };
        if !kept {
            self.reserve = None;
            folder.discard(RESERVE);
        }
        self.measure(folder);
        true
    }
}
