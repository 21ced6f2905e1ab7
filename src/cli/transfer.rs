//! `leveret move`: drains a queue on one broker into a queue on another.
//!
//! 1. A message is acked at the source only after the target has confirmed it. A failure can leave a
//!    message in both queues, but never in neither.
//! 2. One channel consumes and one publishes, so the order is kept.
//! 3. No message is fetched that will not be moved, as a requeue would mark it redelivered and could
//!    move it back in its queue. The last acks are therefore held until the consumer is cancelled.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanCount, ProgressBar};
use serde_json::json;

use super::client::{self, Confirms, Connection, Content, Event, LOCAL_URL, Url};
use super::columns::counted;
use super::target::name;
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::{Method, put_content};
use crate::error::{Error, ErrorKind};
use crate::message::{CC, Properties, Property, Table};

const CHANNEL: u16 = 1;
const CONSUMER_TAG: &[u8] = b"leveret-move";
/// The source is not read while this much waits to be written to the target.
const MAX_UNWRITTEN_BYTES: usize = 4 << 20;
/// After this long without a delivery the source is asked whether anything is left.
const LULL: Duration = Duration::from_millis(500);
/// After this long without a delivery or a confirm the move fails, unless the target says it is blocked.
const STALL: Duration = Duration::from_secs(60);

/// Move the messages that wait in a queue on any AMQP broker into another queue
///
/// Bodies, properties and order are kept. Each message is acknowledged at the source only once the
/// target has confirmed it, so a failure may duplicate messages but loses none. Ctrl-C stops cleanly.
///
/// Messages that arrive after the start stay behind. A moved message shows the default exchange and the
/// target queue's name as its route, and loses any CC header, which would send out more copies.
#[derive(Args)]
pub(super) struct Options {
    /// The queue to drain
    #[arg(value_parser = name)]
    queue: String,
    /// The broker to drain it on: amqp://user:password@host:port/vhost
    #[arg(long, value_name = "URL", env = "LEVERET_FROM", hide_env_values = true, default_value = LOCAL_URL)]
    from: String,
    /// The broker to publish to
    #[arg(long, value_name = "URL", env = "LEVERET_TO", hide_env_values = true, default_value = LOCAL_URL)]
    to: String,
    /// The queue to publish to [default: the same name]
    #[arg(long, value_name = "QUEUE", value_parser = name)]
    into: Option<String>,
    /// Declare the target queue, durable and with no arguments, if it is not there
    #[arg(long)]
    declare: bool,
    /// Move at most this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// The most messages under way at once, and so the most that a failure can duplicate
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..))]
    window: u16,
    /// Remove the user-id property, which a broker refuses unless it names the user of --to
    #[arg(long)]
    drop_user_id: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let (from, to): (Url, Url) = (Url::parse(&options.from, "--from")?, Url::parse(&options.to, "--to")?);
    let began: Instant = Instant::now();
    let (mut transfer, mut connections) = Transfer::start(options, &from, &to)?;
    let outcome: Result<u64, Error> = transfer.run(&mut connections, &Interrupt::catch()?);

    let Transfer { moved, in_doubt, cc_dropped, into, stopped_by, .. } = transfer;
    let (seconds, left): (f64, Option<u64>) = (began.elapsed().as_secs_f64(), outcome.clone().ok());
    let failure: Option<Error> = stopped_by.or(outcome.err());
    if options.json {
        terminal::print(json!({
            "moved": moved,
            "left": left,
            "maybe_in_both": in_doubt,
            "cc_headers_dropped": cc_dropped,
            "seconds": (seconds * 1e3).round() / 1e3,
            "error": failure.as_ref().map(Error::to_string),
        }))?;
    } else {
        let (queue, count) = (&options.queue, counted(moved, "message"));
        let mut line: String =
            format!("Moved {count} from '{queue}' on {from} to '{into}' on {to} in {seconds:.1} s");
        for (count, fate) in [
            (left.unwrap_or(0), "left"),
            (in_doubt, "may be in both queues"),
            (cc_dropped, "lost a CC header"),
        ] {
            if count > 0 {
                line += &format!("; {} {fate}", HumanCount(count));
            }
        }
        terminal::print(line + ".")?;
    }
    failure.map_or(Ok(()), Err)
}

/// The source's connection, then the target's.
type Connections = [Connection; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Consumer {
    Running,
    Cancelling,
    Gone,
}

struct Transfer<'a> {
    options: &'a Options,
    into: &'a str,
    /// How many messages are to be moved, and the prefetch.
    wanted: u64,
    window: u64,
    consumer: Consumer,
    /// Whether a count of the source queue is on its way.
    is_counting: bool,
    forwarded: u64,
    /// The source's tag for each message that was forwarded, and whose verdict has not been acted on.
    tags: VecDeque<u64>,
    confirms: Confirms,
    moved: u64,
    /// Whether a delivery has been left unacked, which a cumulative ack would cover.
    has_gap: bool,
    /// Messages that are still at the source, and may be at the target too.
    in_doubt: u64,
    cc_dropped: u64,
    /// Why the move is ending early. What is under way is still seen through.
    stopped_by: Option<Error>,
}

impl<'a> Transfer<'a> {
    /// Connects, and checks both queues. Nothing is consumed yet.
    fn start(options: &'a Options, from: &Url, to: &Url) -> Result<(Transfer<'a>, Connections), Error> {
        let into: &str = options.into.as_ref().unwrap_or(&options.queue);
        if from.is_same_place(to) && into == options.queue {
            return Err(Error::invalid("source and target are the same queue; give --from, --to or --into"));
        }
        let mut source: Connection = Connection::open(from, "leveret move: source", CHANNEL)?;
        let ready: u64 = source.count_ready(CHANNEL, &options.queue).map_err(|cause| {
            advised(cause, ErrorKind::NotFound, "check the name, and the vhost of --from")
        })?;
        let target: Connection = open_target(to, into, options.declare)?;
        let wanted: u64 = ready.min(options.count.unwrap_or(u64::MAX));
        let transfer: Transfer<'a> = Transfer {
            options,
            into,
            wanted,
            window: wanted.min(options.window.into()),
            consumer: Consumer::Gone,
            is_counting: false,
            forwarded: 0,
            tags: VecDeque::new(),
            confirms: Confirms::default(),
            moved: 0,
            has_gap: false,
            in_doubt: 0,
            cc_dropped: 0,
            stopped_by: None,
        };
        Ok((transfer, [source, target]))
    }

    /// Returns how many messages are left in the source queue.
    fn run(&mut self, connections: &mut Connections, interrupt: &Interrupt) -> Result<u64, Error> {
        let outcome: Result<(), Error> = self.stream(connections, interrupt);
        let [source, target] = connections;
        if outcome.is_err() {
            // If it was the target that failed, what it had confirmed can still be acked.
            self.give_up_on_target();
            self.acknowledge(source, u64::MAX);
        }
        let left: Result<u64, Error> = outcome.and_then(|()| {
            if self.has_gap {
                // The acks went one by one after all, and nothing in the protocol says when they apply.
                source.count_ready(CHANNEL, &self.options.queue)?;
                std::thread::sleep(TICK);
            }
            // Closing the channel has the broker act on the acks, and requeue the rest, before it counts.
            let reply_code: u16 = 200;
            source.call(
                CHANNEL,
                Method::ChannelClose { reply_code, reply_text: b"", class_id: 0, method_id: 0 },
            )?;
            source.call(CHANNEL, Method::ChannelOpen)?;
            source.count_ready(CHANNEL, &self.options.queue)
        });
        let is_silent: bool = left.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::TimedOut);
        if (is_silent || source.close().is_err()) && left.is_err() {
            // The last acks may not have arrived.
            self.in_doubt = (self.in_doubt + self.moved).min(self.window);
        }
        if left.is_ok() {
            // Every message has its verdict, so a failure here changes nothing.
            _ = target.close();
        }
        left
    }

    fn stream(&mut self, connections: &mut Connections, interrupt: &Interrupt) -> Result<(), Error> {
        if self.wanted > 0 {
            connections[0].subscribe(CHANNEL, &self.options.queue, CONSUMER_TAG, self.window as u16)?;
            self.consumer = Consumer::Running;
        }
        let bar: ProgressBar = terminal::progress_bar(format!("moving {}", self.options.queue), self.wanted);
        let (mut shown_at, mut active_at): (Instant, Instant) = (Instant::now(), Instant::now());
        let (mut counted_at, mut activity): (Instant, (u64, usize)) = (Instant::now(), (0, 0));
        loop {
            let [source, target] = connections;
            if self.stopped_by.is_none() {
                self.stopped_by = interrupt.check().err();
            }
            target.drain(|event, _| self.on_target(event.method)).map_err(advised_on_publishing)?;
            source.drain(|event, _| {
                self.on_source(event, target);
                Ok(())
            })?;
            source.as_mut().paused = target.as_mut().unwritten_bytes() > MAX_UNWRITTEN_BYTES;

            if self.consumer == Consumer::Running
                && (self.forwarded >= self.wanted || self.stopped_by.is_some())
            {
                source.send(CHANNEL, Method::BasicCancel { consumer_tag: CONSUMER_TAG, no_wait: false });
                self.consumer = Consumer::Cancelling;
            }
            match self.consumer {
                Consumer::Running => self.acknowledge(source, self.wanted.saturating_sub(self.window)),
                // One ack for all the rest: RabbitMQ may drop a burst of them when the channel closes.
                Consumer::Gone if self.confirms.undecided() == 0 => self.acknowledge(source, u64::MAX),
                Consumer::Cancelling | Consumer::Gone => {}
            }
            if self.consumer == Consumer::Gone && self.tags.is_empty() && !self.is_counting {
                return Ok(());
            }

            let (now, undecided): (Instant, usize) = (Instant::now(), self.confirms.undecided());
            if activity != (self.forwarded, undecided) || target.blocked().is_some() {
                (activity, active_at, counted_at) = ((self.forwarded, undecided), now, now);
            } else if now - active_at > STALL {
                return Err(stalled(undecided));
            } else if now - counted_at > LULL && self.consumer == Consumer::Running && !self.is_counting {
                source.ask_count(CHANNEL, &self.options.queue);
                (self.is_counting, counted_at) = (true, now);
            }
            if now - shown_at > TICK {
                shown_at = now;
                self.show(&bar, target.blocked());
            }
            client::wait(connections, TICK)?;
        }
    }

    fn on_source(&mut self, event: Event<'_>, target: &mut Connection) {
        match event.method {
            Method::BasicDeliver { delivery_tag, .. } => self.forward(delivery_tag, event.content, target),
            Method::QueueDeclareOk { message_count, .. } => {
                self.is_counting = false;
                // The rest has expired or gone to other consumers.
                if message_count == 0 {
                    self.wanted = self.forwarded;
                }
            }
            Method::BasicCancelOk { .. } => self.consumer = Consumer::Gone,
            Method::BasicCancel { .. } => {
                if self.consumer == Consumer::Running {
                    self.consumer = Consumer::Gone;
                }
                self.stop(
                    ErrorKind::Deleted,
                    "the source cancelled the consumer; check that its queue exists",
                );
            }
            _ => {}
        }
    }

    fn on_target(&mut self, method: Method<'_>) -> Result<(), Error> {
        match method {
            Method::BasicAck { .. } | Method::BasicNack { .. } if self.is_target_gone() => {}
            Method::BasicAck { delivery_tag, multiple } => {
                self.confirms.record(delivery_tag, multiple, true)?
            }
            Method::BasicNack { delivery_tag, multiple, .. } => {
                self.confirms.record(delivery_tag, multiple, false)?;
                self.stop(
                    ErrorKind::QueueFull,
                    "the target queue refused a message; make room and run again",
                );
            }
            // An ack follows, and a return does not say for which message. None can be trusted now.
            Method::BasicReturn { .. } => {
                self.give_up_on_target();
                let text: &str = "the target queue has been deleted; declare it and run again";
                self.stopped_by = Some(Error::new(ErrorKind::NotFound, text));
            }
            _ => {}
        }
        Ok(())
    }

    fn forward(&mut self, tag: u64, content: Content<'_>, target: &mut Connection) {
        // After a refusal, a later message that got through would overtake the refused one.
        if self.stopped_by.as_ref().is_some_and(|cause| cause.kind() != ErrorKind::Cancelled) {
            return;
        }
        let edited: Option<Vec<u8>> = self.edited(content.properties);
        let (routing_key, frame_max): (&[u8], usize) = (self.into.as_bytes(), target.frame_max());
        target.send(
            CHANNEL,
            Method::BasicPublish { exchange: b"", routing_key, mandatory: true, immediate: false },
        );
        let properties: &[u8] = edited.as_deref().unwrap_or(content.properties);
        put_content(target.output(), CHANNEL, properties, content.body, frame_max);
        self.confirms.expect(1);
        self.tags.push_back(tag);
        self.forwarded += 1;
    }

    /// The properties to publish, if they differ from those that came.
    fn edited(&mut self, encoded: &[u8]) -> Option<Vec<u8>> {
        let mut properties: Properties<'_> = Properties::parse(encoded).ok()?;
        if self.options.drop_user_id {
            properties = properties.with(Property::UserId, None);
        }
        if properties.headers().find(CC).is_some() {
            self.cc_dropped += 1;
            let headers: Vec<u8> = properties.headers().edited(&[CC], &Table::new());
            return Some(properties.with(Property::Headers, Some(&headers)).encode());
        }
        self.options.drop_user_id.then(|| properties.encode())
    }

    /// Acts on the verdicts that have come, until `limit` messages have been moved.
    fn acknowledge(&mut self, source: &mut Connection, limit: u64) {
        let mut cumulative: Option<u64> = None;
        while self.moved < limit
            && let Some(accepted) = self.confirms.take()
            && let Some(delivery_tag) = self.tags.pop_front()
        {
            self.moved += u64::from(accepted);
            match (accepted, self.has_gap) {
                (false, _) => self.has_gap = true,
                (true, false) => cumulative = Some(delivery_tag),
                (true, true) => source.send(CHANNEL, Method::BasicAck { delivery_tag, multiple: false }),
            }
        }
        if let Some(delivery_tag) = cumulative {
            source.send(CHANNEL, Method::BasicAck { delivery_tag, multiple: true });
        }
    }

    fn give_up_on_target(&mut self) {
        self.in_doubt += self.confirms.undecided() as u64;
        self.confirms.refuse_undecided();
    }

    fn is_target_gone(&self) -> bool {
        self.stopped_by.as_ref().is_some_and(|cause| cause.kind() == ErrorKind::NotFound)
    }

    /// Any fault takes the place of an interrupt, and otherwise the first is kept.
    fn stop(&mut self, kind: ErrorKind, text: &str) {
        if self.stopped_by.as_ref().is_none_or(|cause| cause.kind() == ErrorKind::Cancelled) {
            self.stopped_by = Some(Error::new(kind, text));
        }
    }

    fn show(&self, bar: &ProgressBar, blocked: Option<&str>) {
        let confirmed: u64 = self.forwarded - self.confirms.undecided() as u64;
        bar.set_position(confirmed);
        let (done, wanted, rate) = (HumanCount(confirmed), HumanCount(self.wanted), bar.per_sec() as u64);
        bar.set_message(match blocked {
            Some(reason) => format!("{done} of {wanted}; waiting, as the target is {reason}"),
            None => format!("{done} of {wanted}, {}/s, {} s to go", HumanCount(rate), bar.eta().as_secs()),
        });
    }
}

fn open_target(url: &Url, queue: &str, declare: bool) -> Result<Connection, Error> {
    let mut target: Connection = Connection::open(url, "leveret move: target", CHANNEL)?;
    if declare {
        target.declare_if_missing(CHANNEL, queue)?;
    } else {
        let advice: &str = "declare the target, or add --declare";
        target.count_ready(CHANNEL, queue).map_err(|cause| advised(cause, ErrorKind::NotFound, advice))?;
    }
    target.call(CHANNEL, Method::ConfirmSelect { no_wait: false })?;
    Ok(target)
}

/// `cause`, followed by `advice` if it is of that `kind`.
fn advised(cause: Error, kind: ErrorKind, advice: &str) -> Error {
    if cause.kind() == kind { Error::new(kind, format!("{cause}; {advice}")) } else { cause }
}

fn advised_on_publishing(cause: Error) -> Error {
    let advice: &str = match cause.to_string().contains("user_id") {
        true => "log in to the target as that user, or add --drop-user-id",
        false => "the message is still at the source",
    };
    advised(cause, ErrorKind::Conflict, advice)
}

fn stalled(unconfirmed: usize) -> Error {
    let text: &str = match unconfirmed {
        0 => {
            "the source delivered nothing for 60 s; stop its other consumers, and check that it is no stream"
        }
        _ => "the target confirmed nothing for 60 s; see its log",
    };
    Error::new(ErrorKind::TimedOut, text)
}

#[cfg(test)]
mod tests;
