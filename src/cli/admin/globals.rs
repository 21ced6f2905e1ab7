//! `leveret global-parameters`.

use clap::Subcommand;
use serde_json::{Value as Json, json};

use super::Group;
use super::output::path;
use crate::cli::target::{OverHttp, explain_missing, name};
use crate::error::Error;
use crate::management::json::GlobalParameter;

const ROUTE: &str = "global-parameters";

pub(super) type Options = Group<Verb, OverHttp>;

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the global parameters
    List,
    /// Add or replace one
    Set {
        /// The parameter's name
        #[arg(value_parser = name)]
        name: String,
        /// In JSON, so a text has quotes
        #[arg(value_parser = |text: &str| text.parse::<Json>())]
        value: Json,
    },
    /// Delete one
    Delete {
        /// The parameter's name
        #[arg(value_parser = name)]
        name: String,
    },
}

pub(super) fn run(Options { verb, target: broker, format }: Options) -> Result<(), Error> {
    let api = broker.api()?;
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let row = |it: GlobalParameter| [it.name, it.value.to_string()];
            format.print(&api.get(&path(ROUTE, &[]))?, ["NAME", "VALUE"], row)
        }
        Verb::Set { name, value } => api.put(&path(ROUTE, &[&name]), &json!({ "value": value }).to_string()),
        Verb::Delete { name } => {
            let deleted = api.delete(&path(ROUTE, &[&name]));
            deleted.map_err(|cause| explain_missing(cause, format_args!("global parameter '{name}'")))
        }
    }
}
