//! The receiving end of a remote consumer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::description::Description;
use super::feed::{Feed, keeps_own_place};
use super::link::Link;
use super::mailbox::{Command, Settler};
use super::request::Request;
use super::target::Target;
use crate::engine::queues::{ConsumerSpec, Entry, OFFSET_HEADER};
use crate::error::Error;
use crate::message::{Table, Value};

/// The prefetch of a consumer whose deliveries are acked as they are received.
const AUTO_ACK_PREFETCH: u32 = 1024;

/// A remote consumer. Dropping it cancels the consumer, and puts back what it never took.
pub struct Subscription {
    feed: Arc<Feed>,
    /// Taken from the feed in one piece, so that its lock is taken once for many.
    buffer: VecDeque<Entry>,
    last_received: u64,
    /// The mailbox's count of changes at the last [`catch_up`](Subscription::catch_up).
    seen_changes: u64,
    link: Arc<Link>,
}

/// Cancels one [`Subscription`].
pub struct Canceller(Arc<Feed>, Arc<Link>);

impl Subscription {
    /// Starts a consumer of `queue`.
    pub async fn start(link: &Arc<Link>, queue: &Arc<Target>, mut spec: ConsumerSpec) -> Result<Self, Error> {
        if spec.auto_ack {
            (spec.prefetch, spec.prefetch_bytes) = (AUTO_ACK_PREFETCH, 0);
            spec.timeout_ms = None;
            spec.arguments.remove("x-consumer-timeout");
        }
        if keeps_own_place(queue, &spec) {
            fix_start(link, queue, &mut spec.arguments).await?;
        }
        let feed = Arc::new(Feed::new(super::link::new_source(), queue, spec));
        let subscription = Subscription {
            feed,
            buffer: VecDeque::new(),
            last_received: 0,
            seen_changes: 0,
            link: Arc::clone(link),
        };
        link.call_on(queue, Request::Subscribe(Arc::clone(&subscription.feed))).await?;
        Ok(subscription)
    }

    /// What it asked for.
    pub fn spec(&self) -> &ConsumerSpec {
        &self.feed.spec
    }

    /// What its deliveries are settled through.
    pub fn settler(&self) -> Settler {
        Settler { mailbox: Arc::clone(self.link.mailbox()), source: self.feed.source }
    }

    /// The next delivery, or why there will be none. Otherwise `waker`, if there is one, is woken for either.
    pub fn poll_next(&mut self, waker: Option<&Waker>) -> Poll<Result<Entry, Error>> {
        loop {
            match self.buffer.pop_front() {
                Some(entry) if self.feed.is_stale(&entry) => {}
                Some(entry) => {
                    self.last_received = entry.seq;
                    return Poll::Ready(Ok(entry));
                }
                None => ready!(self.feed.poll_fill(&mut self.buffer, waker))?,
            }
        }
    }

    /// Ends once the consumer has a delivery, or has what follows from all that this process has sent, or at once during an outage.
    pub async fn catch_up(&mut self) {
        while self.buffer.pop_front_if(|entry| self.feed.is_stale(entry)).is_some() {}
        if !self.buffer.is_empty() || self.feed.poll_fill(&mut self.buffer, None).is_ready() {
            return;
        }
        let changes = {
            let state = self.link.mailbox().state();
            if state.is_connected { state.changes } else { self.seen_changes }
        };
        if std::mem::replace(&mut self.seen_changes, changes) != changes {
            // A broker may answer a method before it sends what earlier ones have led to, hence the second.
            for _ in 0..2 {
                drop(self.link.call(Request::Ping(Arc::clone(&self.feed))).await);
            }
        }
    }

    /// Changes its prefetch.
    pub fn set_prefetch(&self, prefetch: u32) {
        if !self.feed.spec.auto_ack {
            self.feed.prefetch.set(prefetch.into());
            self.link.mailbox().post(Command::SetPrefetch(self.feed.source));
        }
    }

    /// What cancels it, from any thread.
    pub fn canceller(&self) -> Canceller {
        Canceller(Arc::clone(&self.feed), Arc::clone(&self.link))
    }
}

/// Turns a start at the end of a stream into an offset. The end will have moved by the time of a reconnect.
async fn fix_start(link: &Link, stream: &Target, arguments: &mut Table) -> Result<(), Error> {
    let back = match arguments.get(OFFSET_HEADER).map(Value::as_str) {
        None if arguments.get("x-stream-since-us").is_none() => 0,
        Some(Some("next")) => 0,
        Some(Some("last")) => 1,
        _ => return Ok(()),
    };
    let described = link.call_on(stream, Request::Describe(Arc::clone(&stream.name))).await?;
    let start = Description::of(&described).next_offset.map(|next| next.saturating_sub(back));
    arguments.extend(start.map(|offset| (OFFSET_HEADER, offset)));
    Ok(())
}

impl Canceller {
    /// Stops deliveries. The future ends once the consumer has all that it was sent.
    pub fn cancel(&self) -> impl Future<Output = ()> + use<> {
        self.0.is_stopping.set(());
        let answer = self.1.call(Request::Cancel(Arc::clone(&self.0)));
        // An error means that the engine has closed, which the next receive reports.
        async { drop(answer.await) }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.feed.departed_after.set(self.last_received);
        self.feed.is_stopping.set(());
        self.link.mailbox().post(Command::Call(Box::new(Request::Cancel(Arc::clone(&self.feed))), None));
    }
}
