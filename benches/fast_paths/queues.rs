//! From a publish to its ack, within one queue.

use std::hint::black_box;
use std::iter::once;
use std::sync::Arc;
use std::thread;

use leveret::internals::engine::{
    Acks, Arrival, ConsumerSpec, Owner, Queue, QueueSpec, Settings, Subscription, block_on,
};
use leveret::internals::{BiasedOwner, FastPath};
use leveret::{Engine, Message, Wait};

use super::Pair;
use super::support::Cost;
use super::support::cases::{self, Leveret};

const BODY: &[u8] = &[7; 16];
const PREFETCH: u32 = 256;
const BATCH: u64 = 64;
/// A thread caches the snapshot of a queue with no more consumers than this.
const MAX_CACHED_CONSUMERS: usize = 16;
const INLINE_BYTES: usize = 32;

pub(super) const PAIRS: &[Pair] = &[
    Pair { name: "direct path, one thread", plain: "the turn", run: direct::<false> },
    Pair { name: "direct path, two threads", plain: "the turn", run: direct::<true> },
    Pair {
        name: "snapshot cached by thread",
        plain: "17 consumers for 16, so it is loaded",
        run: cached_snapshot,
    },
    Pair { name: "one commit for a run", plain: "the direct path for each", run: one_commit },
    Pair { name: "tight loops, to a consumer", plain: "the rules for each", run: tight_loops::<BATCH> },
    Pair { name: "tight loops, through the backlog", plain: "the rules for each", run: tight_loops::<2048> },
    Pair { name: "acks together", plain: "one by one", run: acks_together },
    Pair { name: "inline body", plain: "33 bytes for 32, so it is allocated", run: inline_body },
    Pair { name: "spinning before parking, round trip", plain: "`Wait::Park`", run: spinning },
    Pair {
        name: "prefetch hints, `stream`",
        plain: "none",
        run: |is_fast, count| FastPath::Prefetch.switched(is_fast, || case("stream", count)),
    },
    Pair {
        name: "short hold, through the backlog",
        plain: "a whole hold",
        run: |is_fast, count| FastPath::ShortHold.switched(is_fast, || one_by_one_behind(count)),
    },
    Pair {
        name: "letting deliveries gather, `stream`",
        plain: "looking at once",
        run: |is_fast, count| FastPath::Gather.switched(is_fast, || case("stream", count)),
    },
    Pair {
        name: "looking again at a held turn, `publishers`",
        plain: "leaving a command at once",
        run: |is_fast, count| FastPath::LookAgain.switched(is_fast, || case("publishers", count)),
    },
    Pair { name: "biased count, by itself", plain: "`Arc`", run: biased_count },
];

/// Runs one of the cases of the benchmark `dispatch`.
fn case(name: &str, count: u64) -> Cost {
    (cases::all::<Leveret>().into_iter().find(|case| case.name == name).unwrap().run)(count)
}

/// A queue with its consumers, below the library's handles.
struct Rig {
    queue: Arc<Queue>,
    consumers: Vec<Subscription>,
    _engine: Owner,
}

impl Rig {
    fn new(consumers: usize) -> Rig {
        let engine = Owner::in_memory(Settings::default()).unwrap();
        let vhost = engine.vhosts.get("/").unwrap();
        let queue =
            block_on(vhost.declare_queue("jobs", QueueSpec::default(), None)).unwrap().0.queue.clone();
        let subscribe =
            |_| block_on(queue.subscribe(ConsumerSpec { prefetch: PREFETCH, ..ConsumerSpec::default() }));
        Rig { consumers: (0..consumers).map(subscribe).map(Result::unwrap).collect(), queue, _engine: engine }
    }
}

fn message() -> Message {
    black_box(BODY).into()
}

fn publish(queue: &Arc<Queue>, mut message: Message) {
    assert!(queue.publish_one(&mut message, Arrival::default()));
}

fn receive_and_ack(consumer: &mut Subscription) {
    let entry = loop {
        match consumer.try_next().unwrap() {
            Some(entry) => break entry,
            None => thread::yield_now(),
        }
    };
    consumer.acker().ack(entry);
}

fn direct<const IS_THREADED: bool>(is_fast: bool, count: u64) -> Cost {
    let Rig { queue, consumers, .. } = &mut Rig::new(1);
    let send = || match is_fast {
        true => publish(queue, message()),
        false => queue.publish(once(message()).map(|message| (0, message)), Arrival::default(), None),
    };
    Cost::of(count, || {
        if IS_THREADED {
            thread::scope(|scope| {
                scope.spawn(|| (0..count).for_each(|_| send()));
                (0..count).for_each(|_| receive_and_ack(&mut consumers[0]));
            });
        } else {
            for _ in 0..count {
                send();
                receive_and_ack(&mut consumers[0]);
            }
        }
    })
}

fn cached_snapshot(is_fast: bool, count: u64) -> Cost {
    let Rig { queue, consumers, .. } = &mut Rig::new(MAX_CACHED_CONSUMERS + usize::from(!is_fast));
    Cost::of(count, || {
        for index in (0..consumers.len()).cycle().take(count as usize) {
            publish(queue, message());
            receive_and_ack(&mut consumers[index]);
        }
    })
}

fn one_commit(is_fast: bool, count: u64) -> Cost {
    let (Rig { queue, consumers, .. }, mut batch) = (&mut Rig::new(1), Vec::new());
    Cost::of(count, || {
        for _ in 0..count / BATCH {
            batch.extend((0..BATCH).map(|_| (0, message())));
            match is_fast {
                true => queue.publish_each(&mut batch, Arrival::default(), None),
                false => batch.drain(..).for_each(|(_, message)| publish(queue, message)),
            }
            (0..BATCH).for_each(|_| receive_and_ack(&mut consumers[0]));
        }
    })
}

/// Publishes `BURST` messages in one hold of the turn. Those past the prefetch go to the backlog.
fn tight_loops<const BURST: u64>(is_fast: bool, count: u64) -> Cost {
    let (Rig { queue, consumers, .. }, count) = (&mut Rig::new(1), count.next_multiple_of(BURST));
    queue.allow_fast_paths(is_fast);
    Cost::of(count, || {
        for _ in 0..count / BURST {
            queue.publish((0..BURST as u32).map(|index| (index, message())), Arrival::default(), None);
            (0..BURST).for_each(|_| receive_and_ack(&mut consumers[0]));
        }
    })
}

/// Publishes messages one by one, far past the prefetch, before it takes any.
fn one_by_one_behind(count: u64) -> Cost {
    let Rig { queue, consumers, .. } = &mut Rig::new(1);
    Cost::of(count, || {
        (0..count).for_each(|_| publish(queue, message()));
        (0..count).for_each(|_| receive_and_ack(&mut consumers[0]));
    })
}

fn acks_together(is_fast: bool, count: u64) -> Cost {
    let (Rig { queue, consumers, .. }, mut acks) = (&mut Rig::new(1), Acks::default());
    let consumer = &mut consumers[0];
    Cost::of(count, || {
        for _ in 0..count / BATCH {
            queue.publish((0..BATCH as u32).map(|index| (index, message())), Arrival::default(), None);
            if is_fast {
                (0..BATCH).for_each(|_| acks.add(consumer.try_next().unwrap().unwrap()));
                consumer.acker().ack_all(&mut acks);
            } else {
                (0..BATCH).for_each(|_| receive_and_ack(consumer));
            }
        }
    })
}

/// This has the system's allocator, as an application does unless it chooses another.
fn inline_body(is_fast: bool, count: u64) -> Cost {
    let (Rig { queue, consumers, .. }, body) =
        (&mut Rig::new(1), vec![7; INLINE_BYTES + usize::from(!is_fast)]);
    Cost::of(count, || {
        for _ in 0..count {
            publish(queue, black_box(&body[..]).into());
            receive_and_ack(&mut consumers[0]);
        }
    })
}

fn spinning(is_fast: bool, count: u64) -> Cost {
    // A trip with parking takes some hundred times as long as a message of the other pairs.
    let (engine, count) = (Engine::in_memory(), count / 32);
    let wait = if is_fast { Wait::SpinThenPark } else { Wait::Park };
    let [ping, pong] = ["ping", "pong"].map(|name| engine.queue(name).declare().unwrap());
    let [mut pinged, mut ponged] = [&ping, &pong].map(|queue| queue.consumer().wait(wait).start().unwrap());
    Cost::of(count, || {
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..count {
                    pinged.recv().unwrap().ack();
                    pong.publish(BODY).unwrap();
                }
            });
            for _ in 0..count {
                ping.publish(BODY).unwrap();
                ponged.recv().unwrap().ack();
            }
        });
    })
}

/// Each delivery of the library makes and drops one reference, so set the saving against `solo` in `dispatch`.
fn biased_count(is_fast: bool, count: u64) -> Cost {
    let (mut biased, plain) = (BiasedOwner::new(0_u64), Arc::new(0_u64));
    Cost::of(count, || match is_fast {
        true => (0..count).for_each(|_| drop(black_box(biased.new_ref()))),
        false => (0..count).for_each(|_| drop(black_box(Arc::clone(&plain)))),
    })
}
