//! The calls of remote handles that are about one queue or exchange. Each needs the same right as over HTTP.

use std::rc::Rc;
use std::sync::Arc;

use super::library::Answer;
use crate::amqp::extensions::LIBRARY_CALL;
use crate::engine::access::Right;
use crate::engine::portable::{self, Fields, MAX_COPIED_BYTES, MAX_COPIES, list};
use crate::engine::queues::{ConsumerStats, Field, Queue, Stats, delete_group};
use crate::engine::search::{Purpose, Search};
use crate::engine::topology::QueueSpec;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::session::Session;
use crate::sync::Gauge;

/// Checks `call`, which is about the queue or exchange `name`, and begins it.
pub(super) fn ask_about(name: &str, call: &Table, session: &Session) -> Result<Answer, Error> {
    let (vhost, caller) = (Arc::clone(&session.vhost), session.caller());
    let find = || session.vhost.queue(name, caller).map(|declared| Arc::clone(&declared.queue));
    let find_with = |right: Right| session.check(right, "queue", name).and_then(|()| find().map_err(gone));
    if matches!(call.text(LIBRARY_CALL), "peek" | "find") && session.core.services.meter.is_overdrawn() {
        return Err(Error::new(ErrorKind::ResourceLimit, "memory is too short to copy messages"));
    }
    Ok(match call.text(LIBRARY_CALL) {
        "describe" => {
            let (queue, max_body_bytes) = (find()?, session.core.max_body_bytes);
            from_stats(queue, move |queue, stats| {
                describe(queue, stats).with("max_body_bytes", max_body_bytes)
            })
        }
        "totals" => from_stats(find().map_err(gone)?, |_, stats| {
            Table::new().with("totals", list(stats.totals.summary()))
        }),
        "stream" => from_stats(find().map_err(gone)?, |_, stats| {
            portable::write_stream(&stats.stream.unwrap_or_default()).with("bytes", stats.ready.body_bytes)
        }),
        "consumers" => from_stats(find_with(Right::Read)?, |_, stats| {
            Table::new().with("consumers", list(stats.consumers.iter().map(describe_consumer)))
        }),
        "update" => {
            let arguments = Table::decode(call.bytes("arguments"))
                .map_err(|cause| Error::invalid(format!("invalid arguments: {cause}")))?;
            session.user().check_queue_declaration(&vhost, name, &arguments)?;
            let (durable, auto_delete) =
                (call.get("durable").and_then(Value::as_bool), call.flag("auto_delete"));
            let (name, spec) =
                (name.to_owned(), QueueSpec { durable, exclusive: false, auto_delete, arguments });
            done(async move { vhost.update_queue(&name, &spec, caller).await })
        }
        "delete-if-settled" => {
            let queue = find_with(Right::Configure)?;
            done(async move { queue.delete_if_settled().await })
        }
        "delete-group" => {
            let (queue, group) = (find_with(Right::Read)?, call.text("group").to_owned());
            done(async move { delete_group(&queue, &group).await })
        }
        verb @ ("pause" | "resume") => {
            let (queue, is_paused) = (find_with(Right::Read)?, verb == "pause");
            done(async move { vhost.set_paused(&queue, is_paused).await })
        }
        "peek" => {
            let (queue, seat) = (find_with(Right::Read)?, take_search_seat(session)?);
            let (offset, limit) = (call.number("offset") as usize, call.number("limit") as usize);
            Box::pin(async move {
                let (entries, _seat) = (queue.peek(offset, limit.min(MAX_COPIES)).await?, seat);
                Ok(Table::new().with("found", portable::write_copies(&entries, |entry| entry, |_, _| ())))
            })
        }
        "find" | "remove" if call.flag("is_exchange") => {
            session.check(Right::Read, "exchange", name)?;
            search(vhost.holding_queue(&*vhost.exchange(name).map_err(gone)?)?, call, session)?
        }
        "find" | "remove" | "redrive" if !call.flag("is_exchange") => {
            search(find_with(Right::Read)?, call, session)?
        }
        other => return Err(Error::new(ErrorKind::Unsupported, format!("the broker has no call '{other}'"))),
    })
}

/// Whoever asks has a handle, so what is missing has been deleted.
fn gone(error: Error) -> Error {
    if error.kind() == ErrorKind::NotFound {
        Error::new(ErrorKind::Deleted, error.to_string())
    } else {
        error
    }
}

fn done(work: impl Future<Output = Result<(), Error>> + 'static) -> Answer {
    Box::pin(async { work.await.map(|()| Table::new()) })
}

fn from_stats(queue: Arc<Queue>, write: impl FnOnce(&Queue, Stats) -> Table + 'static) -> Answer {
    Box::pin(async move { Ok(write(&queue, queue.stats().await?)) })
}

fn describe(queue: &Queue, stats: Stats) -> Table {
    let rules = queue.rules();
    let mut table = Table::new()
        .with("ready", stats.ready.count)
        .with("consumers", stats.consumers.len())
        .with("ready_bytes", stats.ready.body_bytes)
        .with("behind_key", stats.behind_key)
        .with("delayed", stats.delayed)
        .with("unacked", stats.unacked)
        .with("is_paused", stats.is_paused)
        .with("can_refuse", rules.can_refuse())
        .with("counts_returns", rules.counts_returns())
        .with("has_timeout", rules.consumer_timeout_ms.is_some());
    table.extend(stats.oldest_ready_us.map(|age_us| ("oldest_ready_us", age_us)));
    table.extend(stats.oldest_unacked_us.map(|age_us| ("oldest_unacked_us", age_us)));
    table.extend(stats.stream.map(|stream| ("next_offset", stream.next_offset)));
    table
}

fn describe_consumer(consumer: &ConsumerStats) -> Table {
    let spec = &consumer.subscriber.spec;
    Table::new()
        .with("tag", &*spec.tag)
        .with("prefetch", consumer.prefetch)
        .with("unacked", consumer.unacked)
        .with("delivered", consumer.delivered)
        .with("priority", spec.priority)
        .with("auto_ack", spec.auto_ack)
        .with("exclusive", spec.exclusive)
        .with("active", consumer.is_active())
}

/// A search copies messages, so a connection runs one at a time. It lasts until the result is dropped.
fn take_search_seat(session: &Session) -> Result<Rc<()>, Error> {
    match Rc::strong_count(&session.searches) {
        1 => Ok(Rc::clone(&session.searches)),
        _ => Err(Error::new(ErrorKind::ResourceLimit, "the connection has a search under way already")),
    }
}

fn search(queue: Arc<Queue>, call: &Table, session: &Session) -> Result<Answer, Error> {
    let vhost = Arc::clone(&session.vhost);
    let optional = |name: &str| call.get(name).map(|_| call.text(name));
    let purpose = match call.text(LIBRARY_CALL) {
        "find" => Purpose::Find {
            limit: MAX_COPIES.min(call.number("limit") as usize),
            count_by: optional("count_by").map(Field::parse).transpose()?,
        },
        "remove" => Purpose::Remove,
        _ => {
            // A publish straight to a queue needs just this.
            session.check(Right::Write, "exchange", "")?;
            let find = |name: &str| vhost.find_queue(name).map(|declared| Arc::clone(&declared.queue));
            Purpose::Redrive(optional("to").map(find).transpose().map_err(gone)?)
        }
    };
    let (conditions, seat) = (portable::conditions_in(call)?, take_search_seat(session)?);
    let mut gauge = Gauge::new(&session.core.services.meter);
    Ok(Box::pin(async move {
        let (mut search, _seat) = (Search::start((&vhost, &queue), conditions, purpose, false).await?, seat);
        search.copy_at_most(MAX_COPIED_BYTES);
        let report = search.run(|report| gauge.set(report.found_bytes)).await?;
        Ok(portable::write_report(&report))
    }))
}
