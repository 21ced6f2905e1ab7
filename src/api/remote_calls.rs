//! Publishing and declaring through a link to a remote engine.

use std::sync::Arc;

use super::Refused;
use super::deadline::Deadline;
use super::place::Remote;
use crate::engine::portable::Fields;
use crate::engine::topology::{ExchangeSpec, QueueSpec};
use crate::error::{Error, ErrorKind};
use crate::message::{Message, Table};
use crate::remote::{Commit, Confirmation, Description, Kind, Link, Publish, Question, Reply, Request};
use crate::sync::block_on;

impl Remote {
    pub(super) async fn find_queue(link: &Arc<Link>, name: &str) -> Result<Remote, Error> {
        if name.is_empty() {
            return Err(Error::new(ErrorKind::NotFound, "no queue has an empty name"));
        }
        Ok(Remote { target: link.describe(name).await?.0, link: Arc::clone(link) })
    }

    /// For an exchange that is known to exist.
    pub(super) fn exchange(link: &Arc<Link>, name: &str) -> Remote {
        Remote { target: link.target(Kind::Exchange, name), link: Arc::clone(link) }
    }

    /// The queues or the exchanges that this process has a handle on.
    pub(super) fn known(link: &Arc<Link>, kind: Kind) -> impl Iterator<Item = Remote> {
        link.targets(kind).into_iter().map(|target| Remote { target, link: Arc::clone(link) })
    }

    /// Declares a queue. AMQP cannot leave a setting open, so where a queue that exists contradicts a default, this
    /// asks again without it. `default_argument` names the one argument that is such a default.
    pub(super) async fn declare_queue(
        link: &Arc<Link>,
        name: &str,
        spec: QueueSpec,
        mut default_argument: Option<&str>,
    ) -> Result<Remote, Error> {
        let mut asked = QueueSpec { durable: spec.durable.or(Some(true)), ..spec.clone() };
        while let Err(error) = link.call(Request::DeclareQueue(name.into(), asked.clone())).await {
            if let Some(argument) = default_argument.take_if(|argument| differs_in(&error, argument)) {
                asked.arguments.remove(argument);
            } else if spec.durable.is_none() && asked.durable == Some(true) && differs_in(&error, "durable") {
                asked.durable = Some(false);
            } else {
                return Err(error);
            }
        }
        let queue = Remote::find_queue(link, name).await?;
        if spec.arguments.text("x-queue-type") == "stream" {
            queue.target.is_stream.set(());
        }
        link.adopt(&queue.target);
        Ok(queue)
    }

    /// Like [`declare_queue`](Remote::declare_queue), for an exchange.
    pub(super) async fn declare_exchange(
        link: &Arc<Link>,
        name: &str,
        spec: ExchangeSpec,
    ) -> Result<Remote, Error> {
        let declare = |durable: bool| {
            link.call(Request::DeclareExchange(
                name.into(),
                ExchangeSpec { durable: Some(durable), ..spec.clone() },
            ))
        };
        match declare(spec.durable.unwrap_or(true)).await {
            Err(error) if spec.durable.is_none() && differs_in(&error, "durable") => declare(false).await?,
            other => other?,
        };
        Ok(Remote::exchange(link, name))
    }

    /// Sends the request that `about` makes from the target's name.
    pub(super) async fn call(&self, about: impl FnOnce(Arc<str>) -> Request) -> Result<Reply, Error> {
        self.link.call_on(&self.target, about(Arc::clone(&self.target.name))).await
    }

    /// Makes one of Leveret's calls for the library about the target.
    pub(super) async fn ask(&self, question: Question) -> Result<Table, Error> {
        self.target.check_alive()?;
        self.link.check_extensions(&format!("the call '{}'", question.verb))?;
        match self.link.call(Request::Ask(Arc::clone(&self.target.name), question)).await {
            Err(error) if error.kind() == ErrorKind::Deleted => Err(self.target.explain(error)),
            outcome => outcome.map(|reply| reply.table),
        }
    }

    /// Refuses an `action` on a stream. Other brokers would close the connection for it.
    pub(super) fn check_not_stream(&self, action: &str) -> Result<(), Error> {
        let refusal = |_| format!("{} is a stream, and does not support {action}", self.target);
        self.target
            .is_stream
            .get()
            .map(refusal)
            .map_or(Ok(()), |text| Err(Error::new(ErrorKind::Unsupported, text)))
    }

    pub(super) async fn describe(&self) -> Result<Description, Error> {
        self.target.check_alive()?;
        let described = self.link.describe(&self.target.name).await;
        Ok(described.map_err(|error| self.target.explain(error))?.1)
    }

    pub(super) fn addressed(&self, key: &str, message: Message) -> Publish {
        Publish { target: Arc::clone(&self.target), key: key.into(), message }
    }

    #[inline(never)]
    pub(super) fn publish(&self, key: &str, message: Message) -> Result<usize, Error> {
        block_on(self.publish_async(key, message))
    }

    /// Returns 0 if the message is known to have reached no queue, and otherwise 1.
    pub(super) async fn publish_async(&self, key: &str, message: Message) -> Result<usize, Error> {
        if self.target.needs_verdict() {
            return reached(self.link.offer(self.addressed(key, message))?.await);
        }
        if self.link.publish(self.addressed(key, message))? {
            self.link.pace().await;
        }
        Ok(1)
    }

    pub(super) fn publish_confirmed(&self, key: &str, message: Message) -> Result<Confirmation, Error> {
        self.link.publish_confirmed(self.addressed(key, message))
    }

    #[inline(never)]
    pub(super) fn try_publish(&self, message: Message) -> Result<(), Refused> {
        let sent = if self.link.is_ahead() {
            Err(Error::new(ErrorKind::WouldBlock, "publishers have outrun the broker; try again"))
        } else if self.target.needs_verdict() {
            self.link.offer(self.addressed("", message.clone())).and_then(block_on)
        } else {
            self.link.publish(self.addressed("", message.clone())).map(drop)
        };
        sent.map_err(|error| Refused { error, unsent: message })
    }

    /// A broker gives no notice of room, so this tries again and again. A try is never given up halfway.
    pub(super) async fn publish_when_room(
        &self,
        key: &str,
        message: &Message,
        deadline: Deadline,
    ) -> Result<usize, Error> {
        loop {
            let sent = match self.target.kind {
                _ if self.link.is_held_up() => {
                    deadline.pause("the broker").await?;
                    continue;
                }
                Kind::Queue if self.target.needs_verdict() => self.publish_async(key, message.clone()).await,
                Kind::Queue => self.link.publish(self.addressed(key, message.clone())).map(|_| 1),
                Kind::Exchange => self.publish_whole(key, message.clone()).await,
            };
            match sent {
                Err(error) if matches!(error.kind(), ErrorKind::QueueFull | ErrorKind::ResourceLimit) => {
                    deadline.pause("room in a queue").await?;
                }
                other => return other,
            }
        }
    }

    /// Publishes to all of the message's queues or to none, so that another try makes no duplicate.
    async fn publish_whole(&self, key: &str, message: Message) -> Result<usize, Error> {
        let mut publish = self.addressed(key, message);
        self.link.admit(&mut publish)?;
        self.call(|_| Request::Commit(Commit { publishes: vec![publish], ..Commit::default() }))
            .await
            .map(|_| 1)
    }

    pub(super) async fn publish_batch(&self, messages: Vec<Message>) -> Result<(), Refused<Vec<Message>>> {
        let admit = |message: &Message| self.link.admit(&mut self.addressed("", message.clone()));
        if let Err(error) = self.target.check_alive().and_then(|()| messages.iter().try_for_each(admit)) {
            return Err(Refused { error, unsent: messages });
        }
        let (mut verdicts, needs_verdicts) =
            (Vec::with_capacity(messages.len()), self.target.needs_verdict());
        for message in &messages {
            verdicts.push(match needs_verdicts {
                true => self.link.offer(self.addressed("", message.clone())).map(Some),
                false => self.link.publish(self.addressed("", message.clone())).map(|_| None),
            });
            if self.link.is_ahead() {
                self.link.pace().await;
            }
        }
        let mut refused: Option<Refused<Vec<Message>>> = None;
        for (message, verdict) in messages.into_iter().zip(verdicts) {
            let outcome = match verdict {
                Ok(Some(confirmation)) => confirmation.await,
                known => known.map(drop),
            };
            if let Err(error) = outcome {
                refused.get_or_insert(Refused { error, unsent: Vec::new() }).unsent.push(message);
            }
        }
        refused.map_or(Ok(()), Err)
    }
}

/// Whether `error` says that what exists has another value for `setting`.
fn differs_in(error: &Error, setting: &str) -> bool {
    error.kind() == ErrorKind::Conflict
        && error.to_string().contains(&format!("inequivalent arg '{setting}'"))
}

fn reached(verdict: Result<(), Error>) -> Result<usize, Error> {
    match verdict {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
        other => other.map(|()| 1),
    }
}
