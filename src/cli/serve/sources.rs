//! Finds the text of each setting: in the flags, else the environment, else the file, else the base file,
//! else its default.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use ahash::AHashMap;
use clap::ArgMatches;
use toml::de::{DeTable, DeValue};

use super::catalog::{ALL, Kind, Setting};
use crate::cli::client::without_login;
use crate::engine::topology::nearest;
use crate::error::Error;
use crate::text_file;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The variables of the other commands. They start with `LEVERET_` too, and must not stop the broker.
pub(super) const CLIENT_VARIABLES: [&str; 4] =
    ["LEVERET_URL", "LEVERET_HTTP_URL", "LEVERET_FROM", "LEVERET_TO"];

/// Where a value came from. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Default,
    BaseFile,
    File,
    RabbitVariable,
    Variable,
    Flag,
}

/// The unparsed text of one setting. It displays as its origin, never as its text, which may be a password.
pub(super) struct RawValue {
    pub(super) text: String,
    pub(super) rank: Rank,
    origin: String,
}

#[derive(Default)]
pub(super) struct Sources {
    given: AHashMap<&'static str, RawValue>,
    /// The base file's `data_dir`, even if a stronger source overrides it.
    pub(super) base_data_dir: Option<PathBuf>,
    /// Variables such as `LEVERET_PORT=5673`, to warn about. They look like settings, but Kubernetes uses the
    /// same names.
    pub(super) ignored_variables: Vec<String>,
}

impl Sources {
    pub(super) fn gather(
        flags: &ArgMatches,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Sources, Error> {
        let mut sources = Sources::default();
        for setting in ALL {
            if let Some(text) = setting.default {
                sources.add(setting, text, Rank::Default, format!("--{}", setting.flag()))?;
            }
            if let Ok(Some(text)) = flags.try_get_one::<String>(setting.name) {
                sources.add(setting, text, Rank::Flag, format!("--{}", setting.flag()))?;
            }
        }
        for (name, value) in variables {
            sources.read_variable(&name.to_string_lossy(), value)?;
        }
        for (name, rank) in [("base_config", Rank::BaseFile), ("config", Rank::File)] {
            if let Some(path) = sources.path(name) {
                sources.read_file(&path, rank)?;
            }
        }
        Ok(sources)
    }

    pub(super) fn get(&self, name: &str) -> Option<&RawValue> {
        debug_assert!(ALL.iter().any(|setting| setting.name == name), "{name} is not a setting");
        self.given.get(name)
    }

    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(|given| PathBuf::from(&given.text))
    }

    /// Parses the setting `name`, if it is set. `expected` finishes the error "it must be ...".
    pub(super) fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let read = |given: &RawValue| {
            let shown = without_login(&given.text);
            parse(&given.text)
                .ok_or_else(|| Error::invalid(format!("{given} must be {expected}, not {shown:?}")))
        };
        self.get(name).map(read).transpose()
    }

    fn add(&mut self, setting: &Setting, text: &str, rank: Rank, origin: String) -> Result<(), Error> {
        // A file of variables may have been saved with CRLF. A password keeps its spaces.
        let text =
            if setting.kind == Kind::Secret { text.trim_end_matches(['\r', '\n']) } else { text.trim() };
        let given = RawValue { text: text.into(), rank, origin };
        match self.given.get(setting.name) {
            // Docker Compose passes an unset variable on as an empty one.
            _ if text.is_empty() && matches!(rank, Rank::Variable | Rank::RabbitVariable) => {}
            _ if text.is_empty() => return Err(Error::invalid(format!("{given} is empty; leave it out"))),
            Some(other) if other.rank == rank => {
                return Err(Error::invalid(format!("{other} and {given} are the same setting; keep one")));
            }
            Some(other) if other.rank > rank => {}
            _ => drop(self.given.insert(setting.name, given)),
        }
        Ok(())
    }

    fn read_variable(&mut self, name: &str, value: OsString) -> Result<(), Error> {
        let (rank, own_name) = match name.strip_prefix("RABBITMQ_DEFAULT_") {
            Some(rest) => (Rank::RabbitVariable, format!("LEVERET_DEFAULT_{rest}")),
            None if name.starts_with("LEVERET_") => (Rank::Variable, name.into()),
            None => return Ok(()),
        };
        if let Some(setting) = ALL.iter().find(|setting| setting.variable() == own_name) {
            let text = value.to_str().ok_or_else(|| Error::invalid(format!("{name} is not UTF-8")))?;
            return self.add(setting, text, rank, name.into());
        }
        if rank == Rank::RabbitVariable || CLIENT_VARIABLES.contains(&name) {
            return Ok(());
        }
        if describes_a_service(name) {
            // A `_PORT` variable from Kubernetes or Docker holds a URL, so a bare number was probably set by
            // hand.
            if name.ends_with("_PORT")
                && !["_SERVICE_", "_PORT_"].iter().any(|part| name.contains(part))
                && !value.to_string_lossy().contains("://")
            {
                self.ignored_variables.push(name.into());
            }
            return Ok(());
        }
        let names: Vec<String> = ALL.iter().map(Setting::variable).collect();
        let nearest = nearest(name, names.iter().map(String::as_str).chain(CLIENT_VARIABLES));
        let name = name.escape_debug();
        Err(Error::invalid(format!("the variable {name} is not a setting; the nearest is {nearest}")))
    }

    /// Reads a TOML file. No error quotes its text, which may hold a password.
    fn read_file(&mut self, path: &Path, rank: Rank) -> Result<(), Error> {
        let text = text_file::read(path, MAX_FILE_BYTES)?;
        let location = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
            format!("on line {line} of {}", path.display())
        };
        let table = DeTable::parse(&text).map_err(|cause| {
            let (location, cause) = (location(cause.span().unwrap_or_default().start), cause.message());
            Error::invalid(format!(
                "not TOML {location}: {cause}; a line looks like listen = \"127.0.0.1:5672\""
            ))
        })?;
        let keys = || ALL.iter().filter(|setting| !matches!(setting.name, "config" | "base_config"));
        for (key, value) in table.get_ref() {
            let origin = format!("'{}' {}", key.get_ref().escape_debug(), location(key.span().start));
            let name = key.get_ref().replace('-', "_");
            if value.get_ref().is_table() {
                return Err(Error::invalid(format!(
                    "{origin} starts a table; write each setting at the top level"
                )));
            }
            let Some(setting) = keys().find(|setting| setting.name == name) else {
                let nearest = nearest(&name.to_ascii_lowercase(), keys().map(|setting| setting.name));
                return Err(Error::invalid(format!("{origin} is not a setting; the nearest is '{nearest}'")));
            };
            let written = match (value.get_ref(), setting.kind) {
                (DeValue::String(relative), Kind::Path(_)) if !relative.trim().is_empty() => {
                    path.with_file_name(relative.trim()).display().to_string()
                }
                (DeValue::String(written), _) => written.to_string(),
                (_, Kind::Path(_) | Kind::Secret) => {
                    return Err(Error::invalid(format!("{origin} must be text in quotes")));
                }
                (DeValue::Integer(number), _) => number.to_string(),
                (DeValue::Float(number), _) => number.to_string(),
                (DeValue::Boolean(boolean), _) => boolean.to_string(),
                _ => return Err(Error::invalid(format!("{origin} takes one text, number or truth value"))),
            };
            if rank == Rank::BaseFile && setting.name == "data_dir" {
                self.base_data_dir = Some(written.clone().into());
            }
            self.add(setting, &written, rank, origin)?;
        }
        Ok(())
    }
}

/// Whether Kubernetes or Docker's links would set this variable for a service whose name starts with `leveret`.
fn describes_a_service(name: &str) -> bool {
    name.split('_').any(|word| matches!(word, "PORT" | "ENV"))
        || name.ends_with("_SERVICE_HOST")
        || name == "LEVERET_NAME"
}

impl fmt::Display for RawValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)
    }
}
