//! What a broker spends on connections that do nothing.
//!
//! Each has an exclusive queue, which goes when it closes, and a consumer. One message to each shows
//! that it is live, and has the broker touch its buffers.

use std::time::{Duration, Instant};

use super::SETTLING_TIME;
use super::audit::{self, STAMP_BYTES, check_failed};
use super::load::{Monitor, STALL_TIMEOUT, unexpected};
use super::report::Figures;
use super::topology::{Topology, consume};
use crate::amqp::codec::{Method, put_content};
use crate::cli::client::{self, Connection};
use crate::cli::terminal::{self, TICK};
use crate::error::Error;
use crate::message::{NO_PROPERTIES, TableBytes};

/// After every this many connections, all of them are polled so that their heartbeats go on.
const CONNECTIONS_BETWEEN_WAITS: usize = 100;

pub(super) fn run(topology: &Topology<'_>, count: usize, monitor: &Monitor<'_>) -> Result<Figures, Error> {
    crate::cli::serve::raise_descriptor_limit();
    let empty_bytes = monitor.resident_bytes();
    let bar = terminal::progress_bar(monitor.phase("connecting").label, count as u64);
    let began = Instant::now();
    let mut connections = Vec::new();
    for number in 0..count {
        monitor.interrupt.check()?;
        connections.push(subscriber(topology, &topology.queue(number))?);
        if number % CONNECTIONS_BETWEEN_WAITS == 0 {
            client::wait(&mut connections, Duration::ZERO)?;
        }
        bar.inc(1);
    }
    let seconds = began.elapsed().as_secs_f64();

    bar.set_prefix(monitor.phase("resting").label);
    connections.push(topology.connect(1)?);
    send_one_to_each(topology, &mut connections, monitor)?;
    let (rest_began, cpu_before) = (Instant::now(), monitor.cpu_time());
    while monitor.process.is_some() && rest_began.elapsed() < 2 * SETTLING_TIME {
        client::wait(&mut connections, TICK)?;
        connections
            .iter_mut()
            .try_for_each(|idle| idle.drain(|event, _| Err(unexpected(event.method.name()))))?;
    }
    let cpu = monitor.cpu_time().zip(cpu_before).map(|(after, before)| after.saturating_sub(before));
    let figures = Figures {
        connections: Some(count),
        seconds,
        broker_cpu_share: cpu.map(|cpu| cpu.div_duration_f64(rest_began.elapsed())),
        resident_bytes: monitor.resident_bytes(),
        empty_bytes,
        ..Figures::default()
    };
    bar.set_prefix(monitor.phase("closing").label);
    connections.iter_mut().try_for_each(Connection::close).map(|()| figures)
}

fn subscriber(topology: &Topology<'_>, queue: &str) -> Result<Connection, Error> {
    let mut connection = topology.connect(1)?;
    let declaration = Method::QueueDeclare {
        queue: queue.as_bytes(),
        passive: false,
        durable: false,
        exclusive: true,
        auto_delete: false,
        no_wait: false,
        arguments: TableBytes::default(),
    };
    connection.call(1, declaration)?;
    connection.call(1, consume(queue, true, &[]))?;
    Ok(connection)
}

/// The last connection publishes to each of the others, one after another.
fn send_one_to_each(
    topology: &Topology<'_>,
    connections: &mut [Connection],
    monitor: &Monitor<'_>,
) -> Result<(), Error> {
    let (last, mut body) = (connections.len() - 1, audit::blank_body(topology.spec.body_bytes));
    for number in 0..last {
        let (queue, publisher) = (topology.queue(number), &mut connections[last]);
        let (routing_key, frame_max) = (queue.as_bytes(), publisher.frame_max());
        body[..STAMP_BYTES].copy_from_slice(&audit::stamp(number as u64));
        publisher
            .send(1, Method::BasicPublish { exchange: b"", routing_key, mandatory: false, immediate: false });
        put_content(publisher.output(), 1, NO_PROPERTIES, &body, frame_max);

        let (sent, mut has_come) = (Instant::now(), false);
        while !has_come {
            monitor.interrupt.check()?;
            if sent.elapsed() > STALL_TIMEOUT {
                return Err(check_failed(format_args!(
                    "the message for connection {number} is lost or stuck"
                )));
            }
            connections[last].drain(|event, _| Err(unexpected(event.method.name())))?;
            let is_written = connections[last].as_mut().unwritten_bytes() == 0;
            let watched = if is_written { number } else { last };
            client::wait(&mut connections[watched..=watched], TICK)?;
            connections[number].drain(|event, _| match event.method {
                Method::BasicDeliver { .. } if event.content.body == body && !has_come => {
                    has_come = true;
                    Ok(())
                }
                other => Err(unexpected(other.name())),
            })?;
        }
        if number % CONNECTIONS_BETWEEN_WAITS == 0 {
            client::wait(connections, Duration::ZERO)?;
        }
    }
    Ok(())
}
