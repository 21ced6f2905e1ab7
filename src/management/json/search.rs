//! The answers to a find, a remove and a redrive.

use serde_json::Value as Json;

use super::queues::FetchedMessage;

objects! {
    /// The answer to a find.
    pub struct Found {
        pub matched: u64,
        pub scanned: u64,
        /// Unacked messages that were asked for, and that the queue keeps no list of.
        pub unacked_unseen: u64,
        /// With `count_by`: the most common value first.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub counts: Option<Vec<ValueCount>>,
        /// With `count_by`: the matches whose values were too many or too long to be counted apart.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub counts_other: Option<u64>,
        /// Must stay the last field: the server writes it in pieces after the others.
        pub messages: Vec<FetchedMessage>,
    }

    /// How many matches have one value in a field. `null` stands for those without the field.
    pub struct ValueCount {
        pub value: Json,
        pub count: u64,
    }

    /// The answer to a remove.
    pub struct Removed {
        pub matched: u64,
        pub scanned: u64,
    }

    /// The answer to a redrive.
    pub struct Redriven {
        /// Those that moved, and those that stayed.
        pub matched: u64,
        pub scanned: u64,
        pub moved: u64,
        /// Those of `moved` that their new queue dropped as duplicates.
        pub duplicates: u64,
        pub stayed: Vec<Stayed>,
    }

    /// Messages that could not be redriven.
    pub struct Stayed {
        pub reason: String,
        pub count: u64,
    }

    /// A line that comes before the answer, if the request asks for them.
    pub struct ProgressLine {
        pub progress: Option<Progress>,
    }

    /// How far a search has come.
    pub struct Progress {
        pub scanned: u64,
        /// About how many messages it will have scanned at its end.
        pub total: u64,
        pub matched: u64,
    }
}
