//! One run of the engine, from its start to its close or crash, with all its threads' work on this one.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use leveret::Error;
use leveret::internals::amqp::Registry;
use leveret::internals::engine::{Manual, Owner, Settings};
use leveret::internals::store::{FakeDisk, Stepper, Store};

pub struct Broker {
    pub engine: Owner,
    pub registry: Arc<Registry>,
    stepper: Stepper,
    /// The timer thread waits for this before it does anything. Moving the clock does its work.
    stopped: Arc<OnceLock<()>>,
}

impl Broker {
    pub fn start(disk: &FakeDisk, clock: &Arc<Manual>, memory_limit: u64) -> Result<Broker, Error> {
        let stopped = Arc::new(OnceLock::new());
        let mut settings =
            Settings { clock: Some(clock.clone()), memory_limit: Some(memory_limit), ..Settings::default() };
        let gate = stopped.clone();
        settings.threads.on_start = Some(Arc::new(move |_| *gate.wait()));
        let mut stepper = None;
        let engine = Owner::start(settings, |options| {
            let (store, opened, its_stepper) = Store::stepped(Arc::new(disk.clone()), options)?;
            stepper = Some(its_stepper);
            Ok(Some((store, opened)))
        })?;
        Ok(Broker { engine, registry: Arc::default(), stepper: stepper.unwrap(), stopped })
    }

    /// Returns whether the store may have more to do.
    pub fn step_store(&mut self, elapsed: Duration) -> bool {
        self.stepper.step(elapsed)
    }

    /// Closes in good order, as far as the disk lets it. Returns whether all was written.
    pub fn stop(self) -> bool {
        self.engine.close().unwrap();
        self.stepper.finish();
        self.stopped.set(()).unwrap();
        self.engine.services.store.as_ref().unwrap().close().is_ok()
    }
}
