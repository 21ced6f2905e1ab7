//! Starting and closing an engine, and finding what is in it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::{Exchange, ExchangeBuilder, ExchangeKind, ManualClock, Queue, QueueBuilder, Transaction};
use crate::engine::topology::{Declared, Vhost, VhostSpec};
use crate::engine::{Owner, Settings};
use crate::error::Error;

/// A running engine: its queues and exchanges, and its store if it has one.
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
    vhost: Arc<str>,
    owner: Arc<Owner>,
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
    /// [`Locked`](crate::ErrorKind::Locked) if the folder is open elsewhere,
    /// [`Damaged`](crate::ErrorKind::Damaged) if synced data is missing or altered, and
    /// [`Io`](crate::ErrorKind::Io) if it cannot be read or written. A folder that holds something
    /// else ([`InvalidInput`](crate::ErrorKind::InvalidInput)) or a newer format
    /// ([`Unsupported`](crate::ErrorKind::Unsupported)) is left untouched.
    pub fn open(dir: impl AsRef<Path>) -> Result<Engine, Error> {
        Engine::builder().open(dir)
    }

    /// Starts from the default settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// A handle on `owner` that works in the virtual host called `vhost`.
    pub(crate) fn with_owner(owner: Owner, vhost: &str) -> Engine {
        Engine { vhost: vhost.into(), owner: Arc::new(owner) }
    }

    pub(crate) fn owner(&self) -> &Arc<Owner> {
        &self.owner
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
    /// [`NotFound`](crate::ErrorKind::NotFound), or [`Locked`](crate::ErrorKind::Locked) if it is
    /// exclusive to an AMQP connection.
    pub fn find_queue(&self, name: &str) -> Result<Queue, Error> {
        let vhost: Arc<Vhost> = self.owner.vhosts.get(&self.vhost)?;
        let declared: Arc<Declared> = vhost.queue(name, None)?;
        Ok(Queue::new(&declared, &vhost, &self.owner))
    }

    /// The exchange called `name`, whatever its settings.
    ///
    /// The empty name gives the default exchange, which sends a message to the queue that its routing
    /// key names. That is how to answer a message's [`reply_to`](crate::Message::reply_to).
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound).
    pub fn find_exchange(&self, name: &str) -> Result<Exchange, Error> {
        let vhost: Arc<Vhost> = self.owner.vhosts.get(&self.vhost)?;
        Ok(Exchange::new(vhost.exchange(name)?, &vhost, &self.owner))
    }

    /// The queues, in order of name, apart from those that are exclusive to an AMQP connection.
    #[must_use]
    pub fn queues(&self) -> Vec<Queue> {
        let Ok(vhost) = self.owner.vhosts.get(&self.vhost) else { return Vec::new() };
        let shared = vhost.queues().into_iter().filter(|declared| declared.owner.is_none());
        shared.map(|declared| Queue::new(&declared, &vhost, &self.owner)).collect()
    }

    /// The exchanges, in order of name, the default one and those named `amq.*` included.
    #[must_use]
    pub fn exchanges(&self) -> Vec<Exchange> {
        let Ok(vhost) = self.owner.vhosts.get(&self.vhost) else { return Vec::new() };
        vhost.exchanges().into_iter().map(|exchange| Exchange::new(exchange, &vhost, &self.owner)).collect()
    }

    /// Begins a transaction.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(&self.owner)
    }

    /// A handle on the same engine that works in the virtual host called `name`, which is made if it is
    /// missing. Each virtual host has queues and exchanges of its own.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the name has 1 to 255 bytes.
    pub fn virtual_host(&self, name: &str) -> Result<Engine, Error> {
        let engine: Engine = Engine { vhost: name.into(), owner: Arc::clone(&self.owner) };
        engine.ensure_vhost().map(|_| engine)
    }

    pub(super) fn ensure_vhost(&self) -> Result<Arc<Vhost>, Error> {
        let vhost: Arc<Vhost> = self.owner.vhosts.ensure(&self.vhost, VhostSpec::default())?;
        vhost.ended().cloned().map_or(Ok(vhost), Err)
    }

    /// Stops the engine for all of its handles, syncs the store and frees its folder.
    ///
    /// Consumers wake with [`Closed`](crate::ErrorKind::Closed), and later calls that can fail give it. A
    /// persistent message that is not acked by now is there again after a restart. Closing again gives
    /// the same result.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the last sync failed. An engine that is merely dropped can only
    /// log that.
    pub fn close(&self) -> Result<(), Error> {
        self.owner.close()
    }
}

impl EngineBuilder {
    /// Sets how many bytes messages may take in memory. Past that, publishing fails with
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit) until consumers have caught up. The default is
    /// two fifths of the machine's memory, or of the container's cap if that is less.
    pub fn memory_limit(mut self, bytes: u64) -> EngineBuilder {
        self.settings.memory_limit = Some(bytes);
        self
    }

    /// Sets how many bytes of the disk must stay free. Below that, publishing fails with
    /// [`ResourceLimit`](crate::ErrorKind::ResourceLimit). The default suits the size of the disk. An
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
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out of range.
    pub fn in_memory(self) -> Result<Engine, Error> {
        self.start(Owner::in_memory)
    }

    /// Like [`Engine::open`], with these settings.
    ///
    /// # Errors
    ///
    /// As for [`Engine::open`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) if a setting is out
    /// of range.
    pub fn open(self, dir: impl AsRef<Path>) -> Result<Engine, Error> {
        self.start(|settings| Owner::open(dir.as_ref(), settings))
    }

    /// For a cluster, which starts its engines itself.
    #[cfg(feature = "cluster")]
    pub(crate) fn into_settings(self) -> Settings {
        self.settings
    }

    fn start(self, start: impl FnOnce(Settings) -> Result<Owner, Error>) -> Result<Engine, Error> {
        let vhost: String = self.settings.first_vhost.clone();
        Ok(Engine::with_owner(start(self.settings)?, &vhost))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("virtual_host", &self.vhost)
            .field("store", &self.owner.services.store)
            .field("closed", &self.owner.is_closed())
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
