//! Runs a model under loom, and the small tools that models share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Arc, Once};
use std::task::{Wake, Waker};

use leveret::internals::concurrent::{ALLOWS_STALE_LOADS, Counter};
use loom::thread::JoinHandle;

/// In words. Loom's default is too small for a panic's report.
const STACK_SIZE: usize = 0x4000;

// Loom runs all the threads of a model on the thread of its test, so they share these.
thread_local! {
    static IS_REVERSED: Cell<bool> = const { Cell::new(false) };
    static REACHED: RefCell<BTreeSet<&'static str>> = const { RefCell::new(BTreeSet::new()) };
}

/// Runs `model` in every way that takes at most `preemptions`, or as many as `LOOM_MAX_PREEMPTIONS` says.
///
/// It does so twice, with each race's threads started in opposite orders. Loom remembers only the last
/// access to an atomic, so from one order alone it can overlook a load that races with a later
/// load-and-exchange.
pub fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    report_panics_at_once();
    let model = Arc::new(model);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 5000;
    let executions = Arc::new(Counter::default());
    for is_reversed in [false, true] {
        IS_REVERSED.set(is_reversed);
        let (model, executions) = (Arc::clone(&model), Arc::clone(&executions));
        builder.check(move || {
            executions.add(1);
            model();
        });
    }
    println!("{}: {} executions", std::thread::current().name().unwrap_or_default(), executions.get());
    assert!(executions.get() > 2, "loom found no race to explore");
}

/// Like [`explore`], but every load gives the newest value. Loom still checks that each access to a slot or
/// to guarded state is ordered. It is for models that are too large to try stale loads as well, whose
/// protocols have smaller models that do.
pub fn explore_interleavings(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    ALLOWS_STALE_LOADS.set(false);
    explore(preemptions, model);
    ALLOWS_STALE_LOADS.set(true);
}

/// A failing model often aborts while it unwinds, which would lose captured output.
fn report_panics_at_once() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        std::panic::set_hook(Box::new(|panic| {
            let _ =
                writeln!(std::io::stderr(), "{} {panic}", std::thread::current().name().unwrap_or_default());
        }));
    });
}

/// Notes that this execution came to a case that the model is there for.
pub fn reach(case: &'static str) {
    REACHED.with_borrow_mut(|reached| reached.insert(case));
}

/// Fails unless each case was reached, so that a model cannot quietly stop testing its subject.
pub fn assert_reached(cases: &[&str]) {
    let reached = REACHED.take();
    cases.iter().for_each(|case| assert!(reached.contains(case), "no execution came to: {case}"));
}

/// The part of one thread in a race.
pub trait Part<T>: FnOnce() -> T + Send + 'static {}

impl<T, F: FnOnce() -> T + Send + 'static> Part<T> for F {}

fn spawn<T: Send + 'static>(part: impl Part<T>) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(STACK_SIZE).spawn(part).unwrap()
}

/// Runs two parts at once.
pub fn race<A: Send + 'static, B: Send + 'static>(a: impl Part<A>, b: impl Part<B>) -> (A, B) {
    let (a, b) = if IS_REVERSED.get() {
        let b = spawn(b);
        (spawn(a), b)
    } else {
        (spawn(a), spawn(b))
    };
    (a.join().unwrap(), b.join().unwrap())
}

/// Runs three parts at once.
pub fn race3<A: Send + 'static, B: Send + 'static, C: Send + 'static>(
    a: impl Part<A>,
    b: impl Part<B>,
    c: impl Part<C>,
) -> (A, B, C) {
    let (a, b, c) = if IS_REVERSED.get() {
        let (c, b) = (spawn(c), spawn(b));
        (spawn(a), b, c)
    } else {
        (spawn(a), spawn(b), spawn(c))
    };
    (a.join().unwrap(), b.join().unwrap(), c.join().unwrap())
}

/// A part with its own handle on something shared. The original outlives the race, since loom cannot
/// see how `std`'s `Arc` orders a last drop.
pub fn with<S: Clone + Send + 'static, T>(
    shared: &S,
    part: impl FnOnce(S) -> T + Send + 'static,
) -> Box<dyn Part<T>> {
    let shared = shared.clone();
    Box::new(move || part(shared))
}

/// Counts wakes without ordering anything, so it cannot hide a missing fence.
#[derive(Default)]
pub struct Wakes(Counter);

impl Wakes {
    pub fn waker(self: &Arc<Wakes>) -> Waker {
        Arc::clone(self).into()
    }

    pub fn count(&self) -> u64 {
        self.0.get()
    }
}

impl Wake for Wakes {
    fn wake(self: Arc<Wakes>) {
        self.0.add(1);
    }
}

/// A fact that orders nothing itself: loom lets a reader miss it unless the code under test orders the two.
#[derive(Clone, Default)]
pub struct Fact(Arc<loom::sync::atomic::AtomicBool>);

impl Fact {
    pub fn establish(&self) {
        self.0.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    pub fn is_seen(&self) -> bool {
        self.0.load(std::sync::atomic::Ordering::Relaxed)
    }
}
