//! Makes the change of one step.

use super::read::Secret;
use super::step::{Change, Subject};
use crate::engine::Core;
use crate::engine::access::{Access, Password, Permission};
use crate::engine::limits::Limits;
use crate::error::Error;

/// Returns whether anything changed. `importer` gets every right in a new virtual host.
pub(super) async fn apply(
    core: &Core,
    subject: &Subject,
    change: Change,
    importer: Option<&str>,
) -> Result<bool, Error> {
    let (vhost, name) = (|| core.vhosts.get(subject.vhost()), subject.name.as_str());
    match change {
        Change::Nothing => return Ok(false),
        Change::User { tags, secret, limits } => {
            let has_changed = put_user(&core.access, name, tags, secret).await?;
            let has_limits = limits != Limits::default();
            return Ok((has_limits && core.access.edit_limits(name, |own| own.updated(limits)).await?)
                || has_changed);
        }
        Change::Exchange(spec) => return Ok(vhost()?.declare_exchange(name, spec).await?.1),
        Change::Queue(spec) => return Ok(vhost()?.declare_queue(name, spec, None).await?.2),
        Change::Vhost(spec) => {
            if let ((vhost, true), Some(user)) = (core.vhosts.put(name, spec).await?, importer) {
                core.access.put_permission(&vhost, user, Some(Permission::all())).await?;
            }
        }
        Change::Permission(permission) => {
            core.access.put_permission(&*vhost()?, name, Some(permission)).await?;
        }
        Change::TopicPermission { exchange, write, read } => {
            core.access.put_topic_permission(&*vhost()?, name, &exchange, [&write, &read]).await?;
        }
        Change::Limits(limits) => vhost()?.edit_limits(|own| own.updated(limits)).await?,
        Change::Global(value) => _ = core.globals.put(name, &value).await?,
        Change::Policy(tier, policy) => _ = vhost()?.put_policies(vec![(tier, policy)]).await?,
        Change::Shovel { value, author } => {
            core.parameters.put(&vhost()?, name, value, author.as_deref()).await?;
        }
        Change::Binding(binding) => {
            vhost()?.bind(name, binding.target(), &binding.key, &binding.arguments).await?
        }
    }
    Ok(true)
}

async fn put_user(
    access: &Access,
    name: &str,
    tags: Vec<String>,
    secret: Option<Secret>,
) -> Result<bool, Error> {
    let current = access.user(name).ok();
    let kept = current.as_ref().and_then(|user| user.password.clone());
    let password = match secret {
        None => kept.clone(),
        // A new hash of the same password would cost a write, and end the user's console sessions.
        Some(Secret::Plain(text))
            if kept.is_some() && access.login(name, text.as_bytes(), true).await.is_ok() =>
        {
            kept.clone()
        }
        Some(secret) => secret.hashed(access).await?,
    };
    let is_same = current.is_some_and(|user| user.tags == tags) && parts(&password) == parts(&kept);
    if !is_same {
        access.put_user(name, tags, password).await?;
    }
    Ok(!is_same)
}

fn parts(password: &Option<Password>) -> Option<(&'static str, &[u8])> {
    password.as_ref().map(|password| (password.algorithm().as_str(), password.hash()))
}
