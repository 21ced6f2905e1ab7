//! The messages that are not confirmed yet, and the one channel that they go out on.
//!
//! What becomes of one after a refusal or a reconnect depends on its [`Witness`].

use std::collections::VecDeque;
use std::time::Instant;

use super::calls::Calls;
use super::encode::{address, explained, put_publish};
use super::retries::Retries;
use crate::amqp::codec::Method;
use crate::client::{Content, Event, Wire};
use crate::error::{Error, ErrorKind};
use crate::message::BCC;
use crate::remote::mailbox::{Load, Verdict, Witness};
use crate::remote::request::Publish;
use crate::remote::target::Kind;

const CHANNEL: u16 = 1;
/// No more is framed while this much is unwritten, so that little is in doubt when a connection is lost.
const OUTPUT_BYTES: usize = 256 << 10;

struct Unconfirmed {
    /// Counts from 1, in the order of publishing.
    serial: u64,
    publish: Publish,
    witness: Witness,
    /// Whether the broker has said that it reached no queue.
    is_returned: bool,
}

/// A wait for all messages up to a serial number.
struct Flush {
    serial: u64,
    deadline: Instant,
    verdict: Verdict,
    /// A loss that another flush has reported while this one waited.
    loss: Option<Error>,
}

#[derive(Default)]
pub(super) struct Publisher {
    last_serial: u64,
    unsent: VecDeque<Unconfirmed>,
    /// By delivery tag. A message that has its verdict leaves a hole until all before it have theirs.
    in_flight: VecDeque<Option<Unconfirmed>>,
    /// The tag before the first of `in_flight`.
    tags_passed: u64,
    /// The tag of the last message that was returned. Returns come in order.
    last_returned: u64,
    /// How many at the front of `unsent` go one at a time, as one of them has made the broker close the channel.
    suspects: usize,
    /// Whether any message may have a [`Witness::Publisher`].
    keeps_publishers_waiting: bool,
    retries: Retries,
    flushes: Vec<Flush>,
    /// How many messages with no witness were given up since the last flush, and why the first was.
    lost: Option<(u64, Error)>,
    freed: Load,
}

impl Publisher {
    pub(super) fn add(&mut self, publish: Publish, witness: Witness) {
        self.last_serial += 1;
        self.keeps_publishers_waiting |= matches!(witness, Witness::Publisher(_));
        self.unsent.push_back(Unconfirmed { serial: self.last_serial, publish, witness, is_returned: false });
    }

    pub(super) fn add_flush(&mut self, verdict: Verdict, deadline: Instant) {
        self.flushes.push(Flush { serial: self.last_serial, deadline, verdict, loss: None });
    }

    pub(super) fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// The serial number up to which every message has had a verdict.
    pub(super) fn confirmed_through(&self) -> u64 {
        let fronts = self.in_flight.front().into_iter().flatten().chain(self.unsent.front());
        fronts.map(|oldest| oldest.serial - 1).min().unwrap_or(self.last_serial)
    }

    /// The serial numbers of the messages that the broker has yet to take.
    fn outstanding(&self) -> impl Iterator<Item = u64> {
        let unconfirmed = self.in_flight.iter().flatten().chain(&self.unsent);
        self.retries.serials().chain(unconfirmed.map(|message| message.serial))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.outstanding().next().is_none()
    }

    pub(super) fn waits_for_time(&self) -> bool {
        self.refused().messages > 0 || !self.flushes.is_empty()
    }

    /// What waits for another try.
    pub(super) fn refused(&self) -> Load {
        self.retries.load()
    }

    /// Takes the outcome of the last retry, and begins the next.
    pub(super) fn retry(&mut self, now: Instant, calls: &mut Calls) {
        if let Some((publish, outcome)) = self.retries.take_finished(now) {
            self.finish(
                Unconfirmed { serial: 0, publish, witness: Witness::Nobody, is_returned: false },
                outcome,
            );
        }
        self.retries.send(now, calls);
    }

    /// For an alarm, during which no verdict comes. The messages stay, as if nobody had waited for them.
    pub(super) fn let_publishers_go(&mut self) {
        if !std::mem::take(&mut self.keeps_publishers_waiting) {
            return;
        }
        for message in self.in_flight.iter_mut().flatten().chain(&mut self.unsent) {
            match std::mem::take(&mut message.witness) {
                Witness::Publisher(verdict) => drop(verdict.send(Ok(()))),
                other => message.witness = other,
            }
        }
    }

    pub(super) fn take_freed(&mut self) -> Load {
        std::mem::take(&mut self.freed)
    }

    pub(super) fn open_channel(&mut self, output: &mut Vec<u8>) {
        Method::ChannelOpen.encode(CHANNEL, output);
        Method::ConfirmSelect { no_wait: false }.encode(CHANNEL, output);
        (self.tags_passed, self.last_returned) = (0, 0);
    }

    /// Frames and writes what it can. Returns whether more could go at once.
    pub(super) fn send(&mut self, wire: &mut Wire) -> bool {
        if wire.flush() >= OUTPUT_BYTES {
            return false;
        }
        let (frame_max, output) = (wire.frame_max(), wire.output());
        let end = output.len() + OUTPUT_BYTES;
        while output.len() < end
            && self.may_send()
            && let Some(next) = self.unsent.pop_front()
        {
            put_publish(&next.publish, CHANNEL, true, frame_max, output);
            self.in_flight.push_back(Some(next));
        }
        wire.flush() == 0 && self.may_send() && !self.unsent.is_empty()
    }

    fn may_send(&self) -> bool {
        self.suspects == 0 || self.in_flight.is_empty()
    }

    pub(super) fn on_event(&mut self, Event { method, content, .. }: Event<'_>, output: &mut Vec<u8>) {
        match method {
            Method::BasicAck { delivery_tag, multiple } => self.decide(delivery_tag, multiple, true),
            Method::BasicNack { delivery_tag, multiple, .. } => self.decide(delivery_tag, multiple, false),
            Method::BasicReturn { exchange, routing_key, .. } => {
                self.mark_returned((exchange, routing_key), content)
            }
            _ => {
                let Some(error) = Wire::refusal_in(method) else { return };
                self.on_channel_closed(explained(error));
                self.open_channel(output);
            }
        }
    }

    /// A return has no tag, so it is taken for the oldest message that looks the same.
    fn mark_returned(&mut self, route: (&[u8], &[u8]), content: Content<'_>) {
        let skipped = self.last_returned.saturating_sub(self.tags_passed) as usize;
        for (tag, slot) in (self.tags_passed + 1..).zip(&mut self.in_flight).skip(skipped) {
            let Some(Unconfirmed { publish, is_returned, .. }) = slot else { continue };
            let message = &publish.message;
            let has_bcc = || message.header_bytes().find(BCC).is_some();
            if address(publish) == route
                && message.body() == content.body
                && (message.head().properties == content.properties || has_bcc())
            {
                (*is_returned, self.last_returned) = (true, tag);
                return;
            }
        }
    }

    fn decide(&mut self, tag: u64, multiple: bool, is_ack: bool) {
        let count =
            if multiple && tag == 0 { usize::MAX } else { tag.saturating_sub(self.tags_passed) as usize };
        for index in if multiple { 0 } else { count.saturating_sub(1) }..count.min(self.in_flight.len()) {
            let Some(message) = self.in_flight[index].take() else { continue };
            self.suspects = self.suspects.saturating_sub(1);
            self.on_verdict(message, is_ack);
        }
        while self.in_flight.pop_front_if(|slot| slot.is_none()).is_some() {
            self.tags_passed += 1;
        }
    }

    fn on_verdict(&mut self, message: Unconfirmed, is_ack: bool) {
        let (target, is_witnessed) = (&message.publish.target, !matches!(message.witness, Witness::Nobody));
        let outcome = match (is_ack, message.is_returned) {
            (true, false) => {
                if target.is_proven.get().is_none() {
                    target.is_proven.set(());
                }
                Ok(())
            }
            (true, true) if target.kind == Kind::Queue => Err(target.mark_deleted()),
            // A reply whose requester has gone is no loss.
            (true, true) if !is_witnessed => Ok(()),
            (true, true) => Err(Error::new(
                ErrorKind::NotFound,
                "the exchange has no queue for the message, which was dropped",
            )),
            (false, _) => {
                target.can_refuse.set(());
                if !is_witnessed {
                    return self.retries.add(message.serial, message.publish);
                }
                let text =
                    format!("the broker refused a message for {target}: a queue is full, or its disk failed");
                Err(Error::new(ErrorKind::QueueFull, text))
            }
        };
        self.finish(message, outcome);
    }

    fn finish(&mut self, message: Unconfirmed, outcome: Result<(), Error>) {
        self.freed.add(&message.publish.message);
        match (message.witness, outcome, &mut self.lost) {
            (Witness::Publisher(verdict) | Witness::Receipt(verdict), outcome, _) => {
                drop(verdict.send(outcome))
            }
            (Witness::Nobody, Ok(()), _) => {}
            (Witness::Nobody, Err(_), Some((count, _))) => *count += 1,
            (Witness::Nobody, Err(error), None) => {
                tracing::error!("a published message was dropped: {error}");
                self.lost = Some((1, error));
            }
        }
    }

    /// The broker does not say which message it closed the channel for. That is known only if there was just one.
    fn on_channel_closed(&mut self, error: Error) {
        if self.in_flight.len() == 1
            && let Some(Some(culprit)) = self.in_flight.pop_front()
        {
            self.suspects = self.suspects.saturating_sub(1);
            let error = culprit.publish.target.explain(error);
            return self.finish(culprit, Err(error));
        }
        let before = self.unsent.len();
        self.lose(&Error::new(ErrorKind::Io, format!("it may or may not have been taken: {error}")));
        self.suspects = self.unsent.len() - before;
    }

    /// The channel has gone, with whatever was in flight.
    pub(super) fn lose(&mut self, error: &Error) {
        for message in std::mem::take(&mut self.in_flight).into_iter().flatten().rev() {
            match message.witness {
                Witness::Receipt(_) => self.finish(message, Err(error.clone())),
                _ => self.unsent.push_front(Unconfirmed { is_returned: false, ..message }),
            }
        }
    }

    /// Gives up on the unsent messages that somebody waits for.
    pub(super) fn fail_witnessed(&mut self, error: &Error) {
        for message in std::mem::take(&mut self.unsent) {
            match message.witness {
                Witness::Nobody => self.unsent.push_back(message),
                _ => self.finish(message, Err(error.clone())),
            }
        }
    }

    pub(super) fn answer_flushes(&mut self, now: Instant) {
        if self.flushes.is_empty() {
            return;
        }
        // A flush that was given up must leave the news of a loss to the next.
        self.flushes.retain(|flush| !flush.verdict.is_canceled());
        let oldest = self.outstanding().min().unwrap_or(u64::MAX);
        if self.flushes.iter().any(|flush| flush.serial < oldest)
            && let Err(loss) = self.take_losses()
        {
            self.flushes.iter_mut().for_each(|flush| _ = flush.loss.get_or_insert_with(|| loss.clone()));
        }
        for flush in self.flushes.extract_if(.., |flush| flush.serial < oldest || now >= flush.deadline) {
            let late = || Error::new(ErrorKind::TimedOut, "the broker has yet to confirm some messages");
            let failure = flush.loss.or_else(|| (flush.serial >= oldest).then(late));
            drop(flush.verdict.send(failure.map_or(Ok(()), Err)));
        }
    }

    fn take_losses(&mut self) -> Result<(), Error> {
        self.lost.take().map_or(Ok(()), |(count, first)| {
            Err(Error::new(
                first.kind(),
                format!("{count} published messages were dropped, the first as {first}"),
            ))
        })
    }

    /// What the close has to report.
    pub(super) fn final_outcome(&mut self) -> Result<(), Error> {
        match self.outstanding().count() {
            0 => self.take_losses(),
            count => {
                Err(Error::new(ErrorKind::Io, format!("{count} published messages were never confirmed")))
            }
        }
    }
}
