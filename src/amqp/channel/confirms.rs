//! Publisher confirms. Verdicts go out in the order of their tags, so each tag gets just one, and an
//! ack for several never covers one that is to be nacked.

use std::collections::VecDeque;
use std::task::Poll;

use super::{Channel, Cx};
use crate::amqp::codec::Method;
use crate::amqp::fault::Fault;
use crate::sync::{Receipt, Verdict};

/// How many used receipts are kept for later batches.
const MAX_SPARE_RECEIPTS: usize = 16;

#[derive(Default)]
pub(super) struct Confirms {
    /// The last tag whose verdict is known.
    judged: u64,
    /// The last tag that was sent a verdict. Those after it, up to `judged`, are all to be acked.
    sent: u64,
    /// The batches after `judged`, each with its length.
    waiting: VecDeque<(u32, Receipt)>,
    waiting_count: u64,
    spare: Vec<Receipt>,
}

impl Confirms {
    /// Starts a batch of `count` messages.
    pub(super) fn begin(&mut self, count: u32) -> &Receipt {
        self.waiting_count += u64::from(count);
        &self.waiting.push_back_mut((count, self.spare.pop().unwrap_or_default())).1
    }

    /// Acks all up to `tag`, and returns how many that is.
    fn ack(&mut self, tag: u64, send: &mut impl FnMut(Method<'_>)) -> u64 {
        let count = tag - std::mem::replace(&mut self.sent, tag);
        if count > 0 {
            send(Method::BasicAck { delivery_tag: tag, multiple: count > 1 });
        }
        count
    }

    /// Acks all before `first`, and nacks from there to `last`.
    fn nack(&mut self, first: u64, last: u64, send: &mut impl FnMut(Method<'_>)) -> u64 {
        let acked = self.ack(first - 1, send);
        send(Method::BasicNack { delivery_tag: last, multiple: last > first, requeue: false });
        self.sent = last;
        acked
    }
}

impl Channel {
    pub(super) fn on_confirm_select(&mut self, no_wait: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if self.tx.is_some() {
            return Err(Fault::precondition("cannot switch from tx to confirm mode"));
        }
        self.confirms.get_or_insert_default();
        self.info.confirms.set(());
        self.reply_unless(no_wait, cx, Method::ConfirmSelectOk)
    }

    pub(super) fn send_verdicts(&mut self, cx: &mut Cx<'_>) {
        let Some(confirms) = &mut self.confirms else { return };
        let mut send = |method: Method<'_>| cx.wire.send(self.number, method);
        let mut acked: u64 = 0;
        while let Some((_, receipt)) = confirms.waiting.front_mut()
            && let Poll::Ready(Verdict { failed, refused, .. }) = receipt.poll(&self.waker)
            && let Some((count, receipt)) = confirms.waiting.pop_front()
        {
            let first = confirms.judged + 1;
            confirms.judged += u64::from(count);
            confirms.waiting_count -= u64::from(count);
            if failed {
                acked += confirms.nack(first, confirms.judged, &mut send);
            }
            for tag in refused.into_iter().filter(|_| !failed).map(|place| first + u64::from(place)) {
                acked += confirms.nack(tag, tag, &mut send);
            }
            if confirms.spare.len() < MAX_SPARE_RECEIPTS {
                confirms.spare.push(receipt);
            }
        }
        self.info.confirmed.bump(acked + confirms.ack(confirms.judged, &mut send));
        self.info.unconfirmed.set(confirms.waiting_count);
    }
}
