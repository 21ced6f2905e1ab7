//! One AMQP connection with one channel. A refusal is its reply code.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use leveret::internals::{Method, TableBytes, put_content};

const NO_TABLE: TableBytes<'_> = TableBytes(&[]);
const FRAME_MAX: u32 = 4096;

#[derive(Debug)]
pub struct Amqp(TcpStream);

impl Amqp {
    pub fn open(addr: SocketAddr, user: &str, password: &str, vhost: &str) -> Result<Amqp, u16> {
        let mut amqp = Amqp(TcpStream::connect(addr).unwrap());
        amqp.0.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        amqp.0.set_nodelay(true).unwrap();
        amqp.0.write_all(b"AMQP\0\0\x09\x01").unwrap();
        amqp.expect("connection.start")?;
        let (response, properties) = (format!("\0{user}\0{password}"), client_properties());
        let (client_properties, response) = (TableBytes(&properties), response.as_bytes());
        amqp.send(
            0,
            Method::ConnectionStartOk { client_properties, mechanism: b"PLAIN", response, locale: b"" },
        );
        amqp.expect("connection.tune")?;
        amqp.send(0, Method::ConnectionTuneOk { channel_max: 1, frame_max: FRAME_MAX, heartbeat: 0 });
        amqp.send(0, Method::ConnectionOpen { virtual_host: vhost.as_bytes() });
        amqp.expect("connection.open-ok")?;
        amqp.send(1, Method::ChannelOpen);
        amqp.expect("channel.open-ok")?;
        amqp.send(1, Method::ConfirmSelect { no_wait: false });
        amqp.expect("confirm.select-ok").map(|()| amqp)
    }

    /// Through the default exchange, and waits for the confirm.
    pub fn publish(&mut self, queue: &str) -> Result<(), u16> {
        self.publish_to("", queue)
    }

    pub fn publish_to(&mut self, exchange: &str, key: &str) -> Result<(), u16> {
        self.send_message(exchange, key, false);
        self.expect("basic.ack")
    }

    pub fn start_publish(&mut self, queue: &str, mandatory: bool) {
        self.send_message("", queue, mandatory);
    }

    fn send_message(&mut self, exchange: &str, key: &str, mandatory: bool) {
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        self.send(1, Method::BasicPublish { exchange, routing_key, mandatory, immediate: false });
        let mut content = Vec::new();
        put_content(&mut content, 1, &[0, 0], b"hello", FRAME_MAX as usize);
        self.0.write_all(&content).unwrap();
    }

    pub fn consume(&mut self, queue: &str) -> Result<(), u16> {
        let consume = Method::BasicConsume {
            queue: queue.as_bytes(),
            consumer_tag: b"worker",
            no_local: false,
            no_ack: false,
            exclusive: false,
            no_wait: false,
            arguments: NO_TABLE,
        };
        self.send(1, consume);
        self.expect("basic.consume-ok")
    }

    /// Reads the next method, which must be `name` or a close.
    #[track_caller]
    pub fn expect(&mut self, name: &str) -> Result<(), u16> {
        let mut head = [0; 7];
        self.0.read_exact(&mut head).unwrap();
        let [kind, _, _, length @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes(length) as usize + 1];
        self.0.read_exact(&mut payload).unwrap();
        if kind != 1 {
            return self.expect(name);
        }
        let method = Method::parse(&payload[..payload.len() - 1]).unwrap();
        if let Method::ConnectionClose { reply_code, .. } | Method::ChannelClose { reply_code, .. } = method {
            return Err(reply_code);
        }
        assert_eq!(method.name(), name);
        Ok(())
    }

    fn send(&mut self, channel: u16, method: Method<'_>) {
        let mut frame = Vec::new();
        method.encode(channel, &mut frame);
        self.0.write_all(&frame).unwrap();
    }
}

fn client_properties() -> Vec<u8> {
    let able =
        leveret::Table::new().with("authentication_failure_close", true).with("consumer_cancel_notify", true);
    leveret::internals::table::encode(
        &leveret::Table::new().with("capabilities", leveret::Value::Table(able)),
    )
}
