//! Acks, nacks, rejects and recover, and the transactions that can hold them back.

use std::rc::Rc;

use super::unacked::Out;
use super::{Channel, Cx, not_for_clients};
use crate::amqp::codec::Method;
use crate::amqp::fault::Fault;
use crate::amqp::feeds::Origin;
use crate::amqp::session::Session;
use crate::dispatch::Targets;
use crate::engine::publish::Transaction;
use crate::message::Message;
use crate::queue::{Arrival, Cause, Entry, Flag, Outcome};

/// What a transactional channel has done since its last commit.
pub(super) struct Tx {
    pub(super) changes: Transaction,
    /// These stay with the channel until the commit, as a rollback leaves them unsettled.
    settled: Vec<(Out, Outcome)>,
    /// Each with its queues.
    mandatory: Vec<(Message, Targets)>,
}

impl Tx {
    fn new(session: &Session) -> Tx {
        Tx {
            changes: Transaction::new(&session.core.services, Arrival::default()),
            settled: Vec::new(),
            mandatory: Vec::new(),
        }
    }

    /// Keeps a message that is to be returned at the commit, if none of its queues is there by then.
    pub(super) fn add_mandatory(&mut self, message: Message, queues: Targets) -> Result<(), Fault> {
        self.changes.weigh(&message)?;
        self.mandatory.push((message, queues));
        Ok(())
    }
}

/// Takes deliveries off the session's account, and hands them over in runs of one origin.
pub(super) fn in_runs(
    outs: impl IntoIterator<Item = Out>,
    session: &mut Session,
    mut each: impl FnMut(&Origin, Vec<Entry>),
) {
    let mut outs = outs.into_iter().peekable();
    while let Some(Out { entry, origin, .. }) = outs.next() {
        let more = std::iter::from_fn(|| outs.next_if(|next| Rc::ptr_eq(&next.origin, &origin)));
        let entries: Vec<Entry> = std::iter::once(entry).chain(more.map(|out| out.entry)).collect();
        session.held_bytes -= entries.iter().map(|entry| entry.message.weight() as u64).sum::<u64>();
        each(&origin, entries);
    }
}

#[cold]
fn unknown(tag: u64) -> Fault {
    Fault::precondition(format_args!("unknown delivery tag {tag}"))
}

#[inline(always)]
fn gather_ack(out: Out, session: &mut Session) {
    session.held_bytes -= out.entry.message.weight() as u64;
    if !session.acks_for.as_ref().is_some_and(|origin| Rc::ptr_eq(origin, &out.origin)) {
        session.stage_acks();
        out.origin.handle.warm();
        session.acks_for = Some(out.origin);
    }
    session.acks.add(out.entry);
}

impl Channel {
    #[inline(always)]
    pub(super) fn on_ack(&mut self, tag: u64, multiple: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if self.batched > 0 {
            self.flush_publishes(cx);
        }
        if self.tx.is_some() {
            return self.settle(tag, multiple, Outcome::Ack, cx);
        }
        let before: usize = self.unacked.len();
        if multiple {
            let last: u64 = self.last_of(tag)?;
            self.unacked.take_up_to(last).for_each(|out| gather_ack(out, cx.session));
        } else {
            gather_ack(self.unacked.take(tag).ok_or_else(|| unknown(tag))?, cx.session);
        }
        self.info.acked.bump((before - self.unacked.len()) as u64);
        self.info.unacked.set(self.unacked.len() as u64);
        Ok(())
    }

    /// The last tag that `tag` covers when it stands for several. Zero stands for all.
    #[inline]
    fn last_of(&self, tag: u64) -> Result<u64, Fault> {
        match tag {
            0 => Ok(u64::MAX),
            _ if self.unacked.contains(tag) => Ok(tag),
            _ => Err(unknown(tag)),
        }
    }

    pub(super) fn on_settlement(&mut self, method: Method<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let outcome =
            |requeue: bool, cause: Cause| if requeue { Outcome::Requeue(cause) } else { Outcome::Reject };
        match method {
            Method::BasicNack { delivery_tag, multiple, requeue } => {
                self.settle(delivery_tag, multiple, outcome(requeue, Cause::Nack), cx)
            }
            Method::BasicReject { delivery_tag, requeue } => {
                self.settle(delivery_tag, false, outcome(requeue, Cause::Failure), cx)
            }
            Method::BasicRecoverAsync { requeue } => {
                self.recover(requeue, cx);
                Ok(())
            }
            Method::BasicRecover { requeue } => {
                self.reply(cx, Method::BasicRecoverOk).map(|()| self.recover(requeue, cx))
            }
            Method::TxSelect if self.confirms.is_some() => {
                Err(Fault::precondition("cannot switch from confirm to tx mode"))
            }
            Method::TxSelect => {
                self.tx.get_or_insert_with(|| Box::new(Tx::new(cx.session)));
                self.info.transactional.set(());
                self.reply(cx, Method::TxSelectOk)
            }
            Method::TxCommit => self.commit(cx),
            Method::TxRollback => {
                self.roll_back();
                self.next_tx(cx.session).and_then(|_| self.reply(cx, Method::TxRollbackOk))
            }
            _ => Err(not_for_clients(&method)),
        }
    }

    #[inline(never)]
    fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let outs: Vec<Out> = if multiple {
            let last: u64 = self.last_of(tag)?;
            self.unacked.take_up_to(last).collect()
        } else {
            vec![self.unacked.take(tag).ok_or_else(|| unknown(tag))?]
        };
        match &mut self.tx {
            Some(tx) => tx.settled.extend(outs.into_iter().map(|out| (out, outcome))),
            None => in_runs(outs, cx.session, |origin, entries| origin.handle.settle(entries, outcome, None)),
        }
        self.info.unacked.set(self.unacked.len() as u64);
        Ok(())
    }

    /// Without `requeue`, a delivery goes again to the consumer that has it, if that is still running.
    fn recover(&mut self, requeue: bool, cx: &mut Cx<'_>) {
        let all: Vec<Out> = self.unacked.take_up_to(u64::MAX).collect();
        let is_running = |out: &Out| {
            let key: Option<&usize> =
                out.origin.tag.as_ref().and_then(|tag| self.consumers.get(str::from_utf8(tag).ok()?));
            key.is_some_and(|key| Rc::ptr_eq(&cx.session.feeds.all[*key].origin, &out.origin))
        };
        let (again, back): (Vec<Out>, Vec<Out>) =
            all.into_iter().partition(|out| !requeue && is_running(out));
        in_runs(back, cx.session, |origin, entries| {
            origin.handle.settle(entries, Outcome::Requeue(Cause::Nack), None)
        });
        for Out { mut entry, origin, .. } in again {
            entry.mark(Flag::Redelivered, true);
            self.send_delivery(&entry, &origin, cx.wire);
            self.unacked.push(Out { tag: self.last_tag, entry, origin });
        }
        self.info.unacked.set(self.unacked.len() as u64);
    }

    /// Begins another transaction, and returns the one that was under way.
    fn next_tx(&mut self, session: &Session) -> Result<Tx, Fault> {
        let tx: &mut Tx =
            self.tx.as_mut().ok_or_else(|| Fault::precondition("channel is not transactional"))?;
        Ok(std::mem::replace(tx, Tx::new(session)))
    }

    fn commit(&mut self, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let Tx { mut changes, settled, mut mandatory } = self.next_tx(cx.session)?;
        mandatory.retain(|(_, queues)| queues.iter().all(|queue| queue.ended().is_some()));
        for (Out { entry, origin, .. }, outcome) in settled {
            cx.session.held_bytes -= entry.message.weight() as u64;
            self.info.acked.bump(u64::from(outcome == Outcome::Ack));
            changes.settle(&origin.handle, entry, outcome);
        }
        self.wait(cx, changes.commit(), move |channel, cx, ()| {
            mandatory.iter().for_each(|(message, _)| channel.send_return(cx.wire, message));
            channel.reply(cx, Method::TxCommitOk)
        })
    }

    /// Makes what the transaction has settled unsettled again.
    pub(super) fn roll_back(&mut self) {
        if let Some(tx) = self.tx.as_mut().filter(|tx| !tx.settled.is_empty()) {
            self.unacked.restore(tx.settled.drain(..).map(|(out, _)| out));
            self.info.unacked.set(self.unacked.len() as u64);
        }
    }
}
