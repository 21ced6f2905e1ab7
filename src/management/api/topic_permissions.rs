//! Topic permissions.

use std::sync::Arc;

use crate::engine::access::TopicPermission;
use crate::management::call::Call;
use crate::management::definitions::write;
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::listing::{self, Item};

/// A topic permission with the names of its user and virtual host.
struct Row(Arc<str>, Arc<str>, Arc<TopicPermission>);

impl Item for Row {}

/// Those of the virtual host, user and exchange that the path names. A path with the first two must have some.
pub async fn list(call: Call) -> Reply {
    let gather = || {
        let access = &call.core().access;
        let named = call.param("user").map(|name| access.user(name).or_missing()).transpose()?;
        let (users, mut rows) = (named.map_or_else(|| access.users(), |user| vec![user]), Vec::new());
        for vhost in call.vhosts()? {
            for user in &users {
                let own = user.topic_permissions(&vhost);
                let own = own.filter(|it| call.param("exchange").is_none_or(|name| *name == *it.exchange));
                rows.extend(
                    own.map(|it| Row(Arc::clone(&user.name), Arc::clone(&vhost.name), Arc::clone(it))),
                );
            }
        }
        let is_missing = rows.is_empty() && call.param("user").and(call.param("vhost")).is_some();
        if is_missing { Err(Failure::missing()) } else { Ok(rows) }
    };
    listing::list(&call, gather, |Row(user, vhost, it)| write::topic_permission(user, vhost, it)).await
}

pub async fn put(call: Call) -> Reply {
    let (access, name) = (&call.core().access, call.named("user"));
    let vhost = call.vhost().ok().filter(|_| access.user(name).is_ok());
    let vhost = vhost.ok_or_else(|| Failure::bad_request("vhost_or_user_not_found"))?;
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let exchange = call.param("exchange").map_or_else(|| fields.needed("exchange"), Ok)?;
    let patterns = [fields.needed("write")?, fields.needed("read")?];
    stored(access.put_topic_permission(&vhost, name, exchange, patterns).await?)
}

pub async fn delete(call: Call) -> Reply {
    let (vhost, access) = (call.vhost()?, &call.core().access);
    let had_any = access.delete_topic_permissions(&vhost, call.named("user"), call.param("exchange")).await;
    if had_any.or_missing()? { done() } else { Err(Failure::missing()) }
}
