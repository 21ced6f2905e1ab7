//! A reminder goes through an ordinary exchange, and waits in its queue until a time of day.

use std::time::{Duration, SystemTime};

use leveret::{Engine, Error, ExchangeKind, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let notices = engine.exchange("notices", ExchangeKind::Fanout).declare()?;
    let emails = engine.queue("emails").declare()?;
    notices.bind(&emails, "")?;

    let time = SystemTime::now() + Duration::from_millis(50);
    notices.publish("", Message::builder("reminder").deliver_at(time).build()?)?;

    let reminder = emails.consumer().auto_ack(true).start()?.recv()?;
    assert!(SystemTime::now() >= time);
    println!("the {} came on time", reminder.body().escape_ascii());
    Ok(())
}
