//! `leveret limits`.

use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};

use super::Group;
use super::output::{cell, list_in, path};
use crate::cli::target::{Scope, explain_missing, name};
use crate::error::Error;
use crate::management::json::Limits;

pub(super) type Options = Group<Verb, Target>;

#[derive(Args)]
pub(in crate::cli) struct Target {
    /// That user's limits, in place of a virtual host's
    #[arg(long, value_name = "NAME", value_parser = name, conflicts_with = "vhost")]
    user: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the limits
    List,
    /// Set a limit. It refuses new ones, and closes or deletes nothing
    Set {
        /// max-connections, or for a virtual host max-queues, or for a user max-channels
        limit: String,
        /// The most that is allowed
        value: u32,
    },
    /// Remove a limit
    Delete {
        /// max-connections, max-queues or max-channels
        limit: String,
    },
}

pub(super) fn run(Options { verb, target, format }: Options) -> Result<(), Error> {
    let Target { user, scope } = target;
    let (limit, value) = match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let row =
                |it: Limits| [it.vhost.unwrap_or_default(), it.user.unwrap_or_default(), cell(&it.value)];
            return format.print(&list(&scope, user.as_deref())?, ["VHOST", "USER", "LIMITS"], row);
        }
        Verb::Set { limit, value } => (limit, Some(value)),
        Verb::Delete { limit } => (limit, None),
    };
    let (api, vhost) = scope.resolve_one()?;
    let (noun, owner) = user.map_or(("vhost", vhost), |user| ("user", user));
    let path = path(&format!("{noun}-limits"), &[&owner, &limit]);
    let changed = value
        .map_or_else(|| api.delete(&path), |value| api.put(&path, &json!({ "value": value }).to_string()));
    changed.map_err(|cause| explain_missing(cause, format_args!("{noun} '{owner}'")))
}

/// Those of `user`, or of the virtual host in `scope`, or else of all of both.
fn list(scope: &Scope, user: Option<&str>) -> Result<Json, Error> {
    let (api, vhost) = scope.resolve()?;
    if let Some(user) = user {
        return api
            .get(&path("user-limits", &[user]))
            .map_err(|it| explain_missing(it, format_args!("user '{user}'")));
    }
    let mut lists = vec![list_in(scope, "vhost-limits")?];
    if vhost.is_none() {
        lists.push(api.get("/api/user-limits")?);
    }
    Ok(lists.iter().filter_map(Json::as_array).flatten().cloned().collect())
}
