//! Waiting on several consumers at once.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_core::{FusedStream, Stream};

use super::consumer::{is_orderly, no_delivery, stream_item};
use super::deadline::TASK_BUDGET;
use super::{Consumer, Delivery};
use crate::error::{Error, ErrorKind};
use crate::sync::park_until;

/// Receives from several consumers, of any queues and engines, on one thread or in one task.
///
/// Those that have a delivery take turns, and [`Delivery::queue`] tells them apart. A consumer that ends is taken
/// out. If it was neither cancelled nor drained, its error is given once, and the others carry on.
///
/// ```
/// use leveret::{Engine, Select};
///
/// let engine = Engine::in_memory();
/// let (orders, quotes) = (engine.queue("orders").declare()?, engine.queue("quotes").declare()?);
/// let mut both = Select::new([orders.consumer().start()?, quotes.consumer().start()?]);
///
/// quotes.publish("1.25")?;
///
/// assert_eq!(both.recv()?.queue(), "quotes");
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use = "dropping it cancels its consumers"]
pub struct Select {
    consumers: Vec<Consumer>,
    /// The index of the consumer that is asked first.
    first: usize,
    is_biased: bool,
    /// How many deliveries a task has had since it last yielded.
    in_a_row: u8,
    is_terminated: bool,
}

impl Select {
    /// Takes charge of `consumers`.
    pub fn new(consumers: impl IntoIterator<Item = Consumer>) -> Select {
        Select { consumers: consumers.into_iter().collect(), ..Select::default() }
    }

    /// Has it prefer the consumers in the order in which they were added, in place of taking turns.
    pub fn biased(self) -> Select {
        Select { is_biased: true, first: 0, ..self }
    }

    /// Adds a consumer.
    pub fn push(&mut self, consumer: Consumer) {
        self.consumers.push(consumer);
        self.is_terminated = false;
    }

    /// The consumers that have not been taken out.
    pub fn consumers(&self) -> &[Consumer] {
        &self.consumers
    }

    /// Gives the consumers back.
    #[must_use]
    pub fn into_consumers(self) -> Vec<Consumer> {
        self.consumers
    }

    /// Parks the thread until one of the consumers has a delivery.
    ///
    /// # Errors
    ///
    /// What has ended one consumer, or [`Drained`](ErrorKind::Drained) once none is left.
    pub fn recv(&mut self) -> Result<Delivery, Error> {
        self.recv_timeout(Duration::MAX)
    }

    /// Like [`recv`](Select::recv), for at most `timeout`.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Select::recv), and [`TimedOut`](ErrorKind::TimedOut).
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Delivery, Error> {
        if let Some(delivery) = self.ask_each(Consumer::take_arrived)? {
            return Ok(delivery);
        }
        let next = park_until(Instant::now().checked_add(timeout), |waker| self.poll_arrival(waker));
        next.unwrap_or_else(|| Err(no_delivery(timeout)))
    }

    /// [`Consumer::try_recv`], on each consumer until one has a delivery.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Select::recv).
    pub fn try_recv(&mut self) -> Result<Option<Delivery>, Error> {
        self.ask_each(Consumer::try_recv)
    }

    /// [`recv`](Select::recv), for a task. Dropping the future loses nothing.
    pub async fn recv_async(&mut self) -> Result<Delivery, Error> {
        poll_fn(|context| self.poll_recv(context.waker())).await
    }

    fn poll_recv(&mut self, waker: &Waker) -> Poll<Result<Delivery, Error>> {
        if self.in_a_row == TASK_BUDGET {
            self.in_a_row = 0;
            waker.wake_by_ref();
            return Poll::Pending;
        }
        let next = self.poll_arrival(waker);
        self.in_a_row = if next.is_ready() { self.in_a_row + 1 } else { 0 };
        next
    }

    fn poll_arrival(&mut self, waker: &Waker) -> Poll<Result<Delivery, Error>> {
        let next = self.ask_each(|consumer| match consumer.poll_arrival(waker) {
            Poll::Ready(next) => next.map(Some),
            Poll::Pending => Ok(None),
        });
        next.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    fn ask_each(
        &mut self,
        mut ask: impl FnMut(&mut Consumer) -> Result<Option<Delivery>, Error>,
    ) -> Result<Option<Delivery>, Error> {
        let mut index = self.first;
        for _ in 0..self.consumers.len() {
            index = if index < self.consumers.len() { index } else { 0 };
            match ask(&mut self.consumers[index]) {
                Ok(None) => index += 1,
                Ok(delivery) => {
                    self.first = if self.is_biased { 0 } else { index + 1 };
                    return Ok(delivery);
                }
                Err(error) => {
                    drop(self.consumers.remove(index));
                    if !is_orderly(&error) {
                        return Err(error);
                    }
                }
            }
        }
        if self.consumers.is_empty() {
            Err(Error::new(ErrorKind::Drained, "no consumer is left"))
        } else {
            Ok(None)
        }
    }
}

/// It ends once no consumer is left.
impl Stream for Select {
    type Item = Result<Delivery, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = self.poll_recv(context.waker()).map(|next| stream_item(next, &mut false));
        self.is_terminated = matches!(item, Poll::Ready(None));
        item
    }
}

impl FusedStream for Select {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}
