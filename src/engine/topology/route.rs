//! From an exchange to queues: through bindings, other exchanges and alternates, under every key.

use std::sync::Arc;

use ahash::AHashSet;
use smallvec::SmallVec;

use super::Vhost;
use super::bindings::Destination;
use super::exchanges::Exchange;
use crate::dispatch::{Queue, Targets};
use crate::error::Error;
use crate::message::{BCC, CC, Message, Table, TableBytes, Value};
use crate::queue::delay_ms;
use crate::routing::Matching;

/// What a route depended on beside the exchange and the key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Whether the headers had a say, so that the next message may go elsewhere.
    pub used_headers: bool,
    /// Whether the message has a `BCC` header, which consumers must not see.
    pub has_bcc: bool,
}

/// The keys that a `CC` or `BCC` header adds.
pub(super) fn extra_keys(headers: TableBytes<'_>, name: &str) -> Result<Vec<Vec<u8>>, Error> {
    match headers.get(name) {
        None => Ok(Vec::new()),
        Some(Value::Array(items)) => {
            let text = |item: Value| if let Value::String(key) = item { Some(key) } else { None };
            Ok(items.into_iter().filter_map(text).collect())
        }
        Some(other) => Err(Error::invalid(format!(
            "invalid message: the header '{name}' must be an array of strings, not of type '{}'",
            other.type_name()
        ))),
    }
}

/// The message as `queue` is to get it, if that is not as it stands. An exchange that delays it still
/// has to route it, and a queue with a dead-letter exchange hides the header itself.
pub fn without_bcc(message: &Message, queue: &Queue) -> Option<Message> {
    let rules = queue.rules();
    let needs_keys = rules.forwards || rules.dead_letter_exchange.is_some();
    (!needs_keys).then(|| message.with_headers(&[BCC], &Table::new()))
}

impl Route {
    /// Whether `headers` add keys. A route that was kept for one key then does not hold.
    #[inline]
    pub fn has_copies(headers: TableBytes<'_>) -> bool {
        !headers.0.is_empty()
            && headers.entries().any(|(name, _)| name == CC.as_bytes() || name == BCC.as_bytes())
    }
}

impl Vhost {
    /// Calls `found` with each queue that the message reaches from `start`, perhaps more than once.
    #[inline]
    pub fn route(
        &self,
        start: &Exchange,
        key: &[u8],
        message: &Message,
        found: &mut impl FnMut(&Arc<Queue>),
    ) -> Result<Route, Error> {
        let headers: TableBytes<'_> = message.header_bytes();
        let mut route: Route = Route::default();
        let mut copies: Vec<Vec<u8>> = Vec::new();
        if Route::has_copies(headers) {
            copies = [extra_keys(headers, CC)?, extra_keys(headers, BCC)?].concat();
            route = Route { used_headers: true, has_bcc: headers.find(BCC).is_some() };
        }
        let keys = || std::iter::once(key).chain(copies.iter().map(Vec::as_slice));
        let mut onward: SmallVec<[Arc<str>; 2]> = SmallVec::new();
        route.used_headers |= self.hop(start, keys(), message, &mut onward, found);
        if !onward.is_empty() {
            let mut seen: AHashSet<Arc<str>> = AHashSet::from([Arc::clone(&start.name)]);
            while let Some(name) = onward.pop() {
                if let Some(exchange) =
                    self.exchanges.load().get(&name).filter(|_| seen.insert(Arc::clone(&name)))
                {
                    route.used_headers |= self.hop(exchange, keys(), message, &mut onward, found);
                }
            }
        }
        Ok(route)
    }

    /// Routes through one exchange, and returns whether the headers had a say.
    #[inline]
    fn hop<'k>(
        &self,
        exchange: &Exchange,
        keys: impl Iterator<Item = &'k [u8]>,
        message: &Message,
        onward: &mut SmallVec<[Arc<str>; 2]>,
        found: &mut impl FnMut(&Arc<Queue>),
    ) -> bool {
        if exchange.name.is_empty() {
            let names = keys.filter_map(|key| str::from_utf8(key).ok());
            names.for_each(|name| self.with_queue(name, |declared| found(&declared.queue)));
            return false;
        }
        if let Some(holding) = exchange.holding.as_ref().filter(|_| delay_ms(message).is_some()) {
            found(holding);
            return true;
        }
        let routes = exchange.routes.load();
        let mut has_match: bool = false;
        for key in keys {
            routes.router.route(key, message.header_bytes(), &mut |destination| {
                has_match = true;
                match destination {
                    Destination::Queue(queue) => found(queue),
                    Destination::Exchange(name) => onward.push(Arc::clone(name)),
                }
            });
        }
        if let Some(alternate) = routes.alternate.as_ref().filter(|_| !has_match) {
            onward.push(Arc::clone(alternate));
        }
        exchange.matching == Matching::Headers || exchange.holding.is_some()
    }

    /// Like [`route`](Vhost::route), with each queue once in `to`.
    pub fn route_into(
        &self,
        start: &Exchange,
        key: &[u8],
        message: &Message,
        to: &mut Targets,
    ) -> Result<Route, Error> {
        let route: Route = self.route(start, key, message, &mut |queue| to.push(Arc::clone(queue)))?;
        to.sort_unstable_by_key(|queue| queue.id);
        to.dedup();
        Ok(route)
    }
}
