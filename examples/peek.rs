//! Reads a queue page by page, and leaves it as it was.

use leveret::{Engine, Error};

const PAGE: usize = 4;

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch((1..=10).map(|number| format!("job {number}")))?;
    let before = jobs.counts()?;

    for offset in (0..10).step_by(PAGE) {
        let page = jobs.peek(offset, PAGE)?;
        let bodies: Vec<_> = page.iter().map(|job| String::from_utf8_lossy(job.body())).collect();
        println!("from {offset}: {}", bodies.join(", "));
    }

    assert_eq!(jobs.counts()?, before);
    Ok(())
}
