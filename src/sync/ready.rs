//! Tells one owner which of its many parts have work: a loop its connections, a connection its consumers.
//!
//! Each part has a [`Signal`], or a [`Waker`] made of one, that puts its key on the list. The list is
//! linked through the signals themselves, so raising one allocates nothing. A thread that stops halfway
//! through holds up nobody, as whoever finds its work unfinished repeats it.
//!
//! 1. Whoever sets a flag's `RAISED` bit owns its `next` until the list's owner clears the bit again.
//! 2. The owner clears `RAISED` before it looks at the part, so a raise during that look lists it anew.
//! 3. Whoever finds a flag raised but not yet listed lists a proxy for it. So a key can come twice.
//! 4. The owner sleeps only after [`ReadyList::prepare_to_sleep`] has numbered the sleep and then found the
//!    list empty. Every raise looks at that number afterwards, and clears it only once it has woken the
//!    owner. An owner that is awake costs nobody a system call.
//! 5. The signals of a *bundle* share one flag, and have a bit each. A raise sets its bit, and then raises the
//!    flag unless that is listed. The owner takes the bits after it has cleared the flag, or a proxy for it. So it
//!    finds the bit, or the raise goes on to list the flag anew. While the flag is listed, a raise costs one atomic
//!    operation, where a flag's trip through the list costs five.
//!
//! Links are exposed addresses, for the reason that [`stack`](super::stack) gives.
//!
//! Models: `a_wake_always_reaches_a_sleeping_loop`, `an_event_loop_gets_every_message_of_its_consumers`,
//! `a_raise_that_stops_halfway_holds_up_no_other`, `a_bundled_signal_always_reaches_a_sleeping_loop`,
//! `a_bundled_raise_that_stops_halfway_holds_up_no_other`.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::{Wake, Waker};

use super::cells::Counter;
use super::primitives::{AtomicU64, AtomicUsize, UnsafeCell};

const EMPTY: usize = 0;
/// The owner has gone.
const CLOSED: usize = 1;
const RAISED: u64 = 1;
const AWAKE: u64 = 0;
/// Bits are not used again, so one signal that outlives the others keeps the keys of this many in memory.
const BUNDLE_SIGNALS: usize = if cfg!(leveret_loom) { 2 } else { 32 };

/// The owner's end of the list.
pub struct ReadyList {
    shared: Arc<Shared>,
    sleeps: u64,
    /// The latest signal that was put in a bundle.
    last_bundled: Option<Signal>,
}

struct Shared {
    /// `EMPTY`, `CLOSED`, or the address of a flag that carries one count of its `Arc`.
    top: AtomicUsize,
    /// `AWAKE`, or the number of the owner's current sleep.
    sleep: AtomicU64,
    owner: Waker,
}

/// Lists one key. Unlike a waker it runs nobody else's code, so a turn may raise it.
#[derive(Clone)]
pub struct Signal {
    flag: Arc<Flag>,
    /// Its place in the flag's bundle, if that has one.
    bit: usize,
}

struct Flag {
    keys: Keys,
    /// The `RAISED` bit, under a count of the times that it was cleared.
    state: AtomicU64,
    /// The last raised `state` whose raiser has put the flag on the list.
    listed: AtomicU64,
    next: UnsafeCell<usize>,
    list: Arc<Shared>,
}

/// What a flag stands for. Only the list's owner reads and writes the keys.
enum Keys {
    One(Counter),
    Bundle(Box<Bundle>),
    ProxyFor(Arc<Flag>),
}

#[derive(Default)]
struct Bundle {
    /// A bit for each key that was raised since the owner last took them.
    raised: AtomicU64,
    keys: [Counter; BUNDLE_SIGNALS],
}

// SAFETY: `next` is the only part that is not thread-safe, and rule 1 gives it one owner at a time.
unsafe impl Sync for Flag {}

/// A list's owner that is asleep, and has a key to look at.
#[must_use = "the owner sleeps on unless it is woken"]
pub struct SleepingOwner(Arc<Shared>);

impl ReadyList {
    /// An empty list, whose owner is awake.
    pub fn new(owner: Waker) -> ReadyList {
        let shared = Shared { top: AtomicUsize::new(EMPTY), sleep: AtomicU64::new(AWAKE), owner };
        ReadyList { shared: Arc::new(shared), sleeps: 0, last_bundled: None }
    }

    /// A signal that lists `key`.
    pub fn signal(&self, key: usize) -> Signal {
        Signal { flag: Flag::new(Keys::One(Counter::new(key as u64)), &self.shared), bit: 0 }
    }

    /// A signal that lists `key`, and is cheaper if many are raised between two takes. The keys of a bundle come
    /// together, in the order in which their signals were made.
    pub fn bundled_signal(&mut self, key: usize) -> Signal {
        let signal: Signal = match self.last_bundled.take() {
            Some(Signal { flag, bit }) if bit + 1 < BUNDLE_SIGNALS => Signal { flag, bit: bit + 1 },
            _ => Signal { flag: Flag::new(Keys::Bundle(Box::default()), &self.shared), bit: 0 },
        };
        signal.set_key(key);
        self.last_bundled.insert(signal).clone()
    }

    /// A waker that lists `key`.
    pub fn waker(&self, key: usize) -> Waker {
        Waker::from(self.signal(key).flag)
    }

    /// Appends the keys that were raised, oldest flag first. The owner then counts as awake.
    #[inline]
    pub fn take(&mut self, keys: &mut Vec<usize>) {
        self.stay_awake();
        if self.shared.top.load(Relaxed) != EMPTY {
            let start = keys.len();
            self.replace(EMPTY, |key| keys.push(key));
            keys[start..].reverse();
        }
    }

    /// Asks for the owner to be woken when a key is next listed. Returns false if the list is not empty.
    #[inline]
    #[must_use = "the owner must not sleep on a list that holds keys"]
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.sleeps += 1;
        self.shared.sleep.swap(self.sleeps, Relaxed);
        // Release pairs with the Acquire in `Flag::list`: whoever lists a flag later sees the number.
        let is_empty = self.shared.top.compare_exchange(EMPTY, EMPTY, Release, Relaxed).is_ok();
        if !is_empty {
            self.stay_awake();
        }
        is_empty
    }

    #[inline]
    fn stay_awake(&self) {
        if self.shared.sleep.load(Relaxed) != AWAKE {
            self.shared.sleep.swap(AWAKE, Relaxed);
        }
    }

    fn replace(&mut self, mark: usize, mut found: impl FnMut(usize)) {
        // Acquire pairs with the Release in `Flag::list`: each `next` is written.
        let mut top = self.shared.top.swap(mark, Acquire);
        while top != EMPTY {
            // SAFETY: a listed flag carries a count of its `Arc`, which the swap has made ours.
            let flag = unsafe { Arc::from_raw(ptr::with_exposed_provenance::<Flag>(top)) };
            // SAFETY: the flag is still raised, so nobody writes `next` (rule 1).
            top = flag.next.with(|next| unsafe { *next });
            // Release hands `next` to the next raiser. Acquire pairs with the Release of those who
            // found the flag raised already: their work is seen too.
            flag.state.fetch_add(1, AcqRel);
            flag.take_keys(&mut found);
        }
    }
}

impl Drop for ReadyList {
    fn drop(&mut self) {
        self.stay_awake();
        self.replace(CLOSED, drop);
    }
}

impl Shared {
    #[inline]
    fn wake_owner(&self) {
        let sleep = self.sleep.load(Relaxed);
        if sleep != AWAKE {
            self.owner.wake_by_ref();
            // It fails if the owner has gone to sleep again, and that sleep is a later raiser's to end.
            let _ = self.sleep.compare_exchange(sleep, AWAKE, Relaxed, Relaxed);
        }
    }
}

impl SleepingOwner {
    /// Wakes the owner, unless somebody else has by now.
    pub fn wake(self) {
        self.0.wake_owner();
    }

    pub(super) fn owns(&self, signal: &Signal) -> bool {
        Arc::ptr_eq(&self.0, &signal.flag.list)
    }
}

impl Signal {
    /// For the list's owner: changes the key.
    pub fn set_key(&self, key: usize) {
        match &self.flag.keys {
            Keys::One(own) => own.set(key as u64),
            Keys::Bundle(bundle) => bundle.keys[self.bit].set(key as u64),
            Keys::ProxyFor(_) => unreachable!("a proxy has no signal"),
        }
    }

    /// Lists the key, and wakes the owner if it is asleep.
    #[inline]
    pub fn wake(&self) {
        if self.raise() {
            self.flag.list.wake_owner();
        }
    }

    /// Lists the key, and returns whether the owner is asleep.
    #[inline]
    #[must_use = "the owner sleeps on unless it is woken"]
    pub(super) fn raise(&self) -> bool {
        match &self.flag.keys {
            Keys::Bundle(bundle) => {
                // AcqRel pairs with the swap in `Flag::take_keys`: the owner sees our work, or we see the flag cleared.
                bundle.raised.fetch_or(1 << self.bit, AcqRel);
                if !self.flag.is_listed(self.flag.state.load(Relaxed)) {
                    self.flag.raise();
                }
            }
            _ => self.flag.raise(),
        }
        self.flag.list.sleep.load(Relaxed) != AWAKE
    }

    pub(super) fn owner(&self) -> SleepingOwner {
        SleepingOwner(Arc::clone(&self.flag.list))
    }
}

impl Flag {
    fn new(keys: Keys, list: &Arc<Shared>) -> Arc<Flag> {
        Arc::new(Flag {
            keys,
            state: AtomicU64::new(0),
            listed: AtomicU64::new(0),
            next: UnsafeCell::new(EMPTY),
            list: Arc::clone(list),
        })
    }

    #[inline]
    fn raise(self: &Arc<Flag>) {
        // AcqRel pairs with the addition in `ReadyList::replace`.
        let state = self.state.fetch_or(RAISED, AcqRel);
        if state & RAISED == 0 {
            self.list();
            // Release pairs with the Acquire in `is_listed`, and passes on the sight of the owner's sleep.
            self.listed.store(state | RAISED, Release);
        } else if !self.is_listed(state) {
            self.list_proxy();
        }
    }

    /// Whether the flag is raised in `state`, and that raise has put it on the list.
    #[inline]
    fn is_listed(&self, state: u64) -> bool {
        state & RAISED != 0 && self.listed.load(Acquire) == state
    }

    /// For the list's owner, once it has cleared this flag: gives the keys that were raised, last first.
    fn take_keys(&self, found: &mut impl FnMut(usize)) {
        match &self.keys {
            Keys::One(key) => found(key.get() as usize),
            Keys::Bundle(bundle) => {
                let mut raised: u64 = bundle.raised.swap(0, AcqRel);
                while let Some(bit) = raised.checked_ilog2() {
                    raised ^= 1 << bit;
                    found(bundle.keys[bit as usize].get() as usize);
                }
            }
            Keys::ProxyFor(flag) => flag.take_keys(found),
        }
    }

    #[cold]
    fn list_proxy(self: &Arc<Flag>) {
        Flag::new(Keys::ProxyFor(Arc::clone(self)), &self.list).raise();
    }

    /// For the caller that has just raised the flag.
    fn list(self: &Arc<Flag>) {
        let flag = Arc::into_raw(Arc::clone(self));
        let mut top = self.list.top.load(Relaxed);
        while top != CLOSED {
            // SAFETY: rule 1.
            self.next.with_mut(|next| unsafe { *next = top });
            match self.list.top.compare_exchange_weak(top, flag.expose_provenance(), AcqRel, Relaxed) {
                Ok(_) => return,
                Err(seen) => top = seen,
            }
        }
        // SAFETY: the count made above never reached the list.
        drop(unsafe { Arc::from_raw(flag) });
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Flag>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Flag>) {
        self.raise();
        self.list.wake_owner();
    }
}
