//! Commands that are too long for one hold, and are carried out a chunk at a time. Other commands wait for the last.

use super::chunks::{Chunks, IntoChunks};
use super::group::Participant;
use super::hold::{Hold, call_of};
use super::queue::Command;

/// A command that calls `apply` with each chunk of `items`, and with a part in `participant`'s group if there is one.
pub(super) fn in_slices<T: Send + 'static>(
    items: Chunks<T>,
    participant: Option<Participant>,
    apply: impl Fn(&mut Hold<'_>, Vec<T>, Option<Participant>) + Send + 'static,
) -> Command {
    call_of(|hold| hold.once_restored(|hold| apply_next(hold, items.into_chunks(), participant, apply)))
}

fn apply_next<T: Send + 'static>(
    hold: &mut Hold<'_>,
    mut chunks: IntoChunks<T>,
    participant: Option<Participant>,
    apply: impl Fn(&mut Hold<'_>, Vec<T>, Option<Participant>) + Send + 'static,
) {
    let chunk = chunks.next().unwrap_or_default();
    if chunks.len() == 0 {
        return apply(hold, chunk, participant);
    }
    apply(hold, chunk, participant.as_ref().map(Participant::another));
    hold.continue_with(|hold| apply_next(hold, chunks, participant, apply));
}
