//! From an exchange to queues: through bindings, other exchanges and alternates, under every key.

use std::sync::Arc;

use smallvec::SmallVec;

use super::directory::Directory;
use super::exchange::{Destination, Exchange};
use crate::dispatch::Queue;
use crate::engine::visited::Visited;
use crate::error::Error;
use crate::message::{BCC, CC, Message, TableBytes, Value};
use crate::queue::delay_ms;

/// Finds the queues of messages in one virtual host. Every publish and dead letter is routed here.
///
/// It takes no lock. A usual route allocates nothing after warm-up: one with no `CC` or `BCC` header, that
/// leads on to at most a few exchanges.
#[derive(Clone, Copy)]
pub struct Router<'a>(pub(super) &'a Directory);

/// What a route depended on beside the exchange and the key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Whether the headers had a say, so that the next message may go elsewhere.
    pub used_headers: bool,
    /// Whether the message has a `BCC` header, which consumers must not see.
    pub has_bcc: bool,
}

/// The exchanges that a message has yet to pass, by name.
type Onward = SmallVec<[Arc<str>; 8]>;

/// The keys that the header `name`, which is `CC` or `BCC`, adds.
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

impl Route {
    /// Whether `headers` add keys, so that a route which was cached for the routing key does not hold.
    #[inline]
    pub fn has_extra_keys(headers: TableBytes<'_>) -> bool {
        !headers.0.is_empty()
            && headers.entries().any(|(name, _)| name == CC.as_bytes() || name == BCC.as_bytes())
    }

    /// The keys that the `CC` and `BCC` headers add.
    pub fn extra_keys(headers: TableBytes<'_>) -> Result<Vec<Vec<u8>>, Error> {
        Ok([extra_keys(headers, CC)?, extra_keys(headers, BCC)?].concat())
    }

    /// The copy of `message` that `queue` gets. A `BCC` header stays only for a queue that may route the
    /// message again: a delaying exchange's, or one with a dead-letter exchange, which hides it by itself.
    #[inline]
    pub fn copy_for(self, queue: &Queue, message: &Message) -> Message {
        let routes_again = || queue.has_rule(|rules| rules.forwards || rules.dead_letter_exchange.is_some());
        if self.has_bcc && !routes_again() { message.without_bcc() } else { message.clone() }
    }
}

impl Router<'_> {
    /// Calls `deliver` once with each queue that `message` reaches from `start`, and that queue's copy.
    /// Returns how many there were.
    #[inline]
    pub fn distribute(
        self,
        start: &Exchange,
        key: &[u8],
        message: &Message,
        mut deliver: impl FnMut(&Arc<Queue>, Message),
    ) -> Result<usize, Error> {
        let mut reached = Visited::default();
        let found = |queue: &Arc<Queue>, route: Route| {
            if reached.insert(queue.id) {
                deliver(queue, route.copy_for(queue, message));
            }
        };
        self.trace(start, key, message, found, |passed, went_on| passed.count_forwarded(1, went_on))?;
        Ok(reached.len())
    }

    /// Calls `found` with each queue that `message` reaches from `start`, perhaps more than once, and with
    /// what makes its copy. Only a malformed `CC` or `BCC` header is an error, and then nothing is found.
    #[inline]
    pub fn route(
        self,
        start: &Exchange,
        key: &[u8],
        message: &Message,
        found: impl FnMut(&Arc<Queue>, Route),
    ) -> Result<Route, Error> {
        self.trace(start, key, message, found, |_, _| {})
    }

    /// Like [`route`](Router::route). It also calls `passed` once with each exchange after `start`, and with
    /// whether the message went on from there.
    #[inline]
    pub fn trace(
        self,
        start: &Exchange,
        key: &[u8],
        message: &Message,
        mut found: impl FnMut(&Arc<Queue>, Route),
        mut passed: impl FnMut(&Arc<Exchange>, bool),
    ) -> Result<Route, Error> {
        let headers = message.header_bytes();
        let (mut route, mut more_keys) = (Route::default(), Vec::new());
        if Route::has_extra_keys(headers) {
            more_keys = Route::extra_keys(headers)?;
            route = Route { used_headers: true, has_bcc: headers.find(BCC).is_some() };
        }
        let mut pass = |exchange: &Exchange, onward: &mut Onward| {
            route.used_headers |= exchange.reads_headers();
            let keys = std::iter::once(key).chain(more_keys.iter().map(Vec::as_slice));
            let (before, mut has_queue) = (onward.len(), false);
            self.hop(exchange, keys, message, onward, |queue| {
                has_queue = true;
                found(queue, route);
            });
            has_queue || onward.len() > before
        };
        let mut onward = Onward::new();
        pass(start, &mut onward);
        if !onward.is_empty() {
            let mut seen = Visited::default();
            seen.insert(start.id);
            while let Some(name) = onward.pop() {
                self.0.with_exchange(&name, |next| {
                    seen.insert(next.id).then(|| passed(next, pass(next, &mut onward)))
                });
            }
        }
        Ok(route)
    }

    /// Routes through one exchange.
    #[inline]
    fn hop<'k>(
        self,
        exchange: &Exchange,
        keys: impl Iterator<Item = &'k [u8]>,
        message: &Message,
        onward: &mut Onward,
        mut found: impl FnMut(&Arc<Queue>),
    ) {
        if exchange.name.is_empty() {
            for name in keys.filter_map(|key| str::from_utf8(key).ok()) {
                self.0.with_queue(name, |declared| found(&declared.queue));
            }
        } else if let Some(holding) = exchange.holding.as_ref().filter(|_| delay_ms(message).is_some()) {
            found(holding);
        } else {
            exchange.lookup(keys, message, |destination| match destination {
                Destination::Queue(queue) => found(queue),
                Destination::Exchange(name) => onward.push(Arc::clone(name)),
            });
        }
    }
}
