//! Opens the two ends of a shovel: connects to each, logs in, and declares what it needs there.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use siphasher::sip::SipHasher13;

use super::definition::{Definition, Queue, Source, Target};
use super::fanout::Fanout;
use super::forward::{CHANNEL, Edits, Forwarder, Route};
use super::local::Local;
use crate::amqp::codec::Method;
use crate::client::{Cancellation, Connection, Login, Opening, Url};
use crate::engine::Core;
use crate::engine::access::User;
use crate::engine::parameters::Parameter;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::session::Registry;

/// The places of the two ends in every pair of them.
pub(super) const SOURCE: usize = 0;
pub(super) const TARGET: usize = 1;

/// What stays the same for one run of a shovel.
pub(super) struct Endpoints {
    pub(super) core: Arc<Core>,
    pub(super) registry: Arc<Registry>,
    pub(super) parameter: Arc<Parameter>,
    pub(super) definition: Definition,
    pub(super) cancellation: Cancellation,
}

impl Endpoints {
    /// Connects to the source. Returns the queue to consume from, and how many messages are ready in it.
    /// `uri_index` says which URI to try first, and is left at the one that answered.
    pub(super) fn open_source(&self, uri_index: &mut usize) -> Result<(Connection, String, u64), Error> {
        let (connection, (queue, ready)) =
            self.open(SOURCE, uri_index, |source| match &self.definition.source {
                Source::Queue(queue) => Ok((queue.name.clone(), ensure(source, queue)?)),
                Source::Exchange { exchange, binding_key } => {
                    let queue = source.declare_exclusive(CHANNEL)?;
                    source.bind(CHANNEL, &queue, exchange, binding_key).map(|()| (queue, 0))
                }
            })?;
        Ok((connection, queue, ready))
    }

    /// Connects to the target, as [`open_source`](Endpoints::open_source) does to the source.
    pub(super) fn open_target(&self, uri_indexes: &mut [usize; 2]) -> Result<(Connection, Forwarder), Error> {
        let (connection, route) = self.open(TARGET, &mut uri_indexes[TARGET], |target| {
            let route = self.declare_route(target)?;
            target.call(CHANNEL, Method::ConfirmSelect { no_wait: false }).map(|()| route)
        })?;
        let edits = &self.definition.edits;
        let edits = Edits { trail: edits.trail.as_ref().map(|_| self.trail(*uri_indexes)), ..edits.clone() };
        let forwarder = Forwarder::new(route, edits, connection.user(), connection.frame_max());
        Ok((connection, forwarder))
    }

    /// Tries each URI of `end` until one connects and `prepare` succeeds on it. Fails as the last one did.
    fn open<T>(
        &self,
        end: usize,
        uri_index: &mut usize,
        prepare: impl Fn(&mut Connection) -> Result<T, Error>,
    ) -> Result<(Connection, T), Error> {
        let uris = &self.definition.uris[end];
        let mut untried = uris.len();
        loop {
            untried -= 1;
            let opened = self.connect(end, uris[*uri_index].clone()).and_then(|mut connection| {
                let prepared = prepare(&mut connection).inspect_err(|_| _ = connection.leave())?;
                Ok((connection, prepared))
            });
            if opened.is_ok() || untried == 0 || self.cancellation.is_cancelled() {
                return opened;
            }
            *uri_index = (*uri_index + 1) % uris.len();
        }
    }

    fn connect(&self, end: usize, mut url: Url) -> Result<Connection, Error> {
        let purpose = format!("Shovel {}: {}", self.parameter.name, ["source", "destination"][end]);
        let cancellation = Some(&self.cancellation);
        let opening = Opening { purpose: &purpose, channels: CHANNEL, capabilities: &[], cancellation };
        // Files are read at each connect, so that a new password or certificate needs no restart.
        url.read_password_file()?;
        if !url.is_hostless() {
            return Connection::open_with(&url, opening);
        }
        let local = Local::new(&self.core, &self.registry, self.local_user(&url)?)
            .map_err(|cause| Error::io("cannot connect to this broker", &cause))?;
        Connection::open_over(Box::new(local), &url.in_process(), opening)
    }

    /// Who an end on this broker acts as. `None` if its URI has a password to log in with.
    fn local_user(&self, url: &Url) -> Result<Option<Arc<User>>, Error> {
        let access = &self.core.access;
        match (url.login(), &self.parameter.author) {
            (Login::UserAndPassword, _) => Ok(None),
            (Login::User, _) => access.user(&url.user).map(Some),
            (Login::Default, None) => Ok(Some(User::broker(&*self.core.vhosts.get(url.vhost_or_default())?))),
            (Login::Default, Some(author)) => access.user(author).map(Some).map_err(|_| {
                let text = format!("its author, user '{author}', no longer exists; save the shovel again");
                Error::new(ErrorKind::AccessRefused, text)
            }),
        }
    }

    fn declare_route(&self, target: &mut Connection) -> Result<Route, Error> {
        match &self.definition.target {
            Target::Queue { queue, keeps_routing_key: false } => {
                ensure(target, queue).map(|_| Route::Queue(queue.name.clone()))
            }
            Target::Queue { queue, keeps_routing_key: true } => {
                ensure(target, queue)?;
                // The name is the same each time, so that a broker which keeps the exchange gets only one.
                let mut hasher = SipHasher13::new();
                (&self.parameter.vhost.name, &self.parameter.name, &queue.name).hash(&mut hasher);
                let name = format!("leveret-shovel-{:016x}", hasher.finish());
                let fanout = Fanout::declare(target, CHANNEL, name, &queue.name)?;
                fanout.exchange()?;
                Ok(Route::Fanout(fanout))
            }
            Target::Exchange { exchange, routing_key } => {
                if let Some(exchange) = exchange.as_ref().filter(|exchange| !exchange.is_empty()) {
                    match target.check_exchange(CHANNEL, exchange) {
                        // RabbitMQ may ask for more rights to look at an exchange than to publish to it.
                        Err(cause) if cause.kind() == ErrorKind::AccessRefused => {
                            target.call(CHANNEL, Method::ChannelOpen)?;
                        }
                        checked => checked?,
                    }
                }
                Ok(Route::Exchange { exchange: exchange.clone(), routing_key: routing_key.clone() })
            }
        }
    }

    /// What this shovel says of itself in a message's `x-shovelled`, under RabbitMQ's names.
    fn trail(&self, uri_indexes: [usize; 2]) -> Table {
        let Parameter { vhost, name, .. } = &*self.parameter;
        let uri = |end: usize| self.definition.uris[end][uri_indexes[end]].shown();
        Table::from_iter(self.definition.ends())
            .with("shovelled-by", "leveret")
            .with("shovel-type", "dynamic")
            .with("shovel-name", name)
            .with("shovel-vhost", &*vhost.name)
            .with("src-uri", uri(SOURCE))
            .with("dest-uri", uri(TARGET))
    }
}

/// Declares `queue` if it is missing and may be. Returns how many messages are ready in it.
fn ensure(connection: &mut Connection, queue: &Queue) -> Result<u64, Error> {
    match &queue.arguments {
        Some(arguments) => connection.declare_if_missing_with(CHANNEL, &queue.name, arguments),
        None => connection.count(CHANNEL, &queue.name),
    }
    .map(|counts| counts.messages)
}
