//! One object of each sort, from JSON. The engine judges the values.

use crate::engine::access::{Access, Algorithm, Password, Permission};
use crate::engine::allowance::DECLARATIONS;
use crate::engine::limits::{Limit, Limits};
use crate::engine::topology::{ApplyTo, Dialect, ExchangeSpec, Policy, QueueSpec, QueueType, VhostSpec};
use crate::error::Error;
use crate::management::fields::{Fields, absent};

/// Permissions are compiled before the engine finds room for them or refuses them. One user may list thousands, so
/// reading stops once they have passed the limit on memory by this much.
const MAX_OVERDRAFT_BYTES: isize = 8 << 20;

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

/// `None` if neither a password nor a hash is mentioned. An empty one means that the user has no password.
pub fn secret(fields: Fields<'_>) -> Result<Option<Secret>, Error> {
    let (password, hash) = (fields.text_or_number("password")?, fields.base64("password_hash")?);
    if password.is_none() && hash.is_none() {
        return Ok(None);
    }
    Ok(Some(match (password.filter(|it| !it.is_empty()), hash.filter(|it| !it.is_empty())) {
        (Some(_), Some(_)) => return Err(Error::invalid("give 'password' or 'password_hash', not both")),
        (Some(password), None) => Secret::Plain(password),
        (None, None) => Secret::Hashed(None),
        (None, Some(hash)) => {
            let named = fields.text("hashing_algorithm")?.filter(|name| !name.is_empty());
            let algorithm = named.map_or(Ok(Algorithm::of_length(hash.len())), Algorithm::parse)?;
            Secret::Hashed(Some(Password::from_hash(algorithm, &hash)?))
        }
    }))
}

/// The name of the algorithm of a user's hash, if Leveret does not have it.
pub fn unknown_algorithm<'a>(fields: Fields<'a>) -> Result<Option<&'a str>, Error> {
    let has_hash = fields.text("password_hash")?.is_some_and(|hash| !hash.is_empty());
    let is_unknown = |name: &&str| has_hash && !name.is_empty() && Algorithm::parse(name).is_err();
    Ok(fields.text("hashing_algorithm")?.filter(is_unknown))
}

/// Old releases of RabbitMQ have a flag `administrator` in place of tags.
pub fn tags(fields: Fields<'_>) -> Result<Option<Vec<String>>, Error> {
    let of_flag = |is_set: bool| if is_set { vec!["administrator".to_owned()] } else { Vec::new() };
    Ok(fields.words("tags")?.or(fields.flag("administrator")?.map(of_flag)))
}

/// The `permissions` inside a user, each with the name of its virtual host.
pub fn permissions_of_user<'a>(fields: Fields<'a>) -> Result<Vec<(&'a str, Fields<'a>)>, Error> {
    let Some(by_vhost) = fields.object("permissions")? else { return Ok(Vec::new()) };
    let read = |vhost| Ok((vhost, by_vhost.object(vhost)?.ok_or_else(|| absent("configure"))?));
    by_vhost.keys().map(read).collect()
}

/// In the order of `Right::ALL`.
pub fn patterns<'a>(fields: Fields<'a>) -> Result<[&'a str; 3], Error> {
    Ok([fields.needed("configure")?, fields.needed("write")?, fields.needed("read")?])
}

pub fn permission(fields: Fields<'_>) -> Result<Permission, Error> {
    let [configure, write, read] = patterns(fields)?;
    DECLARATIONS.check_after(-MAX_OVERDRAFT_BYTES)?;
    Permission::new(configure, write, read)
}

/// The limits in the object at `key`, which must be among `known`.
pub fn limits(fields: Fields<'_>, key: &str, known: [Limit; 2]) -> Result<Limits, Error> {
    let Some(given) = fields.object(key)? else { return Ok(Limits::default()) };
    given.keys().try_fold(Limits::default(), |limits, name| {
        Ok(limits.with(Limit::parse(name, known)?, given.number(name, "a whole number")?))
    })
}

/// The value of a global parameter, as text.
pub fn global(fields: Fields<'_>) -> Result<String, Error> {
    Ok(fields.get_any("value").ok_or_else(|| absent("value"))?.to_string())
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
        default_queue_type: match text("default_queue_type")?.or(text("defaultqueuetype")?) {
            None | Some("" | "undefined") => current.default_queue_type,
            Some(word) => QueueType::parse(word).ok_or_else(|| {
                Error::invalid(format!(
                    "'default_queue_type' must be classic, quorum or stream, not '{word}'"
                ))
            })?,
        },
    })
}

/// `dialect` is for a policy that names none.
pub fn policy(name: &str, fields: Fields<'_>, dialect: Dialect) -> Result<Policy, Error> {
    fields.get("definition").ok_or_else(|| absent("definition"))?;
    let dialect = fields.text("dialect")?.map_or(Ok(dialect), Dialect::parse)?;
    let mut policy = Policy {
        name: name.into(),
        pattern: dialect.pattern(fields.needed("pattern")?)?,
        apply_to: fields
            .text("apply-to")?
            .filter(|it| !it.is_empty())
            .map_or(Ok(ApplyTo::All), ApplyTo::parse)?,
        priority: fields.number("priority", "a whole number")?.unwrap_or(0),
        definition: fields.table("definition")?,
        dialect,
    };
    // Tools compare what they read back with what they wrote, so a dialect shows only where it matters.
    if dialect == Dialect::RabbitMq && !policy.depends_on_dialect() {
        policy.dialect = Dialect::Leveret;
    }
    Ok(policy)
}

/// `durable` is for a queue that does not say. As on RabbitMQ, it is true in a file and false in a `PUT`.
pub fn queue(fields: Fields<'_>, durable: bool) -> Result<QueueSpec, Error> {
    if fields.flag("exclusive")? == Some(true) {
        return Err(Error::invalid(
            "an exclusive queue needs a connection to belong to; declare it over AMQP",
        ));
    }
    let mut spec = QueueSpec {
        durable: Some(fields.flag("durable")?.unwrap_or(durable)),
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

/// `durable` is as for a [`queue`].
pub fn exchange(fields: Fields<'_>, durable: bool) -> Result<ExchangeSpec, Error> {
    Ok(ExchangeSpec {
        kind: fields.text("type")?.unwrap_or("direct").into(),
        durable: Some(fields.flag("durable")?.unwrap_or(durable)),
        auto_delete: fields.flag("auto_delete")?.unwrap_or(false),
        internal: fields.flag("internal")?.unwrap_or(false),
        arguments: fields.table("arguments")?,
    })
}
