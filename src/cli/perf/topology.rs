//! What a workload needs on the broker: its queues, exchange, bindings and connections.

use super::audit::check_failed;
use super::load::{CONSUMER_TAG, Monitor, Publisher};
use super::workload::{Route, Spec, TOPIC_BINDINGS, topic_pattern};
use crate::amqp::codec::Method;
use crate::cli::client::{self, Connection, Url};
use crate::cli::terminal;
use crate::error::{Error, ErrorKind};
use crate::message::{Table, TableBytes};

/// Bindings are made on this many channels at once, so that a broker can sync them in groups.
const BINDING_CHANNELS: u16 = 100;
const PURPOSE: &str = "leveret perf";

pub(super) struct Topology<'a> {
    pub(super) url: &'a Url,
    pub(super) spec: &'a Spec,
    queue_type: Option<&'a str>,
    /// The exchange's name, and the beginning of each queue's.
    name: String,
}

/// Checks the login, and returns the broker's name and version.
pub(super) fn product(url: &Url) -> Result<String, Error> {
    let mut connection = Connection::open(url, PURPOSE, 0)?;
    connection.close().map(|()| connection.product().to_owned())
}

/// A name that no other run has, on this machine or another.
pub(super) fn unique_name() -> String {
    client::unique_name("leveret-perf")
}

impl<'a> Topology<'a> {
    pub(super) fn new(url: &'a Url, spec: &'a Spec, queue_type: Option<&'a str>) -> Topology<'a> {
        let queue_type = if spec.workload.uses_stream() { Some("stream") } else { queue_type };
        Topology { url, spec, queue_type, name: unique_name() }
    }

    pub(super) fn queue(&self, number: usize) -> String {
        format!("{}.{number}", self.name)
    }

    pub(super) fn connect(&self, channels: u16) -> Result<Connection, Error> {
        Connection::open(self.url, PURPOSE, channels)
    }

    pub(super) fn declare(&self, monitor: &Monitor<'_>) -> Result<(), Error> {
        let channels = if self.spec.route == Route::Topic { BINDING_CHANNELS } else { 1 };
        let mut connection = self.connect(channels)?;
        for number in 0..self.spec.queues() {
            self.declare_queue(&mut connection, number)?;
        }
        match self.spec.route {
            Route::Shared => {}
            Route::Fanout => {
                self.declare_exchange(&mut connection, b"fanout")?;
                for number in 0..self.spec.queues() {
                    connection.call(1, self.bind(&self.queue(number), ""))?;
                }
            }
            Route::Topic => {
                self.declare_exchange(&mut connection, b"topic")?;
                self.bind_topics(&mut connection, monitor)?;
            }
        }
        connection.close()
    }

    pub(super) fn publisher(&self) -> Result<Publisher, Error> {
        let mut connection = self.connect(1)?;
        if self.spec.durable {
            connection.call(1, Method::ConfirmSelect { no_wait: false })?;
        }
        let name = if self.spec.route == Route::Shared { self.queue(0) } else { self.name.clone() };
        Ok(Publisher { connection, name, is_relayed: false })
    }

    pub(super) fn consumers(&self) -> Result<Vec<Connection>, Error> {
        let Spec { connections, channels, prefetch, .. } = *self.spec;
        let mut queues = (0..self.spec.queues()).cycle().map(|number| self.queue(number));
        let mut arguments = Vec::new();
        Table::from_iter(self.spec.workload.uses_stream().then_some(("x-stream-offset", "first")))
            .encode(&mut arguments);
        let open = |_| {
            let mut connection = self.connect(channels)?;
            if let Some(prefetch_count) = prefetch {
                let qos = Method::BasicQos { prefetch_size: 0, prefetch_count, global: false };
                connection.call_each((1..=channels).map(|channel| (channel, qos)))?;
            }
            let queues: Vec<String> = queues.by_ref().take(channels.into()).collect();
            connection.call_each(
                (1..).zip(queues.iter().map(|queue| consume(queue, prefetch.is_none(), &arguments))),
            )?;
            Ok(connection)
        };
        (0..connections).map(open).collect()
    }

    /// Once the consumers have gone, a message in a queue is a duplicate, or one whose ack was lost.
    pub(super) fn check_empty(&self) -> Result<(), Error> {
        if self.spec.workload.uses_stream() {
            return Ok(());
        }
        let mut connection = self.connect(1)?;
        for number in 0..self.spec.queues() {
            let left = connection.count(1, &self.queue(number))?.messages;
            if left > 0 {
                return Err(check_failed(format_args!(
                    "{left} messages are in a queue after all were delivered"
                )));
            }
        }
        connection.close()
    }

    pub(super) fn delete(&self) -> Result<(), Error> {
        let mut connection = self.connect(1)?;
        if self.spec.route != Route::Shared {
            let exchange = self.name.as_bytes();
            connection.call(1, Method::ExchangeDelete { exchange, if_unused: false, no_wait: false })?;
        }
        for queue in (0..self.spec.queues()).map(|number| self.queue(number)) {
            let queue = queue.as_bytes();
            connection
                .call(1, Method::QueueDelete { queue, if_unused: false, if_empty: false, no_wait: false })?;
        }
        connection.close()
    }

    fn declare_queue(&self, connection: &mut Connection, number: usize) -> Result<(), Error> {
        let (queue, mut arguments) = (self.queue(number), Vec::new());
        Table::from_iter(self.queue_type.map(|kind| ("x-queue-type", kind))).encode(&mut arguments);
        let durable = self.spec.durable || self.queue_type.is_some();
        let declaration = Method::QueueDeclare {
            queue: queue.as_bytes(),
            passive: false,
            durable,
            exclusive: false,
            auto_delete: false,
            no_wait: false,
            arguments: TableBytes(&arguments),
        };
        connection.call(1, declaration).map_err(|cause| match cause.kind() {
            ErrorKind::Closed | ErrorKind::Conflict if !durable => {
                Error::new(cause.kind(), format!("{cause}; for durable queues, add --queue-type classic"))
            }
            _ => cause,
        })
    }

    fn declare_exchange(&self, connection: &mut Connection, kind: &[u8]) -> Result<(), Error> {
        let declaration = Method::ExchangeDeclare {
            exchange: self.name.as_bytes(),
            kind,
            passive: false,
            durable: false,
            auto_delete: false,
            internal: false,
            no_wait: false,
            arguments: TableBytes::default(),
        };
        connection.call(1, declaration)
    }

    fn bind_topics(&self, connection: &mut Connection, monitor: &Monitor<'_>) -> Result<(), Error> {
        let bar = terminal::progress_bar(monitor.phase("binding").label, TOPIC_BINDINGS as u64);
        let binding = |number: usize| (self.queue(number % self.spec.queues()), topic_pattern(number));
        let bindings: Vec<(String, String)> = (0..TOPIC_BINDINGS).map(binding).collect();
        for group in bindings.chunks(BINDING_CHANNELS.into()) {
            monitor.interrupt.check()?;
            connection
                .call_each((1..).zip(group.iter().map(|(queue, pattern)| self.bind(queue, pattern))))?;
            bar.inc(group.len() as u64);
        }
        Ok(())
    }

    fn bind<'m>(&'m self, queue: &'m str, pattern: &'m str) -> Method<'m> {
        Method::QueueBind {
            queue: queue.as_bytes(),
            exchange: self.name.as_bytes(),
            routing_key: pattern.as_bytes(),
            no_wait: false,
            arguments: TableBytes::default(),
        }
    }
}

pub(super) fn consume<'a>(queue: &'a str, no_ack: bool, arguments: &'a [u8]) -> Method<'a> {
    Method::BasicConsume {
        queue: queue.as_bytes(),
        consumer_tag: CONSUMER_TAG,
        no_local: false,
        no_ack,
        exclusive: false,
        no_wait: false,
        arguments: TableBytes(arguments),
    }
}
