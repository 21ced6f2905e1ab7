//! `leveret exchanges`.

use clap::Subcommand;
use serde_json::json;

use super::Group;
use super::output::{cell, list_in, object, path, put_in};
use crate::cli::columns::per_second;
use crate::cli::target::{Scope, explain_missing, name};
use crate::error::Error;
use crate::management::json::{Exchange, Object};

pub(super) type Options = Group<Verb, Scope>;

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the exchanges
    List,
    /// Make an exchange, or check that the one of that name is the same
    Declare {
        /// The exchange's name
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
        /// The exchange's name
        #[arg(value_parser = name)]
        name: String,
        /// Fail if a binding leads from it
        #[arg(long)]
        if_unused: bool,
    },
}

pub(super) fn run(Options { verb, target: scope, format }: Options) -> Result<(), Error> {
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let list = list_in(&scope, "exchanges")?;
            format.print(&list, ["VHOST", "EXCHANGE", "TYPE", "FLAGS", "IN/S", "ARGUMENTS"], row)
        }
        Verb::Declare { name, kind, transient, auto_delete, internal, arguments } => {
            let body = json!({
                "type": kind, "durable": !transient, "auto_delete": auto_delete, "internal": internal,
                "arguments": arguments,
            });
            put_in(&scope, "exchanges", &name, &body)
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
