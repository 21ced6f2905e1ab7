//! `leveret permissions`.

use clap::{Args, Subcommand};
use serde_json::json;

use super::Group;
use super::output::{Format, delete_in, path};
use crate::cli::client::Api;
use crate::cli::target::{Scope, explain_missing, explain_missing_vhost, name};
use crate::error::Error;
use crate::management::json::{Permission, TopicPermission};

pub(super) type Options = Group<Verb, Target>;

#[derive(Args)]
pub(in crate::cli) struct Target {
    /// Topic permissions, which limit the routing keys at one topic exchange
    #[arg(long)]
    topic: bool,
    /// With --topic, that exchange [default for a delete: all]
    #[arg(long, value_name = "NAME", value_parser = name)]
    exchange: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the permissions
    List,
    /// Replace a user's rights. Each is a regular expression for names; one that is left out covers none
    Set(Grant),
    /// Shut a user out of the virtual host
    Delete {
        /// The user's name
        #[arg(value_parser = name)]
        user: String,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Grant {
    /// The user's name
    #[arg(value_parser = name)]
    user: String,
    /// What the user may declare and delete
    #[arg(long, value_name = "PATTERN", default_value = "", hide_default_value = true)]
    configure: String,
    /// What the user may publish to
    #[arg(long, value_name = "PATTERN", default_value = "", hide_default_value = true)]
    write: String,
    /// What the user may consume from
    #[arg(long, value_name = "PATTERN", default_value = "", hide_default_value = true)]
    read: String,
}

pub(super) fn run(Options { verb, target, format }: Options) -> Result<(), Error> {
    let Target { topic, exchange, scope } = target;
    let verb = verb.unwrap_or(Verb::List);
    match (topic, exchange) {
        (true, exchange) => run_for_topics(verb, exchange.as_deref(), &scope, &format),
        (false, None) => run_for_names(verb, &scope, &format),
        (false, Some(_)) => Err(Error::invalid("--exchange is for topic permissions; add --topic")),
    }
}

fn run_for_topics(verb: Verb, exchange: Option<&str>, scope: &Scope, format: &Format) -> Result<(), Error> {
    const ROUTE: &str = "topic-permissions";
    match verb {
        Verb::List => {
            let mut list = list(scope, ROUTE)?;
            if let Some((rows, exchange)) = list.as_array_mut().zip(exchange) {
                rows.retain(|row| row["exchange"] == exchange);
            }
            let head = ["VHOST", "USER", "EXCHANGE", "WRITE", "READ"];
            format
                .print(&list, head, |it: TopicPermission| [it.vhost, it.user, it.exchange, it.write, it.read])
        }
        Verb::Set(Grant { user, configure, write, read }) => {
            let exchange = exchange.filter(|_| configure.is_empty());
            let exchange = exchange.ok_or_else(|| {
                Error::invalid("a topic permission needs --exchange, and takes no --configure")
            })?;
            let (api, vhost) = scope.resolve_one()?;
            check_names(&api, &vhost, &user)?;
            let body = json!({ "exchange": exchange, "write": write, "read": read });
            api.put(&path(ROUTE, &[&vhost, &user]), &body.to_string())
        }
        Verb::Delete { user } => {
            let (api, vhost) = scope.resolve_one()?;
            let names = Vec::from_iter([&*vhost, &user].into_iter().chain(exchange));
            let deleted = api.delete(&path(ROUTE, &names));
            deleted.map_err(|it| {
                explain_missing(it, format_args!("such topic permission of '{user}' in vhost '{vhost}'"))
            })
        }
    }
}

fn run_for_names(verb: Verb, scope: &Scope, format: &Format) -> Result<(), Error> {
    match verb {
        Verb::List => {
            let head = ["VHOST", "USER", "CONFIGURE", "WRITE", "READ"];
            format.print(&list(scope, "permissions")?, head, |it: Permission| {
                [it.vhost, it.user, it.configure, it.write, it.read]
            })
        }
        Verb::Set(Grant { user, configure, write, read }) => {
            let (api, vhost) = scope.resolve_one()?;
            check_names(&api, &vhost, &user)?;
            let body = json!({ "configure": configure, "write": write, "read": read });
            api.put(&path("permissions", &[&vhost, &user]), &body.to_string())
        }
        Verb::Delete { user } => {
            let (api, vhost) = scope.resolve_one()?;
            delete_in(&api, "permissions", "permission of", &vhost, &user)
        }
    }
}

fn list(scope: &Scope, route: &str) -> Result<serde_json::Value, Error> {
    let (api, vhost) = scope.resolve()?;
    let path =
        vhost.as_ref().map_or_else(|| path(route, &[]), |vhost| path("vhosts", &[vhost]) + "/" + route);
    api.get(&path).map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))
}

/// The API's own refusal does not say which of the two is missing.
fn check_names(api: &Api, vhost: &str, user: &str) -> Result<(), Error> {
    let found = api.get(&(path("vhosts", &[vhost]) + "?disable_stats=true"));
    found.map_err(|cause| explain_missing_vhost(cause, Some(vhost)))?;
    api.get(&path("users", &[user]))
        .map(drop)
        .map_err(|it| explain_missing(it, format_args!("user '{user}'")))
}
