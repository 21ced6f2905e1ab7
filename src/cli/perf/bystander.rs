//! A publisher that has nothing to do with a load, and times its own confirms before and during it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::audit::{blank_body, check_failed};
use super::load::{Monitor, STALL_TIMEOUT, unexpected};
use super::report::{Figures, PERCENTILES};
use super::topology::Topology;
use super::workload::{Spec, Workload};
use crate::amqp::codec::{Method, put_content};
use crate::cli::client;
use crate::cli::terminal::TICK;
use crate::error::Error;

/// For how long the confirms are timed before the load starts.
const USUAL_TIME: Duration = Duration::from_secs(1);
/// The time from a confirm to the next publish.
const PAUSE: Duration = Duration::from_millis(1);

/// Runs `load`, and adds the bystander's times to its figures. The bystander has a durable queue of its own.
pub(super) fn beside(
    of_load: &Topology<'_>,
    monitor: &Monitor<'_>,
    load: impl FnOnce() -> Result<Figures, Error>,
) -> Result<Figures, Error> {
    let spec = Spec { workload: Workload::Durable, ..*of_load.spec };
    // RabbitMQ syncs before it confirms only on a quorum queue.
    let topology = Topology::new(of_load.url, &spec, Some("quorum"));
    let outcome = topology.declare(monitor).and_then(|()| {
        let began = Instant::now();
        let usual_latency_us = time_confirms(&topology, || {
            std::thread::sleep(PAUSE);
            began.elapsed() < USUAL_TIME
        })?;
        let (figures, latency_us) = std::thread::scope(|scope| {
            let (running, end) = mpsc::channel::<()>();
            let goes_on = move || end.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout);
            let timer = scope.spawn(|| time_confirms(&topology, goes_on));
            let figures = load();
            drop(running);
            (figures, timer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let figures = figures?;
        Ok(Figures { latency_us: latency_us?, usual_latency_us, ..figures })
    });
    let cleared = topology.delete();
    outcome.and_then(|figures| cleared.map(|()| figures))
}

/// Publishes one message at a time, for as long as it `goes_on`. Returns the percentiles of the times to the confirms.
fn time_confirms(
    topology: &Topology<'_>,
    mut goes_on: impl FnMut() -> bool,
) -> Result<Option<[f64; PERCENTILES.len()]>, Error> {
    let Ok(mut times_ns) = Histogram::<u64>::new(3) else { return Ok(None) };
    let mut connection = topology.publisher()?.connection;
    let (queue, body, frame_max) = (topology.queue(0), blank_body(1024), connection.frame_max());
    let publish = Method::BasicPublish {
        exchange: b"",
        routing_key: queue.as_bytes(),
        mandatory: false,
        immediate: false,
    };
    while times_ns.is_empty() || goes_on() {
        connection.send(1, publish);
        put_content(connection.output(), 1, topology.spec.properties(), &body, frame_max);
        let (sent, mut is_confirmed) = (Instant::now(), false);
        while !is_confirmed {
            if sent.elapsed() > STALL_TIMEOUT {
                return Err(check_failed(format_args!("the bystander has had no confirm for 30 s")));
            }
            client::wait(std::slice::from_mut(&mut connection), TICK)?;
            connection.drain(|event, _| {
                is_confirmed = matches!(event.method, Method::BasicAck { .. });
                if is_confirmed { Ok(()) } else { Err(unexpected(event.method.name())) }
            })?;
        }
        times_ns += sent.elapsed().as_nanos() as u64;
    }
    connection.close()?;
    Ok(Some(PERCENTILES.map(|(_, quantile)| times_ns.value_at_quantile(quantile) as f64 / 1e3)))
}
