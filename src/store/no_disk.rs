//! Stands for `real_disk` on other systems than Unix, where the store has no way to lock and sync a folder.

use std::path::Path;
use std::sync::Arc;

use super::disk::Disk;
use crate::error::{Error, ErrorKind};

/// Refuses the folder `dir`.
pub fn real_disk(dir: &Path) -> Result<Arc<dyn Disk>, Error> {
    let text = format!("cannot open {}: on this system an engine has to be in memory", dir.display());
    Err(Error::new(ErrorKind::Unsupported, text))
}

pub(super) use real_disk as existing;
