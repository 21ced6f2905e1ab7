//! Users and their permissions.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::access::{Permission, User};
use crate::engine::limits::{Limit, Limits};
use crate::error::ErrorKind;
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::{Fields, absent};
use crate::management::json;
use crate::management::listing::{self, Item};

/// What one user may do in one virtual host.
struct Grant {
    user: Arc<str>,
    vhost: Arc<str>,
    permission: Arc<Permission>,
}

impl Item for Grant {}

impl Item for Arc<User> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.name))
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || Ok(call.core().access.users()), |user| write::user(user)).await
}

pub async fn without_permissions(call: Call) -> Reply {
    let gather = || {
        let (vhosts, mut users) = (call.vhosts()?, call.core().access.users());
        users.retain(|user| vhosts.iter().all(|vhost| user.permission(vhost).is_none()));
        Ok(users)
    };
    listing::list(&call, gather, |user| write::user(user)).await
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, write::user(&*named_user(&call)?)).await
}

/// Replaces the user, so as on RabbitMQ a body with no password takes the password away.
pub async fn put(call: Call) -> Reply {
    let (body, name, access) = (call.json().await?, call.named("user"), &call.core().access);
    let fields = Fields::of(&body)?;
    let tags = read::tags(fields)?.ok_or_else(|| absent("tags"))?;
    let limits = read::limits(fields, "limits", Limit::OF_USER)?;
    let mut permissions = Vec::new();
    for (vhost, fields) in read::permissions_of_user(fields)? {
        let vhost = call.core().vhosts.get(vhost).map_err(|error| Failure::bad_request(error.to_string()))?;
        permissions.push((vhost, read::permission(fields)?));
    }
    let password = read::secret(fields)?.unwrap_or(read::Secret::Hashed(None)).hashed(access).await?;
    let is_new = access.put_user(name, tags, password).await?;
    if limits != Limits::default() {
        access.edit_limits(name, |own| own.updated(limits)).await?;
    }
    for (vhost, permission) in permissions {
        access.put_permission(&vhost, name, Some(permission)).await?;
    }
    stored(is_new)
}

pub async fn delete(call: Call) -> Reply {
    call.core().access.delete_user(call.named("user")).await.or_missing()?;
    done()
}

pub async fn delete_many(call: Call) -> Reply {
    for name in Fields::of(&call.json().await?)?.words("users")?.ok_or_else(|| absent("users"))? {
        match call.core().access.delete_user(&name).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
    }
    done()
}

pub async fn permissions(call: Call) -> Reply {
    listing::list(&call, || named_grants(&call), describe).await
}

pub async fn permission(call: Call) -> Reply {
    listing::one(&call, describe(&named_grants(&call)?.pop().or_missing()?)).await
}

pub async fn put_permission(call: Call) -> Reply {
    let unknown = |_| Failure::bad_request("vhost_or_user_not_found");
    let (vhost, user) = (call.vhost().map_err(unknown)?, named_user(&call).map_err(unknown)?);
    let permission = read::permission(Fields::of(&call.json().await?)?)?;
    stored(!call.core().access.put_permission(&vhost, &user.name, Some(permission)).await?)
}

pub async fn delete_permission(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let had_one = call.core().access.put_permission(&vhost, call.named("user"), None).await.or_missing()?;
    if had_one { done() } else { Err(Failure::missing()) }
}

fn named_user(call: &Call) -> Result<Arc<User>, Failure> {
    call.core().access.user(call.named("user")).or_missing()
}

/// All, or those of the user and the virtual host that the path names.
fn named_grants(call: &Call) -> Result<Vec<Grant>, Failure> {
    let users = match call.param("user") {
        Some(_) => vec![named_user(call)?],
        None => call.core().access.users(),
    };
    let mut grants = Vec::new();
    for vhost in call.vhosts()? {
        grants.extend(users.iter().filter_map(|user| {
            let permission = Arc::clone(user.permission(&vhost)?);
            Some(Grant { user: Arc::clone(&user.name), vhost: Arc::clone(&vhost.name), permission })
        }));
    }
    Ok(grants)
}

fn describe(grant: &Grant) -> json::Permission {
    write::permission(&grant.user, &grant.vhost, &grant.permission)
}
