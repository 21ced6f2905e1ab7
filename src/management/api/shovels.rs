//! Shovels: saving one, and what they are doing.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::access::Role;
use crate::engine::parameters::Parameter;
use crate::engine::topology::Vhost;
use crate::management::call::Call;
use crate::management::definitions::shovel;
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item};
use crate::shovel::{Definition, Shovels, State};

const PROTOCOL: &str = "amqp091";

impl Item for Arc<Parameter> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.name.as_str().into())
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || all(&call), |parameter| status(&call, parameter)).await
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, status(&call, &*named(&call, &*call.vhost()?)?)).await
}

/// Saves the shovel that the path names, as `body` defines it.
pub(super) async fn put(call: &Call, vhost: &Arc<Vhost>, body: Fields<'_>) -> Reply {
    let author = author(call);
    let (value, definition) = shovel::read(body, author.as_deref())?;
    if author.is_some() {
        definition.check_local_rights(call.core(), &call.user)?;
    }
    stored(call.core().parameters.put(vhost, call.named("name"), value, author.as_deref()).await?)
}

/// The author of the shovels that the user saves. `None` for an administrator. The holder of a token must not pass
/// for the stored user of the same name.
pub(super) fn author(call: &Call) -> Option<String> {
    let name = || call.stored_user().map_or_else(|| format!("{} (token)", call.user.name), String::from);
    (!call.user.has_role(Role::Administrator)).then(name)
}

pub async fn delete(call: Call) -> Reply {
    call.core().parameters.delete(&named(&call, &*call.managed_vhost()?)?).await.or_missing()?;
    done()
}

pub async fn restart(call: Call) -> Reply {
    Shovels::restart(call.core(), &*named(&call, &*call.managed_vhost()?)?).await;
    done()
}

/// Whether the user may know of shovels: they name other hosts and virtual hosts.
fn shows_shovels(call: &Call) -> bool {
    call.user.has_role(Role::Policymaker) || call.user.has_role(Role::Monitoring)
}

fn all(call: &Call) -> Result<Vec<Arc<Parameter>>, Failure> {
    let vhosts = call.vhosts()?.into_iter().filter(|_| shows_shovels(call));
    Ok(vhosts.flat_map(|vhost| call.core().parameters.of(&vhost)).collect())
}

fn named(call: &Call, vhost: &Vhost) -> Result<Arc<Parameter>, Failure> {
    call.core()
        .parameters
        .get(&(vhost.id, call.named("name").into()))
        .filter(|_| shows_shovels(call))
        .or_missing()
}

fn status(call: &Call, parameter: &Parameter) -> json::Shovel {
    let status = Shovels::status(call.core(), parameter);
    let (state, blocked_status) = match status.state {
        State::Starting => ("starting", None),
        State::Running => ("running", Some("running")),
        State::Blocked => ("running", Some("blocked")),
        State::Down => ("terminated", None),
    };
    let since = status.since.map(|since| humantime::format_rfc3339_seconds(since).to_string());
    json::Shovel {
        node: call.app.node.clone(),
        vhost: parameter.vhost.name.to_string(),
        name: parameter.name.clone(),
        kind: "dynamic".into(),
        state: state.into(),
        blocked_status: blocked_status.map(String::from),
        reason: status.reason,
        timestamp: since.map(|text| text.replace('T', " ").replace('Z', "")),
        ends: Definition::read(&parameter.value).map(|it| ends(&it, status.uri_indexes)).unwrap_or_default(),
        forwarded: status.forwarded,
        unroutable: status.unroutable,
        pending: status.pending,
        remaining: status.remaining.map_or("unlimited".into(), Into::into),
        failures: status.failures,
    }
}

fn ends(definition: &Definition, uri_indexes: [usize; 2]) -> json::ShovelEnds {
    let uri =
        |end: usize| definition.uris[end].get(uri_indexes[end]).map(|url| url.shown()).unwrap_or_default();
    let name = |key: &str| definition.ends().find(|(own, _)| *own == key).map(|(_, name)| name.into());
    json::ShovelEnds {
        src_protocol: PROTOCOL.into(),
        src_uri: uri(0),
        src_queue: name("src-queue"),
        src_exchange: name("src-exchange"),
        src_exchange_key: name("src-exchange-key"),
        dest_protocol: PROTOCOL.into(),
        dest_uri: uri(1),
        dest_queue: name("dest-queue"),
        dest_exchange: name("dest-exchange"),
        dest_exchange_key: name("dest-exchange-key"),
    }
}
