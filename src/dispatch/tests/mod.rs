//! Helpers for driving a queue by hand. A command is made to wait by sending it while the test holds the turn.

mod accounts;
mod batches;
mod faults;
mod late_rows;
mod stored;

use std::sync::{Arc, Weak};
use std::task::{Poll, Wake, Waker};

use super::*;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{
    Admission, Arrival, Backlog, Cause, Clock, Deduplication, Entry, Flag, Outbound, Outcome, Rules, Step,
    Storage,
};
use crate::store::{Batch, FakeDisk, Op, Options, Read, Store};
use crate::sync::{Counter, Gate, Latch, Meter, Receipt, block_on};

/// A clock that stands still, and a host whose timers have stopped.
#[derive(Default)]
struct Still {
    /// How often a queue has left its turn pending.
    pauses: Counter,
    forgotten: Counter,
    dead_letters: Latch<Arc<Queue>>,
}

impl Clock for Still {
    fn now_us(&self) -> u64 {
        1
    }
}

impl Host for Still {
    fn name(&self) -> &str {
        "/"
    }

    fn request_tick(&self, _: &Arc<Queue>, at_us: u64) {
        self.pauses.add((at_us == 0).into());
    }

    fn wake_timers(&self, _: u64) {}

    fn route(&self, _: &Queue, _: &Rules, outbound: &Outbound, to: &mut Targets) -> Message {
        to.extend(self.dead_letters.get().cloned());
        outbound.entry.message.clone()
    }

    fn forget(&self, _: &Arc<Queue>) {
        self.forgotten.add(1);
    }
}

fn queue_in(host: Weak<Still>) -> Arc<Queue> {
    queue_on(Meter::new(u64::MAX, || ()), host)
}

fn queue_on(meter: Arc<Meter>, host: Weak<Still>) -> Arc<Queue> {
    let services = Arc::new(Services {
        clock: Arc::new(Still::default()),
        store: None,
        meter,
        ids: Counter::new(1),
        first_seq: 0,
        activity: Default::default(),
        sample_us: Default::default(),
    });
    Queue::new(1, "jobs".into(), false, Rules::default(), &services, host)
}

fn queue() -> Arc<Queue> {
    queue_in(Weak::new())
}

fn publish(queue: &Arc<Queue>, body: &str) {
    queue.publish([(0, Message::from(body))].into_iter(), Arrival::default(), None);
}

fn subscribe(queue: &Arc<Queue>, window: Option<&Arc<SharedWindow>>) -> Subscription {
    block_on(queue.subscribe(ConsumerSpec { window: window.cloned(), ..ConsumerSpec::default() })).unwrap()
}

fn next(consumer: &mut Subscription) -> Entry {
    consumer.try_next().unwrap().expect("a delivery")
}

fn while_held<R>(queue: &Arc<Queue>, send: impl FnOnce() -> R) -> R {
    let held = queue.turn().try_hold(Gate::Open).unwrap();
    let result = send();
    queue.hold(held, |_| ());
    result
}

fn is_answered<T>(answer: Answer<T>) -> bool {
    std::pin::pin!(answer).poll(&mut std::task::Context::from_waker(Waker::noop())).is_ready()
}

/// A durable queue on a simulated disk.
fn stored_queue(rules: Rules, memory_limit: u64) -> Arc<Queue> {
    let store = Store::open_on(Arc::new(FakeDisk::new(0, 1 << 30)), Options::default()).unwrap().0;
    let (clock, meter) = (Arc::new(Still::default()), Meter::new(memory_limit, || ()));
    let services = Arc::new(Services {
        clock,
        store: Some(store),
        meter,
        ids: Counter::new(2),
        first_seq: 0,
        activity: Default::default(),
        sample_us: Default::default(),
    });
    services.record(vec![Op::Create { scope: 1, durable: true }]);
    Queue::new(1, "jobs".into(), true, rules, &services, Weak::<Still>::new())
}

fn stored_bodies(queue: &Queue) -> Vec<Vec<u8>> {
    let (sender, page) = std::sync::mpsc::channel();
    let reply = Box::new(move |page| sender.send(page).unwrap());
    queue.services().store.as_ref().unwrap().read(Read {
        scope: 1,
        first: 0,
        last: u64::MAX,
        max_bytes: usize::MAX,
        reply,
    });
    page.recv().unwrap().unwrap().entries.iter().map(|stored| stored.message.body().to_vec()).collect()
}

fn ruled(rules: Rules) -> Arc<Queue> {
    let queue = queue();
    block_on(queue.set_rules(rules)).unwrap();
    queue
}

fn subscribe_as(queue: &Arc<Queue>, spec: ConsumerSpec) -> Subscription {
    block_on(queue.subscribe(spec)).unwrap()
}

fn stats(queue: &Arc<Queue>) -> Stats {
    block_on(queue.stats()).unwrap()
}
