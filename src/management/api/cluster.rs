//! The cluster: its members, and changing them.

use axum::http::StatusCode;
use axum::response::IntoResponse;

use crate::engine::events::Event;
use crate::management::call::Call;
use crate::management::clustered::{self, Cluster};
use crate::management::failure::{Failure, Reply, done, ok, stored};
use crate::management::fields::Fields;

fn cluster(call: &Call) -> Result<&Cluster, Failure> {
    let alone = || Failure::new(StatusCode::NOT_FOUND, "not_found", "this broker is not a node of a cluster");
    call.app.cluster.as_deref().ok_or_else(alone)
}

fn record(call: &Call, kind: &'static str, node: &str) {
    call.core().events.record(Event::new(kind).named(node).by(Some(call.actor.clone())));
}

pub async fn get(call: Call) -> Reply {
    ok(&clustered::describe(cluster(&call)?))
}

/// Answers once the node is a learner.
pub async fn add(call: Call) -> Reply {
    let (body, name) = (call.json().await?, call.named("name"));
    let address = Fields::of(&body)?.needed("address")?;
    let is_new = clustered::add(cluster(&call)?, name, address).await?;
    if is_new {
        record(&call, "cluster.node.added", name);
    }
    stored(is_new)
}

pub async fn remove(call: Call) -> Reply {
    cluster(&call)?.remove(call.named("name")).await?;
    record(&call, "cluster.node.removed", call.named("name"));
    done()
}

/// Answers before the handover, which closes every connection.
pub async fn hand_over(call: Call) -> Reply {
    let body = call.json().await?;
    let name = Fields::of(&body)?.needed("name")?;
    cluster(&call)?.hand_over(name)?;
    record(&call, "cluster.handover", name);
    Ok(StatusCode::ACCEPTED.into_response())
}
