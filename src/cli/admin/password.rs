//! Reads a new password. It is never an argument, since anybody can list those.

use std::io::{self, IsTerminal};
use std::path::Path;

use console::Term;

use crate::error::Error;
use crate::text_file;

/// The one line of `file`. Without one, or for `-`, that of standard input, or else what is typed twice.
pub(super) fn read(file: Option<&Path>) -> Result<String, Error> {
    if let Some(file) = file.filter(|file| *file != "-") {
        return text_file::read_secret(file);
    }
    let terminal = Term::stderr();
    if !(io::stdin().is_terminal() && terminal.is_term()) {
        return text_file::read_secret_from(Ok(io::stdin()), "standard input");
    }
    let ask = |prompt: &str| {
        let typed = terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
        typed.map_err(|cause| Error::io("cannot read the password", &cause))
    };
    match (ask("New password: ")?, ask("Once more: ")?) {
        (password, again) if password == again && !password.is_empty() => Ok(password),
        _ => Err(Error::invalid("the two passwords differ, or are empty; nothing was changed")),
    }
}
