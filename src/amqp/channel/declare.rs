//! The methods of the `exchange` and `queue` classes.

use std::future::Future;
use std::sync::Arc;

use super::{Channel, Cx, not_for_clients};
use crate::amqp::codec::{Method, ReplyCode};
use crate::amqp::extensions::{CHECK_TYPE, COUNT_DELAYED, LIBRARY_CALL, TEMPORARY};
use crate::amqp::fault::{Fault, text};
use crate::engine::access::Right;
use crate::engine::queues::Depth;
use crate::engine::topology::{Caller, ExchangeSpec, QueueSpec, REPLY_TO, Target, Vhost, check_not_default};
use crate::engine::unique_name;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

/// How long a declaration waits for a connection on another loop to be found dead, and so to let go of
/// its exclusive queue.
const OWNER_GRACE_MS: u64 = 100;

fn is_set(arguments: TableBytes<'_>, name: &str) -> bool {
    arguments.get(name).and_then(|value| value.as_bool()).unwrap_or(false)
}

pub(super) fn decoded(arguments: TableBytes<'_>) -> Result<Table, Fault> {
    Table::decode(arguments.0)
        .map_err(|cause| Fault::precondition(format_args!("invalid arguments: {cause}")))
}

/// As on RabbitMQ, line breaks are dropped from the names of queues and exchanges.
fn name_of(noun: &str, name: &[u8]) -> Result<String, Fault> {
    Ok(text(noun, name)?.replace(['\r', '\n'], ""))
}

fn count(number: u64) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}

/// The two ends of a binding, its key and its arguments.
struct BindRequest {
    source: String,
    destination: String,
    to_queue: bool,
    key: String,
    arguments: Table,
}

impl Channel {
    pub(super) fn on_declaration(&mut self, method: Method<'_>, cx: &mut Cx<'_>) -> Result<(), Fault> {
        let (vhost, caller) = (Arc::clone(&cx.session.vhost), cx.session.caller());
        match method {
            Method::ExchangeDeclare { exchange, kind, passive: true, no_wait, arguments, .. } => {
                let name = name_of("exchange name", exchange)?;
                check_not_default(&name)?;
                let current = &vhost.exchange(&name)?.spec.kind;
                if is_set(arguments, CHECK_TYPE) && current.as_bytes() != kind {
                    return Err(Fault::precondition(format_args!(
                        "exchange '{name}' is of the type '{current}'"
                    )));
                }
                self.reply_unless(no_wait, cx, Method::ExchangeDeclareOk)
            }
            Method::ExchangeDeclare {
                exchange,
                kind,
                durable,
                auto_delete,
                internal,
                no_wait,
                arguments,
                ..
            } => {
                let (name, kind) = (name_of("exchange name", exchange)?, text("exchange type", kind)?.into());
                let mut spec = ExchangeSpec {
                    kind,
                    durable: Some(durable),
                    auto_delete,
                    internal,
                    arguments: decoded(arguments)?,
                };
                cx.session.user().check_exchange_declaration(&vhost, &name, &spec.arguments)?;
                let is_temporary = is_set(arguments, TEMPORARY);
                if is_temporary && durable {
                    return Err(Fault::precondition(format_args!(
                        "a durable exchange cannot be '{TEMPORARY}'"
                    )));
                }
                spec.arguments.remove(TEMPORARY);
                let declared = async move { vhost.declare_exchange(&name, spec).await };
                self.wait(cx, declared, move |channel, cx, (exchange, is_new)| {
                    if is_temporary && is_new {
                        cx.session.delete_at_close(&exchange);
                    }
                    channel.reply_unless(no_wait, cx, Method::ExchangeDeclareOk)
                })?;
                // Only a durable exchange has to wait for the disk, and nobody has asked to hear of that.
                self.job.take_if(|_| no_wait);
                Ok(())
            }
            Method::ExchangeDelete { exchange, if_unused, no_wait } => {
                let name = name_of("exchange name", exchange)?;
                cx.session.check(Right::Configure, "exchange", &name)?;
                self.change(
                    async move { vhost.delete_exchange(&name, None, if_unused).await },
                    no_wait,
                    Method::ExchangeDeleteOk,
                    cx,
                )
            }
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments } => {
                let request = BindRequest::new(
                    source,
                    name_of("exchange name", destination)?,
                    false,
                    routing_key,
                    arguments,
                    cx,
                )?;
                self.change(request.apply(true, vhost, caller), no_wait, Method::ExchangeBindOk, cx)
            }
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments } => {
                let request = BindRequest::new(
                    source,
                    name_of("exchange name", destination)?,
                    false,
                    routing_key,
                    arguments,
                    cx,
                )?;
                self.change(request.apply(false, vhost, caller), no_wait, Method::ExchangeUnbindOk, cx)
            }
            Method::QueueBind { queue, exchange, routing_key, no_wait, arguments } => {
                let request = self.queue_binding(queue, exchange, routing_key, arguments, cx)?;
                self.change(request.apply(true, vhost, caller), no_wait, Method::QueueBindOk, cx)
            }
            Method::QueueUnbind { queue, exchange, routing_key, arguments } => {
                let request = self.queue_binding(queue, exchange, routing_key, arguments, cx)?;
                self.change(request.apply(false, vhost, caller), false, Method::QueueUnbindOk, cx)
            }
            Method::QueueDeclare { queue, passive: true, arguments, .. }
                if arguments.find(LIBRARY_CALL).is_some() =>
            {
                self.on_library_call(queue, arguments, cx)
            }
            Method::QueueDeclare { queue, no_wait, .. } if queue.starts_with(REPLY_TO.as_bytes()) => {
                let name = name_of("queue name", queue)?;
                if name != REPLY_TO && !vhost.has_reply_queue(&name) {
                    vhost.find_queue(&name)?;
                }
                self.declared(name.into(), Depth { ready: 0, consumers: 1 }, no_wait, cx)
            }
            Method::QueueDeclare { queue, passive: true, no_wait, arguments, .. } => {
                let queue = Arc::clone(&vhost.queue(&name_of("queue name", queue)?, caller)?.queue);
                let touched = queue.touch();
                let stats = is_set(arguments, COUNT_DELAYED).then(|| queue.stats());
                let counted = async {
                    let mut depth = touched.await?;
                    if let Some(stats) = stats {
                        depth.ready = stats.await.map(|stats| stats.ready.count + stats.delayed)?;
                    }
                    Ok(depth)
                };
                self.wait(cx, counted, move |channel, cx, depth| {
                    channel.declared(Arc::clone(&queue.name), depth, no_wait, cx)
                })
            }
            Method::QueueDeclare { queue, durable, exclusive, auto_delete, no_wait, arguments, .. } => {
                let spec = QueueSpec {
                    durable: Some(durable),
                    exclusive,
                    auto_delete,
                    arguments: decoded(arguments)?,
                };
                self.declare_queue(name_of("queue name", queue)?, spec, no_wait, cx)
            }
            Method::QueuePurge { queue, no_wait } => {
                let queue = self.readable_queue(queue, cx)?;
                self.wait(cx, async move { vhost.purge(&queue).await }, move |channel, cx, purged| {
                    channel.reply_unless(no_wait, cx, Method::QueuePurgeOk { message_count: count(purged) })
                })
            }
            Method::QueueDelete { queue, if_unused, if_empty, no_wait } => {
                let name = self.queue_name(queue)?;
                cx.session.check(Right::Configure, "queue", &name)?;
                self.wait(
                    cx,
                    async move { vhost.delete_queue(&name, caller, if_unused, if_empty).await },
                    move |channel, cx, deleted| {
                        channel.reply_unless(
                            no_wait,
                            cx,
                            Method::QueueDeleteOk { message_count: count(deleted) },
                        )
                    },
                )
            }
            _ => Err(not_for_clients(&method)),
        }
    }

    /// An empty name stands for the queue that the channel declared last.
    pub(super) fn queue_name(&self, name: &[u8]) -> Result<String, Fault> {
        match (name, &self.last_queue) {
            ([], Some(last)) => Ok(last.to_string()),
            ([], None) => Err(Fault::new(ReplyCode::NotFound, "no previously declared queue")),
            _ => name_of("queue name", name),
        }
    }

    /// Runs `change`, and answers with `ok`. The first poll of `change` must do all but wait for the disk,
    /// since under `no_wait` it is then dropped.
    fn change(
        &mut self,
        change: impl Future<Output = Result<(), Error>> + 'static,
        no_wait: bool,
        ok: Method<'static>,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        self.wait(cx, change, move |channel, cx, ()| channel.reply_unless(no_wait, cx, ok))?;
        self.job.take_if(|_| no_wait);
        Ok(())
    }

    fn declare_queue(
        &mut self,
        name: String,
        spec: QueueSpec,
        no_wait: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let (vhost, caller) = (Arc::clone(&cx.session.vhost), cx.session.caller());
        let checked = if name.is_empty() { unique_name("amq.gen-") } else { name.clone() };
        cx.session.user().check_queue_declaration(&vhost, &checked, &spec.arguments)?;
        let is_taken = vhost.queue(&name, caller).is_err_and(|error| error.kind() == ErrorKind::Locked);
        let grace = (is_taken && cx.wire.client.has_other_loops).then(|| cx.wire.sleep(OWNER_GRACE_MS));
        let is_detached = no_wait && grace.is_none() && !name.is_empty();
        let declared = async move {
            if let Some(grace) = grace {
                let _ = grace.await;
            }
            vhost.declare_queue(&name, spec, caller).await
        };
        self.wait(cx, declared, move |channel, cx, (declared, depth, _)| {
            channel.declared(Arc::clone(&declared.queue.name), depth, no_wait, cx)
        })?;
        if self.job.take_if(|_| is_detached).is_some() {
            self.last_queue = Some(checked.into());
        }
        Ok(())
    }

    fn declared(
        &mut self,
        name: Arc<str>,
        depth: Depth,
        no_wait: bool,
        cx: &mut Cx<'_>,
    ) -> Result<(), Fault> {
        let ok = Method::QueueDeclareOk {
            queue: name.as_bytes(),
            message_count: count(depth.ready),
            consumer_count: depth.consumers,
        };
        self.reply_unless(no_wait, cx, ok)?;
        self.last_queue = Some(name);
        Ok(())
    }

    /// With neither a queue name nor a key, both are the name of the queue that was declared last.
    fn queue_binding(
        &self,
        queue: &[u8],
        exchange: &[u8],
        key: &[u8],
        arguments: TableBytes<'_>,
        cx: &Cx<'_>,
    ) -> Result<BindRequest, Fault> {
        let name = self.queue_name(queue)?;
        BindRequest::new(
            exchange,
            name.clone(),
            true,
            if queue.is_empty() && key.is_empty() { name.as_bytes() } else { key },
            arguments,
            cx,
        )
    }
}

impl BindRequest {
    fn new(
        source: &[u8],
        destination: String,
        to_queue: bool,
        key: &[u8],
        arguments: TableBytes<'_>,
        cx: &Cx<'_>,
    ) -> Result<BindRequest, Fault> {
        let source = name_of("exchange name", source)?;
        let target =
            if to_queue { Target::Queue(&destination, None) } else { Target::Exchange(&destination) };
        cx.session.user().check_binding(&cx.session.vhost, &source, target)?;
        let key = text("binding key", key)?;
        cx.session.user().check_binding_key(&cx.session.vhost, &source, key)?;
        Ok(BindRequest { source, destination, to_queue, key: key.into(), arguments: decoded(arguments)? })
    }

    async fn apply(self, bind: bool, vhost: Arc<Vhost>, caller: Caller) -> Result<(), Error> {
        let BindRequest { source, destination, to_queue, key, arguments } = &self;
        let target =
            if *to_queue { Target::Queue(destination, caller) } else { Target::Exchange(destination) };
        if bind {
            vhost.bind(source, target, key, arguments).await
        } else {
            vhost.unbind(source, target, key, arguments).await
        }
    }
}
