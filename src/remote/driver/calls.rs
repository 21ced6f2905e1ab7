//! The second connection: requests, consumers and their deliveries.
//!
//! Requests go out in the order in which they were made. An error closes its channel, so each consumer has a channel
//! to itself, and so have the fetches from each queue. Searches share one, and all other requests another. Those that
//! an error has cut off are sent again.
//!
//! After a reconnect the declarations go first, then the consumers, and only then messages and other requests. The
//! broker may notice the end of the old consumers at any point of that, and then deletes their auto-delete queues. So
//! such a queue is declared again if its consumer misses it, and bound again once the consumer keeps it alive. A
//! consumer that is refused, as an exclusive one is while its predecessor lingers, is tried later and holds up nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use futures_channel::oneshot;
use slab::Slab;

use super::channel::{Asker, Call, Channel, Role};
use super::declared::Declared;
use super::encode::{explained, library_call, outcome_of, put_consume, put_passive, put_qos, put_request};
use crate::amqp::codec::Method;
use crate::amqp::extensions::ANSWER_CODE;
use crate::client::{Event, Wire};
use crate::engine::queues::{Cause, End, Entry, Outcome};
use crate::error::{Error, ErrorKind};
use crate::remote::description::Description;
use crate::remote::feed::Feed;
use crate::remote::link::new_source;
use crate::remote::mailbox::{Fetched, Mailbox, Reply, Settler};
use crate::remote::request::{Commit, Request};

/// The source of the channel that requests share.
const CONTROL: u64 = 0;
/// The same for searches, which may take long.
const SEARCHES: u64 = u64::MAX;
/// The most requests that are out on one of those. After an error, all of them are sent again.
const MAX_PIPELINED: usize = 64;
/// The most transactions that have a channel to themselves at one time.
const MAX_COMMITTERS: usize = 64;
/// How long a consumer that could not be restored waits for its next try.
const RESTORE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Calls {
    mailbox: Arc<Mailbox>,
    pub(super) declared: Declared,
    waiting: VecDeque<Call>,
    /// Consumers that are to be started again, each at its time.
    postponed: Vec<(Instant, Arc<Feed>)>,
    /// A channel's number is its key plus one.
    channels: Slab<Channel>,
    /// The key of each source's channel, until that begins to close.
    by_source: AHashMap<u64, usize>,
    /// The source that fetches from each queue.
    fetchers: AHashMap<Arc<str>, u64>,
    /// The keys of the channels that have settlements to flush, or may be spent.
    dirty: Vec<usize>,
    /// The keys of the channels that have deliveries to hand over.
    filled: Vec<usize>,
    /// How many calls are out that later ones must wait for. See [`Call::is_fence`].
    fences: usize,
    /// How many [restarts](Call::is_restart) are out. The handles' calls wait for them, but other restarts do not.
    restarts: usize,
    /// How many channels have the role [`Role::Committer`].
    committers: usize,
    is_restoring: bool,
    has_extensions: bool,
    channel_max: u16,
    frame_max: usize,
}

/// The source of the channel that a request shares with others, if it belongs to no source of its own.
fn shared_source(request: &Request) -> u64 {
    if matches!(request, Request::Ask(_, question) if question.is_search) { SEARCHES } else { CONTROL }
}

fn is_missing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Deleted)
}

fn stale() -> Error {
    Error::new(
        ErrorKind::Io,
        "the delivery's channel or connection was lost, so it has gone back to its queue",
    )
}

impl Calls {
    pub(super) fn new(mailbox: &Arc<Mailbox>) -> Calls {
        Calls {
            mailbox: Arc::clone(mailbox),
            declared: Declared::default(),
            waiting: VecDeque::new(),
            postponed: Vec::new(),
            channels: Slab::new(),
            by_source: AHashMap::new(),
            fetchers: AHashMap::new(),
            dirty: Vec::new(),
            filled: Vec::new(),
            fences: 0,
            restarts: 0,
            committers: 0,
            is_restoring: false,
            has_extensions: false,
            channel_max: 0,
            frame_max: 0,
        }
    }

    /// Starts on a new connection, by declaring again all that was declared.
    pub(super) fn begin(&mut self, has_extensions: bool, channel_max: u16, frame_max: usize) {
        (self.has_extensions, self.channel_max, self.frame_max) = (has_extensions, channel_max, frame_max);
        let requests = self.declared.requests();
        self.redeclare(requests);
    }

    /// Has `requests` go out ahead of all other calls and messages.
    fn redeclare(&mut self, requests: Vec<Request>) {
        for request in requests.into_iter().rev() {
            self.waiting.push_front(Call::new(request, Asker::Nobody, 0));
            self.is_restoring = true;
        }
    }

    /// Whether messages must wait for their queues, exchanges and consumers to be restored.
    pub(super) fn is_restoring(&self) -> bool {
        self.is_restoring
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.channels.iter().all(|(_, it)| it.awaited.iter().all(Option::is_none))
    }

    pub(super) fn waits_for_time(&self) -> bool {
        !self.postponed.is_empty()
    }

    pub(super) fn add(
        &mut self,
        request: Request,
        sender: Option<oneshot::Sender<Result<Reply, Error>>>,
        after: u64,
    ) {
        self.waiting.push_back(Call::new(request, sender.map_or(Asker::Nobody, Asker::Handle), after));
    }

    /// The channel of `source`, which is then flushed before any request goes out.
    #[inline]
    fn touch(&mut self, source: u64) -> Option<&mut Channel> {
        let key = *self.by_source.get(&source)?;
        let channel = &mut self.channels[key];
        if !std::mem::replace(&mut channel.is_dirty, true) {
            self.dirty.push(key);
        }
        Some(channel)
    }

    #[inline]
    pub(super) fn settle(
        &mut self,
        source: u64,
        seq: u64,
        outcome: Outcome,
        reason: Option<&str>,
        out: &mut Vec<u8>,
    ) {
        if let Some(channel) = self.touch(source) {
            channel.settle(seq, outcome, reason, out);
        }
    }

    pub(super) fn set_prefetch(&mut self, source: u64, out: &mut Vec<u8>) {
        if let Some(channel) = self.touch(source)
            && let Some(feed) = channel.feed()
        {
            put_qos(feed, channel.number, out);
            channel.awaited.push_back(None);
        }
    }

    /// Flushes settlements, and sends the requests that come after no message later than `confirmed`.
    pub(super) fn advance(&mut self, confirmed: u64, now: Instant, out: &mut Vec<u8>) {
        self.flush(out);
        for (_, feed) in Vec::from_iter(self.postponed.extract_if(.., |(due, _)| *due <= now)) {
            self.add(Request::Subscribe(feed), None, 0);
        }
        let mut searches: Vec<Call> = Vec::new();
        while let Some(next) = self.waiting.front() {
            // A search that waits for another holds up nothing else.
            if shared_source(&next.request) == SEARCHES && !self.has_room_for(next) {
                searches.extend(self.waiting.pop_front());
                continue;
            }
            let is_held =
                !next.is_redeclaration() && (self.fences > 0 || (self.restarts > 0 && !next.is_restart()));
            if !next.is_given_up() && (is_held || next.after > confirmed || !self.has_room_for(next)) {
                break;
            }
            let Some(call) = self.waiting.pop_front().filter(|call| !call.is_given_up()) else { continue };
            match self.send(&call.request, out) {
                Ok(Some(source)) => {
                    self.fences += usize::from(call.is_fence());
                    self.restarts += usize::from(call.is_restart());
                    self.channels[self.by_source[&source]].awaited.push_back(Some(call));
                }
                done => self.complete(call, done.map(|_| Reply::default())),
            }
        }
        self.is_restoring &= self.fences + self.restarts > 0
            || self.waiting.front().is_some_and(|next| next.is_redeclaration() || next.is_restart());
        searches.into_iter().rev().for_each(|call| self.waiting.push_front(call));
        self.flush(out);
    }

    fn has_room_for(&self, call: &Call) -> bool {
        if let Request::Commit(commit) = &call.request {
            return commit.source.is_some() || self.committers < MAX_COMMITTERS;
        }
        let source = shared_source(&call.request);
        // The broker runs one search at a time, and would have to hold the frames of the others. A restart may repeat
        // declarations, so it waits for the answer to any delete or unbind.
        let most = if source == SEARCHES || call.is_restart() { 1 } else { MAX_PIPELINED };
        self.by_source
            .get(&source)
            .is_none_or(|key| self.channels[*key].awaited.iter().flatten().count() < most)
    }

    /// During an outage, answers what needs no broker. With `failure`, fails all that handles wait for.
    pub(super) fn advance_offline(&mut self, failure: Option<&Error>) {
        for call in std::mem::take(&mut self.waiting) {
            match (&call.request, &call.asker, failure) {
                _ if call.is_given_up() => {}
                (Request::Cancel(_) | Request::Ping(_), ..) => self.complete(call, Ok(Reply::default())),
                (_, Asker::Handle(_), Some(error)) => self.complete(call, Err(error.clone())),
                _ => self.waiting.push_back(call),
            }
        }
    }

    fn flush(&mut self, out: &mut Vec<u8>) {
        while let Some(key) = self.dirty.pop() {
            let Some(channel) = self.channels.get_mut(key) else { continue };
            if let Role::Consumer { feed, is_running: false } = &channel.role
                && let Some(&last_received) = feed.departed_after.get()
            {
                channel.give_back_after(last_received, Cause::Unseen, out);
            }
            channel.flush(out);
            channel.is_dirty = false;
            if channel.is_spent() {
                self.close_channel(key, out);
            }
        }
    }

    fn close_channel(&mut self, key: usize, out: &mut Vec<u8>) {
        let channel = &mut self.channels[key];
        channel.is_closing = true;
        Method::ChannelClose { reply_code: 200, reply_text: b"", class_id: 0, method_id: 0 }
            .encode(channel.number, out);
        self.unlist(key);
    }

    fn unlist(&mut self, key: usize) {
        let channel = &self.channels[key];
        if self.by_source.get(&channel.source) == Some(&key) {
            self.by_source.remove(&channel.source);
            if let Role::Fetcher(queue) = &channel.role {
                self.fetchers.remove(queue);
            }
        }
    }

    fn open_channel(&mut self, source: u64, role: Role, out: &mut Vec<u8>) -> Result<&mut Channel, Error> {
        let key = self.channels.vacant_key();
        // One is kept free for the requests that share a channel.
        if key + usize::from(source != CONTROL) >= usize::from(self.channel_max) {
            let text =
                format!("each remote consumer takes a channel, and the broker allows {}", self.channel_max);
            return Err(Error::new(ErrorKind::ResourceLimit, text));
        }
        self.committers += usize::from(matches!(role, Role::Committer));
        self.channels.insert(Channel::open(key as u16 + 1, source, role, self.has_extensions, out));
        self.by_source.insert(source, key);
        Ok(&mut self.channels[key])
    }

    /// Frames a request. Returns the source whose channel will get the answer, or `None` if there is nothing to ask.
    fn send(&mut self, request: &Request, out: &mut Vec<u8>) -> Result<Option<u64>, Error> {
        match request {
            Request::Subscribe(feed) if feed.is_stopping.get().is_some() => Ok(None),
            Request::Subscribe(feed) => {
                if let Some(&old) = self.by_source.get(&feed.source) {
                    self.close_channel(old, out);
                    feed.lose_channel();
                }
                let role = Role::Consumer { feed: Arc::clone(feed), is_running: true };
                let channel = self.open_channel(feed.source, role, out)?;
                put_qos(feed, channel.number, out);
                channel.awaited.push_back(None);
                put_consume(feed, channel.number, out);
                Ok(Some(feed.source))
            }
            Request::Cancel(feed) => Ok(self.touch(feed.source).map(|channel| {
                let consumer_tag = feed.spec.tag.as_bytes();
                Method::BasicCancel { consumer_tag, no_wait: false }.encode(channel.number, out);
                feed.source
            })),
            Request::Ping(feed) => Ok(self.touch(feed.source).map(|channel| {
                put_qos(feed, channel.number, out);
                feed.source
            })),
            Request::Get(queue) => {
                let source = self.fetchers.get(queue).copied().unwrap_or_else(new_source);
                if !self.by_source.contains_key(&source) {
                    self.open_channel(source, Role::Fetcher(Arc::clone(queue)), out)?;
                    self.fetchers.insert(Arc::clone(queue), source);
                }
                let number = self.channels[self.by_source[&source]].number;
                Method::BasicGet { queue: queue.as_bytes(), no_ack: false }.encode(number, out);
                Ok(Some(source))
            }
            &Request::Extend { source, seq, time_ms } => self.ask_about(source, seq, "extend", time_ms, out),
            &Request::RecordAttempt { source, seq } => self.ask_about(source, seq, "attempt", 0, out),
            Request::Commit(commit) => self.commit(commit, out).map(Some),
            _ => {
                let source = shared_source(request);
                if !self.by_source.contains_key(&source) {
                    self.open_channel(source, Role::Control, out)?;
                }
                put_request(request, self.has_extensions, self.channels[self.by_source[&source]].number, out);
                Ok(Some(source))
            }
        }
    }

    fn ask_about(
        &mut self,
        source: u64,
        seq: u64,
        verb: &str,
        ms: u64,
        out: &mut Vec<u8>,
    ) -> Result<Option<u64>, Error> {
        let channel = self.touch(source).ok_or_else(stale)?;
        let call = library_call(verb).with("tag", channel.tag_of(seq).ok_or_else(stale)?).with("ms", ms);
        put_passive("", &call, false, channel.number, out);
        Ok(Some(source))
    }

    fn commit(&mut self, commit: &Commit, out: &mut Vec<u8>) -> Result<u64, Error> {
        let frame_max = self.frame_max;
        let channel = match commit.source {
            Some(source) => self.touch(source).ok_or_else(stale)?,
            None => self.open_channel(new_source(), Role::Committer, out)?,
        };
        if commit.settlements.iter().any(|(seq, _)| channel.tag_of(*seq).is_none()) {
            let spared = Outcome::Requeue(Cause::Stop);
            commit.settlements.iter().for_each(|(seq, _)| channel.settle(*seq, spared, None, out));
            return Err(stale());
        }
        channel.commit(commit, frame_max, out);
        Ok(channel.source)
    }

    #[inline]
    pub(super) fn on_event(&mut self, Event { channel: number, method, content }: Event<'_>) {
        let key = usize::from(number).wrapping_sub(1);
        let Some(channel) = self.channels.get_mut(key) else { return };
        let entry = channel.receive(method, content);
        if let Method::BasicDeliver { .. } = method {
            if channel.arrived.is_empty() {
                self.filled.push(key);
            }
            return channel.arrived.extend(entry);
        }
        // Whoever hears of this event must find the deliveries that came before it.
        self.hand_over();
        self.on_rare_event(key, method, content.body, entry);
    }

    /// Gives the consumers what has arrived for them.
    pub(super) fn hand_over(&mut self) {
        for key in self.filled.drain(..) {
            let Channel { role, arrived, .. } = &mut self.channels[key];
            match role {
                Role::Consumer { feed, .. } => feed.deliver(arrived),
                _ => arrived.clear(),
            }
        }
    }

    #[inline(never)]
    fn on_rare_event(&mut self, key: usize, method: Method<'_>, body: &[u8], fetched: Option<Entry>) {
        let channel = &mut self.channels[key];
        let source = channel.source;
        match method {
            // If the broker's close crosses this side's, the answer to that one is still to come.
            Method::ChannelClose { .. } if channel.is_closing => {}
            Method::ChannelClose { .. } | Method::ChannelCloseOk => {
                let error = Wire::refusal_in(method).map_or_else(stale, explained);
                self.on_channel_closed(key, error);
            }
            Method::BasicCancel { .. } => {
                if let Role::Consumer { feed, is_running } = &mut channel.role {
                    *is_running = false;
                    let why = Asker::WhyCancelled(Arc::clone(feed));
                    self.waiting.push_back(Call::new(
                        Request::Describe(Arc::clone(&feed.queue.name)),
                        why,
                        0,
                    ));
                }
            }
            Method::BasicReturn { reply_code, .. } if reply_code != ANSWER_CODE => {}
            Method::ChannelFlow { .. } => {}
            answer => {
                if let (Method::BasicCancelOk { .. }, Role::Consumer { is_running, .. }) =
                    (answer, &mut channel.role)
                {
                    *is_running = false;
                }
                if let Some(Some(call)) = channel.awaited.pop_front() {
                    let settler = Settler { mailbox: Arc::clone(&self.mailbox), source };
                    let fetched = fetched.map(|entry| Fetched(Some((entry, settler))));
                    self.fences -= usize::from(call.is_fence());
                    self.restarts -= usize::from(call.is_restart());
                    self.complete(call, outcome_of(answer, body).map(|table| Reply { table, fetched }));
                }
            }
        }
        self.touch(source);
    }

    /// Takes a channel away. Returns its unanswered calls, and its consumer if that has to be started again.
    fn remove_channel(&mut self, key: usize) -> (Vec<Call>, Option<Arc<Feed>>) {
        self.unlist(key);
        let channel = self.channels.remove(key);
        self.committers -= usize::from(matches!(channel.role, Role::Committer));
        let calls: Vec<Call> = channel.awaited.into_iter().flatten().collect();
        self.fences -= calls.iter().filter(|call| call.is_fence()).count();
        self.restarts -= calls.iter().filter(|call| call.is_restart()).count();
        let (Role::Consumer { feed, is_running }, false) = (channel.role, channel.is_closing) else {
            return (calls, None);
        };
        feed.lose_channel();
        let is_starting = calls.iter().any(|call| matches!(call.request, Request::Subscribe(_)));
        (calls, Some(feed).filter(|_| is_running && !is_starting))
    }

    /// The first call is the one that was refused. The broker has ignored the others.
    fn on_channel_closed(&mut self, key: usize, error: Error) {
        let (calls, feed) = self.remove_channel(key);
        let mut calls = calls.into_iter();
        let refused = calls.next();
        calls.rev().for_each(|call| self.waiting.push_front(call));
        if let Some(feed) = feed {
            tracing::warn!(queue = ?feed.queue.name, "a consumer is started again: {error}");
            self.waiting.push_front(Call::new(Request::Subscribe(feed), Asker::Nobody, 0));
        }
        refused.into_iter().for_each(|call| self.complete(call, Err(error.clone())));
    }

    /// The connection has gone. `unknown` is the error of a request that must not be repeated.
    pub(super) fn lose(&mut self, unknown: &Error) {
        let mut calls = Vec::new();
        for key in Vec::from_iter(self.channels.iter().map(|(key, _)| key)) {
            let (unanswered, feed) = self.remove_channel(key);
            calls.extend(feed.map(|feed| Call::new(Request::Subscribe(feed), Asker::Nobody, 0)));
            calls.extend(unanswered.into_iter().map(|call| Call { losses: call.losses + 1, ..call }));
        }
        (self.dirty, self.is_restoring) = (Vec::new(), false);
        calls.extend(std::mem::take(&mut self.waiting));
        calls.sort_by_key(|call| !call.is_restart());
        for call in calls {
            let was_sent = call.losses > 0 || matches!(call.asker, Asker::WhyCancelled(_));
            match call.request {
                // The next connection restores them from the start.
                _ if call.is_redeclaration() => {}
                _ if was_sent && !call.is_repeatable() => self.complete(call, Err(unknown.clone())),
                // Messages wait for a restart, so it cannot wait for them.
                _ if call.is_restart() => {
                    self.waiting.push_back(Call { after: 0, has_missed_queue: false, ..call })
                }
                _ => self.waiting.push_back(call),
            }
        }
    }

    /// The queue of a consumer that `call` restarts, if it is auto-delete and still wanted.
    fn queue_at_risk(&self, call: &Call) -> Option<Arc<str>> {
        let Request::Subscribe(feed) = &call.request else { return None };
        let is_wanted = feed.is_stopping.get().is_none() && feed.queue.check_alive().is_ok();
        (call.is_restart() && is_wanted && self.declared.is_auto_delete(&feed.queue.name))
            .then(|| Arc::clone(&feed.queue.name))
    }

    fn complete(&mut self, call: Call, outcome: Result<Reply, Error>) {
        if let Some(queue) = self.queue_at_risk(&call) {
            if outcome.as_ref().is_err_and(is_missing) && !call.has_missed_queue {
                self.waiting.push_front(Call { after: 0, has_missed_queue: true, ..call });
                return self.redeclare(self.declared.requests_for(&queue));
            }
            if outcome.is_ok() {
                self.redeclare(self.declared.requests_for(&queue));
            }
        }
        let Call { request, asker, .. } = call;
        if outcome.is_ok() && matches!(asker, Asker::Handle(_)) {
            self.declared.note(&request);
        }
        if let Request::Cancel(feed) = &request {
            self.end_consumer(feed, End::Cancelled.to_error(&feed.spec.tag));
        }
        match (asker, request, outcome) {
            (Asker::Handle(sender), _, outcome) => drop(sender.send(outcome)),
            (Asker::WhyCancelled(feed), _, Ok(reply)) => {
                let has_timeout = feed.spec.timeout_ms.is_some() || Description::of(&reply).has_timeout;
                if has_timeout {
                    feed.invalidate();
                }
                let end = if has_timeout { End::TimedOut } else { End::Cancelled };
                self.end_consumer(&feed, end.to_error(&feed.spec.tag));
            }
            (Asker::WhyCancelled(feed), _, Err(error))
            | (Asker::Nobody, Request::Subscribe(feed), Err(error)) => {
                if is_missing(&error) {
                    self.declared.forget_queue(&feed.queue.name);
                    return feed.end(feed.queue.mark_deleted());
                }
                tracing::warn!(queue = ?feed.queue.name, "a consumer will be started again: {error}");
                self.postponed.push((Instant::now() + RESTORE_PAUSE, feed));
            }
            (Asker::Nobody, Request::Cancel(_), _) | (Asker::Nobody, _, Ok(_)) => {}
            (Asker::Nobody, _, Err(error)) => tracing::warn!("a declaration was not restored: {error}"),
        }
    }

    /// An auto-delete queue goes with its last consumer, and must not be brought back.
    fn end_consumer(&mut self, feed: &Feed, why: Error) {
        feed.end(why);
        let name = &feed.queue.name;
        if self.declared.is_auto_delete(name)
            && !self.feeds().any(|other| other.queue.name == *name && other.is_stopping.get().is_none())
        {
            self.declared.forget_queue(name);
        }
    }

    /// Every consumer that has not ended, and perhaps some that have.
    fn feeds(&self) -> impl Iterator<Item = &Arc<Feed>> {
        let out = self.channels.iter().flat_map(|(_, channel)| channel.awaited.iter().flatten());
        let of_calls = out.chain(&self.waiting).filter_map(|call| match (&call.request, &call.asker) {
            (Request::Subscribe(feed) | Request::Cancel(feed), _) | (_, Asker::WhyCancelled(feed)) => {
                Some(feed)
            }
            _ => None,
        });
        let running = self.channels.iter().filter_map(|(_, channel)| channel.feed());
        running.chain(of_calls).chain(self.postponed.iter().map(|(_, feed)| feed))
    }

    /// For the close: what is unsettled goes back, and uses up no attempt.
    pub(super) fn give_all_back(&mut self, out: &mut Vec<u8>) {
        for (_, channel) in self.channels.iter_mut().filter(|(_, channel)| !channel.is_closing) {
            if let Role::Consumer { feed, is_running: true } = &channel.role {
                let consumer_tag = feed.spec.tag.as_bytes();
                Method::BasicCancel { consumer_tag, no_wait: true }.encode(channel.number, out);
            }
            channel.release_all(out);
            channel.flush(out);
        }
    }

    pub(super) fn end_consumers(&self, why: &Error) {
        for feed in self.feeds() {
            feed.invalidate();
            feed.end(why.clone());
        }
    }
}
