//! Acks, nacks, rejects and recover, and the transactions that can hold them back.

use std::rc::Rc;

use super::{Channel, Cx, not_for_clients};
use crate::amqp::codec::Method;
use crate::amqp::fault::Fault;
use crate::engine::queues::{Cause, Chunks, Outcome};
use crate::message::Table;
use crate::session::{Delivered, Session, Transaction};

/// The most deliveries that one ack settles in one step.
const ACK_SLICE: usize = 8192;

#[cold]
fn unknown(tag: u64) -> Fault {
    Fault::precondition(format_args!("unknown delivery tag {tag}"))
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
        if multiple {
            return self.ack_up_to(self.last_of(tag)?, cx);
        }
        if !self.unacked.ack_oldest(|oldest| oldest == tag, &mut cx.session.deliveries) {
            cx.session.deliveries.ack(self.unacked.take(tag).ok_or_else(|| unknown(tag))?);
        }
        self.info.acked.bump(1);
        self.info.unacked.set(self.unacked.len() as u64);
        Ok(())
    }

    #[inline(always)]
    fn ack_up_to(&mut self, last: u64, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let mut count = 0;
        while count < ACK_SLICE
            && self.unacked.ack_oldest(|oldest| oldest <= last, &mut cx.session.deliveries)
        {
            count += 1;
        }
        self.info.acked.bump(count as u64);
        self.info.unacked.set(self.unacked.len() as u64);
        if count < ACK_SLICE { Ok(()) } else { self.ack_rest_later(last, cx) }
    }

    /// Goes on once the thread has served its other connections. The channel's later frames wait for the end.
    #[cold]
    fn ack_rest_later(&mut self, last: u64, cx: &mut Cx<'_>) -> Result<(), Fault> {
        self.long_ack_tag = last;
        cx.session.deliveries.flush_acks();
        self.after_pass(cx, move |channel, cx| channel.ack_up_to(last, cx))
    }

    /// The last tag that `tag` covers when it stands for several. Zero stands for all.
    #[inline]
    fn last_of(&self, tag: u64) -> Result<u64, Fault> {
        match tag {
            0 => Ok(self.last_tag),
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
                self.tx.get_or_insert_with(|| {
                    Box::new(Transaction::new(&cx.session.core, cx.wire.client.is_library))
                });
                self.info.transactional.set(());
                self.reply(cx, Method::TxSelectOk)
            }
            Method::TxCommit => self.commit(cx),
            Method::TxRollback => {
                let transaction = self.next_transaction(cx.session)?;
                self.roll_back(transaction, cx.session);
                self.reply(cx, Method::TxRollbackOk)
            }
            _ => Err(not_for_clients(&method)),
        }
    }

    #[inline(never)]
    pub(super) fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: Outcome,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let (last, single) = match multiple {
            true => (self.last_of(tag)?, None),
            false => (0, Some(self.unacked.take(tag).ok_or_else(|| unknown(tag))?)),
        };
        // Tags start at 1.
        let named = single.into_iter().chain(self.unacked.take_up_to(last));
        match &mut self.tx {
            Some(transaction) => transaction.settle(named, outcome),
            None => cx.session.deliveries.settle(named, outcome),
        }
        self.info.unacked.set(self.unacked.len() as u64);
        Ok(())
    }

    /// Without `requeue`, a delivery goes again to the consumer that has it, if that is still running and the body
    /// is still in memory.
    fn recover(&mut self, requeue: bool, cx: &mut Cx<'_>) {
        let is_running = |Delivered { origin, .. }: &Delivered| {
            let key = origin.tag.as_ref().and_then(|tag| self.consumers.get(str::from_utf8(tag).ok()?));
            key.is_some_and(|key| Rc::ptr_eq(&cx.session.feeds[*key].origin, origin))
        };
        let (resent, requeued): (Chunks<_>, Chunks<_>) = self
            .unacked
            .take_up_to(u64::MAX)
            .partition(|delivered| !requeue && delivered.has_body() && is_running(delivered));
        cx.session.deliveries.settle(requeued, Outcome::Requeue(Cause::Nack));
        for mut delivered in resent {
            delivered.mark_redelivered();
            self.send_delivery(&delivered.entry, &delivered.origin, cx.wire);
            self.unacked.push(self.last_tag, delivered.origin, || delivered.entry);
        }
        self.info.unacked.set(self.unacked.len() as u64);
    }

    /// Begins another transaction, and returns the one that was under way.
    fn next_transaction(&mut self, session: &Session) -> Result<Transaction, Fault> {
        let current =
            self.tx.as_deref_mut().ok_or_else(|| Fault::precondition("channel is not transactional"))?;
        let next = Transaction::new(&session.core, current.is_whole());
        Ok(std::mem::replace(current, next))
    }

    fn commit(&mut self, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let transaction = self.next_transaction(cx.session)?;
        self.info.acked.bump(transaction.ack_count());
        let committed = transaction.commit(&mut cx.session.deliveries);
        if cx.wire.client.is_library {
            return self.answer(async { committed.await.map(|_| Table::new()) }, cx);
        }
        self.wait(cx, committed, move |channel, cx, returned| {
            returned.iter().for_each(|message| channel.send_return(cx.wire, message));
            channel.reply(cx, Method::TxCommitOk)
        })
    }

    /// Drops what `transaction` has published, and makes what it has settled unsettled again.
    pub(super) fn roll_back(&mut self, transaction: Transaction, session: &mut Session) {
        transaction.roll_back(&mut self.unacked, &mut session.deliveries);
        self.info.unacked.set(self.unacked.len() as u64);
    }
}
