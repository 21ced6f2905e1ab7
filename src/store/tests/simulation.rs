//! The real log on a fake disk that fills up, fails syncs, and goes down at any write or sync.
//!
//! After every stop, the store must open, and hold exactly what some prefix of the submitted batches
//! leaves: a prefix that takes in every batch that was confirmed, or seen by an earlier recovery. Every fourth
//! seed starts from a folder of format 1. Each stream has a reader that outlives the stops: it must be given every
//! message that is kept, in order, and none that a stop could take back.
//!
//! `LEVERET_SIM_CUTS` sets the number of power cuts, and `LEVERET_SIM_SEED` the first seed.

use std::collections::{BTreeSet, VecDeque};
use std::io;

use fastrand::Rng;

use super::model::{Model, Workload};
use super::*;
use crate::store::job::{Cancel, Job, Outcome};
use crate::store::record::NextIds;

const STOPS_PER_SEED: usize = 12;
const TINY: Sizes = Sizes {
    segment_bytes: 40 << 10,
    frame_bytes: 8 << 10,
    reserve_bytes: 16 << 10,
    free_limit: 32 << 10,
    max_changes_bytes: 2 << 10,
};

struct World {
    random: Rng,
    disk: FakeDisk,
    /// What is certain to be on disk.
    safe: Model,
    /// The batches since.
    unsure: VecDeque<(Vec<Op>, Option<Receipt>)>,
    /// Whether the next opening has to find a clean stop, or has not to.
    clean: Option<bool>,
    /// For each stream that was not dropped, the offset after the last message that its reader was given.
    readers: BTreeMap<u64, u64>,
    /// How many messages they were given from stream files.
    replayed: u64,
    job: Option<Job>,
    outcome: Option<Outcome>,
    cuts: u64,
    confirms: u64,
}

impl World {
    fn new(seed: u64) -> World {
        let (disk, safe) = match seed % 4 {
            3 => (disk_of_format_1(seed, 64 << 20), Model::of(contents_of(&disk_of_format_1(0, 64 << 20)))),
            _ => (FakeDisk::new(seed, 64 << 20), Model::default()),
        };
        World {
            random: Rng::with_seed(seed),
            disk,
            safe,
            unsure: VecDeque::new(),
            clean: None,
            readers: BTreeMap::new(),
            replayed: 0,
            job: None,
            outcome: None,
            cuts: 0,
            confirms: 0,
        }
    }

    fn run(&mut self) -> Result<(), String> {
        for _ in 0..STOPS_PER_SEED {
            let most = [8, 30, 150, 400][self.random.usize(..4)];
            self.disk.go_down_after(self.random.u64(..most));
            if self.random.u8(..3) == 0 {
                self.disk.go_down_after_rename(self.random.u64(..2));
            }
            self.live()?;
            (self.job, self.outcome) = (None, None);
            if self.random.u8(..3) == 0 {
                self.disk.restart();
            } else {
                self.disk.cut_power();
                self.cuts += 1;
            }
            if self.random.bool() {
                self.disk.leave_free(None);
            }
        }
        self.disk.leave_free(None);
        self.open().map(drop)
    }

    /// `None` if the disk went down or was full meanwhile.
    fn open(&mut self) -> Result<Option<(Log, NextIds)>, String> {
        let opening = Log::open(&self.disk, TINY).and_then(|(log, opened)| {
            let next_ids = NextIds { next_id: opened.next_id, next_seq: opened.next_seq };
            Ok((log, next_ids, opened.clean, Contents::read(opened.contents)?))
        });
        let (log, opened, is_clean, contents) = match opening {
            Ok(open) => open,
            Err(_) if self.disk.is_down() => {
                self.clean.take_if(|clean| *clean);
                return Ok(None);
            }
            Err(error) => return Err(format!("the store does not open: {error}")),
        };
        while !self.safe.recovered().matches(&contents) {
            let (ops, _) =
                self.unsure.pop_front().ok_or("what was recovered is no prefix of what was sent")?;
            ops.iter().for_each(|op| self.safe.apply(op));
        }
        self.safe = self.safe.recovered();
        self.unsure.clear();
        let is_kept = |(scope, next): (&u64, &u64)| {
            self.safe.streams.get(scope).is_some_and(|it| it.end.offset >= *next)
        };
        if !self.readers.iter().all(is_kept) {
            return Err("a reader was given a message that is lost, so its offset will hold another".into());
        }
        if self.clean.replace(false).is_some_and(|clean| clean != is_clean) || !self.safe.is_below(opened) {
            return Err(format!("{opened:?} or clean = {is_clean} is wrong"));
        }
        Ok(Some((log, opened)))
    }

    /// From one start to the next stop.
    fn live(&mut self) -> Result<(), String> {
        let Some((mut log, opened)) = self.open()? else { return Ok(()) };
        let (mut workload, mut model) = (Workload::after(opened), self.safe.clone());
        let mut has_failed_sync = false;
        for _ in 0..1000 {
            if self.disk.is_down() {
                return Ok(());
            }
            match self.random.u16(..1000) {
                ..500 => self.submit(&mut log, &mut workload, &mut model),
                500..650 => log.flush(),
                650..880 => {
                    if self.random.u8(..4) > 0 {
                        log.flush();
                    }
                    self.advance_job(&mut log);
                }
                880..905 => {
                    // A read may flush, and so be the step at which the machine goes down.
                    let read = self.read_stream(&mut log, &model);
                    if !self.disk.is_down() {
                        read?;
                    }
                }
                905..930 => self.read(&mut log, workload.scope(&mut self.random.clone(), &model), &model)?,
                930..950 => log.go_idle(),
                950..976 => log.poll(),
                976..980 => self.with_passing_fault(&mut log),
                980..982 => self.disk.fail_writes(self.random.u64(1..4)),
                982..990 => self.disk.leave_free(None),
                990..994 => self.disk.leave_free(Some(self.random.u64(..3) * 6000)),
                994..996 => self.disk.fail_next_sync(io::ErrorKind::StorageFull),
                996 => {
                    self.disk.fail_next_sync(io::ErrorKind::InvalidData);
                    has_failed_sync = true;
                }
                _ => break,
            }
            self.collect();
            if log.health() == Health::Stopped && !has_failed_sync && !self.disk.is_down() {
                return Err(format!("the store stopped for no reason: {:?}", log.fault()));
            }
        }
        self.clean = None;
        if let Some(outcome) = self.job.take().map(|job| job.run(&Cancel::default())).or(self.outcome.take())
        {
            log.housekeeper.finish(&mut log.log, outcome);
        }
        if log.close().is_ok() {
            self.unsure.clear();
            self.safe = model;
        }
        Ok(())
    }

    /// Takes a job out, runs it or hands in its outcome. Anything may happen in between, as on two threads.
    fn advance_job(&mut self, log: &mut Log) {
        let Log { log, housekeeper } = log;
        if let Some(outcome) = self.outcome.take() {
            housekeeper.finish(log, outcome);
        }
        self.outcome = self.job.take().map(|job| job.run(&Cancel::default()));
        housekeeper.wake();
        self.job = housekeeper.next_job(log, self.random.bool());
    }

    /// Housekeeping while reads fail, or while no file can be opened.
    fn with_passing_fault(&mut self, log: &mut Log) {
        self.disk.fail_reads(self.random.u64(..3));
        self.disk.exhaust_descriptors(self.random.bool());
        log.flush();
        self.advance_job(log);
        self.disk.fail_reads(0);
        self.disk.exhaust_descriptors(false);
    }

    fn submit(&mut self, log: &mut Log, workload: &mut Workload, model: &mut Model) {
        let mut batch = Batch::default();
        for _ in 0..self.random.u8(1..4) {
            let ops = workload.ops(&mut self.random, model);
            ops.iter().for_each(|op| model.apply(op));
            self.readers.retain(|scope, _| model.streams.contains_key(scope));
            batch.ops.extend(ops);
        }
        let receipt = self.random.bool().then(Receipt::default);
        batch.shares.extend(receipt.iter().map(Receipt::share));
        self.unsure.push_back((batch.ops.clone(), receipt));
        log.apply(&mut batch);
    }

    /// Moves every batch up to the last confirmed one into what is safe.
    fn collect(&mut self) {
        let mut confirmed = 0;
        for (position, (_, receipt)) in self.unsure.iter_mut().enumerate() {
            if let Some(verdict) = receipt.as_mut().and_then(Receipt::try_take) {
                *receipt = None;
                if !verdict.failed {
                    confirmed = position + 1;
                    self.confirms += 1;
                }
            }
        }
        self.unsure.drain(..confirmed).flat_map(|(ops, _)| ops).for_each(|op| self.safe.apply(&op));
    }

    /// Moves a stream's reader on, reads from some other offset, and seeks.
    fn read_stream(&mut self, log: &mut Log, model: &Model) -> Result<(), String> {
        let Some((&scope, stream)) = self.random.choice(&model.streams) else { return Ok(()) };
        let next = self.readers.get(&scope).copied().unwrap_or(0);
        for first in [next, self.random.u64(..=next)] {
            let page =
                log.read_stream(scope, first, self.random.usize(..30_000)).map_err(|it| it.to_string())?;
            let has_more = stream.seek(|mark| mark.offset >= first) != stream.end;
            if !stream.begins_with(first, &page.entries)
                || page.entries.is_empty() && has_more && log.fault().is_none()
            {
                return Err(format!("a read of a stream from {first} was wrong"));
            }
            let archived_end = log.state().streams().get(scope).map_or(0, |it| it.log_start().offset);
            self.replayed += page.entries.iter().filter(|stored| stored.seq < archived_end).count() as u64;
            if !page.entries.is_empty() {
                self.readers
                    .entry(scope)
                    .and_modify(|next| *next = page.next.max(*next))
                    .or_insert(page.next);
            }
        }
        let (point, field) =
            (self.random.choice(&stream.messages).map_or(stream.end, |it| it.0), self.random.usize(..3));
        let read = move |mark: Mark| [mark.offset, mark.time_us, mark.bytes][field];
        let least = read(point) + self.random.u64(..2);
        let found = log.seek(scope, move |mark| read(mark) >= least).map_err(|it| it.to_string())?;
        let expected = stream.seek(|mark| read(mark) >= least);
        let is_right = (found.offset, found.bytes) == (expected.offset, expected.bytes);
        is_right.then_some(()).ok_or_else(|| format!("a seek found {found:?}, and not {expected:?}"))
    }

    fn read(&mut self, log: &mut Log, scope: u64, model: &Model) -> Result<(), String> {
        let first = self.random.u64(..2) * self.random.u64(..20_000);
        let last = if self.random.bool() { u64::MAX } else { first + self.random.u64(..20_000) };
        let (mut found, mut next) = (Vec::new(), Some(first));
        while let Some(from) = next {
            let page =
                log.read(scope, from, last, self.random.usize(..9000)).map_err(|error| error.to_string())?;
            found.extend(page.entries);
            next = page.next;
        }
        model.matches_range(scope, first, last, &found).then_some(()).ok_or("a read was wrong".into())
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

#[test]
fn nothing_confirmed_is_lost_to_a_power_cut() {
    let (mut seed, mut cuts, mut confirms, mut replayed) = (setting("LEVERET_SIM_SEED", 0), 0, 0, 0);
    while cuts < setting("LEVERET_SIM_CUTS", 500) {
        let mut world = World::new(seed);
        world.run().unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        (seed, cuts, confirms) = (seed + 1, cuts + world.cuts, confirms + world.confirms);
        replayed += world.replayed;
    }
    println!(
        "{cuts} power cuts, {confirms} confirmed batches, {replayed} messages read from stream files, none lost"
    );
    assert!(replayed > 0, "no stream was archived");
}

#[test]
fn the_simulation_fails_when_any_one_sync_is_taken_out() {
    let mut sites = BTreeSet::new();
    for seed in 0..10 {
        let mut world = World::new(seed);
        world.run().unwrap();
        sites.extend(world.disk.sync_sites());
    }
    // A frame; a file of housekeeping; three for the manifest; one to create and two to reopen.
    assert_eq!(sites.len(), 8, "{sites:#?}");
    for site in sites {
        let failing = (0..2000).find(|&seed| {
            let mut world = World::new(seed);
            world.disk.skip_sync(site);
            world.run().is_err()
        });
        println!("without the sync at {site}, seed {failing:?} fails");
        assert!(failing.is_some(), "nothing depends on the sync at {site}");
    }
}
