//! What a move did, for people and as JSON.

use indicatif::HumanCount;
use serde::Serialize;

#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub(super) moved: u64,
    /// Messages that still wait at the source, if it could be asked.
    pub(super) left: Option<u64>,
    /// Those of `left` that wait out a delay or a retry.
    pub(super) delayed: u64,
    /// Messages that are still at the source, and may be at the target too.
    pub(super) maybe_in_both: u64,
    /// Messages with a deduplication key, sent to a target that would confirm and drop a duplicate.
    pub(super) maybe_duplicates: u64,
    /// Messages that were fetched and not moved, from a source that counts that as a failed attempt.
    pub(super) attempts_used: u64,
    pub(super) cc_headers_dropped: u64,
    pub(super) seconds: f64,
    pub(super) error: Option<String>,
}

impl Summary {
    /// A clause for each count that is not zero, other than `moved`.
    pub(super) fn remarks(&self) -> String {
        let remarks = [
            (self.left.unwrap_or(0), "left"),
            (self.delayed, "of those must first wait out a delay or a retry"),
            (self.maybe_in_both, "may be in both queues"),
            (self.maybe_duplicates, "had a deduplication key, and may have been dropped as duplicates"),
            (self.attempts_used, "went back, which counts against a delivery limit"),
            (self.cc_headers_dropped, "lost a CC header"),
        ];
        let present = remarks.into_iter().filter(|(count, _)| *count > 0);
        present.map(|(count, remark)| format!("; {} {remark}", HumanCount(count))).collect()
    }
}
