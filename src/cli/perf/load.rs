//! The loop that publishes, consumes, acks and keeps time.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{HumanCount, ProgressBar};
use smallvec::SmallVec;

use super::audit::{self, Audit, Delivery, STAMP_BYTES, check_failed};
use super::process::{Process, cpu_share};
use super::report::{Figures, PERCENTILES};
use super::workload::{Pace, Route, Spec, topic_key};
use crate::amqp::codec::{Method, put_content};
use crate::cli::client::{self, Confirms, Connection, Event};
use crate::cli::terminal::{self, Interrupt, TICK};
use crate::error::{Error, ErrorKind};

pub(super) const CONSUMER_TAG: &[u8] = b"c";
/// The most that is published before the consumers' sockets are read again.
const BATCH_BYTES: usize = 128 << 10;
/// About what the frames around a body take.
const FRAMING_BYTES: usize = 64;
/// The window starts at this and grows with what is delivered, so that a slow broker is not handed
/// minutes of work.
const INITIAL_WINDOW: u64 = 64;
/// At full speed one message in this many is timed, to keep the cost of timing out of the rate.
const UNTHROTTLED_SAMPLING: u64 = 16;
/// The run fails if the oldest message is still under way after this long.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// When publishing stops.
#[derive(Clone, Copy)]
pub(super) enum RunLength {
    Time {
        warmup: Duration,
        measured: Duration,
    },
    /// Once this many messages have been published, counting earlier runs of the same `Load`.
    Count(u64),
}

/// A run's progress label, the process whose memory and CPU time are sampled, and the Ctrl-C flag.
pub(super) struct Monitor<'a> {
    pub(super) label: String,
    pub(super) process: Option<Process>,
    pub(super) interrupt: &'a Interrupt,
}

/// The publisher's connection, and where it sends.
pub(super) struct Publisher {
    pub(super) connection: Connection,
    /// The exchange's name, or with `Route::Shared` the queue's.
    pub(super) name: String,
    /// Whether the peer is the floor, which is sent ready-made `basic.deliver` frames and sends no confirms.
    pub(super) is_relayed: bool,
}

pub(super) struct Load {
    spec: Spec,
    name: String,
    is_relayed: bool,
    /// The publisher's, then the consumers'.
    connections: Vec<Connection>,
    body: Vec<u8>,
    published: u64,
    confirms: Option<Confirms>,
    audit: Audit,
    /// When each message in the window was due, in nanoseconds since the run began. The index is the
    /// message's number modulo the length.
    due_ns: Vec<u64>,
}

/// The counters at one moment.
#[derive(Clone, Copy)]
struct Sample {
    at: Duration,
    finished: u64,
    broker_cpu: Option<Duration>,
    own_cpu: Option<Duration>,
}

impl Monitor<'_> {
    pub(super) fn phase(&self, name: &str) -> Monitor<'_> {
        Monitor { label: format!("{}: {name}", self.label), process: self.process.clone(), ..*self }
    }

    pub(super) fn resident_bytes(&self) -> Option<u64> {
        self.process.as_ref()?.resident_bytes()
    }

    pub(super) fn cpu_time(&self) -> Option<Duration> {
        self.process.as_ref()?.cpu_time()
    }
}

impl Load {
    pub(super) fn new(spec: &Spec, publisher: Publisher) -> Load {
        let Publisher { connection, name, is_relayed } = publisher;
        Load {
            spec: *spec,
            name,
            is_relayed,
            connections: vec![connection],
            body: audit::blank_body(spec.body_bytes),
            published: 0,
            confirms: (spec.durable && !is_relayed).then(Confirms::default),
            audit: Audit::new(spec),
            due_ns: vec![0; spec.window.next_power_of_two()],
        }
    }

    /// Adds connections that consume. Before any are added, a message is finished once it is confirmed.
    pub(super) fn add_consumers(&mut self, connections: Vec<Connection>) {
        self.connections.extend(connections);
    }

    /// Runs until every message that was published is finished.
    pub(super) fn run(&mut self, run_length: RunLength, monitor: &Monitor<'_>) -> Result<Figures, Error> {
        let (warmup, stop, mut limit) = match run_length {
            RunLength::Time { warmup, measured } => (warmup, warmup + measured, u64::MAX),
            RunLength::Count(count) => (Duration::ZERO, Duration::MAX, count),
        };
        let mut progress = Progress::new(run_length, monitor);
        let mut latencies = Latencies::new(&self.spec, warmup);
        let (mut first, mut last) = (None, None);
        // The first deliveries from a backlog may have been read with the `consume-ok`.
        self.take_deliveries(Duration::ZERO, &mut latencies)?;
        loop {
            let (now, finished) = (progress.began.elapsed(), self.finished());
            if first.is_none() && now >= warmup {
                first = Some(progress.read(finished));
            }
            if last.is_none() && now >= stop {
                last = Some(progress.read(finished));
                // At a steady rate, what was due is still sent: it has the worst latencies.
                limit = self.due_by(stop).unwrap_or(0).max(self.published);
            }
            if let Some(first) = first.filter(|_| finished == limit) {
                let last = last.unwrap_or_else(|| progress.read(finished));
                return Ok(self.figures(first, last, &latencies, monitor));
            }
            progress.tick(now, finished, self)?;

            let count = self.publishable(now, finished).min(limit.saturating_sub(self.published));
            if count > 0 {
                self.publish(count, progress.began.elapsed());
            }
            // A timed message is awaited by spinning, so that waking this thread is no part of its time.
            let is_busy = count > 0 || self.spec.pace != Pace::Unthrottled;
            client::wait(&mut self.connections, if is_busy { Duration::ZERO } else { TICK })?;
            self.take_deliveries(progress.began.elapsed(), &mut latencies)?;
            self.take_confirms()?;
        }
    }

    /// Closes the connections, so that the broker requeues whatever it holds to be unacked.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        // A quorum queue on RabbitMQ holds acks back under load. A cancel applies them, and a close does not.
        let cancel = Method::BasicCancel { consumer_tag: CONSUMER_TAG, no_wait: false };
        for consumers in &mut self.connections[1..] {
            consumers.call_each((1..=self.spec.channels).map(|channel| (channel, cancel)))?;
        }
        self.connections.iter_mut().try_for_each(Connection::close)
    }

    /// How many messages, from the first on, have been both delivered and confirmed.
    fn finished(&self) -> u64 {
        let confirmed = self.published - self.confirms.as_ref().map_or(0, Confirms::undecided) as u64;
        if self.connections.len() == 1 { confirmed } else { confirmed.min(self.audit.oldest_undelivered()) }
    }

    /// At a steady rate, how many messages are due by `time`.
    fn due_by(&self, time: Duration) -> Option<u64> {
        let Pace::PerSecond(rate) = self.spec.pace else { return None };
        Some((time.as_nanos() * u128::from(rate) / 1_000_000_000) as u64 + 1)
    }

    /// How many messages to publish now.
    fn publishable(&mut self, now: Duration, finished: u64) -> u64 {
        if self.connections[0].as_mut().unwritten_bytes() > 0 {
            return 0;
        }
        let batch = (BATCH_BYTES / (self.spec.body_bytes + FRAMING_BYTES)).max(1) as u64;
        let room = |window: u64| (finished + window).saturating_sub(self.published).min(batch);
        if let Some(due) = self.due_by(now) {
            return room(self.spec.window as u64).min(due.saturating_sub(self.published));
        }
        let window = (INITIAL_WINDOW + finished / 4).min(self.spec.window as u64);
        // Topping the window up message by message would cost both sides a system call for each.
        if room(window) >= batch.min(window / 8) { room(window) } else { 0 }
    }

    fn publish(&mut self, count: u64, now: Duration) {
        let Load { spec, body, due_ns, .. } = self;
        let (name, frame_max) = (self.name.as_bytes(), self.connections[0].frame_max());
        let (out, mask) = (self.connections[0].output(), due_ns.len() - 1);
        let now_ns = now.as_nanos() as u64;
        for number in self.published..self.published + count {
            let (exchange, routing_key): (&[u8], &[u8]) = match spec.route {
                Route::Shared => (b"", name),
                Route::Fanout => (name, b""),
                Route::Topic => (name, &topic_key(number)),
            };
            if self.is_relayed {
                let (consumer_tag, delivery_tag) = (CONSUMER_TAG, number + 1);
                Method::BasicDeliver {
                    consumer_tag,
                    delivery_tag,
                    redelivered: false,
                    exchange,
                    routing_key,
                }
                .encode(1, out);
            } else {
                Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }
                    .encode(1, out);
            }
            body[..STAMP_BYTES].copy_from_slice(&audit::stamp(number));
            put_content(out, 1, spec.properties(), body, frame_max);
            due_ns[number as usize & mask] = match spec.pace {
                Pace::PerSecond(rate) => (u128::from(number) * 1_000_000_000 / u128::from(rate)) as u64,
                _ => now_ns,
            };
        }
        self.published += count;
        if let Some(confirms) = &mut self.confirms {
            confirms.expect(count as usize);
        }
    }

    fn take_deliveries(&mut self, now: Duration, latencies: &mut Latencies) -> Result<(), Error> {
        let Load { spec, audit, due_ns, published, .. } = self;
        let (now_ns, mask) = (now.as_nanos() as u64, due_ns.len() - 1);
        let mut acked: SmallVec<[usize; 256]> = SmallVec::new();
        for (index, connection) in self.connections[1..].iter_mut().enumerate() {
            connection.drain(|Event { channel, method, content }, out| {
                let (Method::BasicDeliver { delivery_tag, redelivered, .. }, Some(consumer)) =
                    (method, spec.consumer(index, channel))
                else {
                    return Err(unexpected(method.name()));
                };
                let delivery = Delivery { consumer, tag: delivery_tag, redelivered, content };
                let number = audit.check(delivery, *published)?;
                if number & latencies.skipped_bits == 0 {
                    latencies.record(due_ns[number as usize & mask], now_ns);
                }
                if spec.prefetch.is_some() {
                    Method::BasicAck { delivery_tag, multiple: false }.encode(channel, out);
                    if acked.last() != Some(&consumer) {
                        acked.push(consumer);
                    }
                }
                Ok(())
            })?;
            // Only now have the acks left, so all of one read had to fit in the prefetch together.
            acked.drain(..).for_each(|consumer| audit.acked(consumer));
        }
        Ok(())
    }

    fn take_confirms(&mut self) -> Result<(), Error> {
        self.connections[0].drain(|event, _| match (event.method, &mut self.confirms) {
            (Method::BasicAck { delivery_tag, multiple }, Some(confirms)) => {
                confirms.record(delivery_tag, multiple, true)?;
                while confirms.take().is_some() {}
                Ok(())
            }
            (other, _) => Err(unexpected(other.name())),
        })
    }

    fn figures(&self, first: Sample, last: Sample, latencies: &Latencies, monitor: &Monitor<'_>) -> Figures {
        let copies = if self.spec.route == Route::Fanout { self.spec.queues() } else { 1 };
        let seconds = (last.at - first.at).as_secs_f64();
        Figures {
            messages: (last.finished - first.finished) * copies as u64,
            seconds,
            body_bytes: self.spec.body_bytes,
            latency_us: latencies.percentiles_us(),
            least_share: self.audit.least_share(),
            broker_cpu_share: cpu_share(first.broker_cpu, last.broker_cpu, seconds),
            own_cpu_share: cpu_share(first.own_cpu, last.own_cpu, seconds),
            resident_bytes: monitor.resident_bytes(),
            ..Figures::default()
        }
    }

    fn stalled(&self, finished: u64) -> Error {
        let (published, deliveries) = (self.published, self.audit.deliveries());
        match self.connections[0].blocked() {
            Some(reason) => Error::new(
                ErrorKind::ResourceLimit,
                format!(
                    "the broker has blocked publishers for 30 s ({reason}); give it room, or lower --count"
                ),
            ),
            None => check_failed(format_args!(
                "message {finished} is lost or stuck: 30 s on, {published} are published and {deliveries} delivered"
            )),
        }
    }
}

#[cold]
pub(super) fn unexpected(method: &str) -> Error {
    check_failed(format_args!("the broker sent an unexpected {method}"))
}

struct Latencies {
    histogram: Option<Histogram<u64>>,
    /// A message is timed if its number has none of these bits.
    skipped_bits: u64,
    warmup_ns: u64,
}

impl Latencies {
    fn new(spec: &Spec, warmup: Duration) -> Latencies {
        Latencies {
            // Three significant digits, and a range that grows as needed.
            histogram: Histogram::new(3).ok(),
            skipped_bits: if spec.pace == Pace::Unthrottled { UNTHROTTLED_SAMPLING - 1 } else { 0 },
            warmup_ns: warmup.as_nanos() as u64,
        }
    }

    fn record(&mut self, due_ns: u64, arrived_ns: u64) {
        if let Some(histogram) = self.histogram.as_mut().filter(|_| due_ns >= self.warmup_ns) {
            *histogram += arrived_ns.saturating_sub(due_ns);
        }
    }

    fn percentiles_us(&self) -> Option<[f64; PERCENTILES.len()]> {
        let histogram = self.histogram.as_ref().filter(|histogram| !histogram.is_empty())?;
        Some(PERCENTILES.map(|(_, quantile)| histogram.value_at_quantile(quantile) as f64 / 1e3))
    }
}

/// Shows progress, and notices an interrupt or a stall.
struct Progress<'a> {
    monitor: &'a Monitor<'a>,
    run_length: RunLength,
    bar: ProgressBar,
    own: Option<Process>,
    began: Instant,
    /// The time and the count of finished messages at the last tick, and when that count last rose.
    ticked: (Duration, u64),
    advanced_at: Duration,
}

impl<'a> Progress<'a> {
    fn new(run_length: RunLength, monitor: &'a Monitor<'a>) -> Progress<'a> {
        let length = match run_length {
            RunLength::Time { warmup, measured } => (warmup + measured).as_millis() as u64,
            RunLength::Count(count) => count,
        };
        Progress {
            monitor,
            run_length,
            bar: terminal::progress_bar(monitor.label.clone(), length),
            own: Process::this_thread(),
            began: Instant::now(),
            ticked: (Duration::ZERO, 0),
            advanced_at: Duration::ZERO,
        }
    }

    fn read(&self, finished: u64) -> Sample {
        let (at, own_cpu) = (self.began.elapsed(), self.own.as_ref().and_then(Process::cpu_time));
        Sample { at, finished, broker_cpu: self.monitor.cpu_time(), own_cpu }
    }

    #[inline]
    fn tick(&mut self, now: Duration, finished: u64, load: &Load) -> Result<(), Error> {
        let (then, before) = self.ticked;
        // Drawing holds up the messages that are under way, so it is done seldom.
        if now - then < 5 * TICK {
            return Ok(());
        }
        self.ticked = (now, finished);
        if finished > before {
            self.advanced_at = now;
        } else if now - self.advanced_at > STALL_TIMEOUT {
            return Err(load.stalled(finished));
        }
        let rate = (finished - before) as f64 / (now - then).as_secs_f64();
        self.bar.set_position(if let RunLength::Count(_) = self.run_length {
            finished
        } else {
            now.as_millis() as u64
        });
        self.bar.set_message(match load.connections[0].blocked() {
            Some(reason) => format!("waiting, as the broker is {reason}"),
            None => format!("{} messages/s", HumanCount(rate as u64)),
        });
        self.monitor.interrupt.check()
    }
}
