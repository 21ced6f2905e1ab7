//! Imports definitions. They add to what is there, and what is there already is not touched.

use std::collections::BTreeMap;
use std::task::Poll;

use futures_util::future::join_all;

use super::apply::apply;
use super::document::{Document, Section};
use super::overwrites::Overwrites;
use super::plan::Planner;
use super::report::{self, note};
use super::scratch::Scratch;
use super::step::{Change, Step, Subject};
use crate::engine::Core;
use crate::engine::access::{GUEST, Role};
use crate::engine::allowance::DECLARATIONS;
use crate::engine::limits::Limit;
use crate::engine::topology::{Policy, Tier, Vhost};
use crate::error::{Error, ErrorKind};
use crate::management::json::{ImportFailure, ImportReport};
use crate::management::raw;

/// The most items, and the most bytes of their text, that share a wait for the disk.
const BATCH_ITEMS: usize = 256;
const BATCH_BYTES: usize = 256 << 10;
/// The most memory that the permissions of one batch may take.
const BATCH_WEIGHT: usize = 4 << 20;

pub struct Import<'a> {
    pub core: &'a Core,
    /// The virtual host that everything goes into.
    pub only: Option<&'a Vhost>,
    /// The user who gets every right in each new virtual host.
    pub importer: Option<&'a str>,
    /// Whether to report and change nothing.
    pub dry_run: bool,
    /// Whether to change nothing unless all can be honoured and no user gains a right.
    pub strict: bool,
}

pub enum Outcome {
    Done(ImportReport),
    Failed(ImportFailure),
}

/// One application of a file, to the real engine or to a scratch one.
struct Pass<'a> {
    import: &'a Import<'a>,
    scratch: Option<&'a Scratch>,
    report: ImportReport,
}

impl Import<'_> {
    /// Malformed text is an error, and changes nothing. A value that the engine refuses fails the import
    /// after all else has been applied. What Leveret lacks, or has in another form, is only reported.
    pub async fn run(&self, text: &[u8]) -> Result<Outcome, Error> {
        let text = raw::decode(text)?;
        let document = Document::read(&text)?;
        let notes = self.check(&document).await?;
        if self.dry_run || self.strict {
            let scratch = Scratch::new().await?;
            let report = ImportReport { dry_run: true, ..notes.clone() };
            let report = Pass { import: self, scratch: Some(&scratch), report }.run(&document).await?;
            let faults = report::quote(&[&report.failed, &report.widened, &report.skipped]);
            if self.strict && !faults.is_empty() {
                let reason = format!("the import is strict, so nothing was changed: {faults}");
                return Ok(Outcome::Failed(ImportFailure {
                    error: "strict_import_refused".into(),
                    reason,
                    report,
                }));
            } else if self.dry_run {
                return Ok(outcome_of(report));
            }
        }
        let report = Pass { import: self, scratch: None, report: notes }.run(&document).await?;
        // What was found unchanged may have been declared by somebody who still waits for the disk.
        self.core.services.sync().await?;
        report::log(&report);
        Ok(outcome_of(report))
    }

    /// Reads every item, and returns what would be skipped or widened.
    async fn check(&self, document: &Document<'_>) -> Result<ImportReport, Error> {
        let mut planner = Planner::new(self.core, document, self.only)?;
        planner.home()?;
        let (mut policy_bytes, mut overwrites) = (0, Overwrites::new(self.core));
        for section in Section::ALL {
            if planner.enter(section) {
                for (index, item) in document.items(section).enumerate() {
                    let steps = planner.plan(section, index, item)?;
                    let weight = weight_of(&steps);
                    if self.dry_run {
                        steps.into_iter().for_each(|step| overwrites.add(step));
                    }
                    // The policies are applied in one batch, so there must be room for all of them.
                    if matches!(section, Section::Parameters | Section::Policies) && weight > 0 {
                        policy_bytes += weight as isize;
                        DECLARATIONS.check_after(policy_bytes)?;
                    }
                    if index % BATCH_ITEMS == 0 {
                        yield_now().await;
                    }
                }
            }
        }
        Ok(ImportReport { overwritten: overwrites.finish(yield_now).await?, ..planner.notes })
    }
}

impl Pass<'_> {
    fn core(&self) -> &Core {
        self.scratch.map_or(self.import.core, Scratch::core)
    }

    async fn run(mut self, document: &Document<'_>) -> Result<ImportReport, Error> {
        let mut planner = Planner::new(self.import.core, document, self.import.only)?;
        self.apply_all(Vec::from_iter(planner.home()?)).await?;
        let mut postponed: Vec<(Section, Step)> = Vec::new();
        for section in Section::ALL {
            if !planner.enter(section) {
                continue;
            }
            let (mut batch, mut batch_bytes, mut batch_weight) = (Vec::new(), 0, 0);
            for (index, item) in document.items(section).enumerate() {
                let mut steps = planner.plan(section, index, item)?;
                // A file that mentions `guest` wants that user, even if it changes nothing about it.
                if section.is_of_a_user() && steps.iter().any(|step| step.subject.name == GUEST) {
                    self.core().access.keep_guest();
                }
                let later = steps.extract_if(.., |step| self.waits_for(step).is_some());
                postponed.extend(later.filter_map(|step| Some((self.waits_for(&step)?, step))));
                batch_weight += weight_of(&steps);
                batch.extend(steps);
                batch_bytes += item.as_str().len();
                let is_full =
                    batch.len() >= BATCH_ITEMS || batch_bytes >= BATCH_BYTES || batch_weight >= BATCH_WEIGHT;
                if is_full && section != Section::Policies {
                    self.apply_all(std::mem::take(&mut batch)).await?;
                    (batch_bytes, batch_weight) = (0, 0);
                }
            }
            let mut due =
                Vec::from_iter(postponed.extract_if(.., |(last, _)| *last == section).map(|(_, step)| step));
            if section == Section::Policies {
                batch.append(&mut due);
            }
            self.apply_all(batch).await?;
            self.apply_all(due).await?;
        }
        Ok(self.report)
    }

    /// The section whose end `step` has to wait for, if it cannot be applied in its place.
    fn waits_for(&self, Step { subject, change }: &Step) -> Option<Section> {
        let core = self.import.core;
        match change {
            // An administrator can step down only once the file's other users are there.
            Change::User { .. } => core
                .access
                .user(&subject.name)
                .is_ok_and(|it| it.has_role(Role::Administrator))
                .then_some(Section::Users),
            Change::Policy(Tier::Operator, _) => Some(Section::Policies),
            // The file may be of a virtual host that had more queues than its limit allows.
            Change::Limits(limits) => {
                let own = core.vhosts.get(subject.vhost()).map(|vhost| vhost.limits()).unwrap_or_default();
                own.updated(*limits)
                    .looser_than(own)
                    .all(|limit| limit != Limit::Queues)
                    .then_some(Section::Queues)
            }
            _ => None,
        }
    }

    async fn apply_all(&mut self, steps: Vec<Step>) -> Result<(), Error> {
        let mut policies: BTreeMap<String, Vec<(Tier, Policy)>> = BTreeMap::new();
        let mut others = Vec::new();
        for step in steps {
            if let Some(scratch) = self.scratch.filter(|_| !matches!(step.change, Change::Nothing))
                && let Err(error) = scratch.prepare(self.import.core, &step).await
            {
                self.count(&step.subject, Err(error))?;
            } else if let Change::Policy(tier, policy) = step.change {
                policies.entry(step.subject.vhost().into()).or_default().push((tier, policy));
            } else {
                others.push(step);
            }
        }
        // A virtual host's policies take effect together. If they cannot, its queues must not be made.
        for (vhost, policies) in policies {
            self.report.imported += policies.len() as u64;
            self.core().vhosts.get(&vhost)?.put_policies(policies).await?;
        }
        let (core, importer) = (self.core(), self.import.importer.filter(|_| self.scratch.is_none()));
        let applying: Vec<_> = others.into_iter().map(|step| apply_step(core, step, importer)).collect();
        for (subject, outcome) in join_all(applying).await {
            self.count(&subject, outcome)?;
        }
        yield_now().await;
        Ok(())
    }

    /// Fails only if the engine can take no more.
    fn count(&mut self, subject: &Subject, has_changed: Result<bool, Error>) -> Result<(), Error> {
        let report = &mut self.report;
        match has_changed.map_err(|error| (error.kind(), error)) {
            Ok(has_changed) => {
                report.imported += 1;
                report.unchanged += u64::from(!has_changed);
            }
            Err((ErrorKind::Conflict | ErrorKind::Locked, error)) => {
                note(&mut report.skipped, format!("{subject}: the one that exists is kept: {error}"));
            }
            Err((ErrorKind::Io | ErrorKind::Closed, error)) => return Err(error),
            Err((_, error)) => note(&mut report.failed, format!("{subject}: {error}")),
        }
        Ok(())
    }
}

fn weight_of(steps: &[Step]) -> usize {
    steps.iter().map(|step| step.change.weight()).sum()
}

async fn apply_step(core: &Core, step: Step, importer: Option<&str>) -> (Subject, Result<bool, Error>) {
    let outcome = apply(core, &step.subject, step.change, importer).await;
    (step.subject, outcome)
}

fn outcome_of(report: ImportReport) -> Outcome {
    if report.failed.is_empty() {
        return Outcome::Done(report);
    }
    let [failed, were] = if report.dry_run { ["would fail", "would be"] } else { ["failed", "were"] };
    let (count, imported, quoted) = (report.failed.len(), report.imported, report::quote(&[&report.failed]));
    let reason = format!("{count} of the definitions {failed} and {imported} {were} imported: {quoted}");
    Outcome::Failed(ImportFailure { error: "bad_request".into(), reason, report })
}

/// Lets the thread's other tasks run, on any executor.
async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
