//! A countdown over everyone who has a part in one batch: its queues, and the store.
//!
//! 1. The owner of the [`Receipt`] hands out [`Share`]s, and a share can be split further.
//! 2. A share ends in [`done`](Share::done). One that is merely dropped fails the batch, so no
//!    accident can end in a confirm.
//! 3. Work that the owner does itself is covered by a [`Pledge`], which fails the batch in the same way.
//! 4. The last share to end wakes the owner, who then sees all that the others wrote.
//!
//! Model: `a_receipt_completes_only_after_every_share`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Poll, Waker};

use super::contain;
use super::primitives::{AtomicBool, AtomicUsize, AtomicWaker};
use super::stack::Stack;

struct Countdown {
    shares: AtomicUsize,
    failed: AtomicBool,
    refused: Stack<u32>,
    duplicates: Stack<u32>,
    deleted: Stack<u32>,
    waker: AtomicWaker,
}

/// The waiting end.
pub struct Receipt(Arc<Countdown>);

/// One party's part in a batch.
#[must_use = "a share that is dropped fails its batch"]
pub struct Share {
    countdown: Arc<Countdown>,
    done: bool,
}

/// How a batch ended.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Some party could not do its part, so no message of the batch is known to be safe.
    pub failed: bool,
    /// The indexes in the batch of the messages that a queue refused, ascending.
    pub refused: Vec<u32>,
    /// The indexes of those that a queue dropped as duplicates, ascending.
    pub duplicates: Vec<u32>,
    /// The indexes of those that met a deleted queue, ascending.
    pub deleted: Vec<u32>,
}

/// A part that the receipt's owner does before it looks at the verdict. Unlike a [`Share`], it costs
/// nothing when all goes well.
#[must_use = "a pledge that is dropped fails its batch"]
pub struct Pledge<'a>(&'a Countdown);

impl Pledge<'_> {
    /// Ends this part well.
    #[inline]
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Pledge<'_> {
    fn drop(&mut self) {
        // Relaxed: the borrow ends before the owner can take the verdict.
        self.0.failed.store(true, Relaxed);
    }
}

#[inline]
fn take_sorted(indexes: &Stack<u32>) -> Vec<u32> {
    if indexes.is_empty() {
        return Vec::new();
    }
    let mut indexes: Vec<u32> = indexes.take().collect();
    indexes.sort_unstable();
    indexes.dedup();
    indexes
}

impl Default for Receipt {
    fn default() -> Receipt {
        Receipt(Arc::new(Countdown {
            shares: AtomicUsize::new(0),
            failed: AtomicBool::new(false),
            refused: Stack::default(),
            duplicates: Stack::default(),
            deleted: Stack::default(),
            waker: AtomicWaker::new(),
        }))
    }
}

impl Receipt {
    /// Adds a party.
    pub fn share(&self) -> Share {
        Share::of(&self.0)
    }

    /// Begins a part that the caller does itself.
    #[inline]
    pub fn pledge(&self) -> Pledge<'_> {
        Pledge(&self.0)
    }

    /// Takes the verdict if every share has ended, which leaves the receipt fit for another batch.
    pub fn try_take(&mut self) -> Option<Verdict> {
        // Acquire pairs with the Release in `Share::drop`: each party's writes are seen.
        if self.0.shares.load(Acquire) != 0 {
            return None;
        }
        let failed = self.0.failed.load(Relaxed);
        self.0.failed.store(false, Relaxed);
        Some(Verdict { failed, ..self.take_notes() })
    }

    /// Takes what the queues have noted so far, as a verdict that has not failed. For an owner who knows by
    /// other means that the queues have had their say, and does not wait for the store.
    pub fn take_notes(&mut self) -> Verdict {
        let Countdown { refused, duplicates, deleted, .. } = &*self.0;
        let (refused, duplicates, deleted) =
            (take_sorted(refused), take_sorted(duplicates), take_sorted(deleted));
        Verdict { failed: false, refused, duplicates, deleted }
    }

    /// Like [`try_take`](Receipt::try_take), and otherwise has `waker` woken by the last share.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Verdict> {
        let verdict: Option<Verdict> = self.try_take().or_else(|| {
            self.0.waker.register(waker);
            self.try_take()
        });
        verdict.map_or(Poll::Pending, Poll::Ready)
    }

    /// Waits for the verdict.
    pub async fn verdict(mut self) -> Verdict {
        std::future::poll_fn(|context| self.poll(context.waker())).await
    }
}

impl Share {
    fn of(countdown: &Arc<Countdown>) -> Share {
        // Relaxed: whoever adds a share holds the receipt or another share, so zero is not observed.
        countdown.shares.fetch_add(1, Relaxed);
        Share { countdown: Arc::clone(countdown), done: false }
    }

    /// Adds another party to the same batch.
    pub fn split(&self) -> Share {
        Share::of(&self.countdown)
    }

    /// Notes that the message at `index` in the batch was refused.
    pub fn refuse(&self, index: u32) {
        self.countdown.refused.push(index);
    }

    /// Notes that the message at `index` in the batch was dropped as a duplicate.
    pub fn note_duplicate(&self, index: u32) {
        self.countdown.duplicates.push(index);
    }

    /// Notes that the message at `index` in the batch met a deleted queue.
    pub fn note_deleted(&self, index: u32) {
        self.countdown.deleted.push(index);
    }

    /// Ends this part well.
    pub fn done(mut self) {
        self.done = true;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if !self.done {
            self.countdown.failed.store(true, Relaxed);
        }
        if self.countdown.shares.fetch_sub(1, Release) == 1 {
            contain(|| self.countdown.waker.wake());
        }
    }
}
