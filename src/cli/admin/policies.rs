//! `leveret policies`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::output::{Format, cell, delete_in, object, path};
use crate::cli::target::{Scope, explain_missing_vhost, name, scoped_path};
use crate::error::Error;
use crate::management::json::{Object, Policy};

/// List, set or delete policies
#[derive(Args)]
#[command(mut_args(|flag| flag.global(true)))]
pub(in crate::cli) struct Options {
    #[command(subcommand)]
    verb: Option<Verb>,
    /// Operator policies, whose limits a queue's own arguments and policy cannot raise
    #[arg(long)]
    operator: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Verb {
    /// List the policies
    List,
    /// Add or replace a policy. Live queues follow it at once
    Set {
        #[arg(value_parser = name)]
        name: String,
        /// A regular expression for the names that it applies to
        pattern: String,
        /// A JSON object, such as '{"max-length": 10000}'
        #[arg(value_parser = object)]
        definition: Object,
        /// Of the policies that match a name, only the highest applies
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
        priority: i64,
        /// all, queues, exchanges, classic_queues, quorum_queues or streams
        #[arg(long, value_name = "KIND", default_value = "all")]
        apply_to: String,
    },
    /// Delete a policy
    Delete {
        #[arg(value_parser = name)]
        name: String,
    },
}

pub(super) fn run(Options { verb, operator, scope, format }: Options) -> Result<(), Error> {
    let route = if operator { "operator-policies" } else { "policies" };
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let (api, vhost) = scope.resolve()?;
            let list = api.get(&scoped_path(&path(route, &[]), vhost.as_deref()));
            let list = list.map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))?;
            let head = ["VHOST", "POLICY", "PATTERN", "APPLIES TO", "PRIORITY", "DEFINITION"];
            format.print(&list, head, |it: Policy| {
                [
                    it.vhost.unwrap_or_default(),
                    it.name,
                    it.pattern,
                    it.apply_to,
                    it.priority.to_string(),
                    cell(&it.definition),
                ]
            })
        }
        Verb::Set { name, pattern, definition, priority, apply_to } => {
            let (api, vhost) = scope.resolve_one()?;
            let body = json!({ "pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to });
            let put = api.put(&path(route, &[&vhost, &name]), &body.to_string());
            put.map_err(|cause| explain_missing_vhost(cause, Some(&vhost)))
        }
        Verb::Delete { name } => {
            let (api, vhost) = scope.resolve_one()?;
            delete_in(&api, route, "policy", &vhost, &name)
        }
    }
}
