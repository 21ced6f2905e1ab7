//! Three threads share a queue of jobs. A job that fails goes back, and is done later.

use std::thread;

use leveret::{Consumer, Engine, Error, Queue};

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let jobs = engine.queue("jobs").declare()?;
    let results = engine.queue("results").declare()?;

    thread::scope(|scope| {
        for _ in 0..3 {
            // With a prefetch of 1, each job goes to a worker that is free.
            let consumer = jobs.consumer().prefetch(1).start()?;
            scope.spawn(|| work(consumer, &results));
        }
        jobs.publish_batch((1..=10).map(|number| format!("{number}.png")))?;

        let mut finished = results.consumer().auto_ack(true).start()?;
        for _ in 1..=10 {
            println!("resized {}", finished.recv()?.body().escape_ascii());
        }
        assert_eq!(jobs.counts()?.ready, 0);
        // This wakes the workers with an error, which ends them.
        engine.close()
    })
}

fn work(mut consumer: Consumer, results: &Queue) -> Result<(), Error> {
    loop {
        let job = consumer.recv()?;
        if job.body() == b"7.png" && !job.is_redelivered() {
            println!("7.png failed, and goes back");
            job.nack();
            continue;
        }
        results.publish(job.body())?;
        job.ack();
    }
}
