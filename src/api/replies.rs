//! Request and reply: the queue that answers come to, and which call each one is for.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use ahash::AHashMap;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::deadline::Deadline;
use super::grant::Grant;
use super::place::Host;
use super::{Consumer, ConsumerBuilder, Exchange, Queue};
use crate::engine::topology::QueueSpec;
use crate::engine::{detach, unique_name};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::sync::lock;

/// One reply queue for each virtual host, made at its first request.
#[derive(Default)]
pub(super) struct Replies(Mutex<AHashMap<Arc<str>, Opening>>);

/// The making of an [`Inbox`]. All calls that come meanwhile share it, and if they are given up, the next carries it on.
type Opening = Shared<BoxFuture<'static, Result<Arc<Inbox>, Error>>>;

/// A reply queue. Dropping it deletes the queue.
struct Inbox {
    queue: Arc<str>,
    /// Shared with the task that hands out the replies, which runs on whichever thread brings one.
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// `None` once the queue has ended.
    consumer: Option<Consumer>,
    end: Option<Error>,
    /// By correlation id.
    waiting: AHashMap<u64, oneshot::Sender<Result<Message, Error>>>,
    last_id: u64,
}

/// One call's place in an [`Inbox`].
struct Expected(Arc<Inbox>, u64);

impl Queue {
    /// Publishes `message`, and waits for the answer that its consumer gives with
    /// [`Delivery::reply`](crate::Delivery::reply). An AMQP client answers to the message's `reply_to`, with its
    /// `correlation_id`; this call sets both.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let shouts = leveret::Engine::in_memory().queue("shouts").declare()?;
    /// let _server = shouts.consumer().spawn(|word| {
    ///     if word.reply(word.body().to_ascii_uppercase()).is_ok() {
    ///         word.ack();
    ///     }
    /// })?;
    ///
    /// assert_eq!(shouts.request("hello", Duration::from_secs(60))?.body(), b"HELLO");
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`publish`](Queue::publish), and [`TimedOut`](ErrorKind::TimedOut). The request then stays in the
    /// queue, unless it has an expiration, and a late answer is dropped.
    pub fn request(&self, message: impl Into<Message>, timeout: Duration) -> Result<Message, Error> {
        Deadline::block_on(timeout, |deadline| self.request_by(message.into(), deadline))
    }

    /// [`request`](Queue::request), for a task.
    pub async fn request_async(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Message, Error> {
        self.request_by(message.into(), Deadline::after(timeout)).await
    }

    async fn request_by(&self, message: Message, deadline: Deadline) -> Result<Message, Error> {
        let send = async |request| self.publish_async(request).await;
        call(&self.grant, self.place.host(), message, send, deadline).await
    }
}

impl Exchange {
    /// [`Queue::request`], through this exchange. The first answer counts.
    ///
    /// # Errors
    ///
    /// As for [`Queue::request`], and [`NotFound`](ErrorKind::NotFound) if the exchange has no queue for the request.
    pub fn request(
        &self,
        routing_key: &str,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Message, Error> {
        Deadline::block_on(timeout, |deadline| self.request_by(routing_key, message.into(), deadline))
    }

    /// [`request`](Exchange::request), for a task.
    pub async fn request_async(
        &self,
        routing_key: &str,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Message, Error> {
        self.request_by(routing_key, message.into(), Deadline::after(timeout)).await
    }

    async fn request_by(
        &self,
        routing_key: &str,
        message: Message,
        deadline: Deadline,
    ) -> Result<Message, Error> {
        let send = async |request| self.publish_confirmed(routing_key, request).await;
        call(&self.grant, self.place.host(), message, send, deadline).await
    }
}

async fn call(
    grant: &Grant,
    host: Host,
    message: Message,
    send: impl AsyncFnOnce(Message) -> Result<(), Error>,
    deadline: Deadline,
) -> Result<Message, Error> {
    let round_trip = async {
        let (expected, reply) = Expected::new(grant.replies().inbox_of(host).await?)?;
        let Expected(inbox, id) = &expected;
        send(Message::builder(message).reply_to(&*inbox.queue).correlation_id(id.to_string()).build()?)
            .await?;
        reply.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the reply queue has stopped")))
    };
    deadline.bound("a reply", round_trip).await?
}

impl Replies {
    async fn inbox_of(&self, host: Host) -> Result<Arc<Inbox>, Error> {
        match self.opening_in(&host).await {
            // It was left half done for so long that its queue has expired.
            Err(error) if error.kind() == ErrorKind::Deleted => self.opening_in(&host).await,
            opened => opened,
        }
    }

    fn opening_in(&self, host: &Host) -> Opening {
        let is_usable = |opening: &&Opening| {
            opening
                .peek()
                .is_none_or(|opened| opened.as_ref().is_ok_and(|inbox| lock(&inbox.state).end.is_none()))
        };
        let mut all = lock(&self.0);
        if let Some(opening) = all.get(host.name()).filter(is_usable) {
            return opening.clone();
        }
        let opening = Inbox::open(host.clone()).boxed().shared();
        let replaced = all.insert(Arc::clone(host.name()), opening.clone());
        drop((all, replaced));
        opening
    }
}

impl Inbox {
    async fn open(host: Host) -> Result<Arc<Inbox>, Error> {
        let mut spec = QueueSpec { durable: Some(false), auto_delete: true, ..QueueSpec::default() };
        // In case its consumer is never started.
        spec.arguments.insert("x-expires", 60_000);
        let queue = host.declare_queue(&unique_name("leveret.reply-"), spec, None).await?;
        let consumer = ConsumerBuilder::new(queue.clone()).auto_ack(true).start_async().await?;
        let state = Arc::new(Mutex::new(State { consumer: Some(consumer), ..State::default() }));
        let inbox = Inbox { queue: Arc::clone(queue.name()), state: Arc::clone(&state) };
        drop(detach(poll_fn(move |context| hand_out(&state, context))));
        Ok(Arc::new(inbox))
    }
}

/// Gives each reply to its caller. It never drops the consumer, which may be what keeps the engine open.
fn hand_out(state: &Mutex<State>, context: &Context<'_>) -> Poll<()> {
    loop {
        let mut state = lock(state);
        let Some(consumer) = &mut state.consumer else { return Poll::Ready(()) };
        match std::task::ready!(consumer.poll_arrival(context.waker())).map(|it| it.message().clone()) {
            Ok(reply) => {
                let caller = reply.correlation_id().and_then(|id| state.waiting.remove(&id.parse().ok()?));
                drop(state);
                drop(caller.map(|caller| caller.send(Ok(reply))));
            }
            Err(error) => {
                let callers = std::mem::take(&mut state.waiting);
                state.end = Some(error.clone());
                drop(state);
                callers.into_values().for_each(|caller| drop(caller.send(Err(error.clone()))));
                return Poll::Ready(());
            }
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let consumer = lock(&self.state).consumer.take();
        drop(consumer);
    }
}

impl Expected {
    fn new(inbox: Arc<Inbox>) -> Result<(Expected, oneshot::Receiver<Result<Message, Error>>), Error> {
        let (sender, reply) = oneshot::channel();
        let mut state = lock(&inbox.state);
        state.end.clone().map_or(Ok(()), Err)?;
        state.last_id += 1;
        let id = state.last_id;
        state.waiting.insert(id, sender);
        drop(state);
        Ok((Expected(inbox, id), reply))
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        let sender = lock(&self.0.state).waiting.remove(&self.1);
        drop(sender);
    }
}
