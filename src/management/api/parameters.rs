//! A virtual host's runtime parameters, of every component.

use std::borrow::Cow;
use std::sync::Arc;

use super::shovels;
use crate::engine::access::Role;
use crate::engine::limits::{Limit, Limits};
use crate::engine::topology::{Dialect, Tier, Vhost};
use crate::management::call::Call;
use crate::management::definitions::parameter::{Component, Entry, LIMITS};
use crate::management::definitions::{read, unsupported};
use crate::management::failure::{Failure, OrMissing, Reply, done, stored};
use crate::management::fields::{Fields, absent, from_table};
use crate::management::guard::check_role;
use crate::management::json;
use crate::management::listing::{self, Item};
use crate::shovel::without_logins;

struct Row(Arc<Vhost>, Entry);

impl Item for Row {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.1.name().into())
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || Ok(rows(&call, call.vhosts()?)), |row| describe(&call, row)).await
}

pub async fn get(call: Call) -> Reply {
    let row = rows(&call, vec![call.vhost()?]).pop().or_missing()?;
    listing::one(&call, describe(&call, &row)).await
}

pub async fn put(call: Call) -> Reply {
    let (vhost, name) = (call.managed_vhost()?, call.named("name"));
    let component = changeable(&call)?.ok_or_else(|| Failure::bad_request(unsupported::PARAMETERS))?;
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let value = || fields.object("value")?.ok_or_else(|| absent("value"));
    match component {
        Component::Shovel => shovels::put(&call, &vhost, fields).await,
        Component::OperatorPolicy => {
            let policy = read::policy(name, value()?, Dialect::Leveret)?;
            stored(vhost.put_policy(Tier::Operator, policy).await?)
        }
        Component::VhostLimits if name == LIMITS => {
            value()?;
            let limits = read::limits(fields, "value", Limit::OF_VHOST)?;
            let is_new = vhost.limits() == Limits::default();
            vhost.edit_limits(|_| limits).await?;
            stored(is_new)
        }
        Component::VhostLimits => Err(Failure::bad_request(format!("its name must be '{LIMITS}'"))),
    }
}

pub async fn delete(call: Call) -> Reply {
    let vhost = call.managed_vhost()?;
    changeable(&call)?;
    let Row(vhost, entry) = rows(&call, vec![vhost]).pop().or_missing()?;
    let deleted = match entry {
        Entry::Shovel(shovel) => call.core().parameters.delete(&shovel).await,
        Entry::OperatorPolicy(policy) => vhost.delete_policy(Tier::Operator, &policy.name).await,
        Entry::VhostLimits(_) => vhost.edit_limits(|_| Limits::default()).await,
    };
    deleted.or_missing().and_then(|()| done())
}

/// The component in the path, if Leveret has it. Fails if it limits policymakers, and the user is only one of them.
fn changeable(call: &Call) -> Result<Option<Component>, Failure> {
    let component = Component::parse(call.named("component"));
    if matches!(component, Some(Component::OperatorPolicy | Component::VhostLimits)) {
        check_role(&call.user, Role::Administrator)?;
    }
    Ok(component)
}

/// Those of `vhosts` that have the component and the name in the path, as far as it gives them.
fn rows(call: &Call, vhosts: Vec<Arc<Vhost>>) -> Vec<Row> {
    let is_named = |entry: &Entry| {
        call.param("component").is_none_or(|component| component == entry.component().as_str())
            && call.param("name").is_none_or(|name| name == entry.name())
    };
    let of_vhost = |vhost: Arc<Vhost>| {
        let entries = Entry::all(call.core(), &vhost).into_iter().filter(is_named);
        entries.map(move |entry| Row(Arc::clone(&vhost), entry))
    };
    vhosts.into_iter().flat_map(of_vhost).collect()
}

/// Only a shovel's author and administrators see the logins in it.
fn describe(call: &Call, Row(vhost, entry): &Row) -> json::Parameter {
    let whole = entry.write(Some(&vhost.name));
    match entry {
        Entry::Shovel(shovel) if shovels::author(call).is_some_and(|own| Some(own) != shovel.author) => {
            json::Parameter { value: from_table(&without_logins(&shovel.value)), ..whole }
        }
        _ => whole,
    }
}
