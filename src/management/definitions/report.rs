//! Keeps the report of an import to a bounded size, and puts it in words and in the log.

use crate::management::json::ImportReport;

const MAX_SENTENCES: usize = 1000;
const MAX_SENTENCE_BYTES: usize = 1024;
const MAX_QUOTED: usize = 5;
const MAX_LOGGED: usize = 100;

/// Adds `sentence` to one of a report's lists, unless that is full.
pub(super) fn note(list: &mut Vec<String>, sentence: String) {
    if list.len() < MAX_SENTENCES {
        list.push(sentence[..sentence.floor_char_boundary(MAX_SENTENCE_BYTES)].into());
    } else if list.len() == MAX_SENTENCES {
        list.push(format!("there are more; only the first {MAX_SENTENCES} are listed"));
    }
}

/// The first few sentences of `lists`, as one.
pub(super) fn quote(lists: &[&[String]]) -> String {
    let sentences: Vec<&str> = lists.iter().copied().flatten().take(MAX_QUOTED).map(String::as_str).collect();
    sentences.join("; ")
}

pub(super) fn log(report: &ImportReport) {
    for what in report.widened.iter().take(MAX_LOGGED) {
        tracing::warn!(?what, "an import widened a user's rights");
    }
    for what in report.skipped.iter().take(MAX_LOGGED) {
        tracing::warn!(?what, "a definition was not honoured");
    }
    let ImportReport { imported, unchanged, skipped, .. } = report;
    tracing::info!(imported, unchanged, skipped = skipped.len(), "read definitions");
}
