//! The nodes: this one, and the other members of its cluster.

use std::borrow::Cow;

use crate::management::app::{App, node_name};
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, done, ok};
use crate::management::json::{Member, Memory, MemoryTotal, Node, NodeMemory, TableMemory};
use crate::management::listing::{self, Item};
use crate::management::version::RABBITMQ_VERSION;
use crate::management::{process, resources};

impl Item for Node {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.name.as_str().into())
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || Ok(all(&call.app)), Node::clone).await
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, all(&call.app).into_iter().find(|node| node.name == call.named("node")).or_missing()?)
        .await
}

pub async fn memory(call: Call) -> Reply {
    check_is_own(&call)?;
    let ([binary, mgmt_db, other_system], rss) = memory_bytes(&call.app);
    let total = MemoryTotal::Bytes { erlang: rss, rss, allocated: rss };
    ok(&NodeMemory { memory: Memory { binary, mgmt_db, other_system, strategy: Some("rss".into()), total } })
}

pub async fn relative_memory(call: Call) -> Reply {
    check_is_own(&call)?;
    let (parts, total) = memory_bytes(&call.app);
    let [binary, mgmt_db, other_system] = parts.map(|bytes| (bytes * 100 + total / 2) / total.max(1));
    let total = MemoryTotal::Percent(100);
    ok(&NodeMemory { memory: Memory { binary, mgmt_db, other_system, strategy: None, total } })
}

/// The memory of Erlang's tables.
pub async fn table_memory(call: Call) -> Reply {
    call.check_node()?;
    ok(&TableMemory { ets_tables_memory: "no_tables".into() })
}

/// Forgets the samples that rates are worked out from, and the history.
pub async fn reset_rates(call: Call) -> Reply {
    call.check_node()?;
    call.app.rates.reset();
    call.app.history.reset();
    call.core().services.activity.note();
    done()
}

/// The memory of messages, of HTTP and of all else, and their sum.
fn memory_bytes(app: &App) -> ([u64; 3], u64) {
    let (messages, http) = (app.core.services.meter.used(), app.budget.used_bytes());
    let total = process::resident_bytes().unwrap_or(0).max(messages + http);
    ([messages, http, total - messages - http], total)
}

fn check_is_own(call: &Call) -> Result<(), Failure> {
    call.check_node()?;
    match call.named("node") == call.app.node {
        true => Ok(()),
        false => Err(Failure::bad_request("only the leader says where its memory is")),
    }
}

/// This node comes first.
fn all(app: &App) -> Vec<Node> {
    let others = app.members().into_iter().map(describe_other).filter(|node| node.name != app.node);
    [describe(app)].into_iter().chain(others).collect()
}

fn describe_other(member: Member) -> Node {
    Node {
        name: node_name(&member.name),
        kind: "disc".into(),
        running: member.online,
        uptime: member.uptime,
        rabbitmq_version: RABBITMQ_VERSION.into(),
        mem_used: member.mem_used,
        mem_limit: member.mem_limit,
        disk_used: member.online.then_some(member.disk_used),
        disk_free: member.disk_free,
        disk_free_limit: member.disk_free_limit,
        disk_free_alarm: member.disk_free < member.disk_free_limit,
        proc_total: 1,
        rates_mode: "basic".into(),
        ..Node::default()
    }
}

fn describe(app: &App) -> Node {
    let (disk, meter) = (resources::disk(&app.core), &app.core.services.meter);
    Node {
        name: app.node.clone(),
        kind: if disk.is_some() { "disc" } else { "ram" }.into(),
        running: resources::fault(&app.core).is_none(),
        os_pid: std::process::id().to_string(),
        uptime: app.started.elapsed().as_millis() as u64,
        processors: std::thread::available_parallelism().map_or(1, usize::from) as u64,
        rabbitmq_version: RABBITMQ_VERSION.into(),
        mem_used: meter.used(),
        mem_limit: meter.limit(),
        mem_alarm: meter.is_over(),
        mem_resident: process::resident_bytes(),
        disk_used: Some(disk.as_ref().map_or(0, |disk| disk.log_bytes)),
        disk_free: disk.as_ref().map_or(0, |disk| disk.free_bytes),
        disk_free_limit: disk.as_ref().map_or(0, |disk| disk.free_limit),
        disk_free_alarm: resources::is_low_on_disk(&app.core),
        fd_used: process::open_files().unwrap_or(0),
        fd_total: process::max_open_files().unwrap_or(0),
        sockets_used: app.registry.connections().len() as u64,
        sockets_total: app.max_connections,
        proc_total: 1,
        rates_mode: "basic".into(),
        ..Node::default()
    }
}
