//! Who did what: each change, purge and refused login, with its user, address and object.
//!
//! To record one, call `vhost.record(Event::new("queue.purged").named(name))`, or [`Events::record`] for what
//! belongs to no virtual host. The user and address come from the [`Actor`] that the door has set.
//!
//! Recording may run the queues that are bound to [`EXCHANGE`], so hold no lock and no turn while you do.

mod actor;
mod event;
mod recent;

use std::sync::{Arc, Mutex, Weak};

pub use actor::Actor;
pub use event::{Event, Recorded};
use recent::Recent;

use crate::dispatch::Services;
use crate::sync::{Counter, Snapshot, lock};

/// The topic exchange that gets a message for each event. One virtual host of an engine has it.
pub const EXCHANGE: &str = "amq.rabbitmq.event";

/// The virtual host that has [`EXCHANGE`].
pub(super) trait Outlet: Send + Sync {
    /// Publishes `event` if anything is bound. Returns false if an alarm kept it from doing so.
    fn announce(&self, event: &Recorded) -> bool;
}

/// Sends an engine's events to the log and to [`EXCHANGE`], and keeps the latest.
pub struct Events {
    /// Events so far.
    pub recorded: Counter,
    /// Those of them that an alarm kept from [`EXCHANGE`].
    pub unpublished: Counter,
    /// `None` while events are not wanted, as during recovery.
    recent: Mutex<Option<Recent>>,
    outlet: Snapshot<Option<Weak<dyn Outlet>>>,
    services: Arc<Services>,
}

impl Events {
    /// Records nothing until it is [enabled](Events::set_enabled).
    pub(super) fn new(services: &Arc<Services>) -> Arc<Events> {
        Arc::new(Events {
            recorded: Counter::default(),
            unpublished: Counter::default(),
            recent: Mutex::default(),
            outlet: Snapshot::default(),
            services: Arc::clone(services),
        })
    }

    /// Starts or stops recording, and forgets what was kept.
    pub fn set_enabled(&self, is_enabled: bool) {
        *lock(&self.recent) = is_enabled.then(Recent::default);
    }

    pub(super) fn set_outlet(&self, outlet: Weak<dyn Outlet>) {
        self.outlet.store(Some(outlet));
    }

    /// Logs `event`, keeps it for [`recent`](Events::recent), and publishes it.
    pub fn record(&self, event: Event) {
        self.services.activity.note();
        let now_us = self.services.clock.wall_us();
        let Some(event) = lock(&self.recent).as_mut().map(|recent| recent.add(event, now_us)) else { return };
        self.recorded.add(1);
        event.log();
        let outlet = Option::as_ref(&self.outlet.load()).and_then(Weak::upgrade);
        if outlet.is_some_and(|outlet| !outlet.announce(&event)) {
            self.unpublished.add(1);
        }
    }

    /// The events that are still kept, the oldest first.
    #[cfg(feature = "management")]
    pub fn recent(&self) -> Vec<Arc<Recorded>> {
        let mut all = lock(&self.recent).as_ref().map(Recent::all).unwrap_or_default();
        all.sort_by_key(|event| event.id);
        all
    }
}
