//! Requests and messages as frames, and the broker's refusals as the library's errors.

use crate::amqp::codec::{Method, put_content};
use crate::amqp::extensions::LIBRARY_CALL;
use crate::engine::portable::{encoded, outcome_in};
use crate::engine::topology::{ExchangeSpec, QueueSpec};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes, Value};
use crate::remote::feed::Feed;
use crate::remote::request::{Binding, Publish, Request};
use crate::remote::target::Kind;

/// AMQP has one code, 406, for several kinds of error. Brokers tell them apart by these words.
const WORDS: [(&str, ErrorKind); 4] = [
    ("inequivalent arg", ErrorKind::Conflict),
    ("' in use", ErrorKind::Conflict),
    ("' not empty", ErrorKind::Conflict),
    ("partial tx completion", ErrorKind::QueueFull),
];

/// A refusal, under the kind that an engine in this process would give.
pub(super) fn explained(error: Error) -> Error {
    if error.kind() != ErrorKind::Conflict {
        return error;
    }
    let text = error.to_string();
    let kind = WORDS.iter().find(|(words, _)| text.contains(words)).map(|(_, kind)| *kind);
    Error::new(kind.unwrap_or(ErrorKind::InvalidInput), text)
}

/// The exchange and the routing key.
pub(super) fn address(Publish { target, key, .. }: &Publish) -> (&[u8], &[u8]) {
    match target.kind {
        Kind::Queue => (b"", target.name.as_bytes()),
        Kind::Exchange => (target.name.as_bytes(), key.as_bytes()),
    }
}

#[inline]
pub(super) fn put_publish(
    publish: &Publish,
    channel: u16,
    mandatory: bool,
    frame_max: usize,
    out: &mut Vec<u8>,
) {
    let (exchange, routing_key) = address(publish);
    Method::BasicPublish { exchange, routing_key, mandatory, immediate: false }.encode(channel, out);
    put_content(out, channel, publish.message.head().properties, publish.message.body(), frame_max);
}

/// A passive `queue.declare`.
pub(super) fn put_passive(queue: &str, arguments: &Table, no_wait: bool, channel: u16, out: &mut Vec<u8>) {
    Method::QueueDeclare {
        queue: queue.as_bytes(),
        passive: true,
        durable: false,
        exclusive: false,
        auto_delete: false,
        no_wait,
        arguments: TableBytes(&encoded(arguments)),
    }
    .encode(channel, out);
}

/// The arguments that make a passive declaration one of Leveret's calls for the library.
pub(super) fn library_call(verb: &str) -> Table {
    Table::new().with(LIBRARY_CALL, verb)
}

pub(super) fn put_qos(feed: &Feed, channel: u16, out: &mut Vec<u8>) {
    // With no limit at all, a backlog of any size would be drawn into this process.
    let prefetch_count = feed.prefetch.get().try_into().ok().filter(|count| *count != 0).unwrap_or(u16::MAX);
    let prefetch_size = feed.spec.prefetch_bytes.try_into().unwrap_or(u32::MAX);
    Method::BasicQos { prefetch_size, prefetch_count, global: false }.encode(channel, out);
}

pub(super) fn put_consume(feed: &Feed, channel: u16, out: &mut Vec<u8>) {
    Method::BasicConsume {
        queue: feed.queue.name.as_bytes(),
        consumer_tag: feed.spec.tag.as_bytes(),
        no_local: false,
        no_ack: false,
        exclusive: feed.spec.exclusive,
        no_wait: false,
        arguments: TableBytes(&encoded(&feed.arguments())),
    }
    .encode(channel, out);
}

/// Frames a request that is one method, and that belongs to no delivery or consumer.
pub(super) fn put_request(request: &Request, has_extensions: bool, channel: u16, out: &mut Vec<u8>) {
    let no_wait = false;
    match request {
        Request::DeclareQueue(name, QueueSpec { durable, auto_delete, arguments, .. }) => {
            Method::QueueDeclare {
                queue: name.as_bytes(),
                passive: false,
                durable: *durable == Some(true),
                exclusive: false,
                auto_delete: *auto_delete,
                no_wait,
                arguments: TableBytes(&encoded(arguments)),
            }
            .encode(channel, out)
        }
        Request::UpdateQueue(name, spec) => {
            let call = library_call("update").with("auto_delete", spec.auto_delete);
            let mut call = call.with("arguments", Value::Bytes(encoded(&spec.arguments)));
            call.extend(spec.durable.map(|durable| ("durable", durable)));
            put_passive(name, &call, no_wait, channel, out);
        }
        Request::DeclareExchange(name, spec) => put_exchange(name, spec, false, channel, out),
        Request::FindExchange(name) => put_exchange(name, &ExchangeSpec::default(), true, channel, out),
        Request::Bind(binding) => put_binding(binding, true, channel, out),
        Request::Unbind(binding) => put_binding(binding, false, channel, out),
        Request::DeleteQueue { name, if_empty: true, .. } if has_extensions => {
            put_passive(name, &library_call("delete-if-settled"), no_wait, channel, out);
        }
        &Request::DeleteQueue { ref name, if_unused, if_empty } => {
            Method::QueueDelete { queue: name.as_bytes(), if_unused, if_empty, no_wait }.encode(channel, out);
        }
        &Request::DeleteExchange { ref name, if_unused } => {
            Method::ExchangeDelete { exchange: name.as_bytes(), if_unused, no_wait }.encode(channel, out);
        }
        Request::Purge(name) => Method::QueuePurge { queue: name.as_bytes(), no_wait }.encode(channel, out),
        Request::Describe(name) if has_extensions => {
            put_passive(name, &library_call("describe"), no_wait, channel, out)
        }
        Request::Describe(name) => put_passive(name, &Table::new(), no_wait, channel, out),
        Request::Ask(name, question) => {
            put_passive(
                name,
                &question.arguments.clone().with(LIBRARY_CALL, question.verb),
                no_wait,
                channel,
                out,
            );
        }
        _ => unreachable!("the other requests go out on the channel of their source"),
    }
}

fn put_exchange(name: &str, spec: &ExchangeSpec, passive: bool, channel: u16, out: &mut Vec<u8>) {
    Method::ExchangeDeclare {
        exchange: name.as_bytes(),
        kind: spec.kind.as_bytes(),
        passive,
        durable: spec.durable == Some(true),
        auto_delete: spec.auto_delete,
        internal: spec.internal,
        no_wait: false,
        arguments: TableBytes(&encoded(&spec.arguments)),
    }
    .encode(channel, out);
}

fn put_binding(binding: &Binding, binds: bool, channel: u16, out: &mut Vec<u8>) {
    let (source, destination) = (binding.source.as_bytes(), binding.destination.1.as_bytes());
    let (routing_key, arguments, no_wait) = (binding.key.as_bytes(), &encoded(&binding.arguments), false);
    let (queue, exchange, arguments) = (destination, source, TableBytes(arguments));
    match (binding.destination.0, binds) {
        (Kind::Queue, true) => Method::QueueBind { queue, exchange, routing_key, no_wait, arguments },
        (Kind::Queue, false) => Method::QueueUnbind { queue, exchange, routing_key, arguments },
        (Kind::Exchange, true) => {
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments }
        }
        (Kind::Exchange, false) => {
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments }
        }
    }
    .encode(channel, out);
}

/// What an answer says. Leveret's to its calls for the library may be an error.
pub(super) fn outcome_of(answer: Method<'_>, body: &[u8]) -> Result<Table, Error> {
    Ok(match answer {
        Method::BasicReturn { .. } => outcome_in(body)?,
        Method::QueueDeclareOk { message_count, consumer_count, .. } => {
            Table::new().with("ready", message_count).with("consumers", consumer_count)
        }
        Method::QueuePurgeOk { message_count } | Method::QueueDeleteOk { message_count } => {
            Table::new().with("count", message_count)
        }
        _ => Table::new(),
    })
}
