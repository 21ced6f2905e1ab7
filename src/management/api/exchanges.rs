//! Exchanges.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::access::Right;
use crate::engine::topology::{Exchange, Vhost, ignored_exchange_arguments};
use crate::management::app::App;
use crate::management::call::Call;
use crate::management::counts::Count;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item, Listing};
use crate::management::ranges::Ranges;
use crate::management::rates::{Kind, Subject};
use crate::management::stats;

struct Row(Arc<Vhost>, Arc<Exchange>);

impl Item for Row {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.1.name))
    }
}

pub async fn list(call: Call) -> Reply {
    let rows_of =
        |vhost: Arc<Vhost>| vhost.exchanges().into_iter().map(move |it| Row(Arc::clone(&vhost), it));
    let (listing, ranges) = (Listing::of(&call)?, Ranges::of(&call).await?);
    let selection = listing.select(|| Ok(call.vhosts()?.into_iter().flat_map(rows_of).collect())).await?;
    prime_rates(&call.app, listing.candidates(&selection)).await;
    listing.reply(&selection, |at| describe(&call.app, &ranges, &selection.items[at])).await
}

pub async fn get(call: Call) -> Reply {
    let (vhost, ranges) = (call.vhost()?, Ranges::of(&call).await?);
    let exchange = vhost.exchange(call.exchange_named("exchange")).or_missing()?;
    let row = Row(vhost, exchange);
    prime_rates(&call.app, std::slice::from_ref(&row)).await;
    listing::one(&call, describe(&call.app, &ranges, &row).await.or_missing()?).await
}

pub async fn put(call: Call) -> Reply {
    let (vhost, name) = (call.own_vhost()?, call.exchange_named("exchange"));
    let spec = read::exchange(Fields::of(&call.json().await?)?, false)?;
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

async fn prime_rates(app: &App, rows: &[Row]) {
    let observe = |at: usize| async move {
        let Row(_, exchange) = &rows[at];
        stats::with_rates(app, Subject::Exchange(exchange.id), stats::of_exchange(exchange).await?)
            .is_measured()
    };
    stats::prime_rates(app, Kind::Exchanges, rows.len(), observe).await;
}

/// `None` if a delaying exchange has been deleted.
async fn describe(app: &App, ranges: &Ranges<'_>, Row(vhost, exchange): &Row) -> Option<json::Exchange> {
    let counts = stats::of_exchange(exchange).await?;
    let rated = stats::with_rates(app, Subject::Exchange(exchange.id), counts);
    Some(json::Exchange {
        definition: write::exchange(Some(&vhost.name), exchange),
        message_stats: ranges.of_exchange(exchange.id, &rated),
        ignored_arguments: ignored_exchange_arguments(&exchange.spec),
        policy: vhost.exchange_policy(&exchange.name).map(|policy| policy.name.clone()),
        messages_delayed: exchange.holding.as_ref().map(|_| counts[Count::Delayed]),
    })
}
