//! Publishing to a queue or through an exchange in this process.

use std::iter::once;
use std::sync::Arc;

use smallvec::SmallVec;

use super::deadline::Deadline;
use super::place::{LocalExchange, LocalQueue};
use super::publish::{
    Sent, full, pace, publish_all_checked, publish_checked, routed, set_defaults, unrouted,
};
use super::{Receipt, Refused};
use crate::engine::Core;
use crate::engine::publish::{catch_up, is_ahead};
use crate::engine::queues::{self, Reservation};
use crate::error::{Error, ErrorKind};
use crate::message::{Head, Message};
use crate::session::{Publisher, holdings};
use crate::sync::block_on;

/// Each queue that a message reaches, with its copy.
type Copies = SmallVec<[(Arc<queues::Queue>, Message); 2]>;

impl LocalQueue {
    #[inline(always)]
    pub(super) fn publish(&self, mut message: Message) -> Result<(), Error> {
        self.prepare(&mut message)?;
        if !self.queue.publish_one(&mut message, unrouted()) {
            self.wait_for_verdict(&message)?;
        }
        if is_ahead(self.queue.services(), &self.queue) {
            self.wait_a_moment();
        }
        Ok(())
    }

    #[inline(never)]
    fn wait_for_verdict(&self, message: &Message) -> Result<(), Error> {
        block_on(publish_checked(&self.queue, message))
    }

    #[cold]
    fn wait_a_moment(&self) {
        block_on(pace(&self.owner.services, &self.queue));
    }

    pub(super) async fn publish_async(&self, mut message: Message) -> Result<(), Error> {
        self.prepare(&mut message)?;
        if !self.queue.publish_one(&mut message, unrouted()) {
            publish_checked(&self.queue, &message).await?;
        }
        pace(&self.owner.services, &self.queue).await;
        Ok(())
    }

    pub(super) fn try_publish(&self, mut message: Message) -> Result<(), Refused> {
        if let Err(error) = self.prepare(&mut message).and_then(|()| self.check_pace()) {
            return Err(Refused { error, unsent: message });
        }
        if self.queue.publish_one(&mut message, unrouted()) {
            return Ok(());
        }
        self.wait_for_verdict(&message).map_err(|error| Refused { error, unsent: message })
    }

    fn check_pace(&self) -> Result<(), Error> {
        if !is_ahead(&self.owner.services, &self.queue) {
            return Ok(());
        }
        holdings::refund_on_thread();
        // If the inbox waits for a thread to run it, this one will do.
        self.queue.resume();
        Err(Error::new(ErrorKind::WouldBlock, format!("publishers have outrun {}; try again", self.queue)))
    }

    pub(super) async fn publish_when_room(&self, message: &Message, deadline: Deadline) -> Result<(), Error> {
        let mut message = message.clone();
        keep_pace(&self.owner, &self.queue, deadline).await?;
        past_alarms(deadline, || self.prepare(&mut message)).await?;
        if !self.queue.publish_one(&mut message, unrouted())
            && let Err(unsent) = self.queue.publish_if_room(message, unrouted())
        {
            let room = room_in(&self.queue, &unsent, deadline).await?;
            self.check_open()?;
            self.queue.publish_promised(unsent, unrouted(), room);
        }
        Ok(())
    }

    pub(super) async fn publish_batch(
        &self,
        mut messages: Vec<Message>,
    ) -> Result<(), Refused<Vec<Message>>> {
        let checked =
            self.check_open().and_then(|()| messages.iter_mut().try_for_each(|it| self.prepare(it)));
        if checked.is_err() || messages.is_empty() {
            return checked.map_err(|error| Refused { error, unsent: messages });
        }
        let indexed = (0..messages.len() as u32).zip(messages);
        let Err(unchecked) = self.queue.publish_unchecked(indexed, unrouted()) else {
            pace(&self.owner.services, &self.queue).await;
            return Ok(());
        };
        let refused = publish_all_checked(&self.queue, unchecked.iter().cloned()).await;
        let messages: Vec<Message> = unchecked.into_iter().map(|(_, message)| message).collect();
        pace(&self.owner.services, &self.queue).await;
        match refused {
            Ok(indexes) if indexes.is_empty() => Ok(()),
            Ok(indexes) => Err(Refused {
                error: full(&self.queue),
                unsent: indexes.into_iter().map(|index| messages[index as usize].clone()).collect(),
            }),
            Err(error) => Err(Refused { error, unsent: messages }),
        }
    }

    pub(super) fn publish_confirmed(&self, mut message: Message) -> Receipt {
        let copy = self.prepare(&mut message).map(|()| once((Arc::clone(&self.queue), message)));
        Receipt::send(&self.owner, unrouted(), copy)
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Error> {
        self.queue.ended().cloned().map_or(Ok(()), Err)
    }

    #[inline(always)]
    fn prepare(&self, message: &mut Message) -> Result<(), Error> {
        self.prepare_for(Publisher::local(&self.owner), message)
    }

    /// Checks that `publisher` may send `message` now, and makes it what the queue is to get.
    #[inline(always)]
    pub(super) fn prepare_for(&self, publisher: Publisher<'_>, message: &mut Message) -> Result<(), Error> {
        self.check_open()?;
        set_defaults(&self.owner, message)?;
        publisher.admit(message)?;
        // A message that was delivered before still has the address that it came by.
        if message.has_key() {
            drop_address(message);
        }
        Ok(())
    }
}

impl LocalExchange {
    /// Hands each queue its copy, without waiting for any.
    #[inline]
    pub(super) fn send(&self, routing_key: &str, message: Message) -> Result<Sent, Error> {
        let mut sent = Sent::default();
        self.route(Publisher::local(&self.owner), routing_key, message, |queue, copy| {
            sent.publish(&self.owner, queue, copy);
        })?;
        Ok(sent)
    }

    pub(super) fn publish_confirmed(&self, routing_key: &str, message: Message) -> Receipt {
        Receipt::send(&self.owner, routed(), self.address(routing_key, message))
    }

    pub(super) async fn publish_when_room(
        &self,
        routing_key: &str,
        message: &Message,
        deadline: Deadline,
    ) -> Result<usize, Error> {
        let copies = past_alarms(deadline, || self.address(routing_key, message.clone())).await?;
        send_when_room(&self.owner, copies, deadline).await
    }

    fn address(&self, routing_key: &str, message: Message) -> Result<Copies, Error> {
        let mut copies = Copies::new();
        let publisher = Publisher::local(&self.owner);
        self.route(publisher, routing_key, message, |queue, copy| copies.push((Arc::clone(queue), copy)))?;
        Ok(copies)
    }

    /// [`Publisher::route`], with the library's defaults.
    #[inline]
    pub(super) fn route(
        &self,
        publisher: Publisher<'_>,
        routing_key: &str,
        mut message: Message,
        deliver: impl FnMut(&Arc<queues::Queue>, Message),
    ) -> Result<usize, Error> {
        set_defaults(&self.owner, &mut message)?;
        publisher.route(&self.vhost, &self.exchange, routing_key.as_bytes(), &message, deliver)
    }
}

#[inline(never)]
fn drop_address(message: &mut Message) {
    *message = message.with_head(Head { properties: message.head().properties, ..Head::PLAIN });
}

/// Calls `admit` until the engine is no longer at its memory or free-disk limit.
async fn past_alarms<T>(deadline: Deadline, mut admit: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match admit() {
            Err(error) if error.kind() == ErrorKind::ResourceLimit => {
                deadline.pause("memory or disk space").await?
            }
            other => return other,
        }
    }
}

/// [`pace`], for a publisher that has yet to send its message.
async fn keep_pace(core: &Core, queue: &Arc<queues::Queue>, deadline: Deadline) -> Result<(), Error> {
    if is_ahead(&core.services, queue) {
        deadline.bound("the engine to catch up", catch_up(&core.services, queue)).await?;
    }
    Ok(())
}

async fn room_in(
    queue: &Arc<queues::Queue>,
    message: &Message,
    deadline: Deadline,
) -> Result<Reservation, Error> {
    let room = deadline.bound("room in a queue", queue.await_room(message.body().len() as u64)).await;
    room.flatten().inspect_err(|_| holdings::refund_on_thread())
}

/// Waits until every queue that can refuse has promised room, and then sends all of the copies. Returns how many queues
/// took one. A queue that was deleted counts as one that was not bound.
async fn send_when_room(core: &Core, mut copies: Copies, deadline: Deadline) -> Result<usize, Error> {
    let is_deleted = |error: &Error| error.kind() == ErrorKind::Deleted;
    for (queue, _) in &copies {
        keep_pace(core, queue, deadline).await?;
    }
    // All publishers ask in one order, so that none holds room which another needs first.
    copies.sort_unstable_by_key(|(queue, _)| queue.id);
    let (mut promised, mut count) = (SmallVec::<[_; 2]>::new(), 0);
    while !copies.is_empty() {
        // During a wait, one of the other queues may be closed or given a limit.
        let bounded: Copies;
        (bounded, copies) = copies.into_iter().partition(|(queue, _)| queue.can_refuse());
        if bounded.is_empty() {
            // A copy is left only if that has happened in this very moment.
            count += copies.len();
            copies.retain(|(queue, copy)| !queue.publish_one(copy, routed()));
            count -= copies.len();
        }
        for (queue, copy) in bounded {
            match room_in(&queue, &copy, deadline).await {
                Ok(room) => promised.push((queue, copy, room)),
                Err(error) if is_deleted(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
    // A queue may have ended since it made its promise.
    promised.retain(|(queue, ..)| !queue.ended().is_some_and(is_deleted));
    promised.iter().try_for_each(|(queue, ..)| queue.ended().cloned().map_or(Ok(()), Err))?;
    count += promised.len();
    promised.into_iter().for_each(|(queue, copy, room)| queue.publish_promised(copy, routed(), room));
    Ok(count)
}
