//! Taking publishes in a hold, and answering their publishers.

use super::{Hold, SLICE};
use crate::dispatch::dispatcher::Untaken;
use crate::dispatch::forward::Messages;
use crate::dispatch::group::Participant;
use crate::dispatch::queue::{QueuedPublish, State};
use crate::message::Message;
use crate::queue::{Arrival, Storage};
use crate::store::Op;
use crate::sync::Share;

impl Hold<'_> {
    /// Returns whether any message was refused. `share` gives a part in the publisher's receipt.
    #[inline(always)]
    pub(in crate::dispatch) fn publish(
        &mut self,
        messages: impl ExactSizeIterator<Item = (u32, Message)>,
        arrival: Arrival,
        share: impl FnOnce() -> Option<Share>,
    ) -> bool {
        if self.queue.ended().is_some() {
            self.turn_away(messages.collect(), share());
            return false;
        }
        let State { dispatcher, .. } = self.state;
        let untaken = dispatcher.publish(messages, arrival, self.queue.direct(), &mut self.after.deferred);
        let is_refused = !untaken.refused.is_empty();
        if (dispatcher.step().needs_sync || is_refused || !untaken.duplicates.is_empty())
            && let Some(share) = share()
        {
            untaken.refused.iter().for_each(|index| share.refuse(*index));
            self.confirm(share, &untaken);
        }
        is_refused
    }

    pub(super) fn confirm(&mut self, share: Share, untaken: &Untaken) {
        untaken.duplicates.iter().for_each(|index| share.note_duplicate(*index));
        if self.dispatcher().step().needs_sync && self.queue.storage == Storage::Durable {
            self.state.records.confirm_after_sync(share);
        } else {
            self.deferred().confirm(share);
        }
    }

    pub(super) fn publish_queued(&mut self, publish: QueuedPublish) {
        if self.dispatcher().backlog().holds_publishes() {
            return self.once_restored(|hold| hold.publish_queued(publish));
        }
        self.queue.unqueue(&publish);
        let QueuedPublish { messages, arrival, share, participant, .. } = publish;
        if participant.is_some() && arrival.may_wait {
            // A library's transaction mixes both kinds, and only an exchange gives a message a routing key.
            let unrouted = messages.iter().filter(|(_, message)| message.head().key.is_none()).count();
            self.dispatcher().edit(|_, _, totals| totals.published_directly += unrouted as u64);
        }
        if participant.is_some() {
            self.publish_in_slices(messages.into_iter(), arrival, participant);
        } else {
            self.publish(messages.into_iter(), arrival, || share.as_ref().map(Share::split));
        }
        share.into_iter().for_each(|share| self.deferred().confirm(share));
    }

    fn publish_in_slices(
        &mut self,
        mut messages: <Messages as IntoIterator>::IntoIter,
        arrival: Arrival,
        mut participant: Option<Participant>,
    ) {
        self.maybe_in_group(slice_part(&mut participant, messages.len()), |hold, participant| {
            hold.publish(messages.by_ref().take(SLICE), arrival, || participant?.share().map(Share::split));
        });
        if messages.len() > 0 {
            self.continue_with(move |hold| hold.publish_in_slices(messages, arrival, participant));
        }
    }

    /// A deleted queue drops messages as if it had been deleted a moment later. One that was deleted for
    /// being empty refuses them, as it would then have stayed. Any other end fails them.
    #[cold]
    fn turn_away(&mut self, messages: Vec<(u32, Message)>, share: Option<Share>) {
        match share {
            Some(share) if self.queue.is_deleted() => {
                for (index, _) in &messages {
                    share.note_deleted(*index);
                    if self.state.was_deleted_as_empty {
                        share.refuse(*index);
                    }
                }
                if self.queue.storage == Storage::Durable {
                    // Until the delete is on disk, a crash would bring the queue back without these messages.
                    self.dispatcher().step().ops.push(Op::Barrier);
                    self.state.records.confirm_after_sync(share);
                } else {
                    self.deferred().confirm(share);
                }
            }
            failed => self.deferred().drop_later(failed),
        }
        self.deferred().drop_later(messages);
    }
}

/// The part in a group for the next slice of a command that has `count` messages left.
fn slice_part(participant: &mut Option<Participant>, count: usize) -> Option<Participant> {
    if count > SLICE { participant.as_ref().map(Participant::another) } else { participant.take() }
}
