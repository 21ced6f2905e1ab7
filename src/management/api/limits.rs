//! The limits of virtual hosts and of users.

use std::sync::Arc;

use crate::engine::access::User;
use crate::engine::limits::{Limit, Limits};
use crate::engine::topology::Vhost;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, done};
use crate::management::fields::{Fields, absent, from_table};
use crate::management::json;
use crate::management::listing;

pub async fn of_vhosts(call: Call) -> Reply {
    let gather = || Ok(call.vhosts()?.into_iter().filter(|it| it.limits() != Limits::default()).collect());
    listing::list(&call, gather, |vhost: &Arc<Vhost>| json::Limits {
        vhost: Some(vhost.name.to_string()),
        user: None,
        value: from_table(&vhost.limits().to_table()),
    })
    .await
}

pub async fn of_users(call: Call) -> Reply {
    let access = &call.core().access;
    let gather = || {
        let named = call.param("user").map(|name| access.user(name).or_missing()).transpose()?;
        let users = named.map_or_else(|| access.users(), |user| vec![user]);
        Ok(users.into_iter().filter(|user| user.limits != Limits::default()).collect())
    };
    listing::list(&call, gather, |user: &Arc<User>| json::Limits {
        vhost: None,
        user: Some(user.name.to_string()),
        value: from_table(&user.limits.to_table()),
    })
    .await
}

pub async fn put_of_vhost(call: Call) -> Reply {
    set_of_vhost(&call, Some(value(&call).await?)).await
}

pub async fn delete_of_vhost(call: Call) -> Reply {
    set_of_vhost(&call, None).await
}

pub async fn put_of_user(call: Call) -> Reply {
    set_of_user(&call, Some(value(&call).await?)).await
}

pub async fn delete_of_user(call: Call) -> Reply {
    set_of_user(&call, None).await
}

async fn value(call: &Call) -> Result<i64, Failure> {
    Ok(Fields::of(&call.json().await?)?.number("value", "a whole number")?.ok_or_else(|| absent("value"))?)
}

async fn set_of_vhost(call: &Call, value: Option<i64>) -> Reply {
    let (vhost, limit) = (call.managed_vhost()?, Limit::parse(call.named("name"), Limit::OF_VHOST)?);
    vhost.edit_limits(|limits| limits.with(limit, value)).await?;
    done()
}

async fn set_of_user(call: &Call, value: Option<i64>) -> Reply {
    let limit = Limit::parse(call.named("name"), Limit::OF_USER)?;
    call.core()
        .access
        .edit_limits(call.named("user"), |limits| limits.with(limit, value))
        .await
        .or_missing()?;
    done()
}
