//! `leveret consume`: takes messages from a queue and prints them.
//!
//! 1. A message is acked only once it has been written out, so a failure may repeat one but loses none.
//! 2. With `--count`, no more are fetched than are wanted: the last acks wait for the cancel.

use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use indicatif::ProgressBar;
use serde_json::{Value as Json, json};

use super::client::{self, Connection, Content, Event, Url};
use super::columns::counted;
use super::target::{OverAmqp, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::Method;
use crate::error::{Error, ErrorKind};
use crate::management::describe_properties;
use crate::message::{Message, Properties};

const CHANNEL: u16 = 1;
const CONSUMER_TAG: &[u8] = b"leveret-consume";

/// Take messages from a queue and print each body on a line, until Ctrl-C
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
    /// The most messages to hold before they are printed
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: u16,
    /// Print each message, with its properties, as a line of JSON
    #[arg(long)]
    json: bool,
}

struct Printer {
    out: BufWriter<StdoutLock<'static>>,
    as_json: bool,
    /// A terminal would obey a body's control characters.
    is_terminal: bool,
    printed: u64,
    is_cancelled: bool,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let mut url: Url = options.broker.url()?;
    // While a slow reader holds up the output, no heartbeat could be sent.
    url.heartbeat_s.get_or_insert(0);
    let mut connection: Connection = Connection::open(&url, "leveret consume", CHANNEL)?;
    let interrupt: Interrupt = Interrupt::catch()?;
    let outcome: Result<(), Error> = consume(options, &mut connection, &interrupt);
    // The acks have reached the broker once it answers this.
    outcome.and(connection.close())
}

fn consume(options: &Options, connection: &mut Connection, interrupt: &Interrupt) -> Result<(), Error> {
    let wanted: u64 = options.count.unwrap_or(u64::MAX);
    let window: u64 = wanted.min(options.prefetch.into());
    connection.subscribe(CHANNEL, &options.queue, CONSUMER_TAG, window as u16)?;
    let mut printer: Printer = Printer {
        out: BufWriter::new(io::stdout().lock()),
        as_json: options.json,
        is_terminal: io::stdout().is_terminal(),
        printed: 0,
        is_cancelled: false,
    };
    let bar: ProgressBar = match (printer.is_terminal, options.count) {
        (true, _) => ProgressBar::hidden(),
        (false, Some(count)) => terminal::progress_bar(format!("consuming {}", options.queue), count),
        (false, None) => terminal::spinner(format!("consuming {}", options.queue)),
    };
    let (mut acked, mut is_stopping, mut active_at): (u64, bool, Instant) = (0, false, Instant::now());
    loop {
        let before: u64 = printer.printed;
        connection.drain(|event, _| printer.on_event(event))?;
        printer.out.flush().map_err(cannot_write)?;
        if printer.printed > before {
            active_at = Instant::now();
            bar.set_position(printer.printed);
            bar.set_message(counted(printer.printed, "message"));
        }
        // Tags count the deliveries of a channel from 1.
        let due: u64 =
            if printer.is_cancelled { printer.printed } else { printer.printed.min(wanted - window) };
        if due > acked {
            connection.send(CHANNEL, Method::BasicAck { delivery_tag: due, multiple: true });
            acked = due;
        }
        if printer.is_cancelled {
            let unasked: Error = Error::new(
                ErrorKind::Deleted,
                "the broker cancelled the consumer; see if the queue was deleted",
            );
            return if is_stopping { Ok(()) } else { Err(unasked) };
        }
        let is_idle: bool = options.idle.is_some_and(|idle| active_at.elapsed() >= idle);
        if !is_stopping && (printer.printed >= wanted || is_idle || interrupt.check().is_err()) {
            connection.send(CHANNEL, Method::BasicCancel { consumer_tag: CONSUMER_TAG, no_wait: false });
            is_stopping = true;
        }
        client::wait(std::slice::from_mut(connection), TICK)?;
    }
}

impl Printer {
    fn on_event(&mut self, Event { method, content, .. }: Event<'_>) -> Result<(), Error> {
        match method {
            Method::BasicDeliver { redelivered, exchange, routing_key, .. } => {
                let written: io::Result<()> = if self.as_json {
                    write!(self.out, "{}", describe(exchange, routing_key, redelivered, content))
                } else if self.is_terminal {
                    write!(self.out, "{}", terminal::escaped(&String::from_utf8_lossy(content.body)))
                } else {
                    self.out.write_all(content.body)
                };
                written.and_then(|()| writeln!(self.out)).map_err(cannot_write)?;
                self.printed += 1;
            }
            Method::BasicCancel { .. } | Method::BasicCancelOk { .. } => self.is_cancelled = true,
            _ => {}
        }
        Ok(())
    }
}

/// As the management API describes a message.
fn describe(exchange: &[u8], routing_key: &[u8], redelivered: bool, content: Content<'_>) -> Json {
    let (payload, encoding): (String, &str) = match str::from_utf8(content.body) {
        Ok(text) => (text.into(), "string"),
        Err(_) => (BASE64_STANDARD.encode(content.body), "base64"),
    };
    let message: Option<Message> = Properties::parse(content.properties)
        .ok()
        .map(|properties| Message::from("").with_properties(properties));
    json!({
        "payload_bytes": content.body.len(),
        "redelivered": redelivered,
        "exchange": String::from_utf8_lossy(exchange),
        "routing_key": String::from_utf8_lossy(routing_key),
        "properties": message.as_ref().map(describe_properties),
        "payload": payload,
        "payload_encoding": encoding,
    })
}

fn cannot_write(cause: io::Error) -> Error {
    Error::io("cannot write to standard output, so the rest stays in the queue", &cause)
}
