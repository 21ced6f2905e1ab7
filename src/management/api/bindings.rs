//! Bindings, with the one that every queue has from the default exchange.

use std::sync::Arc;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::engine::queues::Queue;
use crate::engine::topology::{Binding, Destination, Exchange, Target, Vhost};
use crate::error::Error;
use crate::management::call::Call;
use crate::management::definitions::write;
use crate::management::failure::{Failure, OrMissing, Reply, done};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item};
use crate::message::Table;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// A binding with the name of its virtual host.
struct Row(Arc<str>, Binding);

impl Item for Row {
    fn heap_bytes(&self) -> usize {
        write::binding_heap_bytes(&self.1)
    }
}

pub async fn list(call: Call) -> Reply {
    reply(&call, |vhost| Ok(vhost.exchanges().iter().flat_map(|it| leading_from(vhost, it)).collect())).await
}

pub async fn from_exchange(call: Call) -> Reply {
    let name = call.exchange_named("exchange");
    reply(&call, |vhost| Ok(leading_from(vhost, &*vhost.exchange(name).or_missing()?))).await
}

pub async fn to_exchange(call: Call) -> Reply {
    reply(&call, |vhost| leading_to(vhost, Target::Exchange(call.exchange_named("exchange"))).or_missing())
        .await
}

pub async fn to_queue(call: Call) -> Reply {
    reply(&call, |vhost| leading_to(vhost, Target::Queue(call.named("queue"), None)).or_missing()).await
}

pub async fn between(call: Call) -> Reply {
    reply(&call, |vhost| named_pair(&call, vhost)).await
}

pub async fn get(call: Call) -> Reply {
    let vhost = call.vhost()?;
    listing::one(&call, describe(&Row(Arc::clone(&vhost.name), named_binding(&call, &vhost)?))).await
}

pub async fn post(call: Call) -> Reply {
    let (vhost, source, target) = (call.own_vhost()?, call.exchange_named("exchange"), target(&call)?);
    call.user.check_binding(&vhost, source, target)?;
    let body = call.json().await?;
    let fields = Fields::of(&body)?;
    let (key, arguments) =
        (fields.text_or_number("routing_key")?.unwrap_or_default(), fields.table("arguments")?);
    call.user.check_binding_key(&vhost, source, &key)?;
    vhost.bind(source, target, &key, &arguments).await?;
    let parts = [call.named("destination"), &properties_key(&key, &arguments)]
        .map(|part| utf8_percent_encode(part, ESCAPED).to_string().replace("%7E", "~"));
    Ok((StatusCode::CREATED, [(header::LOCATION, parts.join("/"))]).into_response())
}

pub async fn delete(call: Call) -> Reply {
    let (vhost, source, target) = (call.own_vhost()?, call.exchange_named("exchange"), target(&call)?);
    call.user.check_binding(&vhost, source, target)?;
    let binding = named_binding(&call, &vhost)?;
    call.user.check_binding_key(&vhost, source, &binding.key)?;
    vhost.unbind(source, target, &binding.key, &binding.arguments).await?;
    done()
}

fn target(call: &Call) -> Result<Target<'_>, Failure> {
    match call.named("kind") {
        "q" => Ok(Target::Queue(call.named("destination"), None)),
        "e" => Ok(Target::Exchange(call.exchange_named("destination"))),
        _ => Err(Failure::missing()),
    }
}

/// The bindings between the two ends in the path. Ends that are not there have none.
fn named_pair(call: &Call, vhost: &Vhost) -> Result<Vec<Binding>, Failure> {
    let mut bindings = leading_to(vhost, target(call)?).unwrap_or_default();
    bindings.retain(|binding| *binding.source == *call.exchange_named("exchange"));
    Ok(bindings)
}

/// Tools that build a properties key themselves escape it in their own ways.
fn named_binding(call: &Call, vhost: &Vhost) -> Result<Binding, Failure> {
    let (named, mut bindings) = (call.named("key"), named_pair(call, vhost)?);
    let plain: Vec<u8> = percent_decode_str(&named.replace('+', " ")).collect();
    let exact = bindings.iter().position(|it| properties_key(&it.key, &it.arguments) == named);
    let loose = || bindings.iter().position(|it| it.arguments.is_empty() && it.key.as_bytes() == plain);
    let at = exact.or_else(loose).or_missing()?;
    Ok(bindings.swap_remove(at))
}

fn implicit(queue: &Arc<Queue>) -> Binding {
    let destination = Destination::Queue(Arc::clone(queue));
    Binding { source: "".into(), destination, key: queue.name.to_string(), arguments: Table::new() }
}

fn leading_from(vhost: &Vhost, exchange: &Exchange) -> Vec<Binding> {
    if exchange.name.is_empty() {
        return vhost.queues().iter().map(|declared| implicit(&declared.queue)).collect();
    }
    write::in_order(vhost.bindings_from(exchange))
}

fn leading_to(vhost: &Vhost, target: Target<'_>) -> Result<Vec<Binding>, Error> {
    Ok(write::in_order(match target {
        Target::Exchange(name) => {
            vhost.bindings_to(&Destination::Exchange(Arc::clone(&vhost.exchange(name)?.name)))
        }
        Target::Queue(name, _) => {
            let default = implicit(&vhost.find_queue(name)?.queue);
            vhost.bindings_to(&default.destination).into_iter().chain([default]).collect()
        }
    }))
}

/// Names a binding among those between the same two ends.
fn properties_key(key: &str, arguments: &Table) -> String {
    let key = utf8_percent_encode(key, ESCAPED).to_string().replace("%20", "+");
    if arguments.is_empty() {
        return if key.is_empty() { "~".into() } else { key };
    }
    let mut encoded: Vec<u8> = Vec::new();
    arguments.encode_canonical(&mut encoded);
    format!("{key}~{}", BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(encoded)[..9]))
}

fn describe(Row(vhost, binding): &Row) -> json::Binding {
    let properties_key = Some(properties_key(&binding.key, &binding.arguments));
    json::Binding { properties_key, ..write::binding(Some(vhost), binding) }
}

/// Lists what `bindings_of` finds in the virtual host of the path, or in all that the user may see.
async fn reply(call: &Call, bindings_of: impl Fn(&Vhost) -> Result<Vec<Binding>, Failure>) -> Reply {
    let gather = || {
        let mut rows = Vec::new();
        for vhost in call.vhosts()? {
            rows.extend(
                bindings_of(&vhost)?.into_iter().map(|binding| Row(Arc::clone(&vhost.name), binding)),
            );
        }
        Ok(rows)
    };
    listing::list(call, gather, describe).await
}
