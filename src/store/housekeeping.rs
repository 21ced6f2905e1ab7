//! Starts segments, hands out the slow [`Job`]s one at a time, and takes in what comes of them.
//!
//! Files leave the manifest only while the writer's buffer is empty, so that the state in memory is the state
//! on disk: a message is never given up on the strength of a removal that a power cut could undo.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::archive::{self, Run};
use super::checkpoint::{Checkpoint, CheckpointJob};
use super::folder::Failure;
use super::job::{Cancel, Job, Outcome};
use super::log::Log;
use super::manifest::{FORMAT, FileId, FileKind, ListedFile};
use super::planner::{self, Planner};
use super::writer::Fault;
use crate::error::{Error, ErrorKind};

/// The longest pause after jobs have failed, in polls.
const MAX_PAUSE_POLLS: u32 = 32;
/// A file that cannot be read this many times in a row, over about half a minute, counts as damaged.
const MAX_READ_FAILURES: u32 = 8;

/// What keeps a log short and its files in order.
#[derive(Default)]
pub(super) struct Housekeeper {
    planner: Planner,
    /// Something has changed that may call for a job.
    should_plan: bool,
    is_job_out: bool,
    /// A checkpoint that waits for the writer's buffer to be empty.
    finished: Option<Box<Checkpoint>>,
    /// A job found no room, and there was none to give it. Nothing is copied until all other work is done.
    is_compaction_paused: bool,
    /// Work has found no room, and the last of the reserve would pay for it.
    needs_last_reserve: bool,
    /// Some extents outside the journal have no rows yet.
    lacks_rows: bool,
    /// The files that the start has not checked. At most one is checked for each poll.
    unverified: VecDeque<(ListedFile, FileKind)>,
    may_verify: bool,
    /// Changing the manifest has failed, and waits for the next poll.
    is_manifest_paused: bool,
    /// How many jobs have failed in a row, and for how many more polls none is started.
    failures: u32,
    pause_polls: u32,
    /// How many of the latest failures in a row were reads.
    read_failures: u32,
    /// The failure that was logged last, so that a lasting one is logged once.
    logged: Option<String>,
}

impl Housekeeper {
    /// Takes charge of a log that was just opened, and brings one of an older format up to date. If that
    /// cannot be done now, as on a full disk, it is done later.
    pub(super) fn start(log: &mut Log) -> Housekeeper {
        let (state, manifest) = (log.state(), log.manifest());
        let lacks_rows = (state.index().extents()).any(|(scope, extent)| {
            manifest.is_checkpointed(extent.segment()) && state.lacks_rows(scope, extent)
        });
        let mut housekeeper =
            Housekeeper { lacks_rows, unverified: log.take_unverified().into(), ..Housekeeper::default() };
        if log.manifest().format < FORMAT {
            tracing::info!("migrating the store from format {} to {FORMAT}", log.manifest().format);
            housekeeper.should_plan = true;
            while housekeeper.finished.is_none() && housekeeper.run_inline(log, false) {}
            if let Err(failure) = housekeeper.install_finished(log) {
                housekeeper.is_manifest_paused = housekeeper.report(log, failure);
            }
        }
        housekeeper
    }

    /// Does the quick work that is due, and returns the next slow job unless one is out. When `is_idle`, more
    /// garbage is collected.
    pub(super) fn next_job(&mut self, log: &mut Log, is_idle: bool) -> Option<Job> {
        let mut job = None;
        if log.fault().is_none() && log.buffered_bytes() == 0 && !self.is_manifest_paused {
            let stepped = match self.needs_last_reserve && !self.is_job_out {
                true => self.reclaim_inline(log).map(|()| None),
                false => self.step(log, is_idle || log.space().is_low()),
            };
            match stepped {
                Ok(next) => job = next,
                Err(failure) => self.is_manifest_paused = self.report(log, failure),
            }
        }
        let job = job.or_else(|| if self.is_job_out { None } else { log.take_deletions() });
        self.is_job_out |= job.is_some();
        job
    }

    /// Takes in what came of the job that was out.
    pub(super) fn finish(&mut self, log: &mut Log, outcome: Outcome) {
        (self.is_job_out, self.should_plan) = (false, true);
        let result = match outcome {
            Outcome::Deleted => return log.refresh_space(),
            Outcome::Checkpoint(result) => result.map(|checkpoint| self.finished = Some(checkpoint)),
            Outcome::Measured(result) => result.map(|found| {
                self.planner.note_measured(found.segment, found.messages, found.borrowed_bytes);
                log.note_measured(&found.extents);
            }),
            Outcome::Verified(result) => result.map(|()| self.note_verified()),
        };
        self.read_failures =
            if let Err(Failure::Unreadable(_)) = result { self.read_failures + 1 } else { 0 };
        match result {
            Ok(()) => self.failures = 0,
            Err(Failure::Unreadable(error)) if self.read_failures >= MAX_READ_FAILURES => {
                log.stop(Error::new(ErrorKind::Damaged, error.to_string()));
            }
            Err(failure) => {
                if self.report(log, failure) {
                    self.pause_polls = 1 << self.failures.min(MAX_PAUSE_POLLS.ilog2());
                    self.failures = self.failures.saturating_add(1);
                }
            }
        }
    }

    /// Does what is worth doing as the store closes, once no job is out.
    pub(super) fn close(mut self, log: &mut Log) {
        log.flush();
        if let Some(checkpoint) = self.finished.take_if(|_| log.fault().is_none())
            && let Err(failure) = log.install_checkpoint(*checkpoint, None)
        {
            self.report(log, failure);
        }
        if log.fault().is_some() {
            log.release_reserve();
            self.poll(log);
        }
    }

    /// Runs the next job on this thread. Returns whether there was one.
    pub(super) fn run_inline(&mut self, log: &mut Log, is_idle: bool) -> bool {
        let Some(job) = self.next_job(log, is_idle) else { return false };
        self.finish(log, job.run(&Cancel::default()));
        true
    }

    /// To be called a few times a second while the store is in use, and while [`needs_poll`] says so.
    ///
    /// [`needs_poll`]: Housekeeper::needs_poll
    pub(super) fn poll(&mut self, log: &mut Log) {
        (self.should_plan, self.may_verify, self.is_manifest_paused) = (true, true, false);
        self.pause_polls = self.pause_polls.saturating_sub(1);
        self.planner.poll(log);
        log.release_unused_bodies();
        log.retry_write();
        if matches!(log.fault(), Some(Fault::Stalled(_))) && !self.is_job_out {
            self.recover_from_full_disk(log);
        }
        log.refresh_space();
    }

    /// Has the next call of [`next_job`](Housekeeper::next_job) look for work.
    pub(super) fn wake(&mut self) {
        self.should_plan = true;
    }

    pub(super) fn needs_poll(&self, log: &Log) -> bool {
        let has_work = self.is_manifest_paused
            || self.pause_polls > 0
            || !self.unverified.is_empty()
            || self.planner.needs_poll()
            || log.has_files_to_delete();
        has_work && log.fault().is_none()
    }

    /// Whether the writer's buffer should be flushed, so that a checkpoint can be installed.
    pub(super) fn needs_flush(&self) -> bool {
        self.finished.is_some() && !self.is_manifest_paused
    }

    fn install_finished(&mut self, log: &mut Log) -> Result<(), Failure> {
        let Some(checkpoint) = self.finished.take() else { return Ok(()) };
        self.lacks_rows |= checkpoint.lacks_rows();
        log.install_checkpoint(*checkpoint, None)
    }

    fn step(&mut self, log: &mut Log, eager: bool) -> Result<Option<Job>, Failure> {
        self.install_finished(log)?;
        let is_full = log.active().bytes >= log.sizes().segment_bytes;
        let has_many_changes = planner::has_many_changes(log);
        if !(is_full || has_many_changes || self.should_plan) {
            return Ok(None);
        }
        if self.should_plan {
            log.drop_dead_files()?;
        }
        let mut job = None;
        // Deleting comes first: it frees room, and the names of an abandoned job's files are used again.
        if !self.is_job_out && self.pause_polls == 0 && !log.can_delete() {
            job = self.plan(log, eager, has_many_changes || planner::is_journal_long(log))?;
        }
        if log.active().bytes >= log.sizes().segment_bytes {
            log.roll(false)?;
        }
        self.should_plan = false;
        Ok(job)
    }

    fn plan(&mut self, log: &mut Log, eager: bool, is_checkpoint_due: bool) -> Result<Option<Job>, Failure> {
        self.lacks_rows |= log.take_has_new_headers();
        let is_migrating = log.manifest().format < FORMAT;
        // Rows can wait: a migration holds up the start, and a low store needs its room.
        let row_budget_bytes =
            if is_migrating || log.space().is_low() { 0 } else { planner::work_budget_bytes(log) };
        let may_copy = !(is_migrating || self.is_compaction_paused);
        let reclaim = self.planner.reclaim(log, eager, may_copy);
        let is_due = is_checkpoint_due
            || is_migrating
            || self.lacks_rows && row_budget_bytes > 0
            || reclaim.is_worthwhile;
        let archives = match may_copy && !log.space().is_low() && (is_due || archive::is_due(log, eager)) {
            true => archive::plan(log, planner::work_budget_bytes(log), planner::spare_bytes(log) / 4),
            false => Vec::new(),
        };
        if is_due || !archives.is_empty() {
            let id = log.roll_for_checkpoint()?;
            self.lacks_rows = false;
            return Ok(Some(Job::Checkpoint(Box::new(checkpoint_job(
                log,
                id,
                (archives, reclaim.compactions),
                row_budget_bytes,
            )))));
        }
        if let Some(segment) = self.planner.segment_to_measure(log, eager) {
            return Ok(Some(Job::Measure(Box::new(log.snapshot()), segment)));
        }
        self.is_compaction_paused = false;
        while self.unverified.pop_front_if(|(file, kind)| !log.manifest().lists(file.id, *kind)).is_some() {}
        let next = self.unverified.front().filter(|_| std::mem::take(&mut self.may_verify));
        Ok(next.map(|&(file, kind)| Job::Verify(log.lease(), file, kind)))
    }

    fn note_verified(&mut self) {
        self.unverified.pop_front();
        if self.unverified.is_empty() {
            tracing::info!("the store has checked its older files, and found no damage");
        }
    }

    /// Runs jobs on this thread until the reserve can be taken again, and gives them the last of it if they need it.
    /// No frame is written meanwhile, as one could take that room. The buffer must be empty.
    fn reclaim_inline(&mut self, log: &mut Log) -> Result<(), Failure> {
        loop {
            self.install_finished(log)?;
            log.delete_now();
            let needs_reserve = std::mem::take(&mut self.needs_last_reserve);
            if log.fault().is_some() || log.space().can_fill_reserve() {
                break;
            }
            if needs_reserve {
                if !self.planner.is_worth_the_reserve(log, planner::checkpoint_cost(log, 0)) {
                    break;
                }
                log.release_reserve();
            }
            self.should_plan = true;
            match self.step(log, true)? {
                Some(job) => self.finish(log, job.run(&Cancel::default())),
                None if log.can_delete() => {}
                None => break,
            }
        }
        self.should_plan = true;
        log.refresh_space();
        Ok(())
    }

    /// For a stalled store, whose estimates may hide the garbage that is worth the reserve. The active segment
    /// cannot be measured while some of its messages are only in the buffer.
    fn measure_inline(&mut self, log: &mut Log, is_buffer_needed: bool) {
        if let Some(segment) = self.planner.segment_to_measure(log, true)
            && self.pause_polls == 0
            && !(is_buffer_needed && segment == log.active().id)
        {
            let outcome = Job::Measure(Box::new(log.snapshot()), segment).run(&Cancel::default());
            self.finish(log, outcome);
        }
    }

    /// The way out of a full disk: a checkpoint frees the segments that were drained meanwhile. Nothing is
    /// being confirmed, so it is written on this thread.
    ///
    /// It says all that the buffer does in less room, so the buffer is written first only if it holds a
    /// live message. The last of the reserve is spent only if enough comes back to take it again.
    fn recover_from_full_disk(&mut self, log: &mut Log) {
        if let Some(outdated) = self.finished.take() {
            log.delete_later(outdated.file_names());
        }
        log.delete_now();
        let is_buffer_needed = log.has_buffered_messages();
        let buffered_bytes = if is_buffer_needed { log.buffered_bytes() as u64 } else { 0 };
        if log.space().free_bytes() < planner::checkpoint_cost(log, buffered_bytes)
            && let Err(failure) = log.measure_entries()
        {
            self.report(log, failure);
            return;
        }
        let cost = planner::checkpoint_cost(log, buffered_bytes);
        if std::mem::take(&mut self.needs_last_reserve) || log.space().free_bytes() < cost {
            if !self.planner.is_worth_the_reserve(log, cost) {
                return self.measure_inline(log, is_buffer_needed);
            }
            log.release_reserve();
        }
        if is_buffer_needed && !log.write_stalled_buffer() {
            return;
        }
        let installed = log.active().id.next_number().map_err(Failure::from).and_then(|id| {
            let checkpoint = checkpoint_job(log, id, Default::default(), 0).run(&Cancel::default())?;
            self.lacks_rows |= checkpoint.lacks_rows();
            log.install_checkpoint(checkpoint, Some(id.next_number()?))?;
            self.reclaim_inline(log)
        });
        if let Err(failure) = installed {
            self.report(log, failure);
        }
        log.delete_now();
    }

    /// Acts on a failure. Returns whether trying again at once would be useless.
    fn report(&mut self, log: &mut Log, failure: Failure) -> bool {
        self.should_plan = true;
        match failure {
            Failure::Full(error) => {
                tracing::debug!("housekeeping needs room: {error}");
                log.measure_space();
                let has_more_room = log.release_reserve_for_frames() || {
                    self.needs_last_reserve = log.space().has_reserve()
                        && self.planner.is_worth_the_reserve(log, planner::checkpoint_cost(log, 0));
                    self.needs_last_reserve
                };
                self.is_compaction_paused = !has_more_room;
                return !has_more_room;
            }
            Failure::Transient(error) | Failure::Unreadable(error) => self.log_once(&error),
            Failure::Fatal(error) => log.stop(error),
        }
        true
    }

    fn log_once(&mut self, error: &Error) {
        if error.kind() != ErrorKind::Closed && self.logged.replace(error.to_string()) != self.logged {
            tracing::warn!("the store will try its housekeeping again: {error}");
        }
    }
}

fn checkpoint_job(
    log: &mut Log,
    id: FileId,
    (archives, compactions): (Vec<Run>, Vec<RangeInclusive<FileId>>),
    row_budget_bytes: u64,
) -> CheckpointJob {
    let (frame_bytes, block_bytes) = (log.sizes().frame_bytes / 2, log.sizes().frame_bytes / 16);
    CheckpointJob {
        snapshot: log.snapshot(),
        id,
        compactions,
        archives,
        block_bytes,
        row_budget_bytes,
        frame_bytes,
    }
}
