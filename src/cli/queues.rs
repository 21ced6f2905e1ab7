//! `leveret queues`, `peek`, `purge`, `pause` and `resume`: what waits in a broker's queues.

use clap::Args;
use serde::Serialize;

use super::client::{Api, Connection, items, segment};
use super::columns::Align::{Left, Right};
use super::columns::{counted, number, per_second, table};
use super::target::{OverAmqp, OverHttp, Scope, explain_missing, explain_missing_vhost, name, scoped_path};
use super::terminal::{self, to_json};
use crate::error::Error;
use crate::management::json::{FetchedMessage, Queue};

const CHANNEL: u16 = 1;
/// All that the table shows, since a broker with many queues answers much sooner for a few fields.
const COLUMNS: &str = "vhost,name,messages_ready,messages_unacknowledged,messages_delayed,consumers,\
    message_stats.publish_details,message_stats.deliver_get_details,waiting,stream";
/// How much of a body a table shows.
pub(super) const SHOWN_BODY_BYTES: u64 = 96;

/// List the queues, with their counts and rates, why messages are waiting, and the lag of streams' groups
#[derive(Args)]
pub(super) struct ListOptions {
    /// Show only the queues whose names contain this
    filter: Option<String>,
    #[command(flatten)]
    scope: Scope,
    /// Print all that the API says about each queue, as JSON
    #[arg(long)]
    json: bool,
}

/// Show the messages at the front of a queue, and leave them as they are
#[derive(Args)]
pub(super) struct PeekOptions {
    /// The queue to look into
    #[arg(value_parser = name)]
    queue: String,
    #[command(flatten)]
    broker: OverHttp,
    /// The virtual host [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
    /// Show at most this many
    #[arg(long, short = 'n', value_name = "N", default_value_t = 10)]
    count: u32,
    /// Skip this many first
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u32,
    /// Print each message whole, with its properties, as a line of JSON
    #[arg(long)]
    json: bool,
}

/// Drop the messages that wait in a queue. Those that consumers hold stay
#[derive(Args)]
pub(super) struct PurgeOptions {
    /// The queue to empty
    #[arg(value_parser = name)]
    queue: String,
    #[command(flatten)]
    broker: OverAmqp,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Stop a queue's deliveries. Publishes and acks go on, and its consumers stay
#[derive(Args)]
pub(super) struct PauseOptions {
    /// The queue
    #[arg(value_parser = name)]
    queue: String,
    #[command(flatten)]
    broker: OverHttp,
    /// The virtual host [default: the URL's]
    #[arg(long, value_name = "NAME", value_parser = name)]
    vhost: Option<String>,
}

/// The body of the API's `peek`.
#[derive(Serialize)]
struct PeekRequest {
    offset: u64,
    count: u64,
    truncate: Option<u64>,
}

/// What `purge --json` prints.
#[derive(Serialize)]
struct Purged {
    purged: u64,
}

pub(super) fn list(options: &ListOptions) -> Result<(), Error> {
    let (api, vhost) = options.scope.resolve()?;
    let mut path = scoped_path("/api/queues", vhost.as_deref());
    if !options.json {
        path += &format!("?columns={COLUMNS}");
    }
    let answer = api.get(&path).map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))?;
    let part = options.filter.as_deref().unwrap_or_default().to_lowercase();
    let (as_json, queues): (Vec<_>, Vec<_>) =
        items::<Queue>(&answer).filter(|(_, queue)| queue.name.to_lowercase().contains(&part)).unzip();
    if options.json {
        return terminal::print_json(&as_json);
    }
    if queues.is_empty() {
        return terminal::print("No queues.");
    }
    let groups = groups_table(&queues);
    let row = |queue: Queue| {
        [
            queue.vhost,
            queue.name,
            number(queue.messages_ready),
            number(queue.messages_unacknowledged),
            number(queue.messages_delayed),
            number(queue.consumers),
            per_second(&queue.message_stats.publish_details),
            per_second(&queue.message_stats.deliver_get_details),
            waiting_for(&queue.waiting.reason).into(),
        ]
    };
    let head = ["VHOST", "QUEUE", "READY", "UNACKED", "DELAYED", "CONSUMERS", "IN/S", "OUT/S", "WAITING FOR"];
    let rows = std::iter::once(head.map(String::from)).chain(queues.into_iter().map(row));
    terminal::print(table([Left, Left, Right, Right, Right, Right, Right, Right, Left], rows))?;
    groups.map_or(Ok(()), |groups| terminal::print(format_args!("\n{groups}")))
}

/// The groups of the streams among `queues`, if there are any.
fn groups_table(queues: &[Queue]) -> Option<String> {
    let mut rows = vec![["VHOST", "STREAM", "GROUP", "OFFSET", "LAG", "CONSUMERS"].map(String::from)];
    for queue in queues {
        rows.extend(queue.stream.iter().flat_map(|stream| &stream.groups).map(|group| {
            let [offset, lag, consumers] = [group.offset, group.lag, group.consumers.into()].map(number);
            [queue.vhost.clone(), queue.name.clone(), group.name.clone(), offset, lag, consumers]
        }));
    }
    (rows.len() > 1).then(|| table([Left, Left, Left, Right, Right, Right], rows).to_string())
}

fn waiting_for(reason: &str) -> &str {
    match reason {
        "none" | "flowing" => "",
        "no_consumer" => "a consumer",
        "prefetch" => "acks: consumers are at their prefetch",
        "slow" => "a slow socket",
        "paused" => "a paused channel",
        "held" => "a resume: the queue is paused",
        "rate" => "its rate limit",
        "key" => "a key in flight",
        "delay" => "a delay",
        "alarm" => "an alarm to end",
        "stopped" => "a restart: the queue has stopped",
        other => other,
    }
}

pub(super) fn peek(options: &PeekOptions) -> Result<(), Error> {
    let url = options.broker.url()?;
    let (vhost, queue) = (options.vhost.as_deref().unwrap_or(url.vhost_or_default()), &options.queue);
    let (api, path) = (Api::new(&url)?, format!("/api/queues/{}/{}/peek", segment(vhost), segment(queue)));
    let truncate = (!options.json).then_some(SHOWN_BODY_BYTES);
    let mut rows = vec![["#", "ROUTING KEY", "BYTES", "BODY"].map(String::from)];
    let mut offset = u64::from(options.offset);
    let end = offset + u64::from(options.count);
    // One answer holds only so many messages and bytes.
    let mut is_more = true;
    while is_more {
        let request = to_json(&PeekRequest { offset, count: end - offset, truncate });
        let page = api
            .post(&path, &request)
            .map_err(|cause| explain_missing(cause, format_args!("queue '{queue}' in vhost '{vhost}'")))?;
        is_more = false;
        for (as_json, message) in items::<FetchedMessage>(&page) {
            offset += 1;
            is_more = offset < end && message.message_count > 0;
            match options.json {
                true => terminal::print(as_json)?,
                false => rows.push(summary(offset, message)),
            }
        }
    }
    match rows.len() {
        _ if options.json => Ok(()),
        1 => terminal::print("No messages."),
        _ => terminal::print(table([Right, Left, Right, Left], rows)),
    }
}

fn summary(position: u64, message: FetchedMessage) -> [String; 4] {
    [position.to_string(), message.routing_key.clone(), number(message.payload_bytes), shown_body(&message)]
}

/// For a message whose payload was cut to [`SHOWN_BODY_BYTES`].
pub(super) fn shown_body(message: &FetchedMessage) -> String {
    let prefix = if message.payload_encoding == "base64" { "base64:" } else { "" };
    let suffix = if message.payload_bytes > SHOWN_BODY_BYTES { "..." } else { "" };
    format!("{prefix}{}{suffix}", message.payload)
}

pub(super) fn set_paused(options: &PauseOptions, is_paused: bool) -> Result<(), Error> {
    let url = options.broker.url()?;
    let (vhost, queue) = (options.vhost.as_deref().unwrap_or(url.vhost_or_default()), &options.queue);
    let (api, path) = (Api::new(&url)?, format!("/api/queues/{}/{}/pause", segment(vhost), segment(queue)));
    (if is_paused { api.put(&path, "{}") } else { api.delete(&path) })
        .map_err(|cause| explain_missing(cause, format_args!("queue '{queue}' in vhost '{vhost}'")))?;
    terminal::print(format_args!(
        "{} '{}'.",
        if is_paused { "Paused" } else { "Resumed" },
        terminal::escaped(queue)
    ))
}

pub(super) fn purge(options: &PurgeOptions) -> Result<(), Error> {
    let mut connection = Connection::open(&options.broker.url()?, "leveret purge", CHANNEL)?;
    let purged = connection.purge(CHANNEL, &options.queue)?;
    // The work is done, so a failure here changes nothing.
    _ = connection.close();
    match options.json {
        true => terminal::print_json(&Purged { purged }),
        false => {
            terminal::print(format_args!("Purged {} from '{}'.", counted(purged, "message"), options.queue))
        }
    }
}
