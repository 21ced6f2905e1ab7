//! Watches the room on the volume, and holds some back in a file for when it runs out.

use super::disk::Volume;
use super::folder::{Failure, Folder, NamedFile};
use super::frame::SECTOR_BYTES;
use super::manifest::RESERVE;
use crate::error::Error;

const MIB: u64 = 1 << 20;

/// The sizes by which a store works.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// A segment is sealed once it is this long.
    pub(super) segment_bytes: u64,
    /// A frame takes no further batch once it is this long.
    pub(super) frame_bytes: usize,
    /// The least room that is held back for acks and compaction.
    pub(super) reserve_bytes: u64,
    /// Health is low with less than this free.
    pub(super) free_limit: u64,
    /// A checkpoint is written once the changes to entries take this much memory, if not before.
    pub(super) max_changes_bytes: u64,
}

impl Sizes {
    /// The sizes that suit `volume`. One that does not tell its size is taken to be large.
    pub(super) fn for_volume(volume: Option<Volume>, free_limit: Option<u64>, memory_limit: u64) -> Sizes {
        let total = volume.map(|volume| volume.total_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        Sizes {
            segment_bytes: (total / 16).clamp(MIB / 4, 64 * MIB),
            frame_bytes: 2 * MIB as usize,
            reserve_bytes: (total / 32).clamp(SECTOR_BYTES, 16 * MIB),
            free_limit: free_limit.unwrap_or((total / 8).min(256 * MIB)),
            max_changes_bytes: (memory_limit / 16).clamp(MIB / 16, 64 * MIB),
        }
    }

    /// Freeing less than this is not worth the syncs that it takes.
    pub(super) fn min_gain_bytes(&self) -> u64 {
        (self.segment_bytes / 16).max(2 * SECTOR_BYTES)
    }
}

/// The free room as last measured, and the reserve.
pub(super) struct Space {
    folder: Folder,
    sizes: Sizes,
    free_bytes: u64,
    is_low: bool,
    reserved_bytes: u64,
    /// The part of the reserve that no frame may take. It is for housekeeping, which gives room back.
    last_reserve_bytes: u64,
    /// Stays open, so that giving part of it up needs no descriptor.
    reserve: Option<NamedFile>,
    /// The reserve could not be taken although there was room. That is logged once, and holds no publisher.
    is_reserve_faulty: bool,
}

impl Space {
    /// Measures the room at once, since the first publisher may come before the first refresh.
    pub(super) fn new(folder: Folder, sizes: Sizes) -> Space {
        let free_bytes = folder.free_bytes();
        let is_low = free_bytes < sizes.free_limit;
        Space {
            folder,
            sizes,
            free_bytes,
            is_low,
            reserved_bytes: 0,
            last_reserve_bytes: sizes.reserve_bytes / 2,
            reserve: None,
            is_reserve_faulty: false,
        }
    }

    pub(super) fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub(super) fn is_low(&self) -> bool {
        self.is_low
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// How large the whole reserve should be.
    pub(super) fn reserve_bytes(&self) -> u64 {
        self.sizes.reserve_bytes / 2 + self.last_reserve_bytes
    }

    /// Whether any room is held back now.
    pub(super) fn has_reserve(&self) -> bool {
        self.reserved_bytes > 0
    }

    /// Whether a [`refresh`](Space::refresh) would leave the whole reserve taken.
    pub(super) fn can_fill_reserve(&self) -> bool {
        self.reserved_bytes.max(self.free_bytes / 2) >= self.reserve_bytes()
    }

    /// Sizes the last of the reserve to hold a checkpoint of `bytes`. It goes by doublings, so the file seldom changes.
    pub(super) fn fit_reserve_to(&mut self, bytes: u64) {
        let (least, needed) = (self.sizes.reserve_bytes / 2, bytes + bytes / 8);
        self.last_reserve_bytes = least * needed.div_ceil(least.max(1)).next_power_of_two();
    }

    /// The room that housekeeping can have.
    pub(super) fn free_and_reserved_bytes(&self) -> u64 {
        self.free_bytes.saturating_add(self.reserved_bytes)
    }

    /// Asks the file system how many bytes are free.
    pub(super) fn measure(&mut self) -> u64 {
        self.free_bytes = self.folder.free_bytes();
        self.free_bytes
    }

    /// Measures, takes as much of the reserve as leaves the same again free, and decides if room is low.
    pub(super) fn refresh(&mut self) {
        if self.reserved_bytes / 2 > self.reserve_bytes() {
            self.shrink_reserve(self.reserve_bytes());
        }
        self.measure();
        for bytes in [self.reserve_bytes(), self.last_reserve_bytes] {
            if self.reserved_bytes < bytes && self.free_bytes / 2 >= bytes {
                self.take_reserve(bytes);
                self.measure();
            }
        }
        // The margin keeps publishers from being held and let go with every frame.
        let margin = if self.is_low { self.sizes.reserve_bytes / 4 } else { 0 };
        self.is_low = self.reserved_bytes < self.reserve_bytes() && !self.is_reserve_faulty
            || self.free_bytes < self.sizes.free_limit.saturating_add(margin);
    }

    fn take_reserve(&mut self, bytes: u64) {
        let file = self.reserve.take().map_or_else(|| self.folder.create(RESERVE), Ok);
        let was_faulty = std::mem::take(&mut self.is_reserve_faulty);
        match file.and_then(|file| file.allocate(bytes).map(|()| file)) {
            Ok(file) => {
                (self.reserve, self.reserved_bytes) = (Some(file), bytes);
                return;
            }
            Err(Failure::Full(_)) => {}
            Err(failure) => {
                self.is_reserve_faulty = true;
                if !was_faulty {
                    tracing::warn!("the store holds no room back for a full disk: {}", Error::from(failure));
                }
            }
        }
        self.reserved_bytes = 0;
        self.folder.discard(RESERVE);
    }

    /// Gives up the part of the reserve that frames may use. Returns whether that freed anything.
    pub(super) fn release_for_frames(&mut self) -> bool {
        self.release(self.last_reserve_bytes)
    }

    /// Gives up the whole reserve. Returns whether that freed anything.
    pub(super) fn release_all(&mut self) -> bool {
        self.release(0)
    }

    fn release(&mut self, keep_bytes: u64) -> bool {
        self.is_low = true;
        self.shrink_reserve(keep_bytes)
    }

    fn shrink_reserve(&mut self, keep_bytes: u64) -> bool {
        if self.reserved_bytes <= keep_bytes {
            return false;
        }
        self.reserve.take_if(|file| keep_bytes == 0 || file.truncate(keep_bytes).is_err());
        self.reserved_bytes = keep_bytes;
        if self.reserve.is_none() {
            self.reserved_bytes = 0;
            self.folder.discard(RESERVE);
        }
        self.measure();
        true
    }
}
