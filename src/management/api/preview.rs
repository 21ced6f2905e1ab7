//! What a change would do, for a client to show before it makes the change.

use serde_json::Value as Json;
use tokio::task::coop::consume_budget;

use crate::engine::topology::{Dialect, Policy, Tier, ignored_exchange_arguments};
use crate::error::Error;
use crate::management::call::Call;
use crate::management::definitions::read;
use crate::management::failure::{Reply, ok};
use crate::management::fields::Fields;
use crate::management::{json, reach};

/// The body is that of a `PUT`, with the queue's `name`.
pub async fn queue(call: Call) -> Reply {
    let (vhost, body) = (call.own_vhost()?, call.json().await?);
    let fields = Fields::of(&body)?;
    let ignored_arguments = vhost.preview_queue(fields.needed("name")?, &read::queue(fields, false)?)?;
    ok(&json::DeclarationPreview { ignored_arguments })
}

/// The body is that of a `PUT`.
pub async fn exchange(call: Call) -> Reply {
    call.own_vhost()?;
    let spec = read::exchange(Fields::of(&call.json().await?)?, false)?;
    ok(&json::DeclarationPreview { ignored_arguments: ignored_exchange_arguments(&spec) })
}

/// The body is that of a `PUT` with the policy's `name`, or the `name` with `"delete": true`.
pub async fn policy(call: Call) -> Reply {
    policy_in(Tier::Ordinary, call).await
}

pub async fn operator_policy(call: Call) -> Reply {
    policy_in(Tier::Operator, call).await
}

async fn policy_in(tier: Tier, call: Call) -> Reply {
    let vhost = call.managed_vhost()?;
    let (set, deleted) = read_change(&call.json().await?)?;
    let (set, deleted) = (set.map(|policy| (tier, policy)), deleted.map(|name| (tier, name)));
    ok(&reach::of_policies(&vhost, set.as_slice(), deleted.as_slice(), consume_budget).await?)
}

/// The policy to set, or the name of the one to delete.
fn read_change(body: &Json) -> Result<(Option<Policy>, Option<String>), Error> {
    let fields = Fields::of(body)?;
    let name = fields.needed("name")?;
    if fields.flag("delete")? == Some(true) {
        return Ok((None, Some(name.into())));
    }
    let policy = read::policy(name, fields, Dialect::Leveret)?;
    policy.check_keys().map(|()| (Some(policy), None))
}
