//! Keeps a thread running for each of an engine's shovels, as they are saved and deleted.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use futures_channel::oneshot;
use rustix::process::{Resource, getrlimit};

use super::definition::Definition;
use super::endpoint::Endpoints;
use super::status::{State, Status};
use super::worker::{End, Worker};
use crate::client::Cancellation;
use crate::engine::Core;
use crate::engine::events::Event;
use crate::engine::parameters::{Key, Parameter, Runner, Stopped};
use crate::error::{Error, ErrorKind};
use crate::session::Registry;
use crate::sync::{block_on, lock};

/// One shovel may run for this many descriptors that the process is allowed. It takes at most six of them.
const DESCRIPTORS_FOR_EACH: u64 = 32;

/// The shovels of one engine. They stop when this is dropped or the engine closes.
pub(crate) struct Shovels {
    core: Arc<Core>,
    /// Where the connections of their ends on this broker are listed.
    registry: Arc<Registry>,
    /// `None` once they have been stopped. A deleted shovel stays until its thread has ended, so that one of
    /// the same name can wait for that.
    all: Mutex<Option<BTreeMap<Key, Shovel>>>,
}

#[derive(Default)]
struct Shovel {
    /// `None` once it is deleted.
    parameter: Option<Arc<Parameter>>,
    status: Arc<Mutex<Status>>,
    cancellation: Option<Cancellation>,
    stopped: Option<Stopped>,
    thread: Option<JoinHandle<()>>,
}

impl Shovels {
    /// Starts the engine's shovels, unless another of its servers has.
    pub(crate) fn start(core: &Arc<Core>, registry: &Arc<Registry>) -> Arc<dyn Runner> {
        let (all, registry) = (Mutex::new(Some(BTreeMap::new())), Arc::clone(registry));
        core.parameters.run_by(Arc::new(Shovels { core: Arc::clone(core), registry, all }))
    }

    /// What the shovel of `parameter` is doing.
    pub(crate) fn status(core: &Core, parameter: &Parameter) -> Status {
        let find = |shovels: Arc<Shovels>| {
            Some(lock(&lock(&shovels.all).as_ref()?.get(&parameter.key())?.status).clone())
        };
        Shovels::of(core).and_then(find).unwrap_or_default()
    }

    /// Stops the shovel of `parameter`, and has it connect again at once.
    pub(crate) async fn restart(core: &Core, parameter: &Parameter) {
        parameter.vhost.record(Event::new("shovel.restarted").named(&parameter.name));
        if let Some(stopped) = Shovels::of(core).and_then(|shovels| shovels.replace(&parameter.key(), true)) {
            _ = stopped.await;
        }
    }

    fn of(core: &Core) -> Option<Arc<Shovels>> {
        (core.parameters.runner()? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Has the shovel of `key` run as its parameter says now. Unless `is_forced`, one that does so is left alone.
    fn replace(&self, key: &Key, is_forced: bool) -> Option<Stopped> {
        let mut all = lock(&self.all);
        let all = all.as_mut()?;
        all.retain(|_, it| it.parameter.is_some() || it.thread.as_ref().is_some_and(|it| !it.is_finished()));
        let running = all.iter().filter(|(other, it)| *other != key && it.cancellation.is_some()).count();
        let (shovel, parameter) = (all.entry(key.clone()).or_default(), self.core.parameters.get(key));
        if !is_forced && shovel.parameter.as_ref().map(Arc::as_ptr) == parameter.as_ref().map(Arc::as_ptr) {
            return None;
        }
        shovel.cancellation.take().inspect(Cancellation::cancel);
        let stopped = shovel.stopped.take();
        (shovel.parameter, shovel.status) = (parameter.clone(), Arc::default());
        if let Some(parameter) = parameter
            && let Err(cause) = check_room(running).and_then(|()| self.spawn(shovel, &parameter))
        {
            give_up(&parameter, &shovel.status, &cause.to_string());
        }
        stopped
    }

    /// The new thread first waits for the one that `shovel` has had until now.
    fn spawn(&self, shovel: &mut Shovel, parameter: &Arc<Parameter>) -> Result<(), Error> {
        let failed = |cause| Error::io("cannot start it", &cause);
        let definition = Definition::read(&parameter.value)?;
        parameter.author.iter().try_for_each(|author| definition.check_unprivileged(author))?;
        let cancellation = Cancellation::new().map_err(failed)?;
        let endpoints = Endpoints {
            core: Arc::clone(&self.core),
            registry: Arc::clone(&self.registry),
            parameter: Arc::clone(parameter),
            definition,
            cancellation: cancellation.clone(),
        };
        let (on_stop, stopped) = oneshot::channel();
        let (earlier, status) = (shovel.thread.take(), Arc::clone(&shovel.status));
        let thread = self.core.threads.spawn("leveret-shovel", move || {
            earlier.map(JoinHandle::join);
            run(&endpoints, &status, on_stop);
        });
        shovel.thread = Some(thread.map_err(failed)?);
        (shovel.cancellation, shovel.stopped) = (Some(cancellation), Some(stopped));
        Ok(())
    }
}

fn run(endpoints: &Endpoints, status: &Arc<Mutex<Status>>, on_stop: oneshot::Sender<()>) {
    let Endpoints { core, parameter, .. } = endpoints;
    let end = catch_unwind(AssertUnwindSafe(|| Worker::new(endpoints, status).run()));
    // The deletion below waits for this.
    drop(on_stop);
    match end {
        Ok(End::Stopped) => {}
        Ok(End::Complete) => {
            tracing::info!(shovel = ?parameter.name, vhost = ?parameter.vhost.name, "a shovel has finished");
            match block_on(core.parameters.delete(parameter)) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    give_up(parameter, status, &format!("it has finished, but was not deleted: {cause}"));
                }
                _ => {}
            }
        }
        Err(_) => give_up(parameter, status, "its thread panicked; see the log, and restart the shovel"),
    }
}

fn check_room(running: usize) -> Result<(), Error> {
    let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_FOR_EACH;
    if (running as u64) < most {
        return Ok(());
    }
    let text = format!("the limit on open files leaves room for {most} shovels; raise `ulimit -n`");
    Err(Error::new(ErrorKind::ResourceLimit, text))
}

/// Marks a shovel as down until it is restarted.
fn give_up(parameter: &Parameter, status: &Mutex<Status>, reason: &str) {
    tracing::error!(shovel = ?parameter.name, vhost = ?parameter.vhost.name, ?reason, "a shovel is down");
    lock(status).enter(State::Down, Some(reason));
}

impl Runner for Shovels {
    fn review(&self, key: &Key) -> Option<Stopped> {
        self.replace(key, false)
    }

    fn stop(&self) {
        let all = lock(&self.all).take().unwrap_or_default();
        all.values().filter_map(|shovel| shovel.cancellation.as_ref()).for_each(Cancellation::cancel);
        // A shovel that deletes itself may be the last to hold this, and so drop it on its own thread.
        let threads = all.into_values().filter_map(|shovel| shovel.thread);
        threads.filter(|it| it.thread().id() != thread::current().id()).for_each(|thread| _ = thread.join());
    }
}

impl Drop for Shovels {
    fn drop(&mut self) {
        self.stop();
    }
}
