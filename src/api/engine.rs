//! Starting and closing an engine, and finding what is in it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use futures_channel::oneshot;

use super::grant::Grant;
use super::place::{EnginePlace, Host, Place, Remote};
use super::{Exchange, ExchangeBuilder, ExchangeKind, ManualClock, Queue, QueueBuilder, Transaction};
use crate::engine::queues::all_applied;
use crate::engine::topology::VhostSpec;
use crate::engine::{Owner, Settings, Threads, closed};
use crate::error::{Error, ErrorKind};
use crate::remote::{Kind, Request};
use crate::sync::block_on;

/// A running engine: its queues and exchanges, and its store if it has one. It is in this process, or, after
/// `Engine::connect`, in a broker.
///
/// Clones are cheap and share the engine. It runs until [`close`](Engine::close), or until the last
/// handle, consumer and delivery has been dropped. That last drop waits for the store to sync.
///
/// ```
/// use leveret::Engine;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let data = folder.path();
/// let engine = Engine::open(data)?;
/// engine.queue("jobs").declare()?.publish("resize 42.png")?;
/// engine.close()?;
///
/// let engine = Engine::open(data)?;
/// assert_eq!(engine.find_queue("jobs")?.counts()?.ready, 1);
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    /// Named and not held, so that opening a folder does not bring back a host that was deleted.
    pub(super) vhost: Arc<str>,
    pub(super) place: EnginePlace,
    pub(super) grant: Arc<Grant>,
}

/// The settings of an [`Engine`] that is yet to start. [`Engine::builder`] makes one.
///
/// ```
/// let engine = leveret::Engine::builder().memory_limit(256 << 20).max_body_size(64 << 10).in_memory()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use = "a builder does nothing until `in_memory` or `open`"]
pub struct EngineBuilder {
    settings: Settings,
}

impl Engine {
    /// Starts an engine that keeps nothing on disk. It has no thread until something needs a timer.
    #[must_use]
    pub fn in_memory() -> Engine {
        Engine::builder().in_memory().expect("the default settings are valid, and there is no disk to fail")
    }

    /// Starts an engine on the folder `dir`, with all that is stored there. A missing folder is made.
    ///
    /// Its queues and exchanges are durable and its messages persistent, unless they say otherwise.
    ///
    /// # Errors
    ///
    /// [`Locked`](ErrorKind::Locked) if the folder is open elsewhere,
    /// [`Damaged`](ErrorKind::Damaged) if synced data is missing or altered, and
    /// [`Io`](ErrorKind::Io) if it cannot be read or written. A folder that holds something
    /// else ([`InvalidInput`](ErrorKind::InvalidInput)) or a newer format
    /// ([`Unsupported`](ErrorKind::Unsupported)) is left untouched.
    pub fn open(dir: impl AsRef<Path>) -> Result<Engine, Error> {
        Engine::builder().open(dir)
    }

    /// [`open`](Engine::open), for a task.
    pub async fn open_async(dir: impl AsRef<Path>) -> Result<Engine, Error> {
        Engine::builder().open_async(dir).await
    }

    /// Connects to a broker, and gives the same handles over the network, with the defaults of
    /// [`open`](Engine::open).
    ///
    /// The URL is `amqp://user:password@host:port/vhost`, or `amqps://` for TLS, and may list several nodes with
    /// commas between them. When a connection is lost, the engine tries the nodes in turn, declares again what it had
    /// declared, and restarts its consumers. What they held is delivered again, and settling the old deliveries does
    /// nothing. A [`Receipt`](crate::Receipt) whose fate is unknown fails, and a message without one is sent again.
    ///
    /// These calls give [`Unsupported`](ErrorKind::Unsupported): [`virtual_host`](Engine::virtual_host),
    /// [`metrics`](Engine::metrics), [`Queue::close`], [`Queue::cancel_consumer`],
    /// [`Receipt::duplicate_count`](crate::Receipt::duplicate_count), serving it, a
    /// [`SharedPrefetch`](crate::SharedPrefetch), a [Rust value](crate::Message::from_value), and a transaction
    /// that settles the deliveries of more than one consumer.
    ///
    /// ```
    /// # #[cfg(feature = "server")] {
    /// # let server = leveret::Server::bind(&leveret::Engine::in_memory(), "127.0.0.1:0")?;
    /// # let url = format!("amqp://guest:guest@{}", server.local_addr());
    /// let engine = leveret::Engine::connect(&url)?;
    /// let jobs = engine.queue("jobs").declare()?;
    /// let mut worker = jobs.consumer().start()?;
    ///
    /// jobs.publish("resize 42.png")?;
    /// worker.recv()?.ack();
    /// engine.close()?;
    /// # }
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed URL, [`AccessRefused`](ErrorKind::AccessRefused)
    /// for a wrong login, and [`Io`](ErrorKind::Io) if none of the nodes can be reached.
    #[cfg(feature = "client")]
    pub fn connect(url: &str) -> Result<Engine, Error> {
        Engine::builder().connect(url)
    }

    /// [`connect`](Engine::connect), for a task.
    #[cfg(feature = "client")]
    pub async fn connect_async(url: &str) -> Result<Engine, Error> {
        Engine::builder().connect_async(url).await
    }

    /// Starts from the default settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// A handle on `owner` that works in the virtual host called `vhost`.
    pub(crate) fn with_owner(owner: Owner, vhost: &str) -> Engine {
        Engine { vhost: vhost.into(), place: Place::Local(Arc::new(owner)), grant: Grant::for_engine() }
    }

    /// Refuses a remote engine, for a `call` that needs its [`owner`](Engine::owner).
    pub(crate) fn check_local(&self, call: &str) -> Result<(), Error> {
        self.place.local(call).map(drop)
    }

    pub(crate) fn owner(&self) -> &Arc<Owner> {
        self.place.local("this").expect("the caller has started the engine, or has checked that it is local")
    }

    /// Begins to declare the queue called `name`. An empty name has the engine choose one.
    pub fn queue(&self, name: impl Into<String>) -> QueueBuilder {
        QueueBuilder::new(self, name.into())
    }

    /// Begins to declare the exchange called `name`.
    pub fn exchange(&self, name: impl Into<String>, kind: ExchangeKind) -> ExchangeBuilder {
        ExchangeBuilder::new(self, name.into(), kind)
    }

    /// The queue called `name`, whatever its settings.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), or [`Locked`](ErrorKind::Locked) if it is
    /// exclusive to an AMQP connection.
    pub fn find_queue(&self, name: &str) -> Result<Queue, Error> {
        block_on(self.find_queue_async(name))
    }

    /// [`find_queue`](Engine::find_queue), for a task.
    pub async fn find_queue_async(&self, name: &str) -> Result<Queue, Error> {
        let place = match &self.place {
            Place::Local(owner) => {
                let vhost = owner.vhosts.get(&self.vhost)?;
                Place::local_queue(&vhost.queue(name, None)?.queue, &vhost, owner)
            }
            Place::Remote(link) => Place::Remote(Remote::find_queue(link, name).await?),
        };
        Ok(Queue::new(place, &self.grant))
    }

    /// The exchange called `name`, whatever its settings.
    ///
    /// The empty name gives the default exchange, which sends a message to the queue that its routing
    /// key names. That is how to answer a message's [`reply_to`](crate::Message::reply_to).
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound).
    pub fn find_exchange(&self, name: &str) -> Result<Exchange, Error> {
        block_on(self.find_exchange_async(name))
    }

    /// [`find_exchange`](Engine::find_exchange), for a task.
    pub async fn find_exchange_async(&self, name: &str) -> Result<Exchange, Error> {
        let place = match &self.place {
            Place::Local(owner) => {
                let vhost = owner.vhosts.get(&self.vhost)?;
                Place::local_exchange(vhost.exchange(name)?, &vhost, owner)
            }
            Place::Remote(link) => {
                // Brokers refuse to be asked about the default exchange.
                if !name.is_empty() {
                    link.call(Request::FindExchange(name.into())).await?;
                }
                Place::Remote(Remote::exchange(link, name))
            }
        };
        Ok(Exchange::new(place, &self.grant))
    }

    /// The queues, in order of name, apart from those that are exclusive to an AMQP connection. A remote engine
    /// knows only those that this process has a handle on.
    #[must_use]
    pub fn queues(&self) -> Vec<Queue> {
        let places: Vec<_> = match &self.place {
            Place::Local(owner) => {
                let Ok(vhost) = owner.vhosts.get(&self.vhost) else { return Vec::new() };
                let shared = vhost.queues().into_iter().filter(|declared| declared.owner.is_none());
                shared.map(|declared| Place::local_queue(&declared.queue, &vhost, owner)).collect()
            }
            Place::Remote(link) => Remote::known(link, Kind::Queue).map(Place::Remote).collect(),
        };
        places.into_iter().map(|place| Queue::new(place, &self.grant)).collect()
    }

    /// The exchanges, in order of name, the default one and those named `amq.*` included. A remote engine knows
    /// only those that this process has a handle on.
    #[must_use]
    pub fn exchanges(&self) -> Vec<Exchange> {
        let places: Vec<_> = match &self.place {
            Place::Local(owner) => {
                let Ok(vhost) = owner.vhosts.get(&self.vhost) else { return Vec::new() };
                vhost.exchanges().into_iter().map(|it| Place::local_exchange(it, &vhost, owner)).collect()
            }
            Place::Remote(link) => Remote::known(link, Kind::Exchange).map(Place::Remote).collect(),
        };
        places.into_iter().map(|place| Exchange::new(place, &self.grant)).collect()
    }

    /// Begins a transaction.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.place.clone())
    }

    /// A handle on the same engine that works in the virtual host called `name`, which is made if it is
    /// missing. Each virtual host has queues and exchanges of its own.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless the name has 1 to 255 bytes.
    pub fn virtual_host(&self, name: &str) -> Result<Engine, Error> {
        self.check_local("changing to another virtual host")?;
        let engine: Engine = Engine { vhost: name.into(), ..self.clone() };
        engine.ensure_host().map(|_| engine)
    }

    pub(super) fn ensure_host(&self) -> Result<Host, Error> {
        match &self.place {
            Place::Local(owner) => {
                let vhost = owner.vhosts.ensure(&self.vhost, VhostSpec::default())?;
                vhost.ended().cloned().map_or(Ok(()), Err)?;
                Ok(Place::Local((vhost, Arc::clone(owner))))
            }
            Place::Remote(link) => Ok(Place::Remote(Arc::clone(link))),
        }
    }

    /// Waits until all that was published so far is as safe as a [`Receipt`](crate::Receipt) would say.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the sync failed. A remote engine gives [`TimedOut`](ErrorKind::TimedOut) after 30 s,
    /// or the reason why the broker has turned down a message since the last flush.
    pub fn flush(&self) -> Result<(), Error> {
        block_on(self.flush_async())
    }

    /// [`flush`](Engine::flush), for a task.
    pub async fn flush_async(&self) -> Result<(), Error> {
        match &self.place {
            Place::Local(owner) if owner.is_closed() => Err(closed()),
            Place::Local(owner) => {
                for vhost in owner.vhosts.all() {
                    let holding =
                        vhost.exchanges().into_iter().filter_map(|exchange| exchange.holding.clone());
                    let queues = vhost.queues().into_iter().map(|it| Arc::clone(&it.queue)).chain(holding);
                    let answers = queues.map(|queue| queue.catch_up()).collect();
                    all_applied(answers).await;
                }
                owner.services.sync().await
            }
            Place::Remote(link) => link.flush().await,
        }
    }

    /// Stops the engine for all of its handles, syncs the store and frees its folder.
    ///
    /// Consumers wake with [`Closed`](ErrorKind::Closed), and later calls that can fail give it. A
    /// persistent message that is not acked by now is there again after a restart. Closing again gives
    /// the same result.
    ///
    /// A remote engine [flushes](Engine::flush), gives back what its consumers hold, and disconnects.
    ///
    /// # Errors
    ///
    /// [`Io`](ErrorKind::Io) if the last sync failed. An engine that is merely dropped can only
    /// log that.
    pub fn close(&self) -> Result<(), Error> {
        match &self.place {
            Place::Local(owner) => owner.close(),
            Place::Remote(link) => link.close(),
        }
    }

    /// [`close`](Engine::close), for a task.
    pub async fn close_async(&self) -> Result<(), Error> {
        let engine = self.clone();
        on_own_thread(self.place.threads(), move || engine.close()).await
    }
}

/// Runs `work`, which parks, on a thread that lasts only for it.
async fn on_own_thread<T: Send + 'static>(
    threads: &Threads,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, outcome) = oneshot::channel();
    let spawned = threads.spawn("leveret-wait", move || drop(sender.send(work())));
    spawned.map_err(|cause| Error::io("cannot start a thread", &cause))?;
    outcome.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the engine has panicked")))
}

impl EngineBuilder {
    /// Sets how many bytes messages may take in memory. Past that, publishing fails with
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) until consumers have caught up. The default is
    /// two fifths of the machine's memory, or of the container's cap if that is less.
    pub fn memory_limit(mut self, bytes: u64) -> EngineBuilder {
        self.settings.memory_limit = Some(bytes);
        self
    }

    /// Sets how many bytes of the disk must stay free. Below that, publishing fails with
    /// [`ResourceLimit`](ErrorKind::ResourceLimit). The default suits the size of the disk. An
    /// engine in memory ignores this.
    pub fn free_disk_limit(mut self, bytes: u64) -> EngineBuilder {
        self.settings.free_disk_limit = Some(bytes);
        self
    }

    /// Sets the largest body, from 1 byte to 512 MiB. The default is 16 MiB.
    pub fn max_body_size(mut self, bytes: usize) -> EngineBuilder {
        self.settings.max_body_bytes = bytes;
        self
    }

    /// Has `hook` run first on each thread that the engine or its servers start, with the thread's name.
    /// This is the place to pin a thread to a core. A panic in it is logged, and the thread goes on.
    pub fn on_thread_start(mut self, hook: impl Fn(&str) + Send + Sync + 'static) -> EngineBuilder {
        self.settings.threads.on_start = Some(Arc::new(hook));
        self
    }

    /// Has delays, retries, expiry and consumer timeouts follow `clock`, and not the system's.
    pub fn clock(mut self, clock: &ManualClock) -> EngineBuilder {
        self.settings.clock = Some(Arc::clone(&clock.0));
        self
    }

    /// Names the virtual host that the handle works in, and that a new engine starts with. The default
    /// is `/`. In a folder that lacks it, the first declaration makes it.
    pub fn virtual_host(mut self, name: impl Into<String>) -> EngineBuilder {
        self.settings.first_vhost = name.into();
        self
    }

    /// Names the administrator that a new engine starts with, in place of `guest`. A folder that has been
    /// opened before keeps its users, except that this one replaces, once, a `guest` whose password is `guest`.
    #[cfg(feature = "server")]
    pub fn first_user(mut self, name: impl Into<String>, password: impl Into<String>) -> EngineBuilder {
        self.settings.first_user = Some((name.into(), password.into()));
        self
    }

    /// Lets OAuth 2 tokens log in.
    #[cfg(feature = "cli")]
    pub(crate) fn tokens(mut self, verifier: crate::engine::access::NewVerifier) -> EngineBuilder {
        self.settings.tokens = Some(verifier);
        self
    }

    /// Like [`Engine::in_memory`], with these settings.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a setting is out of range.
    pub fn in_memory(self) -> Result<Engine, Error> {
        self.start(Owner::in_memory)
    }

    /// Like [`Engine::open`], with these settings.
    ///
    /// # Errors
    ///
    /// As for [`Engine::open`], and [`InvalidInput`](ErrorKind::InvalidInput) if a setting is out
    /// of range.
    pub fn open(self, dir: impl AsRef<Path>) -> Result<Engine, Error> {
        self.start(|settings| Owner::open(dir.as_ref(), settings))
    }

    /// For a cluster, which starts its engines itself.
    #[cfg(feature = "cluster")]
    pub(crate) fn into_settings(self) -> Settings {
        self.settings
    }

    /// [`open`](EngineBuilder::open), for a task.
    pub async fn open_async(self, dir: impl AsRef<Path>) -> Result<Engine, Error> {
        let (threads, dir) = (self.settings.threads.clone(), dir.as_ref().to_owned());
        on_own_thread(&threads, move || self.open(dir)).await
    }

    /// Like [`Engine::connect`], with the hook of [`on_thread_start`](EngineBuilder::on_thread_start).
    ///
    /// # Errors
    ///
    /// As for [`Engine::connect`], and [`Unsupported`](ErrorKind::Unsupported) after any other setting: those are
    /// the broker's, or part of the URL.
    #[cfg(feature = "client")]
    pub fn connect(self, url: &str) -> Result<Engine, Error> {
        block_on(self.connect_async(url))
    }

    /// [`connect`](EngineBuilder::connect), for a task.
    #[cfg(feature = "client")]
    pub async fn connect_async(self, url: &str) -> Result<Engine, Error> {
        let (given, default) = (self.settings, Settings::default());
        let settings = [
            ("memory_limit", given.memory_limit.is_some()),
            ("free_disk_limit", given.free_disk_limit.is_some()),
            ("max_body_size", given.max_body_bytes != default.max_body_bytes),
            ("virtual_host", given.first_vhost != default.first_vhost),
            ("clock", given.clock.is_some()),
            #[cfg(feature = "server")]
            ("first_user", given.first_user.is_some()),
        ];
        if let Some((name, _)) = settings.into_iter().find(|(_, is_set)| *is_set) {
            return Err(crate::remote::unsupported(&format!("the setting `{name}`")));
        }
        let link = crate::remote::Link::connect(url, given.threads).await?;
        Ok(Engine {
            vhost: Arc::clone(&link.vhost),
            place: Place::Remote(Arc::new(link)),
            grant: Grant::for_engine(),
        })
    }

    fn start(self, start: impl FnOnce(Settings) -> Result<Owner, Error>) -> Result<Engine, Error> {
        let vhost: String = self.settings.first_vhost.clone();
        Ok(Engine::with_owner(start(self.settings)?, &vhost))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Engine");
        fields.field("virtual_host", &self.vhost);
        match &self.place {
            Place::Local(owner) => {
                fields.field("store", &owner.services.store).field("closed", &owner.is_closed())
            }
            Place::Remote(link) => {
                fields.field("nodes", &link.address).field("closed", &link.check_open().is_err())
            }
        }
        .finish()
    }
}

impl fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineBuilder")
            .field("memory_limit", &self.settings.memory_limit)
            .field("free_disk_limit", &self.settings.free_disk_limit)
            .field("max_body_size", &self.settings.max_body_bytes)
            .field("virtual_host", &self.settings.first_vhost)
            .finish_non_exhaustive()
    }
}
