//! Virtual hosts.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::access::Permission;
use crate::engine::limits::{Limit, Limits};
use crate::engine::topology::Vhost;
use crate::management::app::App;
use crate::management::call::Call;
use crate::management::counts::RatedCounts;
use crate::management::definitions::{read, unsupported, write};
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item};
use crate::management::ranges::Ranges;
use crate::management::rates::Subject;
use crate::management::stats::{self, VhostSummary};

impl Item for Arc<Vhost> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.name))
    }
}

impl Item for VhostSummary<RatedCounts> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.vhost.name))
    }
}

pub async fn list(call: Call) -> Reply {
    if call.query_flag("disable_stats")? {
        return listing::list(&call, || call.vhosts(), |vhost| write::vhost(vhost)).await;
    }
    let ranges = Ranges::of(&call).await?;
    let summaries = stats::summarise_with_rates(&call.app, &call.vhosts()?).await?;
    listing::list(&call, || Ok(summaries.clone()), |summary| describe(&call.app, &ranges, summary)).await
}

pub async fn get(call: Call) -> Reply {
    if call.query_flag("disable_stats")? {
        return listing::one(&call, write::vhost(&*call.vhost()?)).await;
    }
    let ranges = Ranges::of(&call).await?;
    let summary = stats::summarise_with_rates(&call.app, &call.vhosts()?).await?.pop().or_missing()?;
    listing::one(&call, describe(&call.app, &ranges, &summary)).await
}

/// Whoever makes a virtual host gets every right in it.
pub async fn put(call: Call) -> Reply {
    let (name, body) = (call.named("vhost"), call.json().await?);
    let fields = Fields::of(&body)?;
    if let Some(reason) = unsupported::of_vhost(fields)?.first() {
        return Err(Failure::bad_request(*reason));
    }
    let limits = read::limits(fields, "limits", Limit::OF_VHOST)?;
    let current = call.core().vhosts.get(name).ok();
    let spec = read::vhost(fields, &current.map(|vhost| vhost.spec()).unwrap_or_default())?;
    let (vhost, is_new) = call.core().vhosts.put(name, spec).await?;
    if limits != Limits::default() {
        vhost.edit_limits(|own| own.updated(limits)).await?;
    }
    if let Some(user) = call.stored_user().filter(|_| is_new) {
        call.core().access.put_permission(&vhost, user, Some(Permission::all())).await?;
    }
    stored(is_new)
}

pub async fn delete(call: Call) -> Reply {
    call.core().delete_vhost(call.named("vhost")).await.or_missing()?;
    done()
}

fn describe(app: &App, ranges: &Ranges<'_>, summary: &VhostSummary<RatedCounts>) -> json::Vhost {
    let (depths, message_stats) = ranges.of_totals(&[Subject::Vhost(summary.vhost.id)], &summary.counts);
    json::Vhost {
        definition: write::vhost(&summary.vhost),
        tracing: false,
        protected_from_deletion: false,
        cluster_state: app.replicas().online.into_iter().map(|node| (node, "running".into())).collect(),
        queues: summary.queues,
        message_stats,
        depths,
    }
}
