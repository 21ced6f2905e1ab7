//! Watches the room on the volume, and holds some back in a file for when it runs out.

use super::disk::Volume;
use super::folder::Folder;
use super::frame::SECTOR_BYTES;
use super::manifest::RESERVE;

const MIB: u64 = 1 << 20;

/// The sizes by which a store works.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// A segment is sealed once it is this long.
    pub segment_bytes: u64,
    /// A frame takes no further batch once it is this long.
    pub frame_bytes: usize,
    /// The room held back for acks and compaction.
    pub reserve_bytes: u64,
    /// Health is low with less than this free.
    pub free_limit: u64,
}

impl Sizes {
    /// What suits a volume. One that does not tell its size is taken to be large.
    pub(super) fn suiting(volume: Option<Volume>, free_limit: Option<u64>) -> Sizes {
        let total: u64 =
            volume.map(|volume| volume.total_bytes).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        Sizes {
            segment_bytes: (total / 16).clamp(MIB / 4, 64 * MIB),
            frame_bytes: 2 * MIB as usize,
            reserve_bytes: (total / 32).clamp(SECTOR_BYTES, 16 * MIB),
            free_limit: free_limit.unwrap_or((total / 8).min(256 * MIB)),
        }
    }
}

#[derive(Debug)]
pub(super) struct Space {
    /// As last measured.
    pub(super) free_bytes: u64,
    pub(super) low: bool,
    reserved: bool,
}

impl Space {
    pub(super) fn new() -> Space {
        Space { free_bytes: u64::MAX, low: false, reserved: false }
    }

    pub(super) fn measure(&mut self, folder: &Folder) {
        let volume: Option<Volume> = folder.disk.volume().ok().filter(|volume| volume.total_bytes > 0);
        self.free_bytes = volume.map_or(u64::MAX, |volume| volume.free_bytes);
    }

    /// Measures, takes the reserve if it is missing and there is room, and decides whether room is low.
    pub(super) fn review(&mut self, folder: &Folder, sizes: &Sizes) {
        self.measure(folder);
        // The margin keeps publishers from being held and let go with every frame.
        let margin: u64 = if self.low { sizes.reserve_bytes / 4 } else { 0 };
        if !self.reserved && self.free_bytes / 2 >= sizes.reserve_bytes {
            self.reserved =
                folder.create(RESERVE).and_then(|file| file.allocate(sizes.reserve_bytes)).is_ok();
            if !self.reserved {
                folder.discard(RESERVE);
            }
            self.measure(folder);
        }
        self.low = !self.reserved || self.free_bytes < sizes.free_limit.saturating_add(margin);
    }

    /// Gives up the reserve. Returns whether there was one.
    pub(super) fn release(&mut self, folder: &Folder) -> bool {
        folder.discard(RESERVE);
        self.low = true;
        std::mem::take(&mut self.reserved)
    }
}
