//! `leveret move`: drains a queue on one broker into a queue on another.
//!
//! 1. A message is acked at the source only after the target has confirmed it. A failure can leave a
//!    message in both queues, but never in neither.
//! 2. One channel consumes and one publishes, so the order is kept.
//! 3. After a refusal nothing more is published, since it would overtake the refused message.

mod forward;
mod route;
mod summary;

use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanCount, ProgressBar};

use super::client::{self, Connection, Demand, Event, Intake, Opening, Url};
use super::columns::counted;
use super::target::{given_or_default, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::Method;
use crate::amqp::extensions::{NACK_DUPLICATES, UNCOUNTED_RETURNS};
use crate::error::{Error, ErrorKind};
use forward::Forwarder;
use route::Route;
use summary::Summary;

const CHANNEL: u16 = 1;
const TARGET_PURPOSE: &str = "leveret move: target";
/// The source is not read while this much waits to be written to the target.
const MAX_UNWRITTEN_BYTES: usize = 4 << 20;
/// After this long without a delivery or a confirm the move fails, unless the target says it is blocked.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Move the messages that wait in a queue on any AMQP broker into another queue
///
/// Bodies, properties, routing keys and order are kept. Each message is acknowledged at the source only once the
/// target has confirmed it, so a failure may duplicate messages but loses none. Ctrl-C stops cleanly.
///
/// Messages that arrive after the start stay behind, as do those that wait out a delay or a retry.
#[derive(Args)]
pub(super) struct Options {
    /// The queue to drain
    #[arg(value_parser = name)]
    queue: String,
    /// The broker to drain it on: amqp://user@host:port/vhost?password_file=FILE [default: LEVERET_URL,
    /// or amqp://127.0.0.1:5672]
    #[arg(long, value_name = "URL", env = "LEVERET_FROM", hide_env_values = true)]
    from: Option<String>,
    /// The broker to publish to [default: LEVERET_URL, or amqp://127.0.0.1:5672]
    #[arg(long, value_name = "URL", env = "LEVERET_TO", hide_env_values = true)]
    to: Option<String>,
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
    /// Replace each routing key by the target queue's name, and remove any CC header. This needs no
    /// right to declare an exchange, but changes where a dead letter goes
    #[arg(long)]
    drop_routing_key: bool,
    /// Let a deduplicating target drop its duplicates, rather than stop at the first
    #[arg(long)]
    drop_duplicates: bool,
    /// Print the result as one line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let from = Url::parse(&given_or_default(options.from.as_deref()), "--from")?;
    let to = Url::parse(&given_or_default(options.to.as_deref()), "--to")?;
    let began = Instant::now();
    let (mut summary, failure) = move_queue(options, &from, &to, &Interrupt::catch()?)?;
    summary.seconds = began.elapsed().as_millis() as f64 / 1e3;
    summary.error = failure.as_ref().map(Error::to_string);
    if options.json {
        terminal::print_json(&summary)?;
    } else {
        terminal::print(format_args!(
            "Moved {} from '{}' on {from} to '{}' on {to} in {:.1} s{}.",
            counted(summary.moved, "message"),
            options.queue,
            options.target_queue(),
            summary.seconds,
            summary.remarks(),
        ))?;
    }
    failure.map_or(Ok(()), Err)
}

impl Options {
    fn target_queue(&self) -> &str {
        self.into.as_ref().unwrap_or(&self.queue)
    }
}

/// What a move did, and why it ended early if it did.
type Outcome = (Summary, Option<Error>);

/// The source's connection, then the target's.
type Connections = [Connection; 2];

/// Fails if the move could not begin.
fn move_queue(options: &Options, from: &Url, to: &Url, interrupt: &Interrupt) -> Result<Outcome, Error> {
    let mut source = Connection::open(from, "leveret move: source", CHANNEL)?;
    let counts = source.count(CHANNEL, &options.queue).map_err(|cause| {
        with_advice(cause, ErrorKind::NotFound, "check the name, and the vhost of --from")
    })?;
    let mut target = open_target(options, to)?;
    let route = Route::declare(&mut target, options.target_queue())?;
    let mut connections = [source, target];
    let has_same_names = route.queue == options.queue && from.vhost_or_default() == to.vhost_or_default();

    let mut transfer = Transfer::new(options, &route, counts.messages);
    let outcome =
        transfer.start(&mut connections, has_same_names).map(|()| transfer.run(&mut connections, interrupt));

    // Every message has its verdict, so a failure from here on leaves at most an idle exchange.
    let [_, target] = &mut connections;
    if !transfer.has_lost_target && route.delete(target).is_ok() {
        _ = target.close();
    } else if let Ok(mut target) = Connection::open(to, TARGET_PURPOSE, CHANNEL) {
        _ = route.delete(&mut target).and_then(|()| target.close());
    }
    outcome
}

fn open_target(options: &Options, url: &Url) -> Result<Connection, Error> {
    let capabilities: &[&str] = if options.drop_duplicates { &[] } else { &[NACK_DUPLICATES] };
    let mut target = Connection::open_with(
        url,
        Opening { purpose: TARGET_PURPOSE, channels: CHANNEL, capabilities, cancellation: None },
    )?;
    if options.declare {
        target.declare_if_missing(CHANNEL, options.target_queue())?;
    } else {
        target.count(CHANNEL, options.target_queue()).map_err(|cause| {
            with_advice(cause, ErrorKind::NotFound, "declare the target, or add --declare")
        })?;
    }
    Ok(target)
}

struct Transfer<'a> {
    options: &'a Options,
    route: &'a Route<'a>,
    intake: Intake<'a>,
    forwarder: Forwarder<'a>,
    /// How many messages were ready at the start, and how many of those are to be moved.
    ready: u64,
    wanted: u64,
    /// Why the move is ending early, other than an interrupt. What is under way is still seen through.
    fault: Option<Error>,
    /// Whether the target's connection is unfit for further requests.
    has_lost_target: bool,
}

impl<'a> Transfer<'a> {
    fn new(options: &'a Options, route: &'a Route<'a>, ready: u64) -> Transfer<'a> {
        let wanted = ready.min(options.count.unwrap_or(u64::MAX));
        let demand = Demand {
            queue: &options.queue,
            label: "leveret-move",
            messages: wanted,
            prefetch: options.window,
            until_empty: true,
        };
        let (intake, forwarder) = (Intake::new(CHANNEL, demand), Forwarder::new(options, route));
        Transfer { options, route, intake, forwarder, ready, wanted, fault: None, has_lost_target: false }
    }

    /// Starts the consumer, unless the source and the target turn out to be one queue.
    fn start(&mut self, [source, target]: &mut Connections, has_same_names: bool) -> Result<(), Error> {
        target.call(CHANNEL, Method::ConfirmSelect { no_wait: false })?;
        let same_queue =
            || Error::invalid("source and target are the same queue; give --from, --to or --into");
        match if has_same_names { self.route.is_visible_to(source)? } else { Some(false) } {
            Some(true) => Err(same_queue()),
            Some(false) => self.intake.start(|channel, request| source.call(channel, request)),
            // A test that needs no rights: the target gains a consumer just as the source does.
            None => {
                let before = target.count(CHANNEL, self.route.queue)?.consumers;
                self.intake.start(|channel, request| source.call(channel, request))?;
                if target.count(CHANNEL, self.route.queue)?.consumers > before {
                    _ = source.close();
                    return Err(same_queue());
                }
                Ok(())
            }
        }
    }

    fn run(&mut self, connections: &mut Connections, interrupt: &Interrupt) -> Outcome {
        let streamed = self.stream(connections, interrupt);
        let [source, target] = connections;
        self.has_lost_target = streamed.is_err();
        // Even if the target has failed, what it had confirmed can be acked. The last acks go as one,
        // since RabbitMQ may drop a burst of them when the channel closes.
        self.forwarder.give_up();
        self.pass_on_verdicts();
        self.intake.ack_the_rest(source.output());

        let mut summary = self.forwarder.summary(target);
        summary.moved = self.intake.acked();
        if !source.supports(UNCOUNTED_RETURNS) {
            summary.attempts_used = self.intake.received() - summary.moved;
        }
        let outcome = streamed.and_then(|()| self.count_left(source, &mut summary));
        let is_silent = outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::TimedOut);
        if (is_silent || source.close().is_err()) && outcome.is_err() {
            // The last acks may not have arrived.
            summary.maybe_in_both = (summary.maybe_in_both + summary.moved).min(self.options.window.into());
        }
        let is_cut_short = summary.moved < self.wanted;
        let interrupted = interrupt.check().err().filter(|_| is_cut_short);
        let failure = match (self.fault.take(), outcome.err()) {
            (Some(fault), Some(later)) => Some(Error::new(fault.kind(), format!("{fault}; also, {later}"))),
            (fault, later) => fault.or(later).or(interrupted),
        };
        (summary, failure)
    }

    /// Forwards deliveries until the consumer is cancelled and each has its verdict.
    fn stream(&mut self, connections: &mut Connections, interrupt: &Interrupt) -> Result<(), Error> {
        let bar = terminal::progress_bar(format!("moving {}", self.options.queue), self.wanted);
        let (mut shown_at, mut active_at) = (Instant::now(), Instant::now());
        let mut last_progress = (0, 0);
        loop {
            let [source, target] = connections;
            let drained = target.drain(|event, _| {
                let refusal = self.forwarder.on_method(event.method)?;
                self.fault = self.fault.take().or(refusal);
                Ok(())
            });
            drained.map_err(|cause| self.forwarder.explain(cause))?;
            source.drain(|event, _| {
                let failure = self.on_source(event, target).err();
                self.fault = self.fault.take().or(failure);
                Ok(())
            })?;
            source.as_mut().paused = target.as_mut().unwritten_bytes() > MAX_UNWRITTEN_BYTES;

            if self.fault.is_some() || interrupt.check().is_err() {
                self.intake.stop();
            }
            let now = Instant::now();
            self.pass_on_verdicts();
            self.intake.advance(source.output(), now);
            let unconfirmed = self.forwarder.confirms.undecided();
            if self.intake.is_over() && unconfirmed == 0 {
                return Ok(());
            }

            let progress = (self.forwarder.forwarded(), unconfirmed);
            if progress != last_progress || target.blocked().is_some() {
                (last_progress, active_at) = (progress, now);
            } else if now - active_at > STALL_TIMEOUT {
                return Err(stalled(unconfirmed));
            }
            if now - shown_at > TICK {
                shown_at = now;
                self.show(&bar, target.blocked());
            }
            client::wait(connections, TICK)?;
        }
    }

    fn on_source(&mut self, event: Event<'_>, target: &mut Connection) -> Result<(), Error> {
        let is_wanted = self.intake.on_method(event.method)? && self.fault.is_none();
        match event.method {
            Method::BasicDeliver { routing_key, .. } if is_wanted => {
                self.forwarder.forward(routing_key, event.content, target)
            }
            _ => Ok(()),
        }
    }

    fn pass_on_verdicts(&mut self) {
        while let Some(accepted) = self.forwarder.confirms.take() {
            self.intake.decide(accepted);
        }
    }

    /// Has the source act on the acks and requeue the rest, and then counts what it holds.
    fn count_left(&self, source: &mut Connection, summary: &mut Summary) -> Result<(), Error> {
        let queue = &self.options.queue;
        let mut count = || {
            if self.intake.has_gap() {
                // The acks went one by one, and nothing in the protocol says when they have been applied.
                source.count(CHANNEL, queue)?;
                std::thread::sleep(TICK);
            }
            source.call(
                CHANNEL,
                Method::ChannelClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 },
            )?;
            source.call(CHANNEL, Method::ChannelOpen)?;
            Ok::<_, Error>((
                source.count_with_delayed(CHANNEL, queue)?,
                source.count(CHANNEL, queue)?.messages,
            ))
        };
        let (left, ready) = match count() {
            // An auto-delete queue goes with its last consumer.
            Err(cause) if cause.kind() == ErrorKind::NotFound && summary.moved >= self.ready => (0, 0),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                let unmoved = counted(self.ready - summary.moved, "message");
                let text =
                    format!("the source queue has been deleted, or was auto-delete, with up to {unmoved}");
                return Err(Error::new(ErrorKind::Deleted, text));
            }
            counts => counts?,
        };
        summary.left = Some(left);
        summary.delayed = left.saturating_sub(ready);
        Ok(())
    }

    fn show(&self, bar: &ProgressBar, blocked: Option<&str>) {
        let confirmed = self.forwarder.forwarded() - self.forwarder.confirms.undecided() as u64;
        bar.set_position(confirmed);
        let (done, wanted, rate) = (HumanCount(confirmed), HumanCount(self.wanted), bar.per_sec() as u64);
        bar.set_message(match blocked {
            Some(reason) => format!("{done} of {wanted}; waiting, as the target is {reason}"),
            None => format!("{done} of {wanted}, {}/s, {} s to go", HumanCount(rate), bar.eta().as_secs()),
        });
    }
}

/// `cause`, followed by `advice` if it is of that `kind`.
fn with_advice(cause: Error, kind: ErrorKind, advice: &str) -> Error {
    if cause.kind() == kind { Error::new(kind, format!("{cause}; {advice}")) } else { cause }
}

fn stalled(unconfirmed: usize) -> Error {
    let text = match unconfirmed {
        0 => {
            "the source delivered nothing for 60 s; stop its other consumers, let any retry that holds a key end, \
             and check that it is no stream"
        }
        _ => "the target confirmed nothing for 60 s; see its log",
    };
    Error::new(ErrorKind::TimedOut, text)
}

#[cfg(test)]
mod tests;
