//! `leveret move`: drains a queue on one broker into a queue on another.
//!
//! It runs the shovels' [`Transfer`] once, and stops at the first thing that a shovel would try again.

mod summary;

use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanCount, ProgressBar};

use super::client::{self, Connection, Demand, Intake, Opening, Url};
use super::columns::counted;
use super::target::{given_or_default, name};
use super::terminal::{self, Interrupt, TICK};
use crate::amqp::codec::Method;
use crate::amqp::extensions::{NACK_DUPLICATES, UNCOUNTED_RETURNS};
use crate::error::{Error, ErrorKind};
use crate::message::Property;
use crate::shovel::{Broken, CHANNEL, Edits, Fanout, Forwarder, Holdup, Route, Transfer, pump};
use summary::Summary;

const TARGET_PURPOSE: &str = "leveret move: target";
/// The source is not read while the copies of unconfirmed messages take more.
const MAX_HELD_BYTES: usize = 32 << 20;
/// After this long without a delivery or a confirm the move fails, unless the target says it is blocked.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Move the messages that wait in a queue on any AMQP broker into another queue
///
/// Bodies, properties, routing keys and order are kept. Each message is acknowledged at the source only once the
/// target has confirmed it, so a failure may duplicate messages but loses none. Ctrl-C stops cleanly.
///
/// Messages that arrive after the start stay behind, as do those that wait out a delay or a retry. A stream
/// cannot be the source: copy it with a shovel.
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
    let fanout =
        Fanout::declare(&mut target, CHANNEL, client::unique_name("leveret-move"), options.target_queue())?;
    let mut run = Move::new(options, &fanout, &target, counts.messages);
    let mut connections = [source, target];
    let has_same_names = fanout.queue == options.queue && from.vhost_or_default() == to.vhost_or_default();
    let outcome = run.start(&mut connections, has_same_names).map(|()| run.run(&mut connections, interrupt));

    // Every message has its verdict, so a failure from here on leaves at most an idle exchange.
    let [_, target] = &mut connections;
    if !run.has_lost_target && fanout.delete(target).is_ok() {
        _ = target.close();
    } else if let Ok(mut target) = Connection::open(to, TARGET_PURPOSE, CHANNEL) {
        _ = fanout.delete(&mut target).and_then(|()| target.close());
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

struct Move<'a> {
    options: &'a Options,
    fanout: &'a Fanout,
    transfer: Transfer<'a>,
    forwarder: Forwarder,
    /// How many messages were ready at the start, and how many of those are to be moved.
    ready: u64,
    wanted: u64,
    /// Why the move is ending early, other than an interrupt. What is under way is still seen through.
    fault: Option<Error>,
    /// Whether the target's connection is unfit for further requests.
    has_lost_target: bool,
}

impl<'a> Move<'a> {
    fn new(options: &'a Options, fanout: &'a Fanout, target: &Connection, ready: u64) -> Move<'a> {
        let wanted = ready.min(options.count.unwrap_or(u64::MAX));
        let demand = Demand {
            queue: &options.queue,
            label: "leveret-move",
            messages: wanted,
            prefetch: options.window,
            until_empty: true,
        };
        let transfer = Transfer::new(Intake::new(CHANNEL, demand), wanted);
        let route = match options.drop_routing_key {
            true => Route::Queue(fanout.queue.clone()),
            false => Route::Fanout(fanout.clone()),
        };
        let properties = Vec::from_iter(options.drop_user_id.then_some((Property::UserId, None)));
        let edits = Edits { properties, ..Edits::default() };
        let forwarder = Forwarder::new(route, edits, target.user(), target.frame_max());
        Move { options, fanout, transfer, forwarder, ready, wanted, fault: None, has_lost_target: false }
    }

    /// Starts the consumer, unless the source and the target turn out to be one queue.
    fn start(&mut self, [source, target]: &mut Connections, has_same_names: bool) -> Result<(), Error> {
        target.call(CHANNEL, Method::ConfirmSelect { no_wait: false })?;
        let same_queue =
            || Error::invalid("source and target are the same queue; give --from, --to or --into");
        match if has_same_names { is_visible_to(self.fanout, source)? } else { Some(false) } {
            Some(true) => Err(same_queue()),
            Some(false) => self.transfer.intake.start(|channel, request| source.call(channel, request)),
            // A test that needs no rights: the target gains a consumer just as the source does.
            None => {
                let before = target.count(CHANNEL, &self.fanout.queue)?.consumers;
                self.transfer.intake.start(|channel, request| source.call(channel, request))?;
                if target.count(CHANNEL, &self.fanout.queue)?.consumers > before {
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
        self.transfer.finish(source.output());
        source.as_mut().paused = false;

        let mut summary = self.summary(target);
        summary.moved = self.transfer.intake.acked();
        if !source.supports(UNCOUNTED_RETURNS) {
            summary.attempts_used = self.transfer.intake.received() - summary.moved;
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
            if interrupt.check().is_err() {
                self.transfer.intake.stop();
            }
            let pumped =
                pump(&mut self.transfer, source, Some((target, &mut self.forwarder)), MAX_HELD_BYTES);
            let has_just_failed = self.look_for_fault();
            pumped.map_err(|broken| self.explain(broken))?;
            let (now, unconfirmed) = (Instant::now(), self.transfer.in_flight());
            if self.transfer.intake.is_over() && unconfirmed == 0 {
                return Ok(());
            } else if has_just_failed {
                continue;
            }

            let progress = (self.transfer.confirmed(), unconfirmed);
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

    /// Abandons the transfer at its first holdup, or when the source cancels it. Returns whether it did so now.
    fn look_for_fault(&mut self) -> bool {
        if self.fault.is_some() {
            return false;
        }
        self.fault = match self.transfer.holdup() {
            Some(Holdup::Refused) => {
                let text = if self.forwarder.with_deduplication_key > 0 && !self.options.drop_duplicates {
                    "the target queue refused a message, as a duplicate or for lack of room; \
                     add --drop-duplicates or make room, and run again"
                } else {
                    "the target queue refused a message; make room and run again"
                };
                Some(Error::new(ErrorKind::QueueFull, text))
            }
            Some(Holdup::QueueGone) => Some(Error::new(
                ErrorKind::NotFound,
                "the target queue has been deleted; declare it and run again",
            )),
            Some(Holdup::Failed(cause)) if cause.kind() == ErrorKind::AccessRefused => {
                Some(Error::new(cause.kind(), format!("{cause}, or add --drop-routing-key")))
            }
            Some(Holdup::Failed(cause)) => Some(cause.clone()),
            None => self.transfer.source_fault().cloned(),
        };
        self.fault.clone().map(|fault| self.transfer.abandon(fault)).is_some()
    }

    /// Adds advice to the error with which the target closed the channel.
    fn explain(&self, broken: Broken) -> Error {
        let advice = match self.forwarder.has_foreign_user {
            true => "for a message with another user's user-id, log in as that user or add --drop-user-id",
            false => "the message is still at the source",
        };
        match broken {
            Broken::Source(cause) => cause,
            Broken::Target(cause) => with_advice(cause, ErrorKind::Conflict, advice),
        }
    }

    /// The counts that only the target's side knows.
    fn summary(&self, target: &Connection) -> Summary {
        let nacks_duplicates = target.supports(NACK_DUPLICATES) && !self.options.drop_duplicates;
        Summary {
            maybe_in_both: self.transfer.in_doubt(),
            maybe_duplicates: if nacks_duplicates { 0 } else { self.forwarder.with_deduplication_key },
            cc_headers_dropped: self.forwarder.cc_headers_dropped,
            ..Summary::default()
        }
    }

    /// Has the source act on the acks and requeue the rest, and then counts what it holds.
    fn count_left(&self, source: &mut Connection, summary: &mut Summary) -> Result<(), Error> {
        let queue = &self.options.queue;
        let mut count = || {
            if self.transfer.intake.has_gap() {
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
        let confirmed = self.transfer.confirmed();
        bar.set_position(confirmed);
        let (done, wanted, rate) = (HumanCount(confirmed), HumanCount(self.wanted), bar.per_sec() as u64);
        bar.set_message(match blocked {
            Some(reason) => format!("{done} of {wanted}; waiting, as the target is {reason}"),
            None => format!("{done} of {wanted}, {}/s, {} s to go", HumanCount(rate), bar.eta().as_secs()),
        });
    }
}

/// Whether `source` is in the target's virtual host, however each was addressed: only there can it
/// see the temporary exchange. `None` if the users' rights do not allow the test.
fn is_visible_to(fanout: &Fanout, source: &mut Connection) -> Result<Option<bool>, Error> {
    let Ok(name) = fanout.exchange() else { return Ok(None) };
    let is_visible = match source.check_exchange(CHANNEL, name) {
        Ok(()) => return Ok(Some(true)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Some(false),
        Err(cause) if cause.kind() == ErrorKind::AccessRefused => None,
        Err(cause) => return Err(cause),
    };
    source.call(CHANNEL, Method::ChannelOpen).map(|()| is_visible)
}

/// `cause`, followed by `advice` if it is of that `kind`.
fn with_advice(cause: Error, kind: ErrorKind, advice: &str) -> Error {
    if cause.kind() == kind { Error::new(kind, format!("{cause}; {advice}")) } else { cause }
}

fn stalled(unconfirmed: usize) -> Error {
    let text = match unconfirmed {
        0 => {
            "the source delivered nothing for 60 s; stop its other consumers, or let any retry that holds a key end"
        }
        _ => "the target confirmed nothing for 60 s; see its log",
    };
    Error::new(ErrorKind::TimedOut, text)
}

#[cfg(test)]
mod tests;
