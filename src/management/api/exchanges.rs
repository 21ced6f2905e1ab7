//! Exchanges.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use crate::engine::access::Right;
use crate::engine::topology::{Exchange, Vhost};
use crate::management::app::App;
use crate::management::call::Call;
use crate::management::counts::{Count, Counts};
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item, Listing};
use crate::management::rates::Subject;

struct Row(Arc<Vhost>, Arc<Exchange>);

impl Item for Row {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(Cow::Borrowed(&self.1.name))
    }
}

pub async fn list(call: Call) -> Reply {
    let rows_of =
        |vhost: Arc<Vhost>| vhost.exchanges().into_iter().map(move |it| Row(Arc::clone(&vhost), it));
    let listing = Listing::of(&call)?;
    let selection = listing.select(|| Ok(call.vhosts()?.into_iter().flat_map(rows_of).collect())).await?;
    listing.reply(&selection, |at| describe(&call.app, &selection.items[at])).await
}

pub async fn get(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let exchange = vhost.exchange(call.exchange_named("exchange")).or_missing()?;
    listing::one(&call, describe(&call.app, &Row(vhost, exchange)).await.or_missing()?).await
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

/// `None` if a delaying exchange has been deleted.
async fn describe(app: &App, Row(vhost, exchange): &Row) -> Option<json::Exchange> {
    let mut counts = match &exchange.holding {
        Some(holding) => Counts::of_holding_queue(&holding.stats().await.ok()?),
        None => Counts::default(),
    };
    counts.add(&Counts::of_exchange(exchange));
    let [published, dropped, returned, held] =
        [Count::Published, Count::Dropped, Count::Returned, Count::Delayed].map(|count| counts[count]);
    let sent_on = published.saturating_sub(dropped + returned + held);
    let [published, sent_on, dropped, returned] = app.rates.observe(
        Subject::Exchange(exchange.id),
        Instant::now(),
        [published, sent_on, dropped, returned],
    );
    Some(json::Exchange {
        definition: write::exchange(Some(&vhost.name), exchange),
        message_stats: json::ExchangeStats::default()
            .publish_in(published)
            .publish_out(sent_on)
            .drop_unroutable(dropped)
            .return_unroutable(returned),
        policy: vhost.exchange_policy(&exchange.name).map(|policy| policy.name.clone()),
        messages_delayed: exchange.holding.as_ref().map(|_| held),
    })
}
