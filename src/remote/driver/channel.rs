//! One channel of the second connection: the answers that it awaits, and the deliveries that it holds.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::oneshot;

use super::encode::{library_call, put_passive, put_publish};
use crate::amqp::codec::Method;
use crate::client::Content;
use crate::engine::queues::{Cause, Entry, Flag, Outcome};
use crate::error::Error;
use crate::message::{Head, Message, Table};
use crate::remote::feed::Feed;
use crate::remote::mailbox::Reply;
use crate::remote::request::{Commit, Publish, Request};
use crate::remote::target::Kind;

/// A request that has been out at this many losses of the connection may be their cause.
const MAX_LOSSES: u8 = 5;

/// A request, and who wants its answer.
pub(super) struct Call {
    pub(super) request: Request,
    pub(super) asker: Asker,
    /// It waits until the messages up to this serial number are confirmed.
    pub(super) after: u64,
    /// How many connections were lost while it was out.
    pub(super) losses: u8,
    /// For a [restart](Call::is_restart): whether it has missed its queue on this connection, and had it declared again.
    pub(super) has_missed_queue: bool,
}

pub(super) enum Asker {
    Handle(oneshot::Sender<Result<Reply, Error>>),
    /// The driver restores something, or a handle that was dropped has asked.
    Nobody,
    /// The driver wants to know why the broker has cancelled this consumer.
    WhyCancelled(Arc<Feed>),
}

pub(super) enum Role {
    /// Takes the searches, or every other request that belongs to no source. It is closed only by an error.
    Control,
    Consumer {
        feed: Arc<Feed>,
        is_running: bool,
    },
    /// Fetches from the queue of this name.
    Fetcher(Arc<str>),
    /// Commits one transaction that settles nothing.
    Committer,
}

pub(super) struct Channel {
    pub(super) number: u16,
    pub(super) source: u64,
    pub(super) role: Role,
    /// One for each method that has yet to be answered, with the call that this answer completes.
    pub(super) awaited: VecDeque<Option<Call>>,
    /// Deliveries that have yet to be handed to the consumer.
    pub(super) arrived: VecDeque<Entry>,
    pub(super) is_closing: bool,
    /// Whether it is on the list of channels that have something to flush.
    pub(super) is_dirty: bool,
    /// A delivery's number is its tag plus this.
    base: u64,
    /// The numbers of the deliveries that are not settled, in order.
    unsettled: VecDeque<u64>,
    /// One ack is due for all up to this tag.
    acked_through: Option<u64>,
    /// A channel cannot leave this mode, so from then on every batch of settlements is committed.
    is_transactional: bool,
    has_uncommitted: bool,
    has_extensions: bool,
}

impl Call {
    pub(super) fn new(request: Request, asker: Asker, after: u64) -> Call {
        Call { request, asker, after, losses: 0, has_missed_queue: false }
    }

    /// Whether it would be sent for nothing.
    pub(super) fn is_given_up(&self) -> bool {
        matches!(&self.asker, Asker::Handle(sender) if sender.is_canceled()) && self.request.is_only_a_look()
    }

    /// Whether later calls wait for this one's answer: it restores a declaration, or is followed by requeues.
    pub(super) fn is_fence(&self) -> bool {
        matches!(self.asker, Asker::Nobody) && !matches!(self.request, Request::Subscribe(_))
    }

    pub(super) fn is_redeclaration(&self) -> bool {
        self.is_fence() && !matches!(self.request, Request::Cancel(_))
    }

    /// Whether it starts a consumer that the broker has had before, and may not know to have ended.
    pub(super) fn is_restart(&self) -> bool {
        matches!(self.request, Request::Subscribe(_))
            && (matches!(self.asker, Asker::Nobody) || self.losses > 0)
    }

    /// Whether it does no harm to send it again, although it may have taken effect.
    pub(super) fn is_repeatable(&self) -> bool {
        let is_once_only = match &self.request {
            Request::Purge(_)
            | Request::DeleteQueue { .. }
            | Request::DeleteExchange { .. }
            | Request::Commit(_)
            | Request::Ping(_) => true,
            Request::Ask(_, question) => question.is_once_only,
            _ => false,
        };
        !is_once_only && !matches!(self.asker, Asker::WhyCancelled(_)) && self.losses < MAX_LOSSES
    }
}

impl Channel {
    pub(super) fn open(
        number: u16,
        source: u64,
        role: Role,
        has_extensions: bool,
        out: &mut Vec<u8>,
    ) -> Channel {
        Method::ChannelOpen.encode(number, out);
        Channel {
            number,
            source,
            base: if let Role::Consumer { feed, .. } = &role { feed.last_seq.get() } else { 0 },
            role,
            awaited: VecDeque::from([None]),
            arrived: VecDeque::new(),
            is_closing: false,
            is_dirty: false,
            unsettled: VecDeque::new(),
            acked_through: None,
            is_transactional: false,
            has_uncommitted: false,
            has_extensions,
        }
    }

    pub(super) fn feed(&self) -> Option<&Arc<Feed>> {
        if let Role::Consumer { feed, .. } = &self.role { Some(feed) } else { None }
    }

    /// Sends a method whose answer matters to nobody.
    pub(super) fn send(&mut self, method: Method<'_>, out: &mut Vec<u8>) {
        method.encode(self.number, out);
        self.awaited.push_back(None);
    }

    /// Takes note of a `basic.deliver` or a `basic.get-ok`.
    #[inline]
    pub(super) fn receive(&mut self, method: Method<'_>, content: Content<'_>) -> Option<Entry> {
        let (Method::BasicDeliver { delivery_tag, redelivered, exchange, routing_key, .. }
        | Method::BasicGetOk { delivery_tag, redelivered, exchange, routing_key, .. }) = method
        else {
            return None;
        };
        let head = Head { exchange, key: Some(routing_key), properties: content.properties };
        let mut entry =
            Entry::plain(self.base.saturating_add(delivery_tag), Message::copied(head, content.body));
        entry.mark(Flag::Redelivered, redelivered);
        self.unsettled.push_back(entry.seq);
        self.feed().inspect(|feed| feed.last_seq.set(entry.seq));
        Some(entry)
    }

    /// The tag of the delivery numbered `seq`, if this channel holds it.
    pub(super) fn tag_of(&self, seq: u64) -> Option<u64> {
        self.unsettled.binary_search(&seq).ok().map(|_| seq - self.base)
    }

    /// Settles a delivery, unless it came on an earlier channel. A [`flush`](Channel::flush) must follow.
    #[inline]
    pub(super) fn settle(&mut self, seq: u64, outcome: Outcome, reason: Option<&str>, out: &mut Vec<u8>) {
        if outcome == Outcome::Ack && self.unsettled.pop_front_if(|oldest| *oldest == seq).is_some() {
            (self.acked_through, self.has_uncommitted) = (Some(seq - self.base), true);
        } else if let Ok(index) = self.unsettled.binary_search(&seq) {
            self.unsettled.remove(index);
            self.settle_singly(seq - self.base, outcome, reason, out);
            self.has_uncommitted = true;
        }
    }

    fn settle_singly(&self, delivery_tag: u64, outcome: Outcome, reason: Option<&str>, out: &mut Vec<u8>) {
        let call = |verb: &str| library_call(verb).with("tag", delivery_tag);
        let own: Option<Table> = match (outcome, reason) {
            _ if !self.has_extensions => None,
            (Outcome::Reject, Some(reason)) => Some(call("reject").with("reason", reason)),
            (Outcome::Requeue(Cause::Unseen), _) => Some(call("unseen")),
            (Outcome::Requeue(Cause::Stop), _) => Some(call("release")),
            (Outcome::Requeue(Cause::Postponed(wait_ms)), _) => Some(call("postpone").with("ms", wait_ms)),
            _ => None,
        };
        if let Some(arguments) = own {
            return put_passive("", &arguments, true, self.number, out);
        }
        match outcome {
            Outcome::Ack => Method::BasicAck { delivery_tag, multiple: false },
            Outcome::Reject => Method::BasicReject { delivery_tag, requeue: false },
            Outcome::Requeue(Cause::Failure) => Method::BasicReject { delivery_tag, requeue: true },
            Outcome::Requeue(_) => Method::BasicNack { delivery_tag, multiple: false, requeue: true },
        }
        .encode(self.number, out);
    }

    /// Gives back the deliveries after the one numbered `seq`.
    pub(super) fn give_back_after(&mut self, seq: u64, cause: Cause, out: &mut Vec<u8>) {
        for later in self.unsettled.split_off(self.unsettled.partition_point(|other| *other <= seq)) {
            self.settle_singly(later - self.base, Outcome::Requeue(cause), None, out);
            self.has_uncommitted = true;
        }
    }

    /// For the close: gives back all that is unsettled, with what is still on its way here.
    pub(super) fn release_all(&mut self, out: &mut Vec<u8>) {
        self.give_back_after(0, Cause::Stop, out);
        self.send_acks(out);
        if self.has_extensions && matches!(self.role, Role::Consumer { .. }) {
            put_passive("", &library_call("release-all"), true, self.number, out);
            self.has_uncommitted = true;
        }
    }

    fn send_acks(&mut self, out: &mut Vec<u8>) {
        if let Some(delivery_tag) = self.acked_through.take() {
            Method::BasicAck { delivery_tag, multiple: true }.encode(self.number, out);
        }
    }

    /// Makes the settlements so far take effect.
    pub(super) fn flush(&mut self, out: &mut Vec<u8>) {
        self.send_acks(out);
        if std::mem::take(&mut self.has_uncommitted) && self.is_transactional {
            self.send(Method::TxCommit, out);
        }
    }

    /// Frames a transaction whose deliveries this channel holds. The answer to its last method is the outcome.
    pub(super) fn commit(&mut self, commit: &Commit, frame_max: usize, out: &mut Vec<u8>) {
        self.flush(out);
        if !std::mem::replace(&mut self.is_transactional, true) {
            self.send(Method::TxSelect, out);
        }
        // AMQP would drop a message whose queue has gone, and commit the rest. Leveret refuses if it is mandatory.
        let is_for_queue = |publish: &Publish| publish.target.kind == Kind::Queue;
        let checked = commit.publishes.iter().filter(|it| is_for_queue(it) && !self.has_extensions);
        for name in std::collections::BTreeSet::from_iter(checked.map(|it| &it.target.name)) {
            put_passive(name, &Table::new(), false, self.number, out);
            self.awaited.push_back(None);
        }
        for publish in &commit.publishes {
            put_publish(publish, self.number, self.has_extensions && is_for_queue(publish), frame_max, out);
        }
        commit.settlements.iter().for_each(|(seq, outcome)| self.settle(*seq, *outcome, None, out));
        self.send_acks(out);
        self.has_uncommitted = false;
        Method::TxCommit.encode(self.number, out);
    }

    /// Whether it has nothing more to do, so that it can be closed.
    pub(super) fn is_spent(&self) -> bool {
        let is_needed = matches!(self.role, Role::Control | Role::Consumer { is_running: true, .. });
        !is_needed && !self.is_closing && self.unsettled.is_empty() && self.awaited.is_empty()
    }
}
