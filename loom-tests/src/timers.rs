//! The engine's own timers call a queue back, whatever their thread is doing when it asks.
//!
//! Under loom a sleep never ends by itself, so a request that goes unheard shows as a deadlock.

use std::sync::{Arc, Weak};

use leveret::Message;
use leveret::internals::concurrent::{
    Arrival, ConsumerSpec, Counter, Host, Meter, Outbound, Queue, Rules, Services, SharedWindow,
    Subscription, Targets, Timers, block_on, park_until,
};

use crate::explore::{Part, assert_reached, explore_interleavings, race, reach, with};
use crate::stage::{SetClock, body};

/// A host with the real timers.
struct Timed {
    timers: Arc<Timers>,
    clock: Arc<SetClock>,
    /// How far the clock moves between a request and the wake that follows it.
    jump_us: Counter,
}

impl Host for Timed {
    fn name(&self) -> &str {
        "/"
    }

    fn request_tick(&self, queue: &Arc<Queue>, at_us: u64) {
        reach(if at_us == 0 { "a pending turn" } else { "a deadline" });
        self.timers.request(queue, at_us);
    }

    fn wake_timers(&self, at_us: u64) {
        self.clock.0.add(self.jump_us.get());
        self.timers.wake(at_us);
    }

    fn route(&self, _: &Queue, _: &Rules, outbound: &Outbound, _: &mut Targets) -> Message {
        outbound.entry.message.clone()
    }

    fn forget(&self, _: &Arc<Queue>) {}
}

/// Runs the part that `prepare` gives beside the timers' thread. The part returns what has to outlive the race.
fn beside_the_timers<P: Part<Vec<Subscription>>>(prepare: fn(&Arc<Queue>, &Arc<Timed>) -> P) {
    explore_interleavings(2, move || {
        let (clock, meter) = (Arc::new(SetClock(Counter::new(1))), Meter::new(u64::MAX, || ()));
        let services = Services {
            clock: clock.clone(),
            store: None,
            meter,
            ids: Counter::new(2),
            first_seq: 0,
            activity: Default::default(),
            sample_us: Arc::new(Counter::new(1)),
        };
        let host =
            Arc::new(Timed { timers: Timers::for_model(clock.clone()), clock, jump_us: Counter::default() });
        let weak: Weak<Timed> = Arc::downgrade(&host);
        let queue = Queue::new(1, "jobs".into(), false, Rules::default(), &Arc::new(services), weak);
        let part = prepare(&queue, &host);
        let use_and_stop = with(&host, |host| (part(), host.timers.stop()));
        race(use_and_stop, with(&host, |host| host.timers.run()));
    });
}

fn receive(consumer: &mut Subscription) -> String {
    body(&park_until(None, |waker| consumer.poll_next(waker)).unwrap().unwrap())
}

fn publish_delayed(queue: &Arc<Queue>, word: &str, delay_ms: i64) {
    let mut message = Message::builder(word).header("x-delay", delay_ms).build().unwrap();
    assert!(queue.publish_one(&mut message, Arrival { may_wait: true, ..Arrival::default() }));
}

/// Each consumer's ring takes two, so handing out the five that wait takes more than a holder's budget.
#[test]
fn the_timers_call_back_a_queue_that_has_paused() {
    beside_the_timers(|queue, _| {
        let (window, spec) = (Arc::new(SharedWindow::default()), ConsumerSpec::default());
        let spec = ConsumerSpec { window: Some(Arc::clone(&window)), ..spec };
        let mut consumers = [(); 3].map(|()| block_on(queue.subscribe(spec.clone())).unwrap());
        window.set_limit(1);
        ["a", "b", "c", "d", "e", "f"].into_iter().for_each(|word| publish_delayed(queue, word, 0));
        move || {
            window.set_limit(0);
            let received = consumers.each_mut().map(|consumer| receive(consumer) + &receive(consumer));
            assert_eq!(received, ["ad", "be", "cf"]);
            consumers.into()
        }
    });
    assert_reached(&["a pending turn"]);
}

#[test]
fn the_timers_hear_of_an_earlier_deadline() {
    beside_the_timers(|queue, host| {
        let (queue, host) = (Arc::clone(queue), Arc::clone(host));
        let mut consumer = block_on(queue.subscribe(ConsumerSpec::default())).unwrap();
        publish_delayed(&queue, "late", 60_000);
        move || {
            // The delay is over by the time that the timers are woken, as their own sleep would never end.
            host.jump_us.set(5000);
            publish_delayed(&queue, "soon", 1);
            assert_eq!(receive(&mut consumer), "soon");
            vec![consumer]
        }
    });
    assert_reached(&["a deadline"]);
}
