//! One connection's session, and the parts that it and its channels are made of.

mod confirms;
mod deliveries;
mod departures;
mod feeds;
mod intake;
mod large_bodies;
mod registry;
mod sizes;
mod transaction;
mod unacked;

use std::future::Future;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::Waker;

pub use confirms::{Confirm, Confirms};
pub use deliveries::{Delivered, Deliveries, Origin};
pub use departures::Departures;
pub use feeds::{Feed, Feeds, WakeKey};
pub use intake::{Address, Intake, Keyed};
pub use registry::{
    ChannelInfo, ClientProperties, ConnectionInfo, ConnectionState, Flow, Peer, Registry, TlsFacts,
};
pub use sizes::SIZE_BOUNDS;
pub use transaction::Transaction;
pub use unacked::Unacked;

use super::holdings;
use crate::engine::access::{Right, Seat, User};
use crate::engine::topology::{Caller, Exchange, Vhost};
use crate::engine::{Alarm, Core};
use crate::error::{Error, ErrorKind};
use crate::sync::Gauge;

/// What a connection may hold unsettled however short memory is.
const MIN_HELD_BYTES: u64 = 64 << 10;

/// A future that a connection polls on its own thread.
pub type Pending<T> = Pin<Box<dyn Future<Output = T>>>;

/// What the channels of an open connection share.
pub struct Session {
    /// The engine.
    pub core: Arc<Core>,
    /// The virtual host that it has opened.
    pub vhost: Arc<Vhost>,
    /// What other threads can see of it.
    pub info: Arc<ConnectionInfo>,
    /// Its publishes, on their way to their queues.
    pub intake: Intake,
    /// Its consumers.
    pub feeds: Feeds,
    /// Its unsettled deliveries, and its acks on their way to their queues.
    pub deliveries: Deliveries,
    /// The search of a queue that it has under way, if any, holds a clone of this.
    pub searches: Rc<()>,
    user: Arc<User>,
    registry: Arc<Registry>,
    /// The exchanges that go when it does.
    temporary: Vec<Weak<Exchange>>,
    gauge: Gauge,
    _seats: [Seat; 2],
}

/// The virtual host called `name`, and `user` with the rights of this moment, if they include that host.
pub fn enter(core: &Core, user: &User, name: &str) -> Result<(Arc<Vhost>, Arc<User>), Error> {
    let vhost = core.vhosts.get(name)?;
    let refused = || {
        let text = format!("access to vhost '{name}' refused for user '{}'", user.name);
        Error::new(ErrorKind::AccessRefused, text)
    };
    let user = core.access.refresh(user).filter(|user| user.may_enter(&vhost));
    Ok((vhost, user.ok_or_else(refused)?))
}

impl Session {
    /// Lists the connection in `registry`, unless `max_connections` are open already, or its user or virtual host
    /// is at a limit.
    pub fn open(
        core: &Arc<Core>,
        registry: &Arc<Registry>,
        (vhost, user): (Arc<Vhost>, Arc<User>),
        info: ConnectionInfo,
        max_connections: u64,
    ) -> Result<Session, Error> {
        let (info, _seats) = (Arc::new(info), core.access.seat_connection(&user.name, &vhost)?);
        registry.add(&info, max_connections)?;
        core.events.record(info.event("connection.created").by(Some(info.actor())).routine_if(true));
        Ok(Session {
            core: Arc::clone(core),
            intake: Intake::new(core, registry, &vhost, &user),
            feeds: Feeds::default(),
            deliveries: Deliveries::default(),
            searches: Rc::default(),
            registry: Arc::clone(registry),
            temporary: Vec::new(),
            gauge: Gauge::new(&core.services.meter),
            vhost,
            info,
            user,
            _seats,
        })
    }

    /// Who has logged in.
    pub fn user(&self) -> &User {
        &self.user
    }

    /// The connection as the owner of exclusive queues.
    pub fn caller(&self) -> Caller {
        Some(self.info.id)
    }

    /// Checks one of the user's rights to the queue or exchange `name`.
    pub fn check(&self, right: Right, noun: &str, name: &str) -> Result<(), Error> {
        self.user.check(&self.vhost, right, noun, name)
    }

    /// Takes up changes to the user, and returns whether there were any.
    ///
    /// # Errors
    ///
    /// Why the connection must be closed, if the user or the virtual host has gone, they were parted, or the
    /// user's token has expired.
    pub fn refresh_user(&mut self) -> Result<bool, Error> {
        let (vhost, name) = (&self.vhost, &self.user.name);
        let refused = |text: String| Error::new(ErrorKind::AccessRefused, text);
        vhost.ended().cloned().map_or(Ok(()), Err)?;
        let user = self.core.access.refresh(&self.user).ok_or_else(|| {
            refused(match self.user.has_token() {
                true => format!("the token of user '{name}' has expired"),
                false => format!("user '{name}' is deleted"),
            })
        })?;
        if !user.may_enter(vhost) {
            return Err(refused(format!("access to vhost '{}' was taken from user '{name}'", vhost.name)));
        }
        let has_changed = !Arc::ptr_eq(&user, &self.user);
        if has_changed {
            self.set_user(user);
        }
        Ok(has_changed)
    }

    /// Gives the connection the rights of `user`.
    pub fn set_user(&mut self, user: Arc<User>) {
        self.intake.set_user(&user);
        self.user = user;
    }

    /// Finds what its user becomes with a new secret, for [`set_user`](Session::set_user).
    pub fn check_secret(&self, secret: &[u8]) -> Pending<Result<Arc<User>, Error>> {
        let (core, user, client) = (Arc::clone(&self.core), Arc::clone(&self.user), self.info.actor());
        let secret = secret.to_vec();
        Box::pin(async move {
            let renewed = core.access.renew(user, &secret).await;
            renewed.inspect_err(|cause| core.access.record_refusal(client, "AMQP 0-9-1", cause))
        })
    }

    /// Lists a new channel.
    pub fn open_channel(&self, number: u16) -> Arc<ChannelInfo> {
        self.registry.add_channel(&self.info, number)
    }

    /// Takes a channel off the list, if it is still there.
    pub fn close_channel(&self, number: u16) {
        self.registry.remove_channel(&self.info, number);
    }

    /// The alarm that a publish has to wait for, unless [`can_advance`](Session::can_advance) says otherwise.
    /// A transaction that began before the alarm may go on for a while, as nothing else would free what it holds.
    #[inline]
    pub fn alarm(&self, transaction: Option<&Transaction>) -> Option<Alarm> {
        self.core
            .alarm()
            .filter(|_| !transaction.is_some_and(|it| it.may_pass_alarm(&self.core.services.meter)))
    }

    /// Whether such a message may be published during an alarm, in advance of acks. See [`holdings`].
    pub fn can_advance(&self, body_bytes: u64, properties: &[u8]) -> bool {
        self.core.storage_alarm().is_none()
            && self.deliveries.holdings().covers(holdings::cost(body_bytes, properties), &self.core)
    }

    /// Counts the message that was just routed as an advance, once for each of its queues.
    pub fn count_advance(&mut self, cost_bytes: u64, transaction: Option<&mut Transaction>) {
        let total_bytes = cost_bytes * self.intake.routed_count() as u64;
        self.deliveries.holdings_mut().charge(total_bytes);
        if let Some(transaction) = transaction {
            transaction.count_advance(total_bytes);
        }
    }

    /// Whether the client holds so much unsettled that it gets no more until it settles some. Without
    /// this, a consumer with no prefetch would pull a backlog of any size into memory, and several would do so
    /// together. With no store, a delivery only moves memory.
    #[inline]
    pub fn holds_too_much(&self) -> bool {
        let (bytes, services) = (self.memory_bytes(), &self.core.services);
        bytes > services.meter.limit() / 2
            || (bytes > MIN_HELD_BYTES && services.store.is_some() && services.meter.is_overdrawn())
    }

    /// Whether memory is so short that its unsettled deliveries should leave their bodies to the store.
    #[inline]
    pub fn should_shed(&self) -> bool {
        let services = &self.core.services;
        !self.deliveries.is_empty()
            && services.store.is_some()
            && (services.meter.is_half_full() || self.memory_bytes() > services.meter.limit() / 4)
    }

    /// Tells the engine how much memory the connection's messages take.
    #[inline]
    pub fn report_memory(&mut self) {
        self.gauge.set(self.memory_bytes() - self.deliveries.metered_bytes());
    }

    #[inline]
    fn memory_bytes(&self) -> u64 {
        self.deliveries.memory_bytes() + self.intake.partial_bytes()
    }

    /// Looks whether the queues have caught up with its publishes, and shows the result in `info`.
    pub fn poll_flow(&mut self, waker: &Waker) {
        self.info.set_flow(self.intake.poll_flow(waker));
    }

    /// Has `exchange` deleted when the connection ends.
    pub fn delete_at_close(&mut self, exchange: &Arc<Exchange>) {
        if self.temporary.len() == self.temporary.capacity() {
            self.temporary.retain(|exchange| exchange.strong_count() > 0);
        }
        self.temporary.push(Arc::downgrade(exchange));
    }

    /// Sends `departures` to their queues, and deletes the connection's exclusive queues and temporary
    /// exchanges. Returns a future for that being done.
    pub fn close(self, departures: Departures) -> Pending<()> {
        self.registry.remove(&self.info);
        self.core
            .events
            .record(self.info.event("connection.closed").by(Some(self.info.actor())).routine_if(true));
        let (released, deleted) = (departures.release(), self.vhost.delete_owned(self.info.id));
        let Session { vhost, temporary, .. } = self;
        Box::pin(async move {
            for exchange in temporary.iter().filter_map(Weak::upgrade) {
                // This fails only if the virtual host has gone, and the exchange with it.
                drop(vhost.delete_exchange(&exchange.name, Some(&exchange), false).await);
            }
            released.await;
            deleted.await;
        })
    }
}
