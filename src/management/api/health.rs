//! Health checks: 200 and `ok`, or 503 and `failed` with a reason.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::http::StatusCode;
use axum::response::Response;

use crate::engine::{Alarm, Pattern};
use crate::management::app::{AppCell, Listener};
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, with_status};
use crate::management::json::{self, Health, Missing};
use crate::management::resources::fault;

const DAY_S: u64 = 24 * 3600;

fn verdict(fault: Option<&str>, details: Health) -> Response {
    let (code, status) =
        fault.map_or((StatusCode::OK, "ok"), |_| (StatusCode::SERVICE_UNAVAILABLE, "failed"));
    with_status(code, &Health { status: status.into(), reason: fault.map(String::from), ..details })
}

/// The route that needs no login.
pub fn probe(app: &AppCell) -> Response {
    let own = match (&app.cluster, app.get()) {
        (Some(cluster), _) if let Some(fault) = cluster.fault() => {
            Some(format!("this node does not serve: {fault}"))
        }
        (_, Some(app)) => fault(&app.core).map(String::from),
        (cluster, None) => cluster.is_none().then(|| "the broker is starting".into()),
    };
    verdict(own.as_deref(), Health::default())
}

/// Fails if the cluster would have no majority without one more voter, so that none should be stopped.
pub async fn quorum_critical(call: Call) -> Reply {
    let members = call.app.members();
    let voters = || members.iter().filter(|member| member.role != "learner");
    let (count, healthy) = (voters().count(), voters().filter(|member| member.healthy).count());
    if count > 1 && 2 * healthy.saturating_sub(1) <= count {
        return Ok(verdict(
            Some(&format!("only {healthy} of {count} voters are healthy")),
            Health::default(),
        ));
    }
    running(call).await
}

/// Fails while some member is down, or does not vote yet.
pub async fn cluster_size(call: Call) -> Reply {
    match call.app.members().into_iter().find(|member| !member.healthy) {
        Some(member) => Ok(verdict(Some(&format!("node {} does not serve", member.name)), Health::default())),
        None => running(call).await,
    }
}

/// For the checks that pass as long as the broker works.
pub async fn running(call: Call) -> Reply {
    call.check_node()?;
    call.vhosts()?;
    call.param("pattern").map(Pattern::new).transpose()?;
    Ok(verdict(fault(call.core()), Health::default()))
}

pub async fn alarms(call: Call) -> Reply {
    let Some(alarm) = call.core().alarm() else { return running(call).await };
    let resource = if alarm == Alarm::Memory { "memory" } else { "disk" };
    let alarms = vec![json::Alarm { node: call.app.node.clone(), resource: resource.into() }];
    Ok(verdict(Some(&format!("the broker is {alarm}")), Health { alarms, ..Health::default() }))
}

pub async fn connection_limit(call: Call) -> Reply {
    let is_full = call.app.registry.connections().len() as u64 >= call.app.max_connections;
    Ok(verdict(is_full.then_some("node connection limit is reached"), Health::default()))
}

pub async fn certificates(call: Call) -> Reply {
    let unit_s = match call.named("unit").to_ascii_lowercase().as_str() {
        "days" => DAY_S,
        "weeks" => 7 * DAY_S,
        "months" => 31 * DAY_S,
        "years" => 365 * DAY_S,
        _ => return Err(Failure::bad_request("the unit must be days, weeks, months or years")),
    };
    let count: u16 = call
        .named("within")
        .parse()
        .map_err(|_| Failure::bad_request("the period must be a whole number"))?;
    let deadline = SystemTime::now() + Duration::from_secs(u64::from(count) * unit_s);
    let expiring = |Listener { protocol, addr, tls }: &Listener| {
        let expires = Some(tls.as_ref()?.expires_at()).filter(|expires| *expires <= deadline)?;
        Some(json::ExpiringListener {
            node: call.app.node.clone(),
            protocol: protocol.to_string(),
            interface: addr.ip().to_string(),
            port: addr.port(),
            certfile_expires_on: vec![expires.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()],
        })
    };
    let expired: Vec<_> = call.app.listeners.iter().filter_map(expiring).collect();
    Ok(verdict(
        (!expired.is_empty()).then_some("Certificates expiring"),
        Health { expired, ..Health::default() },
    ))
}

pub async fn port(call: Call) -> Reply {
    let port: u16 = call.named("port").parse().map_err(|_| Failure::bad_request("Invalid port"))?;
    let ports: Vec<u16> = call.app.listeners.iter().map(|listener| listener.addr.port()).collect();
    if ports.contains(&port) {
        return Ok(verdict(None, Health { port: Some(port), ..Health::default() }));
    }
    Ok(verdict(
        Some("No active listener"),
        Health { missing: Some(Missing::Port(port)), ports, ..Health::default() },
    ))
}

pub async fn protocols(call: Call) -> Reply {
    let protocols: Vec<String> = call.app.listeners.iter().map(|listener| listener.protocol.into()).collect();
    let usual = |name: &str| match name {
        "amqp091" | "amqp0-9-1" | "amqp0_9_1" => "amqp".to_owned(),
        "amqps" | "amqp091+tls" | "amqp+tls" => "amqp/ssl".to_owned(),
        "management" | "ui" => "http".to_owned(),
        other => other.to_owned(),
    };
    let wanted = call.named("protocols").to_ascii_lowercase();
    let missing: Vec<String> =
        wanted.split(',').map(usual).filter(|name| !protocols.contains(name)).collect();
    let missing = (!missing.is_empty()).then_some(Missing::Protocols(missing));
    Ok(verdict(
        missing.as_ref().map(|_| "No active listener"),
        Health { missing, protocols, ..Health::default() },
    ))
}
