//! The export of definitions, written as the client reads it.

use std::sync::Arc;

use serde::Serialize;
use tokio::task::coop::consume_budget;

use crate::engine::access::User;
use crate::engine::topology::{Binding, Destination, Dialect, Tier, Vhost};
use crate::management::budget::Budget;
use crate::management::call::Call;
use crate::management::definitions::parameter::Entry;
use crate::management::definitions::write;
use crate::management::failure::{Failure, Reply, to_json};
use crate::management::json::ExportHeader;
use crate::management::output::Output;
use crate::management::version::{RABBITMQ_VERSION, VERSION};

/// Writes the lists of an export.
struct Lists<'a> {
    output: Output<'a>,
    budget: &'a Budget,
    /// How many items the open list has.
    written: usize,
}

/// The definitions of everything, or of the virtual host in the path, whose name is then left out.
pub async fn export(call: Call) -> Reply {
    let (vhosts, is_whole) = (call.vhosts()?, call.param("vhost").is_none());
    let mut header = to_json(&header(vhosts.first().filter(|_| !is_whole)));
    header.pop();
    let mut lists = Lists { output: call.json_output(), budget: &call.app.budget, written: 0 };
    lists.output.write(&header).await?;
    lists.output.write(b",\"parameters\":[").await?;
    for vhost in &vhosts {
        let shown = is_whole.then_some(&*vhost.name);
        lists.extend(|| Entry::all(call.core(), vhost), |_| 0, |entry| Some(entry.write(shown))).await?;
    }
    if is_whole {
        let access = &call.core().access;
        lists.next("users").await?;
        lists.extend(|| access.users(), |_| 0, |user| Some(write::user(user))).await?;
        lists.next("vhosts").await?;
        lists.extend(|| vhosts.clone(), |_| 0, |vhost| Some(write::vhost(vhost))).await?;
        lists.next("permissions").await?;
        for vhost in &vhosts {
            lists
                .extend(
                    || access.users(),
                    |_| 0,
                    |user| {
                        user.permission(vhost)
                            .map(|permission| write::permission(&user.name, &vhost.name, permission))
                    },
                )
                .await?;
        }
        lists.next("topic_permissions").await?;
        for vhost in &vhosts {
            let of_user = |user: &Arc<User>| {
                Vec::from_iter(user.topic_permissions(vhost).map(|it| (Arc::clone(user), Arc::clone(it))))
            };
            let gather = || access.users().iter().flat_map(of_user).collect();
            lists
                .extend(
                    gather,
                    |_| 0,
                    |(user, it)| Some(write::topic_permission(&user.name, &vhost.name, it)),
                )
                .await?;
        }
        lists.next("global_parameters").await?;
        lists.extend(|| call.core().globals.all(), |_| 0, |global| Some(write::global(global))).await?;
    }
    for section in ["policies", "queues", "exchanges", "bindings"] {
        lists.next(section).await?;
        for vhost in &vhosts {
            lists.extend_from(vhost, is_whole.then_some(&vhost.name), section).await?;
        }
    }
    lists.output.write(b"]}").await?;
    lists.output.finish().await
}

fn header(only: Option<&Arc<Vhost>>) -> ExportHeader {
    ExportHeader {
        rabbit_version: RABBITMQ_VERSION.into(),
        rabbitmq_version: RABBITMQ_VERSION.into(),
        product_name: "Leveret".into(),
        product_version: VERSION.into(),
        rabbitmq_definition_format: if only.is_some() { "single_virtual_host" } else { "cluster" }.into(),
        policy_dialect: Dialect::Leveret.as_str().into(),
        original_vhost_name: only.map(|vhost| vhost.name.to_string()),
        metadata: only.map(|vhost| write::vhost(vhost).metadata),
    }
}

impl Lists<'_> {
    /// Closes the open list, and opens the one called `key`.
    async fn next(&mut self, key: &str) -> Result<(), Failure> {
        self.written = 0;
        self.output.write(format!("],\"{key}\":[").as_bytes()).await
    }

    /// Adds the items from `gather` that `describe` does not leave out.
    async fn extend<T, R: Serialize>(
        &mut self,
        gather: impl Fn() -> Vec<T>,
        heap_bytes: fn(&T) -> usize,
        describe: impl Fn(&T) -> Option<R>,
    ) -> Result<(), Failure> {
        let build = || {
            let items = gather();
            let bytes = items.iter().map(|item| size_of::<T>() + heap_bytes(item)).sum();
            Ok((items, bytes))
        };
        let (items, _reservation) = self.budget.hold(build).await?;
        for item in items {
            consume_budget().await;
            if let Some(described) = describe(&item) {
                self.output.element(&mut self.written, described).await?;
            }
        }
        Ok(())
    }

    async fn extend_from(
        &mut self,
        vhost: &Vhost,
        shown: Option<&str>,
        section: &str,
    ) -> Result<(), Failure> {
        match section {
            "policies" => {
                let by_name = || {
                    let mut policies = vhost.policies(Tier::Ordinary);
                    policies.sort_by(|one, other| one.name.cmp(&other.name));
                    policies
                };
                self.extend(by_name, |_| 0, |policy| Some(write::policy(shown, policy))).await
            }
            "queues" => {
                self.extend(
                    || vhost.queues(),
                    |_| 0,
                    |declared| {
                        is_exported(vhost, &declared.queue.name).then(|| write::queue(shown, declared))
                    },
                )
                .await
            }
            "exchanges" => {
                self.extend(
                    || vhost.exchanges(),
                    |_| 0,
                    |exchange| {
                        let is_standard = exchange.name.is_empty() || exchange.name.starts_with("amq.");
                        (!is_standard).then(|| write::exchange(shown, exchange))
                    },
                )
                .await
            }
            _ => {
                let describe = |binding: &Binding| Some(write::binding(shown, binding));
                self.extend(|| exported_bindings(vhost), write::binding_heap_bytes, describe).await
            }
        }
    }
}

/// A queue that belongs to a connection, or whose name the broker chose, cannot be declared again.
fn is_exported(vhost: &Vhost, queue: &str) -> bool {
    !queue.starts_with("amq.") && vhost.find_queue(queue).is_ok_and(|declared| !declared.spec.exclusive)
}

fn exported_bindings(vhost: &Vhost) -> Vec<Binding> {
    let all =
        vhost.exchanges().into_iter().flat_map(|exchange| write::in_order(vhost.bindings_from(&exchange)));
    all.filter(|binding| match &binding.destination {
        Destination::Queue(queue) => is_exported(vhost, &queue.name),
        Destination::Exchange(_) => true,
    })
    .collect()
}
