//! The engine: what exists, how messages find their queues, and its start, recovery and close.
//!
//! Every rule lives here or below. The library, AMQP and HTTP only translate. An operation that may
//! have to wait for a queue or for the disk is an `async fn`, which each door waits for in its own way.

#[cfg(feature = "server")]
pub mod access;
mod alarms;
pub mod allowance;
mod clock;
mod detach;
pub mod events;
mod evictor;
#[cfg(feature = "management")]
pub mod globals;
pub mod limits;
mod memory;
#[cfg(feature = "management")]
pub mod parameters;
mod pattern;
pub mod portable;
pub mod publish;
pub mod queues;
mod record;
mod recovery;
pub mod search;
mod threads;
pub(crate) mod timers;
pub mod topology;
mod visited;

use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use alarms::Alarm;
pub use clock::{Manual, Resume};
pub use detach::detach;
pub use pattern::Pattern;
pub use threads::Threads;
use timers::Timers;
use topology::Vhosts;

use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
pub use crate::queue::Clock;
use crate::store::{self, Opened};
pub use crate::store::{Health, Store, Usage};
use crate::sync::{Counter, Meter, Notices, block_on};

/// The virtual host that a new engine has, unless it is told otherwise.
pub const DEFAULT_VHOST: &str = "/";
/// The largest body, unless the engine is told otherwise.
pub const DEFAULT_MAX_BODY_BYTES: usize = 16 << 20;
/// The most that the limit on bodies can be raised to.
pub const MAX_MAX_BODY_BYTES: usize = 512 << 20;

/// How to run an engine.
#[derive(Clone)]
pub struct Settings {
    /// Publishers are held once messages take more memory. By default, two fifths of what there is.
    pub memory_limit: Option<u64>,
    /// Publishers are held once less is free. By default the store chooses.
    pub free_disk_limit: Option<u64>,
    /// The largest body.
    pub max_body_bytes: usize,
    /// The virtual host of an engine that starts empty.
    pub first_vhost: String,
    /// The name and password of the administrator of an engine that starts empty. By default, `guest`.
    #[cfg(feature = "server")]
    pub first_user: Option<(String, String)>,
    /// Makes what checks OAuth 2 tokens. Without it, none logs in.
    #[cfg(feature = "server")]
    pub tokens: Option<access::NewVerifier>,
    /// A clock that stands still until it is moved.
    pub clock: Option<Arc<Manual>>,
    /// What a cluster knows of the time.
    pub resume: Resume,
    /// Starts the engine's threads.
    pub threads: Threads,
}

/// All of one engine. Its threads hold this, and never an [`Owner`].
pub struct Core {
    /// What its queues share.
    pub services: Arc<Services>,
    /// Its virtual hosts.
    pub vhosts: Vhosts,
    /// Its users and their rights.
    #[cfg(feature = "server")]
    pub access: access::Access,
    /// What its open transactions take, of the three quarters of the memory limit that they may
    /// keep during an alarm.
    pub open_transactions: Arc<Meter>,
    /// Its global parameters.
    #[cfg(feature = "management")]
    pub globals: globals::Globals,
    /// Who did what.
    pub events: Arc<events::Events>,
    /// Its runtime parameters, which define shovels.
    #[cfg(feature = "management")]
    pub parameters: parameters::Parameters,
    /// Tells connections to look again at alarms and rights.
    pub notices: Arc<Notices>,
    /// Starts its threads.
    pub threads: Threads,
    /// The largest body.
    pub max_body_bytes: usize,
    /// `None` under a manual clock.
    system_clock: Option<Arc<clock::System>>,
    timers: Arc<Timers>,
    closed: OnceLock<Result<(), Error>>,
}

/// Keeps an engine running, and closes it when dropped.
pub struct Owner(Arc<Core>);

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            memory_limit: None,
            free_disk_limit: None,
            max_body_bytes: DEFAULT_MAX_BODY_BYTES,
            first_vhost: DEFAULT_VHOST.into(),
            #[cfg(feature = "server")]
            first_user: None,
            #[cfg(feature = "server")]
            tokens: None,
            clock: None,
            resume: Resume::default(),
            threads: Threads::default(),
        }
    }
}

impl Settings {
    /// The limit that is set, or else the default.
    pub fn memory_limit(&self) -> u64 {
        self.memory_limit.unwrap_or_else(memory::default_limit)
    }
}

impl Owner {
    /// Starts an engine that keeps nothing.
    pub fn in_memory(settings: Settings) -> Result<Owner, Error> {
        Owner::start(settings, |_| Ok(None))
    }

    /// Starts an engine on the folder `dir`, with all that is stored there.
    pub fn open(dir: &Path, settings: Settings) -> Result<Owner, Error> {
        Owner::start(settings, |options| Store::open(dir, options).map(Some))
    }

    /// Starts an engine on whatever store `open` gives.
    pub fn start(
        settings: Settings,
        open: impl FnOnce(store::Options) -> Result<Option<(Store, Opened)>, Error>,
    ) -> Result<Owner, Error> {
        if !(1..=MAX_MAX_BODY_BYTES).contains(&settings.max_body_bytes) {
            return Err(Error::invalid(format!(
                "the limit on bodies must be from 1 to {MAX_MAX_BODY_BYTES} bytes"
            )));
        }
        let notices: Arc<Notices> = Arc::default();
        let (threads, on_health, on_memory) =
            (settings.threads.clone(), Arc::clone(&notices), Arc::clone(&notices));
        let meter = Meter::new(settings.memory_limit(), move || on_memory.post());
        let (store, opened): (Option<Store>, Option<Opened>) = open(store::Options {
            role: store::Role::Single,
            free_disk_limit: settings.free_disk_limit,
            meter: Arc::clone(&meter),
            spawn: Arc::new(move |name, run| threads.spawn(name, run)),
            on_health: Box::new(move |_| on_health.post()),
        })?
        .unzip();
        let (next_id, first_seq) = opened.as_ref().map_or((1, 0), |opened| (opened.next_id, opened.next_seq));
        let system_clock = Arc::new(clock::System::new());
        let clock: Arc<dyn Clock> = match &settings.clock {
            Some(manual) => manual.clone(),
            None => system_clock.clone(),
        };
        let timers = Timers::new(Arc::clone(&clock), settings.clock.as_deref(), &settings.threads);
        if store.is_some() {
            timers.evict_by(&meter);
        }
        let ids = Counter::new(next_id);
        let services = Arc::new(Services {
            clock,
            store,
            meter,
            ids,
            first_seq,
            sample_us: timers.sample_us(),
            activity: Default::default(),
        });
        let events = events::Events::new(&services);
        let core = Core {
            #[cfg(feature = "management")]
            globals: globals::Globals::new(&services, &events),
            vhosts: Vhosts::new(&services, &timers, &notices, &events),
            #[cfg(feature = "server")]
            access: access::Access::new(&services, &notices, &events, &settings),
            open_transactions: Meter::new(services.meter.limit() / 4 * 3, || ()),
            #[cfg(feature = "management")]
            parameters: parameters::Parameters::new(&services),
            services,
            events,
            notices,
            threads: settings.threads.clone(),
            max_body_bytes: settings.max_body_bytes,
            system_clock: settings.clock.is_none().then_some(system_clock),
            timers,
            closed: OnceLock::new(),
        };
        recovery::recover(&core, &settings, opened)?;
        Ok(Owner(Arc::new(core)))
    }

    /// The engine, for a thread that must not keep it running.
    pub fn core(&self) -> &Arc<Core> {
        &self.0
    }
}

#[cfg(feature = "management")]
impl Core {
    /// Deletes a virtual host, with every user's rights in it.
    pub async fn delete_vhost(&self, name: &str) -> Result<(), Error> {
        let vhost = self.vhosts.get(name)?;
        let deleted = self.vhosts.delete(name).await;
        self.access.forget_vhost(&vhost);
        self.parameters.forget_vhost(&vhost);
        deleted
    }
}

impl Deref for Owner {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if !self.is_closed()
            && let Err(error) = self.close()
        {
            tracing::error!("the engine did not close cleanly: {error}");
        }
    }
}

impl Core {
    /// Stops every queue and then the store, and returns the result of the last sync.
    pub fn close(&self) -> Result<(), Error> {
        #[cfg(feature = "management")]
        self.parameters.runner().inspect(|runner| runner.stop());
        block_on(self.vhosts.close());
        self.timers.stop();
        if let Some(clock) = self.system_clock.as_ref().filter(|_| !self.is_closed()) {
            clock.stop();
        }
        let result = self.services.store.as_ref().map_or(Ok(()), Store::close);
        let result = self.closed.get_or_init(|| result).clone();
        self.notices.post();
        result
    }

    /// Whether [`close`](Core::close) has run.
    pub fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }
}

/// The error of whatever comes after a close.
pub fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}

/// A name that nobody else will choose, such as `amq.gen-` and 22 letters and digits.
pub fn unique_name(prefix: &str) -> String {
    let mut random = fastrand::Rng::with_seed(ahash::RandomState::new().hash_one(fastrand::u64(..)));
    prefix.chars().chain(std::iter::repeat_with(|| random.alphanumeric()).take(22)).collect()
}
