//! The thread behind a [`Link`]: it runs the two connections, and replaces them when they are lost.

mod calls;
mod channel;
mod declared;
mod encode;
mod nodes;
mod publisher;
mod retries;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::link::Link;
use super::mailbox::{Command, Mailbox};
use crate::amqp::codec::Method;
use crate::amqp::extensions::LIBRARY;
use crate::client::{Waiter, Wire};
use crate::engine::{Threads, closed};
use crate::error::{Error, ErrorKind};
use calls::Calls;
use nodes::Nodes;
use publisher::Publisher;

/// How long calls and receipts wait for a node to be reached, and a flush or a close for its confirms.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a close waits for the broker's answer.
const FAREWELL: Duration = Duration::from_secs(5);
/// While anything waits for a time, the driver looks at the clock this often.
const TICK: Duration = Duration::from_millis(50);

struct Driver {
    mailbox: Arc<Mailbox>,
    waiter: Waiter,
    nodes: Nodes,
    /// The connection that publishes, and the one for all else.
    wires: Option<[Wire; 2]>,
    /// Since when there has been no connection, and the latest reason.
    outage: Option<(Instant, Error)>,
    publisher: Publisher,
    calls: Calls,
    /// When the close began.
    closing_since: Option<Instant>,
}

impl Link {
    /// Starts the driver, and gives the link once one of the nodes of `url` has let it in.
    pub async fn connect(url: &str, threads: Threads) -> Result<Link, Error> {
        let mut nodes = Nodes::parse(url)?;
        let (waiter, bell) =
            Waiter::pair().map_err(|cause| Error::io("cannot make a socket pair", &cause))?;
        let (mailbox, names) = (Arc::new(Mailbox::new(move || bell.ring())), nodes.names());
        let ((sender, connected), shared) = (oneshot::channel(), Arc::clone(&mailbox));
        let run = move || match nodes.connect_to_any() {
            Ok(wires) => {
                let (publisher, calls) = (Publisher::default(), Calls::new(&shared));
                let mut driver = Driver {
                    mailbox: shared,
                    waiter: waiter(),
                    nodes,
                    wires: None,
                    outage: None,
                    publisher,
                    calls,
                    closing_since: None,
                };
                driver.adopt(wires);
                // Unless the caller has given up meanwhile.
                if sender.send(Ok(())).is_ok() {
                    driver.run();
                }
            }
            Err(error) => drop(sender.send(Err(error))),
        };
        let thread = threads
            .spawn("leveret-remote", run)
            .map_err(|cause| Error::io("cannot start a thread", &cause))?;
        let mut unless_connected = CloseOnDrop(Some(&mailbox));
        connected.await.unwrap_or_else(|_| Err(closed()))?;
        unless_connected.0 = None;
        Ok(Link::new(Arc::clone(&mailbox), thread, threads, names))
    }
}

/// Ends the driver if the future of [`Link::connect`] is dropped.
struct CloseOnDrop<'a>(Option<&'a Mailbox>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Mailbox::begin_close);
    }
}

impl Driver {
    fn run(&mut self) {
        let mut commands = Vec::new();
        loop {
            let is_closing = self.mailbox.take(&mut commands);
            let now = Instant::now();
            commands.drain(..).for_each(|command| self.apply(command, now));
            let has_more = self.advance(now);
            if is_closing {
                let since = *self.closing_since.get_or_insert(now);
                let is_done = self.publisher.is_idle() && (self.wires.is_none() || self.calls.is_idle());
                if is_done || now - since >= PATIENCE {
                    return self.close();
                }
            }
            if self.wires.is_none() && self.nodes.is_due(now) {
                self.reconnect();
                continue;
            }
            let may_sleep = !has_more && self.mailbox.fall_asleep(is_closing);
            if let Err(error) = self.wait(if may_sleep { self.time_to_sleep(now) } else { Duration::ZERO }) {
                self.lose(error);
            }
        }
    }

    fn apply(&mut self, command: Command, now: Instant) {
        let output = self.wires.as_mut().map(|[_, other]| other.output());
        match command {
            Command::Publish(publish, witness) => self.publisher.add(publish, witness),
            Command::Adopt(name, handles) => self.calls.declared.adopt(&name, handles),
            Command::Flush(verdict) => self.publisher.add_flush(verdict, now + PATIENCE),
            Command::Call(request, sender) => self.calls.add(*request, sender, self.publisher.last_serial()),
            Command::Settle { source, seq, outcome, reason } => {
                output
                    .into_iter()
                    .for_each(|out| self.calls.settle(source, seq, outcome, reason.as_deref(), out));
            }
            Command::SetPrefetch(source) => {
                output.into_iter().for_each(|out| self.calls.set_prefetch(source, out))
            }
        }
    }

    /// Sends what can go, and tells the handles how things stand. Returns whether more could be sent at once.
    fn advance(&mut self, now: Instant) -> bool {
        let (mut has_more, mut refusal) = (false, None);
        self.publisher.retry(now, &mut self.calls);
        if let Some([publishing, other]) = &mut self.wires {
            refusal = publishing.blocked().map(|reason| {
                Error::new(ErrorKind::ResourceLimit, format!("the broker takes no messages: {reason}"))
            });
            if refusal.is_some() {
                self.publisher.let_publishers_go();
            }
            // During an alarm nothing is confirmed, and a request may be just what ends it.
            let confirmed = if refusal.is_some() { u64::MAX } else { self.publisher.confirmed_through() };
            self.calls.advance(confirmed, now, other.output());
            other.flush();
            has_more = !self.calls.is_restoring() && self.publisher.send(publishing);
        } else if let Some((since, cause)) = &self.outage {
            if now - *since >= PATIENCE {
                let text = format!("no node has been reached for {} s: {cause}", PATIENCE.as_secs());
                refusal = Some(Error::new(ErrorKind::Io, text));
                refusal.iter().for_each(|error| self.publisher.fail_witnessed(error));
            }
            self.calls.advance_offline(refusal.as_ref());
        }
        self.publisher.answer_flushes(now);
        self.mailbox.report(self.publisher.take_freed(), self.publisher.refused(), refusal);
        has_more
    }

    fn time_to_sleep(&self, now: Instant) -> Duration {
        let is_timed = self.wires.is_none()
            || self.closing_since.is_some()
            || self.publisher.waits_for_time()
            || self.calls.waits_for_time();
        let heartbeats = self.wires.iter().flatten().filter_map(Wire::deadline);
        let times = heartbeats.map(|due| due.saturating_duration_since(now)).chain(is_timed.then_some(TICK));
        times.min().unwrap_or(Duration::MAX)
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Error> {
        self.waiter.wait(self.wires.as_mut().map(<[Wire; 2]>::each_mut), timeout)?;
        let Some([publishing, other]) = &mut self.wires else { return Ok(()) };
        // Both are read even if one has failed, as the other may have confirms or answers.
        let published = publishing.receive(|event, output| self.publisher.on_event(event, output));
        let received = other.receive(|event, _| self.calls.on_event(event));
        self.calls.hand_over();
        published.and(received)
    }

    fn adopt(&mut self, mut wires: [Wire; 2]) {
        let [publishing, other] = &mut wires;
        let has_extensions = other.supports(LIBRARY);
        self.publisher.open_channel(publishing.output());
        self.calls.begin(has_extensions, other.channel_max(), other.frame_max());
        let frame_max = publishing.frame_max().min(other.frame_max());
        (self.wires, self.outage) = (Some(wires), None);
        let mut state = self.mailbox.state();
        (state.is_connected, state.has_extensions, state.frame_max) = (true, has_extensions, frame_max);
    }

    fn lose(&mut self, cause: Error) {
        if self.wires.take().is_none() {
            return std::thread::sleep(TICK);
        }
        tracing::warn!("reconnecting to the remote engine: {cause}");
        self.mailbox.state().is_connected = false;
        let unknown = Error::new(ErrorKind::Io, format!("it may or may not have taken effect: {cause}"));
        self.publisher.lose(&unknown);
        self.calls.lose(&unknown);
        self.nodes.note_loss();
        self.outage = Some((Instant::now(), cause));
    }

    fn reconnect(&mut self) {
        match (self.nodes.connect_to_next(), &mut self.outage) {
            (Ok(wires), _) => {
                tracing::info!("reconnected to the remote engine");
                self.adopt(wires);
            }
            (Err(error), Some((_, cause))) => *cause = error,
            (Err(_), None) => {}
        }
    }

    /// Gives back what the consumers hold, and returns once the broker has dealt with all that was sent.
    fn close(&mut self) {
        self.mailbox.state().outcome = Some(self.publisher.final_outcome());
        let Some(wires) = &mut self.wires else { return };
        self.calls.give_all_back(wires[1].output());
        for wire in wires.iter_mut() {
            let close =
                Method::ConnectionClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 };
            close.encode(0, wire.output());
            wire.flush();
        }
        let (deadline, mut is_over) = (Instant::now() + FAREWELL, false);
        while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|_| !is_over) {
            // Only the second connection has anything left that matters: its last acks.
            let [_, other] = wires;
            is_over = other.wait_alone(left).is_err();
            let received = other.receive(|event, _| is_over |= event.method == Method::ConnectionCloseOk);
            is_over |= received.is_err();
        }
    }
}

/// Also after a panic, nobody is left waiting: dropping a sender answers its receiver.
impl Drop for Driver {
    fn drop(&mut self) {
        self.mailbox.begin_close();
        self.mailbox.take(&mut Vec::new());
        self.calls.end_consumers(&closed());
        let panicked = || Err(Error::new(ErrorKind::Internal, "the remote engine's thread has panicked"));
        self.mailbox.state().outcome.get_or_insert_with(panicked);
        self.mailbox.report(self.publisher.take_freed(), self.publisher.refused(), None);
    }
}
