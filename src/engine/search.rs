//! Finding, removing and redriving the messages of a queue that meet some conditions.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use ahash::AHashMap;

use super::events::Event;
use super::topology::{Exchange, Vhost};
use crate::dispatch::{Move, Queue, Reservation, Scan, Subscriber};
use crate::error::Error;
use crate::message::{BCC, DELIVERY_COUNT_HEADER, Head, Message, Table, Value};
use crate::queue::{Conditions, Entry, Field, Listed, MessageState, Tally};

/// A find keeps no more messages once they weigh this.
const MAX_FOUND_BYTES: u64 = 64 << 20;
/// The most values that are counted apart, and the most bytes in one.
const MAX_COUNTED_VALUES: usize = 10_000;
const MAX_COUNTED_VALUE_BYTES: usize = 1024;
/// The most reasons for staying that are told apart.
const MAX_REASONS: usize = 100;

/// What is done with the messages that match.
pub enum Purpose {
    /// The first `limit` are copied, and all are counted.
    Find {
        /// See above.
        limit: usize,
        /// The field whose values are counted apart.
        count_by: Option<Field>,
    },
    /// They are dropped.
    Remove,
    /// They go to this queue, or else each to the one that it last died in.
    Redrive(Option<Arc<Queue>>),
}

/// A search that is under way. If it may have changed anything, it records an event as it is dropped.
pub struct Search {
    vhost: Arc<Vhost>,
    queue: Arc<Queue>,
    scan: Scan,
    purpose: Purpose,
    /// `None` if nothing is to change.
    event: Option<Event>,
    /// By the canonical form of each value, which is empty for none.
    counts: AHashMap<Vec<u8>, (Option<Value>, u64)>,
    max_found_bytes: u64,
    /// Whether a slice is being taken out, which goes on also if the search is dropped.
    is_taking: bool,
    report: Report,
}

/// What a search has done so far.
#[derive(Default)]
pub struct Report {
    /// The messages that were looked at.
    pub scanned: u64,
    /// About how many that will be in the end.
    pub total: u64,
    /// Those that met the conditions. One that went out before it could be removed or moved does not count.
    pub matched: u64,
    /// The unacked messages that were asked for and cannot be seen.
    pub unacked_unseen: u64,
    /// Copies of the first matches.
    pub found: Vec<Found>,
    /// The sum of their bodies.
    pub found_bytes: u64,
    /// At the end: how many matches have each value of a field, the most common first.
    pub counts: Vec<(Option<Value>, u64)>,
    /// The matches whose values were too many or too long to be counted apart.
    pub counts_other: u64,
    /// The matches that have left, or in a dry run would.
    pub taken: u64,
    /// Those of them that their next queue has dropped as duplicates.
    pub duplicates: u64,
    /// The matches that could not be redriven, by why not.
    pub stayed: BTreeMap<String, u64>,
}

/// A copy of a message that matched.
pub struct Found {
    /// The message.
    pub entry: Entry,
    /// What it was doing.
    pub state: MessageState,
    /// The consumer that had it. A message that was fetched is unacked, and has none.
    pub holder: Option<Arc<Subscriber>>,
    /// The tag of that consumer, which is all that a remote handle learns of it.
    pub consumer_tag: Option<Arc<str>>,
}

impl Vhost {
    /// The queue in which a delaying exchange holds its messages.
    pub fn holding_queue(&self, exchange: &Exchange) -> Result<Arc<Queue>, Error> {
        let text =
            || format!("{} holds no messages, as it does not delay", self.title("exchange", &exchange.name));
        exchange.holding.clone().ok_or_else(|| Error::invalid(text()))
    }
}

impl Search {
    /// Starts a search of `queue`. In a dry run it only counts.
    pub async fn start(
        (vhost, queue): (&Arc<Vhost>, &Arc<Queue>),
        conditions: Conditions,
        purpose: Purpose,
        is_dry_run: bool,
    ) -> Result<Search, Error> {
        let event = match &purpose {
            Purpose::Find { .. } => None,
            _ if conditions.states.contains(&MessageState::Unacked) => {
                return Err(Error::invalid("an unacked message is with its consumer, and can only be found"));
            }
            Purpose::Remove if queue.rules().forwards => Some(Event::new("exchange.messages.removed")),
            Purpose::Remove => Some(Event::new("queue.messages.removed")),
            Purpose::Redrive(None) => Some(Event::new("queue.messages.redriven")),
            Purpose::Redrive(Some(to)) => Some(Event::new("queue.messages.redriven").with("to", &*to.name)),
        };
        let event = event.filter(|_| !is_dry_run).map(|event| event.named(&queue.name));
        let scan = queue.scan(conditions, event.is_some()).await?;
        let report = Report { total: scan.total, unacked_unseen: scan.unacked_unseen, ..Report::default() };
        let (vhost, queue) = (Arc::clone(vhost), Arc::clone(queue));
        Ok(Search {
            vhost,
            queue,
            scan,
            purpose,
            event,
            counts: AHashMap::new(),
            max_found_bytes: MAX_FOUND_BYTES,
            is_taking: false,
            report,
        })
    }

    /// Has a find keep no more messages once their bodies add up to `bytes`.
    pub fn copy_at_most(&mut self, bytes: u64) {
        self.max_found_bytes = bytes;
    }

    /// What it has done so far.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Does a slice of the work. Returns false once there is none left.
    pub async fn step(&mut self) -> Result<bool, Error> {
        let Some(matches) = self.scan.next().await.map_err(|cause| self.cut_short(&cause))? else {
            return Ok(false);
        };
        self.report.scanned = self.scan.scanned;
        if !matches.is_empty() {
            self.is_taking = true;
            let handled = self.handle(matches).await;
            self.is_taking = false;
            handled.map_err(|cause| self.cut_short(&cause))?;
        }
        Ok(true)
    }

    /// Like [`finish`](Search::finish), but after each slice it calls `look`, and lets its thread's other tasks run.
    pub async fn run(mut self, mut look: impl FnMut(&Report)) -> Result<Report, Error> {
        while self.step().await? {
            look(&self.report);
            let mut has_yielded = false;
            poll_fn(|context| {
                if std::mem::replace(&mut has_yielded, true) {
                    return Poll::Ready(());
                }
                context.waker().wake_by_ref();
                Poll::Pending
            })
            .await;
        }
        self.finish().await
    }

    /// Does the rest of the work, and returns once its changes are on disk.
    pub async fn finish(mut self) -> Result<Report, Error> {
        while self.step().await? {}
        if self.event.is_some() {
            self.queue.sync_if_durable().await?;
            self.record_event();
        }
        let mut counts: Vec<_> = self.counts.drain().collect();
        counts.sort_unstable_by(|one, other| other.1.1.cmp(&one.1.1).then_with(|| one.0.cmp(&other.0)));
        self.report.counts = counts.into_iter().map(|(_, count)| count).collect();
        Ok(std::mem::take(&mut self.report))
    }

    fn cut_short(&self, cause: &Error) -> Error {
        match self.event.as_ref().map_or(0, |_| self.report.taken) {
            0 => cause.clone(),
            taken => {
                Error::new(cause.kind(), format!("{cause}; {taken} messages had left the queue by then"))
            }
        }
    }

    fn record_event(&mut self) {
        if let Some(event) = self.event.take() {
            self.vhost.record(event.with("messages", self.report.taken.cast_signed()));
        }
    }

    async fn handle(&mut self, matches: Vec<Listed>) -> Result<(), Error> {
        let taken = match &self.purpose {
            Purpose::Find { .. } => {
                matches.into_iter().for_each(|listed| self.note_found(listed));
                return Ok(());
            }
            Purpose::Remove if self.event.is_none() => matches.len() as u64,
            Purpose::Remove => self.scan.remove(matches).await?,
            Purpose::Redrive(to) => self.redrive(matches, to.clone()).await?,
        };
        self.report.matched += taken;
        self.report.taken += taken;
        Ok(())
    }

    fn note_found(&mut self, mut listed: Listed) {
        let (Purpose::Find { limit, count_by }, report) = (&self.purpose, &mut self.report) else { return };
        report.matched += 1;
        if let Some(field) = count_by {
            let (value, mut canonical) = (field.of(&listed.entry.message, &self.queue.name), Vec::new());
            value.iter().for_each(|value| value.encode_canonical(&mut canonical));
            let fits = self.counts.len() < MAX_COUNTED_VALUES && canonical.len() <= MAX_COUNTED_VALUE_BYTES;
            match self.counts.get_mut(&canonical) {
                Some((_, count)) => *count += 1,
                None if fits => _ = self.counts.insert(canonical, (value, 1)),
                None => report.counts_other += 1,
            }
        }
        if report.found.len() < *limit && report.found_bytes < self.max_found_bytes {
            let holder =
                self.scan.holder_of(&listed).filter(|_| listed.state == MessageState::Unacked).cloned();
            listed.entry.message = listed.entry.message.without_bcc();
            report.found_bytes += listed.entry.message.weight() as u64;
            let consumer_tag = holder.as_ref().map(|holder| Arc::clone(&holder.spec.tag));
            report.found.push(Found { entry: listed.entry, state: listed.state, holder, consumer_tag });
        }
    }

    /// Returns how many were moved.
    async fn redrive(&mut self, matches: Vec<Listed>, to: Option<Arc<Queue>>) -> Result<u64, Error> {
        let mut by_queue: BTreeMap<Arc<Queue>, Vec<Listed>> = BTreeMap::new();
        for listed in matches {
            match to.clone().map_or_else(|| self.home_of(&listed.entry.message), Ok) {
                Ok(queue) => by_queue.entry(queue).or_default().push(listed),
                Err(reason) => self.note_stayed(reason),
            }
        }
        if self.event.is_none() {
            return Ok(by_queue.values().map(|matches| matches.len() as u64).sum());
        }
        let (mut all, mut room) = (Vec::new(), Vec::new());
        for (to, matches) in by_queue {
            let fitting = self.reserve(&to, matches, &mut room).await;
            all.extend(fitting.into_iter().map(|listed| {
                let message = redriven(&listed.entry.message, &self.queue.name);
                (listed, Move { to: Arc::clone(&to), message })
            }));
        }
        all.sort_unstable_by_key(|(listed, _)| listed.entry.seq);
        let (matches, moves) = all.into_iter().unzip();
        let (moved, duplicates) = self.scan.redrive(matches, moves, room).await?;
        self.report.duplicates += duplicates;
        self.vhost.services.keep_pace().await;
        Ok(moved)
    }

    /// The queue that `message` last died in, or why there is none.
    fn home_of(&self, message: &Message) -> Result<Arc<Queue>, String> {
        let name = Field::DeathQueue.of(message, &self.queue.name);
        let name =
            name.as_ref().and_then(Value::as_str).ok_or("it is no dead letter, and no queue was named")?;
        let home = self.vhost.find_queue(name).ok().filter(|declared| !declared.is_hidden());
        home.map(|declared| Arc::clone(&declared.queue))
            .ok_or_else(|| format!("queue '{name:.255}' does not exist"))
    }

    /// Has `to` promise room for as many of `matches` as it can, and returns those.
    async fn reserve(
        &mut self,
        to: &Arc<Queue>,
        matches: Vec<Listed>,
        room: &mut Vec<Reservation>,
    ) -> Vec<Listed> {
        let room_for = |all: &[Listed]| {
            let body_bytes = all.iter().map(|listed| listed.entry.body_bytes()).sum();
            to.reserve(Tally { count: all.len() as u64, body_bytes, resident: 0 })
        };
        if let Ok(Some(all)) = room_for(&matches).await {
            room.push(all);
            return matches;
        }
        let mut fitting = Vec::new();
        for listed in matches {
            match room_for(std::slice::from_ref(&listed)).await {
                Ok(Some(one)) => {
                    room.push(one);
                    fitting.push(listed);
                }
                Ok(None) => self.note_stayed(format!("queue '{}' is full", to.name)),
                Err(stopped) => self.note_stayed(stopped.to_string()),
            }
        }
        fitting
    }

    fn note_stayed(&mut self, reason: String) {
        let stayed = &mut self.report.stayed;
        let is_apart = stayed.len() < MAX_REASONS || stayed.contains_key(&reason);
        *stayed.entry(if is_apart { reason } else { "further reasons".into() }).or_default() += 1;
        self.report.matched += 1;
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        if self.report.taken > 0 || self.is_taking {
            self.record_event();
        }
    }
}

/// A message of the queue called `from` as its next queue is to get it: with the same routing key, and no count of deliveries.
fn redriven(message: &Message, from: &str) -> Message {
    // A message that has not joined its queue may still have its `BCC`.
    let message = match message.header_bytes().find(DELIVERY_COUNT_HEADER) {
        Some(_) => message.with_headers(&[DELIVERY_COUNT_HEADER, BCC], &Table::new()),
        None => message.without_bcc(),
    };
    match message.head() {
        head @ Head { key: None, .. } => message.with_head(Head { key: Some(from.as_bytes()), ..head }),
        _ => message,
    }
}
