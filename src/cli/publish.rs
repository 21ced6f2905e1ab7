//! `leveret publish`: sends an argument, or standard input, and waits for the broker's confirms.

mod input;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;
use serde::Serialize;

use super::client::{self, Confirms, Connection};
use super::columns::counted;
use super::target::{OverAmqp, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::{Method, put_content};
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Message, MessageBuilder};
use input::{Batch, Format};

const CHANNEL: u16 = 1;
/// No more is read while this many messages wait for their confirms, or this much for the socket.
const MAX_UNCONFIRMED: usize = 5000;
const MAX_UNWRITTEN_BYTES: usize = 4 << 20;
const DELAYING_TYPE: &str = "x-delayed-message";

/// Send a message, or one for each line of standard input, and wait until the broker has them
#[derive(Args)]
pub(super) struct Options {
    /// The queue to send to, or with --exchange the routing key
    #[arg(value_name = "QUEUE")]
    key: String,
    /// The body [default: each line of standard input that is not blank]
    body: Option<OsString>,
    #[command(flatten)]
    broker: OverAmqp,
    /// Send through this exchange
    #[arg(long, value_name = "NAME", value_parser = name)]
    exchange: Option<String>,
    /// Declare the queue, durable and with no arguments, if it is not there
    #[arg(long, conflicts_with = "exchange")]
    declare: bool,
    /// Send all of standard input as one message, byte for byte
    #[arg(long, conflicts_with = "body")]
    whole: bool,
    /// Cut standard input at each line feed and send the bytes as they are, even if they are not text
    #[arg(long, conflicts_with_all = ["body", "whole"])]
    raw: bool,
    /// Add a header, as text; may be repeated
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = header)]
    header: Vec<(String, String)>,
    /// The body's media type
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// The priority, from 0 to 255
    #[arg(long, value_name = "N")]
    priority: Option<u8>,
    /// Have an exchange of the type x-delayed-message hold it for this long, such as 30s
    #[arg(long, requires = "exchange", value_name = "TIME", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Let it expire after this long in a queue
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    expiration: Option<Duration>,
    /// Do not have it outlive a restart
    #[arg(long)]
    transient: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Verdicts {
    confirms: Confirms,
    /// Includes the unroutable messages, which the broker returns and then acks.
    confirmed: u64,
    refused: u64,
    unroutable: u64,
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("a header is written NAME=VALUE")
}

/// What `--json` prints.
#[derive(Serialize)]
struct Summary {
    published: u64,
    refused: u64,
    unroutable: u64,
    unconfirmed: usize,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    if options.key.len() > MAX_SHORT_BYTES || options.key.is_empty() && options.exchange.is_none() {
        return Err(Error::invalid("a queue's name has 1 to 255 bytes, and a routing key at most 255"));
    }
    let template = template(options)?;
    let mut connection = Connection::open(&options.broker.url()?, "leveret publish", CHANNEL)?;
    if options.declare {
        connection.declare_if_missing(CHANNEL, &options.key)?;
    }
    if let (Some(exchange), Some(_)) = (&options.exchange, options.delay) {
        check_delays(&mut connection, exchange)?;
    }
    connection.call(CHANNEL, Method::ConfirmSelect { no_wait: false })?;
    let mut verdicts = Verdicts::default();
    let outcome = send_all(options, &template, &mut connection, &mut verdicts);
    if outcome.is_ok() {
        // Every message has its verdict, so a failure here changes nothing.
        _ = connection.close();
    }
    let Verdicts { confirms, confirmed, refused, unroutable } = verdicts;
    let (published, unconfirmed) = (confirmed.saturating_sub(unroutable), confirms.undecided());
    if options.json {
        terminal::print_json(&Summary { published, refused, unroutable, unconfirmed })?;
    } else if published > 0 || outcome.is_ok() && refused + unroutable == 0 {
        terminal::print(format_args!("Published {}.", counted(published, "message")))?;
    }
    outcome?;
    let key = &options.key;
    let (kind, text) = match (unroutable, refused, &options.exchange) {
        (0, 0, _) => return Ok(()),
        (0, ..) => (
            ErrorKind::QueueFull,
            format!("the broker refused {}; make room in the queue", counted(refused, "message")),
        ),
        (.., None) => {
            (ErrorKind::NotFound, format!("there is no queue '{key}'; check the name, or add --declare"))
        }
        (.., Some(exchange)) => {
            (ErrorKind::NotFound, format!("'{exchange}' routes '{key}' to no queue; check its bindings"))
        }
    };
    Err(Error::new(kind, text))
}

/// Fails unless `exchange` is a delaying one, as any other would deliver at once.
fn check_delays(connection: &mut Connection, exchange: &str) -> Result<(), Error> {
    connection.check_exchange_type(CHANNEL, exchange, DELAYING_TYPE).map_err(|cause| {
        let text = match cause.kind() {
            ErrorKind::Conflict => {
                format!("'{exchange}' would deliver at once; --delay needs an exchange of the type {DELAYING_TYPE}")
            }
            ErrorKind::Unsupported => {
                format!("{cause}; if '{exchange}' does delay, use --header x-delay=MILLISECONDS in place of --delay")
            }
            _ => return cause,
        };
        Error::new(cause.kind(), text)
    })
}

/// An empty message with the properties that every published message gets.
fn template(options: &Options) -> Result<Message, Error> {
    let mut message = Message::builder("").persistent(!options.transient);
    message =
        options.header.iter().fold(message, |message, (name, value)| message.header(name, value.as_str()));
    message = options.content_type.iter().fold(message, MessageBuilder::content_type);
    message = options.priority.into_iter().fold(message, MessageBuilder::priority);
    message = options.delay.into_iter().fold(message, MessageBuilder::delay);
    options.expiration.into_iter().fold(message, MessageBuilder::expiration).build()
}

/// Stops reading at the first message that does not get through.
fn send_all(
    options: &Options,
    template: &Message,
    connection: &mut Connection,
    verdicts: &mut Verdicts,
) -> Result<(), Error> {
    let interrupt = Interrupt::catch()?;
    let mut input = Some(start_reading(options)?);
    let is_typed = options.body.is_none() && io::stdin().is_terminal();
    let spinner = if is_typed { ProgressBar::hidden() } else { terminal::spinner("publishing".into()) };
    let (exchange, routing_key) =
        (options.exchange.as_deref().unwrap_or_default().as_bytes(), options.key.as_bytes());
    let (frame_max, mut outcome) = (connection.frame_max(), Ok(()));
    loop {
        connection.drain(|event, _| verdicts.on_method(event.method))?;
        if input.is_some() && (interrupt.check().is_err() || verdicts.refused + verdicts.unroutable > 0) {
            (input, outcome) = (None, interrupt.check());
        }
        let undecided = verdicts.confirms.undecided();
        if input.is_none() && undecided == 0 {
            return outcome;
        }
        let held =
            connection.blocked().map(|why| format!("; waiting, as the broker is {why}")).unwrap_or_default();
        spinner.set_message(counted(verdicts.confirmed, "message") + &held);
        let has_room =
            undecided < MAX_UNCONFIRMED && connection.as_mut().unwritten_bytes() < MAX_UNWRITTEN_BYTES;
        // Block on the socket while a confirm is due, and otherwise on the input.
        let (for_input, mut for_socket) =
            if undecided == 0 { (TICK, Duration::ZERO) } else { (Duration::ZERO, TICK) };
        match input.as_ref().filter(|_| has_room).map(|input| input.recv_timeout(for_input)) {
            Some(Ok(Ok(bodies))) => {
                for body in &bodies {
                    connection.send(
                        CHANNEL,
                        Method::BasicPublish { exchange, routing_key, mandatory: true, immediate: false },
                    );
                    put_content(connection.output(), CHANNEL, template.head().properties, body, frame_max);
                }
                verdicts.confirms.expect(bodies.len());
                for_socket = Duration::ZERO;
            }
            Some(Ok(Err(failure))) => (input, outcome) = (None, Err(failure)),
            Some(Err(RecvTimeoutError::Disconnected)) => input = None,
            Some(Err(RecvTimeoutError::Timeout)) | None => {}
        }
        client::wait(std::slice::from_mut(connection), for_socket)?;
    }
}

impl Verdicts {
    fn on_method(&mut self, method: Method<'_>) -> Result<(), Error> {
        match method {
            Method::BasicAck { delivery_tag, multiple } => {
                self.confirms.record(delivery_tag, multiple, true)?
            }
            Method::BasicNack { delivery_tag, multiple, .. } => {
                self.confirms.record(delivery_tag, multiple, false)?
            }
            Method::BasicReturn { .. } => self.unroutable += 1,
            _ => {}
        }
        while let Some(accepted) = self.confirms.take() {
            *(if accepted { &mut self.confirmed } else { &mut self.refused }) += 1;
        }
        Ok(())
    }
}

fn start_reading(options: &Options) -> Result<Receiver<Batch>, Error> {
    match &options.body {
        Some(body) => Ok(input::only(body.as_encoded_bytes().into())),
        None if options.whole => input::read_stdin(Format::Whole),
        None if options.raw => input::read_stdin(Format::RawLines),
        None => input::read_stdin(Format::Lines),
    }
}
