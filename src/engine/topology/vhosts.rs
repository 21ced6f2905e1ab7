//! The virtual hosts of an engine.

use std::sync::{Arc, Mutex, OnceLock};

use rpds::RedBlackTreeMapSync;

use super::editor::Churn;
use super::names::check_name;
use super::queue_type::QueueType;
use super::traffic::PastTraffic;
use super::vhost::{Shared, Vhost, VhostSpec};
use crate::dispatch::{Services, all_applied};
use crate::engine::allowance::DECLARATIONS;
use crate::engine::closed;
use crate::engine::events::{self, Event, Events};
use crate::engine::record::{self, Entries, Record, VHOST};
use crate::engine::timers::Timers;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::store::Op;
use crate::sync::{Notices, Snapshot, lock};

const MAX_VHOSTS: usize = 10_000;
/// For a description, and for all tags together.
const MAX_TEXT_BYTES: usize = 4096;

/// All virtual hosts of an engine, by name.
pub struct Vhosts {
    /// How queues come and go.
    pub churn: Arc<Churn>,
    /// What the virtual hosts that were deleted did.
    pub past: PastTraffic,
    by_name: Snapshot<RedBlackTreeMapSync<Arc<str>, Arc<Vhost>>>,
    /// The lock for changes, and whether the engine is closed.
    is_closed: Mutex<bool>,
    /// The name of the one that publishes events, whenever it exists.
    event_host: OnceLock<Arc<str>>,
    shared: Shared,
    notices: Arc<Notices>,
}

impl Vhosts {
    pub(in crate::engine) fn new(
        services: &Arc<Services>,
        timers: &Arc<Timers>,
        notices: &Arc<Notices>,
        events: &Arc<Events>,
    ) -> Vhosts {
        let (services, timers, events) = (Arc::clone(services), Arc::clone(timers), Arc::clone(events));
        let shared = Shared { services, timers, events, churn: Arc::default() };
        Vhosts {
            churn: Arc::clone(&shared.churn),
            past: PastTraffic::default(),
            by_name: Snapshot::default(),
            is_closed: Mutex::new(false),
            event_host: OnceLock::new(),
            shared,
            notices: Arc::clone(notices),
        }
    }

    /// Ends recovery, which has no events. They are published in the virtual host that has done so before, or else
    /// in the one called `first`.
    pub(in crate::engine) fn start_events(&self, first: &str) {
        let earlier = self.all().into_iter().find(|vhost| vhost.exchange(events::EXCHANGE).is_ok());
        let name = self.event_host.get_or_init(|| earlier.map_or(first.into(), |it| Arc::clone(&it.name)));
        self.get(name).iter().for_each(|vhost| vhost.host_events());
        self.shared.events.set_enabled(true);
    }

    /// The one called `name`.
    pub fn get(&self, name: &str) -> Result<Arc<Vhost>, Error> {
        let found: Option<Arc<Vhost>> = self.by_name.load().get(name).cloned();
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("vhost {name} not found")))
    }

    /// All of them, by name.
    pub fn all(&self) -> Vec<Arc<Vhost>> {
        self.by_name.load().values().cloned().collect()
    }

    /// Makes a virtual host or changes its description and defaults. Returns it, and whether it is new.
    pub async fn put(&self, name: &str, spec: VhostSpec) -> Result<(Arc<Vhost>, bool), Error> {
        let put: (Arc<Vhost>, bool) = self.apply(name, spec, true)?;
        self.shared.services.sync().await.map(|()| put)
    }

    /// The one called `name`, made from `spec` if there is none. Does not wait for the disk.
    pub fn ensure(&self, name: &str, spec: VhostSpec) -> Result<Arc<Vhost>, Error> {
        self.get(name).or_else(|_| Ok(self.apply(name, spec, false)?.0))
    }

    fn apply(&self, name: &str, spec: VhostSpec, replace: bool) -> Result<(Arc<Vhost>, bool), Error> {
        let before = self.get(name).ok().map(|vhost| vhost.spec());
        let (vhost, is_new) = self.apply_under_lock(name, spec, replace)?;
        let spec = vhost.spec();
        if is_new || before.is_some_and(|before| before != spec) {
            let event = Event::new(if is_new { "vhost.created" } else { "vhost.updated" })
                .named(name)
                .with("description", &spec.description)
                .with("tags", record::list(&spec.tags));
            vhost.record(event);
        }
        Ok((vhost, is_new))
    }

    fn apply_under_lock(
        &self,
        name: &str,
        spec: VhostSpec,
        replace: bool,
    ) -> Result<(Arc<Vhost>, bool), Error> {
        check_name("vhost", name)?;
        if spec.description.len().max(spec.tags.iter().map(|tag| tag.len() + 1).sum()) > MAX_TEXT_BYTES {
            return Err(Error::invalid(format!(
                "a vhost's description and its tags are limited to {MAX_TEXT_BYTES} bytes"
            )));
        }
        let is_closed = lock(&self.is_closed);
        if *is_closed {
            return Err(closed());
        }
        let fields: Table = Table::new()
            .with("name", name)
            .with("description", spec.description.as_str())
            .with("tags", record::list(&spec.tags));
        let fields = spec.default_queue_type.add_to(fields);
        if let Ok(vhost) = self.get(name) {
            if replace {
                vhost.ended().cloned().map_or(Ok(()), Err)?;
                self.shared.services.record(vec![record::put(vhost.id, VHOST, &[], &fields)]);
                vhost.set_spec(spec);
            }
            return Ok((vhost, false));
        }
        if self.by_name.load().size() >= MAX_VHOSTS {
            return Err(Error::new(
                ErrorKind::ResourceLimit,
                format!("there are {MAX_VHOSTS} vhosts, which is the limit"),
            ));
        }
        // Another engine of the process must not keep this one from starting.
        if !self.by_name.load().is_empty() {
            DECLARATIONS.check()?;
        }
        let vhost: Arc<Vhost> = Vhost::new(self.shared.services.ids.add(1), name, spec, &self.shared);
        self.shared.services.record(vec![
            Op::Create { scope: vhost.id, durable: true },
            record::put(vhost.id, VHOST, &[], &fields),
        ]);
        vhost.add_standard_exchanges();
        if self.event_host.get() == Some(&vhost.name) {
            vhost.host_events();
        }
        self.by_name.edit(|all| all.insert_mut(Arc::clone(&vhost.name), Arc::clone(&vhost)));
        Ok((vhost, true))
    }

    pub(in crate::engine) fn restore(
        &self,
        id: u64,
        definition: &Record,
        entries: &Entries,
    ) -> Result<(), Error> {
        let spec: VhostSpec = VhostSpec {
            description: definition.text("description")?.into(),
            tags: definition.list("tags")?,
            default_queue_type: QueueType::restore(definition)?,
        };
        let vhost: Arc<Vhost> = Vhost::new(id, definition.text("name")?, spec, &self.shared);
        vhost.restore_policies(entries)?;
        vhost.restore_limits(entries)?;
        self.by_name.edit(|all| all.insert_mut(Arc::clone(&vhost.name), vhost));
        Ok(())
    }

    /// Deletes a virtual host with all that is in it. Its connections are closed.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        let (vhost, queues) = {
            let _changing = lock(&self.is_closed);
            let vhost: Arc<Vhost> = self.get(name)?;
            vhost.ended().cloned().map_or(Ok(()), Err)?;
            self.churn.deleted.add(vhost.counted_queues().iter().filter(|it| !it.is_hidden()).count() as u64);
            let queues = vhost.end(Error::new(ErrorKind::Deleted, format!("vhost '{name}' was deleted")));
            // One batch, so that a crash keeps all of it or none.
            let exchanges = vhost.exchanges().into_iter().map(|exchange| exchange.id);
            let scopes = queues.iter().map(|queue| queue.id).chain(exchanges).chain([vhost.id]);
            self.shared
                .services
                .record(scopes.filter(|id| *id != 0).map(|scope| Op::Drop { scope }).collect());
            self.by_name.edit(|all| all.remove_mut(name));
            (vhost, queues)
        };
        self.notices.post();
        vhost.record(Event::new("vhost.deleted").named(name));
        if let Some(why) = vhost.ended() {
            all_applied(queues.iter().map(|queue| queue.close(why.clone())).collect()).await;
        }
        self.past.add(&vhost.final_traffic());
        self.shared.services.sync().await
    }

    pub(in crate::engine) async fn close(&self) {
        *lock(&self.is_closed) = true;
        let queues = self.all().into_iter().flat_map(|vhost| vhost.end(closed()));
        all_applied(queues.map(|queue| queue.close(closed())).collect()).await;
    }
}
