//! `leveret users`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;

use super::Group;
use super::output::path;
use super::{password, reset};
use crate::cli::client::{Api, typed};
use crate::cli::target::{OverHttp, explain_missing, name};
use crate::error::{Error, ErrorKind};
use crate::management::json::User;

pub(super) type Options = Group<Verb, OverHttp>;

#[derive(Subcommand)]
pub(in crate::cli) enum Verb {
    /// List the users and their tags
    List,
    /// Add a user, or change what is given of one
    #[command(visible_alias = "add")]
    Set(Change),
    /// Delete a user, and close that user's connections
    Delete {
        /// The user's name
        #[arg(value_parser = name)]
        user: String,
    },
    /// Set a password in the data folder of a broker that is not running
    ResetPassword(reset::Options),
}

#[derive(Args)]
pub(in crate::cli) struct Change {
    /// The user's name
    #[arg(value_parser = name)]
    user: String,
    /// The user's tags, such as monitoring,policymaker, or '' for none
    #[arg(long, value_name = "TAGS")]
    tags: Option<String>,
    /// A file whose one line is the password, or - for standard input [default for a new user: -]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Let the user log in only with a client certificate
    #[arg(long, conflicts_with = "password_file")]
    no_password: bool,
}

pub(super) fn run(Options { verb, target: broker, format }: Options) -> Result<(), Error> {
    match verb.unwrap_or(Verb::List) {
        Verb::List => {
            let users = broker.api()?.get("/api/users?columns=name,tags,limits")?;
            format.print(&users, ["USER", "TAGS"], |user: User| [user.name, user.tags.join(",")])
        }
        Verb::Set(change) => set(&broker.api()?, &change),
        Verb::Delete { user } => {
            let deleted = broker.api()?.delete(&path("users", &[&user]));
            deleted.map_err(|cause| explain_missing(cause, format_args!("user '{user}'")))
        }
        Verb::ResetPassword(options) => reset::run(&options),
    }
}

/// The API replaces a user whole, so what is not given is sent back as it is.
fn set(api: &Api, change: &Change) -> Result<(), Error> {
    let path = path("users", &[&change.user]);
    let current: Option<User> = match api.get(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => None,
        answer => Some(typed(&answer?)),
    };
    let tags = change.tags.clone().or_else(|| Some(current.as_ref()?.tags.join(","))).unwrap_or_default();
    let body = match (current, change.password_file.as_deref()) {
        _ if change.no_password => json!({ "tags": tags, "password_hash": "" }),
        (Some(User { password_hash, hashing_algorithm, .. }), None) => {
            json!({ "tags": tags, "password_hash": password_hash, "hashing_algorithm": hashing_algorithm })
        }
        (_, file) => json!({ "tags": tags, "password": password::read(file)? }),
    };
    api.put(&path, &body.to_string())
}
