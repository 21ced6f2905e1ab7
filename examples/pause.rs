//! A queue holds its jobs during maintenance, and its worker stays attached.

use leveret::{Engine, Error};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let jobs = Engine::in_memory().queue("jobs").declare()?;
    let mut worker = jobs.consumer().auto_ack(true).start()?;

    jobs.pause()?;
    jobs.publish("resize 42.png")?;
    assert!(worker.try_recv()?.is_none());
    println!("the oldest job has waited {:?}", jobs.ages()?.oldest_ready.expect("one is ready"));

    jobs.resume()?;
    assert_eq!(worker.recv()?.body(), b"resize 42.png");
    Ok(())
}
