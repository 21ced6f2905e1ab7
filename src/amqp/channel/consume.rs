//! Consumers, their prefetch, fetches, and deliveries on their way to the wire.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::declare::decoded;
use super::{Channel, Cx, infallible};
use crate::amqp::codec::{Deliver, DeliverTemplate, Method, ReplyCode};
use crate::amqp::fault::{Fault, text};
use crate::amqp::wire::Wire;
use crate::engine::access::Right;
use crate::engine::allowance::RINGS;
use crate::engine::queues::{Acker, Answer, ConsumerSpec, Entry, Queue, all_applied};
use crate::engine::topology::{REPLY_TO, consumer_options};
use crate::engine::unique_name;
use crate::message::Head;
use crate::session::{Feed, Origin, Session};

/// How much one consumer may add to the output before the next is served.
const SERVING_BYTES: usize = 64 << 10;

impl Channel {
    pub(super) fn on_qos(
        &mut self,
        count: u16,
        bytes: u32,
        global: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        if global && bytes != 0 {
            return Err(Fault::new(
                ReplyCode::NotImplemented,
                "a prefetch size cannot be shared by a channel; set it for each consumer",
            ));
        }
        // As on RabbitMQ, a prefetch for each consumer ends a shared one.
        let shared = if global { count } else { 0 };
        let window = self.window.get_or_insert_default();
        if shared != 0 && window.limit() == 0 {
            window.adopt(self.unacked.consumed());
        }
        window.set_limit(shared.into());
        self.info.global_prefetch.set(shared.into());
        if !global {
            self.prefetch = (count, bytes);
            self.info.prefetch.set(count.into());
            self.ackers(cx.session)
                .filter(|_| cx.wire.client.live_prefetch)
                .for_each(|acker| acker.set_prefetch(count.into()));
        }
        self.reply(cx, Method::BasicQosOk)
    }

    fn ackers<'a>(&'a self, session: &'a Session) -> impl Iterator<Item = &'a Acker> {
        self.consumers.values().map(|key| &session.feeds[*key].origin.acker)
    }

    pub(super) fn on_flow(&mut self, active: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.is_paused = !active;
        let answers: Vec<Answer<()>> =
            self.ackers(cx.session).map(|acker| acker.set_paused(!active)).collect();
        self.wait(cx, infallible(all_applied(answers)), move |channel, cx, ()| {
            // What is in the rings stays there, and goes out once the flow is back.
            channel.consumers.values().for_each(|key| cx.session.feeds.mark_due(*key));
            channel.reply(cx, Method::ChannelFlowOk { active })
        })
    }

    pub(super) fn on_consume(&mut self, method: Method<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let Method::BasicConsume { queue, consumer_tag, no_ack, exclusive, no_wait, arguments, .. } = method
        else {
            return Ok(());
        };
        let tag: Arc<str> = match text("consumer tag", consumer_tag)? {
            "" => unique_name("amq.ctag-").into(),
            tag => tag.into(),
        };
        if self.consumers.contains_key(&*tag) {
            return Err(Fault::new(
                ReplyCode::NotAllowed,
                format_args!("attempt to reuse consumer tag '{tag}'"),
            ));
        }
        cx.session.feeds.check_room()?;
        let spec = ConsumerSpec {
            tag,
            auto_ack: no_ack,
            prefetch: self.prefetch.0.into(),
            prefetch_bytes: self.prefetch.1.into(),
            window: Some(Arc::clone(self.window.get_or_insert_default())),
            has_small_ring: !RINGS.has_room(),
            exclusive,
            paused: self.is_paused,
            arguments: decoded(arguments)?,
            origin: Some(self.info.clone()),
            signal: Some(cx.session.feeds.new_signal(&mut cx.wire.ready)),
            ..ConsumerSpec::default()
        };
        let (queue, spec) = if queue == REPLY_TO.as_bytes() {
            (self.open_reply_queue(no_ack, cx)?, spec)
        } else {
            let queue = self.readable_queue(queue, cx)?;
            (Arc::clone(&queue), consumer_options(spec, &queue, &queue.to_string())?)
        };
        if (queue.rules().quorum || queue.is_stream()) && self.info.global_prefetch.get() != 0 {
            return Err(Fault::new(
                ReplyCode::NotImplemented,
                format_args!("{queue} does not support global qos"),
            ));
        }
        if no_ack {
            queue.check_not_stream("automatic acknowledgement")?;
        }
        if queue.is_stream() && spec.prefetch == 0 {
            return Err(Fault::precondition(format_args!(
                "consumer prefetch count is not set for stream {queue}"
            )));
        }
        self.wait(cx, queue.subscribe(spec), move |channel, cx, subscription| {
            let tag = Arc::clone(&subscription.subscriber().spec.tag);
            let key = cx.session.feeds.add(channel.number, subscription);
            channel.consumers.insert(Box::from(&*tag), key);
            channel.info.consumers.set(channel.consumers.len() as u64);
            channel.reply_unless(no_wait, cx, Method::BasicConsumeOk { consumer_tag: tag.as_bytes() })
        })
    }

    fn open_reply_queue(&mut self, no_ack: bool, cx: &mut Cx<'_>) -> Result<Arc<Queue>, Fault> {
        if !no_ack {
            return Err(Fault::precondition("reply consumer cannot acknowledge"));
        }
        if self.reply_queue.is_some() {
            return Err(Fault::precondition("reply consumer already set"));
        }
        Ok(Arc::clone(self.reply_queue.insert(cx.session.vhost.declare_reply_queue(cx.session.info.id)?)))
    }

    pub(super) fn readable_queue(&self, name: &[u8], cx: &Cx<'_>) -> Result<Arc<Queue>, Fault> {
        let name = self.queue_name(name)?;
        cx.session.check(Right::Read, "queue", &name)?;
        Ok(Arc::clone(&cx.session.vhost.queue(&name, cx.session.caller())?.queue))
    }

    fn remove_feed(&mut self, key: usize, cx: &mut Cx<'_>) -> Feed {
        let feed = cx.session.feeds.remove(key);
        self.consumers.remove(&*feed.subscription.subscriber().spec.tag);
        self.info.consumers.set(self.consumers.len() as u64);
        self.reply_queue.take_if(|queue| queue == feed.origin.acker.queue());
        feed
    }

    pub(super) fn on_cancel(&mut self, tag: &[u8], no_wait: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let Some(key) = str::from_utf8(tag).ok().and_then(|tag| self.consumers.get(tag)).copied() else {
            return self.reply_unless(no_wait, cx, Method::BasicCancelOk { consumer_tag: tag });
        };
        let Feed { mut subscription, origin, .. } = self.remove_feed(key, cx);
        let cancelled = origin.acker.cancel();
        // An error means that the queue has gone, which cancels the consumer as well.
        self.wait(cx, infallible(cancelled), move |channel, cx, _| {
            let auto_ack = subscription.subscriber().spec.auto_ack;
            while !channel.is_paused
                && let Some(entry) = subscription.pop()
            {
                channel.send_delivery(&entry, &origin, cx.wire);
                channel.record_sent(entry, &origin, auto_ack, cx);
            }
            cx.session.deliveries.flush_auto_acks(&origin);
            channel.reply_unless(
                no_wait,
                cx,
                Method::BasicCancelOk { consumer_tag: subscription.subscriber().spec.tag.as_bytes() },
            )
        })
    }

    /// Cancels the consumers of queues that the user may no longer read.
    pub(in crate::amqp) fn review_rights(&self, session: &Session) {
        let is_own_reply = |acker: &Acker| self.reply_queue.as_ref() == Some(acker.queue());
        let is_refused = |acker: &&Acker| {
            !is_own_reply(acker) && session.check(Right::Read, "queue", &acker.queue().name).is_err()
        };
        self.ackers(session).filter(is_refused).for_each(|acker| drop(acker.cancel()));
    }

    pub(super) fn on_get(&mut self, queue: &[u8], no_ack: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if !no_ack && cx.session.holds_too_much() {
            return Err(Fault::precondition(
                "the connection holds as much in unacked messages as memory allows; ack some first",
            ));
        }
        let fetched = self.readable_queue(queue, cx)?.get(no_ack);
        self.wait(cx, fetched, move |channel, cx, got| {
            let Some(got) = got else { return channel.reply(cx, Method::BasicGetEmpty) };
            let message_count = u32::try_from(got.remaining).unwrap_or(u32::MAX);
            let (entry, acker) = got.open();
            let origin = Rc::new(Origin { acker, tag: None });
            let Deliver { delivery_tag, redelivered, exchange, routing_key, .. } =
                channel.next_delivery(&entry, &origin);
            cx.wire.send(
                channel.number,
                Method::BasicGetOk { delivery_tag, redelivered, exchange, routing_key, message_count },
            );
            cx.wire.send_content(channel.number, &entry.message);
            channel.record_sent(entry, &origin, no_ack, cx);
            cx.session.deliveries.flush_auto_acks(&origin);
            Ok(())
        })
    }

    /// See [`Unacked::shed_bodies`](crate::session::Unacked::shed_bodies).
    pub(in crate::amqp) fn shed_bodies(&mut self, most: usize, session: &mut Session) -> usize {
        self.unacked.shed_bodies(most, &mut session.deliveries)
    }

    /// Moves some of a consumer's deliveries to the wire. No acks may be waiting in the session.
    #[inline]
    pub(in crate::amqp) fn serve(&mut self, key: usize, cx: &mut Cx<'_>) {
        if self.is_paused {
            return;
        }
        let feed = &cx.session.feeds[key];
        let (origin, auto_ack) = (Rc::clone(&feed.origin), feed.subscription.subscriber().spec.auto_ack);
        let out_limit = cx.wire.out.len() + SERVING_BYTES;
        loop {
            let feed = &mut cx.session.feeds[key];
            let start = cx.wire.out.len();
            if let Some(next) = feed.subscription.front() {
                self.send_delivery(next.entry(), &origin, cx.wire);
                if !auto_ack && self.info.global_prefetch.get() == 0 {
                    cx.session.deliveries.hold(next.entry());
                    self.keep(
                        #[inline(always)]
                        || next.take(),
                        &origin,
                    );
                } else {
                    let entry = next.take();
                    if auto_ack && entry.message.is_small() && feed.subscription.is_ready() {
                        self.send_alike(&entry, start..out_limit, feed, &mut cx.wire.out);
                    }
                    self.record_sent(entry, &origin, auto_ack, cx);
                }
            } else if feed.subscription.end().is_some() {
                break self.announce_end(key, cx);
            } else {
                break;
            }
            if cx.wire.out.len() >= out_limit || cx.wire.large.is_some() {
                break cx.session.feeds.mark_due(key);
            }
        }
        if auto_ack {
            cx.session.deliveries.flush_auto_acks(&origin);
        }
    }

    #[cold]
    fn announce_end(&mut self, key: usize, cx: &mut Cx<'_>) {
        // The method under way may be the delete that ended it, and py-amqp must get its answer first.
        if self.job.is_some() {
            return self.ended_feeds.push(key);
        }
        let feed = self.remove_feed(key, cx);
        if cx.wire.client.wants_cancel_notices {
            let consumer_tag = feed.subscription.subscriber().spec.tag.as_bytes();
            cx.wire.send(self.number, Method::BasicCancel { consumer_tag, no_wait: true });
        }
    }

    #[inline(always)]
    pub(super) fn send_delivery(&mut self, entry: &Entry, origin: &Origin, wire: &mut Wire) {
        let delivery = self.next_delivery(entry, origin);
        if !wire.is_large(&entry.message) {
            return delivery.encode(self.number, wire.frame_max, &mut wire.out);
        }
        let Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key, .. } = delivery;
        wire.send(
            self.number,
            Method::BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key },
        );
        wire.send_content(self.number, &entry.message);
    }

    /// Sends the deliveries that follow `first`, for as long as they are like it. Framing is most of the cost
    /// of a small delivery, so these copy the frames of `first`, which lie in `out` from `span.start` on.
    /// None is added once `out` has reached `span.end`.
    #[inline(never)]
    fn send_alike(&mut self, first: &Entry, span: Range<usize>, feed: &mut Feed, out: &mut Vec<u8>) {
        let template = DeliverTemplate::new(&out[span.start..], first.message.body().len());
        let mut tag = self.last_tag;
        feed.take_alike(
            first,
            #[inline(always)]
            |body| {
                if out.len() >= span.end {
                    return false;
                }
                tag += 1;
                template.encode(tag, body, out);
                true
            },
        );
        self.last_tag = tag;
        self.info.delivered.set(tag);
    }

    /// Gives a message the next tag.
    #[inline(always)]
    fn next_delivery<'a>(&mut self, entry: &'a Entry, origin: &'a Origin) -> Deliver<'a> {
        self.last_tag += 1;
        self.info.delivered.set(self.last_tag);
        let Head { exchange, key, properties } = entry.message.head();
        Deliver {
            consumer_tag: origin.tag.as_deref().unwrap_or_default(),
            delivery_tag: self.last_tag,
            redelivered: entry.is_redelivered(),
            exchange,
            routing_key: key.unwrap_or_else(|| origin.acker.queue().name.as_bytes()),
            properties,
            body: entry.message.body(),
        }
    }

    /// Keeps the delivery that was just sent until the client settles it. With `auto_ack`, acks it instead.
    #[inline(always)]
    fn record_sent(&mut self, mut entry: Entry, origin: &Rc<Origin>, auto_ack: bool, cx: &mut Cx<'_>) {
        if auto_ack {
            return cx.session.deliveries.auto_ack(entry);
        }
        if self.info.global_prefetch.get() != 0 && origin.tag.is_some() {
            // A delivery that entered the ring before the shared prefetch was set has not been counted by it.
            self.window.iter().for_each(|window| window.adopt([&mut entry].into_iter()));
        }
        cx.session.deliveries.hold(&entry);
        self.keep(|| entry, origin);
    }

    #[inline(always)]
    fn keep(&mut self, entry: impl FnOnce() -> Entry, origin: &Rc<Origin>) {
        self.unacked.push(self.last_tag, Rc::clone(origin), entry);
        self.info.unacked.set(self.unacked.len() as u64);
    }
}
