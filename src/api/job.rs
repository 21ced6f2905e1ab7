//! What a worker's handler knows of its delivery.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Delivery;
use crate::error::Error;
use crate::message::Message;
use crate::sync::lock;

/// The delivery that a [`Worker`](crate::Worker)'s handler is working on.
///
/// The worker settles it when the handler returns, unless the handler has done so through this. Clones share it.
///
/// ```
/// use std::time::Duration;
///
/// async fn handle(message: leveret::Message, job: leveret::Job) -> Result<(), leveret::Error> {
///     match message.body() {
///         b"slow" => job.extend_timeout(Duration::from_secs(600)).await?,
///         b"busy" if job.attempt() < 5 => job.retry_after(Duration::from_secs(30)),
///         b"" => job.reject("there is nothing to do"),
///         _ => {}
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct Job(Arc<Shared>);

struct Shared {
    message: Message,
    attempt: u32,
    /// `None` once it is settled or taken.
    delivery: Mutex<Option<Delivery>>,
}

impl Job {
    pub(super) fn new(delivery: Delivery) -> Job {
        let returns = delivery.delivery_count().unwrap_or(delivery.is_redelivered().into());
        let (message, attempt) = (delivery.message().clone(), returns.saturating_add(1));
        Job(Arc::new(Shared { message, attempt, delivery: Mutex::new(Some(delivery)) }))
    }

    /// Calls `look` with the delivery, unless it is settled or taken.
    pub(super) fn look<T>(&self, look: impl FnOnce(&Delivery) -> T) -> Option<T> {
        lock(&self.0.delivery).as_ref().map(look)
    }

    /// The message, with its properties and headers.
    #[must_use]
    pub fn message(&self) -> &Message {
        &self.0.message
    }

    /// Which attempt this is, from 1. On a queue with no retry or delivery limit, every later one counts as 2.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.0.attempt
    }

    /// [`Delivery::extend_timeout`].
    ///
    /// # Errors
    ///
    /// As for [`Delivery::extend_timeout`].
    pub async fn extend_timeout(&self, time: Duration) -> Result<(), Error> {
        let extended = self.look(|delivery| delivery.extend_timeout_async(time));
        if let Some(extended) = extended { extended.await } else { Ok(()) }
    }

    /// [`Delivery::retry_after`], whatever the handler goes on to return.
    pub fn retry_after(&self, delay: Duration) {
        self.take_delivery().into_iter().for_each(|delivery| delivery.retry_after(delay));
    }

    /// [`Delivery::reject_because`], for a failure that no retry would mend.
    pub fn reject(&self, reason: impl fmt::Display) {
        self.take_delivery().into_iter().for_each(|delivery| delivery.reject_because(&reason));
    }

    /// [`Delivery::repeat_after`], for a job that recurs.
    ///
    /// # Errors
    ///
    /// As for [`Delivery::repeat_after`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the job has been
    /// settled already.
    pub async fn repeat_after(&self, delay: Duration) -> Result<(), Error> {
        let delivery =
            self.take_delivery().ok_or_else(|| Error::invalid("the job has been settled already"))?;
        delivery.repeat_after_async(delay).await
    }

    /// Takes the delivery from the worker, to reply to it or to settle it in a transaction. `None` if it has been
    /// settled or taken already.
    pub fn take_delivery(&self) -> Option<Delivery> {
        lock(&self.0.delivery).take()
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("message", self.message()).field("attempt", &self.attempt()).finish()
    }
}
