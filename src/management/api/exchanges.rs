//! Exchanges.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value as Json, json};

use crate::engine::access::Right;
use crate::engine::topology::{Exchange, Vhost};
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::{Fields, merged};
use crate::management::listing::{self, Listing};
use crate::management::rates::{Subject, with_details};

pub async fn list(call: Call) -> Reply {
    let (listing, vhosts) = (Listing::of(&call)?, call.vhosts()?);
    let mut all: Vec<(&Arc<Vhost>, Arc<Exchange>)> =
        vhosts.iter().flat_map(|vhost| vhost.exchanges().into_iter().map(move |it| (vhost, it))).collect();
    let total = all.len();
    all.retain(|(_, exchange)| listing.admits(&exchange.name));
    listing.reply(total, &all, |(vhost, exchange), _| describe(&call, vhost, exchange))
}

pub async fn get(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let exchange = vhost.exchange(call.exchange_named("exchange")).or_missing()?;
    let mut described = describe(&call, &vhost, &exchange);
    if let Some(holding) = &exchange.holding {
        let stats = holding.stats().await.or_missing()?;
        described["messages_delayed"] = (stats.delayed + stats.ready.count).into();
    }
    listing::one(&call, described)
}

pub async fn put(call: Call) -> Reply {
    let (vhost, name) = (call.own_vhost()?, call.exchange_named("exchange"));
    let spec = read::exchange(Fields::of(&call.json().await?)?)?;
    call.user.check_exchange_declaration(&vhost, name, &spec.arguments)?;
    stored(vhost.declare_exchange(name, spec).await?.1)
}

pub async fn delete(call: Call) -> Reply {
    let name = call.exchange_named("exchange");
    let vhost = call.vhost_with(Right::Configure, "exchange", name)?;
    let exchange = vhost.exchange(name).or_missing()?;
    vhost.delete_exchange(name, Some(&exchange), call.query_flag("if-unused")?).await?;
    done()
}

fn describe(call: &Call, vhost: &Vhost, exchange: &Exchange) -> Json {
    let [dropped, returned, published] =
        [&exchange.dropped, &exchange.returned, &exchange.published].map(|it| it.get());
    let names = ["publish_in", "publish_out", "drop_unroutable", "return_unroutable"];
    let counts = [published, published.saturating_sub(dropped + returned), dropped, returned];
    let rated = call.app.rates.observe(Subject::Exchange(exchange.id), Instant::now(), counts);
    let stats = json!({ "message_stats": with_details(names.into_iter().zip(rated)) });
    let mut described = merged(write::exchange(vhost, exchange), stats);
    if let Some(policy) = vhost.exchange_policy(&exchange.name) {
        described["policy"] = policy.name.as_str().into();
    }
    described
}
