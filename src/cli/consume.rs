//! `leveret consume`: takes messages from a queue and prints them.
//!
//! A message is acked only once the [`Output`] has taken it, so a failure may repeat one but loses none.

mod output;

use std::borrow::Cow;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use indicatif::ProgressBar;
use serde::Serialize;

use super::client::{self, Connection, Content, Demand, Event, Intake};
use super::columns::counted;
use super::target::{OverAmqp, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::Method;
use crate::amqp::extensions::UNCOUNTED_RETURNS;
use crate::error::Error;
use crate::management::describe_properties;
use crate::management::json::Object;
use crate::message::{Message, Properties, Table, Value};
use output::Output;

const CHANNEL: u16 = 1;
const DEFAULT_PREFETCH: u16 = 200;
/// The broker is not read while this much waits for the output.
const MAX_PENDING_BYTES: usize = 4 << 20;

/// Take messages from a queue and print each body on a line, until Ctrl-C
///
/// What the reader of a pipe has not read stays in the queue. So does a body that has a line break,
/// which stops the command unless --json, --null or --whole is given.
#[derive(Args)]
pub(super) struct Options {
    /// The queue to take from
    #[arg(value_parser = name)]
    queue: String,
    #[command(flatten)]
    broker: OverAmqp,
    /// Stop after this many
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop once nothing has come for this long, such as 500ms or 2s
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    idle: Option<Duration>,
    /// The most messages to hold before they are printed [default: 200, or 1 into a pipe if the broker
    /// would count their return as a failed attempt]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: Option<u16>,
    /// In a stream, where to start: first, last, next, an offset, or an age such as 10m or 7D
    #[arg(long, value_name = "WHERE")]
    offset: Option<String>,
    /// In a stream, go on where this group has stopped, and move it on
    #[arg(long = "group", value_name = "NAME", value_parser = name)]
    stream_group: Option<String>,
    /// Print each message, with its properties, as a line of JSON
    #[arg(long, group = "format")]
    json: bool,
    /// End each body with a NUL rather than a line feed, as for `xargs -0`
    #[arg(long, short = '0', group = "format")]
    null: bool,
    /// Take one message, and write its body byte for byte
    #[arg(long, group = "format", conflicts_with = "count")]
    whole: bool,
}

/// How a message is written.
#[derive(Clone, Copy)]
enum Format {
    Json,
    /// A line with control characters spelt out, as a terminal would obey them.
    Escaped,
    Line,
    NullTerminated,
    Whole,
}

/// A message under the names that the management API gives its parts.
#[derive(Serialize)]
struct Described<'a> {
    payload_bytes: usize,
    redelivered: bool,
    exchange: Cow<'a, str>,
    routing_key: Cow<'a, str>,
    properties: Option<Object>,
    payload: String,
    payload_encoding: &'static str,
}

struct Consumer<'a> {
    intake: Intake<'a>,
    output: Output,
    format: Format,
    /// Whether further deliveries are left for the broker to requeue.
    is_declining: bool,
    failure: Option<Error>,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let mut url = options.broker.url()?;
    // While a terminal or a socket holds up the output, no heartbeat could be sent.
    url.options.heartbeat_s.get_or_insert(0);
    let output = Output::stdout().map_err(cannot_write)?;
    let mut connection = Connection::open(&url, "leveret consume", CHANNEL)?;
    // A reader that exits sends back all that was prefetched for it.
    let are_returns_costly = output.is_pipe() && !connection.supports(UNCOUNTED_RETURNS);
    let demand = Demand {
        queue: &options.queue,
        label: "leveret-consume",
        messages: if options.whole { 1 } else { options.count.unwrap_or(u64::MAX) },
        prefetch: options.prefetch.unwrap_or(if are_returns_costly { 1 } else { DEFAULT_PREFETCH }),
        until_empty: false,
    };
    let offset =
        options.offset.as_deref().map(|text| text.parse::<i64>().map_or_else(|_| text.into(), Value::from));
    let mut arguments = Table::from_iter(offset.map(|offset| ("x-stream-offset", offset)));
    arguments.extend(options.stream_group.as_deref().map(|group| ("x-stream-group", group)));
    let intake = Intake::new(CHANNEL, demand).with_arguments(&arguments);
    let mut consumer =
        Consumer { intake, output, format: Format::of(options), is_declining: false, failure: None };
    let outcome = consumer.run(options, &mut connection, &Interrupt::catch()?);
    // The acks have reached the broker once it answers the close.
    let outcome = outcome.and_then(|()| connection.close());
    consumer.failure.map_or(outcome, Err)
}

impl Consumer<'_> {
    /// Fails only if the connection does. Any other failure ends the run in good order, and is kept.
    fn run(
        &mut self,
        options: &Options,
        connection: &mut Connection,
        interrupt: &Interrupt,
    ) -> Result<(), Error> {
        self.intake.start(|channel, request| connection.call(channel, request))?;
        let bar = progress_bar(options);
        let mut active_at = Instant::now();
        loop {
            connection.drain(|event, _| {
                self.on_event(event);
                Ok(())
            })?;
            if self.output.has_pending() {
                self.flush();
                active_at = Instant::now();
                bar.set_position(self.output.taken());
                bar.set_message(counted(self.output.taken(), "message"));
            } else if options.idle.is_some_and(|idle| active_at.elapsed() >= idle)
                || self.output.has_lost_reader()
            {
                self.intake.stop();
            }
            let is_interrupted = interrupt.check().is_err();
            if is_interrupted {
                self.on_interrupt();
            }
            self.intake.advance(connection.output(), Instant::now());
            let must_finish =
                if is_interrupted { self.output.is_mid_record() } else { self.output.has_pending() };
            if self.intake.is_over() && !must_finish {
                self.intake.ack_the_rest(connection.output());
                return Ok(());
            }
            connection.as_mut().paused =
                !self.is_declining && self.output.pending_bytes() > MAX_PENDING_BYTES;
            let timeout = if self.output.has_pending() { Duration::ZERO } else { TICK };
            client::wait(std::slice::from_mut(connection), timeout)?;
        }
    }

    fn on_event(&mut self, event: Event<'_>) {
        match (self.intake.on_method(event.method), event.method) {
            (Ok(true), Method::BasicDeliver { redelivered, exchange, routing_key, .. })
                if !self.is_declining =>
            {
                let as_json = || describe(exchange, routing_key, redelivered, event.content);
                match self.format.record(event.content.body, as_json) {
                    Ok(record) => self.output.push(record),
                    Err(cause) => self.fail(cause),
                }
            }
            (Ok(_), _) => {}
            // The broker has taken back what the consumer held, so others may be working on it.
            (Err(cause), _) => {
                self.output.drop_unwritten();
                self.fail(cause);
            }
        }
    }

    fn flush(&mut self) {
        let before = self.output.taken();
        let outcome = self.output.flush(Instant::now() + TICK);
        (before..self.output.taken()).for_each(|_| self.intake.decide(true));
        if let Err(cause) = outcome {
            self.fail(cannot_write(cause));
        }
    }

    /// What is on its way is still printed, unless that would mean waiting for a pipe's reader.
    fn on_interrupt(&mut self) {
        self.intake.stop();
        if self.output.is_pipe() {
            self.output.drop_unwritten();
            self.is_declining = true;
        }
    }

    fn fail(&mut self, cause: Error) {
        self.failure.get_or_insert(cause);
        self.is_declining = true;
        self.intake.stop();
    }
}

impl Format {
    fn of(options: &Options) -> Format {
        match options {
            Options { json: true, .. } => Format::Json,
            _ if io::stdout().is_terminal() => Format::Escaped,
            Options { null: true, .. } => Format::NullTerminated,
            Options { whole: true, .. } => Format::Whole,
            _ => Format::Line,
        }
    }

    /// The bytes to write for a message. Fails if a reader would take them for several.
    fn record(self, body: &[u8], as_json: impl FnOnce() -> String) -> Result<Vec<u8>, Error> {
        let unfit = |what: &str, flags: &str| {
            Err(Error::invalid(format!("the next body has {what}, so it stays in the queue; use {flags}")))
        };
        match self {
            Format::Json => Ok(format!("{}\n", as_json()).into()),
            Format::Escaped => Ok((terminal::escaped(&String::from_utf8_lossy(body)) + "\n").into()),
            Format::Whole => Ok(body.into()),
            Format::NullTerminated if body.contains(&0) => unfit("a NUL", "--json or --whole"),
            Format::NullTerminated => Ok([body, b"\0"].concat()),
            Format::Line => {
                // A body that ends in a line break of its own is still one line.
                let line = body.strip_suffix(b"\n").unwrap_or(body);
                if line.contains(&b'\n') || line.strip_suffix(b"\r").unwrap_or(line).contains(&b'\r') {
                    return unfit("a line break", "--json, --null or --whole");
                }
                Ok([line, b"\n"].concat())
            }
        }
    }
}

fn progress_bar(options: &Options) -> ProgressBar {
    let label = format!("consuming {}", options.queue);
    match options.count {
        _ if io::stdout().is_terminal() => ProgressBar::hidden(),
        Some(count) => terminal::progress_bar(label, count),
        None => terminal::spinner(label),
    }
}

/// The message as one line of JSON.
fn describe(exchange: &[u8], routing_key: &[u8], redelivered: bool, content: Content<'_>) -> String {
    let (payload, encoding): (String, &str) = match str::from_utf8(content.body) {
        Ok(text) => (text.into(), "string"),
        Err(_) => (BASE64_STANDARD.encode(content.body), "base64"),
    };
    let message = Properties::parse(content.properties)
        .ok()
        .map(|properties| Message::from("").with_properties(properties));
    terminal::to_json(&Described {
        payload_bytes: content.body.len(),
        redelivered,
        exchange: String::from_utf8_lossy(exchange),
        routing_key: String::from_utf8_lossy(routing_key),
        properties: message.as_ref().map(describe_properties),
        payload,
        payload_encoding: encoding,
    })
}

fn cannot_write(cause: io::Error) -> Error {
    Error::io("cannot write to standard output, so the rest stays in the queue", &cause)
}
