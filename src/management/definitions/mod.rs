//! Definitions: users, virtual hosts and topology in RabbitMQ's JSON. The API reads and writes single
//! objects in the same form. Nothing here needs HTTP or a runtime.
//!
//! An import keeps only the file's text. It walks the `document` once to check it, and again to `apply`
//! each `step` that the `plan` makes of an item. A dry run applies the steps to a `scratch` engine.

mod apply;
mod document;
mod import;
mod overwrites;
pub(super) mod parameter;
mod plan;
pub(super) mod read;
mod report;
mod rights;
mod scratch;
pub(super) mod shovel;
mod step;
pub(super) mod unsupported;
pub(super) mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(super) use import::{Import, Outcome};

pub use super::json::ImportReport as Report;
use crate::engine::Core;
use crate::error::Error;
use crate::sync::block_on;

/// The largest file of definitions.
pub const MAX_DEFINITIONS_BYTES: usize = 128 << 20;

/// Imports the file at `path`, and waits until that is on disk.
pub fn import_file(core: &Core, path: &Path) -> Result<Report, Error> {
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_DEFINITIONS_BYTES as u64 + 1).read_to_end(&mut text))
        .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), &cause))?;
    let imported = match text.len() {
        0..=MAX_DEFINITIONS_BYTES => import_bytes(core, &text),
        _ => Err(Error::invalid(format!("definitions are limited to {} MiB", MAX_DEFINITIONS_BYTES >> 20))),
    };
    imported.map_err(|error| Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Imports `text`, and waits until that is on disk.
pub fn import_text(core: &Core, text: &str) -> Result<Report, Error> {
    import_bytes(core, text.as_bytes())
}

fn import_bytes(core: &Core, text: &[u8]) -> Result<Report, Error> {
    let import = Import { core, only: None, importer: None, dry_run: false, strict: false };
    match block_on(import.run(text))? {
        Outcome::Done(report) => Ok(report),
        Outcome::Failed(failure) => Err(Error::invalid(failure.reason)),
    }
}
