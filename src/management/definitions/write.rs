//! One object of each sort, as JSON.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use crate::engine::access::{Algorithm, Password, Right, User};
use crate::engine::topology::{Binding, Declared, Destination, Exchange, Policy, Vhost};
use crate::management::fields::{from_table, merged};

pub fn user(user: &User) -> Json {
    let password = user.password.as_ref();
    json!({
        "name": &*user.name,
        "password_hash": BASE64_STANDARD.encode(password.map(Password::hash).unwrap_or_default()),
        "hashing_algorithm": password.map_or(Algorithm::Sha256, Password::algorithm).as_str(),
        "tags": user.tags,
        "limits": {},
    })
}

/// What each of `users` may do in each of `vhosts`.
pub fn permissions(users: &[Arc<User>], vhosts: &[Arc<Vhost>]) -> Vec<Json> {
    let describe = |user: &User, vhost: &Vhost| {
        let [configure, write, read] =
            user.permission(vhost).map(|it| Right::ALL.map(|right| it.pattern(right)))?;
        Some(
            json!({ "user": &*user.name, "vhost": &*vhost.name, "configure": configure, "write": write, "read": read }),
        )
    };
    vhosts.iter().flat_map(|vhost| users.iter().filter_map(|user| describe(user, vhost))).collect()
}

pub fn vhost(vhost: &Vhost) -> Json {
    let spec = vhost.spec();
    let metadata = json!({
        "description": spec.description, "tags": spec.tags, "default_queue_type": queue_type(spec.quorum_by_default),
    });
    merged(merged(json!({ "name": &*vhost.name }), metadata.clone()), json!({ "metadata": metadata }))
}

/// The policies of `vhost`, by name.
pub fn policies(vhost: &Vhost) -> Vec<Json> {
    let mut policies = vhost.policies();
    policies.sort_by(|one, other| one.name.cmp(&other.name));
    let describe = |policy: &Arc<Policy>| {
        json!({
            "vhost": &*vhost.name,
            "name": policy.name,
            "pattern": policy.pattern.as_str(),
            "apply-to": policy.apply_to.as_str(),
            "definition": from_table(&policy.definition),
            "priority": policy.priority,
        })
    };
    policies.iter().map(describe).collect()
}

pub fn queue_type(is_quorum: bool) -> &'static str {
    if is_quorum { "quorum" } else { "classic" }
}

/// With the type, so that the queue does not take another default elsewhere.
pub fn queue_arguments(declared: &Declared) -> Json {
    merged(from_table(&declared.spec.arguments), json!({ "x-queue-type": queue_type(declared.quorum) }))
}

pub fn queue(vhost: &Vhost, declared: &Declared) -> Json {
    json!({
        "name": &*declared.queue.name,
        "vhost": &*vhost.name,
        // Without a store the library leaves it open, and only a durable queue can be a quorum queue.
        "durable": declared.is_durable() || declared.quorum,
        "auto_delete": declared.spec.auto_delete,
        "arguments": queue_arguments(declared),
    })
}

pub fn exchange(vhost: &Vhost, exchange: &Exchange) -> Json {
    json!({
        "name": &*exchange.name,
        "vhost": &*vhost.name,
        "type": exchange.spec.kind,
        "durable": exchange.is_durable(),
        "auto_delete": exchange.spec.auto_delete,
        "internal": exchange.spec.internal,
        "arguments": from_table(&exchange.spec.arguments),
    })
}

/// The sort of thing that a binding leads to, and its name.
fn destination(binding: &Binding) -> (&'static str, &str) {
    match &binding.destination {
        Destination::Queue(queue) => ("queue", &queue.name),
        Destination::Exchange(name) => ("exchange", name),
    }
}

pub fn binding(vhost: &Vhost, binding: &Binding) -> Json {
    let (kind, name) = destination(binding);
    json!({
        "source": &*binding.source,
        "vhost": &*vhost.name,
        "destination": name,
        "destination_type": kind,
        "routing_key": binding.key,
        "arguments": from_table(&binding.arguments),
    })
}

/// Sorted, so that two exports of the same topology are the same.
pub fn in_order(mut bindings: Vec<Binding>) -> Vec<Binding> {
    bindings.sort_by(|one, other| {
        let arguments = |binding: &Binding| from_table(&binding.arguments).to_string();
        (&one.source, &one.key, destination(one))
            .cmp(&(&other.source, &other.key, destination(other)))
            .then_with(|| arguments(one).cmp(&arguments(other)))
    });
    bindings
}
