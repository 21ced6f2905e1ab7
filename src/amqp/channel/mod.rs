//! One channel: which frame may come next, what it waits for, and how it closes.

mod burst;
mod confirms;
mod consume;
mod declare;
mod library;
mod publish;
mod settle;
mod steering;

use std::future::Future;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use ahash::AHashMap;

use publish::Incoming;

use super::codec::{Frame, FrameKind, Method, ReplyCode};
use super::fault::Fault;
use super::wire::Wire;
use crate::engine::access::Seat;
use crate::engine::allowance::{CLIENTS, Claim};
use crate::engine::events::Actor;
use crate::engine::queues::{Queue, SharedWindow};
use crate::error::Error;
use crate::session::{
    Address, ChannelInfo, Confirms, Departures, Pending, Session, Transaction, Unacked, WakeKey,
};

/// The memory of an idle channel.
const CHANNEL_BYTES: usize = 768;

/// The part of a method that runs once the future that it waited for is ready.
type Finish = Box<dyn FnOnce(&mut Channel, &mut Cx<'_>) -> Result<(), Fault>>;

/// The parts of its connection that a channel works with.
pub(super) struct Cx<'a> {
    pub(super) session: &'a mut Session,
    pub(super) wire: &'a mut Wire,
}

pub(super) struct Channel {
    number: u16,
    state: State,
    info: Arc<ChannelInfo>,
    waker: Waker,
    /// The class and method ids of the method under way, for naming it in an error.
    ids: (u16, u16),
    /// What that method waits for.
    job: Option<Pending<Result<Finish, Error>>>,
    /// Whether an alarm holds its next publish.
    is_blocked: bool,
    /// Whether the frame at hand is to be offered again once `job` is done.
    is_frame_put_off: bool,
    /// Frames that came while the channel was busy. Those before `held_at` have been dealt with.
    pub(super) held: Vec<u8>,
    pub(super) held_at: usize,
    incoming: Option<Box<Incoming>>,
    /// Messages of this channel in the session's intake, unroutable ones included.
    batched: u32,
    confirms: Option<Box<Confirms>>,
    tx: Option<Box<Transaction>>,
    /// Each consumer's key in the session's feeds.
    consumers: AHashMap<Box<str>, usize>,
    /// The keys of consumers that ended while `job` was pending. The client is told once that is done.
    ended_feeds: Vec<usize>,
    unacked: Unacked,
    last_tag: u64,
    /// The last tag of the latest ack that was too long for one step.
    long_ack_tag: u64,
    /// The count and the bytes that each new consumer may hold.
    prefetch: (u16, u32),
    /// The prefetch that its consumers share.
    window: Option<Arc<SharedWindow>>,
    is_paused: bool,
    /// What an empty queue name stands for.
    last_queue: Option<Arc<str>>,
    /// The hidden queue of its reply consumer.
    reply_queue: Option<Arc<Queue>>,
    _claim: Claim,
    _seat: Seat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The server has sent a close, and drops all else until the client answers.
    Closing,
    Closed(LateFrames),
}

/// For how long frames that a client sent before it knew of a channel's end are still expected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LateFrames {
    /// Not at all: the client has answered the server's close.
    None,
    /// Until the answer to the client's close is written.
    UntilAnswered,
    /// Until the client's `close-ok`, as the two closes crossed. Not every client sends one then.
    UntilCloseOk,
}

impl Channel {
    pub(super) fn open(number: u16, seat: Seat, cx: &mut Cx<'_>) -> Box<Channel> {
        let info = cx.session.open_channel(number);
        cx.wire.send(number, Method::ChannelOpenOk);
        Box::new(Channel {
            number,
            state: State::Open,
            info,
            waker: cx.wire.ready.waker(WakeKey::Channel(number).into()),
            ids: (0, 0),
            job: None,
            is_blocked: false,
            is_frame_put_off: false,
            held: Vec::new(),
            held_at: 0,
            incoming: None,
            batched: 0,
            confirms: None,
            tx: None,
            consumers: AHashMap::new(),
            ended_feeds: Vec::new(),
            unacked: Unacked::default(),
            last_tag: 0,
            long_ack_tag: 0,
            prefetch: (0, 0),
            window: None,
            is_paused: false,
            last_queue: None,
            reply_queue: None,
            _claim: CLIENTS.claim(CHANNEL_BYTES),
            _seat: seat,
        })
    }

    /// Whether the channel waits for something, so that its frames have to be held back.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.job.is_some() || self.is_blocked
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(super) fn unblock(&mut self) {
        if std::mem::take(&mut self.is_blocked) {
            self.waker.wake_by_ref();
        }
    }

    #[inline]
    pub(super) fn closed(&self) -> Option<LateFrames> {
        if let State::Closed(late_frames) = self.state { Some(late_frames) } else { None }
    }

    /// Has the connection [`poll`](Channel::poll) this channel.
    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Takes a frame, and perhaps the content that follows it in `rest`. Returns false if it has
    /// to wait, as for an alarm. An error closes the connection.
    #[inline(always)]
    pub(super) fn on_frame(
        &mut self,
        frame: Frame<'_>,
        rest: &mut &[u8],
        cx: &mut Cx<'_>,
    ) -> Result<bool, Fault> {
        let taken = match frame.kind {
            _ if self.state != State::Open => self.while_closing(frame, cx),
            FrameKind::Method if !self.awaits_content() => {
                self.on_method(frame, Method::parse(frame.payload)?, rest, cx)
            }
            _ => self.on_content(frame, cx),
        };
        taken.or_else(|fault| self.fail(fault, cx)).map(|()| !(self.is_blocked || self.is_frame_put_off))
    }

    #[inline(always)]
    fn on_method(
        &mut self,
        frame: Frame<'_>,
        method: Method<'_>,
        rest: &mut &[u8],
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        match method {
            Method::BasicPublish { exchange, routing_key, mandatory, immediate } => {
                self.ids = method.ids();
                if immediate {
                    return Err(Fault::new(ReplyCode::NotImplemented, "immediate=true"));
                }
                self.on_publish(frame, Address { exchange, key: routing_key, mandatory }, rest, cx)
            }
            Method::BasicAck { delivery_tag, multiple } => {
                self.ids = method.ids();
                self.on_ack(delivery_tag, multiple, cx)
            }
            _ => self.on_rare_method(method, cx),
        }
    }

    #[inline(never)]
    fn on_rare_method(&mut self, method: Method<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.flush(cx);
        self.ids = method.ids();
        match method {
            Method::ChannelOpen => Err(Fault::new(ReplyCode::ChannelError, "second 'channel.open' seen")),
            Method::ChannelClose { .. } => {
                let released = self.release(cx);
                self.wait(cx, infallible(released), |channel, cx, ()| {
                    channel.state = State::Closed(LateFrames::UntilAnswered);
                    channel.reply(cx, Method::ChannelCloseOk)
                })
            }
            Method::ChannelFlow { active } => self.on_flow(active, cx),
            // The server never asks, but a client may answer a close that crossed its own.
            Method::ChannelFlowOk { .. } | Method::ChannelCloseOk | Method::BasicCancelOk { .. } => Ok(()),
            Method::AccessRequest { .. } => self.reply(cx, Method::AccessRequestOk { ticket: 1 }),
            Method::BasicQos { prefetch_size, prefetch_count, global } => {
                self.on_qos(prefetch_count, prefetch_size, global, cx)
            }
            Method::BasicConsume { .. } => self.on_consume(method, cx),
            Method::BasicCancel { consumer_tag, no_wait } => self.on_cancel(consumer_tag, no_wait, cx),
            Method::BasicGet { queue, no_ack } => self.on_get(queue, no_ack, cx),
            Method::ConfirmSelect { no_wait } => self.on_confirm_select(no_wait, cx),
            _ if matches!(self.ids.0, 40 | 50) => self.on_declaration(method, cx),
            _ => self.on_settlement(method, cx),
        }
    }

    fn while_closing(&mut self, frame: Frame<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        match (frame.kind == FrameKind::Method).then(|| Method::parse(frame.payload)).transpose()? {
            Some(Method::ChannelClose { .. }) => {
                self.state = State::Closed(LateFrames::UntilCloseOk);
                return self.reply(cx, Method::ChannelCloseOk);
            }
            Some(Method::ChannelCloseOk) => self.state = State::Closed(LateFrames::None),
            _ => {}
        }
        Ok(())
    }

    fn reply(&self, cx: &mut Cx<'_>, method: Method<'_>) -> Result<(), Fault> {
        self.reply_unless(false, cx, method)
    }

    fn reply_unless(&self, no_wait: bool, cx: &mut Cx<'_>, method: Method<'_>) -> Result<(), Fault> {
        if !no_wait {
            cx.wire.send(self.number, method);
        }
        Ok(())
    }

    /// Runs `finish` with the result of `future`: now if it is ready, and otherwise once it is.
    fn wait<T: 'static>(
        &mut self,
        cx: &mut Cx<'_>,
        future: impl Future<Output = Result<T, Error>> + 'static,
        finish: impl FnOnce(&mut Channel, &mut Cx<'_>, T) -> Result<(), Fault> + 'static,
    ) -> Result<(), Fault> {
        self.job = Some(Box::pin(async move {
            let value = future.await?;
            Ok(Box::new(move |channel: &mut Channel, cx: &mut Cx<'_>| finish(channel, cx, value)) as Finish)
        }));
        self.poll_job(cx)
    }

    /// Runs `then` once the thread has served its other connections. A mere wake-up would come within its present pass.
    fn after_pass(
        &mut self,
        cx: &mut Cx<'_>,
        then: impl FnOnce(&mut Channel, &mut Cx<'_>) -> Result<(), Fault> + 'static,
    ) -> Result<(), Fault> {
        let next_pass = infallible(cx.wire.sleep(0));
        self.wait(cx, next_pass, |channel, cx, _| then(channel, cx))
    }

    fn poll_job(&mut self, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let Some(job) = &mut self.job else { return Ok(()) };
        let mut poll = || job.as_mut().poll(&mut Context::from_waker(&self.waker));
        let is_declaration = matches!(self.ids.0, 40 | 50);
        let polled = if is_declaration { Actor::during(Some(cx.session.info.actor()), poll) } else { poll() };
        let Poll::Ready(finish) = polled else { return Ok(()) };
        self.job = None;
        self.ended_feeds.drain(..).for_each(|key| cx.session.feeds.mark_due(key));
        finish?(self, cx)
    }

    /// Sends the confirms that are due, and finishes `job` if it is ready. An error closes the connection.
    pub(super) fn poll(&mut self, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.send_verdicts(cx);
        self.poll_job(cx).or_else(|fault| self.fail(fault, cx))
    }

    /// Sends on the publishes or acks that have been gathered.
    #[inline]
    pub(super) fn flush(&mut self, cx: &mut Cx<'_>) {
        self.yield_input(cx);
        cx.session.deliveries.flush_acks();
    }

    /// Makes way for another channel's frames. The session's acks must be flushed after the last.
    #[inline]
    pub(super) fn yield_input(&mut self, cx: &mut Cx<'_>) {
        cx.session.deliveries.stage_acks();
        if self.batched > 0 {
            self.flush_publishes(cx);
        }
    }

    /// Closes the channel, or hands the fault on if it is one that closes the connection.
    #[cold]
    fn fail(&mut self, fault: Fault, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let fault = fault.of(self.ids);
        self.flush(cx);
        // All of a remote engine's consumers share one connection, and must outlast a call that a queue does not have.
        let is_spared = cx.wire.client.is_library && fault.code() == ReplyCode::NotImplemented;
        if fault.code().closes_connection() && !is_spared {
            return Err(fault);
        }
        tracing::info!(connection = %cx.session.info.name, channel = self.number, reason = ?fault.text(), "closing a channel");
        drop(self.release(cx));
        self.state = State::Closing;
        let (reply_code, reply_text, (class_id, method_id)) =
            (fault.code().code(), fault.text().as_bytes(), fault.ids());
        self.reply(cx, Method::ChannelClose { reply_code, reply_text, class_id, method_id })
    }

    fn release(&mut self, cx: &mut Cx<'_>) -> impl Future<Output = ()> + use<> {
        let mut departures = Departures::new(!cx.wire.client.uncounted_returns);
        self.depart(cx.session, &mut departures);
        departures.release()
    }

    /// Gives up its consumers and all that they hold.
    pub(super) fn depart(&mut self, session: &mut Session, departures: &mut Departures) {
        session.close_channel(self.number);
        self.drop_incoming(session);
        if let Some(transaction) = self.tx.take() {
            self.roll_back(*transaction, session);
        }
        (self.confirms, self.job) = (None, None);
        while self.unacked.ack_oldest(|oldest| oldest <= self.long_ack_tag, &mut session.deliveries) {}
        session.deliveries.flush_acks();
        departures.add_unsettled(self.unacked.take_up_to(u64::MAX), &mut session.deliveries);
        self.consumers.drain().for_each(|(_, key)| departures.add_consumer(session.feeds.remove(key)));
    }
}

fn not_for_clients(method: &Method<'_>) -> Fault {
    Fault::new(
        ReplyCode::CommandInvalid,
        format_args!("a client may not send '{}' on a channel", method.name()),
    )
}

async fn infallible<T>(future: impl Future<Output = T>) -> Result<T, Error> {
    Ok(future.await)
}
