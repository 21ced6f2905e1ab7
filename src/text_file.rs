//! Small files that people write, read the same however an editor saved them.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::Error;

/// The text of a file of at most `max_bytes`: UTF-8, or whatever its byte-order mark says.
pub fn read(path: &Path, max_bytes: u64) -> Result<String, Error> {
    read_from(File::open(path), path.display(), max_bytes)
}

/// The same for any `source`, which errors call `name`.
pub fn read_from(source: io::Result<impl Read>, name: impl Display, max_bytes: u64) -> Result<String, Error> {
    let mut bytes: Vec<u8> = Vec::new();
    source
        .and_then(|source| source.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::io(format_args!("cannot read {name}"), &cause))?;
    if bytes.len() as u64 > max_bytes {
        return Err(Error::invalid(format!("{name} is over the limit of {max_bytes} bytes")));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::invalid(format!("{name} must be text in UTF-8"))),
    }
}
