//! The limits of virtual hosts and users, and how much of each is in use.

use super::page::Page;
use crate::engine::Core;
use crate::engine::limits::Limit;
use crate::management::failure::Failure;

pub(super) async fn write(page: &mut Page<'_>, core: &Core) -> Result<(), Failure> {
    let mut rows = Vec::new();
    for vhost in core.vhosts.all() {
        rows.extend(Limit::OF_VHOST.into_iter().filter_map(|limit| {
            let most = vhost.limits().get(limit)?;
            let used =
                if limit == Limit::Queues { vhost.queue_count() } else { core.access.connections_to(&vhost) };
            Some(("vhost", vhost.name.clone(), limit, [most, used]))
        }));
    }
    for user in core.access.users() {
        rows.extend(Limit::OF_USER.into_iter().filter_map(|limit| {
            Some((
                "user",
                user.name.clone(),
                limit,
                [user.limits.get(limit)?, core.access.used_by(&user.name, limit)],
            ))
        }));
    }
    let families =
        [("leveret_limit", "A limit of a vhost or user"), ("leveret_limit_used", "What counts against it")];
    for (at, (metric, help)) in families.into_iter().enumerate().filter(|_| !rows.is_empty()) {
        page.family(metric, help).await?;
        for (label, name, limit, values) in &rows {
            page.series(metric, &[(label, name), ("limit", limit.as_str())], values[at]).await?;
        }
    }
    Ok(())
}
