//! The calls of remote handles that AMQP has no method for. See [`LIBRARY_CALL`].
//!
//! A call that settles a delivery has no answer. Any other has one, also if it fails, so that its channel stays open.

use std::sync::Arc;

use futures_util::future::OptionFuture;

use super::declare::decoded;
use super::steering::ask_about;
use super::{Channel, Cx, infallible};
use crate::amqp::codec::Method;
use crate::amqp::extensions::{ANSWER_CODE, LIBRARY_CALL};
use crate::amqp::fault::{Fault, text};
use crate::engine::portable::{Fields, write_outcome};
use crate::engine::queues::{Cause, Outcome};
use crate::error::{Error, ErrorKind};
use crate::message::{Head, Message, Table, TableBytes};
use crate::session::{Delivered, Pending};

/// The answer to a call.
pub(super) type Answer = Pending<Result<Table, Error>>;

impl Channel {
    /// Serves a passive `queue.declare` of `queue`, whose `arguments` name a call.
    pub(super) fn on_library_call(
        &mut self,
        queue: &[u8],
        arguments: TableBytes<'_>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let call = decoded(arguments)?;
        let (tag, time_ms) = (call.number("tag"), call.number("ms"));
        let outcome = match call.text(LIBRARY_CALL) {
            "unseen" => Outcome::Requeue(Cause::Unseen),
            "release" => Outcome::Requeue(Cause::Stop),
            "release-all" => return self.settle(0, true, Outcome::Requeue(Cause::Stop), cx),
            "postpone" => Outcome::Requeue(Cause::Postponed(time_ms.try_into().unwrap_or(u32::MAX))),
            "reject" => {
                self.with_delivery(tag, |delivered| {
                    let message = delivered.entry.message.with_reject_reason(call.text("reason"));
                    cx.session.deliveries.replace_message(delivered, message);
                })?;
                Outcome::Reject
            }
            "extend" => {
                let extended = self.with_delivery(tag, |it| it.origin.acker.extend(&it.entry, time_ms))?;
                return self.answer(async { extended.await.map(|()| Table::new()) }, cx);
            }
            "attempt" => {
                let recorded = self.with_delivery(tag, |it| it.origin.acker.record_attempt(&it.entry))?;
                return self.answer(async { Ok(Table::new().with("has_attempt", recorded.await?)) }, cx);
            }
            verb => {
                // Searches in memory end at once, so a client could otherwise keep the loop with a run of them.
                let next_pass =
                    matches!(verb, "peek" | "find" | "remove" | "redrive").then(|| cx.wire.sleep(0));
                let asked = ask_about(text("queue name", queue)?, &call, cx.session);
                let answer = async {
                    OptionFuture::from(next_pass).await;
                    asked?.await
                };
                return self.answer(answer, cx);
            }
        };
        self.settle(tag, false, outcome, cx)
    }

    fn with_delivery<T>(&mut self, tag: u64, look: impl FnOnce(&mut Delivered) -> T) -> Result<T, Fault> {
        let unknown = || Fault::precondition(format_args!("unknown delivery tag {tag}"));
        let mut delivered = self.unacked.take(tag).ok_or_else(unknown)?;
        let seen = look(&mut delivered);
        self.unacked.restore(vec![delivered]);
        Ok(seen)
    }

    /// Sends the outcome of `answer` once there is one.
    pub(super) fn answer(
        &mut self,
        answer: impl Future<Output = Result<Table, Error>> + 'static,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let vhost = Arc::clone(&cx.session.vhost);
        self.wait(cx, infallible(answer), move |channel, cx, outcome| {
            // The broker is stopping, or has stopped leading. Another may serve the call.
            if let Err(error) = &outcome
                && error.kind() == ErrorKind::Closed
                && vhost.ended().is_some()
            {
                return Err(error.clone().into());
            }
            let (reply_text, exchange, routing_key) = Default::default();
            let head = Method::BasicReturn { reply_code: ANSWER_CODE, reply_text, exchange, routing_key };
            cx.wire.send(channel.number, head);
            cx.wire.send_content(channel.number, &Message::owned(Head::PLAIN, write_outcome(outcome)));
            Ok(())
        })
    }
}
