//! Metrics in Prometheus's text format, under RabbitMQ's names where the meaning is the same.

mod broker;
mod cluster;
mod limits;
mod page;
mod queues;
mod shovels;
mod streams;

use super::call::Call;
use super::failure::Reply;
use page::Page;

/// Everything, with a series for each queue.
pub(super) async fn per_queue(call: Call) -> Reply {
    let mut page = Page::new(&call);
    broker::write_identity(&mut page, &call.app).await?;
    broker::write(&mut page, &call.app).await?;
    cluster::write(&mut page, &call.app).await?;
    limits::write(&mut page, call.core()).await?;
    queues::write_each(&mut page, &call.app, &call.vhosts()?, "rabbitmq_", |_| true).await?;
    shovels::write(&mut page, &call, true).await?;
    page.finish().await
}

/// Everything, with all queues summed. Their counters are left out, as the broker's say the same.
pub(super) async fn aggregated(call: Call) -> Reply {
    let mut page = Page::new(&call);
    broker::write_identity(&mut page, &call.app).await?;
    let sums = broker::write(&mut page, &call.app).await?;
    cluster::write(&mut page, &call.app).await?;
    queues::write_sums(&mut page, &sums).await?;
    shovels::write(&mut page, &call, false).await?;
    page.finish().await
}

/// The families that the query names, for the virtual hosts that it names or else for all.
pub(super) async fn detailed(call: Call) -> Reply {
    let mut vhosts = call.vhosts()?;
    vhosts
        .retain(|it| call.query("vhost").is_none() || call.query_all("vhost").any(|name| *name == *it.name));
    let mut page = Page::new(&call);
    broker::write_identity(&mut page, &call.app).await?;
    let is_wanted = |families: &[&str]| call.query_all("family").any(|named| families.contains(&named));
    queues::write_each(&mut page, &call.app, &vhosts, "rabbitmq_detailed_", is_wanted).await?;
    page.finish().await
}
