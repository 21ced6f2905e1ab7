//! One tenant floods a queue, and another's job is second all the same.

use leveret::{Engine, Error, Message};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let jobs = Engine::in_memory().queue("jobs").fair_by_header("tenant").declare()?;
    let job = |tenant: &str| Message::builder(tenant).header("tenant", tenant).build();
    jobs.publish_batch(vec![job("flood")?; 1000])?;
    jobs.publish(job("ann")?)?;

    let mut worker = jobs.consumer().prefetch(1).start()?;
    for expected in ["flood", "ann", "flood"] {
        let job = worker.recv()?;
        assert_eq!(job.body(), expected.as_bytes());
        println!("a job of {expected}");
        job.ack();
    }
    Ok(())
}
