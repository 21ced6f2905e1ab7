//! The line in which an engine's batches and reads wait for the cluster.
//!
//! 1. Batches are gathered into *rounds*, and the durable part of each round is one entry of the log.
//! 2. The leader's store gets a round once it is committed, paging included, and only then are its shares done.
//! 3. A read goes to the store right behind the last batch before it.
//! 4. A round that only pages needs no entry, but it keeps its place, and its ids and seqs are below a mark that
//!    the log has. So the next leader, who has never seen them, does not use them again.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::vec;

use ahash::AHashSet;

use super::types::Round;
use crate::engine::Clock;
use crate::store::{
    BACKLOG_BYTES, BAND_SHIFT, Batch, Changes, Op, Opened, Query, Store, Submission, Submissions,
};
use crate::sync::Share;

/// A round takes no further batch once its entry has this size, or it has this many ops.
const ROUND_BYTES: usize = 512 << 10;
const ROUND_OPS: usize = 1 << 13;
/// Past this size a round ends before the next message, even within a batch, so that it still fits in an entry.
const HUGE_ROUND_BYTES: usize = 256 << 20;
/// How many rounds may be uncommitted before the next has to fill up first, and how many there may be at all.
const EAGER_ROUNDS: usize = 2;
const MAX_ROUNDS: usize = 16;
/// How far a mark is set ahead of what is in use.
const MARK_STEP: u64 = 1 << 16;

/// What an engine has submitted, and its store has not been given yet. Dropping it fails all of that.
pub struct Line {
    epoch: u64,
    submissions: Submissions,
    /// A batch that is only partly in a round.
    cut: Option<CutBatch>,
    /// The round that is being gathered.
    open: Held,
    changes: Changes,
    /// The rounds that have been proposed, oldest first.
    proposed: VecDeque<(Round, Held)>,
    next_number: u64,
    /// The marks of rule 4.
    next_id: u64,
    next_seq: u64,
    /// The scopes that serve only for paging.
    local_scopes: AHashSet<u64>,
    /// Set once the engine has started.
    clock: Arc<OnceLock<Arc<dyn Clock>>>,
    is_engine_closed: bool,
}

/// The leader's own copy of a round.
#[derive(Default)]
struct Held {
    ops: Vec<Op>,
    shares: Vec<Share>,
    queries: Vec<Query>,
    weight: u64,
    /// It has to be proposed, even if it has no durable change and nobody waits for it.
    needs_entry: bool,
}

struct CutBatch {
    ops: Peekable<vec::IntoIter<Op>>,
    shares: Vec<Share>,
    weight: u64,
    /// All of its ops so far were provisional.
    may_cut: bool,
}

impl Line {
    /// For an engine that starts from `opened`.
    pub fn new(
        epoch: u64,
        submissions: Submissions,
        opened: &Opened,
        clock: &Arc<OnceLock<Arc<dyn Clock>>>,
    ) -> Line {
        Line {
            epoch,
            submissions,
            cut: None,
            open: Held::default(),
            changes: Changes::default(),
            proposed: VecDeque::new(),
            next_number: 0,
            next_id: opened.next_id,
            next_seq: opened.next_seq,
            local_scopes: AHashSet::new(),
            clock: Arc::clone(clock),
            is_engine_closed: false,
        }
    }

    /// The next round to propose. `waker` is woken by the engine's next submission, but not by a commit.
    pub fn poll_round(&mut self, store: &Store, waker: &Waker) -> Poll<Round> {
        loop {
            self.gather(store, waker);
            let is_full = self.is_full();
            if self.open.needs_entry || !self.open.shares.is_empty() || !self.changes.is_empty() {
                let has_room = self.proposed.len() < if is_full { MAX_ROUNDS } else { EAGER_ROUNDS };
                return if has_room { Poll::Ready(self.seal()) } else { Poll::Pending };
            }
            if self.proposed.is_empty() {
                let held = std::mem::take(&mut self.open);
                self.release(held, Vec::new(), store);
            }
            if !is_full || !self.proposed.is_empty() {
                return Poll::Pending;
            }
        }
    }

    /// The rounds that are not committed yet, in order.
    pub fn uncommitted(&self) -> Vec<Round> {
        self.proposed.iter().map(|(round, _)| round.clone()).collect()
    }

    /// Whether the engine has closed, and all that it submitted is committed.
    pub fn has_ended(&self) -> bool {
        self.is_engine_closed && !self.open.needs_entry && self.proposed.is_empty()
    }

    /// Whether `round`, which is committed, is the oldest of this line.
    pub fn is_next(&self, round: &Round) -> bool {
        self.proposed.front().is_some_and(|(own, _)| (own.epoch, own.number) == (round.epoch, round.number))
    }

    /// Gives `store` the oldest round, which is committed, in one batch after `ops`.
    pub fn commit(&mut self, ops: Vec<Op>, store: &Store) {
        if let Some((_, held)) = self.proposed.pop_front() {
            self.release(held, ops, store);
        }
    }

    fn release(&self, mut held: Held, mut ops: Vec<Op>, store: &Store) {
        // Publishers keep pace by waiting for a barrier, which then has to wait for this node's own disk too.
        let is_pacing =
            store.backlog_bytes() > BACKLOG_BYTES / 2 && held.ops.iter().any(|op| matches!(op, Op::Barrier));
        let shares: Vec<Share> = if is_pacing { std::mem::take(&mut held.shares) } else { Vec::new() };
        ops.reserve_exact(held.ops.len());
        ops.append(&mut held.ops);
        store.submit(&mut Batch { ops, shares });
        self.submissions.release(held.weight);
        held.queries.into_iter().for_each(|query| store.pass(query));
        held.shares.into_iter().for_each(Share::done);
    }

    fn is_full(&self) -> bool {
        self.changes.bytes_beside_largest() >= ROUND_BYTES
            || self.open.ops.len() >= ROUND_OPS
            || self.cut.is_some()
    }

    /// Moves submissions into the open round, until it is full.
    fn gather(&mut self, store: &Store, waker: &Waker) {
        if let Some(batch) = self.cut.take_if(|_| self.open.ops.is_empty()) {
            self.add_batch(batch);
        }
        while !self.is_full() && !self.is_engine_closed {
            let Poll::Ready(submission) = self.submissions.poll_next(waker) else { return };
            match submission {
                Submission::Write(Batch { ops, shares }, weight) => {
                    self.add_batch(CutBatch {
                        ops: ops.into_iter().peekable(),
                        shares,
                        weight,
                        may_cut: true,
                    });
                }
                Submission::Query(query) if !self.open.ops.is_empty() => self.open.queries.push(query),
                Submission::Query(query) => match self.proposed.back_mut() {
                    Some((_, last)) => last.queries.push(query),
                    None => store.pass(query),
                },
                Submission::Close => (self.is_engine_closed, self.open.needs_entry) = (true, true),
            }
        }
    }

    fn add_batch(&mut self, mut batch: CutBatch) {
        self.changes.reserve((batch.weight as usize).min(ROUND_BYTES));
        while let Some(next) = batch.ops.peek() {
            let is_huge = self.changes.bytes() >= HUGE_ROUND_BYTES && matches!(next, Op::Enqueue { .. });
            if is_huge || batch.may_cut && self.is_full() {
                self.cut = Some(batch);
                return;
            }
            batch.may_cut &= next.is_provisional();
            batch.ops.next().into_iter().for_each(|op| self.add_op(op));
        }
        self.open.shares.append(&mut batch.shares);
        self.open.weight += batch.weight;
    }

    fn add_op(&mut self, op: Op) {
        let is_local = match op {
            Op::Create { scope, durable: false } => {
                self.local_scopes.insert(scope);
                self.open.needs_entry |= raise(&mut self.next_id, scope);
                true
            }
            Op::Enqueue { scope, seq, durable, .. } if !durable || self.local_scopes.contains(&scope) => {
                self.open.needs_entry |= raise(&mut self.next_seq, seq & ((1 << BAND_SHIFT) - 1));
                true
            }
            Op::Remove { scope, .. } => self.local_scopes.contains(&scope),
            Op::Drop { scope } => self.local_scopes.remove(&scope),
            _ => false,
        };
        if !is_local {
            self.changes.push(&op);
        }
        self.open.ops.push(op);
    }

    fn seal(&mut self) -> Round {
        let round = Round {
            epoch: self.epoch,
            number: self.next_number,
            time_us: self.clock.get().map_or(0, |clock| clock.now_us()),
            next_id: self.next_id,
            next_seq: self.next_seq,
            is_last: self.is_engine_closed,
            changes: std::mem::take(&mut self.changes).into_bytes().into(),
        };
        self.next_number += 1;
        self.proposed.push_back((round.clone(), std::mem::take(&mut self.open)));
        round
    }
}

/// Moves `mark` well past `used`, if it is not past it. Returns whether it has moved.
fn raise(mark: &mut u64, used: u64) -> bool {
    let is_passed = used >= *mark;
    if is_passed {
        *mark = used + MARK_STEP;
    }
    is_passed
}
