//! One stream: takes appends, serves its readers, and applies its retention.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};

use super::backing::{self, InMemory};
use super::groups::{Groups, MAX_GROUPS};
use super::reader::{Page, Reader, Wait};
use super::reading::{Reading, Start};
use super::retention::Cut;
use crate::dispatch::{
    ConsumerSpec, ConsumerState, Outlets, Peek, Queue, Services, SharedLog, Stats, StreamStats, SubscriberId,
};
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Entry, Flag, NEVER, Outcome, Retention, Step};
use crate::store::{Bounds, Condition, Mark, Op, StreamQuery};

/// The least time between two trims of a stored stream, each of which takes a seek.
const TRIM_INTERVAL_MS: u64 = 100;
/// The wait before the store is asked again, after a read has failed or has found nothing that is safe yet.
const RETRY_MS: u64 = 100;
/// The pages of one stream's readers take about this part of the memory limit at most. So does what a stream in
/// memory keeps for them past its size.
const MEMORY_SHARE: u64 = 16;

struct Stream {
    queue: Weak<Queue>,
    scope: u64,
    services: Arc<Services>,
    /// `None` if the store has the messages.
    in_memory: Option<InMemory>,
    bounds: Bounds,
    /// For each group that has yet to commit: how many messages it appends, and their size.
    uncommitted: BTreeMap<NonZeroU64, (u64, u64)>,
    /// By the index of their consumers.
    readers: BTreeMap<u32, Reader>,
    /// The readers that the next pump serves, and those that wait for an append.
    due: VecDeque<u32>,
    at_end: Vec<u32>,
    /// The reads that the store has yet to answer, by their first offset, each with the readers that wait for it.
    reads: BTreeMap<u64, Vec<u32>>,
    /// The readers that have to seek, and how many seeks for readers the store has yet to answer.
    unplaced: Vec<SubscriberId>,
    seek_count: usize,
    /// When the readers whose queries have failed try again.
    retry_us: u64,
    groups: Groups,
    /// When retention may next seek. Never, while it does.
    next_trim_us: u64,
    skipped: u64,
    /// Whether it has asked to be told once memory is short.
    awaits_eviction: bool,
}

/// Makes an empty stream of `queue`, which nobody has used yet.
pub fn make(queue: &Arc<Queue>) {
    let services = Arc::clone(queue.services());
    let (uncommitted, readers, due, at_end, reads, unplaced) = Default::default();
    queue.keep_log(Box::new(Stream {
        queue: Arc::downgrade(queue),
        scope: queue.id,
        in_memory: services.store.is_none().then(|| InMemory::new(&services.meter)),
        bounds: Bounds::default(),
        uncommitted,
        readers,
        due,
        at_end,
        reads,
        unplaced,
        seek_count: 0,
        retry_us: NEVER,
        groups: Groups::new(services.store.is_some().then_some(queue.id), &services.meter),
        next_trim_us: 0,
        skipped: 0,
        awaits_eviction: false,
        services,
    }));
}

/// Gives a stream that was just [made](make) what the store has of it: its bounds, and the entries of its scope.
pub fn restore(queue: &Arc<Queue>, bounds: Bounds, entries: Vec<(Vec<u8>, Vec<u8>)>) {
    queue.tell_log(move |stream: &mut Stream, _| {
        stream.bounds = bounds;
        entries.iter().for_each(|(key, value)| stream.groups.restore(key, value, bounds.end.offset));
        Ok(())
    });
}

/// Forgets the place of a group that has no consumer, and returns once that is on disk.
pub async fn delete_group(queue: &Arc<Queue>, name: &str) -> Result<(), Error> {
    let group = name.to_owned();
    match queue.ask_log(move |stream: &mut Stream, step| stream.groups.delete(&group, step)).await? {
        Some(true) => queue.services().sync().await,
        Some(false) => Err(Error::new(ErrorKind::Conflict, format!("group '{name}' of {queue} is in use"))),
        None => Err(Error::new(ErrorKind::NotFound, format!("{queue} has no group '{name}'"))),
    }
}

fn reading_of(spec: &ConsumerSpec) -> Arc<Reading> {
    spec.reading.clone().and_then(|any| any.downcast().ok()).unwrap_or_default()
}

impl SharedLog for Stream {
    fn append(&mut self, messages: &mut dyn Iterator<Item = Message>, arrival: Arrival, step: &mut Step) {
        let (time_us, mut end) = (self.services.clock.wall_us(), self.bounds.end);
        for mut message in messages {
            if arrival.is_forwarded {
                let stripped = message.without_bcc();
                step.drop_later(std::mem::replace(&mut message, stripped));
            }
            let before = end;
            end = end.after(time_us, Mark::size_of(&message));
            match &mut self.in_memory {
                Some(memory) => {
                    memory.append(Mark { time_us: end.time_us, ..before }, &message);
                    step.drop_later(message);
                }
                None => step.ops.push(Op::Append { scope: self.scope, time_us, message }),
            }
        }
        // In a group the appends go with the commit record, and the publisher waits for that.
        step.needs_sync = self.in_memory.is_none() && step.group.is_none() && end != self.bounds.end;
        let added = (end.offset - self.bounds.end.offset, end.bytes - self.bounds.end.bytes);
        match step.group.filter(|_| self.in_memory.is_none()) {
            Some(group) => {
                let (count, bytes) = self.uncommitted.entry(group).or_default();
                (*count, *bytes) = (*count + added.0, *bytes + added.1);
            }
            None => self.extend(added, end.time_us),
        }
    }

    fn check(&self, spec: &ConsumerSpec) -> Result<(), (ErrorKind, String)> {
        match &reading_of(spec).group {
            Some(name) if !self.groups.has_room_for(name) => {
                Err((ErrorKind::ResourceLimit, format!("has {MAX_GROUPS} groups, which is the limit")))
            }
            _ => Ok(()),
        }
    }

    fn join(&mut self, id: SubscriberId, spec: &ConsumerSpec) {
        let reading = reading_of(spec);
        let is_active = reading.group.as_ref().is_none_or(|name| self.groups.join(name, id));
        self.readers.insert(id.index, Reader::new(id, reading));
        if is_active {
            self.activate(id);
        }
    }

    fn leave(&mut self, id: SubscriberId) {
        let Some(reader) = self.readers.remove(&id.index) else { return };
        if let Some(next) = reader.reading.group.as_ref().and_then(|name| self.groups.leave(name, id)) {
            self.activate(next);
        }
        // Readers that come and go would otherwise pile up there while nothing is published.
        if self.at_end.len() > 2 * self.readers.len() {
            self.wake_at_end();
        }
    }

    fn resume(&mut self, index: u32) {
        if self.readers.get_mut(&index).is_some_and(|reader| !std::mem::replace(&mut reader.is_due, true)) {
            self.due.push_back(index);
        }
    }

    fn settle(&mut self, id: SubscriberId, offset: u64, outcome: Outcome, step: &Step) {
        self.groups.settle(id, offset, outcome, step);
    }

    fn pump(&mut self, outlets: &mut Outlets<'_>) {
        if self.retry_us != NEVER && outlets.step.has_come(self.retry_us) {
            self.retry_us = NEVER;
            self.wake_at_end();
        }
        if self.retry_us == NEVER {
            std::mem::take(&mut self.unplaced).into_iter().for_each(|id| self.seek_start(id, outlets));
        }
        while outlets.step.budget > 0
            && let Some(index) = self.due.pop_front()
        {
            outlets.step.budget -= 1;
            self.serve(index, outlets);
        }
        self.groups.save(outlets.step);
        if let Some(retention) = outlets.rules().stream.filter(Retention::is_limited) {
            self.retain(retention, outlets);
        }
    }

    fn is_busy(&self) -> bool {
        !(self.due.is_empty() && self.reads.is_empty() && self.seek_count == 0)
    }

    fn is_busy_for(&self, index: u32) -> bool {
        self.readers.get(&index).is_some_and(|reader| {
            let is_asking = matches!(reader.wait, Wait::Page(_) | Wait::Seek) && self.retry_us == NEVER;
            reader.is_due || is_asking && reader.front().is_none()
        })
    }

    fn awaits(&self, group: NonZeroU64) -> bool {
        self.uncommitted.contains_key(&group) || self.groups.awaits(group)
    }

    fn close_group(&mut self, group: NonZeroU64, has_committed: bool) {
        let added = self.uncommitted.remove(&group).unwrap_or_default();
        if has_committed {
            self.extend(added, 0);
            self.groups.note_committed(group);
        }
    }

    fn evict(&mut self) {
        self.awaits_eviction = false;
        self.readers.values_mut().for_each(Reader::evict);
    }

    fn end(&mut self, step: &mut Step) {
        self.groups.save_now(step);
    }

    fn count(&self) -> u64 {
        self.bounds.end.offset.saturating_sub(self.bounds.start.offset)
    }

    fn report(&self, stats: &mut Stats) {
        let Bounds { start, end } = self.bounds;
        (stats.ready.count, stats.ready.body_bytes) = (self.count(), end.bytes.saturating_sub(start.bytes));
        // A delivery takes nothing out of a stream, so it must not count a second time.
        (stats.unacked, stats.unacked_bytes) = (0, 0);
        stats.resident_bytes += self
            .in_memory
            .as_ref()
            .map_or_else(|| self.readers.values().map(Reader::memory_bytes).sum(), InMemory::memory_bytes);
        for consumer in &mut stats.consumers {
            let Some(reader) = self.readers.get(&consumer.subscriber.id().index) else { continue };
            consumer.lag = reader.offset().map(|offset| end.offset.saturating_sub(offset.max(start.offset)));
            if reader.wait == Wait::Turn {
                consumer.state = ConsumerState::Standby;
            }
        }
        stats.stream = Some(Box::new(StreamStats {
            first_offset: start.offset,
            next_offset: end.offset.max(start.offset),
            skipped: self.skipped,
            groups: self.groups.stats(self.bounds),
        }));
    }

    fn peek(&self, skip: u64, limit: usize) -> Peek {
        let first = self.bounds.start.offset.saturating_add(skip);
        match &self.in_memory {
            Some(memory) => Box::pin(std::future::ready(Ok(memory.peek(first, limit)))),
            None => Box::pin(backing::peek(Arc::clone(&self.services), self.scope, first, limit)),
        }
    }
}

/// Serving readers.
impl Stream {
    /// Moves the end past `count` messages of `bytes`, which the store has been handed or is about to be.
    fn extend(&mut self, (count, bytes): (u64, u64), time_us: u64) {
        let end = self.bounds.end;
        self.bounds.end =
            Mark { offset: end.offset + count, time_us: end.time_us.max(time_us), bytes: end.bytes + bytes };
        // Until a retry is due, the store would only give the same answer again.
        if count > 0 && self.retry_us == NEVER {
            self.wake_at_end();
        }
    }

    fn wake_at_end(&mut self) {
        while let Some(index) = self.at_end.pop() {
            if let Some(reader) = self.readers.get_mut(&index).filter(|reader| reader.wait == Wait::Append) {
                reader.wait = Wait::Nothing;
                self.resume(index);
            }
        }
    }

    /// Starts a reader at its group's place, or else where it has asked to.
    fn activate(&mut self, id: SubscriberId) {
        let Some(reader) = self.readers.get_mut(&id.index) else { return };
        let Bounds { start, end } = self.bounds;
        let place = reader.reading.group.as_ref().and_then(|name| self.groups.take_over(name, id));
        let offset = match reader.reading.start {
            Start::First => 0,
            Start::Last => end.offset.saturating_sub(1),
            Start::Next => end.offset,
            Start::Offset(offset) => offset,
            Start::Time(_) | Start::Ago(_) if place.is_none() => {
                reader.wait = Wait::Seek;
                return self.unplaced.push(id);
            }
            Start::Time(_) | Start::Ago(_) => 0,
        };
        self.start_reader(id, place.unwrap_or(offset.max(start.offset)));
    }

    fn start_reader(&mut self, id: SubscriberId, offset: u64) {
        let Some(reader) = self.readers.get_mut(&id.index).filter(|reader| reader.id == id) else { return };
        reader.start_at(offset);
        reader.reading.group.iter().for_each(|name| self.groups.note_offset(name, offset));
        self.resume(id.index);
    }

    fn seek_start(&mut self, id: SubscriberId, outlets: &mut Outlets<'_>) {
        let time_us = match self.readers.get(&id.index).filter(|it| it.id == id).map(|it| it.reading.start) {
            Some(Start::Time(time_us)) => time_us,
            Some(Start::Ago(age_us)) => self.services.clock.wall_us().saturating_sub(age_us),
            _ => return,
        };
        // What is published from now on is the reader's in any case, also if its time is still to come.
        let end = self.bounds.end;
        let is_reached = move |mark: Mark| mark.time_us >= time_us || mark.offset >= end.offset;
        if let Some(memory) = &self.in_memory {
            return self.start_reader(id, memory.seek(is_reached).unwrap_or(end).offset);
        }
        self.seek_count += 1;
        self.seek(Box::new(is_reached), outlets, move |stream, found, step| {
            stream.seek_count -= 1;
            match stream.unless_passing(found, step)? {
                Some(mark) => stream.start_reader(id, mark.offset),
                None => stream.unplaced.push(id),
            }
            Ok(())
        });
    }

    /// Sends a reader what it has room for, and asks for its next page.
    fn serve(&mut self, index: u32, outlets: &mut Outlets<'_>) {
        let Some(reader) = self.readers.get_mut(&index) else { return };
        reader.is_due = false;
        let reading = Arc::clone(&reader.reading);
        let mut group = reading.group.as_ref().and_then(|name| self.groups.get_mut(name));
        while outlets.step.budget > 0
            && let Some(stored) = reader.front()
        {
            if reading.filter.as_ref().is_none_or(|filter| filter.takes(&stored.message)) {
                let is_tracked = group.is_some();
                let entry = || {
                    let mut entry = Entry::plain(stored.seq, stored.message.clone());
                    entry.mark(Flag::Tracked, is_tracked);
                    entry
                };
                if !outlets.deliver(index, stored.message.body().len() as u64, entry) {
                    break;
                }
                group.iter_mut().for_each(|group| group.note_sent(stored.seq));
            }
            outlets.step.budget -= 1;
            reader.advance();
        }
        if let Some((name, offset)) = reading.group.as_ref().zip(reader.offset()) {
            self.groups.note_offset(name, offset);
        }
        if outlets.step.budget == 0 {
            return self.resume(index);
        }
        match reader.wanted_page(outlets.step.is_memory_short) {
            Some(first) if first < self.bounds.end.offset => self.read(index, first, outlets),
            Some(_) => {
                reader.wait = Wait::Append;
                self.at_end.push(index);
            }
            None => {}
        }
    }

    /// Gets a reader the page from `first` on. One read serves all who ask for the same page meanwhile.
    fn read(&mut self, index: u32, first: u64, outlets: &mut Outlets<'_>) {
        let share_bytes = self.services.meter.limit() / MEMORY_SHARE / self.readers.len() as u64;
        let Some(reader) = self.readers.get_mut(&index) else { return };
        // A larger page would save a stream in memory nothing.
        let is_small = outlets.step.is_memory_short || self.in_memory.is_some();
        let most_bytes = if is_small { 0 } else { share_bytes.try_into().unwrap_or(usize::MAX) };
        let max_bytes = reader.take_page_bytes(most_bytes);
        if let Some(memory) = &self.in_memory {
            let page = memory.read(first.max(self.bounds.start.offset), max_bytes, usize::MAX);
            self.skipped += reader.take_page(first, &Page::new(page, &self.services.meter));
            return self.resume(index);
        }
        reader.wait = Wait::Page(first);
        let waiting = self.reads.entry(first).or_default();
        waiting.push(index);
        if waiting.len() > 1 {
            return;
        }
        let (services, queue, range) =
            (Arc::clone(&self.services), self.queue.clone(), (self.scope, first, max_bytes));
        outlets.after_records(move || {
            backing::read(&services, range, move |page| {
                let Some(queue) = queue.upgrade() else { return };
                let page = page.map(|page| Page::new(page, &queue.services().meter));
                queue.tell_log(move |stream: &mut Stream, step| stream.take_page(first, page, step));
            });
        });
    }

    fn take_page(
        &mut self,
        first: u64,
        page: Result<Arc<Page>, Error>,
        step: &mut Step,
    ) -> Result<(), Error> {
        // The stream has this offset, so a page that gets no further shows that the store could not write it yet.
        let page = self.unless_passing(page, step)?.filter(|page| !page.is_empty() || page.first() > first);
        if page.is_none() {
            self.retry_us = self.retry_us.min(step.after_ms(RETRY_MS));
        }
        for index in self.reads.remove(&first).unwrap_or_default() {
            let Some(reader) = self.readers.get_mut(&index).filter(|it| it.wait == Wait::Page(first)) else {
                continue;
            };
            if let Some(page) = &page {
                self.skipped += reader.take_page(first, page);
                reader.wait = Wait::Nothing;
                self.resume(index);
            } else {
                reader.wait = Wait::Append;
                self.at_end.push(index);
            }
        }
        step.has_become_evictable |= !std::mem::replace(&mut self.awaits_eviction, true);
        Ok(())
    }
}

/// Retention, and the ways to the store.
impl Stream {
    fn retain(&mut self, mut retention: Retention, outlets: &mut Outlets<'_>) {
        let Bounds { start, end } = self.bounds;
        if start.offset >= end.offset || self.next_trim_us == NEVER {
            return;
        }
        if self.in_memory.is_some() {
            retention.grace_bytes = retention.grace_bytes.min(self.services.meter.limit() / MEMORY_SHARE);
        }
        let mut cut = Cut::new(&retention, self.bounds, || self.services.clock.wall_us());
        if !cut.keeps(start) {
            if !outlets.step.has_come(self.next_trim_us) {
                return;
            }
            cut = cut.sparing(self.readers.values().filter_map(Reader::offset).min().unwrap_or(u64::MAX));
        }
        if let Some(memory) = &mut self.in_memory {
            self.bounds.start = memory.seek(|mark| cut.keeps(mark)).unwrap_or(end);
            memory.trim(self.bounds.start.offset);
        } else if !cut.keeps(start) {
            self.next_trim_us = NEVER;
            return self.seek(Box::new(move |mark| cut.keeps(mark)), outlets, Stream::trim);
        }
        if let Some(left_us) = retention.max_age_us.and(cut.time_left_us(self.bounds.start)) {
            outlets.step.wake_us = outlets.step.now_us().saturating_add(left_us).min(outlets.step.wake_us);
        }
    }

    fn trim(&mut self, found: Result<Mark, Error>, step: &mut Step) -> Result<(), Error> {
        self.next_trim_us = step.after_ms(TRIM_INTERVAL_MS);
        if let Some(start) = self.unless_passing(found, step)? {
            if start.offset > self.bounds.start.offset {
                step.ops.push(Op::Trim { scope: self.scope, start });
            }
            self.bounds.start = start;
        }
        Ok(())
    }

    fn seek(
        &self,
        is_reached: Condition,
        outlets: &mut Outlets<'_>,
        then: impl FnOnce(&mut Stream, Result<Mark, Error>, &mut Step) -> Result<(), Error> + Send + 'static,
    ) {
        let (services, queue, scope) = (Arc::clone(&self.services), self.queue.clone(), self.scope);
        let reply = Box::new(move |found| {
            if let Some(queue) = queue.upgrade() {
                queue.tell_log(|stream, step| then(stream, found, step));
            }
        });
        outlets.after_records(move || {
            if let Some(store) = &services.store {
                store.query_stream(scope, StreamQuery::Seek { is_reached, reply });
            }
        });
    }

    /// `None` for a failure that may pass, as a lack of descriptors does. Any other stops the stream.
    fn unless_passing<T>(&mut self, answer: Result<T, Error>, step: &mut Step) -> Result<Option<T>, Error> {
        match answer {
            Err(error) if error.kind() == ErrorKind::Io => {
                self.retry_us = self.retry_us.min(step.after_ms(RETRY_MS));
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
