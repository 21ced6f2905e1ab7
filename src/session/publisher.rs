//! Every check that a publish must pass, whichever door it comes through.

use std::sync::Arc;

use super::holdings::{self, cost_of};
#[cfg(feature = "server")]
use crate::engine::access::{Right, User};
use crate::engine::publish::Transaction;
use crate::engine::queues::Queue;
use crate::engine::topology::{Exchange, Vhost};
use crate::engine::{Alarm, Core};
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{DELIVER_AT_HEADER, Head, MAX_DELIVER_AT_MS, MAX_TIME_MS, Message, Property, whole_ms};

/// The properties that have a say in whether a message is taken, or where it goes. A message with none of
/// them skips [`Publisher::check_properties`], so a new check has to add its property here.
const CHECKED: [Property; 4] = [Property::Headers, Property::ReplyTo, Property::Expiration, Property::UserId];

/// A body of this size is worth routing twice, to learn first whether queues will share it.
const MIN_SHARED_BYTES: usize = 32 << 10;

/// Somebody who publishes to an engine. It holds no state, so one is made for each use.
#[derive(Clone, Copy)]
pub struct Publisher<'a> {
    core: &'a Core,
    /// `None` for the library, which has every right.
    #[cfg(feature = "server")]
    user: Option<&'a User>,
    /// Whether the memory limit is left for the commit to check.
    is_transactional: bool,
}

impl<'a> Publisher<'a> {
    /// The program that embeds the engine.
    #[inline(always)]
    pub fn local(core: &'a Core) -> Publisher<'a> {
        Publisher {
            core,
            #[cfg(feature = "server")]
            user: None,
            is_transactional: false,
        }
    }

    /// The same publisher in a transaction, which may yet ack more than it publishes. The memory limit is
    /// then left to [`check_commit`](Publisher::check_commit).
    pub fn in_transaction(self) -> Publisher<'a> {
        Publisher { is_transactional: true, ..self }
    }

    /// Checks a message for a queue, on behalf of a publisher that cannot be made to wait for an alarm.
    #[inline(always)]
    pub fn admit(self, message: &Message) -> Result<(), Error> {
        self.check_message(message)?;
        self.check_alarms(message).map(drop)
    }

    /// Checks a message as [`admit`](Publisher::admit) does, and addresses it to `exchange` and `key`. Calls
    /// `deliver` once with each queue that it reaches and that queue's copy, and returns how many there were.
    #[inline]
    pub fn route(
        self,
        vhost: &Vhost,
        exchange: &Exchange,
        key: &[u8],
        message: &Message,
        deliver: impl FnMut(&Arc<Queue>, Message),
    ) -> Result<usize, Error> {
        check_exchange(vhost, exchange)?;
        if key.len() > MAX_SHORT_BYTES {
            return Err(Error::invalid(format!("a routing key has {} bytes; the limit is 255", key.len())));
        }
        #[cfg(feature = "server")]
        if self.user.is_some() {
            self.check_keys(vhost, exchange, key, message)?;
        }
        self.check_message(message)?;
        let is_advance = self.check_alarms(message)?;
        let head = Head { exchange: exchange.name.as_bytes(), key: Some(key), ..message.head() };
        let mut message = message.with_head(head);
        if message.body().len() >= MIN_SHARED_BYTES {
            message = self.share(vhost, exchange, key, message)?;
        }
        let copies = vhost.router().distribute(exchange, key, &message, deliver)?;
        exchange.count(1, u64::from(copies == 0));
        if is_advance {
            holdings::count_copies_on_thread(copies);
        }
        Ok(copies)
    }

    /// Has the body of `message` count once, if it goes to several queues.
    #[inline(never)]
    fn share(
        self,
        vhost: &Vhost,
        exchange: &Exchange,
        key: &[u8],
        message: Message,
    ) -> Result<Message, Error> {
        let mut copies = 0;
        vhost.router().route(exchange, key, &message, |_, _| copies += 1)?;
        Ok(message.shared_by(copies, &self.core.services.meter))
    }

    /// Refuses a transaction that has grown past the memory limit, unless it frees as much as it adds or
    /// the alarm has ended.
    pub fn check_commit(self, transaction: &Transaction) -> Result<(), Error> {
        let added = || transaction.published().map(cost_of).sum::<u64>();
        let freed = || transaction.acked().map(|message| message.weight() as u64).sum::<u64>();
        let is_refused =
            transaction.grew_past_limit() && self.core.services.meter.is_over() && added() > freed();
        if is_refused { Err(Alarm::Memory.to_error()) } else { Ok(()) }
    }

    /// For a publisher that nothing paces: fails once what waits to be written is past the memory limit
    /// by itself.
    pub fn check_unwritten(self) -> Result<(), Error> {
        let services = &self.core.services;
        let is_over = services.is_store_behind()
            && services.store.as_ref().is_some_and(|it| it.backlog_bytes() as u64 > services.meter.limit());
        let text = "more waits to be written than the memory limit allows: wait for earlier confirms";
        if is_over { Err(Error::new(ErrorKind::ResourceLimit, text)) } else { Ok(()) }
    }

    #[inline(always)]
    fn check_message(self, message: &Message) -> Result<(), Error> {
        self.check_size(message.body().len() as u64)?;
        if has_checked_properties(message) { self.check_properties(message) } else { Ok(()) }
    }

    /// Checks the size of a body, which a connection knows before the body has come.
    #[inline(always)]
    pub(super) fn check_size(self, body_bytes: u64) -> Result<(), Error> {
        let limit = self.core.max_body_bytes;
        if body_bytes > limit as u64 { Err(too_large(body_bytes, limit)) } else { Ok(()) }
    }

    pub(super) fn check_properties(self, message: &Message) -> Result<(), Error> {
        if let Some(text) = message.property(Property::Expiration)
            && message.expiration().is_none_or(|ttl| whole_ms(ttl) > MAX_TIME_MS)
        {
            return Err(Error::invalid(format!(
                "invalid expiration '{}': expected milliseconds from 0 to {MAX_TIME_MS}",
                text.escape_ascii()
            )));
        }
        if let Some(Err(value)) = message.deliver_at_ms() {
            return Err(Error::invalid(format!(
                "invalid header '{DELIVER_AT_HEADER}' of type '{}': expected milliseconds since 1970, up to {MAX_DELIVER_AT_MS}",
                value.type_name()
            )));
        }
        #[cfg(feature = "server")]
        self.check_user_id(message)?;
        Ok(())
    }

    /// Returns whether the message passes only as an advance on this thread's [`holdings`].
    #[inline(always)]
    fn check_alarms(self, message: &Message) -> Result<bool, Error> {
        self.core.services.activity.note();
        self.core.alarm().map_or(Ok(false), |alarm| self.check_during(alarm, message))
    }

    #[cold]
    fn check_during(self, alarm: Alarm, message: &Message) -> Result<bool, Error> {
        match self.core.storage_alarm() {
            Some(_) => Err(alarm.to_error()),
            None if self.is_transactional => Ok(false),
            None if holdings::advance_on_thread(self.core, cost_of(message)) => Ok(true),
            None => Err(alarm.to_error()),
        }
    }
}

#[cfg(feature = "server")]
impl<'a> Publisher<'a> {
    /// A user who has logged in.
    #[inline(always)]
    pub fn remote(core: &'a Core, user: &'a User) -> Publisher<'a> {
        Publisher { user: Some(user), ..Publisher::local(core) }
    }

    /// The exchange called `name`, if this publisher may send to it.
    pub fn find_exchange(self, vhost: &Vhost, name: &str) -> Result<Arc<Exchange>, Error> {
        self.user.map_or(Ok(()), |user| user.check(vhost, Right::Write, "exchange", name))?;
        let exchange = vhost.exchange(name)?;
        check_exchange(vhost, &exchange).map(|()| exchange)
    }

    /// Publishes one message through the exchange called `exchange`, and waits until it is as safe as a
    /// confirm says. Returns whether it was routed, its queues, and what they and the store said. The
    /// verdict's indexes are those of the queues.
    pub async fn publish_confirmed(
        self,
        vhost: &Vhost,
        exchange: &str,
        key: &[u8],
        message: &Message,
    ) -> Result<(bool, Vec<Arc<Queue>>, crate::sync::Verdict), Error> {
        let (exchange, receipt) = (self.find_exchange(vhost, exchange)?, crate::sync::Receipt::default());
        let fence = self.core.services.fence(&receipt);
        let mut queues = Vec::new();
        let copies = self.route(vhost, &exchange, key, message, |queue, copy| {
            queue.publish(std::iter::once((queues.len() as u32, copy)), Default::default(), Some(&receipt));
            queues.push(Arc::clone(queue));
        })?;
        drop(fence);
        let is_reply = crate::engine::topology::is_direct_reply(exchange.name.as_bytes(), key);
        Ok((copies > 0 || is_reply, queues, receipt.verdict().await))
    }

    /// Checks the routing key against the user's topic permissions, and so the keys that `CC` and `BCC` add.
    #[inline(never)]
    pub(super) fn check_keys(
        self,
        vhost: &Vhost,
        exchange: &Exchange,
        key: &[u8],
        message: &Message,
    ) -> Result<(), Error> {
        let Some(user) = self.user.filter(|user| user.has_keys_checked(vhost, exchange)) else {
            return Ok(());
        };
        let more = crate::engine::topology::Route::extra_keys(message.header_bytes())?;
        let mut keys = std::iter::once(key).chain(more.iter().map(Vec::as_slice));
        keys.try_for_each(|key| user.check_key(vhost, Right::Write, exchange, key))
    }

    /// Whether a message with these encoded properties and this size has nothing to check, and no headers to route by.
    #[inline(always)]
    pub(super) fn is_plain(self, properties: &[u8], body_bytes: usize) -> bool {
        !has_checked(properties) && body_bytes <= self.core.max_body_bytes
    }

    /// A message that names a user must name the one who publishes it.
    fn check_user_id(self, message: &Message) -> Result<(), Error> {
        match self.user.zip(message.property(Property::UserId)) {
            Some((user, named)) if named != user.name.as_bytes() && !user.has_tag("impersonator") => {
                Err(Error::invalid(format!(
                    "user_id property set to '{}' but authenticated user was '{}'",
                    String::from_utf8_lossy(named),
                    user.name
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Whether `message` has any of the [`CHECKED`] properties.
#[inline(always)]
pub(super) fn has_checked_properties(message: &Message) -> bool {
    #[inline(never)]
    fn look(message: &Message) -> bool {
        has_checked(message.head().properties)
    }
    !message.is_bare() && look(message)
}

/// The same for encoded properties.
#[inline(always)]
fn has_checked(properties: &[u8]) -> bool {
    CHECKED.iter().any(|property| property.is_in(properties))
}

#[inline]
fn check_exchange(vhost: &Vhost, exchange: &Exchange) -> Result<(), Error> {
    vhost.check_alive(exchange)?;
    if exchange.spec.internal {
        let text = format!("cannot publish to internal {}", vhost.title("exchange", &exchange.name));
        return Err(Error::new(ErrorKind::AccessRefused, text));
    }
    Ok(())
}

#[cold]
fn too_large(body_bytes: u64, limit: usize) -> Error {
    Error::invalid(format!("message size {body_bytes} is larger than configured max size {limit}"))
}
