//! `leveret find`, `remove` and `redrive`: the messages of a queue that meet some conditions, at any depth.

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::client::{Api, segment, typed};
use super::columns::Align::{Left, Right};
use super::columns::{counted, number, table};
use super::queues::{SHOWN_BODY_BYTES, shown_body};
use super::target::{OverHttp, explain_missing, name};
use super::terminal::{self, escaped, to_json};
use crate::error::{Error, ErrorKind};
use crate::management::json::{FetchedMessage, Found, ProgressLine, Redriven, Removed};

/// Which messages are meant.
#[derive(Args)]
struct Selection {
    /// The queue to go through
    #[arg(value_parser = name)]
    queue: String,
    #[command(flatten)]
    broker: OverHttp,
    /// The virtual host [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
    /// A condition; give it again for each that must hold too. FIELD is message_id, correlation_id, type, routing_key,
    /// headers.NAME, death.reason, death.queue, body_contains, older_than (as in 90s or 2h) or older_than_ms
    #[arg(long = "where", value_name = "FIELD=VALUE", value_parser = condition)]
    conditions: Vec<(String, Json)>,
    /// Only messages in these states [default: ready,delayed]
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<State>,
    /// Only count, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the API's answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum State {
    Ready,
    Delayed,
    Unacked,
}

/// Find the messages in a queue that meet some conditions, and leave them as they are
#[derive(Args)]
pub(super) struct FindOptions {
    #[command(flatten)]
    selection: Selection,
    /// The name is that of a delaying exchange
    #[arg(long)]
    exchange: bool,
    /// Show at most this many
    #[arg(long, short = 'n', value_name = "N", default_value_t = 10)]
    count: u32,
    /// Count the messages by a field, such as death.reason, instead of showing them
    #[arg(long, value_name = "FIELD")]
    count_by: Option<String>,
}

/// Drop the messages in a queue that meet some conditions
#[derive(Args)]
pub(super) struct RemoveOptions {
    #[command(flatten)]
    selection: Selection,
    /// The name is that of a delaying exchange
    #[arg(long)]
    exchange: bool,
    /// Drop every message. Without it, give --where or --state
    #[arg(long, required_unless_present_any = ["conditions", "states", "dry_run"], conflicts_with = "conditions")]
    all: bool,
}

/// Move dead letters that meet some conditions back to the queues where they died
#[derive(Args)]
pub(super) struct RedriveOptions {
    #[command(flatten)]
    selection: Selection,
    /// Move them to this queue instead. They need not be dead letters then
    #[arg(long, value_name = "QUEUE", value_parser = name)]
    to: Option<String>,
}

/// Reads one `--where` as an entry of the API's `where`.
fn condition(text: &str) -> Result<(String, Json), String> {
    let (field, value) = text.split_once('=').ok_or("expected FIELD=VALUE")?;
    if field == "older_than" {
        let age = humantime::parse_duration(value).map_err(|cause| cause.to_string())?;
        return Ok(("older_than_ms".into(), crate::message::whole_ms(age).into()));
    }
    // A shell has no types, so 7 stands for the number and for the text.
    let typed = serde_json::from_str::<Json>(value).ok().filter(|json| json.is_number() || json.is_boolean());
    let either = typed.filter(|json| field.starts_with("headers.") && (json.is_i64() || !json.is_u64()));
    Ok((field.into(), either.map_or_else(|| value.into(), |typed| json!({ "any_of": [value, typed] }))))
}

impl Selection {
    /// Sends the request for `action`, with the fields of `own`, and shows its progress. Returns the answer.
    fn run(&self, action: &str, is_exchange: bool, mut own: Json) -> Result<Json, Error> {
        let conditions: Map<String, Json> = self.conditions.iter().cloned().collect();
        if conditions.len() < self.conditions.len() {
            return Err(Error::invalid(
                "--where names a field twice, and all conditions must hold; give each once",
            ));
        }
        (own["where"], own["progress"]) = (conditions.into(), true.into());
        own["states"] = json!(Some(&self.states).filter(|states| !states.is_empty()));
        let url = self.broker.url()?;
        let (vhost, name) = (self.vhost.as_deref().unwrap_or(url.vhost_or_default()), &self.queue);
        let noun = if is_exchange { "exchange" } else { "queue" };
        let path = format!("/api/{noun}s/{}/{}/{action}", segment(vhost), segment(name));
        let bar = terminal::progress_bar(format!("{action} in '{}'", escaped(name)), 1);
        let show = |line: &Json| {
            let Some(progress) = typed::<ProgressLine>(line).progress else { return false };
            bar.set_length(progress.total);
            bar.set_position(progress.scanned);
            bar.set_message(format!("{} matched", number(progress.matched)));
            true
        };
        let or_to = own["to"].as_str().map(|to| format!(" or no queue '{to}'")).unwrap_or_default();
        (Api::new(&url)?.post_with_progress(&path, &to_json(&own), show)).map_err(|cause| {
            explain_missing(cause, format_args!("{noun} '{name}'{or_to} in vhost '{vhost}'"))
        })
    }
}

pub(super) fn find(options: &FindOptions) -> Result<(), Error> {
    let FindOptions { selection, count_by, .. } = options;
    let count = if selection.dry_run || count_by.is_some() { 0 } else { options.count };
    let truncate = (!selection.json).then_some(SHOWN_BODY_BYTES);
    let request = json!({ "count": count, "count_by": count_by, "truncate": truncate });
    let answer = selection.run("find", options.exchange, request)?;
    if selection.json {
        return terminal::print(answer);
    }
    let found: Found = typed(&answer);
    if let Some(counts) = found.counts.filter(|counts| !counts.is_empty()) {
        let shown = |value: Json| match value {
            Json::Null => "(none)".into(),
            Json::String(text) => text,
            other => other.to_string(),
        };
        let other =
            found.counts_other.filter(|count| *count > 0).map(|count| [number(count), "(other)".into()]);
        let rows = counts.into_iter().map(|it| [number(it.count), shown(it.value)]).chain(other);
        let head = ["MESSAGES".into(), count_by.as_deref().unwrap_or_default().to_uppercase()];
        terminal::print(table([Right, Left], std::iter::once(head).chain(rows)))?;
    } else if !found.messages.is_empty() {
        let head = ["STATE", "MESSAGE ID", "ROUTING KEY", "BYTES", "BODY"].map(String::from);
        let rows = std::iter::once(head).chain(found.messages.into_iter().map(summary));
        terminal::print(table([Left, Left, Left, Right, Left], rows))?;
    }
    terminal::print(format_args!(
        "{} of {} matched.",
        number(found.matched),
        counted(found.scanned, "message")
    ))?;
    if found.unacked_unseen > 0 {
        let unseen = counted(found.unacked_unseen, "unacked message");
        terminal::print(format_args!(
            "{unseen} could not be looked at, as the queue keeps no list of transient ones."
        ))?;
    }
    Ok(())
}

fn summary(message: FetchedMessage) -> [String; 5] {
    let state = match &message.holder {
        None => message.state.clone().unwrap_or_default(),
        Some(holder) => {
            let channel =
                holder.channel_details.as_ref().map(|it| format!(" on {}", it.name)).unwrap_or_default();
            format!("unacked by {}{channel}", holder.consumer_tag.as_deref().unwrap_or("a get"))
        }
    };
    let id = message.properties.get("message_id").and_then(Json::as_str).unwrap_or_default().into();
    [state, id, message.routing_key.clone(), number(message.payload_bytes), shown_body(&message)]
}

pub(super) fn remove(options: &RemoveOptions) -> Result<(), Error> {
    let selection = &options.selection;
    let answer = selection.run("remove", options.exchange, json!({ "dry_run": selection.dry_run }))?;
    if selection.json {
        return terminal::print(answer);
    }
    let (Removed { matched, .. }, verb) =
        (typed(&answer), if selection.dry_run { "Would remove" } else { "Removed" });
    terminal::print(format_args!(
        "{verb} {} from '{}'.",
        counted(matched, "message"),
        escaped(&selection.queue)
    ))
}

/// Fails if any message that matched has stayed.
pub(super) fn redrive(options: &RedriveOptions) -> Result<(), Error> {
    let selection = &options.selection;
    let answer =
        selection.run("redrive", false, json!({ "dry_run": selection.dry_run, "to": options.to }))?;
    let Redriven { moved, duplicates, stayed, .. } = typed(&answer);
    let (verb, stays) = if selection.dry_run { ("Would move", "would stay") } else { ("Moved", "stayed") };
    if selection.json {
        terminal::print(answer)?;
    } else {
        terminal::print(format_args!(
            "{verb} {} from '{}'.",
            counted(moved, "message"),
            escaped(&selection.queue)
        ))?;
        if duplicates > 0 {
            terminal::print(format_args!(
                "Of those, their queues dropped {}.",
                counted(duplicates, "duplicate")
            ))?;
        }
    }
    let why: Vec<String> =
        stayed.iter().map(|it| format!("{} {stays}: {}", counted(it.count, "message"), it.reason)).collect();
    if why.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Conflict, why.join("; "))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_spells_a_number_stands_for_both_only_in_a_header() {
        let value = |text: &str| condition(text).unwrap().1;
        assert_eq!(value("headers.customer=7"), json!({ "any_of": ["7", 7] }));
        assert_eq!([value("message_id=7"), value("headers.query=a=b")], ["7", "a=b"]);
        assert_eq!(value("headers.id=18446744073709551615"), "18446744073709551615");
        assert_eq!(condition("older_than=2m").unwrap(), ("older_than_ms".into(), 120_000.into()));
    }
}
