//! What a crowd costs a client that has nothing to do with it.
//!
//! An empty broker and a crowded one are timed by turns, so whatever else the machine does slows both.

use std::time::{Duration, Instant};

use leveret::Table;
use leveret::internals::Method;

use crate::broker::Broker;
use crate::client::{Client, TRANSIENT};
use crate::{Result, verdict};

const TURNS: usize = 100;
const TRIPS_A_TURN: usize = 100;
const MAX_RATIO: f64 = 3.0;

/// Gathers a crowd of some size at a port, which lasts as long as the clients do.
type Crowd = fn(u16, u32) -> Result<Vec<Client>>;

pub fn run(port: u16, percent: u32) -> Result<bool> {
    let crowds: [(u32, &str, Crowd); 3] = [
        (100 * percent, "connections", connections),
        (1000 * percent, "queues", queues),
        (100 * percent, "consumers", consumers),
    ];
    let mut is_good: bool = true;
    for (size, name, gather) in crowds {
        let (_empty, mut crowded): (Broker, Broker) = (Broker::start(port)?, Broker::start(port + 1)?);
        let started: Instant = Instant::now();
        let _crowd: Vec<Client> = gather(port + 1, size)?;
        let (took, memory_mib): (Duration, u64) = (started.elapsed(), crowded.sample()?.memory_kib / 1024);
        let [alone, beside]: [Duration; 2] = medians([port, port + 1])?;
        let ratio: f64 = beside.div_duration_f64(alone);
        is_good &= verdict(
            ratio <= MAX_RATIO,
            format_args!(
                "{size} {name}: {beside:.1?} against {alone:.1?}, {ratio:.2} times (set up in {took:.1?}, {memory_mib} MiB)"
            ),
        );
    }
    Ok(is_good)
}

fn connections(port: u16, size: u32) -> Result<Vec<Client>> {
    (0..size).map(|_| Client::connect(port, usize::MAX)).collect()
}

fn queues(port: u16, size: u32) -> Result<Vec<Client>> {
    let mut client: Client = Client::connect(port, usize::MAX)?;
    (0..size).for_each(|number| client.declare(&format!("crowd.{number}"), false, &Table::default()));
    client.counts("crowd.0")?;
    Ok(vec![client])
}

fn consumers(port: u16, size: u32) -> Result<Vec<Client>> {
    let mut clients: Vec<Client> =
        (0..size / 100).map(|_| Client::connect(port, usize::MAX)).collect::<Result<_>>()?;
    clients[0].declare("crowd", true, &Table::default());
    let mut count: u32 = 0;
    for client in &mut clients {
        (0..100).for_each(|number| client.consume("crowd", &number.to_string(), false));
        count = client.counts("crowd")?.1;
    }
    if count == size { Ok(clients) } else { Err(format!("only {count} consumers started").into()) }
}

/// From a publish to its delivery, on one connection to each port.
fn medians(ports: [u16; 2]) -> Result<[Duration; 2]> {
    let mut clients: [Client; 2] =
        [Client::connect(ports[0], usize::MAX)?, Client::connect(ports[1], usize::MAX)?];
    for client in &mut clients {
        client.declare("pingpong", false, &Table::default());
        client.consume("pingpong", "pingpong", true);
    }
    let mut times: [Vec<Duration>; 2] = Default::default();
    for trip in 0..2 * TURNS * TRIPS_A_TURN {
        let side: usize = trip / TRIPS_A_TURN % 2;
        let started: Instant = Instant::now();
        clients[side].publish("", "pingpong", TRANSIENT, b"sixteen bytes...");
        if !matches!(clients[side].next()?, Method::BasicDeliver { .. }) {
            return Err("the bystander got something other than its message".into());
        }
        clients[side].body()?;
        times[side].push(started.elapsed());
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(TURNS * TRIPS_A_TURN / 2).1))
}
