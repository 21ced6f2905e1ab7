//! Global parameters: named texts that an operator's tools keep in the broker. The engine only stores them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::allowance::{Claim, DECLARATIONS};
use super::events::{Event, Events};
use super::record::{self, Entries};
use super::topology::check_name;
use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::sync::lock;

/// A parameter's key in scope 0 of the store is this letter, followed by its name.
const GLOBAL: u8 = b'g';
const MAX_GLOBALS: usize = 10_000;
/// The memory of one without its value, the store's copy included.
const GLOBAL_BYTES: usize = 1024;

/// One global parameter.
pub struct Global {
    /// Its name.
    pub name: String,
    /// In JSON.
    pub value: String,
    _claim: Claim,
}

/// The global parameters of one engine.
pub struct Globals {
    /// Held for every change, so that the store sees changes in the same order.
    by_name: Mutex<BTreeMap<String, Arc<Global>>>,
    services: Arc<Services>,
    events: Arc<Events>,
}

impl Global {
    fn new(name: &str, value: &str) -> Arc<Global> {
        let _claim = DECLARATIONS.claim(GLOBAL_BYTES + 2 * value.len());
        Arc::new(Global { name: name.into(), value: value.into(), _claim })
    }
}

impl Globals {
    pub(super) fn new(services: &Arc<Services>, events: &Arc<Events>) -> Globals {
        Globals { by_name: Mutex::default(), services: Arc::clone(services), events: Arc::clone(events) }
    }

    /// The one called `name`.
    pub fn get(&self, name: &str) -> Option<Arc<Global>> {
        lock(&self.by_name).get(name).cloned()
    }

    /// All of them, by name.
    pub fn all(&self) -> Vec<Arc<Global>> {
        lock(&self.by_name).values().cloned().collect()
    }

    /// Adds or replaces one, and returns whether it is new.
    pub async fn put(&self, name: &str, value: &str) -> Result<bool, Error> {
        check_name("global parameter", name)?;
        let is_new = {
            let mut all = lock(&self.by_name);
            match all.get(name) {
                None if all.len() >= MAX_GLOBALS => {
                    let text = format!("there are {MAX_GLOBALS} global parameters, which is the limit");
                    return Err(Error::new(ErrorKind::ResourceLimit, text));
                }
                Some(old) if value.len() <= old.value.len() => {}
                _ => DECLARATIONS.check()?,
            }
            let fields = Table::new().with("name", name).with("value", value);
            self.services.record(vec![record::put(0, GLOBAL, name.as_bytes(), &fields)]);
            all.insert(name.into(), Global::new(name, value)).is_none()
        };
        // The value may be a secret.
        self.events.record(Event::new("parameter.set").named(name).with("component", "global"));
        self.services.sync().await.map(|()| is_new)
    }

    /// Deletes one.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        {
            let mut all = lock(&self.by_name);
            all.remove(name)
                .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("no global parameter '{name}'")))?;
            self.services.record(vec![record::delete(0, GLOBAL, name.as_bytes())]);
        }
        self.events.record(Event::new("parameter.cleared").named(name).with("component", "global"));
        self.services.sync().await
    }

    /// Loads those among the `entries` of scope 0.
    pub(super) fn restore(&self, entries: &Entries) -> Result<(), Error> {
        record::all(entries, GLOBAL).try_for_each(|stored| {
            let stored = stored?;
            let global = Global::new(stored.text("name")?, stored.text("value")?);
            lock(&self.by_name).insert(global.name.clone(), global);
            Ok(())
        })
    }
}
