//! `leveret definitions`: users, virtual hosts and topology, out of a broker and into one.

use std::fs::{OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde::Deserialize;
use serde_json::Value as Json;
use tempfile::NamedTempFile;

use super::client::{Api, items, typed};
use super::columns::counted;
use super::target::{Scope, explain_missing_vhost, scoped_path};
use super::terminal;
use crate::error::{Error, ErrorKind};
use crate::management::definitions::MAX_DEFINITIONS_BYTES;
use crate::management::json::{FeatureFlag, ImportReport};
use crate::text_file;

const ROUTE: &str = "/api/definitions";
/// The feature flag of a broker that knows `dry_run` and `strict`. Any other ignores them, and imports.
const CHECKED_IMPORT_FLAG: &str = "leveret_import_dry_run";
/// An export holds password hashes, so only its owner may read it.
const EXPORT_MODE: u32 = 0o600;

/// Export or import users, virtual hosts, queues, exchanges, bindings and policies
#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a broker's definitions in RabbitMQ's JSON, password hashes included
    Export {
        /// Where to write [default: standard output]
        file: Option<PathBuf>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Add definitions to a broker, and list any that it cannot honour
    Import(ImportOptions),
}

#[derive(Args)]
pub(super) struct ImportOptions {
    /// What to read, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    scope: Scope,
    /// Report what an import would do, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Change nothing, and fail, if anything would be left out or anybody would gain rights
    #[arg(long)]
    strict: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// As much of a set of definitions as the command needs. The broker checks the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    users: Vec<Item>,
    vhosts: Vec<Item>,
    permissions: Vec<Item>,
    exchanges: Vec<Item>,
    /// Every export has this list, even if it is empty.
    queues: Option<Vec<Item>>,
    bindings: Vec<Item>,
    policies: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    vhost: Option<String>,
}

pub(super) fn run(command: &Command) -> Result<(), Error> {
    match command {
        Command::Export { file, scope } => export(file.as_deref().filter(|file| *file != "-"), scope),
        Command::Import(options) => import(options),
    }
}

fn export(file: Option<&Path>, scope: &Scope) -> Result<(), Error> {
    let (api, vhost) = scope.resolve()?;
    let vhost = vhost.as_deref();
    let spinner = terminal::spinner("exporting".into());
    let definitions =
        api.get(&scoped_path(ROUTE, vhost)).map_err(|cause| explain_missing_vhost(cause, vhost))?;
    drop(spinner);
    let outline: Outline = typed(&definitions);
    if outline.queues.is_none() {
        return Err(Error::new(ErrorKind::Io, "the answer holds no definitions; check the port of --url"));
    }
    let Some(file) = file else { return terminal::print(format_args!("{definitions:#}")) };
    write_private(file, &format!("{definitions:#}\n"))
        .map_err(|cause| Error::io(format_args!("cannot write {}", file.display()), &cause))?;
    let source = vhost.map(|vhost| format!(" of vhost '{vhost}' alone")).unwrap_or_default();
    terminal::print(format_args!("Wrote {}{source} to {}.", outline.contents(), file.display()))
}

/// Writes a file that only its owner can read. A link is followed, and a device or a pipe keeps its mode.
fn write_private(path: &Path, text: &str) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(false).mode(EXPORT_MODE).open(path)?;
        if !file.metadata()?.is_file() {
            return file.write_all(text.as_bytes());
        }
        file.set_permissions(Permissions::from_mode(EXPORT_MODE))?;
        file.set_len(0)?;
        file.write_all(text.as_bytes())?;
        return file.sync_all();
    }
    // An earlier export is replaced only by a whole one.
    let mut draft = NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

fn import(options: &ImportOptions) -> Result<(), Error> {
    let (text, outline) = read(&options.file)?;
    let (api, vhost) = options.scope.resolve()?;
    let vhost = vhost.as_deref();
    if let Some(vhost) = vhost.filter(|_| options.scope.vhost.is_none()) {
        outline.check_confined(vhost)?;
    }
    let mut path = scoped_path(ROUTE, vhost);
    if options.dry_run || options.strict {
        check_flags_are_known(&api)?;
        path += &format!("?dry_run={}&strict={}", options.dry_run, options.strict);
    }
    let spinner = terminal::spinner(if options.dry_run { "checking" } else { "importing" }.into());
    let (answer, failure) = api.post_with_details(&path, &text)?;
    drop(spinner);
    let report: ImportReport = typed(&answer);
    print_report(options, &outline, &report, failure.is_some())?;
    failure.map_or(Ok(()), |cause| Err(explain_missing_vhost(cause, vhost)))
}

/// The text of `file`, and its outline.
fn read(file: &Path) -> Result<(String, Outline), Error> {
    let max_bytes = MAX_DEFINITIONS_BYTES as u64;
    let (name, text) = match file == "-" {
        true => {
            ("standard input".into(), text_file::read_from(Ok(io::stdin()), "standard input", max_bytes)?)
        }
        false => (file.display().to_string(), text_file::read(file, max_bytes)?),
    };
    let json = serde_json::from_str(&text)
        .map_err(|cause| Error::invalid(format!("{name} is not JSON: {cause}")))?;
    Ok((text, typed(&json)))
}

fn check_flags_are_known(api: &Api) -> Result<(), Error> {
    let flags = match api.get("/api/feature-flags") {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Json::Null,
        flags => flags?,
    };
    if items::<FeatureFlag>(&flags).any(|(_, flag)| flag.name == CHECKED_IMPORT_FLAG) {
        return Ok(());
    }
    let text =
        "this broker does not know --dry-run and --strict, and would import regardless; nothing was sent";
    Err(Error::new(ErrorKind::Unsupported, text))
}

fn print_report(
    options: &ImportOptions,
    outline: &Outline,
    report: &ImportReport,
    has_failed: bool,
) -> Result<(), Error> {
    let lists = [
        ("Left out:", &report.skipped),
        ("Users gain rights:", &report.widened),
        ("Refused:", &report.failed),
        ("Would be overwritten:", &report.overwritten),
    ];
    let is_clean = lists.iter().all(|(_, list)| list.is_empty());
    if has_failed && is_clean {
        return Ok(());
    }
    if options.json {
        return terminal::print_json(report);
    }
    let contents = outline.contents();
    terminal::print(match (options.dry_run, has_failed, report.skipped.is_empty()) {
        (true, ..) => format!("Checked {contents}, and changed nothing."),
        (_, true, _) => format!("Read {contents}."),
        (.., true) => format!("Imported {contents}."),
        (.., false) => format!("Read {contents}. Imported all but:"),
    })?;
    // "Imported all but:" is itself the heading of the first list.
    let has_first_heading = !options.dry_run && !has_failed;
    for (index, (heading, list)) in lists.into_iter().enumerate().filter(|(_, (_, list))| !list.is_empty()) {
        if index > 0 || !has_first_heading {
            terminal::print(heading)?;
        }
        list.iter().try_for_each(|line| terminal::print(format_args!("- {}", terminal::escaped(line))))?;
    }
    Ok(())
}

impl Outline {
    fn queues(&self) -> &[Item] {
        self.queues.as_deref().unwrap_or_default()
    }

    /// Fails if the definitions go beyond `vhost`. An import into it would leave out users and merge in
    /// the other virtual hosts, and a URL alone does not show that this is meant.
    fn check_confined(&self, vhost: &str) -> Result<(), Error> {
        let has_global_items =
            [&self.users, &self.vhosts, &self.permissions].iter().any(|list| !list.is_empty());
        let mut topology =
            [self.queues(), &self.exchanges, &self.bindings, &self.policies].into_iter().flatten();
        if has_global_items || topology.any(|item| item.vhost.as_ref().is_some_and(|own| own != vhost)) {
            return Err(Error::invalid(format!(
                "the URL names vhost '{vhost}', but the definitions go beyond it; add --all-vhosts to import \
                 them as they are, or --vhost to put them all in one"
            )));
        }
        Ok(())
    }

    /// `2 users, 1 queue`.
    fn contents(&self) -> String {
        let lists = [
            (&self.users[..], "user"),
            (&self.vhosts, "vhost"),
            (&self.permissions, "permission"),
            (&self.exchanges, "exchange"),
            (self.queues(), "queue"),
            (&self.bindings, "binding"),
        ];
        let present = lists.into_iter().filter(|(list, _)| !list.is_empty());
        let mut parts: Vec<String> = present.map(|(list, noun)| counted(list.len() as u64, noun)).collect();
        match self.policies.len() {
            0 => {}
            1 => parts.push("1 policy".into()),
            many => parts.push(format!("{many} policies")),
        }
        if parts.is_empty() { "no definitions".into() } else { parts.join(", ") }
    }
}
