//! Health checks: 200 and `ok`, or 503 and `failed` with a reason.

use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Value as Json, json};

use crate::engine::{Alarm, Core};
use crate::management::App;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, encoded};
use crate::management::fields::merged;
use crate::store::Health;

fn verdict(fault: Option<&str>, more: Json) -> Response {
    let (status, body) = match fault {
        None => (StatusCode::OK, json!({ "status": "ok" })),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, json!({ "status": "failed", "reason": reason })),
    };
    encoded(status, merged(body, more).to_string())
}

/// Why the broker cannot do its work. An alarm is no such reason: consumers must still reach it.
pub fn fault(core: &Core) -> Option<&'static str> {
    let has_stopped = core.services.store.as_ref().is_some_and(|store| store.health() == Health::Stopped);
    let closed = core.is_closed().then_some("the engine is closed");
    closed.or(has_stopped.then_some("the store has stopped after a disk error; the log says why"))
}

/// The route that needs no login.
pub fn probe(app: &App) -> Response {
    verdict(app.broker.get().map_or(Some("the broker is starting"), |broker| fault(&broker.core)), Json::Null)
}

pub async fn running(call: Call) -> Reply {
    Ok(probe(&call.app))
}

pub async fn vhost(call: Call) -> Reply {
    call.vhost().map(|_| probe(&call.app))
}

pub async fn alarms(call: Call) -> Reply {
    let Some(alarm) = call.core().alarm() else { return Ok(probe(&call.app)) };
    let resource = if alarm == Alarm::Memory { "memory" } else { "disk" };
    let alarms = json!({ "alarms": [{ "node": call.app.node, "resource": resource }] });
    Ok(verdict(Some(&format!("the broker is {alarm}")), alarms))
}

pub async fn port(call: Call) -> Reply {
    let port: u16 = call.named("port").parse().map_err(|_| Failure::bad_request("Invalid port"))?;
    let ports: Vec<u16> = call.broker.listeners.iter().map(|listener| listener.addr.port()).collect();
    Ok(match ports.contains(&port) {
        true => verdict(None, json!({ "port": port })),
        false => verdict(Some("No active listener"), json!({ "missing": port, "ports": ports })),
    })
}

pub async fn protocols(call: Call) -> Reply {
    let protocols: Vec<&str> = call.broker.listeners.iter().map(|listener| listener.protocol).collect();
    let wanted = call.named("protocols").to_ascii_lowercase();
    let usual = |name| match name {
        "amqp091" | "amqp0-9-1" | "amqp0_9_1" => "amqp",
        "amqps" | "amqp091+tls" | "amqp+tls" => "amqp/ssl",
        "management" | "ui" => "http",
        other => other,
    };
    let missing: Vec<&str> = wanted.split(',').map(usual).filter(|name| !protocols.contains(name)).collect();
    Ok(match missing.is_empty() {
        true => verdict(None, json!({ "protocols": protocols })),
        false => verdict(Some("No active listener"), json!({ "missing": missing, "protocols": protocols })),
    })
}
