//! A connection's publishes: checked, routed and gathered, and held back when the engine is behind.

use std::sync::Arc;
use std::task::{Context, Waker};

use super::large_bodies::Count;
use super::sizes::SizeCounts;
use super::{Flow, Pending, Registry, Transaction};
use crate::engine::access::User;
use crate::engine::publish::{Outbox, Run, catch_up};
use crate::engine::queues::Queue;
use crate::engine::topology::{Exchange, REPLY_TO, Vhost, is_direct_reply};
use crate::engine::{Core, Store};
use crate::error::Error;
use crate::message::{Head, Message, Property};
use crate::routing::KEYS_AT_ONCE;
use crate::session::publisher::{Publisher, has_checked_properties};
use crate::sync::Receipt;

/// A longer body waits its turn while others that are unfinished, and what a store that is behind has yet to write,
/// would come to over a quarter of the memory limit with it.
const SMALL_BODY_BYTES: u64 = 256 << 10;

/// Where a message is sent.
#[derive(Clone, Copy)]
pub struct Address<'a> {
    /// The exchange's name.
    pub exchange: &'a [u8],
    /// The routing key.
    pub key: &'a [u8],
    /// Whether the message goes back to its publisher if it reaches no queue.
    pub mandatory: bool,
}

/// The only way from a connection to a queue, so that no protocol can leave out a check.
///
/// It gathers the messages of one channel at a time. For each, call [`route`](Intake::route) and then
/// [`add`](Intake::add) or [`divert`](Intake::divert). After the last, call [`flush`](Intake::flush).
pub struct Intake {
    core: Arc<Core>,
    user: Arc<User>,
    vhost: Arc<Vhost>,
    outbox: Outbox,
    /// The exchange that `outbox` has chosen, if the user may use only some keys with it.
    restricted: Option<Arc<Exchange>>,
    registry: Arc<Registry>,
    sizes: SizeCounts,
    /// Ends once the queues and the store have caught up. No input is taken until then.
    catching_up: Option<Pending<()>>,
    /// Whether an alarm holds one of the channels.
    is_blocked: bool,
    /// The announced sizes of the bodies that have partly come.
    announced_bytes: u64,
    /// The part of that which is of large bodies, and how the registry counts it.
    large_bytes: u64,
    large_count: Count,
    /// How much of those bodies has come.
    partial_bytes: u64,
}

/// Messages that are sent just as the last one was. For each, call [`check`](Repeats::check), [`add`](Repeats::add) and
/// [`count`](Repeats::count). Those with the same properties and size can share the first and the last.
pub struct Repeats<'a> {
    publisher: Publisher<'a>,
    address: Address<'a>,
    sizes: &'a mut SizeCounts,
    run: Run<'a>,
}

impl<'a> Repeats<'a> {
    /// The head of such a message, unless it has something to check, and so has to go through [`Intake::route`].
    #[inline(always)]
    pub fn check(&self, properties: &'a [u8], body_bytes: usize) -> Option<Head<'a>> {
        self.publisher.is_plain(properties, body_bytes).then(|| self.address.head(properties))
    }

    /// Like [`Intake::add`].
    #[inline(always)]
    pub fn add(&mut self, index: u32, message: Message) {
        self.run.add(index, message);
    }

    /// Counts the sizes of `messages` that were added.
    #[inline(always)]
    pub fn count(&mut self, body_bytes: usize, messages: u32) {
        self.sizes.count(body_bytes, messages.into());
    }
}

/// A few messages that differ in their routing keys, to be routed together.
#[derive(Default)]
pub struct Keyed<'a> {
    keys: [&'a [u8]; KEYS_AT_ONCE],
    /// The properties and the body of each.
    contents: [(&'a [u8], &'a [u8]); KEYS_AT_ONCE],
    count: usize,
}

impl<'a> Keyed<'a> {
    /// The most that it holds.
    pub const CAPACITY: usize = KEYS_AT_ONCE;

    /// Adds a message, for which there must be room.
    #[inline(always)]
    pub fn push(&mut self, key: &'a [u8], content: (&'a [u8], &'a [u8])) {
        (self.keys[self.count], self.contents[self.count]) = (key, content);
        self.count += 1;
    }

    /// How many it holds.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    /// Empties it.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.count = 0;
    }
}

impl<'a> Address<'a> {
    /// The head of a message with this address.
    #[inline(always)]
    pub fn head(self, properties: &'a [u8]) -> Head<'a> {
        // The key of the default exchange is the queue's name, unless a header adds other keys.
        let is_queue_name = self.exchange.is_empty() && !Property::Headers.is_in(properties);
        Head { exchange: self.exchange, key: (!is_queue_name).then_some(self.key), properties }
    }
}

impl Intake {
    pub(super) fn new(
        core: &Arc<Core>,
        registry: &Arc<Registry>,
        vhost: &Arc<Vhost>,
        user: &Arc<User>,
    ) -> Intake {
        Intake {
            core: Arc::clone(core),
            user: Arc::clone(user),
            vhost: Arc::clone(vhost),
            outbox: Outbox::new(Arc::clone(vhost)),
            restricted: None,
            registry: Arc::clone(registry),
            sizes: SizeCounts::default(),
            catching_up: None,
            is_blocked: false,
            announced_bytes: 0,
            large_bytes: 0,
            large_count: Count::default(),
            partial_bytes: 0,
        }
    }

    /// Says whether a message's delay holds it in any queue, as in the library, and not only in a delaying exchange.
    pub fn allow_delays(&mut self, may_wait: bool) {
        self.outbox.arrival.may_wait = may_wait;
    }

    /// Has the next message checked against the rights of `user`.
    pub(super) fn set_user(&mut self, user: &Arc<User>) {
        self.user = Arc::clone(user);
        self.outbox.forget_exchange();
    }

    #[inline(always)]
    fn publisher(&self) -> Publisher<'_> {
        Publisher::remote(&self.core, &self.user)
    }

    /// Checks a message and finds its queues. Returns whether there are any. `reply_queue` is where the
    /// channel takes direct replies, which a message that asks for one is given as its `reply_to`.
    #[inline(always)]
    pub fn route(
        &mut self,
        address: Address<'_>,
        message: &mut Message,
        reply_queue: Option<&Arc<Queue>>,
    ) -> Result<bool, Error> {
        self.publisher().check_size(message.body().len() as u64)?;
        if !self.outbox.has_exchange(address.exchange) {
            self.choose_exchange(address.exchange)?;
        }
        if let Some(exchange) = &self.restricted {
            self.publisher().check_keys(&self.vhost, exchange, address.key, message)?;
        }
        if has_checked_properties(message) {
            self.publisher().check_properties(message)?;
            fill_in_reply_to(message, reply_queue)?;
        }
        self.sizes.count(message.body().len(), 1);
        self.outbox.route(address.key, message)
    }

    #[inline(never)]
    fn choose_exchange(&mut self, name: &[u8]) -> Result<(), Error> {
        let name = str::from_utf8(name).map_err(|_| {
            Error::invalid(format!("the exchange name '{}' is not UTF-8", name.escape_ascii()))
        })?;
        let publisher = Publisher::remote(&self.core, &self.user);
        self.outbox.choose_exchange(|vhost| {
            let exchange = publisher.find_exchange(vhost, name)?;
            self.restricted = self.user.has_keys_checked(vhost, &exchange).then(|| Arc::clone(&exchange));
            Ok(exchange)
        })
    }

    /// How many queues the last message was routed to.
    pub(super) fn routed_count(&self) -> usize {
        self.outbox.routed_count()
    }

    /// Gathers the message that was just routed. `index` is its place in the batch, by which a verdict names it.
    #[inline(always)]
    pub fn add(&mut self, index: u32, message: Message) {
        self.outbox.add(index, message);
    }

    /// Takes the message that was just routed, if it is part of a transaction or has no queue. Returns it
    /// if it is to go back to its publisher now.
    pub fn divert(
        &mut self,
        address: Address<'_>,
        message: Message,
        transaction: Option<&mut Transaction>,
    ) -> Result<Option<Message>, Error> {
        let message = self.outbox.share(message);
        // As on RabbitMQ, a direct reply counts as routed even if its requester has gone.
        let returnable = (address.mandatory && !is_direct_reply(address.exchange, address.key))
            .then(|| message.with_head(Head { key: Some(address.key), ..message.head() }).without_bcc());
        if returnable.is_some() && self.routed_count() == 0 {
            self.outbox.count_return();
        }
        let Some(transaction) = transaction else { return Ok(returnable) };
        transaction.publish(&self.outbox, &message, returnable).map(|()| None)
    }

    /// Whether a message with these encoded properties and this size has nothing to check.
    #[inline(always)]
    pub fn is_plain(&self, properties: &[u8], body_bytes: usize) -> bool {
        self.publisher().is_plain(properties, body_bytes)
    }

    /// Whether further messages with the address of the last one may be offered to
    /// [`repeats`](Intake::repeats). That holds only within one read, during which rights cannot change.
    #[inline]
    pub fn can_repeat(&self) -> bool {
        self.outbox.can_repeat()
    }

    /// Takes messages for the queues of the last one, which had `address`.
    #[inline(always)]
    pub fn repeats<'a>(&'a mut self, address: Address<'a>) -> Repeats<'a> {
        let publisher = Publisher::remote(&self.core, &self.user);
        Repeats { publisher, address, sizes: &mut self.sizes, run: self.outbox.repeats() }
    }

    /// Whether further messages for the exchange of the last one may be offered to [`add_keyed`](Intake::add_keyed).
    /// That too holds only within one read.
    #[inline]
    pub fn can_vary_key(&self) -> bool {
        self.restricted.is_none() && self.outbox.routes_by_key()
    }

    /// Takes messages that are sent to `address`, but each with a key of its own. The first gets `index`.
    ///
    /// Returns how many it took. The next has to go through [`route`](Intake::route).
    #[inline]
    pub fn add_keyed(&mut self, index: u32, address: Address<'_>, keyed: &Keyed<'_>) -> usize {
        let Keyed { keys, contents, count } = keyed;
        let is_plain = |(properties, body): &&(&[u8], &[u8])| self.is_plain(properties, body.len());
        let count = contents[..*count].iter().take_while(is_plain).count();
        let taken = self.outbox.add_keyed(
            index,
            &keys[..count],
            !address.mandatory,
            #[inline(always)]
            |at| Message::copied(Address { key: keys[at], ..address }.head(contents[at].0), contents[at].1),
        );
        contents[..taken].iter().for_each(|(_, body)| self.sizes.count(body.len(), 1));
        taken
    }

    /// Hands the gathered messages to their queues. `receipt` gets their verdict.
    #[inline]
    pub fn flush(&mut self, receipt: Option<&Receipt>) {
        self.sizes.move_to(&self.registry.body_sizes);
        if let Some(queue) = self.outbox.flush(receipt) {
            let services = Arc::clone(&self.core.services);
            self.catching_up = Some(Box::pin(async move { catch_up(&services, &queue).await }));
        }
    }

    /// Whether the messages so far have gone to so many queues that the channel must [`flush`](Intake::flush)
    /// and [`rest`](Intake::rest) before it takes another. Says so once.
    #[inline(always)]
    pub fn take_need_to_rest(&mut self) -> bool {
        self.outbox.take_need_to_rest()
    }

    /// Ends once the queues and the store have caught up. The caller should also let its thread's other connections
    /// go first.
    pub fn rest(&mut self) -> impl Future<Output = ()> + use<> {
        let (catching_up, services) = (self.catching_up.take(), Arc::clone(&self.core.services));
        async move {
            if let Some(catching_up) = catching_up {
                catching_up.await;
            }
            services.await_written().await;
        }
    }

    /// How many queues the last flush went to.
    #[inline]
    pub fn fan_out(&self) -> usize {
        self.outbox.fan_out()
    }

    /// Checks the size of a body that is about to come in pieces. An alarm cannot stop one that has begun,
    /// so without a limit on them all, each channel could add a whole body past it. Returns false if the body has
    /// to wait for those of other connections, and is to be offered again.
    pub fn begin_body(&mut self, body_bytes: u64) -> Result<bool, Error> {
        self.publisher().check_size(body_bytes)?;
        let limit = self.core.max_body_bytes as u64 + self.core.services.meter.limit() / 2;
        if self.announced_bytes + body_bytes > limit {
            return Err(Error::invalid(format!(
                "the connection's unfinished messages would take more than {limit} bytes; send fewer at once"
            )));
        }
        if body_bytes > SMALL_BODY_BYTES {
            // A connection that has begun one cannot wait: the rest of that may lie behind this one's frames.
            if self.large_bytes == 0 && !self.has_room_for_large_body(body_bytes) {
                return Ok(false);
            }
            self.large_bytes += body_bytes;
            self.note_large_progress();
        }
        self.announced_bytes += body_bytes;
        Ok(true)
    }

    /// Bodies that have stalled are left out, so that a false header holds up nobody for long.
    fn has_room_for_large_body(&self, body_bytes: u64) -> bool {
        let (registry, services) = (&self.registry, &self.core.services);
        let coming = registry.large_bodies.coming_bytes(services.clock.now_us());
        let unwritten =
            services.store.as_ref().filter(|_| services.is_store_behind()).map_or(0, Store::backlog_bytes);
        let others = coming + unwritten as u64;
        others == 0 || others + body_bytes <= services.meter.limit() / 4
    }

    fn note_large_progress(&mut self) {
        let now_us = self.core.services.clock.now_us();
        self.registry.large_bodies.renew(&mut self.large_count, self.large_bytes, now_us);
    }

    /// Counts a piece of a body that is kept until the rest has come.
    pub fn keep_piece(&mut self, piece_bytes: usize) {
        let steps_before = self.partial_bytes / SMALL_BODY_BYTES;
        self.partial_bytes += piece_bytes as u64;
        // A trickle is no progress.
        if self.large_bytes > 0 && self.partial_bytes / SMALL_BODY_BYTES > steps_before {
            self.note_large_progress();
        }
    }

    /// Ends a body of the size `body_bytes`, whole or not, whose kept pieces came to `kept_bytes`.
    pub fn end_body(&mut self, body_bytes: usize, kept_bytes: usize) {
        self.announced_bytes -= body_bytes as u64;
        if body_bytes as u64 > SMALL_BODY_BYTES {
            self.large_bytes -= body_bytes as u64;
            self.note_large_progress();
        }
        self.partial_bytes -= kept_bytes as u64;
    }

    #[inline]
    pub(super) fn partial_bytes(&self) -> u64 {
        self.partial_bytes
    }

    /// Whether input must wait for the queues or the store to catch up.
    #[inline]
    pub fn is_paced(&self) -> bool {
        self.catching_up.is_some()
    }

    /// Whether an alarm holds one of the channels.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Notes that an alarm holds a channel. Returns true for the first, when the client is to be told.
    pub fn block(&mut self) -> bool {
        !std::mem::replace(&mut self.is_blocked, true)
    }

    /// Returns true if an alarm held channels and has ended, so that they are to go on.
    pub fn unblock(&mut self) -> bool {
        let has_ended = self.is_blocked && self.core.alarm().is_none();
        self.is_blocked &= !has_ended;
        has_ended
    }

    pub(super) fn poll_flow(&mut self, waker: &Waker) -> Flow {
        self.catching_up.take_if(|wait| wait.as_mut().poll(&mut Context::from_waker(waker)).is_ready());
        match (self.is_blocked, self.is_paced()) {
            (true, _) => Flow::Blocked,
            (false, true) => Flow::Paced,
            (false, false) => Flow::Running,
        }
    }
}

fn fill_in_reply_to(message: &mut Message, reply_queue: Option<&Arc<Queue>>) -> Result<(), Error> {
    if message.property(Property::ReplyTo) == Some(REPLY_TO.as_bytes()) {
        let queue = reply_queue.ok_or_else(|| Error::invalid("fast reply consumer does not exist"))?;
        let properties = message.properties().with(Property::ReplyTo, Some(queue.name.as_bytes()));
        *message = message.with_properties(properties);
    }
    Ok(())
}
