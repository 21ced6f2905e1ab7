//! The clock that deadlines are measured on. It counts the time that passes, across restarts too.
//!
//! 1. While the engine runs, it follows the system's uptime. So a suspend counts, and setting the wall
//!    clock moves no deadline.
//! 2. Only the wall clock can tell how long the engine was stopped. So the store keeps the *skew*, by
//!    which this clock is ahead of the wall clock, and a start adds it again. A new skew is recorded by the
//!    first reading that sees it, and so before any deadline that is based on that reading.
//! 3. A start never goes back behind the time in that record, as it would on a machine that boots with
//!    its wall clock unset.

use std::sync::{Arc, OnceLock, Weak};

use super::{Resume, wall_us, whole_us};
use crate::dispatch::Services;
use crate::engine::record::{self, CLOCK, Entries};
use crate::error::Error;
use crate::message::Table;
use crate::queue::Clock;
use crate::sync::Counter;

/// A smaller change of the skew is taken for the time between reading one clock and the other.
const SKEW_TOLERANCE_US: u64 = 100_000;
/// While the clock is in use, its record is renewed this often. That bounds how far rule 3 can go back.
const RECORD_INTERVAL_US: u64 = 600_000_000;

/// The clocks of the operating system. Tests put others in their place.
pub(in crate::engine) trait Source: Send + Sync {
    /// Microseconds since 1970, as the machine is set.
    fn wall_us(&self) -> u64;
    /// Microseconds since some fixed moment, whatever the machine is set to.
    fn uptime_us(&self) -> u64;
}

/// The real [`Source`].
pub(in crate::engine) struct Os;

/// The time as an engine counts it.
pub(in crate::engine) struct System<S = Os> {
    source: S,
    /// The time less the uptime, modulo 2<sup>64</sup>.
    origin_us: Counter,
    /// The time in the last record. Zero until the clock is first used.
    recorded_us: Counter,
    /// The skew in the last record, in two's complement.
    recorded_skew_us: Counter,
    /// Unset if the engine has no store.
    services: OnceLock<Weak<Services>>,
}

impl Source for Os {
    fn wall_us(&self) -> u64 {
        wall_us()
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn uptime_us(&self) -> u64 {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        uptime.try_into().map_or(0, whole_us)
    }

    /// `Instant` may stand still during a suspend, which then looks like a step of the wall clock.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    fn uptime_us(&self) -> u64 {
        static START: OnceLock<std::time::Instant> = OnceLock::new();
        whole_us(START.get_or_init(std::time::Instant::now).elapsed())
    }
}

impl System {
    /// A clock that agrees with the wall clock.
    pub(in crate::engine) fn new() -> System {
        System::with_source(Os)
    }
}

impl<S: Source> System<S> {
    fn with_source(source: S) -> System<S> {
        System {
            origin_us: Counter::new(source.wall_us().wrapping_sub(source.uptime_us())),
            recorded_us: Counter::default(),
            recorded_skew_us: Counter::default(),
            services: OnceLock::new(),
            source,
        }
    }

    /// Goes on from the record among `entries`, if there is one, and keeps that record up to date from
    /// now on. Must come before any queue reads the time.
    pub(in crate::engine) fn resume(
        &self,
        entries: &Entries,
        known: Resume,
        services: &Arc<Services>,
    ) -> Result<(), Error> {
        let mut own_us = self.read_us();
        if let Some(stored) = record::all(entries, CLOCK).next().transpose()? {
            let (skew_us, last_us) = (stored.integer("skew")?, stored.integer("time")?.unsigned_abs());
            own_us = self.source.wall_us().saturating_add_signed(skew_us).max(last_us);
            self.recorded_skew_us.set(skew_us.cast_unsigned());
        }
        self.origin_us.set(known.time_us(own_us).wrapping_sub(self.source.uptime_us()));
        if services.store.is_some() {
            self.services.get_or_init(|| Arc::downgrade(services));
        }
        Ok(())
    }

    /// Records the time for the next start, unless no deadline of this run can depend on it.
    pub(in crate::engine) fn stop(&self) {
        if self.recorded_us.get() != 0 || self.has_stepped(self.read_us()) {
            self.record();
        }
    }

    #[inline]
    fn read_us(&self) -> u64 {
        self.origin_us.get().wrapping_add(self.source.uptime_us())
    }

    /// Whether the wall clock has been set since the last record.
    #[inline]
    fn has_stepped(&self, now_us: u64) -> bool {
        let expected_us = self.source.wall_us().wrapping_add(self.recorded_skew_us.get());
        now_us.wrapping_sub(expected_us).cast_signed().unsigned_abs() > SKEW_TOLERANCE_US
    }

    #[cold]
    fn record(&self) {
        let Some(services) = self.services.get().and_then(Weak::upgrade) else { return };
        let now_us = self.read_us();
        // Keeping the old skew unless it has really changed stops small errors from adding up over restarts.
        let skew_us = match self.has_stepped(now_us) {
            true => self.read_us().wrapping_sub(self.source.wall_us()),
            false => self.recorded_skew_us.get(),
        };
        let fields = Table::new().with("time", now_us.cast_signed()).with("skew", skew_us.cast_signed());
        services.record(vec![record::put(0, CLOCK, &[], &fields)]);
        // Only now, so that no other thread's deadline gets to the store ahead of the record.
        self.recorded_skew_us.set(skew_us);
        self.recorded_us.set(now_us);
    }
}

impl<S: Source> Clock for System<S> {
    fn now_us(&self) -> u64 {
        let now_us = self.read_us();
        if self.services.get().is_some()
            && (now_us > self.recorded_us.get() + RECORD_INTERVAL_US || self.has_stepped(now_us))
        {
            self.record();
        }
        now_us
    }

    fn wall_us(&self) -> u64 {
        self.source.wall_us()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::store::{Options, Store, Stored, Visitor};
    use crate::sync::Meter;

    const HOUR: u64 = 3_600_000_000;
    const NOON: u64 = 500_000 * HOUR;

    #[derive(Default)]
    struct Machine {
        wall_us: Counter,
        uptime_us: Counter,
    }

    impl Machine {
        fn at(wall_us: u64) -> Arc<Machine> {
            Arc::new(Machine { wall_us: Counter::new(wall_us), ..Machine::default() })
        }

        fn pass(&self, time_us: u64) {
            self.wall_us.add(time_us);
            self.uptime_us.add(time_us);
        }
    }

    impl Source for Arc<Machine> {
        fn wall_us(&self) -> u64 {
            self.wall_us.get()
        }

        fn uptime_us(&self) -> u64 {
            self.uptime_us.get()
        }
    }

    #[derive(Default)]
    struct Globals(Vec<(Vec<u8>, Vec<u8>)>);

    impl Visitor for Globals {
        fn scope(&mut self, _: u64, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<(), Error> {
            self.0.extend(entries);
            Ok(())
        }

        fn message(&mut self, _: u64, _: Stored) {}
    }

    /// One run of an engine on `dir`. It ends as a crash does, unless `run` calls `stop`.
    fn running<T>(dir: &Path, machine: &Arc<Machine>, run: impl FnOnce(&System<Arc<Machine>>) -> T) -> T {
        let threads = crate::engine::Threads::default();
        let options = Options {
            free_disk_limit: Some(0),
            spawn: Arc::new(move |name, run| threads.spawn(name, run)),
            ..Options::default()
        };
        let ((store, opened), mut globals) = (Store::open(dir, options).unwrap(), Globals::default());
        opened.contents.visit(&mut globals).unwrap();
        let clock = Arc::new(System::with_source(Arc::clone(machine)));
        let services = Arc::new(Services {
            clock: clock.clone(),
            store: Some(store),
            meter: Meter::new(1 << 20, || ()),
            ids: Counter::new(1),
            first_seq: 0,
            activity: Default::default(),
            sample_us: Default::default(),
        });
        clock.resume(&globals.0, Resume::default(), &services).unwrap();
        let result = run(&clock);
        services.store.as_ref().unwrap().close().unwrap();
        result
    }

    #[test]
    fn setting_the_wall_clock_either_way_moves_no_deadline_now_or_after_a_crash() {
        for corrected_us in [NOON - 2 * HOUR, NOON + 2 * HOUR] {
            let (dir, machine) = (tempfile::tempdir().unwrap(), Machine::at(NOON));
            running(dir.path(), &machine, |clock| {
                assert_eq!(clock.now_us(), NOON);
                machine.wall_us.set(corrected_us);
                assert_eq!((clock.now_us(), clock.wall_us()), (NOON, corrected_us));
            });
            machine.pass(HOUR);
            assert_eq!(running(dir.path(), &machine, |clock| clock.now_us()), NOON + HOUR);
        }
    }

    #[test]
    fn a_stop_records_a_step_that_no_reading_saw() {
        let (dir, machine) = (tempfile::tempdir().unwrap(), Machine::at(NOON));
        running(dir.path(), &machine, |clock| {
            machine.wall_us.add(2 * HOUR);
            clock.stop();
        });
        assert_eq!(running(dir.path(), &machine, |clock| clock.now_us()), NOON);
    }

    #[test]
    fn a_boot_with_the_wall_clock_unset_goes_on_from_the_last_run() {
        let dir = tempfile::tempdir().unwrap();
        running(dir.path(), &Machine::at(NOON), |clock| clock.now_us());

        let machine = Machine::at(1);
        running(dir.path(), &machine, |clock| {
            assert_eq!(clock.now_us(), NOON);
            machine.wall_us.set(NOON + 5 * HOUR);
            machine.pass(HOUR);
            assert_eq!(clock.now_us(), NOON + HOUR);
        });

        machine.pass(HOUR);
        assert_eq!(running(dir.path(), &machine, |clock| clock.now_us()), NOON + 2 * HOUR);
    }
}
