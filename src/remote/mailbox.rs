//! The one lock between the handles and the driver: commands go in, and the state of the link comes out.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Poll, Waker};

use futures_channel::oneshot;

use super::request::{Publish, Request};
use super::target::Target;
use crate::engine::closed;
use crate::engine::queues::{Cause, Entry, Outcome};
use crate::error::{Error, ErrorKind};
use crate::message::{MAX_REJECT_REASON_BYTES, Message, Table};
use crate::sync::{contain, lock};

/// A publisher waits once this many messages, or this much memory, are unconfirmed. It goes on at half of both.
const WINDOW: Load = Load { messages: 8192, bytes: 16 << 20 };
/// A publisher that does not wait is refused at this much memory.
const MAX_UNCONFIRMED_BYTES: usize = 256 << 20;
/// What a frame takes beside a message's properties.
const HEADER_BYTES: usize = 20;

/// Where the verdict on a message goes.
pub(super) type Verdict = oneshot::Sender<Result<(), Error>>;

/// Who waits for the verdict on a message.
#[derive(Default)]
pub(super) enum Witness {
    /// Nobody could be told of a failure, so the message is sent until the broker takes it.
    #[default]
    Nobody,
    /// A publisher that only has to hear of a refusal. The message is sent again after a reconnect.
    Publisher(Verdict),
    /// The message is sent once, and the receipt fails if its fate is unknown.
    Receipt(Verdict),
}

pub(super) enum Command {
    Publish(Publish, Witness),
    Settle {
        source: u64,
        seq: u64,
        outcome: Outcome,
        reason: Option<Box<str>>,
    },
    Call(Box<Request>, Option<oneshot::Sender<Result<Reply, Error>>>),
    /// These are the handles on a queue that has just been declared.
    Adopt(Arc<str>, Weak<Target>),
    /// The prefetch of this source has changed.
    SetPrefetch(u64),
    /// Answers once all earlier publishes are confirmed.
    Flush(Verdict),
}

/// An amount of messages.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) messages: usize,
    pub(super) bytes: usize,
}

impl Load {
    pub(super) fn add(&mut self, message: &Message) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + message.weight());
    }

    pub(super) fn remove(&mut self, message: &Message) {
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - message.weight());
    }

    fn without(self, part: Load) -> Load {
        Load { messages: self.messages - part.messages, bytes: self.bytes - part.bytes }
    }
}

pub(super) struct Mailbox {
    state: Mutex<State>,
    /// Ends the driver's wait.
    ring: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
pub(super) struct State {
    commands: Vec<Command>,
    /// How many commands there ever were that could lead to a delivery.
    pub(super) changes: u64,
    is_driver_asleep: bool,
    unconfirmed: Load,
    /// Those of them that wait for room in a queue. That may be for ever, so the window leaves them out.
    refused: Load,
    /// Publishers that wait for the window.
    paced: Vec<Waker>,
    /// Why no message is taken for now: the broker has an alarm, or cannot be reached.
    refusal: Option<Error>,
    pub(super) is_connected: bool,
    /// Whether the broker has Leveret's additions for the library.
    pub(super) has_extensions: bool,
    pub(super) frame_max: usize,
    /// Zero until it is known.
    pub(super) max_body_bytes: u64,
    pub(super) is_closing: bool,
    /// How the close went, once the driver has ended.
    pub(super) outcome: Option<Result<(), Error>>,
}

/// What the deliveries of one channel are settled through.
#[derive(Clone)]
pub struct Settler {
    pub(super) mailbox: Arc<Mailbox>,
    /// Names a consumer, or a run of fetches from one queue.
    pub source: u64,
}

/// A fetched message. Dropped unopened, it goes back as if it had never left.
pub struct Fetched(pub(super) Option<(Entry, Settler)>);

/// The answer to a [`Request`].
#[derive(Default)]
pub struct Reply {
    /// What the request says that it gives.
    pub table: Table,
    /// The message of a [`Request::Get`].
    pub fetched: Option<Fetched>,
}

impl Mailbox {
    pub(super) fn new(ring: impl Fn() + Send + Sync + 'static) -> Mailbox {
        Mailbox { state: Mutex::default(), ring: Box::new(ring) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Leaves a command. After the close it is dropped, and so is any sender in it.
    pub(super) fn post(&self, command: Command) {
        let state = self.state();
        if !state.is_closing {
            self.push(state, command);
        }
    }

    /// Leaves a message, and returns whether the window is now full.
    pub(super) fn post_publish(&self, publish: Publish, witness: Witness) -> Result<bool, Error> {
        let mut state = self.state();
        state.check_message(&publish.message).and_then(|()| state.check_room())?;
        state.unconfirmed.add(&publish.message);
        let is_full = state.is_window_full();
        self.push(state, Command::Publish(publish, witness));
        Ok(is_full)
    }

    fn push(&self, mut state: MutexGuard<'_, State>, command: Command) {
        let is_ping = matches!(&command, Command::Call(it, _) if matches!(**it, Request::Ping(_)));
        state.changes += u64::from(!is_ping);
        state.commands.push(command);
        self.wake_driver(state);
    }

    fn wake_driver(&self, mut state: MutexGuard<'_, State>) {
        if std::mem::take(&mut state.is_driver_asleep) {
            drop(state);
            (self.ring)();
        }
    }

    /// Takes no more commands, and has the driver finish those that it has.
    pub(super) fn begin_close(&self) {
        let mut state = self.state();
        state.is_closing = true;
        self.wake_driver(state);
    }

    /// Ready once a publisher may go on, or would be refused.
    pub(super) fn poll_window(&self, waker: &Waker) -> Poll<()> {
        let mut state = self.state();
        if state.may_publishers_go_on() {
            return Poll::Ready(());
        }
        if !state.paced.iter().any(|other| other.will_wake(waker)) {
            state.paced.push(waker.clone());
        }
        Poll::Pending
    }

    /// For the driver: swaps the commands with the empty `into`. Returns whether they are the last.
    pub(super) fn take(&self, into: &mut Vec<Command>) -> bool {
        let mut state = self.state();
        std::mem::swap(&mut state.commands, into);
        state.is_driver_asleep = false;
        state.is_closing
    }

    /// For the driver: whether it may wait, given what the last [`take`](Mailbox::take) returned.
    pub(super) fn fall_asleep(&self, was_closing: bool) -> bool {
        let mut state = self.state();
        state.is_driver_asleep = state.commands.is_empty() && state.is_closing == was_closing;
        state.is_driver_asleep
    }

    /// For the driver: `freed` is no longer unconfirmed, `refused` waits for room, and `refusal` is why no more is taken.
    pub(super) fn report(&self, freed: Load, refused: Load, refusal: Option<Error>) {
        let mut state = self.state();
        (state.unconfirmed, state.refused, state.refusal) =
            (state.unconfirmed.without(freed), refused, refusal);
        if !state.paced.is_empty() && state.may_publishers_go_on() {
            let paced = std::mem::take(&mut state.paced);
            drop(state);
            paced.into_iter().for_each(|waker| contain(|| waker.wake()));
        }
    }
}

impl State {
    pub(super) fn is_window_full(&self) -> bool {
        let Load { messages, bytes } = self.unconfirmed.without(self.refused);
        messages >= WINDOW.messages || bytes >= WINDOW.bytes
    }

    fn may_publishers_go_on(&self) -> bool {
        let Load { messages, bytes } = self.unconfirmed.without(self.refused);
        (messages <= WINDOW.messages / 2 && bytes <= WINDOW.bytes / 2)
            || self.refusal.is_some()
            || self.is_closing
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        if self.is_closing { Err(closed()) } else { Ok(()) }
    }

    /// Refuses a message that the broker would close a channel or the connection for.
    pub(super) fn check_message(&self, message: &Message) -> Result<(), Error> {
        self.check_open()?;
        let (bytes, limit) = (message.head().properties.len(), self.frame_max - HEADER_BYTES);
        if bytes > limit {
            let text =
                format!("properties take {bytes} bytes; the connection's frames have room for {limit}");
            return Err(Error::invalid(text));
        }
        let (body_bytes, limit) = (message.body().len(), self.max_body_bytes);
        if limit != 0 && body_bytes as u64 > limit {
            let text = format!("message size {body_bytes} is larger than configured max size {limit}");
            return Err(Error::invalid(text));
        }
        Ok(())
    }

    fn check_room(&self) -> Result<(), Error> {
        if self.unconfirmed.bytes >= MAX_UNCONFIRMED_BYTES {
            let text = "256 MiB of messages are not confirmed yet: wait for earlier confirms";
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        self.refusal.clone().map_or(Ok(()), Err)
    }
}

impl Settler {
    /// Ends the delivery numbered `seq`. It does nothing if its channel has closed.
    pub fn settle(&self, seq: u64, outcome: Outcome) {
        self.mailbox.post(Command::Settle { source: self.source, seq, outcome, reason: None });
    }

    /// Rejects the delivery numbered `seq`, and has its dead letter say why.
    pub fn reject(&self, seq: u64, reason: &str) {
        let (source, outcome) = (self.source, Outcome::Reject);
        let reason = &reason[..reason.floor_char_boundary(MAX_REJECT_REASON_BYTES)];
        self.mailbox.post(Command::Settle { source, seq, outcome, reason: Some(reason.into()) });
    }
}

impl Fetched {
    /// The message, and what it must be settled through.
    pub fn open(mut self) -> (Entry, Settler) {
        self.0.take().expect("only `open` takes the entry")
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        if let Some((entry, settler)) = self.0.take() {
            settler.settle(entry.seq, Outcome::Requeue(Cause::Unseen));
        }
    }
}
