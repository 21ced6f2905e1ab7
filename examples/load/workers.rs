//! The queues of the mixed load, and one life of each kind of client. A life ends when its socket is cut.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use leveret::internals::{Method, table};
use leveret::{Table, Value};

use crate::Result;
use crate::client::{Client, NO_ARGUMENTS, TRANSIENT};
use crate::ledger::{ACK_SENT, ACK_TAKEN, Ledger, PROMISED, REFUSED};

/// Each dead-letters to `dead`, so a message can leave the broker only by an ack.
pub const QUEUES: [&str; 8] = ["plain", "quorum", "ranked", "keyed", "retried", "brief", "capped", "full"];
pub const DEAD: &str = "dead";
/// Nobody consumes from it before the end, so its message has to be carried along by compaction.
pub const FORGOTTEN: &str = "forgotten";
pub const BATCH: usize = 20;
const PREFETCH: u16 = 20;

pub struct Load {
    pub ledger: Ledger,
    /// Between one publisher's batches.
    pub pause: Duration,
}

pub fn declare(client: &mut Client) -> Result<()> {
    for queue in QUEUES {
        let own: Vec<(&str, Value)> = match queue {
            "quorum" => vec![("x-queue-type", "quorum".into()), ("x-delivery-limit", 2.into())],
            "ranked" => vec![("x-max-priority", 4.into())],
            "keyed" => vec![("x-group-header", "key".into())],
            "retried" => vec![("x-delayed-retry-min", 20.into()), ("x-delayed-retry-max", 100.into())],
            "brief" => vec![("x-message-ttl", 5.into())],
            "capped" => vec![("x-max-length", 3.into())],
            "full" => vec![("x-max-length", 3.into()), ("x-overflow", "reject-publish".into())],
            _ => Vec::new(),
        };
        let dead = [("x-dead-letter-exchange", "".into()), ("x-dead-letter-routing-key", DEAD.into())];
        client.declare(queue, true, &own.into_iter().chain(dead).collect());
    }
    client.declare(DEAD, true, &Table::default());
    client.declare(FORGOTTEN, true, &Table::default());
    client.counts(FORGOTTEN).map(drop)
}

/// A key, a delivery mode and a priority.
fn properties(persistent: bool) -> Vec<u8> {
    let headers: Vec<u8> = table::encode(&[("key", fastrand::u32(..500).to_string())].into_iter().collect());
    let rest: [u8; 2] = [1 + u8::from(persistent), fastrand::u8(..6)];
    [&[0x38, 0][..], &(headers.len() as u32).to_be_bytes(), &headers, &rest].concat()
}

impl Load {
    fn publish(&self, client: &mut Client, queues: &[&str]) -> usize {
        let (id, body): (usize, Vec<u8>) = self.ledger.issue();
        client.publish(
            "",
            queues[fastrand::usize(..queues.len())],
            &properties(fastrand::u8(..4) > 0),
            &body,
        );
        id
    }

    pub fn forget_one(&self, client: &mut Client) -> Result<()> {
        let (id, body): (usize, Vec<u8>) = self.ledger.issue();
        client.publish("", FORGOTTEN, &properties(true), &body);
        self.ledger.mark(id, PROMISED);
        client.counts(FORGOTTEN).map(drop)
    }

    pub fn confirm(&self, client: &mut Client, is_on: &dyn Fn() -> bool) -> Result<()> {
        client.call(Method::ConfirmSelect { no_wait: false })?;
        let mut tags = 1_u64..;
        while is_on() {
            let mut waiting: BTreeMap<u64, usize> =
                (0..BATCH).zip(&mut tags).map(|(_, tag)| (tag, self.publish(client, &QUEUES))).collect();
            while !waiting.is_empty() {
                let (tag, multiple, flag): (u64, bool, u8) = match client.next()? {
                    Method::BasicAck { delivery_tag, multiple } => (delivery_tag, multiple, PROMISED),
                    Method::BasicNack { delivery_tag, multiple, .. } => (delivery_tag, multiple, REFUSED),
                    other => return Err(format!("{other:?} answers a publish").into()),
                };
                if !waiting.contains_key(&tag) {
                    return Err(format!("tag {tag} has a second verdict").into());
                }
                for (_, id) in waiting.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
                    self.ledger.mark(id, flag);
                }
            }
            sleep(self.pause);
        }
        Ok(())
    }

    pub fn transact(&self, client: &mut Client, is_on: &dyn Fn() -> bool) -> Result<()> {
        client.call(Method::TxSelect)?;
        while is_on() {
            // The last queue would refuse some, and close the channel.
            let ids: Vec<usize> =
                (0..BATCH).map(|_| self.publish(client, &QUEUES[..QUEUES.len() - 1])).collect();
            let commits: bool = fastrand::u8(..10) > 0;
            client.call(if commits { Method::TxCommit } else { Method::TxRollback })?;
            ids.into_iter().for_each(|id| self.ledger.mark(id, if commits { PROMISED } else { REFUSED }));
            sleep(self.pause);
        }
        Ok(())
    }

    /// Acks most deliveries, and requeues or rejects the others.
    pub fn consume(&self, client: &mut Client, is_on: &dyn Fn() -> bool) -> Result<()> {
        let global: bool = fastrand::u8(..4) == 0;
        let qos = Method::BasicQos { prefetch_size: 0, prefetch_count: PREFETCH, global };
        client.call(qos)?;
        // A quorum queue refuses a shared prefetch.
        let queues = QUEUES.into_iter().chain([DEAD]).filter(|queue| !(global && *queue == "quorum"));
        queues.for_each(|queue| client.consume(queue, queue, false));
        // Acks since the last question, and those before it while it has no answer.
        let (mut sent, mut asked): (Vec<usize>, Vec<usize>) = (Vec::new(), Vec::new());
        while is_on() {
            if !client.has_input(Duration::from_millis(100))? {
                continue;
            }
            let (delivery_tag, is_dead): (u64, bool) = match client.next()? {
                Method::BasicDeliver { delivery_tag, consumer_tag, .. } => {
                    (delivery_tag, consumer_tag == DEAD.as_bytes())
                }
                Method::BasicQosOk => {
                    asked.drain(..).for_each(|id| self.ledger.mark(id, ACK_TAKEN));
                    continue;
                }
                other => return Err(format!("a consumer got {other:?}").into()),
            };
            let id: usize = self.ledger.deliver(&client.body()?)?;
            if fastrand::u8(..10) == 0 {
                client.send(Method::BasicReject { delivery_tag, requeue: is_dead || fastrand::bool() });
                continue;
            }
            self.ledger.mark(id, ACK_SENT);
            client.send(Method::BasicAck { delivery_tag, multiple: false });
            sent.push(id);
            if sent.len() >= BATCH && asked.is_empty() {
                std::mem::swap(&mut sent, &mut asked);
                client.send(qos);
            }
        }
        Ok(())
    }

    /// Makes exclusive queues with bindings, consumers and messages, and leaves most for the broker to clear.
    pub fn churn(&self, client: &mut Client, is_on: &dyn Fn() -> bool) -> Result<()> {
        while is_on() {
            let name: String = format!("own.{}", fastrand::u64(..));
            let queue: &[u8] = name.as_bytes();
            client.declare(&name, false, &[("x-message-ttl", 3_600_000)].into_iter().collect());
            let (exchange, arguments) = (b"amq.topic", NO_ARGUMENTS);
            client.send(Method::QueueBind { queue, exchange, routing_key: queue, no_wait: true, arguments });
            (0..2).for_each(|_| client.publish("amq.topic", &name, TRANSIENT, &[0; 300]));
            if !matches!(client.call(Method::BasicGet { queue, no_ack: false })?, Method::BasicGetOk { .. }) {
                return Err("a message did not reach a new queue".into());
            }
            client.body()?;
            if fastrand::u8(..4) == 0 {
                client.call(Method::QueueDelete {
                    queue,
                    if_unused: false,
                    if_empty: false,
                    no_wait: false,
                })?;
            }
            sleep(self.pause);
        }
        Ok(())
    }

    /// Acks all that is left, and returns how many consumers are.
    pub fn drain(&self, client: &mut Client) -> Result<u32> {
        let all = || QUEUES.into_iter().chain([DEAD, FORGOTTEN]);
        let consumers: u32 = all().map(|queue| Ok(client.counts(queue)?.1)).sum::<Result<u32>>()?;
        all().for_each(|queue| client.consume(queue, queue, false));
        while client.has_input(Duration::from_secs(3))? {
            let Method::BasicDeliver { delivery_tag, .. } = client.next()? else {
                return Err("a consumer got something other than a delivery".into());
            };
            self.ledger.mark(self.ledger.deliver(&client.body()?)?, ACK_SENT | ACK_TAKEN);
            client.send(Method::BasicAck { delivery_tag, multiple: false });
        }
        Ok(consumers)
    }
}
