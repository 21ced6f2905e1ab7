//! A consumer that runs a closure, on a thread of its own.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use futures_channel::oneshot;

use super::consumer::is_orderly;
use super::delivery::Source;
use super::{Consumer, Delivery};
use crate::error::{Error, ErrorKind};
use crate::sync::{BiasedArc, Latch};

/// A consumer that calls a closure with each delivery, on a thread named `leveret-consume`.
/// [`ConsumerBuilder::spawn`](crate::ConsumerBuilder::spawn) starts one.
///
/// The closure may sleep, publish and call anything else; only its own deliveries wait for it. If it
/// panics the consumer ends, and what it held goes to others. Dropping this is the same as
/// [`stop`](CallbackConsumer::stop).
///
/// ```
/// let engine = leveret::Engine::in_memory();
/// let (words, shouts) = (engine.queue("words").declare()?, engine.queue("shouts").declare()?);
/// let mut listener = shouts.consumer().auto_ack(true).start()?;
///
/// let shouter = words.consumer().spawn(move |word| {
///     if shouts.publish(word.body().to_ascii_uppercase()).is_ok() {
///         word.ack();
///     }
/// })?;
///
/// words.publish("hello")?;
/// assert_eq!(listener.recv()?.body(), b"HELLO");
/// shouter.stop()?;
/// # Ok::<(), leveret::Error>(())
/// ```
#[must_use = "dropping a callback consumer stops it"]
pub struct CallbackConsumer {
    tag: String,
    /// Set by whichever comes first: a stop, or what ends the thread.
    outcome: Arc<Latch<Result<(), Error>>>,
    thread: Option<JoinHandle<()>>,
    /// Its sender is the last thing that the thread drops.
    is_over: oneshot::Receiver<()>,
    source: BiasedArc<Source>,
}

impl CallbackConsumer {
    pub(super) fn spawn(
        mut consumer: Consumer,
        mut callback: impl FnMut(Delivery) + Send + 'static,
    ) -> Result<CallbackConsumer, Error> {
        let (tag, source): (String, BiasedArc<Source>) = (consumer.tag().into(), consumer.source.new_ref());
        let outcome: Arc<Latch<Result<(), Error>>> = Arc::default();
        let ended: Arc<Latch<Result<(), Error>>> = Arc::clone(&outcome);
        let (running, is_over) = oneshot::channel::<()>();
        let run = move || {
            let serve = || {
                while ended.get().is_none() {
                    match consumer.recv() {
                        Err(error) if is_orderly(&error) => break,
                        next => callback(next?),
                    }
                }
                Ok(())
            };
            let served: Result<(), Error> = catch_unwind(AssertUnwindSafe(serve)).unwrap_or_else(|_| {
                tracing::error!(tag = ?consumer.tag(), "a consumer's callback panicked, so it is cancelled");
                let text: String =
                    format!("consumer '{}' was cancelled, as its callback panicked", consumer.tag());
                Err(Error::new(ErrorKind::Panicked, text))
            });
            ended.set(served);
            drop((consumer, callback, running));
        };
        let thread: JoinHandle<()> =
            source
                .queue()
                .host()
                .engine()
                .threads()
                .spawn("leveret-consume", run)
                .map_err(|cause| Error::io("cannot start a consumer's thread", &cause))?;
        Ok(CallbackConsumer { tag, outcome, thread: Some(thread), is_over, source })
    }

    /// Its name, by which [`Queue::cancel_consumer`](crate::Queue::cancel_consumer) finds it.
    #[must_use]
    pub fn tag(&self) -> &str {
        &self.tag
    }

    /// Cancels the consumer, and waits for the call that is under way, unless that is the caller. What it
    /// had prefetched goes back unmarked.
    ///
    /// # Errors
    ///
    /// What [`join`](CallbackConsumer::join) gives, if it had ended before.
    pub fn stop(mut self) -> Result<(), Error> {
        self.halt();
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }

    /// [`stop`](CallbackConsumer::stop), for a task.
    pub async fn stop_async(mut self) -> Result<(), Error> {
        self.signal_stop();
        self.ended().await;
        self.stop()
    }

    /// Waits until the consumer ends. That is `Ok` if it was [cancelled](crate::Queue::cancel_consumer), or has
    /// [drained](ErrorKind::Drained) its queue.
    ///
    /// # Errors
    ///
    /// [`Panicked`](ErrorKind::Panicked), or any other of [`Consumer::recv`].
    pub fn join(mut self) -> Result<(), Error> {
        self.join_thread();
        let from_within = || Error::invalid(format!("consumer '{}' cannot wait for itself", self.tag));
        self.outcome.get().cloned().unwrap_or_else(|| Err(from_within()))
    }

    /// [`join`](CallbackConsumer::join), for a task. Dropping the future stops the consumer, and waits for that.
    pub async fn join_async(mut self) -> Result<(), Error> {
        self.ended().await;
        self.join()
    }

    /// Ends once joining the thread would not wait for the closure.
    async fn ended(&mut self) {
        if self.thread.as_ref().is_some_and(|it| it.thread().id() != thread::current().id()) {
            _ = (&mut self.is_over).await;
        }
    }

    fn halt(&mut self) {
        self.signal_stop();
        self.join_thread();
    }

    fn signal_stop(&self) {
        if self.outcome.set(Ok(())) {
            // This wakes the thread, and its end stands for the answer.
            drop(self.source.cancel());
        }
    }

    fn join_thread(&mut self) {
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            // Only dropping the closure can have panicked, and the panic hook has reported that.
            drop(thread.join());
        }
    }
}

impl Drop for CallbackConsumer {
    fn drop(&mut self) {
        self.halt();
    }
}

impl fmt::Debug for CallbackConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallbackConsumer")
            .field("queue", &self.source.queue_name())
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}
