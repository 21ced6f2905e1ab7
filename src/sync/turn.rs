//! Flat combining for one queue: the right to run it, the inbox of those who wanted that meanwhile, and
//! the gate that says who may go round it, all in one atomic word.
//!
//! The word is the address of a stack of commands, with flags in its low bits.
//!
//! 1. Whoever sets `HELD` alone may touch the guarded state, until it clears the flag.
//! 2. One exchange either wins the turn or leaves a command for the holder, so no sender waits.
//! 3. [`Held::release`] fails if a command has arrived, so none is stranded. [`Held::pause`] always
//!    succeeds and sets `PENDING`; its caller must see to it that somebody calls [`Turn::resume`].
//! 4. [`Turn::try_hold`] wins only an idle turn, so a command never overtakes an earlier one.
//! 5. The exchange that wins the turn or leaves a command also narrows the [`Gate`] as far as its caller
//!    asks. Only a release widens it. So the gate is never wider than a waiting command needs.
//! 6. Used nodes go back to the senders through `spares`, which is only filled when empty and only
//!    emptied whole.
//!
//! Models: `a_turn_runs_every_command_once_in_each_senders_order`,
//! `a_paused_turn_is_picked_up_by_whoever_comes_next`, `a_direct_publish_never_overtakes_a_requeued_message`,
//! `a_poll_finds_a_message_whose_publish_has_returned`.

use std::mem;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::primitives::{AtomicUsize, UnsafeCell};
use super::stack::{Chain, EMPTY, Node};

const HELD: usize = 1;
const PENDING: usize = 2;
const SHUT: usize = 4;
const CHECKED: usize = 8;
const GATE: usize = SHUT | CHECKED;
const FLAGS: usize = HELD | PENDING | GATE;

/// How many used nodes a turn keeps for its senders. The rest are freed.
const MAX_SPARES: usize = 512;

/// Which publishers may get by without the turn, or without its answer. From the widest to the narrowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(usize)]
pub enum Gate {
    /// A publisher may go straight to a consumer.
    Open = 0,
    /// A publisher must go through the turn, but can leave its message there and go on.
    Shut = SHUT,
    /// A publisher must also wait for its message's verdict.
    Checked = GATE,
}

/// State `S` that one thread at a time works on, and the commands `C` that wait for it.
pub struct Turn<S, C> {
    word: AtomicUsize,
    spares: AtomicUsize,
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
pub struct Held<'a, S, C> {
    turn: &'a Turn<S, C>,
    /// The word's flags as the holder last saw them. They change only together with the inbox.
    flags: usize,
    /// Whether the word may hold commands. The holder learns of later ones when its release fails.
    has_arrivals: bool,
}

// SAFETY: the state and the commands move between threads, but only the holder refers to them.
unsafe impl<S: Send, C: Send> Send for Turn<S, C> {}
// SAFETY: as above.
unsafe impl<S: Send, C: Send> Sync for Turn<S, C> {}

impl<C> Default for Spares<C> {
    fn default() -> Spares<C> {
        Spares(Chain::new())
    }
}

/// The address of the newest command in `word`.
fn inbox(word: usize) -> usize {
    word & !FLAGS
}

#[inline(always)]
fn gate_of(word: usize) -> Gate {
    match word & GATE {
        0 => Gate::Open,
        SHUT => Gate::Shut,
        _ => Gate::Checked,
    }
}

impl<S, C> Turn<S, C> {
    /// An idle turn.
    pub fn new(state: S, gate: Gate) -> Turn<S, C> {
        const { assert!(align_of::<Node<C>>() > FLAGS) };
        let guarded = Guarded { state, taken: Chain::new(), used: Spares::default(), used_count: 0 };
        Turn {
            word: AtomicUsize::new(gate as usize),
            spares: AtomicUsize::new(EMPTY),
            guarded: UnsafeCell::new(guarded),
        }
    }

    /// The gate as it stands.
    #[inline(always)]
    pub fn gate(&self) -> Gate {
        gate_of(self.observe())
    }

    /// Whether the gate is narrowed and some command may be yet to run.
    #[inline]
    pub fn is_shut_and_busy(&self) -> bool {
        let word = self.observe();
        word & SHUT != 0 && word & !GATE != 0
    }

    #[inline(always)]
    fn observe(&self) -> usize {
        // Acquire pairs with the Release in `Held::release`: what the holder left is seen.
        self.word.load(Acquire)
    }

    /// Whether the turn was held a moment ago.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed) & HELD != 0
    }

    /// Wins the turn and narrows the gate to `gate`, if nobody holds the turn and nothing waits in it.
    #[inline]
    pub fn try_hold(&self, gate: Gate) -> Option<Held<'_, S, C>> {
        // A queue whose turn is in demand is usually shut.
        let mut idle = SHUT;
        loop {
            let flags = idle | HELD | gate as usize;
            // Acquire pairs with the Release in `Held::release`: the last holder's work is seen.
            match self.word.compare_exchange(idle, flags, Acquire, Relaxed) {
                Ok(_) => return Some(Held { turn: self, flags, has_arrivals: false }),
                Err(seen) if seen & !GATE == 0 => idle = seen,
                Err(_) => return None,
            }
        }
    }

    /// Leaves a command and narrows the gate to `gate`. Wins the turn as well if nobody holds it.
    pub fn submit(&self, command: C, gate: Gate, spares: &mut Spares<C>) -> Option<Held<'_, S, C>> {
        self.win(self.push(command, HELD | gate as usize, 0, spares).ok()?)
    }

    /// Like [`submit`](Turn::submit) with [`Gate::Shut`], for a publisher that will not wait for a verdict.
    ///
    /// # Errors
    ///
    /// Hands the command back if the gate is [`Gate::Checked`].
    pub fn submit_unchecked(
        &self,
        command: C,
        spares: &mut Spares<C>,
    ) -> Result<Option<Held<'_, S, C>>, Option<C>> {
        self.push(command, HELD | SHUT, CHECKED, spares).map(|word| self.win(word))
    }

    fn win(&self, word_before: usize) -> Option<Held<'_, S, C>> {
        (word_before & HELD == 0).then_some(Held { turn: self, flags: HELD, has_arrivals: true })
    }

    /// Leaves a command without trying for the turn. The caller must [`resume`](Turn::resume) later.
    pub fn leave(&self, command: C, gate: Gate, spares: &mut Spares<C>) {
        drop(self.push(command, gate as usize, 0, spares));
    }

    /// Wins the turn if there is work in it and nobody holds it.
    pub fn resume(&self) -> Option<Held<'_, S, C>> {
        // Always an exchange, since a plain load might miss a pause and strand its work.
        let mut word = PENDING | SHUT;
        loop {
            // Acquire pairs with the Release in `Held::release` and `Held::pause`.
            match self.word.compare_exchange(word, (word & !PENDING) | HELD, Acquire, Relaxed) {
                Ok(_) => return Some(Held { turn: self, flags: (word & GATE) | HELD, has_arrivals: true }),
                Err(seen) if seen & !GATE == 0 || seen & HELD != 0 => return None,
                Err(seen) => word = seen,
            }
        }
    }

    /// Adds a command and sets `flags`, unless one of `unless` is set. Returns the word as it was.
    fn push(
        &self,
        command: C,
        flags: usize,
        unless: usize,
        spares: &mut Spares<C>,
    ) -> Result<usize, Option<C>> {
        if spares.0.is_empty() && self.spares.load(Relaxed) != EMPTY {
            // Acquire pairs with the Release in `Held::offer_spares`: the holder is done with them.
            let offered = self.spares.swap(EMPTY, Acquire);
            // SAFETY: the swap leaves the nodes to this thread alone.
            spares.0 = unsafe { Chain::from_address(offered) };
        }
        let node = spares.0.pop_node().unwrap_or_else(|| Node::boxed(None));
        // SAFETY: the node is ours until the exchange succeeds.
        unsafe { Node::fill(node, Some(command)) };
        // A guess. Reading the word first would move its cache line twice.
        let mut word = HELD | SHUT;
        while word & unless == 0 {
            // SAFETY: as above.
            unsafe { Node::link(node, inbox(word)) };
            let pushed = node.expose_provenance() | flags | (word & (HELD | GATE));
            // Release pairs with the Acquire in `Held::take_command`, for the node. Acquire pairs with the
            // Release of the last holder, for when this wins the turn.
            match self.word.compare_exchange_weak(word, pushed, AcqRel, Relaxed) {
                Ok(_) => return Ok(word),
                Err(seen) => word = seen,
            }
        }
        // SAFETY: the node never left us, and came from a `Box`.
        unsafe {
            let command = Node::fill(node, None);
            spares.0.push_node(node);
            Err(command)
        }
    }
}

impl<'a, S, C> Held<'a, S, C> {
    #[inline(always)]
    fn guarded(&mut self) -> &mut Guarded<S, C> {
        // SAFETY: there is one `Held` at a time (rule 1), and it is borrowed mutably.
        self.turn.guarded.with_mut(|guarded| unsafe { &mut *guarded })
    }

    /// What the turn guards.
    #[inline(always)]
    pub fn state(&mut self) -> &mut S {
        &mut self.guarded().state
    }

    /// The gate as it was when the turn was won with [`Turn::try_hold`].
    #[inline(always)]
    pub fn gate(&self) -> Gate {
        gate_of(self.flags)
    }

    /// The oldest command that has not run, of those that came before the turn was won or a release failed.
    #[inline]
    pub fn next_command(&mut self) -> Option<C> {
        if self.has_arrivals || !self.guarded().taken.is_empty() { self.take_command() } else { None }
    }

    fn take_command(&mut self) -> Option<C> {
        if self.guarded().taken.is_empty() {
            // Acquire pairs with the Release in `push`: each node is written before it is read.
            let word = self.turn.word.fetch_and(FLAGS, Acquire);
            (self.flags, self.has_arrivals) = (word & FLAGS, false);
            // SAFETY: that has left the nodes to this thread alone.
            self.guarded().taken = unsafe { Chain::reversed(inbox(word)) };
        }
        let guarded = self.guarded();
        let node = guarded.taken.pop_node()?;
        // SAFETY: the node has left its chain, came from a `Box`, and is kept or freed just once.
        let command = unsafe {
            let command = Node::fill(node, None);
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
        if self.turn.spares.load(Relaxed) == EMPTY {
            let guarded = self.guarded();
            guarded.used_count = 0;
            let used = mem::take(&mut guarded.used).0.into_address();
            // A swap and not a store, to keep its place among the senders' swaps under loom.
            self.turn.spares.swap(used, Release);
        }
    }

    /// Lets go and sets the gate, unless a command waits.
    ///
    /// # Errors
    ///
    /// Hands the turn back if there is more to run.
    #[inline]
    pub fn release(mut self, gate: Gate) -> Result<(), Held<'a, S, C>> {
        if !self.guarded().taken.is_empty() {
            return Err(self);
        }
        // Release pairs with the Acquire of whoever wins the turn next, or passes its gate.
        self.turn
            .word
            .compare_exchange(self.flags, gate as usize, Release, Relaxed)
            .map(drop)
            .map_err(|_| Held { has_arrivals: true, ..self })
    }

    /// Lets go with work left over. The gate is at least shut until that is done.
    pub fn pause(self) {
        // Release pairs with the Acquire of whoever wins the turn next.
        let _ = self.turn.word.fetch_update(Release, Relaxed, |word| Some((word & !HELD) | PENDING | SHUT));
    }
}

impl<S, C> Drop for Turn<S, C> {
    fn drop(&mut self) {
        // SAFETY: nobody else can reach the turn any more, so its two lists are ours.
        unsafe {
            drop(Chain::<C>::reversed(inbox(self.word.load(Relaxed))));
            drop(Chain::<C>::from_address(self.spares.load(Relaxed)));
        }
    }
}
