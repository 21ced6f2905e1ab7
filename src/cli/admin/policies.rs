//! `leveret policies`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::Group;
use super::output::{cell, delete_in, list_in, object, put_in};
use crate::cli::target::{Scope, name};
use crate::error::Error;
use crate::management::json::{Object, Policy};

pub(super) type Options = Group<Verb, Target>;

#[derive(Args)]
pub(in crate::cli) struct Target {
    /// Operator policies, whose limits a queue's own arguments and policy cannot raise
    #[arg(long)]
    operator: bool,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the policies
    List,
    /// Add or replace a policy. Live queues follow it at once
    Set {
        /// The policy's name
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
        /// The policy's name
        #[arg(value_parser = name)]
        name: String,
    },
}

pub(super) fn run(Options { verb, target, format }: Options) -> Result<(), Error> {
    let Target { operator, scope } = target;
    let route = if operator { "operator-policies" } else { "policies" };
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let head = ["VHOST", "POLICY", "PATTERN", "APPLIES TO", "PRIORITY", "DEFINITION"];
            format.print(&list_in(&scope, route)?, head, |it: Policy| {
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
            let body = json!({ "pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to });
            put_in(&scope, route, &name, &body)
        }
        Verb::Delete { name } => {
            let (api, vhost) = scope.resolve_one()?;
            delete_in(&api, route, "policy", &vhost, &name)
        }
    }
}
