//! Going through all the messages of a queue, at any depth, and taking some out.
//!
//! A scan works in slices, and reads and compares outside the turn. It covers the messages that were there at its start. One that
//! changes its state meanwhile may be missed, but none is seen twice.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_channel::oneshot;

use super::group::{Group, Participant};
use super::hold::Hold;
use super::publish::Reservation;
use super::queue::Queue;
use super::subscriber::Subscriber;
use crate::error::{Error, ErrorKind};
use crate::message::Message;
use crate::queue::{Arrival, Conditions, Flag, Listed, MessageState, Survey};
use crate::sync::{Gate, Receipt};

/// The most messages that one hold of the turn copies from a band.
const WINDOW: usize = 1024;

/// A search of one queue that is under way.
pub struct Scan {
    queue: Arc<Queue>,
    conditions: Conditions,
    survey: Survey,
    started_us: u64,
    /// The sequence numbers that are left: for each span its first, and the one after its last.
    spans: VecDeque<(u64, u64)>,
    /// The messages in memory at the start of the first span.
    window: Option<Window>,
    /// By the number that a [`Listed`] has. `None` stands for those who fetch.
    holders: Vec<Option<Arc<Subscriber>>>,
    /// How many messages it has looked at, and about how many it will have at the end.
    pub scanned: u64,
    /// See `scanned`.
    pub total: u64,
    /// How many unacked messages it was asked for and cannot see, as the queue does not track them.
    pub unacked_unseen: u64,
    permit: Option<Permit>,
}

struct Window {
    warm: VecDeque<Listed>,
    end: u64,
    /// Whether the store may have further messages below `end`.
    has_stored: bool,
}

/// The right to take messages out of a queue, which one scan has at a time.
struct Permit(Arc<Queue>);

/// Where [`Scan::redrive`] sends one message.
pub struct Move {
    /// The queue that it goes to.
    pub to: Arc<Queue>,
    /// The message as that is to get it.
    pub message: Message,
}

impl Queue {
    /// Starts a scan. One that `extracts` first waits for any other such to end.
    pub async fn scan(self: &Arc<Queue>, conditions: Conditions, extracts: bool) -> Result<Scan, Error> {
        self.check_not_stream("a search")?;
        let permit = if extracts { Some(self.permit().await?) } else { None };
        let wants_unacked = conditions.states.contains(&MessageState::Unacked);
        let surveyed = self.ask_restored(Gate::Open, |hold| {
            let first_seq = hold.queue().services().first_seq;
            let (dispatcher, mut holders) = (hold.dispatcher(), Vec::new());
            let (survey, tracked) = dispatcher.survey(first_seq, &mut holders);
            Ok((survey, holders, tracked, dispatcher.stats(), dispatcher.step().now_us()))
        });
        let (mut survey, holders, tracked, stats, started_us) = surveyed.await?;
        let spans = survey.finish(|state| conditions.states.contains(&state));
        let count_of = |state: MessageState| match state {
            _ if !conditions.states.contains(&state) => 0,
            MessageState::Ready => stats.ready.count,
            MessageState::Delayed => stats.delayed,
            MessageState::Unacked => tracked,
        };
        Ok(Scan {
            total: MessageState::ALL.map(count_of).iter().sum(),
            unacked_unseen: if wants_unacked { stats.unacked.saturating_sub(tracked) } else { 0 },
            queue: Arc::clone(self),
            conditions,
            survey,
            started_us,
            spans,
            window: None,
            holders,
            scanned: 0,
            permit,
        })
    }

    async fn permit(self: &Arc<Queue>) -> Result<Permit, Error> {
        let (sender, permit) = oneshot::channel();
        let queue = Arc::clone(self);
        let grant = move || drop(sender.send(Permit(queue)));
        self.tell(Gate::Open, |hold| match hold.extractors() {
            Some(waiting) => waiting.push_back(Box::new(grant)),
            None => {
                *hold.extractors() = Some(VecDeque::new());
                hold.deferred().call(grant);
            }
        });
        permit.await.map_err(|_| self.why_unanswered())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.tell(Gate::Open, |hold| {
            match hold.extractors().as_mut().and_then(|waiting| waiting.pop_front()) {
                Some(next) => hold.deferred().call(next),
                None => *hold.extractors() = None,
            }
        });
    }
}

impl Scan {
    /// The messages of the next slice that meet the conditions, in order. `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<Listed>>, Error> {
        let Some(&(first, span_end)) = self.spans.front() else { return Ok(None) };
        let mut window = match self.window.take() {
            Some(window) => window,
            None => self.open_window(first, span_end).await?,
        };
        let page = if window.has_stored {
            self.queue.read(first, window.end - 1).await?
        } else {
            Default::default()
        };
        let end = page.next.unwrap_or(window.end).min(window.end);
        let mut all: Vec<Listed> =
            window.warm.drain(..window.warm.partition_point(|it| it.entry.seq < end)).collect();
        all.extend(page.entries.into_iter().filter_map(|stored| self.survey.identify(stored)));
        // Of a message that is both in memory and in the store, the first copy says more.
        all.sort_by_key(|listed| listed.entry.seq);
        all.dedup_by_key(|listed| listed.entry.seq);
        self.window = Some(window).filter(|window| end < window.end);
        self.spans[0].0 = end;
        self.spans.pop_front_if(|(first, end)| first >= end);

        all.retain(|listed| self.conditions.states.contains(&listed.state));
        self.scanned += all.len() as u64;
        all.retain(|it| {
            self.is_old_enough(it.entry.seq)
                && self.conditions.match_content(&it.entry.message, &self.queue.name)
        });
        Ok(Some(all))
    }

    async fn open_window(&mut self, first: u64, mut end: u64) -> Result<Window, Error> {
        let unseen = self.survey.stragglers_from(first)..end;
        let copied = self.queue.ask(Gate::Open, move |hold| {
            let backlog = hold.dispatcher().backlog();
            Ok((
                backlog.window(first, &mut end, WINDOW),
                backlog.stragglers(unseen),
                end,
                backlog.has_scope(),
            ))
        });
        let (mut in_band, stragglers, mut end, has_stored) = copied.await?;
        self.survey.add_stragglers(first, stragglers);
        let mut warm = self.survey.take_window(first, &mut end, WINDOW);
        in_band.retain(|listed| listed.entry.seq < end);
        warm.append(&mut in_band);
        warm.sort_by_key(|listed| listed.entry.seq);
        Ok(Window { warm: warm.into(), end, has_stored })
    }

    fn is_old_enough(&self, seq: u64) -> bool {
        self.conditions.older_than_ms.is_none_or(|age_ms| {
            let came_us = self.survey.ages.time_of(seq).unwrap_or(self.started_us);
            self.started_us.saturating_sub(came_us) >= age_ms.saturating_mul(1000)
        })
    }

    /// The consumer that has an unacked message. `None` if it was fetched.
    pub fn holder_of(&self, listed: &Listed) -> Option<&Arc<Subscriber>> {
        self.holders.get(listed.holder as usize)?.as_ref()
    }

    /// Drops those of `matches` that are still ready or delayed, and returns how many that was.
    /// The caller must wait for the store before it reports that.
    pub async fn remove(&self, matches: Vec<Listed>) -> Result<u64, Error> {
        let purges = self.purges_for_extraction();
        let removed = self.queue.ask(Gate::Shut, move |hold| {
            let count = extract(hold, &matches, purges).into_iter().filter(|was_there| *was_there).count();
            hold.deferred().drop_later(matches);
            Ok(count as u64)
        });
        removed.await
    }

    /// Moves those of `matches` that are still ready or delayed, as one group, into the `room` that their
    /// queues have promised. Returns how many there were, and how many of those their queues dropped as duplicates.
    pub async fn redrive(
        &self,
        matches: Vec<Listed>,
        moves: Vec<Move>,
        room: Vec<Reservation>,
    ) -> Result<(u64, u64), Error> {
        let (purges, receipt) = (self.purges_for_extraction(), Receipt::default());
        let participant = Group::new(self.queue.services(), Some(receipt.share())).participant();
        let moved = self.queue.ask(Gate::Shut, move |hold| {
            let mut count = 0;
            hold.maybe_in_group(Some(participant), |hold, participant| {
                let was_there = extract(hold, &matches, purges);
                let moved: Vec<(&Listed, &Move)> = matches
                    .iter()
                    .zip(&moves)
                    .zip(was_there)
                    .filter_map(|(it, was_there)| was_there.then_some(it))
                    .collect();
                count = moved.len() as u64;
                participant.into_iter().for_each(|participant| send(hold, &moved, participant));
            });
            hold.deferred().drop_later((matches, moves, room));
            Ok(count)
        });
        let (count, verdict) = (moved.await?, receipt.verdict().await);
        if verdict.failed {
            let text = format!(
                "{count} messages from {} could not be written to their queues; each persistent one is in one of the two after a restart",
                self.queue
            );
            return Err(Error::new(ErrorKind::Io, text));
        }
        Ok((count, verdict.duplicates.len() as u64))
    }

    fn purges_for_extraction(&self) -> u64 {
        assert!(self.permit.is_some(), "the scan was not started as one that extracts");
        self.survey.purges
    }
}

/// After a purge, none of the messages that a scan covers is ready or delayed, unless it has been out since.
fn extract(hold: &mut Hold<'_>, matches: &[Listed], purges: u64) -> Vec<bool> {
    hold.dispatcher().edit(|backlog, step, _| {
        if backlog.purges() == purges { backlog.extract(matches, step) } else { Vec::new() }
    })
}

/// Leaves messages that were extracted in the inboxes of their next queues, in order.
fn send(hold: &mut Hold<'_>, moved: &[(&Listed, &Move)], participant: &Participant) {
    let route = |(listed, to): &(&Listed, &Move)| (to.to.id, listed.entry.is(Flag::Forwarded));
    let mut by_queue: Vec<(u32, &(&Listed, &Move))> = (0..).zip(moved).collect();
    by_queue.sort_by_key(|(_, it)| route(it).0);
    for run in by_queue.chunk_by(|(_, one), (_, next)| route(one) == route(next)) {
        let (_, first) = run[0];
        let arrival = Arrival { is_reserved: true, is_forwarded: route(first).1, ..Arrival::default() };
        let messages = run.iter().map(|(index, (_, it))| (*index, it.message.clone())).collect();
        hold.leave_in(&first.1.to, messages, arrival, participant.another());
    }
    let (queue, seqs): (_, Vec<u64>) =
        (Arc::clone(hold.queue()), moved.iter().map(|(it, _)| it.entry.seq).collect());
    participant.watch(move |has_committed| {
        if has_committed {
            queue.tell(Gate::Shut, move |hold| {
                hold.dispatcher().edit(|backlog, _, _| backlog.extraction_committed(&seqs))
            });
        }
    });
}
