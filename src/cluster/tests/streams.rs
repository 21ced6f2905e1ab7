//! The readers of the stream `log`, which gets every message that the queues get.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::clients::{id_of, take};
use super::ledger::Ledger;
use crate::engine::topology::{QueueSpec, Target, Vhost};
use crate::error::Error;
use crate::sync::lock;
use crate::{Consumer, Delivery, Engine, Offset, Table};

/// What the readers of all engines were given.
#[derive(Default)]
pub struct Readings {
    /// The id of the message at each offset.
    pub ids: BTreeMap<u64, u64>,
    /// The offset after the last that the group has acked.
    acked_end: u64,
}

/// The readers on one engine: one that goes on where those of earlier engines stopped, and the member of a group.
pub struct Readers {
    follower: Consumer,
    next: u64,
    member: Consumer,
    next_of_member: Option<u64>,
}

/// Declares `log`, and a short stream whose trims the replicas must all make.
pub async fn declare(vhost: &Vhost, exchange: &str) -> Result<(), Error> {
    let stream = Table::new().with("x-queue-type", "stream");
    for (name, arguments) in [("log", stream.clone()), ("recent", stream.with("x-max-length-bytes", 4000))] {
        vhost
            .declare_queue(name, QueueSpec { durable: Some(true), arguments, ..QueueSpec::default() }, None)
            .await?;
        vhost.bind(exchange, Target::Queue(name, None), "", &Table::new()).await?;
    }
    Ok(())
}

/// Checks that no other message was ever read at the offset of `delivery`, and acks it. Returns the offset.
fn note(ledger: &mut Ledger, delivery: Delivery) -> u64 {
    let (offset, id) = (delivery.offset().unwrap(), id_of(&delivery));
    let known = *ledger.stream.ids.entry(offset).or_insert(id);
    ledger.require(known == id, format_args!("offset {offset} has held {known} and {id}"));
    delivery.ack();
    offset
}

impl Readers {
    pub fn start(engine: &Engine, next: u64) -> Result<Readers, Error> {
        let log = engine.find_queue("log")?;
        let follower = log.consumer().start_at(Offset::At(next)).start()?;
        let member = log.consumer().group("audit").start_at(Offset::First).prefetch(3).start()?;
        Ok(Readers { follower, next, member, next_of_member: None })
    }

    /// Takes what has arrived.
    pub fn read(&mut self, ledger: &Mutex<Ledger>) -> Result<(), Error> {
        while let Some(delivery) = take(&mut self.follower)? {
            let ledger = &mut *lock(ledger);
            let offset = note(ledger, delivery);
            ledger.require(offset == self.next, format_args!("a reader at {} was given {offset}", self.next));
            self.next += 1;
        }
        while let Some(delivery) = take(&mut self.member)? {
            let ledger = &mut *lock(ledger);
            let (offset, acked_end) = (note(ledger, delivery), ledger.stream.acked_end);
            // A failover may lose the latest acks, and so start the group earlier.
            let is_due = self.next_of_member.map_or(offset <= acked_end, |next| offset == next);
            ledger
                .require(is_due, format_args!("a group that has acked up to {acked_end} was given {offset}"));
            if self.next_of_member.replace(offset + 1).is_none() && offset > 0 {
                ledger.count("a group that resumes");
            }
            ledger.stream.acked_end = acked_end.max(offset + 1);
        }
        Ok(())
    }
}

/// Reads all of `log` once more, which is `count` messages.
pub async fn replay(engine: &Engine, count: u64, ledger: &Mutex<Ledger>) -> Result<(), Error> {
    let mut reader = engine.find_queue("log")?.consumer().start_at(Offset::First).start()?;
    for due in 0..count {
        let delivery = reader.recv_async().await?;
        let ledger = &mut *lock(ledger);
        let offset = note(ledger, delivery);
        ledger.require(offset == due, format_args!("a replay was given {offset} for {due}"));
    }
    let ledger = &mut *lock(ledger);
    let read = ledger.stream.ids.len() as u64;
    ledger.require(read == count, format_args!("{read} messages were read, and the stream has {count}"));
    Ok(())
}
