//! Virtual hosts.

use serde_json::{Value as Json, json};

use crate::engine::access::Permission;
use crate::management::call::Call;
use crate::management::definitions::{read, unsupported, write};
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::{Fields, merged};
use crate::management::listing;
use crate::management::rates::with_details;
use crate::management::stats::{self, VhostSummary};

pub async fn list(call: Call) -> Reply {
    listing::list(&call, describe_all(&call).await?)
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, describe_all(&call).await?.pop().or_missing()?)
}

/// Whoever makes a virtual host gets every right in it.
pub async fn put(call: Call) -> Reply {
    let (name, body) = (call.named("vhost"), call.json().await?);
    let fields = Fields::of(&body)?;
    if let Some(lack) = unsupported::of_vhost(fields)?.first() {
        return Err(Failure::bad_request(*lack));
    }
    let current = call.core().vhosts.get(name).ok();
    let spec = read::vhost(fields, &current.map(|vhost| vhost.spec()).unwrap_or_default())?;
    let (vhost, is_new) = call.core().vhosts.put(name, spec).await?;
    if is_new {
        call.core().access.put_permission(&vhost, &call.user.name, Some(Permission::all())).await?;
    }
    stored(is_new)
}

pub async fn delete(call: Call) -> Reply {
    call.core().vhosts.delete(call.named("vhost")).await.or_missing()?;
    done()
}

async fn describe_all(call: &Call) -> Result<Vec<Json>, Failure> {
    let describe = |VhostSummary { vhost, counts, queues, .. }: &VhostSummary| {
        let state = json!({
            "tracing": false,
            "protected_from_deletion": false,
            "cluster_state": { &call.app.node: "running" },
            "queues": queues.len(),
            "message_stats": counts.of_many(),
        });
        merged(merged(write::vhost(vhost), state), with_details(counts.depths()))
    };
    if call.query_flag("disable_stats")? {
        return Ok(call.vhosts()?.iter().map(|vhost| write::vhost(vhost)).collect());
    }
    Ok(stats::summarise_with_rates(&call.app, &call.vhosts()?).await.iter().map(describe).collect())
}
