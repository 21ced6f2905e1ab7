//! One object of each sort, from JSON. The engine judges the values.

use crate::engine::Pattern;
use crate::engine::access::{Access, Algorithm, Password, Permission};
use crate::engine::topology::{ApplyTo, Dialect, ExchangeSpec, Policy, QueueSpec, VhostSpec};
use crate::error::Error;
use crate::management::fields::{Fields, absent};

/// What a user logs in with.
pub enum Secret {
    Plain(String),
    Hashed(Option<Password>),
}

impl Secret {
    pub async fn hashed(self, access: &Access) -> Result<Option<Password>, Error> {
        match self {
            Secret::Plain(password) => access.hash(&password).await.map(Some),
            Secret::Hashed(password) => Ok(password),
        }
    }
}

/// With neither a password nor a hash, the user has no password.
pub fn secret(fields: Fields<'_>) -> Result<Secret, Error> {
    let password = fields.text("password")?.filter(|password| !password.is_empty());
    match (password, fields.base64("password_hash")?.filter(|hash| !hash.is_empty())) {
        (Some(_), Some(_)) => Err(Error::invalid("give 'password' or 'password_hash', not both")),
        (Some(password), None) => Ok(Secret::Plain(password.into())),
        (None, None) => Ok(Secret::Hashed(None)),
        (None, Some(hash)) => {
            let named = fields.text("hashing_algorithm")?.filter(|name| !name.is_empty());
            let algorithm = named.map_or(Ok(Algorithm::of_length(hash.len())), Algorithm::parse)?;
            Ok(Secret::Hashed(Some(Password::from_hash(algorithm, &hash)?)))
        }
    }
}

pub fn permission(fields: Fields<'_>) -> Result<Permission, Error> {
    Permission::new(fields.needed("configure")?, fields.needed("write")?, fields.needed("read")?)
}

/// The object that holds `key`: releases of RabbitMQ differ in what they put under `metadata`.
pub fn vhost_field<'a>(fields: Fields<'a>, key: &str) -> Result<Fields<'a>, Error> {
    Ok(fields.object("metadata")?.filter(|metadata| metadata.get(key).is_some()).unwrap_or(fields))
}

/// What is not said stays as it is in `current`.
pub fn vhost(fields: Fields<'_>, current: &VhostSpec) -> Result<VhostSpec, Error> {
    let text = |key: &str| vhost_field(fields, key)?.text(key);
    Ok(VhostSpec {
        description: text("description")?.unwrap_or(&current.description).into(),
        tags: vhost_field(fields, "tags")?.words("tags")?.unwrap_or_else(|| current.tags.clone()),
        quorum_by_default: match text("default_queue_type")?.or(text("defaultqueuetype")?) {
            None | Some("" | "undefined" | "stream") => current.quorum_by_default,
            Some("classic") => false,
            Some("quorum") => true,
            Some(other) => {
                return Err(Error::invalid(format!(
                    "'default_queue_type' must be classic or quorum, not '{other}'"
                )));
            }
        },
    })
}

pub fn policy(name: &str, fields: Fields<'_>) -> Result<Policy, Error> {
    fields.get("definition").ok_or_else(|| absent("definition"))?;
    Ok(Policy {
        name: name.into(),
        pattern: Pattern::new(fields.needed("pattern")?)?,
        apply_to: fields.text("apply-to")?.map_or(Ok(ApplyTo::All), ApplyTo::parse)?,
        priority: fields.number("priority", "a whole number")?.unwrap_or(0),
        definition: fields.table("definition")?,
        dialect: Dialect::Leveret,
    })
}

/// As on RabbitMQ, what is not said to be durable is not.
pub fn queue(fields: Fields<'_>) -> Result<QueueSpec, Error> {
    if fields.flag("exclusive")? == Some(true) {
        return Err(Error::invalid(
            "an exclusive queue needs a connection to belong to; declare it over AMQP",
        ));
    }
    let mut spec = QueueSpec {
        durable: Some(fields.flag("durable")?.unwrap_or(false)),
        exclusive: false,
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    };
    if let Some(kind) = fields.text("type")?.filter(|kind| !kind.is_empty())
        && spec.arguments.get("x-queue-type").is_none()
    {
        spec.arguments.insert("x-queue-type", kind);
    }
    Ok(spec)
}

pub fn exchange(fields: Fields<'_>) -> Result<ExchangeSpec, Error> {
    Ok(ExchangeSpec {
        kind: fields.text("type")?.unwrap_or("direct").into(),
        durable: Some(fields.flag("durable")?.unwrap_or(false)),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        internal: fields.flag("internal")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    })
}
