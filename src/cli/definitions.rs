//! `leveret definitions`: users, virtual hosts and topology, out of a broker and into one.

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use indicatif::ProgressBar;
use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;

use super::client::segment;
use super::columns::counted;
use super::target::{OverHttp, explain_missing, name};
use super::terminal;
use crate::error::Error;
use crate::management::definitions::MAX_DEFINITIONS_BYTES;
use crate::text_file;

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
    Import {
        /// What to read, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        scope: Scope,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(super) struct Scope {
    #[command(flatten)]
    broker: OverHttp,
    /// Only the topology and policies of this virtual host
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
}

pub(super) fn run(command: &Command) -> Result<(), Error> {
    match command {
        Command::Export { file, scope } => export(file.as_deref().filter(|file| *file != "-"), scope),
        Command::Import { file, scope, json } => import(file, scope, *json),
    }
}

impl Scope {
    /// Sends `definitions`, or without any asks for them.
    fn ask(&self, label: &str, definitions: Option<&str>) -> Result<Json, Error> {
        let _spinner: ProgressBar = terminal::spinner(label.into());
        let vhost: &str = self.vhost.as_deref().unwrap_or_default();
        let path: String = format!("/api/definitions/{}", segment(vhost));
        let (api, path) = (self.broker.api()?, path.trim_end_matches('/'));
        definitions
            .map_or_else(|| api.get(path), |text| api.post(path, text))
            .map_err(|cause| explain_missing(cause, format_args!("vhost '{vhost}'")))
    }
}

fn export(file: Option<&Path>, scope: &Scope) -> Result<(), Error> {
    let definitions: Json = scope.ask("exporting", None)?;
    let Some(file) = file else { return terminal::print(format_args!("{definitions:#}")) };
    let text: String = format!("{definitions:#}\n");
    let write = || {
        if file.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
            return std::fs::write(file, &text);
        }
        // Only its owner can read it, and an earlier export is replaced only by a whole one.
        let mut draft: NamedTempFile = NamedTempFile::new_in(std::path::absolute(file)?.with_file_name(""))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(file).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|cause| Error::io(format_args!("cannot write {}", file.display()), &cause))?;
    terminal::print(format_args!("Wrote {} to {}.", contents(&definitions), file.display()))
}

fn import(file: &Path, scope: &Scope, as_json: bool) -> Result<(), Error> {
    let text: String = match file == "-" {
        true => text_file::read_from(Ok(std::io::stdin()), "standard input", MAX_DEFINITIONS_BYTES as u64)?,
        false => text_file::read(file, MAX_DEFINITIONS_BYTES as u64)?,
    };
    let definitions: Json = serde_json::from_str(&text)
        .map_err(|cause| Error::invalid(format!("{} is not JSON: {cause}", file.display())))?;
    let answer: Json = scope.ask("importing", Some(&text))?;
    let skipped: Vec<&str> =
        answer["skipped"].as_array().into_iter().flatten().filter_map(Json::as_str).collect();
    if as_json {
        return terminal::print(json!({ "skipped": skipped }));
    }
    let (verb, ending): (&str, &str) =
        if skipped.is_empty() { ("Imported", "") } else { ("Read", " Imported all but:") };
    terminal::print(format_args!("{verb} {}.{ending}", contents(&definitions)))?;
    skipped.into_iter().try_for_each(|what| terminal::print(format_args!("- {}", terminal::escaped(what))))
}

/// `2 users, 1 queue`.
fn contents(definitions: &Json) -> String {
    let count = |section: &str| definitions[section].as_array().map_or(0, Vec::len) as u64;
    let mut parts: Vec<String> = ["user", "vhost", "permission", "exchange", "queue", "binding"]
        .into_iter()
        .map(|noun| (count(&format!("{noun}s")), noun))
        .filter(|(count, _)| *count > 0)
        .map(|(count, noun)| counted(count, noun))
        .collect();
    match count("policies") {
        0 => {}
        1 => parts.push("1 policy".into()),
        many => parts.push(format!("{many} policies")),
    }
    if parts.is_empty() { "no definitions".into() } else { parts.join(", ") }
}
