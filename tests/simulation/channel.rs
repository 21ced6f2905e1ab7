//! One channel of a client: what it may do next, and what it makes of the broker's answers.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use leveret::Table;
use leveret::internals::{ContentHeader, Method, TableBytes, put_content, table};

use crate::ledger::{Ledger, Name};
use crate::plan::{DEAD, DELAYED_EXCHANGE, one_in};

pub const FRAME_MAX_BYTES: usize = 16 << 10;
pub const NO_ARGUMENTS: TableBytes<'static> = TableBytes(&[]);

/// What the client has written since it was last looked at.
#[derive(Default)]
pub struct Out {
    pub bytes: Vec<u8>,
    /// Each ack, with where it ends in `bytes`.
    pub acks: Vec<(usize, Name)>,
}

pub struct Cx<'a> {
    pub ledger: &'a mut Ledger,
    pub random: &'a mut Rng,
    pub out: &'a mut Out,
}

type Settled = Vec<(u64, Delivery, Fate)>;

pub struct Channel {
    number: u16,
    /// Never used again.
    id: usize,
    /// Once set, it sends nothing more, and the broker may hand on what it held.
    pub is_leaving: bool,
    /// Each request that has no answer yet, with the acks that its answer proves taken.
    asked: VecDeque<((u16, u16), Asked, Vec<Name>)>,
    acked: Vec<Name>,
    published: u64,
    unconfirmed: BTreeMap<u64, usize>,
    /// The open transaction, and what it has settled.
    tx: Option<(usize, Settled)>,
    unacked: BTreeMap<u64, Delivery>,
    /// Each consumer's queue, and whether it acks nothing. Its place is its tag.
    consumers: Vec<(usize, bool)>,
}

#[derive(Debug)]
enum Asked {
    Other,
    Commit(usize),
    Get(usize, bool),
    Purge(usize, Vec<u64>),
    /// The last step of deleting a queue and making it again.
    Rebind(usize),
}

#[derive(Clone, Copy)]
struct Delivery {
    name: Name,
    queue: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Ack,
    Requeue,
    Reject,
}

impl Channel {
    pub fn open(number: u16, is_transactional: bool, cx: &mut Cx<'_>) -> Channel {
        let mut channel = Channel {
            number,
            id: cx.random.usize(..),
            is_leaving: false,
            asked: VecDeque::new(),
            acked: Vec::new(),
            published: 0,
            unconfirmed: BTreeMap::new(),
            tx: is_transactional.then(|| (cx.ledger.begin(), Vec::new())),
            unacked: BTreeMap::new(),
            consumers: Vec::new(),
        };
        channel.ask(Method::ChannelOpen, Asked::Other, cx);
        let mode = if is_transactional { Method::TxSelect } else { Method::ConfirmSelect { no_wait: false } };
        channel.ask(mode, Asked::Other, cx);
        channel
    }

    fn send(&self, method: Method<'_>, cx: &mut Cx<'_>) {
        cx.ledger.say(format_args!("  {} > {method:?}", self.number));
        method.encode(self.number, &mut cx.out.bytes);
    }

    fn ask(&mut self, method: Method<'_>, asked: Asked, cx: &mut Cx<'_>) {
        self.send(method, cx);
        cx.ledger.say(format_args!("    for {asked:?}"));
        self.asked.push_back((method.ids(), asked, std::mem::take(&mut self.acked)));
    }

    /// Does something that a client might.
    pub fn act(&mut self, cx: &mut Cx<'_>) {
        let (queue, work_queue) =
            (cx.random.usize(..cx.ledger.plan.queues.len()), cx.ledger.plan.work_queue(cx.random));
        let (name, no_ack) = (cx.ledger.plan.queues[queue].name.clone(), one_in(cx.random, 8));
        match cx.random.u32(..200) {
            0..70 => (0..cx.random.u32(1..4)).for_each(|_| self.publish(cx)),
            70..130 => (0..cx.random.u32(1..5)).for_each(|_| self.settle_one(cx)),
            130..160 if self.tx.is_some() => self.end_transaction(!one_in(cx.random, 6), cx),
            160..170 => {
                self.ask(Method::BasicGet { queue: name.as_bytes(), no_ack }, Asked::Get(queue, no_ack), cx)
            }
            170..182 => self.consume(queue, cx.random.choice([0, 1, 2, 10]).unwrap(), no_ack, cx),
            182..190 => {
                let tag = cx.random.usize(..=self.consumers.len()).to_string();
                self.ask(
                    Method::BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false },
                    Asked::Other,
                    cx,
                );
            }
            190 => {
                let name = cx.ledger.plan.queues[work_queue].name.clone();
                let asked = Asked::Purge(work_queue, self.unacked.keys().copied().collect());
                self.ask(Method::QueuePurge { queue: name.as_bytes(), no_wait: false }, asked, cx);
            }
            191..193 if cx.ledger.plan.has_deletes => self.delete(work_queue, cx),
            193..195 => {
                let close =
                    Method::ChannelClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };
                self.ask(close, Asked::Other, cx);
                self.leave(cx.ledger);
            }
            195 => self.ask(Method::ChannelFlow { active: cx.random.bool() }, Asked::Other, cx),
            196 => {
                self.unacked.values().for_each(|delivery| cx.ledger.give_back(delivery.name, false));
                let Some((&delivery_tag, _)) = self.unacked.last_key_value() else { return };
                if let Some((_, settled)) = &mut self.tx {
                    settled
                        .extend(self.unacked.iter().map(|(tag, delivery)| (*tag, *delivery, Fate::Requeue)));
                }
                self.unacked.clear();
                self.send(Method::BasicNack { delivery_tag, multiple: true, requeue: true }, cx);
            }
            _ => {}
        }
    }

    pub fn declare_all(&mut self, cx: &mut Cx<'_>) {
        let arguments = table::encode(&Table::new().with("x-delayed-type", "direct"));
        let declare = Method::ExchangeDeclare {
            exchange: DELAYED_EXCHANGE.as_bytes(),
            kind: b"x-delayed-message",
            passive: false,
            durable: true,
            auto_delete: false,
            internal: false,
            no_wait: false,
            arguments: TableBytes(&arguments),
        };
        self.ask(declare, Asked::Other, cx);
        (0..cx.ledger.plan.queues.len()).for_each(|queue| self.declare(queue, Asked::Other, cx));
    }

    fn declare(&mut self, queue: usize, last: Asked, cx: &mut Cx<'_>) {
        let plan = &cx.ledger.plan.queues[queue];
        let (name, durable, arguments) = (plan.name.clone(), plan.durable, plan.arguments());
        let (queue, exchange, no_wait) = (name.as_bytes(), DELAYED_EXCHANGE.as_bytes(), false);
        let (passive, exclusive, auto_delete, arguments) = (false, false, false, TableBytes(&arguments));
        let declare =
            Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments };
        self.ask(declare, Asked::Other, cx);
        self.ask(
            Method::QueueBind { queue, exchange, routing_key: queue, no_wait, arguments: NO_ARGUMENTS },
            last,
            cx,
        );
    }

    fn delete(&mut self, queue: usize, cx: &mut Cx<'_>) {
        let name = cx.ledger.plan.queues[queue].name.clone();
        cx.ledger.delete(queue);
        let delete =
            Method::QueueDelete { queue: name.as_bytes(), if_unused: false, if_empty: false, no_wait: false };
        self.ask(delete, Asked::Other, cx);
        self.declare(queue, Asked::Rebind(queue), cx);
    }

    pub fn consume(&mut self, queue: usize, prefetch_count: u16, no_ack: bool, cx: &mut Cx<'_>) {
        let global = cx.random.bool() && cx.ledger.plan.queues.iter().all(|plan| !plan.is_quorum);
        self.ask(Method::BasicQos { prefetch_size: 0, prefetch_count, global }, Asked::Other, cx);
        let (name, tag) = (cx.ledger.plan.queues[queue].name.clone(), self.consumers.len().to_string());
        let consume = Method::BasicConsume {
            queue: name.as_bytes(),
            consumer_tag: tag.as_bytes(),
            no_local: false,
            no_ack,
            exclusive: false,
            no_wait: false,
            arguments: NO_ARGUMENTS,
        };
        self.ask(consume, Asked::Other, cx);
        self.consumers.push((queue, no_ack));
    }

    fn publish(&mut self, cx: &mut Cx<'_>) {
        let note = cx.ledger.plan.note(cx.ledger.next_id(), cx.random);
        let key = cx.ledger.plan.queues[note.queues[0]].name.clone();
        let exchange = note.delay_ms.map_or("", |_| DELAYED_EXCHANGE).as_bytes();
        self.send(
            Method::BasicPublish {
                exchange,
                routing_key: key.as_bytes(),
                mandatory: false,
                immediate: false,
            },
            cx,
        );
        let properties = cx.ledger.plan.properties(&note, cx.random);
        put_content(&mut cx.out.bytes, self.number, &properties, &note.body(), FRAME_MAX_BYTES);
        cx.ledger.say(format_args!("    {note:?}"));
        if self.tx.is_none() {
            self.published += 1;
            self.unconfirmed.insert(self.published, note.id);
        }
        cx.ledger.publish(note, self.tx.as_ref().map(|(tx, _)| *tx));
    }

    fn settle_one(&mut self, cx: &mut Cx<'_>) {
        let Some((&tag, delivery)) = cx.random.choice(&self.unacked) else { return };
        let fate = match cx.random.u32(..10) {
            0..2 if delivery.queue != DEAD => Fate::Reject,
            0..4 => Fate::Requeue,
            _ => Fate::Ack,
        };
        self.settle(tag, fate == Fate::Ack && one_in(cx.random, 4), fate, cx);
    }

    /// Acks all that it holds, and returns whether that was anything.
    pub fn ack_all(&mut self, cx: &mut Cx<'_>) -> bool {
        self.unacked
            .last_key_value()
            .map(|(tag, _)| *tag)
            .map(|tag| self.settle(tag, true, Fate::Ack, cx))
            .is_some()
    }

    fn settle(&mut self, delivery_tag: u64, multiple: bool, fate: Fate, cx: &mut Cx<'_>) {
        let requeue = fate == Fate::Requeue;
        match fate {
            Fate::Ack => self.send(Method::BasicAck { delivery_tag, multiple }, cx),
            _ if cx.random.bool() => self.send(Method::BasicReject { delivery_tag, requeue }, cx),
            _ => self.send(Method::BasicNack { delivery_tag, multiple, requeue }, cx),
        }
        let first = if multiple { 0 } else { delivery_tag };
        for (tag, delivery) in self.unacked.extract_if(first..=delivery_tag, |_, _| true) {
            cx.ledger.say(format_args!("    {fate:?} {:?}", delivery.name));
            match &mut self.tx {
                Some((_, settled)) => settled.push((tag, delivery, fate)),
                None if fate == Fate::Ack => {
                    self.acked.push(delivery.name);
                    cx.out.acks.push((cx.out.bytes.len(), delivery.name));
                }
                None => cx.ledger.give_back(delivery.name, fate == Fate::Reject),
            }
        }
    }

    fn end_transaction(&mut self, commits: bool, cx: &mut Cx<'_>) {
        let (tx, settled) = self.tx.replace((cx.ledger.begin(), Vec::new())).unwrap();
        if !commits {
            cx.ledger.count("rollback");
            self.unacked.extend(settled.into_iter().map(|(tag, delivery, _)| (tag, delivery)));
            return self.ask(Method::TxRollback, Asked::Other, cx);
        }
        let mut acks = Vec::new();
        for (_, delivery, fate) in settled {
            match fate {
                Fate::Ack => acks.push(delivery.name),
                _ => cx.ledger.give_back(delivery.name, fate == Fate::Reject),
            }
        }
        cx.ledger.commit(tx, acks);
        self.ask(Method::TxCommit, Asked::Commit(tx), cx);
    }

    pub fn leave(&mut self, ledger: &mut Ledger) {
        self.is_leaving = true;
        self.unacked.clear();
        ledger.release(self.id);
    }

    /// No more answers will come.
    pub fn end(mut self, ledger: &mut Ledger) {
        self.leave(ledger);
        for (_, asked, _) in self.asked {
            if let Asked::Purge(queue, _) = asked {
                ledger.purged(queue, &[]);
            }
        }
    }

    pub fn check_all_answered(&self) {
        assert!(self.asked.is_empty(), "requests have no answer: {:?}", self.asked);
        assert!(self.unconfirmed.is_empty(), "tags have no verdict: {:?}", self.unconfirmed);
    }

    /// Takes a method from the broker. Returns false if it ends the channel.
    pub fn hear(
        &mut self,
        method: Method<'_>,
        content: Option<(ContentHeader<'_>, Vec<u8>)>,
        cx: &mut Cx<'_>,
    ) -> bool {
        match method {
            Method::BasicAck { delivery_tag, multiple }
            | Method::BasicNack { delivery_tag, multiple, .. } => {
                assert!(
                    self.unconfirmed.contains_key(&delivery_tag),
                    "tag {delivery_tag} has a second verdict"
                );
                let first = if multiple { 0 } else { delivery_tag };
                for (_, id) in self.unconfirmed.extract_if(first..=delivery_tag, |_, _| true) {
                    cx.ledger.say(format_args!("    for {id}"));
                    cx.ledger.confirm(id, matches!(method, Method::BasicAck { .. }));
                }
            }
            Method::BasicDeliver { consumer_tag, delivery_tag, .. } => {
                let (queue, no_ack) =
                    self.consumers[str::from_utf8(consumer_tag).unwrap().parse::<usize>().unwrap()];
                self.take(delivery_tag, queue, no_ack, content.unwrap(), cx.ledger);
            }
            Method::ChannelClose { reply_code, reply_text, .. } => {
                self.hear_close(reply_code, str::from_utf8(reply_text).unwrap(), cx);
                return false;
            }
            _ => self.hear_answer(method, content, cx.ledger),
        }
        method != Method::ChannelCloseOk
    }

    fn hear_answer(
        &mut self,
        method: Method<'_>,
        content: Option<(ContentHeader<'_>, Vec<u8>)>,
        ledger: &mut Ledger,
    ) {
        let ((class, id), asked, acked) =
            self.asked.pop_front().unwrap_or_else(|| panic!("nobody asked for {method:?}"));
        let is_answer =
            method.ids() == (class, id + 1) || (method == Method::BasicGetEmpty && (class, id) == (60, 70));
        assert!(is_answer, "{method:?} answers method {id} of class {class}");
        acked.into_iter().for_each(|name| ledger.ack_taken(name));
        match (asked, method) {
            (Asked::Get(queue, no_ack), Method::BasicGetOk { delivery_tag, .. }) => {
                self.take(delivery_tag, queue, no_ack, content.unwrap(), ledger);
            }
            (Asked::Commit(tx), _) => {
                ledger.count("commit");
                ledger.take_effect(tx, true);
            }
            (Asked::Purge(queue, held), _) => {
                ledger.count("purge");
                let safe: Vec<Name> =
                    held.iter().filter_map(|tag| Some(self.unacked.get(tag)?.name)).collect();
                ledger.purged(queue, &safe);
            }
            (Asked::Rebind(queue), _) => {
                ledger.count("delete");
                ledger.declared_again(queue);
            }
            _ => {}
        }
    }

    fn hear_close(&mut self, code: u16, text: &str, cx: &mut Cx<'_>) {
        cx.ledger.say(format_args!("    {code} {text}"));
        if text.contains("nothing was committed") {
            let Some((_, Asked::Commit(tx), _)) = self.asked.front() else { panic!("no commit to refuse") };
            cx.ledger.count("commit refused");
            cx.ledger.abort(*tx);
        } else {
            let is_short = text.contains("commit more often") || text.contains("ack some first");
            assert!(is_short || (code == 404 && cx.ledger.plan.has_deletes), "a channel is closed: {text}");
        }
        self.send(Method::ChannelCloseOk, cx);
    }

    fn take(
        &mut self,
        tag: u64,
        queue: usize,
        no_ack: bool,
        content: (ContentHeader<'_>, Vec<u8>),
        ledger: &mut Ledger,
    ) {
        let holder = Some(self.id).filter(|_| !self.is_leaving);
        let name = ledger.deliver(queue, &content.0, &content.1, holder);
        if no_ack {
            ledger.ack(name);
            ledger.ack_taken(name);
        } else if !self.is_leaving {
            assert!(self.unacked.insert(tag, Delivery { name, queue }).is_none(), "tag {tag} is used twice");
        }
    }
}
