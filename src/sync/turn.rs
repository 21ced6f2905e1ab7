//! The right to run one queue, and the inbox of those who wanted it meanwhile, in one atomic word.
//!
//! The word is a pointer to a pile of commands, with two flags in its low bits.
//!
//! 1. Whoever sets `HELD` alone may touch the guarded state, until it clears the flag.
//! 2. One exchange either wins the turn or leaves a command for the holder, so nobody waits.
//! 3. [`Held::release`] fails if a command has arrived, so none is stranded. [`Held::pause`] always
//!    succeeds and sets `PENDING`; its caller must see to it that somebody calls [`Turn::resume`].
//! 4. [`Turn::try_hold`] wins only an idle turn, so a command never overtakes an earlier one.
//! 5. Used nodes go back to the senders through `spares`, which is only filled when empty and only
//!    emptied whole.
//!
//! Models: `a_turn_runs_every_command_once_in_each_senders_order`,
//! `a_paused_turn_is_picked_up_by_whoever_comes_next`.

use std::mem;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::primitives::{AtomicPtr, UnsafeCell};
use super::stack::{Chain, Node};

const HELD: usize = 1;
const PENDING: usize = 2;
const FLAGS: usize = HELD | PENDING;

/// How many used nodes a turn keeps for its senders. The rest are freed.
const MAX_SPARES: usize = 512;

/// State `S` that one thread at a time works on, and the commands `C` that wait for it.
pub struct Turn<S, C> {
    word: AtomicPtr<Node<C>>,
    spares: AtomicPtr<Node<C>>,
    guarded: UnsafeCell<Guarded<S, C>>,
}

struct Guarded<S, C> {
    state: S,
    /// Commands that have left the word and are yet to run, oldest first.
    taken: Chain<C>,
    used: Spares<C>,
    used_count: usize,
}

/// Empty nodes that one thread owns, so that leaving a command does not allocate.
pub struct Spares<C>(Chain<C>);

/// Proof of holding the turn. Dropping it leaves the turn held for good.
#[must_use = "a turn must be released or paused"]
pub struct Held<'a, S, C>(&'a Turn<S, C>);

// SAFETY: the state and the commands move between threads, but only the holder refers to them.
unsafe impl<S: Send, C: Send> Send for Turn<S, C> {}
// SAFETY: as above.
unsafe impl<S: Send, C: Send> Sync for Turn<S, C> {}

impl<C> Default for Spares<C> {
    fn default() -> Spares<C> {
        Spares(Chain::new())
    }
}

fn pile<C>(word: *mut Node<C>) -> *mut Node<C> {
    word.map_addr(|address| address & !FLAGS)
}

impl<S, C> Turn<S, C> {
    /// An idle turn.
    pub fn new(state: S) -> Turn<S, C> {
        Turn {
            word: AtomicPtr::new(ptr::null_mut()),
            spares: AtomicPtr::new(ptr::null_mut()),
            guarded: UnsafeCell::new(Guarded {
                state,
                taken: Chain::new(),
                used: Spares::default(),
                used_count: 0,
            }),
        }
    }

    /// Wins the turn if nobody holds it and nothing waits in it.
    #[inline]
    pub fn try_hold(&self) -> Option<Held<'_, S, C>> {
        // Acquire pairs with the Release in `Held::release`: the last holder's work is seen.
        let won =
            self.word.compare_exchange(ptr::null_mut(), ptr::without_provenance_mut(HELD), Acquire, Relaxed);
        won.ok().map(|_| Held(self))
    }

    /// Whether the turn was held a moment ago.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed).addr() & HELD != 0
    }

    /// Whether every command that was sent before this call has run.
    #[inline]
    pub fn is_idle(&self) -> bool {
        // Acquire pairs with the Release in `Held::release`: what those commands did is seen.
        self.word.load(Acquire).is_null()
    }

    /// Leaves a command, and wins the turn as well if nobody holds it.
    pub fn submit(&self, command: C, spares: &mut Spares<C>) -> Option<Held<'_, S, C>> {
        if self.push(command, spares, HELD) & HELD == 0 { Some(Held(self)) } else { None }
    }

    /// Leaves a command without trying for the turn. The caller must [`resume`](Turn::resume) later.
    pub fn leave(&self, command: C, spares: &mut Spares<C>) {
        self.push(command, spares, 0);
    }

    /// Wins the turn if there is work in it and nobody holds it.
    pub fn resume(&self) -> Option<Held<'_, S, C>> {
        // Always an exchange, since a plain load might miss a pause and strand its work.
        let mut word: *mut Node<C> = ptr::without_provenance_mut(PENDING);
        loop {
            let held: *mut Node<C> = pile(word).map_addr(|address| address | HELD);
            // Acquire pairs with the Release in `Held::release` and `Held::pause`.
            match self.word.compare_exchange(word, held, Acquire, Relaxed) {
                Ok(_) => return Some(Held(self)),
                Err(seen) if seen.is_null() || seen.addr() & HELD != 0 => return None,
                Err(seen) => word = seen,
            }
        }
    }

    /// Returns the flags that the word had.
    fn push(&self, command: C, spares: &mut Spares<C>, flags: usize) -> usize {
        if spares.0.is_empty() && !self.spares.load(Relaxed).is_null() {
            // Acquire pairs with the Release in `Held::offer_spares`: the holder is done with them.
            let offered: *mut Node<C> = self.spares.swap(ptr::null_mut(), Acquire);
            // SAFETY: the swap leaves the nodes to this thread alone.
            spares.0 = unsafe { Chain::from_raw(offered) };
        }
        let node: *mut Node<C> = spares.0.pop_node().unwrap_or_else(|| Node::boxed(None));
        // SAFETY: the node is ours until the exchange succeeds.
        unsafe { Node::fill(node, Some(command)) };
        let mut word: *mut Node<C> = self.word.load(Relaxed);
        loop {
            // SAFETY: as above.
            unsafe { Node::link(node, pile(word)) };
            let pushed: *mut Node<C> = node.map_addr(|address| address | flags | (word.addr() & HELD));
            // Release pairs with the Acquire in `Held::next`, for the node. Acquire pairs with the
            // Release of the last holder, for when this wins the turn.
            match self.word.compare_exchange_weak(word, pushed, AcqRel, Relaxed) {
                Ok(_) => return word.addr() & FLAGS,
                Err(seen) => word = seen,
            }
        }
    }
}

impl<'a, S, C> Held<'a, S, C> {
    #[inline(always)]
    fn guarded(&mut self) -> &mut Guarded<S, C> {
        // SAFETY: there is one `Held` at a time (rule 1), and it is borrowed mutably.
        self.0.guarded.with_mut(|guarded| unsafe { &mut *guarded })
    }

    /// What the turn guards.
    #[inline(always)]
    pub fn state(&mut self) -> &mut S {
        &mut self.guarded().state
    }

    /// The oldest command that has not run.
    #[inline]
    pub fn next_command(&mut self) -> Option<C> {
        if self.guarded().taken.is_empty() && pile(self.0.word.load(Relaxed)).is_null() {
            return None;
        }
        self.take_command()
    }

    fn take_command(&mut self) -> Option<C> {
        if self.guarded().taken.is_empty() {
            // Acquire pairs with the Release in `push`: each node is written before it is read.
            let word: *mut Node<C> = self.0.word.swap(ptr::without_provenance_mut(HELD), Acquire);
            // SAFETY: the swap leaves the nodes to this thread alone.
            self.guarded().taken = unsafe { Chain::reversed(pile(word)) };
        }
        let guarded: &mut Guarded<S, C> = self.guarded();
        let node: *mut Node<C> = guarded.taken.pop_node()?;
        // SAFETY: the node has left its chain, came from a `Box`, and is kept or freed just once.
        let command: Option<C> = unsafe {
            let command: Option<C> = Node::fill(node, None);
            if guarded.used_count < MAX_SPARES {
                guarded.used.0.push_node(node);
                guarded.used_count += 1;
            } else {
                drop(Box::from_raw(node));
            }
            command
        };
        if guarded.taken.is_empty() {
            self.offer_spares();
        }
        command
    }

    fn offer_spares(&mut self) {
        // Only the holder fills `spares`, so once seen empty it stays so.
        if self.0.spares.load(Relaxed).is_null() {
            let guarded: &mut Guarded<S, C> = self.guarded();
            guarded.used_count = 0;
            let used: *mut Node<C> = mem::take(&mut guarded.used).0.into_raw();
            // A swap and not a store, to keep its place among the senders' swaps under loom.
            self.0.spares.swap(used, Release);
        }
    }

    /// Lets go, unless a command waits.
    ///
    /// # Errors
    ///
    /// Hands the turn back if there is more to run.
    #[inline]
    pub fn release(mut self) -> Result<(), Held<'a, S, C>> {
        if !self.guarded().taken.is_empty() {
            return Err(self);
        }
        // Release pairs with the Acquire of whoever wins the turn next.
        let idle = self.0.word.compare_exchange(
            ptr::without_provenance_mut(HELD),
            ptr::null_mut(),
            Release,
            Relaxed,
        );
        idle.map(drop).map_err(|_| self)
    }

    /// Lets go with work left over.
    pub fn pause(self) {
        let paused = |word: *mut Node<C>| Some(pile(word).map_addr(|address| address | PENDING));
        // Release pairs with the Acquire of whoever wins the turn next.
        let _always: Result<_, _> = self.0.word.fetch_update(Release, Relaxed, paused);
    }
}

impl<S, C> Drop for Turn<S, C> {
    fn drop(&mut self) {
        // SAFETY: nobody else can reach the turn any more, so its two lists are ours.
        unsafe {
            drop(Chain::reversed(pile(self.word.load(Relaxed))));
            drop(Chain::from_raw(self.spares.load(Relaxed)));
        }
    }
}
