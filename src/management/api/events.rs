//! The latest events.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::events::Recorded;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply};
use crate::management::fields::from_table;
use crate::management::json;
use crate::management::listing::{self, Item};

impl Item for Arc<Recorded> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.text("name").unwrap_or_default().into())
    }
}

/// The oldest first. The query narrows them by `after`, `event`, `user` and `vhost`.
pub async fn list(call: Call) -> Reply {
    let after = call.query("after").map_or(Ok(0), str::parse::<u64>);
    let after = after.map_err(|_| Failure::bad_request("'after' must be the id of an event"))?;
    let is_wanted = |event: &Arc<Recorded>| {
        let has_prefix = |words: &str| {
            event.kind.strip_prefix(words).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        event.id > after
            && call.query("event").is_none_or(has_prefix)
            && call.query("user").is_none_or(|user| event.actor.as_ref().is_some_and(|it| *it.user == *user))
            && call.query("vhost").is_none_or(|vhost| event.text("vhost").as_deref() == Some(vhost))
    };
    let gather = || Ok(call.core().events.recent().into_iter().filter(is_wanted).collect());
    listing::list(&call, gather, |event| describe(event)).await
}

fn describe(event: &Recorded) -> json::Event {
    let mut fields = event.fields();
    let [vhost, name] = ["vhost", "name"].map(|key| fields.remove(key)?.as_str().map(String::from));
    json::Event {
        id: event.id,
        timestamp: event.at_ms,
        event: event.kind.into(),
        user: event.actor.as_ref().map(|actor| actor.user.to_string()),
        address: event.actor.as_ref().map(|actor| actor.address.to_string()),
        vhost,
        name,
        details: from_table(&fields),
    }
}
