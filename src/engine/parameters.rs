//! Runtime parameters: named tables that belong to a virtual host. Each one defines a shovel.
//!
//! The engine only stores them. A room above it reads them, and is told of each change as their [`Runner`].

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use futures_channel::oneshot;

use super::allowance::{Claim, DECLARATIONS};
use super::events::Event;
use super::record::{self, Entries};
use super::topology::{Vhost, check_name};
use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::sync::lock;

/// A shovel's key in its virtual host's scope is this letter, followed by its name.
const SHOVEL: u8 = b'w';
const MAX_PARAMETERS: usize = 10_000;
const MAX_VALUE_BYTES: usize = 64 << 10;
/// The memory of a shovel without its definition or messages: a thread's stack, and two connections' buffers.
const PARAMETER_BYTES: usize = 128 << 10;

/// The id of a parameter's virtual host, and its name.
pub type Key = (u64, String);
/// Ends, with an error that means nothing, once what ran for a parameter has stopped.
pub type Stopped = oneshot::Receiver<()>;

/// One parameter. It is immutable: a change replaces it.
pub struct Parameter {
    /// The virtual host that it belongs to.
    pub vhost: Arc<Vhost>,
    /// Its name there.
    pub name: String,
    /// What it defines. This may hold passwords.
    pub value: Table,
    /// The user whose rights limit it. `None` if it is the broker's own, as an administrator's is.
    pub author: Option<String>,
    _claim: Claim,
}

/// What runs the parameters of an engine.
pub trait Runner: Any + Send + Sync {
    /// Looks again at a parameter that may have been saved or deleted. It never waits.
    fn review(&self, key: &Key) -> Option<Stopped>;

    /// Stops everything for good, and waits until it has stopped.
    fn stop(&self);
}

/// The parameters of one engine.
pub struct Parameters {
    /// Held for every change, so that the store sees changes in the same order.
    all: Mutex<BTreeMap<Key, Arc<Parameter>>>,
    runner: Mutex<Option<Weak<dyn Runner>>>,
    services: Arc<Services>,
}

impl Parameter {
    fn new(vhost: &Arc<Vhost>, name: &str, value: Table, author: Option<&str>) -> Arc<Parameter> {
        let _claim = DECLARATIONS.claim(PARAMETER_BYTES + 3 * value.weight());
        let author = author.map(String::from);
        Arc::new(Parameter { vhost: Arc::clone(vhost), name: name.into(), value, author, _claim })
    }

    /// What tells it from the engine's other parameters.
    pub fn key(&self) -> Key {
        (self.vhost.id, self.name.clone())
    }
}

impl Parameters {
    pub(super) fn new(services: &Arc<Services>) -> Parameters {
        Parameters { all: Mutex::default(), runner: Mutex::default(), services: Arc::clone(services) }
    }

    /// The one with that key.
    pub fn get(&self, key: &Key) -> Option<Arc<Parameter>> {
        lock(&self.all).get(key).cloned()
    }

    /// Those of `vhost`, by name.
    pub fn of(&self, vhost: &Vhost) -> Vec<Arc<Parameter>> {
        let keys = (vhost.id, String::new())..(vhost.id + 1, String::new());
        lock(&self.all).range(keys).map(|(_, parameter)| Arc::clone(parameter)).collect()
    }

    /// Adds or replaces a parameter, and returns whether it is new. By then what it replaced has stopped. Saving
    /// one as it is changes nothing.
    pub async fn put(
        &self,
        vhost: &Arc<Vhost>,
        name: &str,
        value: Table,
        author: Option<&str>,
    ) -> Result<bool, Error> {
        check_name("shovel", name)?;
        author.map_or(Ok(()), |author| check_name("author", author))?;
        value.check().map_err(|cause| Error::invalid(format!("the definition is malformed: {}", cause.0)))?;
        let definition = record::nested(&value);
        if definition.as_bytes().is_some_and(|bytes| bytes.len() > MAX_VALUE_BYTES) {
            return Err(Error::invalid(format!(
                "a shovel's definition is limited to {MAX_VALUE_BYTES} bytes"
            )));
        }
        let key = (vhost.id, name.to_owned());
        let (is_new, is_changed) = {
            let mut all = lock(&self.all);
            vhost.ended().cloned().map_or(Ok(()), Err)?;
            let old = all.get(&key).cloned();
            if old.is_none() && all.len() >= MAX_PARAMETERS {
                let text = format!("there are {MAX_PARAMETERS} shovels, which is the limit");
                return Err(Error::new(ErrorKind::ResourceLimit, text));
            } else if old.as_ref().is_none_or(|old| value.weight() > old.value.weight()) {
                DECLARATIONS.check()?;
            }
            let is_changed =
                old.as_ref().is_none_or(|old| old.value != value || old.author.as_deref() != author);
            if is_changed {
                let fields = Table::from_iter(author.map(|author| ("author", author)));
                let fields = fields.with("name", name).with("definition", definition);
                self.services.record(vec![record::put(vhost.id, SHOVEL, name.as_bytes(), &fields)]);
                all.insert(key.clone(), Parameter::new(vhost, name, value, author));
            }
            (old.is_none(), is_changed)
        };
        if is_changed {
            vhost.record(event("parameter.set", name));
        }
        self.take_effect(&key).await.map(|()| is_new)
    }

    /// Deletes `parameter`, and waits until it has stopped. Fails with `NotFound` if it has gone or been replaced.
    pub async fn delete(&self, parameter: &Arc<Parameter>) -> Result<(), Error> {
        let (Parameter { vhost, name, .. }, key) = (&**parameter, parameter.key());
        {
            let mut all = lock(&self.all);
            vhost.ended().cloned().map_or(Ok(()), Err)?;
            if !all.get(&key).is_some_and(|current| Arc::ptr_eq(current, parameter)) {
                return Err(Error::new(ErrorKind::NotFound, format!("no {}", vhost.title("shovel", name))));
            }
            self.services.record(vec![record::delete(vhost.id, SHOVEL, name.as_bytes())]);
            all.remove(&key);
        }
        vhost.record(event("parameter.cleared", name));
        self.take_effect(&key).await
    }

    /// The runner is told even if the disk has failed, since the change is there for all to see.
    async fn take_effect(&self, key: &Key) -> Result<(), Error> {
        let synced = self.services.sync().await;
        if let Some(stopped) = self.runner().and_then(|runner| runner.review(key)) {
            _ = stopped.await;
        }
        synced
    }

    /// Has `runner` run the parameters for as long as it is kept, unless another does. Returns the one that does.
    pub fn run_by(&self, runner: Arc<dyn Runner>) -> Arc<dyn Runner> {
        {
            let mut current = lock(&self.runner);
            if let Some(other) = current.as_ref().and_then(Weak::upgrade) {
                return other;
            }
            *current = Some(Arc::downgrade(&runner));
        }
        let keys = Vec::from_iter(lock(&self.all).keys().cloned());
        keys.iter().for_each(|key| _ = runner.review(key));
        runner
    }

    /// What runs them now.
    pub fn runner(&self) -> Option<Arc<dyn Runner>> {
        lock(&self.runner).as_ref()?.upgrade()
    }

    /// Drops the parameters of a virtual host that has been deleted. The store dropped them with it.
    pub(super) fn forget_vhost(&self, vhost: &Vhost) {
        for key in self.of(vhost).iter().map(|parameter| parameter.key()) {
            lock(&self.all).remove(&key);
            self.runner().and_then(|runner| runner.review(&key));
        }
    }

    /// Loads those among the `entries` of `vhost`.
    pub(super) fn restore(&self, vhost: &Arc<Vhost>, entries: &Entries) -> Result<(), Error> {
        for stored in record::all(entries, SHOVEL) {
            let stored = stored?;
            let (name, author) = (stored.text("name")?, stored.text("author").ok());
            let parameter = Parameter::new(vhost, name, stored.table("definition")?, author);
            lock(&self.all).insert(parameter.key(), parameter);
        }
        Ok(())
    }
}

/// It leaves out the value, which may hold passwords.
fn event(kind: &'static str, name: &str) -> Event {
    Event::new(kind).named(name).with("component", "shovel")
}
