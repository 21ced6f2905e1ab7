//! Pausing a queue, and how long its messages have waited.

use std::time::Duration;

use super::Queue;
use super::place::Place;
use crate::error::Error;
use crate::message::Table;
use crate::remote::Question;
use crate::sync::block_on;

/// How long a queue's oldest messages had been there at one moment. [`Queue::ages`] gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Ages {
    /// Since the oldest ready message came, or its delay ended. `None` if none is ready.
    pub oldest_ready: Option<Duration>,
    /// Since the oldest unacked message was sent to its consumer. `None` if none is unacked.
    pub oldest_unacked: Option<Duration>,
}

impl Queue {
    /// Stops deliveries and gets until [`resume`](Queue::resume), also across a restart. Publishes and acks go on,
    /// and consumers stay, with what they have been sent.
    ///
    /// ```
    /// let jobs = leveret::Engine::in_memory().queue("jobs").declare()?;
    /// jobs.pause()?;
    /// jobs.publish("resize 42.png")?;
    /// assert!(jobs.get()?.is_none());
    ///
    /// jobs.resume()?;
    /// assert!(jobs.get()?.is_some());
    /// # Ok::<(), leveret::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if the change could not be written to disk.
    pub fn pause(&self) -> Result<(), Error> {
        block_on(self.pause_async())
    }

    /// [`pause`](Queue::pause), for a task.
    pub async fn pause_async(&self) -> Result<(), Error> {
        self.set_paused(true).await
    }

    /// Ends a [`pause`](Queue::pause), if there is one.
    ///
    /// # Errors
    ///
    /// As for [`pause`](Queue::pause).
    pub fn resume(&self) -> Result<(), Error> {
        block_on(self.resume_async())
    }

    /// [`resume`](Queue::resume), for a task.
    pub async fn resume_async(&self) -> Result<(), Error> {
        self.set_paused(false).await
    }

    async fn set_paused(&self, is_paused: bool) -> Result<(), Error> {
        self.check_open()?;
        match &self.place {
            Place::Local(local) => local.vhost.set_paused(&local.queue, is_paused).await,
            Place::Remote(remote) => {
                let verb = if is_paused { "pause" } else { "resume" };
                remote.ask(Question::new(verb, Table::new())).await.map(drop)
            }
        }
    }

    /// Whether it is [paused](Queue::pause).
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn is_paused(&self) -> Result<bool, Error> {
        block_on(self.is_paused_async())
    }

    /// [`is_paused`](Queue::is_paused), for a task.
    pub async fn is_paused_async(&self) -> Result<bool, Error> {
        match &self.place {
            Place::Local(local) => Ok(local.queue.stats().await?.is_paused),
            Place::Remote(remote) => Ok(remote.describe().await?.is_paused),
        }
    }

    /// How long the oldest messages have been there. The time is sampled, so an age may be a tenth of a second too
    /// high, or a sixteenth too low. A transient message that went straight to its consumer is dated by the first
    /// look at the queue after that.
    ///
    /// # Errors
    ///
    /// Why the queue has stopped, if it has.
    pub fn ages(&self) -> Result<Ages, Error> {
        block_on(self.ages_async())
    }

    /// [`ages`](Queue::ages), for a task.
    pub async fn ages_async(&self) -> Result<Ages, Error> {
        let ages_us = match &self.place {
            Place::Local(local) => {
                local.queue.stats().await.map(|it| [it.oldest_ready_us, it.oldest_unacked_us])?
            }
            Place::Remote(remote) => {
                remote.link.check_extensions("asking for a queue's ages")?;
                remote.describe().await?.ages_us
            }
        };
        let [oldest_ready, oldest_unacked] = ages_us.map(|age_us| age_us.map(Duration::from_micros));
        Ok(Ages { oldest_ready, oldest_unacked })
    }
}
