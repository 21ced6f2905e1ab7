//! Tells one owner which of its many parts have work: a loop its connections, a connection its consumers.
//!
//! Each part has a [`Signal`], or a [`Waker`] made of one, that puts its key on the list. The list is
//! linked through the signals themselves, so waking allocates nothing.
//!
//! 1. Whoever sets a flag's `listed` owns its `next` until the list's owner clears `listed` again.
//! 2. The owner clears `listed` before it looks at the part, so a wake during that look lists it anew.
//! 3. The owner sleeps only after [`ReadyList::doze`] has put `ASLEEP` in an empty list. Whoever
//!    replaces that mark wakes the owner, so an owner that is awake costs nobody a system call.
//!
//! Models: `a_wake_always_reaches_a_dozing_loop`, `an_event_loop_gets_every_message_of_its_consumers`.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::task::{Wake, Waker};

use super::cells::Counter;
use super::primitives::{AtomicBool, AtomicPtr, UnsafeCell};

const ASLEEP: *mut Flag = ptr::without_provenance_mut(1);
/// The owner has gone.
const CLOSED: *mut Flag = ptr::without_provenance_mut(2);

/// The owner's end.
pub struct ReadyList(Arc<Shared>);

struct Shared {
    /// Null, one of the marks, or a flag that carries one count of its `Arc`.
    top: AtomicPtr<Flag>,
    owner: Waker,
}

/// Lists one key. Unlike a waker it runs nobody else's code, so a turn may raise it.
#[derive(Clone)]
pub struct Signal(Arc<Flag>);

struct Flag {
    /// Only the list's owner reads and writes it.
    key: Counter,
    listed: AtomicBool,
    next: UnsafeCell<*mut Flag>,
    list: Arc<Shared>,
}

// SAFETY: `next` is the only part that is not thread-safe, and rule 1 gives it one owner at a time.
unsafe impl Send for Flag {}
// SAFETY: as above.
unsafe impl Sync for Flag {}

fn flags_of(top: *mut Flag) -> *mut Flag {
    if top == ASLEEP { ptr::null_mut() } else { top }
}

impl ReadyList {
    /// An empty list, whose owner is awake.
    pub fn new(owner: Waker) -> ReadyList {
        ReadyList(Arc::new(Shared { top: AtomicPtr::new(ptr::null_mut()), owner }))
    }

    /// A signal that lists `key`.
    pub fn signal(&self, key: usize) -> Signal {
        let (key, next): (Counter, UnsafeCell<*mut Flag>) =
            (Counter::new(key as u64), UnsafeCell::new(ptr::null_mut()));
        Signal(Arc::new(Flag { key, listed: AtomicBool::new(false), next, list: Arc::clone(&self.0) }))
    }

    /// A waker that lists `key`.
    pub fn waker(&self, key: usize) -> Waker {
        Waker::from(self.signal(key).0)
    }

    /// Appends the keys that were woken, oldest first. The owner then counts as awake.
    #[inline]
    pub fn take(&mut self, keys: &mut Vec<usize>) {
        if !self.0.top.load(Relaxed).is_null() {
            let start: usize = keys.len();
            self.replace(ptr::null_mut(), |key| keys.push(key));
            keys[start..].reverse();
        }
    }

    /// Asks for the owner to be woken at the next key. Returns false if there is one already.
    #[inline]
    #[must_use = "the owner must not sleep on a list that holds keys"]
    pub fn doze(&mut self) -> bool {
        self.0
            .top
            .compare_exchange(ptr::null_mut(), ASLEEP, Relaxed, Relaxed)
            .unwrap_or_else(|seen| seen)
            .addr()
            <= ASLEEP.addr()
    }

    fn replace(&mut self, mark: *mut Flag, mut found: impl FnMut(usize)) {
        // Acquire pairs with the Release in `Flag::list`: each `next` is written.
        let mut top: *mut Flag = flags_of(self.0.top.swap(mark, Acquire));
        while !top.is_null() {
            // SAFETY: a listed flag carries a count of its `Arc`, which the swap has made ours.
            let flag: Arc<Flag> = unsafe { Arc::from_raw(top) };
            // SAFETY: `listed` is still set, so nobody writes `next` (rule 1).
            top = flag.next.with(|next| unsafe { *next });
            // Release hands `next` to the next waker. Acquire pairs with the Release of wakers that
            // found the flag listed already: their work is seen too.
            flag.listed.swap(false, AcqRel);
            found(flag.key.get() as usize);
        }
    }
}

impl Drop for ReadyList {
    fn drop(&mut self) {
        self.replace(CLOSED, drop);
    }
}

impl Signal {
    /// For the list's owner: changes the key.
    pub fn set_key(&self, key: usize) {
        self.0.key.set(key as u64);
    }

    /// Lists the key. Returns the owner's waker if the owner is asleep.
    #[inline]
    #[must_use = "the owner sleeps on unless it is woken"]
    pub fn raise(&self) -> Option<&Waker> {
        self.0.raise()
    }
}

impl Flag {
    #[inline]
    fn raise(self: &Arc<Flag>) -> Option<&Waker> {
        // AcqRel pairs with the swap in `ReadyList::replace`.
        if self.listed.swap(true, AcqRel) { None } else { self.list() }
    }

    /// For the caller that has just set `listed`.
    fn list(self: &Arc<Flag>) -> Option<&Waker> {
        let flag: *mut Flag = Arc::into_raw(Arc::clone(self)).cast_mut();
        let mut top: *mut Flag = self.list.top.load(Relaxed);
        while top != CLOSED {
            // SAFETY: rule 1.
            self.next.with_mut(|next| unsafe { *next = flags_of(top) });
            match self.list.top.compare_exchange_weak(top, flag, Release, Relaxed) {
                Ok(was) => return (was == ASLEEP).then_some(&self.list.owner),
                Err(seen) => top = seen,
            }
        }
        // SAFETY: the count made above never reached the list.
        drop(unsafe { Arc::from_raw(flag) });
        None
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Flag>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Flag>) {
        self.raise().into_iter().for_each(Waker::wake_by_ref);
    }
}
