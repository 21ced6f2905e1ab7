//! Consumes up to a given number of messages from one queue, and acks them as they are dealt with.
//!
//! 1. No more are fetched than are wanted, since a requeue marks a message redelivered and may use up
//!    one of its attempts. An ack lets the broker send another, so the last `prefetch` acks are
//!    withheld until the consumer has been cancelled.
//! 2. A queue that is ordered by key may be waiting for just those acks. So when deliveries pause while
//!    messages are ready, the consumer is replaced by one with a smaller prefetch, which frees acks.
//! 3. Neither holds for a stream. A surplus does no harm there, and a new consumer would start over.
//! 4. A stream cannot be drained, and AMQP has no way to ask a queue's type. So a consumer that is to empty its queue
//!    states the default priority, which changes nothing on a queue and which a stream refuses.
//!
//! The channel must have had no delivery before, as its tags are taken to count from 1.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::requests::queue_declaration;
use crate::amqp::codec::Method;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

/// After this long without a delivery, the queue may be asked whether any message is ready.
const PAUSE: Duration = Duration::from_millis(100);
const PRIORITY: &str = "x-priority";

/// What is to be consumed.
pub(crate) struct Demand<'a> {
    pub(crate) queue: &'a str,
    /// The start of each consumer's tag, which the broker's operator sees.
    pub(crate) label: &'static str,
    pub(crate) messages: u64,
    pub(crate) prefetch: u16,
    /// Whether to stop short once the queue has no message ready. A stream is then refused, unless the consumer has a
    /// stream's arguments.
    pub(crate) until_empty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// The consumer is to be replaced by one with a smaller prefetch.
    Stalled,
    /// The consumer is to be cancelled.
    Stopping,
    Cancelling,
    Cancelled,
}

pub(crate) struct Intake<'a> {
    demand: Demand<'a>,
    channel: u16,
    /// Every consumer's, as an encoded table.
    arguments: Vec<u8>,
    state: State,
    /// Whether the arguments are those of a stream's consumer.
    reads_stream: bool,
    /// Whether a priority was added to the arguments, for rule 4.
    refuses_stream: bool,
    /// The current consumer's prefetch, which is also the end of its tag.
    prefetch: u16,
    received: u64,
    /// The last tag that has been acked or passed over.
    passed: u64,
    /// For each later delivery that has been dealt with, whether to ack it.
    decisions: VecDeque<bool>,
    acked: u64,
    /// Whether a count of the queue is on its way.
    is_counting: bool,
    /// When the last delivery or count came. `None` if that was since the last call of `advance`.
    quiet_since: Option<Instant>,
}

impl<'a> Intake<'a> {
    /// Sends nothing yet.
    pub(crate) fn new(channel: u16, demand: Demand<'a>) -> Intake<'a> {
        Intake {
            channel,
            arguments: Vec::new(),
            state: State::Cancelled,
            prefetch: demand.messages.min(demand.prefetch.into()) as u16,
            demand,
            reads_stream: false,
            refuses_stream: false,
            received: 0,
            passed: 0,
            decisions: VecDeque::new(),
            acked: 0,
            is_counting: false,
            quiet_since: None,
        }
        .with_arguments(&Table::new())
    }

    /// Gives the consumer `arguments`.
    pub(crate) fn with_arguments(mut self, arguments: &Table) -> Intake<'a> {
        self.reads_stream = arguments.iter().any(|(name, _)| name.starts_with("x-stream-"));
        self.refuses_stream =
            self.demand.until_empty && !self.reads_stream && arguments.get(PRIORITY).is_none();
        let arguments = if self.refuses_stream { &arguments.clone().with(PRIORITY, 0) } else { arguments };
        self.arguments.clear();
        arguments.encode(&mut self.arguments);
        self
    }

    /// Starts the consumer, unless no message is wanted. `send` gets each request, with its channel.
    ///
    /// Fails with `Unsupported` if a stream was to be drained.
    pub(crate) fn start(
        &mut self,
        mut send: impl FnMut(u16, Method<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.demand.messages > 0 {
            let tag = self.tag();
            let sent = self.subscription(&tag).into_iter().try_for_each(|method| send(self.channel, method));
            sent.map_err(|cause| self.explain(cause))?;
            self.state = State::Running;
        }
        Ok(())
    }

    /// Replaces the broker's refusal of the priority that rule 4 adds by what that refusal means.
    fn explain(&self, cause: Error) -> Error {
        let is_stream = self.refuses_stream
            && cause.kind() == ErrorKind::Conflict
            && cause.to_string().contains(PRIORITY);
        if !is_stream {
            return cause;
        }
        let text = format!(
            "'{}' is a stream, which cannot be drained, as an ack removes nothing from it; \
             copy it with a shovel that has x-stream-offset in its src-consumer-args",
            self.demand.queue
        );
        Error::new(ErrorKind::Unsupported, text)
    }

    /// Takes note of a method from the broker. Returns whether it is a delivery to deal with.
    ///
    /// Fails with `Deleted` if the broker has cancelled the consumer. Acks can still be sent after that.
    pub(crate) fn on_method(&mut self, method: Method<'_>) -> Result<bool, Error> {
        match method {
            Method::BasicDeliver { .. } => {
                self.received += 1;
                self.quiet_since = None;
                // While one consumer replaces another, both have room, so a surplus is possible.
                return Ok(self.received <= self.demand.messages);
            }
            Method::QueueDeclareOk { message_count, .. } => {
                let is_still_paused = self.quiet_since.take().is_some();
                self.is_counting = false;
                if message_count == 0 && self.demand.until_empty {
                    self.stop();
                } else if message_count > 0 && is_still_paused && self.is_only_withholding() {
                    self.state = State::Stalled;
                }
            }
            Method::BasicCancelOk { consumer_tag } if consumer_tag == self.tag().as_bytes() => {
                self.state = State::Cancelled;
            }
            Method::BasicCancel { .. } => {
                self.stop();
                let text = "the broker cancelled the consumer; see if the queue was deleted, or has a consumer timeout";
                return Err(Error::new(ErrorKind::Deleted, text));
            }
            _ => {}
        }
        Ok(false)
    }

    /// Says of the oldest delivery that had no decision whether to ack it, or to leave it in the queue.
    pub(crate) fn decide(&mut self, ack: bool) {
        self.decisions.push_back(ack);
    }

    /// Has the consumer cancelled. Deliveries may go on until [`is_over`](Intake::is_over).
    pub(crate) fn stop(&mut self) {
        if matches!(self.state, State::Running | State::Stalled) {
            self.state = State::Stopping;
        }
    }

    /// Appends whatever is due: acks, a count, a cancel or a new consumer.
    pub(crate) fn advance(&mut self, output: &mut Vec<u8>, now: Instant) {
        if self.received >= self.demand.messages {
            self.stop();
        }
        match self.state {
            State::Stalled => self.replace_consumer(output),
            State::Stopping => {
                self.cancel(&self.tag(), output);
                self.state = State::Cancelling;
            }
            _ => {}
        }
        if self.state != State::Running {
            return;
        }
        let withheld = if self.reads_stream { 0 } else { self.prefetch };
        self.send_acks(output, self.demand.messages - u64::from(withheld));
        let has_paused = now - *self.quiet_since.get_or_insert(now) >= PAUSE;
        if has_paused && !self.is_counting && (self.demand.until_empty || self.is_only_withholding()) {
            queue_declaration(self.demand.queue, true, &[]).encode(self.channel, output);
            self.is_counting = true;
        }
    }

    /// Whether the broker will send nothing more on the channel.
    pub(crate) fn is_over(&self) -> bool {
        self.state == State::Cancelled && !self.is_counting
    }

    /// Sends all the acks that were withheld. It is for the end, as it lets a running consumer have more.
    pub(crate) fn ack_the_rest(&mut self, output: &mut Vec<u8>) {
        self.send_acks(output, u64::MAX);
    }

    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    pub(crate) fn acked(&self) -> u64 {
        self.acked
    }

    /// Whether a delivery was left unacked, so that later ones had to be acked one by one.
    pub(crate) fn has_gap(&self) -> bool {
        self.acked < self.passed
    }

    /// Whether the consumer holds deliveries, and all of them wait only for a withheld ack.
    fn is_only_withholding(&self) -> bool {
        let withheld = self.decisions.len() as u64;
        self.state == State::Running && withheld > 0 && self.passed + withheld == self.received
    }

    /// The new consumer starts first, since an auto-delete queue would go with the old one.
    fn replace_consumer(&mut self, output: &mut Vec<u8>) {
        let old_tag = self.tag();
        let most = (self.decisions.len() as u64).min(self.demand.messages - self.received);
        let prefetch = most.min((self.prefetch / 2).into()) as u16;
        self.state = State::Running;
        if prefetch > 0 {
            self.prefetch = prefetch;
            self.subscription(&self.tag()).into_iter().for_each(|method| method.encode(self.channel, output));
            self.cancel(&old_tag, output);
        }
    }

    /// Acts on the decisions about tags up to `last_tag`.
    fn send_acks(&mut self, output: &mut Vec<u8>, last_tag: u64) {
        let mut cumulative = None;
        while self.passed < last_tag
            && let Some(ack) = self.decisions.pop_front()
        {
            let has_gap = self.has_gap();
            self.passed += 1;
            self.acked += u64::from(ack);
            if ack && has_gap {
                Method::BasicAck { delivery_tag: self.passed, multiple: false }.encode(self.channel, output);
            } else if ack {
                cumulative = Some(self.passed);
            }
        }
        if let Some(delivery_tag) = cumulative {
            Method::BasicAck { delivery_tag, multiple: true }.encode(self.channel, output);
        }
    }

    fn tag(&self) -> String {
        format!("{}-{}", self.demand.label, self.prefetch)
    }

    fn subscription<'t>(&'t self, tag: &'t str) -> [Method<'t>; 2] {
        [
            Method::BasicQos { prefetch_size: 0, prefetch_count: self.prefetch, global: false },
            Method::BasicConsume {
                queue: self.demand.queue.as_bytes(),
                consumer_tag: tag.as_bytes(),
                no_local: false,
                no_ack: false,
                exclusive: false,
                no_wait: false,
                arguments: TableBytes(&self.arguments),
            },
        ]
    }

    fn cancel(&self, tag: &str, output: &mut Vec<u8>) {
        Method::BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false }.encode(self.channel, output);
    }
}
