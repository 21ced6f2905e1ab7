//! One object of each sort, as the API and an export show it. `vhost` is the name to show, if any.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::engine::access::{Algorithm, Password, Permission, Right, TopicPermission, User};
use crate::engine::globals::Global;
use crate::engine::topology::{Binding, Declared, Destination, Dialect, Exchange, Policy, QueueType, Vhost};
use crate::management::fields::from_table;
use crate::management::json;

pub fn user(user: &User) -> json::User {
    let password = user.password.as_ref();
    json::User {
        name: user.name.to_string(),
        password_hash: BASE64_STANDARD.encode(password.map(Password::hash).unwrap_or_default()),
        hashing_algorithm: password.map_or(Algorithm::Sha256, Password::algorithm).as_str().into(),
        tags: user.tags.clone(),
        limits: from_table(&user.limits.to_table()),
    }
}

pub fn permission(user: &str, vhost: &str, permission: &Permission) -> json::Permission {
    let [configure, write, read] = Right::ALL.map(|right| permission.pattern(right).to_owned());
    json::Permission { user: user.into(), vhost: vhost.into(), configure, write, read }
}

pub fn topic_permission(user: &str, vhost: &str, permission: &TopicPermission) -> json::TopicPermission {
    let TopicPermission { exchange, write, read, .. } = permission;
    json::TopicPermission {
        user: user.into(),
        vhost: vhost.into(),
        exchange: exchange.to_string(),
        write: write.clone(),
        read: read.clone(),
    }
}

pub fn global(global: &Global) -> json::GlobalParameter {
    json::GlobalParameter { name: global.name.clone(), value: global.value.parse().unwrap_or_default() }
}

pub fn vhost(vhost: &Vhost) -> json::VhostDefinition {
    let spec = vhost.spec();
    let metadata = json::VhostMetadata {
        description: spec.description.clone(),
        tags: spec.tags.clone(),
        default_queue_type: spec.default_queue_type.as_str().into(),
    };
    json::VhostDefinition { name: vhost.name.to_string(), inline: metadata.clone(), metadata }
}

pub fn policy(vhost: Option<&str>, policy: &Policy) -> json::Policy {
    json::Policy {
        vhost: vhost.map(String::from),
        name: policy.name.clone(),
        pattern: policy.pattern.as_str().into(),
        apply_to: policy.apply_to.as_str().into(),
        definition: from_table(&policy.definition),
        priority: policy.priority,
        dialect: (policy.dialect != Dialect::Leveret).then(|| policy.dialect.as_str().into()),
    }
}

/// With the type, so that the queue does not take another default elsewhere.
pub fn queue_arguments(declared: &Declared) -> json::Object {
    let mut arguments = from_table(&declared.spec.arguments);
    arguments.insert("x-queue-type".into(), declared.kind.as_str().into());
    arguments
}

pub fn queue(vhost: Option<&str>, declared: &Declared) -> json::QueueDefinition {
    json::QueueDefinition {
        name: declared.queue.name.to_string(),
        vhost: vhost.map(String::from),
        // Without a store the library leaves it open, and only a classic queue can be transient.
        durable: declared.is_durable() || declared.kind != QueueType::Classic,
        auto_delete: declared.spec.auto_delete,
        arguments: queue_arguments(declared),
    }
}

pub fn exchange(vhost: Option<&str>, exchange: &Exchange) -> json::ExchangeDefinition {
    json::ExchangeDefinition {
        name: exchange.name.to_string(),
        vhost: vhost.map(String::from),
        kind: exchange.spec.kind.clone(),
        durable: exchange.is_durable(),
        auto_delete: exchange.spec.auto_delete,
        internal: exchange.spec.internal,
        arguments: from_table(&exchange.spec.arguments),
    }
}

/// The sort of thing that a binding leads to, and its name.
fn destination(binding: &Binding) -> (&'static str, &str) {
    match &binding.destination {
        Destination::Queue(queue) => ("queue", &queue.name),
        Destination::Exchange(name) => ("exchange", name),
    }
}

pub fn binding(vhost: Option<&str>, binding: &Binding) -> json::Binding {
    let (kind, name) = destination(binding);
    json::Binding {
        source: binding.source.to_string(),
        vhost: vhost.map(String::from),
        destination: name.into(),
        destination_type: kind.into(),
        routing_key: binding.key.clone(),
        arguments: from_table(&binding.arguments),
        properties_key: None,
    }
}

/// The memory that a copy of `binding` owns beside its own size.
pub fn binding_heap_bytes(binding: &Binding) -> usize {
    binding.key.len() + binding.arguments.weight()
}

/// Sorted, so that two exports of the same topology are the same.
pub fn in_order(mut bindings: Vec<Binding>) -> Vec<Binding> {
    let arguments = |binding: &Binding| {
        let mut encoded = Vec::new();
        binding.arguments.encode_canonical(&mut encoded);
        encoded
    };
    bindings.sort_unstable_by(|one, other| {
        (&one.source, &one.key, destination(one))
            .cmp(&(&other.source, &other.key, destination(other)))
            .then_with(|| arguments(one).cmp(&arguments(other)))
    });
    bindings
}
