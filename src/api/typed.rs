//! Queues, consumers and deliveries whose messages are values of one type.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_core::Stream;

use super::consumer::no_delivery;
use super::{Codec, Consumer, Delivery, Queue, Receipt, Worker};
use crate::error::{Error, ErrorKind};
use crate::message::{Message, MessageBuilder};
use crate::sync::block_on;

/// A [`Queue`] with a [`Codec`]. [`Queue::typed_with`] makes one, and so does `Queue::typed` for JSON.
///
/// A body that does not decode never reaches the program. It is [rejected with the reason](Delivery::reject_because),
/// so give the queue [somewhere to send it](crate::QueueBuilder::dead_letter_queue).
///
/// ```
/// # #[cfg(feature = "serde")] {
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Email {
///     to: String,
/// }
///
/// let emails = leveret::Engine::in_memory().queue("emails").declare()?.typed::<Email>();
/// let mut sender = emails.consume()?;
///
/// emails.publish(&Email { to: "ann@example.com".into() })?;
///
/// let email = sender.recv()?;
/// assert_eq!(email.to, "ann@example.com");
/// email.ack();
/// # }
/// # Ok::<(), leveret::Error>(())
/// ```
pub struct TypedQueue<T> {
    queue: Queue,
    codec: Arc<dyn Codec<T>>,
}

/// A [`Consumer`] that decodes. [`TypedQueue::consume`] starts one, and [`Consumer::typed_with`] converts one that
/// has options. It is also a [`Stream`].
#[must_use = "dropping a consumer cancels it"]
pub struct TypedConsumer<T> {
    consumer: Consumer,
    codec: Arc<dyn Codec<T>>,
}

/// A [`Delivery`] with its decoded value, which it dereferences to.
#[derive(Debug)]
#[must_use = "a delivery that is dropped unsettled goes back to its queue"]
pub struct TypedDelivery<T> {
    value: T,
    delivery: Delivery,
}

impl Queue {
    /// The same queue, for values of the type `T` as JSON.
    #[cfg(feature = "serde")]
    pub fn typed<T: serde::Serialize + serde::de::DeserializeOwned>(&self) -> TypedQueue<T> {
        self.typed_with(super::Json)
    }

    /// The same queue, for values in the format of `codec`.
    pub fn typed_with<T>(&self, codec: impl Codec<T>) -> TypedQueue<T> {
        TypedQueue { queue: self.clone(), codec: Arc::new(codec) }
    }
}

impl Consumer {
    /// The same consumer, for values of the type `T` as JSON.
    #[cfg(feature = "serde")]
    pub fn typed<T: serde::Serialize + serde::de::DeserializeOwned>(self) -> TypedConsumer<T> {
        self.typed_with(super::Json)
    }

    /// The same consumer, for values in the format of `codec`.
    pub fn typed_with<T>(self, codec: impl Codec<T>) -> TypedConsumer<T> {
        TypedConsumer { consumer: self, codec: Arc::new(codec) }
    }
}

impl<T: 'static> TypedQueue<T> {
    /// The queue itself, for all that does not depend on the type.
    #[must_use]
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// [`Message::encode`] with this queue's codec, for a message that needs a delay, an id or headers.
    ///
    /// # Errors
    ///
    /// As for [`Message::encode`].
    pub fn message(&self, value: &T) -> Result<MessageBuilder, Error> {
        Message::encode(&*self.codec, value)
    }

    /// [`Message::decode`] with this queue's codec.
    ///
    /// # Errors
    ///
    /// As for [`Message::decode`].
    pub fn decode(&self, message: &Message) -> Result<T, Error> {
        message.decode(&*self.codec)
    }

    /// [`Queue::publish`], for a value.
    ///
    /// # Errors
    ///
    /// As for [`Message::encode`] and [`Queue::publish`].
    pub fn publish(&self, value: &T) -> Result<(), Error> {
        self.queue.publish(self.message(value)?.build()?)
    }

    /// [`publish`](TypedQueue::publish), for a task.
    pub fn publish_async<'a>(&'a self, value: &T) -> impl Future<Output = Result<(), Error>> + use<'a, T> {
        let message = self.message(value).and_then(MessageBuilder::build);
        async { self.queue.publish_async(message?).await }
    }

    /// [`Queue::publish_confirmed`], for a value. The receipt also fails if the value cannot be encoded.
    pub fn publish_confirmed(&self, value: &T) -> Receipt {
        let message = self.message(value).and_then(MessageBuilder::build);
        message.map_or_else(Receipt::failed, |message| self.queue.publish_confirmed(message))
    }

    /// Starts a consumer with the default options.
    ///
    /// # Errors
    ///
    /// As for [`ConsumerBuilder::start`](crate::ConsumerBuilder::start).
    pub fn consume(&self) -> Result<TypedConsumer<T>, Error> {
        block_on(self.consume_async())
    }

    /// [`consume`](TypedQueue::consume), for a task.
    pub async fn consume_async(&self) -> Result<TypedConsumer<T>, Error> {
        Ok(TypedConsumer {
            consumer: self.queue.consumer().start_async().await?,
            codec: Arc::clone(&self.codec),
        })
    }

    /// Begins to describe a worker whose handler gets the values.
    pub fn worker(&self) -> Worker<T> {
        let codec = Arc::clone(&self.codec);
        Worker::new(self.queue.consumer(), move |message| message.decode(&*codec))
    }
}

/// Rejects a delivery that does not decode.
pub(super) fn reject_undecodable(delivery: Delivery, error: &Error) {
    tracing::warn!(queue = ?delivery.queue(), reason = ?error.to_string(), "a message is rejected");
    delivery.reject_because(error);
}

impl<T: 'static> TypedConsumer<T> {
    /// The consumer itself, to cancel it or change its prefetch.
    pub fn consumer(&self) -> &Consumer {
        &self.consumer
    }

    fn open(&self, delivery: Delivery) -> Option<TypedDelivery<T>> {
        match delivery.message().decode(&*self.codec) {
            Ok(value) => return Some(TypedDelivery { value, delivery }),
            Err(error) => reject_undecodable(delivery, &error),
        }
        None
    }

    /// [`Consumer::recv`], for the next delivery that decodes.
    ///
    /// # Errors
    ///
    /// As for [`Consumer::recv`].
    pub fn recv(&mut self) -> Result<TypedDelivery<T>, Error> {
        self.recv_timeout(Duration::MAX)
    }

    /// [`Consumer::try_recv`], for the next delivery that decodes.
    ///
    /// # Errors
    ///
    /// As for [`Consumer::recv`].
    pub fn try_recv(&mut self) -> Result<Option<TypedDelivery<T>>, Error> {
        while let Some(delivery) = self.consumer.try_recv()? {
            if let Some(typed) = self.open(delivery) {
                return Ok(Some(typed));
            }
        }
        Ok(None)
    }

    /// [`Consumer::recv_timeout`], for the next delivery that decodes.
    ///
    /// # Errors
    ///
    /// As for [`Consumer::recv_timeout`].
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<TypedDelivery<T>, Error> {
        let started = Instant::now();
        loop {
            let next = self.consumer.recv_timeout(timeout.saturating_sub(started.elapsed()));
            let delivery =
                next.map_err(
                    |error| if error.kind() == ErrorKind::TimedOut { no_delivery(timeout) } else { error },
                )?;
            match self.open(delivery) {
                Some(typed) => return Ok(typed),
                None if started.elapsed() > timeout => return Err(no_delivery(timeout)),
                None => {}
            }
        }
    }

    /// [`recv`](TypedConsumer::recv), for a task. Dropping the future loses nothing.
    pub async fn recv_async(&mut self) -> Result<TypedDelivery<T>, Error> {
        poll_fn(|context| {
            loop {
                let delivery = ready!(self.consumer.poll_recv(context.waker()))?;
                if let Some(typed) = self.open(delivery) {
                    return Poll::Ready(Ok(typed));
                }
            }
        })
        .await
    }
}

impl<T: 'static> Stream for TypedConsumer<T> {
    type Item = Result<TypedDelivery<T>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(delivery) = ready!(Pin::new(&mut self.consumer).poll_next(context)?) {
            if let Some(typed) = self.open(delivery) {
                return Poll::Ready(Some(Ok(typed)));
            }
        }
        Poll::Ready(None)
    }
}

impl<T> TypedDelivery<T> {
    /// The delivery, for its message and its counts.
    pub fn delivery(&self) -> &Delivery {
        &self.delivery
    }

    /// The value and the delivery, which has the other ways to settle.
    pub fn into_parts(self) -> (T, Delivery) {
        (self.value, self.delivery)
    }

    /// [`Delivery::ack`]. Gives the value.
    pub fn ack(self) -> T {
        self.delivery.ack();
        self.value
    }

    /// [`Delivery::nack`].
    pub fn nack(self) {
        self.delivery.nack();
    }

    /// [`Delivery::reject`].
    pub fn reject(self) {
        self.delivery.reject();
    }
}

impl<T> Deref for TypedDelivery<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Clone for TypedQueue<T> {
    fn clone(&self) -> TypedQueue<T> {
        TypedQueue { queue: self.queue.clone(), codec: Arc::clone(&self.codec) }
    }
}

impl<T> fmt::Debug for TypedQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedQueue").field(&self.queue).finish()
    }
}

impl<T> fmt::Debug for TypedConsumer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedConsumer").field(&self.consumer).finish()
    }
}
