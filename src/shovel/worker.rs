//! The thread of one shovel: it connects, transfers, and connects again after a failure.
//!
//! 1. One [`Transfer`] lasts as long as one connection to the source. The target may come and go meanwhile.
//! 2. Nothing is consumed until the target has been reached once.
//! 3. At a stop, what is under way gets [`STOP_TIMEOUT`] to be confirmed and acked, so that it is not moved twice.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::definition::DeleteAfter;
use super::endpoint::{Endpoints, SOURCE, TARGET};
use super::forward::{CHANNEL, Forwarder, Route};
use super::pump::{Broken, pump};
use super::status::{State, Status};
use super::transfer::{Holdup, Transfer};
use crate::client::{self, Connection, Demand, Intake};
use crate::engine::events::Event;
use crate::error::{Error, ErrorKind};
use crate::sync::{Gauge, lock};

/// The source is not read while the copies of unconfirmed messages take more.
const MAX_HELD_BYTES: usize = 8 << 20;
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait between tries to connect. A shovel that has run for as long starts again from the shortest.
const LONGEST_RECONNECT_WAIT: Duration = Duration::from_secs(30);
/// The first and the longest wait before a refused message is published again.
const REFUSAL_WAITS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// How often a shovel that ends with its queue's backlog looks whether the queue is empty.
const EMPTY_CHECK: Duration = Duration::from_millis(100);
const STATUS_EVENT: &str = "shovel.worker.status";
const REFUSING: &str = "destination: it refuses messages; see whether its queue is full";

pub(super) struct Worker<'a> {
    endpoints: &'a Endpoints,
    status: &'a Mutex<Status>,
    uri_indexes: [usize; 2],
    /// `None` if the shovel does not reconnect.
    reconnects: Option<Backoff>,
    refusals: Backoff,
    /// Since when both ends have been connected.
    connected_at: Option<Instant>,
    /// What earlier transfers have forwarded, and how many of those were unroutable.
    earlier: (u64, u64),
    gauge: Gauge,
}

/// How a shovel's run has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    /// It has moved all that it was to, and is to be deleted.
    Complete,
    Stopped,
}

/// One connection to the source, with its transfer and the present target.
struct Link<'a> {
    transfer: Transfer<'a>,
    /// The source's, and then the target's if there is one.
    connections: Vec<Connection>,
    forwarder: Option<Forwarder>,
    /// How many messages there are to move. `None` for no end.
    wanted: Option<u64>,
    is_consuming: bool,
    /// When to connect to the target, or if it is connected, when to publish again what it has refused.
    retry_at: Option<Instant>,
    /// Whether the target has refused a message since it last took one.
    is_refusing: bool,
    /// Set once the shovel is to stop.
    stop_by: Option<Instant>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(endpoints: &'a Endpoints, status: &'a Arc<Mutex<Status>>) -> Worker<'a> {
        Worker {
            endpoints,
            status,
            uri_indexes: [0; 2],
            reconnects: endpoints
                .definition
                .reconnect_delay
                .map(|it| Backoff::new(it, LONGEST_RECONNECT_WAIT)),
            refusals: Backoff::new(REFUSAL_WAITS[0], REFUSAL_WAITS[1]),
            connected_at: None,
            earlier: (0, 0),
            gauge: Gauge::new(&endpoints.core.services.meter),
        }
    }

    pub(super) fn run(mut self) -> End {
        loop {
            let wait = match self.use_source() {
                Ok(end) => return end,
                Err(cause) => self.fail("source", &cause),
            };
            if wait.is_none_or(|wait| self.endpoints.cancellation.sleep(wait).is_err()) {
                return End::Stopped;
            }
        }
    }

    /// Connects to the source and transfers from it. Fails if the source does.
    fn use_source(&mut self) -> Result<End, Error> {
        let definition = &self.endpoints.definition;
        let (source, queue, ready) = self.endpoints.open_source(&mut self.uri_indexes[SOURCE])?;
        let wanted = match definition.delete_after {
            DeleteAfter::Never => None,
            DeleteAfter::QueueLength => Some(ready),
            DeleteAfter::Messages(count) => Some(count.saturating_sub(self.earlier.0)),
        };
        // To fetch an exact number, the intake holds back its last acks. That will not do for messages that may
        // be long in coming, so a count is left to the transfer.
        let until_empty = definition.delete_after == DeleteAfter::QueueLength;
        let demand = Demand {
            queue: &queue,
            label: "leveret-shovel",
            messages: wanted.filter(|wanted| until_empty || *wanted == 0).unwrap_or(u64::MAX),
            prefetch: wanted.unwrap_or(u64::MAX).min(definition.prefetch.into()) as u16,
            until_empty,
        };
        let intake = Intake::new(CHANNEL, demand).with_arguments(&definition.consumer_arguments);
        let mut link = Link {
            transfer: Transfer::new(intake, wanted.unwrap_or(u64::MAX)),
            connections: vec![source],
            forwarder: None,
            wanted,
            is_consuming: false,
            retry_at: Some(Instant::now()),
            is_refusing: false,
            stop_by: None,
        };
        let outcome = self.stream(&mut link);

        link.transfer.finish(link.connections[SOURCE].output());
        self.report(&link);
        self.earlier =
            (self.earlier.0 + link.transfer.confirmed(), self.earlier.1 + link.transfer.unroutable());
        let closed = link.connections[SOURCE].leave();
        link.close_target();
        // Until the source has answered the close, it may not have had the last acks.
        outcome.and_then(|end| if end == End::Complete { closed.map(|()| end) } else { Ok(end) })
    }

    fn stream(&mut self, link: &mut Link<'_>) -> Result<End, Error> {
        loop {
            match self.step(link) {
                Ok(Some(end)) => return Ok(end),
                Ok(None) => {}
                Err(Broken::Source(cause)) => return Err(cause),
                Err(Broken::Target(cause)) => {
                    link.close_target();
                    link.transfer.lose_target();
                    let Some(wait) = self.fail("destination", &cause) else { return Ok(End::Stopped) };
                    (link.retry_at, link.is_refusing) = (Some(Instant::now() + wait), false);
                }
            }
        }
    }

    /// Does all that can be done now, and then waits until there is more.
    fn step(&mut self, link: &mut Link<'_>) -> Result<Option<End>, Broken> {
        let now = Instant::now();
        if link.stop_by.is_none() && self.endpoints.cancellation.is_cancelled() {
            link.stop_by = Some(now + STOP_TIMEOUT);
            link.connections.iter_mut().for_each(Connection::hurry);
            link.transfer.intake.stop();
        }
        if link.stop_by.is_none() && link.retry_at.take_if(|at| *at <= now).is_some() {
            self.retry(link)?;
        }
        self.pump(link)?;
        let transfer = &link.transfer;
        match transfer.holdup() {
            Some(Holdup::Refused) if transfer.in_flight() == 0 && link.retry_at.is_none() => {
                (link.retry_at, link.is_refusing) = (Some(now + self.refusals.next_wait()), true);
            }
            Some(Holdup::QueueGone) => {
                return Err(Broken::Target(Error::new(ErrorKind::NotFound, "its queue has been deleted")));
            }
            Some(Holdup::Failed(cause)) => return Err(Broken::Target(cause.clone())),
            _ => {}
        }
        // Either all is confirmed, or the target is taking nothing.
        let has_settled = (link.is_consuming && transfer.is_complete()) || link.retry_at.is_some();
        if link.stop_by.is_some_and(|at| has_settled || now >= at) {
            return Ok(Some(End::Stopped));
        }
        match transfer.source_fault() {
            Some(cause) if has_settled => return Err(Broken::Source(cause.clone())),
            None if link.is_consuming && transfer.is_complete() => return Ok(Some(End::Complete)),
            _ => {}
        }
        self.report(link);
        self.wait(link).map(|()| None)
    }

    /// Connects to the target, or has the connected one offered what it refused.
    fn retry(&mut self, link: &mut Link<'_>) -> Result<(), Broken> {
        if link.forwarder.is_some() {
            link.transfer.retry();
            return Ok(());
        }
        let (target, forwarder) =
            self.endpoints.open_target(&mut self.uri_indexes).map_err(Broken::Target)?;
        link.connections.push(target);
        link.forwarder = Some(forwarder);
        if !std::mem::replace(&mut link.is_consuming, true) {
            let source = &mut link.connections[SOURCE];
            link.transfer
                .intake
                .start(|channel, request| source.call(channel, request))
                .map_err(Broken::Source)?;
        }
        self.connected_at = Some(Instant::now());
        Ok(())
    }

    fn pump(&mut self, link: &mut Link<'_>) -> Result<(), Broken> {
        // Copies that raised the memory alarm would block the target which alone can free them.
        let max_held_bytes =
            if self.endpoints.core.services.meter.is_half_full() { 0 } else { MAX_HELD_BYTES };
        let (source, target) = link.connections.split_at_mut(TARGET);
        let (target, confirmed) =
            (target.first_mut().zip(link.forwarder.as_mut()), link.transfer.confirmed());
        let pumped = pump(&mut link.transfer, &mut source[SOURCE], target, max_held_bytes);
        if link.transfer.confirmed() > confirmed {
            link.is_refusing = false;
            self.refusals.reset();
            self.reconnects.iter_mut().for_each(Backoff::reset);
        }
        pumped
    }

    fn wait(&self, link: &mut Link<'_>) -> Result<(), Broken> {
        let deadline = link.stop_by.or(link.retry_at);
        let mut timeout = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        if self.endpoints.definition.delete_after == DeleteAfter::QueueLength {
            timeout = timeout.min(EMPTY_CHECK);
        }
        match client::wait(&mut link.connections, timeout) {
            Err(cause) if link.connections.get(TARGET).is_some_and(Connection::is_silent) => {
                Err(Broken::Target(cause))
            }
            Err(cause) if cause.kind() != ErrorKind::Cancelled => Err(Broken::Source(cause)),
            _ => Ok(()),
        }
    }

    /// Brings the status and the count of memory up to date.
    fn report(&mut self, link: &Link<'_>) {
        let (transfer, target) = (&link.transfer, link.connections.get(TARGET));
        self.gauge.set(transfer.held_bytes() as u64);
        let mut status = lock(self.status);
        status.uri_indexes = self.uri_indexes;
        status.forwarded = self.earlier.0 + transfer.confirmed();
        status.unroutable = self.earlier.1 + transfer.unroutable();
        status.pending = transfer.pending();
        status.remaining = link.wanted.map(|wanted| wanted - transfer.confirmed());
        let was_connected = matches!(status.state, State::Running | State::Blocked);
        match target.map(Connection::blocked) {
            None => return,
            Some(Some(why)) => status.enter(State::Blocked, Some(&format!("destination: it is {why}"))),
            Some(None) if link.is_refusing => status.enter(State::Blocked, Some(REFUSING)),
            Some(None) => status.enter(State::Running, None),
        };
        drop(status);
        if !was_connected {
            let parameter = &self.endpoints.parameter;
            tracing::info!(shovel = ?parameter.name, vhost = ?parameter.vhost.name, "a shovel has connected");
            self.record(Event::new(STATUS_EVENT).with("status", "running"));
        }
    }

    /// The event is routine, so that a shovel which keeps failing cannot push out the record of changes.
    fn record(&self, event: Event) {
        let parameter = &self.endpoints.parameter;
        parameter.vhost.record(event.named(&parameter.name).routine_if(true));
    }

    /// Notes that `end` has failed. Returns how long to wait before the next try, if there is to be one.
    fn fail(&mut self, end: &str, cause: &Error) -> Option<Duration> {
        let parameter = &self.endpoints.parameter;
        if self.endpoints.cancellation.is_cancelled() || parameter.vhost.ended().is_some() {
            return None;
        }
        let reason = format!("{end}: {cause}");
        let is_news = {
            let mut status = lock(self.status);
            status.failures += 1;
            status.enter(State::Down, Some(&reason))
        };
        if is_news {
            tracing::warn!(shovel = ?parameter.name, vhost = ?parameter.vhost.name, ?reason, "a shovel is down");
            self.record(Event::new(STATUS_EVENT).with("status", "terminated").with("reason", reason));
        }
        let backoff = self.reconnects.as_mut()?;
        if self.connected_at.take().is_some_and(|at| at.elapsed() > LONGEST_RECONNECT_WAIT) {
            backoff.reset();
        }
        Some(backoff.next_wait())
    }
}

impl Link<'_> {
    /// A failure here changes nothing: what the target has not confirmed is not acked.
    fn close_target(&mut self) {
        if let Some(forwarder) = self.forwarder.take()
            && let Some(mut target) = self.connections.pop()
        {
            if let Route::Fanout(fanout) = forwarder.route
                && self.transfer.is_complete()
            {
                target.hurry();
                _ = fanout.delete(&mut target);
            }
            _ = target.leave();
        }
    }
}
