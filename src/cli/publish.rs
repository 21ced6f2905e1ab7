//! `leveret publish`: sends an argument, or standard input, and waits for the broker's confirms.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;
use serde_json::json;

use super::client::{self, Confirms, Connection, MAX_BODY_BYTES};
use super::columns::counted;
use super::target::{OverAmqp, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::{Method, put_content};
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Message, MessageBuilder};

const CHANNEL: u16 = 1;
/// No more is read while this many messages wait for their confirms, or this much for the socket.
const MAX_UNCONFIRMED: usize = 5000;
const MAX_UNWRITTEN_BYTES: usize = 4 << 20;
const INPUT_BUFFER_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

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

/// Bodies, as many as one read brought.
type Batch = Result<Vec<Vec<u8>>, Error>;

#[derive(Default)]
struct Tally {
    confirms: Confirms,
    /// The unroutable ones are confirmed too.
    confirmed: u64,
    refused: u64,
    unroutable: u64,
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let pair: Option<(&str, &str)> = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("a header is written NAME=VALUE")
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    if options.key.len() > MAX_SHORT_BYTES || options.key.is_empty() && options.exchange.is_none() {
        return Err(Error::invalid("a queue's name has 1 to 255 bytes, and a routing key at most 255"));
    }
    let template: Message = template(options)?;
    let mut connection: Connection = Connection::open(&options.broker.url()?, "leveret publish", CHANNEL)?;
    if options.declare {
        connection.declare_if_missing(CHANNEL, &options.key)?;
    }
    connection.call(CHANNEL, Method::ConfirmSelect { no_wait: false })?;
    let mut tally: Tally = Tally::default();
    let outcome: Result<(), Error> = send_all(options, &template, &mut connection, &mut tally);
    if outcome.is_ok() {
        // Every message has its verdict, so a failure here changes nothing.
        _ = connection.close();
    }
    let Tally { confirms, confirmed, refused, unroutable } = tally;
    let (published, unconfirmed): (u64, usize) = (confirmed.saturating_sub(unroutable), confirms.undecided());
    if options.json {
        terminal::print(json!({
            "published": published, "refused": refused, "unroutable": unroutable, "unconfirmed": unconfirmed,
        }))?;
    } else if published > 0 || outcome.is_ok() && refused + unroutable == 0 {
        terminal::print(format_args!("Published {}.", counted(published, "message")))?;
    }
    outcome?;
    let key: &str = &options.key;
    let (kind, text): (ErrorKind, String) = match (unroutable, refused, &options.exchange) {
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

/// A message with the properties that all are to have.
fn template(options: &Options) -> Result<Message, Error> {
    let mut message: MessageBuilder = Message::builder("").persistent(!options.transient);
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
    tally: &mut Tally,
) -> Result<(), Error> {
    let interrupt: Interrupt = Interrupt::catch()?;
    let mut input: Option<Receiver<Batch>> = Some(start_reading(options)?);
    let is_typed: bool = options.body.is_none() && io::stdin().is_terminal();
    let spinner: ProgressBar =
        if is_typed { ProgressBar::hidden() } else { terminal::spinner("publishing".into()) };
    let (exchange, routing_key): (&[u8], &[u8]) =
        (options.exchange.as_deref().unwrap_or_default().as_bytes(), options.key.as_bytes());
    let (frame_max, mut outcome): (usize, Result<(), Error>) = (connection.frame_max(), Ok(()));
    loop {
        connection.drain(|event, _| tally.on_method(event.method))?;
        if input.is_some() && (interrupt.check().is_err() || tally.refused + tally.unroutable > 0) {
            (input, outcome) = (None, interrupt.check());
        }
        let undecided: usize = tally.confirms.undecided();
        if input.is_none() && undecided == 0 {
            return outcome;
        }
        let held: String =
            connection.blocked().map(|why| format!("; waiting, as the broker is {why}")).unwrap_or_default();
        spinner.set_message(counted(tally.confirmed, "message") + &held);
        let has_room: bool =
            undecided < MAX_UNCONFIRMED && connection.as_mut().unwritten_bytes() < MAX_UNWRITTEN_BYTES;
        // It sleeps on the socket if a confirm is due, and otherwise on the input.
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
                tally.confirms.expect(bodies.len());
                for_socket = Duration::ZERO;
            }
            Some(Ok(Err(failure))) => (input, outcome) = (None, Err(failure)),
            Some(Err(RecvTimeoutError::Disconnected)) => input = None,
            Some(Err(RecvTimeoutError::Timeout)) | None => {}
        }
        client::wait(std::slice::from_mut(connection), for_socket)?;
    }
}

impl Tally {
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

/// Input is read on a thread of its own, so that heartbeats go on while it is silent.
fn start_reading(options: &Options) -> Result<Receiver<Batch>, Error> {
    let (batches, receiver) = sync_channel::<Batch>(1);
    let is_whole: bool = options.whole;
    if let Some(body) = &options.body {
        drop(batches.send(Ok(vec![body.as_encoded_bytes().into()])));
        return Ok(receiver);
    }
    let read = move || {
        if let Err(cause) = read_input(is_whole, &batches) {
            drop(batches.send(Err(Error::io("cannot read standard input", &cause))));
        }
    };
    std::thread::Builder::new().spawn(read).map_err(|cause| Error::io("cannot start a thread", &cause))?;
    Ok(receiver)
}

fn read_input(is_whole: bool, batches: &SyncSender<Batch>) -> io::Result<()> {
    let mut input: BufReader<io::Stdin> = BufReader::with_capacity(INPUT_BUFFER_BYTES, io::stdin());
    let (mut bodies, mut is_first): (Vec<Vec<u8>>, bool) = (Vec::new(), true);
    loop {
        let (mut limited, mut read): (io::Take<_>, Vec<u8>) =
            (input.by_ref().take(MAX_BODY_BYTES as u64 + 1), Vec::new());
        let length: usize =
            if is_whole { limited.read_to_end(&mut read)? } else { limited.read_until(b'\n', &mut read)? };
        if length > MAX_BODY_BYTES {
            return Err(io::Error::other("a body is over the limit of 512 MiB"));
        }
        if is_whole {
            drop(batches.send(Ok(vec![read])));
            return Ok(());
        }
        let line: &[u8] = read.strip_prefix(BYTE_ORDER_MARK).filter(|_| is_first).unwrap_or(&read);
        let line: &[u8] = line.strip_suffix(b"\n").unwrap_or(line);
        if !line.trim_ascii().is_empty() {
            bodies.push(line.strip_suffix(b"\r").unwrap_or(line).into());
        }
        is_first = false;
        let may_block: bool = !input.buffer().contains(&b'\n');
        if may_block && batches.send(Ok(std::mem::take(&mut bodies))).is_err() || length == 0 {
            return Ok(());
        }
    }
}
