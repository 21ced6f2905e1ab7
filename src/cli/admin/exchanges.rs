//! `leveret exchanges`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::output::{Format, cell, object, path};
use crate::cli::columns::per_second;
use crate::cli::target::{Scope, explain_missing, explain_missing_vhost, name, scoped_path};
use crate::error::Error;
use crate::management::json::{Exchange, Object};

/// List, declare or delete exchanges
#[derive(Args)]
#[command(mut_args(|flag| flag.global(true)))]
pub(in crate::cli) struct Options {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Verb {
    /// List the exchanges
    List,
    /// Make an exchange, or check that the one of that name is the same
    Declare {
        #[arg(value_parser = name)]
        name: String,
        /// Such as direct, fanout, topic or headers
        #[arg(long = "type", value_name = "TYPE", default_value = "direct")]
        kind: String,
        /// Do not keep it across a restart
        #[arg(long)]
        transient: bool,
        /// Delete it with the last binding that leads from it
        #[arg(long)]
        auto_delete: bool,
        /// Let only other exchanges send to it
        #[arg(long)]
        internal: bool,
        /// A JSON object, such as '{"alternate-exchange": "unrouted"}'
        #[arg(long, value_name = "JSON", value_parser = object, default_value = "{}")]
        arguments: Object,
    },
    /// Delete an exchange with its bindings
    Delete {
        #[arg(value_parser = name)]
        name: String,
        /// Fail if a binding leads from it
        #[arg(long)]
        if_unused: bool,
    },
}

pub(super) fn run(Options { verb, scope, format }: Options) -> Result<(), Error> {
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let (api, vhost) = scope.resolve()?;
            let list = api.get(&scoped_path("/api/exchanges", vhost.as_deref()));
            let list = list.map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))?;
            format.print(&list, ["VHOST", "EXCHANGE", "TYPE", "FLAGS", "IN/S", "ARGUMENTS"], row)
        }
        Verb::Declare { name, kind, transient, auto_delete, internal, arguments } => {
            let (api, vhost) = scope.resolve_one()?;
            let body = json!({
                "type": kind, "durable": !transient, "auto_delete": auto_delete, "internal": internal,
                "arguments": arguments,
            });
            let put = api.put(&path("exchanges", &[&vhost, &name]), &body.to_string());
            put.map_err(|cause| explain_missing_vhost(cause, Some(&vhost)))
        }
        Verb::Delete { name, if_unused } => {
            let (api, vhost) = scope.resolve_one()?;
            let deleted =
                api.delete(&format!("{}?if-unused={if_unused}", path("exchanges", &[&vhost, &name])));
            deleted.map_err(|it| explain_missing(it, format_args!("exchange '{name}' in vhost '{vhost}'")))
        }
    }
}

fn row(Exchange { definition: it, message_stats, .. }: Exchange) -> [String; 6] {
    let flags = [(it.durable, "durable"), (it.auto_delete, "auto-delete"), (it.internal, "internal")];
    let flags: Vec<&str> = flags.into_iter().filter_map(|(is_set, word)| is_set.then_some(word)).collect();
    let name = if it.name.is_empty() { "amq.default".into() } else { it.name };
    let rate = per_second(&message_stats.publish_in_details);
    [it.vhost.unwrap_or_default(), name, it.kind, flags.join(","), rate, cell(&it.arguments)]
}
