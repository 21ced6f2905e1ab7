//! What a real queue needs around it in a model: a host, a clock, and a consumer that keeps notes.
//!
//! Under loom a ring has two slots and 2 KiB, and a holder's budget is three, so a few messages fill the one and
//! exhaust the other.

use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, Waker};

use leveret::Message;
use leveret::internals::concurrent::{
    Arrival, Cause, Clock, ConsumerSpec, Counter, Entry, Host, Meter, Outbound, Outcome, Queue, Receipt,
    Rules, Services, Subscription, Targets,
};
use leveret::internals::store::Store;

use crate::explore::{Part, reach, with};

pub const REQUEUE: Outcome = Outcome::Requeue(Cause::Failure);

/// The host of a model's queues. It orders nothing between threads.
pub struct Stage {
    pub services: Arc<Services>,
    pub clock: Arc<SetClock>,
    /// Queues that have left their turn pending.
    pending: Mutex<Vec<Arc<Queue>>>,
    /// Where dead letters go, by the name of the exchange.
    queues: [OnceLock<Weak<Queue>>; 2],
}

/// A clock that shows what it is set to.
pub struct SetClock(pub Counter);

impl Clock for SetClock {
    fn now_us(&self) -> u64 {
        self.0.get()
    }
}

impl Host for Stage {
    fn name(&self) -> &str {
        "/"
    }

    fn request_tick(&self, queue: &Arc<Queue>, at_us: u64) {
        if at_us == 0 {
            reach("a pending turn");
            self.pending.lock().unwrap().push(Arc::clone(queue));
        }
    }

    fn wake_timers(&self, _: u64) {}

    fn route(&self, from: &Queue, _: &Rules, letter: &Outbound, to: &mut Targets) -> Message {
        to.extend(self.queues[1 - from.id as usize].get().and_then(Weak::upgrade));
        letter.entry.message.clone()
    }

    fn forget(&self, _: &Arc<Queue>) {}
}

impl Stage {
    pub fn new(store: Option<Store>) -> Arc<Stage> {
        let (clock, meter) = (Arc::new(SetClock(Counter::new(1))), Meter::new(u64::MAX, || ()));
        let services = Services {
            clock: clock.clone(),
            store,
            meter,
            ids: Counter::new(2),
            first_seq: 0,
            activity: Default::default(),
            sample_us: Arc::new(Counter::new(1)),
        };
        Arc::new(Stage {
            services: Arc::new(services),
            clock,
            pending: Mutex::default(),
            queues: Default::default(),
        })
    }

    /// Adds one of at most two queues, each of which gets the other's dead letters.
    pub fn queue(self: &Arc<Stage>, rules: Rules) -> Jobs {
        let id = self.queues.iter().position(|queue| queue.get().is_none()).unwrap();
        let host: Weak<Stage> = Arc::downgrade(self);
        let queue = Queue::new(id as u64, "jobs".into(), true, rules, &self.services, host);
        self.queues[id].get_or_init(|| Arc::downgrade(&queue));
        Jobs { queue, stage: Arc::clone(self) }
    }

    /// Does what the timer thread would. It touches no queue that has not asked, so a stall stays one.
    pub fn run_timers(&self) {
        let next = || self.pending.lock().unwrap().pop();
        std::iter::from_fn(next).for_each(|queue| queue.tick());
    }
}

/// A queue on its stage.
#[derive(Clone)]
pub struct Jobs {
    pub queue: Arc<Queue>,
    pub stage: Arc<Stage>,
}

impl Jobs {
    /// A plain queue by itself.
    pub fn plain() -> Jobs {
        Stage::new(None).queue(Rules::default())
    }

    /// Publishes one message for each word. Each takes the direct path if it can.
    pub fn publish(&self, words: &str) {
        words.split(' ').for_each(|word| _ = self.queue.publish_one(&mut message(word), Arrival::default()));
    }

    /// Publishes as a connection does with the messages of one read.
    pub fn publish_each(&self, words: &str) {
        self.queue.publish_each(
            &mut (0..).zip(words.split(' ').map(message)).collect(),
            Arrival::default(),
            None,
        );
    }

    pub fn publish_batch(&self, words: &str, receipt: Option<&Receipt>) {
        let messages: Vec<(u32, Message)> = (0..).zip(words.split(' ').map(message)).collect();
        self.queue.publish(messages.into_iter(), Arrival::default(), receipt);
    }

    pub fn publisher(&self, words: &'static str) -> Box<dyn Part<()>> {
        with(self, move |jobs| jobs.publish(words))
    }

    /// For the thread that runs the model, outside a race.
    pub fn answer<T>(&self, question: impl Future<Output = T>) -> T {
        let mut question = pin!(question);
        let mut poll = || question.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let Poll::Ready(answer) = Some(poll()).filter(Poll::is_ready).unwrap_or_else(|| {
            self.stage.run_timers();
            poll()
        }) else {
            panic!("a question is stranded");
        };
        answer
    }

    /// Adds a consumer with that prefetch, or zero for none.
    pub fn worker(&self, prefetch: u32) -> Worker {
        self.worker_with(ConsumerSpec { prefetch, ..ConsumerSpec::default() })
    }

    pub fn worker_with(&self, spec: ConsumerSpec) -> Worker {
        self.worker_on(self.answer(self.queue.subscribe(spec)).unwrap())
    }

    pub fn worker_on(&self, subscription: Subscription) -> Worker {
        Worker { subscription, seen: Vec::new(), stage: Arc::clone(&self.stage) }
    }
}

/// A consumer that notes each body that it takes.
pub struct Worker {
    pub subscription: Subscription,
    pub seen: Vec<String>,
    stage: Arc<Stage>,
}

pub fn message(word: &str) -> Message {
    Message::builder(word).persistent(true).build().unwrap()
}

pub fn body(entry: &Entry) -> String {
    String::from_utf8_lossy(entry.message.body()).into()
}

impl Worker {
    pub fn take(&mut self) -> Option<Entry> {
        self.subscription.try_next().ok()?.inspect(|entry| self.seen.push(body(entry)))
    }

    pub fn ack(&self, entry: Entry) {
        self.subscription.acker().ack(entry);
    }

    /// Tries that many times to take a delivery and ack it.
    pub fn work(mut self, tries: usize) -> Worker {
        for _ in 0..tries {
            self.take().into_iter().for_each(|entry| self.ack(entry));
        }
        self
    }

    /// After a race: takes all that comes without an ack.
    pub fn take_all(&mut self) -> Vec<Entry> {
        let next = || {
            self.stage.run_timers();
            self.take()
        };
        std::iter::from_fn(next).collect()
    }

    /// After a race: takes and acks until nothing more comes, and returns all that it ever took.
    pub fn finish(&mut self) -> String {
        while let taken = self.take_all()
            && !taken.is_empty()
        {
            taken.into_iter().for_each(|entry| self.ack(entry));
        }
        self.seen.join(" ")
    }
}

pub fn sorted(words: &str) -> String {
    let mut words: Vec<&str> = words.split_whitespace().collect();
    words.sort_unstable();
    words.join(" ")
}
