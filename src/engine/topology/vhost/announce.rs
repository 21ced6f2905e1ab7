//! A virtual host's events, and the exchange through which one virtual host publishes those of all.

use std::sync::Weak;

use super::Vhost;
use crate::engine::events::{self, Event, Outlet, Recorded};
use crate::engine::topology::exchange::ExchangeSpec;
use crate::message::Head;
use crate::queue::Arrival;
use crate::store::Health;

impl Vhost {
    /// Records an event of this virtual host. Not for the holder of its lock.
    pub fn record(&self, event: Event) {
        self.shared.events.record(event.with("vhost", &*self.name));
    }

    /// Has the engine's events published here, and makes the exchange for that if it is missing.
    pub fn host_events(&self) {
        let spec = ExchangeSpec { kind: "topic".into(), internal: true, ..ExchangeSpec::default() };
        self.add_own_exchange(events::EXCHANGE, spec);
        self.shared.events.set_outlet(Weak::clone(&self.me) as Weak<dyn Outlet>);
    }
}

impl Outlet for Vhost {
    fn announce(&self, event: &Recorded) -> bool {
        let Some(exchange) = self.exchange(events::EXCHANGE).ok().filter(|it| it.has_bindings()) else {
            return true;
        };
        // Anybody can cause a refused login, so events must not grow a queue past an alarm.
        let services = &self.services;
        if services.meter.is_over() || services.store.as_ref().is_some_and(|it| it.health() != Health::Good) {
            return false;
        }
        let key = event.kind.as_bytes();
        let routed = event.to_message().and_then(|message| {
            let head = Head { exchange: events::EXCHANGE.as_bytes(), key: Some(key), ..message.head() };
            self.router().distribute(&exchange, key, &message.with_head(head), |queue, copy| {
                queue.publish(std::iter::once((0, copy)), Arrival::default(), None);
            })
        });
        // An event that nobody has asked for is no lost message.
        routed.inspect(|copies| exchange.count(u64::from(*copies > 0), 0)).is_ok()
    }
}
