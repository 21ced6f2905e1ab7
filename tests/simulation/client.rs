//! One client: its connection, and the frames between that and its channels.
//!
//! It hears all that the broker says at once, even after a cut. So the broker is held to every promise
//! that it has made, whether or not a real client would have learnt of it.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use leveret::Table;
use leveret::internals::{ContentHeader, Frame, FrameKind, Method, TableBytes, table};

use crate::broker::Broker;
use crate::channel::{Channel, Cx, FRAME_MAX_BYTES, Out};
use crate::ledger::{Ledger, Name};
use crate::plan::one_in;
use crate::wire::Wire;

pub struct Client {
    pub wire: Wire,
    pub channels: BTreeMap<u16, Channel>,
    last_channel: u16,
    /// Acks that are on their way, each with the count of bytes at which it has arrived.
    acks: VecDeque<(usize, Name)>,
}

impl Client {
    pub fn connect(broker: &Broker, now_ms: u64) -> Client {
        let mut wire = Wire::new(broker, now_ms);
        let properties = Table::new().with("capabilities", Table::new().with("connection.blocked", true));
        wire.flying.extend(b"AMQP\0\0\x09\x01");
        for method in [
            Method::ConnectionStartOk {
                client_properties: TableBytes(&table::encode(&properties)),
                mechanism: b"PLAIN",
                response: b"\0guest\0guest",
                locale: b"en_US",
            },
            Method::ConnectionTuneOk { channel_max: 0, frame_max: FRAME_MAX_BYTES as u32, heartbeat: 0 },
            Method::ConnectionOpen { virtual_host: b"/" },
        ] {
            method.encode(0, &mut wire.flying);
        }
        Client { wire, channels: BTreeMap::new(), last_channel: 0, acks: VecDeque::new() }
    }

    /// Runs `write`, and puts what it wrote on the wire.
    pub fn write<T>(
        &mut self,
        ledger: &mut Ledger,
        random: &mut Rng,
        write: impl FnOnce(&mut Client, &mut Cx<'_>) -> T,
    ) -> T {
        let mut out = Out::default();
        let result = write(self, &mut Cx { ledger, random, out: &mut out });
        if !self.wire.is_cut {
            let start = self.wire.arrived_bytes + self.wire.flying.len();
            self.acks.extend(out.acks.into_iter().map(|(end, name)| (start + end, name)));
            self.wire.flying.extend(out.bytes);
        }
        result
    }

    pub fn open_channel(&mut self, is_transactional: bool, cx: &mut Cx<'_>) -> &mut Channel {
        self.last_channel += 1;
        self.channels.entry(self.last_channel).or_insert(Channel::open(
            self.last_channel,
            is_transactional,
            cx,
        ))
    }

    pub fn act(&mut self, cx: &mut Cx<'_>) {
        let mut open: Vec<&mut Channel> =
            self.channels.values_mut().filter(|channel| !channel.is_leaving).collect();
        if open.is_empty() || (open.len() == 1 && one_in(cx.random, 20)) {
            self.open_channel(one_in(cx.random, 3), cx);
        } else {
            open.swap_remove(cx.random.usize(..open.len())).act(cx);
        }
    }

    pub fn carry(&mut self, bytes: usize, ledger: &mut Ledger) {
        self.wire.carry(bytes);
        while let Some((_, name)) = self.acks.pop_front_if(|(end, _)| *end <= self.wire.arrived_bytes) {
            ledger.ack(name);
        }
    }

    /// What is on its way never arrives.
    pub fn cut(&mut self, ledger: &mut Ledger) {
        self.wire.is_cut = true;
        self.wire.flying.clear();
        self.channels.values_mut().for_each(|channel| channel.leave(ledger));
    }

    pub fn end(self, ledger: &mut Ledger) {
        self.channels.into_values().for_each(|channel| channel.end(ledger));
    }

    pub fn hear(&mut self, mut input: &[u8], cx: &mut Cx<'_>) {
        while !input.is_empty() {
            let frame = next_frame(&mut input, FrameKind::Method);
            let method = Method::parse(frame.payload).unwrap();
            cx.ledger.say(format_args!("  {} < {method:?}", frame.channel));
            let content = method.has_content().then(|| {
                let header = ContentHeader::parse(next_frame(&mut input, FrameKind::Header).payload).unwrap();
                let mut body = Vec::new();
                while (body.len() as u64) < header.body_bytes {
                    body.extend_from_slice(next_frame(&mut input, FrameKind::Body).payload);
                }
                (header, body)
            });
            match (method, self.channels.get_mut(&frame.channel)) {
                (Method::ConnectionClose { reply_text, .. }, _) => {
                    let text = String::from_utf8_lossy(reply_text);
                    cx.ledger.say(format_args!("    {text}"));
                    assert!(cx.ledger.has_bad_disk, "a connection is closed: {text}");
                    self.cut(cx.ledger);
                }
                (Method::ConnectionBlocked { .. }, _) => cx.ledger.count("blocked"),
                (_, Some(channel)) => {
                    if !channel.hear(method, content, cx) {
                        self.channels.remove(&frame.channel).unwrap().end(cx.ledger);
                    }
                }
                // The answer to a close that crossed the broker's own.
                (Method::ChannelCloseOk, None) => {}
                _ => assert!(frame.channel == 0, "{method:?} on channel {}, which is closed", frame.channel),
            }
        }
    }
}

fn next_frame<'a>(input: &mut &'a [u8], kind: FrameKind) -> Frame<'a> {
    let (frame, length) =
        Frame::parse(input, FRAME_MAX_BYTES).unwrap().expect("the output ends within a frame");
    assert_eq!(frame.kind, kind);
    *input = &input[length..];
    frame
}
