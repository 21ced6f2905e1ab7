//! The metrics of a cluster. Its leader writes them, whichever node is asked.

use super::page::Page;
use crate::management::app::App;
use crate::management::clustered;
use crate::management::failure::Failure;
use crate::management::json::Member;

type Gauge = (&'static str, &'static str, fn(&Member) -> u64);

const OF_EACH_MEMBER: [Gauge; 6] = [
    ("leveret_cluster_leader", "Whether the node leads", |it| (it.role == "leader").into()),
    ("leveret_cluster_voter", "Whether the node votes", |it| (it.role != "learner").into()),
    ("leveret_cluster_online", "Whether the node answers the leader", |it| it.online.into()),
    ("leveret_cluster_healthy", "Whether the node's health check passes", |it| it.healthy.into()),
    ("leveret_cluster_lag_entries", "Committed entries that the node has not synced", |it| it.lag),
    ("leveret_cluster_disk_free_bytes", "What is free on the node's volume, if it is online", |it| {
        it.disk_free
    }),
];

pub(super) async fn write(page: &mut Page<'_>, app: &App) -> Result<(), Failure> {
    let Some(cluster) = app.cluster.as_deref().map(clustered::describe) else { return Ok(()) };
    page.single("leveret_cluster_elections_total", "Leaders that the cluster has elected", cluster.elections)
        .await?;
    page.single("leveret_cluster_term", "The leader's Raft term", cluster.term).await?;
    page.single("leveret_cluster_entries_committed_total", "Entries of the Raft log", cluster.committed)
        .await?;
    page.single("leveret_cluster_log_bytes", "The size of the leader's Raft log", cluster.log_bytes).await?;
    for (name, help, value) in OF_EACH_MEMBER {
        page.family(name, help).await?;
        for member in &cluster.members {
            page.series(name, &[("node", &member.name)], value(member)).await?;
        }
    }
    Ok(())
}
