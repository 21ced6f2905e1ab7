//! `leveret shovels`: lists, saves, restarts and deletes a broker's shovels.

use clap::{Args, Subcommand};
use serde_json::{Value as Json, json};

use super::client::{Api, items, segment};
use super::columns::Align::{Left, Right};
use super::columns::{number, table};
use super::target::{Scope, explain_missing, explain_missing_vhost, name, scoped_path};
use super::terminal;
use crate::error::Error;
use crate::management::json::{Object, Shovel};

/// List the shovels, with what each has moved and why any is down; or change one
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Options {
    #[command(subcommand)]
    change: Option<Change>,
    #[command(flatten)]
    scope: Scope,
    /// Print all that the API says about each shovel, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Change {
    /// Make a shovel, or replace its whole definition
    Set {
        #[command(flatten)]
        shovel: Named,
        /// Its definition: src-uri=amqp://user@host?password_file=FILE src-queue=jobs dest-uri=amqp://
        /// dest-queue=jobs. The broker reads FILE. A value that starts with { or [ is JSON
        #[arg(value_name = "KEY=VALUE", required = true)]
        keys: Vec<String>,
    },
    /// Have a shovel connect again at once
    Restart(Named),
    /// Stop a shovel and delete it. Its queues stay
    Delete(Named),
}

#[derive(Args)]
struct Named {
    /// The shovel's name
    #[arg(value_parser = name)]
    name: String,
    #[command(flatten)]
    scope: Scope,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    match &options.change {
        None => list(options),
        Some(Change::Set { shovel, keys }) => {
            let value = keys.iter().enumerate().map(entry).collect::<Result<Object, Error>>()?;
            let (api, vhost) = shovel.scope.resolve()?;
            let vhost = vhost.as_deref().unwrap_or("/");
            let path = format!("/api/parameters/shovel/{}/{}", segment(vhost), segment(&shovel.name));
            api.put(&path, &json!({ "value": value }).to_string())
                .map_err(|cause| explain_missing_vhost(cause, Some(vhost)))?;
            terminal::print("Saved. `leveret shovels` shows whether it runs.")
        }
        Some(Change::Restart(shovel)) => {
            shovel.delete("/restart").and_then(|()| terminal::print("Restarted."))
        }
        Some(Change::Delete(shovel)) => shovel.delete("").and_then(|()| terminal::print("Deleted.")),
    }
}

impl Named {
    /// Sends a `DELETE` to the shovel's path, followed by `suffix`.
    fn delete(&self, suffix: &str) -> Result<(), Error> {
        let ((api, vhost), name): ((Api, _), _) = (self.scope.resolve()?, &self.name);
        let vhost = vhost.as_deref().unwrap_or("/");
        api.delete(&format!("/api/shovels/vhost/{}/{}{suffix}", segment(vhost), segment(name)))
            .map_err(|cause| explain_missing(cause, format_args!("shovel '{name}' in vhost '{vhost}'")))
    }
}

/// Reads the `KEY=VALUE` at `index`. An error does not quote it, as it may hold a password.
fn entry((index, text): (usize, &String)) -> Result<(String, Json), Error> {
    let wrong = |fault: &str| Error::invalid(format!("argument {} of the definition {fault}", index + 1));
    let (key, value) = text.split_once('=').ok_or_else(|| wrong("must have the form KEY=VALUE"))?;
    let is_name = ["-queue", "-exchange", "-exchange-key"].iter().any(|end| key.ends_with(end));
    let value = match serde_json::from_str(value) {
        _ if is_name => value.into(),
        Ok(json) => json,
        Err(_) if value.starts_with(['{', '[']) => return Err(wrong("is not valid JSON")),
        Err(_) => value.into(),
    };
    Ok((key.into(), value))
}

fn list(options: &Options) -> Result<(), Error> {
    let (api, vhost) = options.scope.resolve()?;
    let answer = api.get(&scoped_path("/api/shovels", vhost.as_deref()));
    let answer = answer.map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))?;
    if options.json {
        return terminal::print_json(&answer);
    }
    let rows = Vec::from_iter(items::<Shovel>(&answer).map(|(_, shovel)| row(shovel)));
    if rows.is_empty() {
        return terminal::print("No shovels.");
    }
    let head = ["VHOST", "SHOVEL", "STATE", "FROM", "TO", "MOVED", "PENDING", "WHY"].map(String::from);
    terminal::print(table([Left, Left, Left, Left, Left, Right, Right, Left], [head].into_iter().chain(rows)))
}

fn row(
    Shovel { vhost, name, state, blocked_status, ends, forwarded, pending, reason, .. }: Shovel,
) -> [String; 8] {
    let end = |uri: String, queue: Option<String>, exchange: Option<String>| match (queue, exchange) {
        (Some(queue), _) => format!("{uri} {queue}"),
        (None, Some(exchange)) => format!("{uri} exchange {exchange}"),
        (None, None) => uri,
    };
    [
        vhost,
        name,
        if state == "terminated" { "down".into() } else { blocked_status.unwrap_or(state) },
        end(ends.src_uri, ends.src_queue, ends.src_exchange),
        end(ends.dest_uri, ends.dest_queue, ends.dest_exchange),
        number(forwarded),
        number(pending),
        reason.unwrap_or_default(),
    ]
}
