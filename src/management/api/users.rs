//! Users, their permissions, and the console's sessions.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use crate::engine::access::User;
use crate::error::ErrorKind;
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{Failure, OrMissing, Reply, done, ok, stored};
use crate::management::fields::{Fields, absent};
use crate::management::{guard, listing};

pub async fn whoami(call: Call) -> Reply {
    ok(&json!({ "name": &*call.user.name, "tags": call.user.tags, "is_internal_user": true }))
}

pub async fn log_in(call: Call) -> Reply {
    if guard::token(&call.headers).is_some() {
        return Err(Failure::no_right("a new session needs the password"));
    }
    ok(&json!({ "token": call.app.sessions.open(&call.user)? }))
}

pub async fn log_out(call: Call) -> Reply {
    guard::token(&call.headers).into_iter().for_each(|token| call.app.sessions.close(token));
    done()
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, call.core().access.users().iter().map(|user| write::user(user)))
}

pub async fn without_permissions(call: Call) -> Reply {
    let (vhosts, mut users) = (call.vhosts()?, call.core().access.users());
    users.retain(|user| vhosts.iter().all(|vhost| user.permission(vhost).is_none()));
    listing::list(&call, users.iter().map(|user| write::user(user)))
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, write::user(&*named_user(&call)?))
}

pub async fn put(call: Call) -> Reply {
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let tags = fields.words("tags")?.ok_or_else(|| absent("tags"))?;
    let access = &call.core().access;
    stored(access.put_user(call.named("user"), tags, read::secret(fields)?.hashed(access).await?).await?)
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
    listing::list(&call, named_permissions(&call)?)
}

pub async fn permission(call: Call) -> Reply {
    listing::one(&call, named_permissions(&call)?.pop().or_missing()?)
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
fn named_permissions(call: &Call) -> Result<Vec<Json>, Failure> {
    let users = match call.param("user") {
        Some(_) => vec![named_user(call)?],
        None => call.core().access.users(),
    };
    Ok(write::permissions(&users, &call.vhosts()?))
}
