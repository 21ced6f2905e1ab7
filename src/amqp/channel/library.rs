//! The calls of remote handles that AMQP has no method for. See [`LIBRARY_CALL`].

use std::sync::Arc;

use super::declare::decoded;
use super::{Channel, Cx};
use crate::amqp::codec::Method;
use crate::amqp::extensions::LIBRARY_CALL;
use crate::amqp::fault::{Fault, text};
use crate::engine::access::Right;
use crate::engine::queues::{Cause, Outcome};
use crate::engine::topology::QueueSpec;
use crate::error::{Error, ErrorKind};
use crate::message::{TableBytes, Value};
use crate::session::Delivered;

impl Channel {
    /// Serves a passive `queue.declare` of `queue`, whose `arguments` name a call.
    pub(super) fn on_library_call(
        &mut self,
        queue: &[u8],
        arguments: TableBytes<'_>,
        no_wait: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let call = decoded(arguments)?;
        let number = |name: &str| call.get(name).and_then(Value::as_u64).unwrap_or(0);
        let string = |name: &str| call.get(name).and_then(Value::as_str).unwrap_or_default();
        let (vhost, caller, name) =
            (Arc::clone(&cx.session.vhost), cx.session.caller(), text("queue name", queue)?);
        let find = || vhost.queue(name, caller).map(|declared| Arc::clone(&declared.queue));
        let outcome = match string(LIBRARY_CALL) {
            "describe" => {
                let (queue, max_body_bytes) = (find()?, cx.session.core.max_body_bytes as u64);
                let described = async move {
                    let (stats, rules) = (queue.stats().await?, queue.rules());
                    let (ready, consumers) = (stats.ready, stats.consumers.len() as u64);
                    let counts = [
                        ready.count,
                        consumers,
                        ready.body_bytes,
                        stats.behind_key,
                        stats.delayed,
                        stats.unacked,
                    ];
                    let flags =
                        [rules.can_refuse(), rules.counts_returns(), rules.consumer_timeout_ms.is_some()];
                    Ok(counts.into_iter().chain([max_body_bytes]).chain(flags.map(u64::from)).collect())
                };
                return self.answer(described, no_wait, cx);
            }
            "totals" => {
                let stats = find()?.stats();
                return self.answer(async { Ok(stats.await?.totals.summary().into()) }, no_wait, cx);
            }
            "update" => {
                let flag = |name: &str| call.get(name).and_then(Value::as_bool);
                let arguments =
                    decoded(TableBytes(call.get("arguments").and_then(Value::as_bytes).unwrap_or_default()))?;
                cx.session.user().check_queue_declaration(&vhost, name, &arguments)?;
                let (durable, auto_delete) = (flag("durable"), flag("auto_delete") == Some(true));
                let (name, spec) =
                    (name.to_owned(), QueueSpec { durable, exclusive: false, auto_delete, arguments });
                let updated =
                    async move { vhost.update_queue(&name, &spec, caller).await.map(|()| Vec::new()) };
                return self.answer(updated, no_wait, cx);
            }
            "delete-if-settled" => {
                cx.session.check(Right::Configure, "queue", name)?;
                let queue = find()?;
                return self.answer(
                    async move { queue.delete_if_settled().await.map(|()| Vec::new()) },
                    no_wait,
                    cx,
                );
            }
            "extend" => {
                let extended =
                    self.with_delivery(number("tag"), |it| it.origin.acker.extend(&it.entry, number("ms")))?;
                return self.answer(async { Ok(vec![is_held(extended.await.map(|()| true))?]) }, no_wait, cx);
            }
            "attempt" => {
                let recorded =
                    self.with_delivery(number("tag"), |it| it.origin.acker.record_attempt(&it.entry))?;
                return self.answer(async { Ok(vec![is_held(recorded.await)?]) }, no_wait, cx);
            }
            "reject" => {
                let mut delivered = self.take_delivery(number("tag"))?;
                let message = delivered.entry.message.with_reject_reason(string("reason"));
                cx.session.deliveries.replace_message(&mut delivered, message);
                self.unacked.restore(vec![delivered]);
                Outcome::Reject
            }
            "release-all" => {
                self.settle(0, true, Outcome::Requeue(Cause::Stop), cx)?;
                return self.answer(async { Ok(Vec::new()) }, no_wait, cx);
            }
            "unseen" => Outcome::Requeue(Cause::Unseen),
            "release" => Outcome::Requeue(Cause::Stop),
            "postpone" => Outcome::Requeue(Cause::Postponed(number("ms").try_into().unwrap_or(u32::MAX))),
            other => return Err(Fault::precondition(format_args!("unknown {LIBRARY_CALL} '{other}'"))),
        };
        self.settle(number("tag"), false, outcome, cx)?;
        self.answer(async { Ok(Vec::new()) }, no_wait, cx)
    }

    fn take_delivery(&mut self, tag: u64) -> Result<Delivered, Fault> {
        self.unacked.take(tag).ok_or_else(|| Fault::precondition(format_args!("unknown delivery tag {tag}")))
    }

    fn with_delivery<T>(&mut self, tag: u64, look: impl FnOnce(&Delivered) -> T) -> Result<T, Fault> {
        let delivered = self.take_delivery(tag)?;
        let seen = look(&delivered);
        self.unacked.restore(vec![delivered]);
        Ok(seen)
    }

    fn answer(
        &mut self,
        numbers: impl Future<Output = Result<Vec<u64>, Error>> + 'static,
        no_wait: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        self.wait(cx, numbers, move |channel, cx, numbers| {
            let text = Vec::from_iter(numbers.iter().map(u64::to_string)).join(" ");
            let ok = Method::QueueDeclareOk { queue: text.as_bytes(), message_count: 0, consumer_count: 0 };
            channel.reply_unless(no_wait, cx, ok)
        })
    }
}

/// 1 for yes, and 0 for no or if the delivery is no longer its consumer's. An error would close the channel.
fn is_held(outcome: Result<bool, Error>) -> Result<u64, Error> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::ConsumerTimedOut | ErrorKind::Deleted) => Ok(0),
        other => other.map(u64::from),
    }
}
