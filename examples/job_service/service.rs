//! The two halves of a mail service. Neither knows whether its engine is in this process.

use std::time::{Duration, SystemTime};

use leveret::{BoxError, Engine, Error, Filter, Job, MessageState, Retry, TypedQueue};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

const GRACE: Duration = Duration::from_secs(30);

#[derive(Debug, Serialize, Deserialize)]
struct Email {
    to: String,
    subject: String,
}

#[derive(Serialize, Deserialize)]
enum Chore {
    SendDigest,
}

struct Queues {
    emails: TypedQueue<Email>,
    chores: TypedQueue<Chore>,
    /// Stands in for the mail provider.
    sent: TypedQueue<Email>,
}

impl Email {
    fn new(to: &str, subject: &str) -> Email {
        Email { to: to.into(), subject: subject.into() }
    }
}

impl Queues {
    /// A deploy may change any of these settings.
    async fn declare(engine: &Engine) -> Result<Queues, Error> {
        engine.queue("failed").declare_async().await?;
        let emails = engine
            .queue("emails")
            .max_delivery_rate(50.0)
            .retry(Retry::after(Duration::from_millis(20)).multiplier(2.0))
            .delivery_limit(5)
            .dead_letter_queue("failed");
        Ok(Queues {
            emails: emails.declare_or_update_async().await?.typed(),
            chores: engine.queue("chores").deduplicate(true).declare_or_update_async().await?.typed(),
            sent: engine.queue("sent").declare_or_update_async().await?.typed(),
        })
    }
}

/// What the service's request handlers would do. Returns once all of its mail has been sent.
pub async fn front_end(engine: &Engine) -> Result<(), Error> {
    let Queues { emails, chores, sent } = Queues::declare(engine).await?;
    // Every start publishes the recurring job, and the queue keeps only one.
    let digest = chores.message(&Chore::SendDigest)?.deduplication_key("digest").build()?;
    chores.queue().publish_confirmed(digest).await?;

    for (user, wait) in [("ann", Duration::from_millis(300)), ("bob", Duration::from_secs(86_400))] {
        emails.publish_confirmed(&Email::new(user, "welcome")).await?;
        let reminder = emails.message(&Email::new(user, "reminder"))?.header("reminds", user);
        emails.queue().publish_confirmed(reminder.deliver_at(SystemTime::now() + wait).build()?).await?;
    }

    // Bob has come back by himself, so his reminder is cancelled.
    let of_bob = Filter::new().states([MessageState::Delayed]).header("reminds", "bob");
    for scheduled in emails.queue().find_async(&of_bob, 10).await?.messages {
        println!("cancelling {:?}", emails.decode(scheduled.peeked.message())?);
    }
    assert_eq!(emails.queue().remove_async(&of_bob).await?, 1);

    let mut expected = vec!["ann: welcome", "bob: welcome", "ann: reminder", "all: digest", "all: digest"];
    let mut provider = sent.consume_async().await?;
    while !expected.is_empty() {
        let Email { to, subject } = provider.recv_async().await?.ack();
        let line = format!("{to}: {subject}");
        println!("sent {line}");
        expected.iter().position(|other| *other == line).map(|index| expected.remove(index));
    }
    Ok(())
}

/// Works until the sender of `stop` is dropped.
pub async fn workers(engine: Engine, stop: watch::Receiver<()>) -> Result<(), Error> {
    let Queues { emails, chores, sent } = &Queues::declare(&engine).await?;
    let stopped = |mut stop: watch::Receiver<()>| async move { stop.changed().await };

    let sender = emails.worker().concurrency(8).count_crashes(true).shutdown_on(stopped(stop.clone()), GRACE);
    let sending = sender.run(|email, job| send(email, job, sent));
    let doing_chores =
        chores.worker().shutdown_on(stopped(stop), GRACE).run(|Chore::SendDigest, job| async move {
            emails.publish_confirmed(&Email::new("all", "digest")).await?;
            job.repeat_after(Duration::from_millis(200)).await
        });
    let (sending, doing_chores) = tokio::join!(sending, doing_chores);
    sending.and(doing_chores)
}

async fn send(email: Email, job: Job, provider: &TypedQueue<Email>) -> Result<(), BoxError> {
    if email.to == "bob" && job.attempt() == 1 {
        return Err("the provider is busy".into());
    }
    Ok(provider.publish_confirmed(&email).await?)
}
