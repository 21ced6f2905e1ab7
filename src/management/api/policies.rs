//! Policies and operator policies.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::topology::{Dialect, Policy, Tier, Vhost};
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::listing::{self, Item};

/// A policy with the name of its virtual host.
struct Row(Arc<str>, Arc<Policy>);

impl Item for Row {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.1.name.as_str().into())
    }
}

pub async fn list(call: Call) -> Reply {
    let rows_of = |vhost: &Arc<Vhost>| {
        let mut rows: Vec<Row> =
            vhost.policies(tier(&call)).into_iter().map(|it| Row(Arc::clone(&vhost.name), it)).collect();
        rows.sort_by(|one, other| one.1.name.cmp(&other.1.name));
        rows
    };
    let gather = || Ok(call.vhosts()?.iter().flat_map(rows_of).collect());
    listing::list(&call, gather, |Row(vhost, policy)| write::policy(Some(vhost), policy)).await
}

pub async fn get(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let policy =
        vhost.policies(tier(&call)).into_iter().find(|it| it.name == call.named("policy")).or_missing()?;
    listing::one(&call, write::policy(Some(&vhost.name), &policy)).await
}

pub async fn put(call: Call) -> Reply {
    let vhost = call.managed_vhost()?;
    let policy = read::policy(call.named("policy"), Fields::of(&call.json().await?)?, Dialect::Leveret)?;
    stored(vhost.put_policy(tier(&call), policy).await?)
}

pub async fn delete(call: Call) -> Reply {
    call.managed_vhost()?.delete_policy(tier(&call), call.named("policy")).await.or_missing()?;
    done()
}

fn tier(call: &Call) -> Tier {
    if call.uri.path().starts_with("/api/operator-policies") { Tier::Operator } else { Tier::Ordinary }
}
