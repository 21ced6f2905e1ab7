//! Applies definitions. They add to what is there, and importing twice changes nothing more.

use futures_util::future::join_all;

use super::Report;
use super::plan::{Change, Plan, Step};
use crate::engine::Core;
use crate::engine::access::Permission;
use crate::engine::topology::{Target, Vhost};
use crate::error::{Error, ErrorKind};
use crate::management::fields;

/// How many steps share a wait for the disk.
const BATCH: usize = 256;
const MAX_QUOTED_FAILURES: usize = 5;
const MAX_LOGGED_SKIPS: usize = 100;

/// Imports `text`, into `only` if that is given. `importer` gets every right in each new virtual host.
///
/// Malformed text changes nothing. A value that the engine refuses fails the import, after all else has
/// been applied. What Leveret lacks, or has already in another form, is only reported.
pub async fn import(
    core: &Core,
    text: &[u8],
    only: Option<&Vhost>,
    importer: Option<&str>,
) -> Result<Report, Error> {
    let json = fields::parse(text)?;
    let Plan { stages, skipped, .. } = Plan::of(core, &json, only)?;
    let (mut report, mut failures): (Report, Vec<String>) = (Report { imported: 0, skipped }, Vec::new());
    for mut steps in stages.into_iter().map(Vec::into_iter) {
        while steps.len() > 0 {
            let batch = steps.by_ref().take(BATCH).map(async |Step { title, vhost, name, change }| {
                (title, apply(core, vhost, name, change, importer).await)
            });
            for (title, outcome) in join_all(batch.collect::<Vec<_>>()).await {
                match outcome.map_err(|error| (error.kind(), error)) {
                    Ok(()) => report.imported += 1,
                    Err((ErrorKind::Conflict | ErrorKind::Locked, error)) => {
                        report.skipped.push(format!("{title}: the one that exists is kept: {error}"));
                    }
                    Err((ErrorKind::Io | ErrorKind::Closed, error)) => return Err(error),
                    Err((_, error)) => failures.push(format!("{title}: {error}")),
                }
            }
        }
    }
    for what in report.skipped.iter().take(MAX_LOGGED_SKIPS) {
        tracing::warn!(?what, "a definition was not honoured");
    }
    tracing::info!(imported = report.imported, skipped = report.skipped.len(), "read definitions");
    if failures.is_empty() {
        return Ok(report);
    }
    let (count, imported) = (failures.len(), report.imported);
    failures.truncate(MAX_QUOTED_FAILURES);
    Err(Error::invalid(format!(
        "{count} of the definitions failed and {imported} were imported: {}",
        failures.join("; ")
    )))
}

async fn apply(
    core: &Core,
    vhost: &str,
    name: &str,
    change: Change<'_>,
    importer: Option<&str>,
) -> Result<(), Error> {
    let vhost = || core.vhosts.get(vhost);
    match change {
        Change::User(tags, secret) => {
            core.access.put_user(name, tags, secret.hashed(&core.access).await?).await.map(drop)
        }
        Change::Vhost(spec) => match (core.vhosts.put(name, spec).await?, importer) {
            ((vhost, true), Some(user)) => {
                core.access.put_permission(&vhost, user, Some(Permission::all())).await.map(drop)
            }
            _ => Ok(()),
        },
        Change::Permission(permission) => {
            core.access.put_permission(&*vhost()?, name, Some(permission)).await.map(drop)
        }
        Change::Policy(policy) => vhost()?.put_policy(policy).await.map(drop),
        Change::Exchange(spec) => vhost()?.declare_exchange(name, spec).await.map(drop),
        Change::Queue(spec) => vhost()?.declare_queue(name, spec, None).await.map(drop),
        Change::Binding { to_queue, destination, key, arguments } => {
            let target =
                if to_queue { Target::Queue(destination, None) } else { Target::Exchange(destination) };
            vhost()?.bind(name, target, key, &arguments).await
        }
    }
}
