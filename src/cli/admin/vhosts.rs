//! `leveret vhosts`.

use clap::{Args, Subcommand};
use serde::Serialize;

use super::Group;
use super::output::path;
use crate::cli::columns::number;
use crate::cli::target::{OverHttp, explain_missing_vhost, name};
use crate::cli::terminal::to_json;
use crate::error::Error;
use crate::management::json::Vhost;

pub(super) type Options = Group<Verb, OverHttp>;

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the virtual hosts
    List,
    /// Add a virtual host, in which you then have every right, or change what is given of one
    #[command(visible_alias = "add")]
    Set(Change),
    /// Delete a virtual host with all its queues and messages, without asking
    Delete {
        /// The virtual host's name
        #[arg(value_parser = name)]
        name: String,
    },
}

#[derive(Args, Serialize)]
pub(in crate::cli) struct Change {
    /// The virtual host's name
    #[arg(value_parser = name)]
    #[serde(skip)]
    name: String,
    /// Free text, for people to read
    #[arg(long, value_name = "TEXT")]
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    /// Free labels, with commas between them
    #[arg(long, value_name = "TAGS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    tags: Option<String>,
    /// The type of a queue that names none: classic, quorum or stream
    #[arg(long, value_name = "TYPE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    default_queue_type: Option<String>,
}

pub(super) fn run(Options { verb, target: broker, format }: Options) -> Result<(), Error> {
    let api = broker.api()?;
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let head = ["VHOST", "MESSAGES", "QUEUE TYPE", "TAGS", "DESCRIPTION"];
            format.print(&api.get("/api/vhosts")?, head, |Vhost { definition, depths, .. }| {
                let about = definition.inline;
                [
                    definition.name,
                    number(depths.messages),
                    about.default_queue_type,
                    about.tags.join(","),
                    about.description,
                ]
            })
        }
        Verb::Set(change) => api.put(&path("vhosts", &[&change.name]), &to_json(&change)),
        Verb::Delete { name } => {
            api.delete(&path("vhosts", &[&name])).map_err(|cause| explain_missing_vhost(cause, Some(&name)))
        }
    }
}
