//! `leveret users reset-password`: a way back in through the folder of a broker that is not running.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use clap::Args;

use super::password;
use crate::cli::target::name;
use crate::cli::terminal;
use crate::engine::access::Role;
use crate::engine::{Owner, Settings};
use crate::error::{Error, ErrorKind};
use crate::sync::block_on;

#[derive(Args)]
pub(in crate::cli) struct Options {
    /// The user's name
    #[arg(value_parser = name)]
    user: String,
    /// The broker's data folder
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// A file whose one line is the new password [default: standard input]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Also give the tag administrator, and make the user if there is none of that name
    #[arg(long)]
    administrator: bool,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let (name, dir) = (&options.user, options.data_dir.display());
    // Opening a folder with no manifest would make a new broker in it.
    let manifest = options.data_dir.join("manifest").metadata();
    let owner = manifest
        .map_err(|cause| Error::io(format_args!("cannot find a broker's data in {dir}"), &cause))?
        .uid();
    if owner != rustix::process::geteuid().as_raw() {
        let text = format!(
            "{dir} belongs to user {owner}; run this as that user, so that the broker can read what it writes"
        );
        return Err(Error::new(ErrorKind::AccessRefused, text));
    }
    let engine = Owner::open(&options.data_dir, Settings::default())?;
    let mut tags = match engine.access.user(name) {
        Ok(user) => user.tags.clone(),
        Err(_) if options.administrator => Vec::new(),
        Err(_) => return Err(no_such_user(&engine, name)),
    };
    if options.administrator && !tags.iter().any(|tag| tag == "administrator") {
        tags.push("administrator".into());
    }
    let password = block_on(engine.access.hash(&password::read(options.password_file.as_deref())?))?;
    block_on(engine.access.put_user(name, tags, Some(password)))?;
    engine.close()?;
    terminal::print(format_args!("User '{}' has the new password.", terminal::escaped(name)))
}

fn no_such_user(engine: &Owner, name: &str) -> Error {
    let users = engine.access.users();
    let known = users.iter().filter(|user| user.has_role(Role::Administrator)).map(|user| &*user.name);
    let known: Vec<&str> = known.take(10).collect();
    let text = format!(
        "there is no user '{name}'; add --administrator to make one. The administrators are {known:?}"
    );
    Error::new(ErrorKind::NotFound, text)
}
