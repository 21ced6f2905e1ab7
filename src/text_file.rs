//! Small files that people write, read the same however an editor saved them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::Error;

#[cfg(feature = "client")]
const MAX_SECRET_FILE_BYTES: u64 = 64 << 10;

/// The text of a file of at most `max_bytes`: UTF-8, or whatever its byte-order mark says.
pub fn read(path: &Path, max_bytes: u64) -> Result<String, Error> {
    read_from(File::open(path), path.display(), max_bytes)
}

/// Like [`read`] for any `source`, which errors call `name`.
pub fn read_from(source: io::Result<impl Read>, name: impl Display, max_bytes: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(format_args!("cannot read {name}"), &cause))?;
    if bytes.len() as u64 > max_bytes {
        return Err(Error::invalid(format!("{name} is over the limit of {max_bytes} bytes")));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        // UTF-16 with no byte-order mark is valid UTF-8, with a NUL beside each ASCII letter.
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(Error::invalid(format!("{name} must be text in UTF-8"))),
    }
}

/// The one line of a password file, without its ending. Blank lines are skipped, and spaces are kept.
#[cfg(feature = "client")]
pub fn read_secret(path: &Path) -> Result<String, Error> {
    read_secret_from(File::open(path), path.display())
}

/// Like [`read_secret`] for any `source`, which errors call `name`.
#[cfg(feature = "client")]
pub fn read_secret_from(source: io::Result<impl Read>, name: impl Display) -> Result<String, Error> {
    let text = read_from(source, &name, MAX_SECRET_FILE_BYTES)?;
    let mut lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    match (lines.next(), lines.next()) {
        (Some(secret), None) => Ok(secret.into()),
        _ => Err(Error::invalid(format!("{name} must hold one line, the password"))),
    }
}
