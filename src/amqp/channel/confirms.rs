//! `confirm.select`, and the acks and nacks that answer a channel's publishes.

use super::{Channel, Cx};
use crate::amqp::codec::Method;
use crate::amqp::fault::Fault;
use crate::session::{Confirm, Confirms};

impl Channel {
    pub(super) fn on_confirm_select(&mut self, no_wait: bool, cx: &mut Cx<'_>) -> Result<(), Fault> {
        if self.tx.is_some() {
            return Err(Fault::precondition("cannot switch from tx to confirm mode"));
        }
        self.confirms.get_or_insert_with(|| Box::new(Confirms::new(cx.wire.client.nack_duplicates)));
        self.info.confirms.set(());
        self.reply_unless(no_wait, cx, Method::ConfirmSelectOk)
    }

    pub(super) fn send_verdicts(&mut self, cx: &mut Cx<'_>) {
        let Some(confirms) = &mut self.confirms else { return };
        let acked =
            confirms.poll(&self.waker, |Confirm { tag: delivery_tag, multiple, is_ack }| match is_ack {
                true => cx.wire.send(self.number, Method::BasicAck { delivery_tag, multiple }),
                false => {
                    cx.wire.send(self.number, Method::BasicNack { delivery_tag, multiple, requeue: false })
                }
            });
        self.info.confirmed.bump(acked);
        self.info.unconfirmed.set(confirms.waiting_count());
    }
}
