//! Publisher confirms. They go out in the order of their tags, so each tag gets just one, and an ack for
//! several never covers one that is to be nacked.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use crate::sync::{Receipt, Verdict};

/// How many used receipts are kept for later batches.
const MAX_SPARE_RECEIPTS: usize = 16;

/// The answer to one publish, or to several in a row.
#[derive(Clone, Copy)]
pub struct Confirm {
    /// The number of the last publish that it answers. A channel's first is 1.
    pub tag: u64,
    /// Whether it also answers earlier ones.
    pub multiple: bool,
    /// Whether the messages were taken.
    pub is_ack: bool,
}

/// The publishes of one channel that have not been answered.
#[derive(Default)]
pub struct Confirms {
    /// The last tag whose verdict is known.
    decided: u64,
    /// The last tag that was answered. The tags after it, up to `decided`, are all to be acked.
    answered: u64,
    /// The batches after `decided`, each with its length.
    waiting: VecDeque<(u32, Receipt)>,
    waiting_count: u64,
    spare: Vec<Receipt>,
    /// Whether a message that a queue dropped as a duplicate is nacked.
    nacks_duplicates: bool,
}

impl Confirms {
    /// For a channel that has published nothing in confirm mode yet.
    pub fn new(nacks_duplicates: bool) -> Confirms {
        Confirms { nacks_duplicates, ..Confirms::default() }
    }

    /// Starts a batch of `count` messages.
    pub fn begin(&mut self, count: u32) -> &Receipt {
        self.waiting_count += u64::from(count);
        &self.waiting.push_back_mut((count, self.spare.pop().unwrap_or_default())).1
    }

    /// How many publishes wait for their verdict.
    pub fn waiting_count(&self) -> u64 {
        self.waiting_count
    }

    /// Calls `send` with every answer that is due, and returns how many publishes were acked. `waker` is
    /// woken when the next is due.
    #[inline]
    pub fn poll(&mut self, waker: &Waker, mut send: impl FnMut(Confirm)) -> u64 {
        let mut acked = 0;
        while let Some((_, receipt)) = self.waiting.front_mut()
            && let Poll::Ready(Verdict { failed, mut refused, duplicates, .. }) = receipt.poll(waker)
            && let Some((count, receipt)) = self.waiting.pop_front()
        {
            let first = self.decided + 1;
            self.decided += u64::from(count);
            self.waiting_count -= u64::from(count);
            if self.nacks_duplicates && !duplicates.is_empty() {
                refused.extend(duplicates);
                refused.sort_unstable();
                refused.dedup();
            }
            if failed {
                acked += self.nack(first, self.decided, &mut send);
            }
            for tag in refused.into_iter().filter(|_| !failed).map(|index| first + u64::from(index)) {
                acked += self.nack(tag, tag, &mut send);
            }
            if self.spare.len() < MAX_SPARE_RECEIPTS {
                self.spare.push(receipt);
            }
        }
        acked + self.ack(self.decided, &mut send)
    }

    /// Acks all up to `tag`, and returns how many that is.
    fn ack(&mut self, tag: u64, send: &mut impl FnMut(Confirm)) -> u64 {
        let count = tag - std::mem::replace(&mut self.answered, tag);
        if count > 0 {
            send(Confirm { tag, multiple: count > 1, is_ack: true });
        }
        count
    }

    /// Acks all before `first`, and nacks from there to `last`. Returns how many were acked.
    fn nack(&mut self, first: u64, last: u64, send: &mut impl FnMut(Confirm)) -> u64 {
        let acked = self.ack(first - 1, send);
        send(Confirm { tag: last, multiple: last > first, is_ack: false });
        self.answered = last;
        acked
    }
}
