//! Queues, exchanges and messages. A name that starts with `send_` leaves the answer unread.

use leveret::Table;
use leveret::internals::{ContentHeader, Method, TableBytes, put_content, table};

use super::{Client, Properties, Reply};

impl Client {
    pub fn send_declare(&mut self, queue: &str, flags: &str, arguments: &Table) -> &mut Client {
        self.send(Method::QueueDeclare {
            queue: queue.as_bytes(),
            passive: flags.contains("passive"),
            durable: flags.contains("durable"),
            exclusive: flags.contains("exclusive"),
            auto_delete: flags.contains("auto-delete"),
            no_wait: false,
            arguments: TableBytes(&table::encode(arguments)),
        })
    }

    /// Returns the queue's name.
    #[track_caller]
    pub fn declare(&mut self, queue: &str, flags: &str, arguments: &Table) -> String {
        let reply = self.send_declare(queue, flags, arguments).ok("queue.declare");
        let Method::QueueDeclareOk { queue, .. } = reply.method() else { unreachable!() };
        String::from_utf8(queue.into()).unwrap()
    }

    /// Declares a plain queue, and publishes each word of `bodies` to it.
    #[track_caller]
    pub fn fill(&mut self, queue: &str, bodies: &str) {
        self.declare(queue, "", &Table::new());
        self.publish_all(queue, bodies).sync();
    }

    pub fn send_exchange(&mut self, name: &str, kind: &str, flags: &str, arguments: &Table) -> &mut Client {
        self.send(Method::ExchangeDeclare {
            exchange: name.as_bytes(),
            kind: kind.as_bytes(),
            passive: flags.contains("passive"),
            durable: flags.contains("durable"),
            auto_delete: flags.contains("auto-delete"),
            internal: flags.contains("internal"),
            no_wait: false,
            arguments: TableBytes(&table::encode(arguments)),
        })
    }

    #[track_caller]
    pub fn exchange(&mut self, name: &str, kind: &str) {
        self.send_exchange(name, kind, "durable", &Table::new()).ok("exchange.declare");
    }

    pub fn send_bind(&mut self, queue: &str, exchange: &str, key: &str, arguments: &Table) -> &mut Client {
        self.send(Method::QueueBind {
            queue: queue.as_bytes(),
            exchange: exchange.as_bytes(),
            routing_key: key.as_bytes(),
            no_wait: false,
            arguments: TableBytes(&table::encode(arguments)),
        })
    }

    #[track_caller]
    pub fn bind(&mut self, queue: &str, exchange: &str, key: &str) {
        self.send_bind(queue, exchange, key, &Table::new()).ok("queue.bind");
    }

    pub fn send_delete(&mut self, queue: &str, flags: &str) -> &mut Client {
        let (if_unused, if_empty) = (flags.contains("if-unused"), flags.contains("if-empty"));
        self.send(Method::QueueDelete { queue: queue.as_bytes(), if_unused, if_empty, no_wait: false })
    }

    /// The method alone.
    pub fn send_publish(&mut self, exchange: &str, key: &str, mandatory: bool) -> &mut Client {
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        self.send(Method::BasicPublish { exchange, routing_key, mandatory, immediate: false })
    }

    /// The content header alone.
    pub fn announce(&mut self, body_bytes: u64) -> &mut Client {
        ContentHeader { class_id: 60, body_bytes, properties: &[0, 0] }.encode(self.channel, &mut self.out);
        self
    }

    pub fn content(&mut self, properties: &Properties, body: impl AsRef<[u8]>) -> &mut Client {
        put_content(&mut self.out, self.channel, &properties.encode(), body.as_ref(), self.frame_max);
        self
    }

    pub fn publish(&mut self, exchange: &str, key: &str, body: impl AsRef<[u8]>) -> &mut Client {
        self.publish_with(exchange, key, &Properties::default(), body)
    }

    pub fn publish_with(
        &mut self,
        exchange: &str,
        key: &str,
        properties: &Properties,
        body: impl AsRef<[u8]>,
    ) -> &mut Client {
        self.send_publish(exchange, key, false).content(properties, body)
    }

    pub fn publish_all(&mut self, queue: &str, bodies: &str) -> &mut Client {
        bodies.split_whitespace().fold(self, |client, body| client.publish("", queue, body))
    }

    #[track_caller]
    pub fn confirm_select(&mut self) {
        self.call(Method::ConfirmSelect { no_wait: false });
    }

    /// The verdicts on the `count` publishes after the tag `after`, each of which must get exactly one.
    #[track_caller]
    pub fn verdicts(&mut self, after: u64, count: usize) -> Vec<bool> {
        let mut verdicts = vec![None; count];
        while verdicts.contains(&None) {
            let (tag, multiple, is_ack) = match self.next().method() {
                Method::BasicAck { delivery_tag, multiple } => (delivery_tag, multiple, true),
                Method::BasicNack { delivery_tag, multiple, .. } => (delivery_tag, multiple, false),
                other => panic!("{other:?} is no verdict"),
            };
            let last = (tag - after - 1) as usize;
            assert_eq!(verdicts[last], None, "a second verdict on tag {tag}");
            for verdict in &mut verdicts[if multiple { 0 } else { last }..=last] {
                verdict.get_or_insert(is_ack);
            }
        }
        verdicts.into_iter().flatten().collect()
    }

    #[track_caller]
    pub fn qos(&mut self, prefetch_count: u16, global: bool) {
        self.call(Method::BasicQos { prefetch_size: 0, prefetch_count, global });
    }

    pub fn send_consume(&mut self, queue: &str, tag: &str, flags: &str, arguments: &Table) -> &mut Client {
        self.send(Method::BasicConsume {
            queue: queue.as_bytes(),
            consumer_tag: tag.as_bytes(),
            no_local: false,
            no_ack: flags.contains("no-ack"),
            exclusive: flags.contains("exclusive"),
            no_wait: false,
            arguments: TableBytes(&table::encode(arguments)),
        })
    }

    /// Returns the consumer's tag.
    #[track_caller]
    pub fn consume(&mut self, queue: &str, tag: &str) -> String {
        self.send_consume(queue, tag, "", &Table::new()).ok("basic.consume").consumer()
    }

    /// The bodies of the next deliveries, with a star for those that are redelivered.
    #[track_caller]
    pub fn take(&mut self, count: usize) -> String {
        (0..count).map(|_| self.expect("basic.deliver").word()).collect::<Vec<_>>().join(" ")
    }

    pub fn send_get(&mut self, queue: &str) -> &mut Client {
        self.send(Method::BasicGet { queue: queue.as_bytes(), no_ack: false })
    }

    /// Fetches a message, and leaves it unsettled.
    #[track_caller]
    pub fn get(&mut self, queue: &str) -> Reply {
        self.send_get(queue).ok("basic.get")
    }

    /// Empties a queue, and returns the bodies as [`take`](Client::take) does.
    #[track_caller]
    pub fn drain(&mut self, queue: &str) -> String {
        let mut words = Vec::new();
        loop {
            let reply = self.send(Method::BasicGet { queue: queue.as_bytes(), no_ack: true }).next();
            match reply.method() {
                Method::BasicGetOk { .. } => words.push(reply.word()),
                Method::BasicGetEmpty => return words.join(" "),
                _ => panic!("{}", reply.payload.escape_ascii()),
            }
        }
    }

    pub fn ack(&mut self, delivery_tag: u64, multiple: bool) -> &mut Client {
        self.send(Method::BasicAck { delivery_tag, multiple })
    }

    pub fn reject(&mut self, delivery_tag: u64, requeue: bool) -> &mut Client {
        self.send(Method::BasicReject { delivery_tag, requeue })
    }
}
