//! The handles' end of a remote engine.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle, ThreadId};

use ahash::AHashMap;
use futures_channel::oneshot;

use super::description::Description;
use super::mailbox::{Command, Mailbox, Reply, Verdict, Witness};
use super::request::{Publish, Request, check_key};
use super::target::{Kind, Target};
use super::unsupported;
use crate::engine::queues::delay_ms;
use crate::engine::{Threads, closed};
use crate::error::{Error, ErrorKind};
use crate::message::{MAX_TIME_MS, whole_ms};
use crate::sync::{Counter, lock};

/// A remote engine. Dropping it closes it.
pub struct Link {
    /// Starts the threads of callback consumers.
    pub threads: Threads,
    /// The nodes, for people to read.
    pub address: String,
    /// The virtual host.
    pub vhost: Arc<str>,
    mailbox: Arc<Mailbox>,
    targets: Mutex<Targets>,
    driver: Mutex<Option<JoinHandle<()>>>,
    driver_id: ThreadId,
}

/// The queues and exchanges that have a handle, by name.
type Targets = AHashMap<(Kind, Arc<str>), Weak<Target>>;

/// The verdict on one message.
pub struct Confirmation(oneshot::Receiver<Result<(), Error>>);

/// A number that no other [source](super::Settler::source) has.
pub(super) fn new_source() -> u64 {
    static NEXT: Counter = Counter::new(1);
    NEXT.add(1)
}

impl Link {
    pub(super) fn new(
        mailbox: Arc<Mailbox>,
        driver: JoinHandle<()>,
        threads: Threads,
        (address, vhost): (String, Arc<str>),
    ) -> Link {
        let (driver_id, driver) = (driver.thread().id(), Mutex::new(Some(driver)));
        Link { threads, address, vhost, mailbox, targets: Mutex::default(), driver, driver_id }
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    /// What the handles on the queue or exchange called `name` share. It must be known to exist.
    pub fn target(&self, kind: Kind, name: &str) -> Arc<Target> {
        let mut targets = lock(&self.targets);
        if targets.len() == targets.capacity() {
            targets.retain(|_, target| target.strong_count() > 0);
        }
        let known = targets.entry((kind, name.into())).or_default();
        known.upgrade().filter(|target| target.check_alive().is_ok()).unwrap_or_else(|| {
            let target = Arc::new(Target::new(kind, name));
            *known = Arc::downgrade(&target);
            target
        })
    }

    /// The queues or the exchanges that have a handle, by name.
    pub fn targets(&self, kind: Kind) -> Vec<Arc<Target>> {
        let mut all: Vec<Arc<Target>> = lock(&self.targets).values().filter_map(Weak::upgrade).collect();
        all.retain(|target| target.kind == kind && target.check_alive().is_ok());
        all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        all
    }

    /// Fails once the link is closed.
    pub fn check_open(&self) -> Result<(), Error> {
        self.mailbox.state().check_open()
    }

    /// Fails unless the broker has Leveret's additions for the library, which `call` needs.
    pub fn check_extensions(&self, call: &str) -> Result<(), Error> {
        if self.mailbox.state().has_extensions {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("{call} needs Leveret, and {} is another broker", self.address),
        ))
    }

    /// Sends `request` now, and gives a future for the answer.
    pub fn call(&self, request: Request) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let (sender, answer) = oneshot::channel();
        let frame_max = self.mailbox.state().frame_max;
        match request.check(frame_max) {
            Ok(()) => self.mailbox.post(Command::Call(Box::new(request), Some(sender))),
            Err(error) => drop(sender.send(Err(error))),
        }
        async { answer.await.unwrap_or_else(|_| Err(closed())) }
    }

    /// Like [`call`](Link::call), for a request about `target`.
    pub async fn call_on(&self, target: &Target, request: Request) -> Result<Reply, Error> {
        target.check_alive()?;
        self.call(request).await.map_err(|error| target.explain(error))
    }

    /// Asks about the queue called `name`, and brings what its handles know up to date.
    pub async fn describe(&self, name: &str) -> Result<(Arc<Target>, Description), Error> {
        let description = Description::of(&self.call(Request::Describe(name.into())).await?);
        let queue = self.target(Kind::Queue, name);
        if description.can_refuse {
            queue.can_refuse.set(());
        }
        if description.counts_returns {
            queue.counts_returns.set(());
        }
        if description.next_offset.is_some() {
            queue.is_stream.set(());
        }
        self.mailbox.state().max_body_bytes = description.max_body_bytes;
        Ok((queue, description))
    }

    /// Has a queue that was just declared be restored only for as long as its handles could want that.
    pub fn adopt(&self, queue: &Arc<Target>) {
        self.mailbox.post(Command::Adopt(Arc::clone(&queue.name), Arc::downgrade(queue)));
    }

    /// Checks a message as far as that can be done here, and makes it persistent unless it says otherwise.
    fn prepare(&self, Publish { target, key, message }: &mut Publish) -> Result<(), Error> {
        target.check_alive()?;
        check_key(key)?;
        if message.any_value().is_some() {
            return Err(unsupported("passing a Rust value"));
        }
        if !message.is_bare() {
            if message.expiration().is_some_and(|ttl| whole_ms(ttl) > MAX_TIME_MS) {
                return Err(Error::invalid(format!("invalid expiration: the limit is {MAX_TIME_MS} ms")));
            }
            if target.kind == Kind::Queue && delay_ms(message).is_some() {
                self.check_extensions("delaying a message in its queue")?;
            }
        }
        message.default_to_persistent();
        Ok(())
    }

    /// Checks a message that a transaction is to publish.
    pub fn admit(&self, publish: &mut Publish) -> Result<(), Error> {
        self.prepare(publish)?;
        self.mailbox.state().check_message(&publish.message)
    }

    /// Sends a message whose verdict nobody waits for. The driver keeps it until it is confirmed, and sends it
    /// again after a reconnect. Returns whether the publisher has to keep [`pace`](Link::pace).
    pub fn publish(&self, mut publish: Publish) -> Result<bool, Error> {
        self.prepare(&mut publish)?;
        self.mailbox.post_publish(publish, Witness::Nobody)
    }

    /// Like [`publish`](Link::publish), for a publisher that has to hear of a refusal. If an alarm holds the message
    /// up, the confirmation does not wait for it: that publisher may be the only one who can end the alarm.
    pub fn offer(&self, publish: Publish) -> Result<Confirmation, Error> {
        self.publish_before(Witness::Publisher, publish)
    }

    /// Sends a message once. Its confirmation fails with `NotFound` if an exchange has no queue for it.
    pub fn publish_confirmed(&self, publish: Publish) -> Result<Confirmation, Error> {
        self.publish_before(Witness::Receipt, publish)
    }

    fn publish_before(
        &self,
        witness: fn(Verdict) -> Witness,
        mut publish: Publish,
    ) -> Result<Confirmation, Error> {
        self.prepare(&mut publish)?;
        let (verdict, confirmation) = oneshot::channel();
        self.mailbox.post_publish(publish, witness(verdict)).map(|_| Confirmation(confirmation))
    }

    /// Whether so much is unconfirmed that a publisher would have to wait.
    pub fn is_ahead(&self) -> bool {
        self.mailbox.state().is_window_full()
    }

    /// Whether a message would wait here, for a node or for the window, before it is sent.
    pub fn is_held_up(&self) -> bool {
        let state = self.mailbox.state();
        !state.is_closing && (!state.is_connected || state.is_window_full())
    }

    /// Waits until the broker has caught up with the publishers.
    pub async fn pace(&self) {
        poll_fn(|context| self.mailbox.poll_window(context.waker())).await;
    }

    /// Ends once all that was published so far is confirmed. Fails if any of it was lost since the last flush.
    pub fn flush(&self) -> Confirmation {
        let (verdict, confirmation) = oneshot::channel();
        self.mailbox.post(Command::Flush(verdict));
        Confirmation(confirmation)
    }

    /// Waits for the confirms that are outstanding, and closes the connections.
    pub fn close(&self) -> Result<(), Error> {
        self.mailbox.begin_close();
        if thread::current().id() != self.driver_id {
            // The lock is held throughout, so that a second caller waits too. A panic has been reported already.
            let mut driver = lock(&self.driver);
            drop(driver.take().map(JoinHandle::join));
        }
        self.mailbox.state().outcome.clone().unwrap_or(Ok(()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.check_open().is_ok()
            && let Err(error) = self.close()
        {
            tracing::error!("the remote engine did not close cleanly: {error}");
        }
    }
}

impl Future for Confirmation {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Pin::new(&mut self.0).poll(context).map(|verdict| verdict.unwrap_or_else(|_| Err(closed())))
    }
}
