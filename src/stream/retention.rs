//! Which messages a stream is to keep.

use crate::queue::Retention;
use crate::store::{Bounds, Mark};

/// What retention asks for at one moment. A stream keeps its messages from the first that this [keeps](Cut::keeps).
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    least_time_us: u64,
    /// Of [`Mark::bytes`], for a message that every reader has passed, and for any other.
    least_bytes: u64,
    least_unread_bytes: u64,
    /// The offset of the next message of the reader that is furthest behind.
    first_unread: u64,
    /// The newest message stays however large it is.
    newest: u64,
}

impl Cut {
    /// For a stream that has no reader. `wall_us` is asked only if there is a limit on age.
    pub(super) fn new(retention: &Retention, bounds: Bounds, wall_us: impl FnOnce() -> u64) -> Cut {
        let least_bytes =
            retention.max_bytes.map_or(0, |max_bytes| bounds.end.bytes.saturating_sub(max_bytes));
        Cut {
            least_time_us: retention.max_age_us.map_or(0, |age_us| (wall_us() + 1).saturating_sub(age_us)),
            least_bytes,
            least_unread_bytes: least_bytes.saturating_sub(retention.grace_bytes),
            first_unread: u64::MAX,
            newest: bounds.end.offset.saturating_sub(1),
        }
    }

    /// The same for a stream whose readers have yet to get the messages from `first_unread` on.
    pub(super) fn sparing(self, first_unread: u64) -> Cut {
        Cut { first_unread, ..self }
    }

    pub(super) fn keeps(&self, mark: Mark) -> bool {
        let least_bytes =
            if mark.offset >= self.first_unread { self.least_unread_bytes } else { self.least_bytes };
        mark.time_us >= self.least_time_us && (mark.bytes >= least_bytes || mark.offset >= self.newest)
    }

    /// How long it is until the message at `mark` is too old, if it is young enough now.
    pub(super) fn time_left_us(&self, mark: Mark) -> Option<u64> {
        mark.time_us.checked_sub(self.least_time_us).map(|left_us| left_us + 1)
    }
}
