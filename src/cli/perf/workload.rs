//! The kinds of load, and the keys and patterns of the one that routes by topic.

use std::fmt;

use clap::ValueEnum;

use super::Options;
use crate::message::NO_PROPERTIES;

pub(super) const TOPIC_BINDINGS: usize = 10_000;
const WINDOW_MESSAGES: usize = 5000;
const CONFIRMED_WINDOW_MESSAGES: usize = 1000;
const WINDOW_BYTES: usize = 16 << 20;

/// A kind of load. Each has one publisher, on a connection of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Workload {
    /// 16 B to one consumer, without acks
    Stream,
    /// 1 KiB to 4 workers that ack each message, prefetch 100
    Work,
    /// 16 B to 4 workers, prefetch 1
    Fair,
    /// 16 B to each of 10 queues; the rate counts deliveries
    Fanout,
    /// 16 B through 10,000 wildcard bindings, with a key that keeps changing
    Topic,
    /// 16 B to 1,000 workers on 4 connections, prefetch 1
    Crowd,
    /// 1 KiB, persistent, confirmed and acked
    Durable,
    /// 1 MiB to one worker, prefetch 8
    Large,
    /// One message at a time, timed from publish to delivery
    Pingpong,
    /// A steady rate, each message timed from when it was due
    Latency,
    /// Fill a durable queue with persistent messages of 1 KiB, then drain it
    Backlog,
    /// 1 KiB to a stream, confirmed, with no consumer
    Append,
    /// Fill a stream with messages of 1 KiB, then read it from its start, prefetch 1000
    Replay,
    /// As replay, while another connection times one confirmed publish after another
    Bystander,
    /// Many connections, each with a queue and a consumer that gets one message
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// All consumers share one queue.
    Shared,
    /// Each consumer has a queue, and gets every message.
    Fanout,
    /// Each consumer has a queue, and the messages go to the queues in turn.
    Topic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pace {
    /// As fast as the window allows.
    Unthrottled,
    PerSecond(u32),
    OneAtATime,
}

/// A workload's parameters, with the flags applied.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spec {
    pub(super) workload: Workload,
    pub(super) route: Route,
    pub(super) pace: Pace,
    pub(super) body_bytes: usize,
    /// How many connections consume. Each has `channels` channels, with one consumer on each.
    pub(super) connections: usize,
    pub(super) channels: u16,
    /// `None` for consumers that do not ack.
    pub(super) prefetch: Option<u16>,
    /// A durable queue, persistent messages and confirms.
    pub(super) durable: bool,
    /// How far publishing may run ahead of the oldest message that is undelivered or unconfirmed.
    pub(super) window: usize,
}

impl Workload {
    pub(super) fn spec(self, options: &Options) -> Spec {
        let (route, body_bytes, connections, channels, prefetch) = match self {
            Workload::Stream | Workload::Pingpong | Workload::Latency | Workload::Idle => {
                (Route::Shared, 16, 1, 1, None)
            }
            Workload::Work => (Route::Shared, 1024, 4, 1, Some(100)),
            Workload::Fair => (Route::Shared, 16, 4, 1, Some(1)),
            Workload::Fanout => (Route::Fanout, 16, 10, 1, None),
            Workload::Topic => (Route::Topic, 16, 1, 10, None),
            Workload::Crowd => (Route::Shared, 16, 4, 250, Some(1)),
            Workload::Durable | Workload::Backlog => (Route::Shared, 1024, 1, 1, Some(1000)),
            Workload::Append | Workload::Replay | Workload::Bystander => {
                (Route::Shared, 1024, 1, 1, Some(1000))
            }
            Workload::Large => (Route::Shared, 1 << 20, 1, 1, Some(8)),
        };
        let pace = match self {
            Workload::Pingpong => Pace::OneAtATime,
            Workload::Latency => Pace::PerSecond(options.rate),
            _ => Pace::Unthrottled,
        };
        let durable = matches!(self, Workload::Durable | Workload::Backlog) || self.uses_stream();
        let body_bytes = options.size.map_or(body_bytes, |size| size as usize);
        let window = match (pace, options.window) {
            (Pace::OneAtATime, _) => 1,
            (_, Some(window)) => window as usize,
            _ if durable => (WINDOW_BYTES / body_bytes).clamp(1, CONFIRMED_WINDOW_MESSAGES),
            _ => (WINDOW_BYTES / body_bytes).clamp(1, WINDOW_MESSAGES),
        };
        Spec { workload: self, route, pace, body_bytes, connections, channels, prefetch, durable, window }
    }

    /// Whether the floor can run this workload. It does no routing, and holds no backlog.
    pub(super) fn has_floor(self) -> bool {
        !matches!(self, Workload::Topic | Workload::Backlog | Workload::Idle) && !self.uses_stream()
    }

    /// Whether its queue is of the type `stream`.
    pub(super) fn uses_stream(self) -> bool {
        matches!(self, Workload::Append | Workload::Replay | Workload::Bystander)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

impl Spec {
    pub(super) fn consumers(&self) -> usize {
        self.connections * usize::from(self.channels)
    }

    /// Consumer `n` takes from queue `n % queues`.
    pub(super) fn queues(&self) -> usize {
        if self.route == Route::Shared { 1 } else { self.consumers() }
    }

    /// The number of the consumer on a channel, if there is one. Channels count from 1.
    #[inline]
    pub(super) fn consumer(&self, connection: usize, channel: u16) -> Option<usize> {
        let channels: usize = self.channels.into();
        (1..=self.channels).contains(&channel).then(|| connection * channels + usize::from(channel) - 1)
    }

    pub(super) fn properties(&self) -> &'static [u8] {
        if self.durable { b"\x10\0\x02" } else { NO_PROPERTIES }
    }
}

/// The pattern of a binding, which leads to queue `binding % 10`.
pub(super) fn topic_pattern(binding: usize) -> String {
    let (zone, rack) = (binding / 100, binding % 100);
    match binding / 10 % 4 {
        0 => format!("z{zone:02}.r{rack:02}.*.*"),
        1 => format!("z{zone:02}.r{rack:02}.#"),
        2 => format!("*.r{rack:02}.s{binding:04}.#"),
        _ => format!("z{zone:02}.*.s{binding:04}.*"),
    }
}

/// The key of a message. It fits one binding, which leads to queue `number % 10`. Neighbours have
/// bindings far apart, and the last word changes on each round, so a cache of routes is of no use.
#[inline]
pub(super) fn topic_key(number: u64) -> [u8; 18] {
    let bindings = TOPIC_BINDINGS as u64;
    // The factor ends in 1, so the last digit is kept, and every binding has its turn.
    let [a, b, c, d] = four_digits(number % bindings * 3571);
    let [e, f, g, h] = four_digits(number / bindings);
    [b'z', a, b, b'.', b'r', c, d, b'.', b's', a, b, c, d, b'.', e, f, g, h]
}

#[inline]
fn four_digits(number: u64) -> [u8; 4] {
    let number = (number % 10_000) as u16;
    [number / 1000, number / 100 % 10, number / 10 % 10, number % 10].map(|digit| b'0' + digit as u8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{Table, TableBytes};
    use crate::routing::{Bindings, Matching};

    #[test]
    fn each_topic_key_fits_one_binding_of_the_queue_whose_turn_it_is() {
        let mut bindings = Bindings::new(Matching::Topic);
        for binding in 0..TOPIC_BINDINGS {
            bindings.insert(&topic_pattern(binding), &Table::new(), binding as u64 % 10).unwrap();
        }
        for number in 5000..15_000 {
            let mut queues = Vec::new();
            bindings
                .router()
                .route(&topic_key(number), TableBytes::default(), &mut |queue| queues.push(*queue));
            assert_eq!(queues, [number % 10]);
        }
    }
}
