//! What a change has done or would do, and what a user may do.

objects! {
    /// A user's rights to one name.
    pub struct Rights {
        pub configure: bool,
        pub write: bool,
        pub read: bool,
    }

    /// What became of a published message in one queue.
    pub struct PublishOutcome {
        /// The queue's, or that of the delaying exchange which holds the message.
        pub name: String,
        /// `taken`, `delayed`, `duplicate`, `refused` or `deleted`.
        pub outcome: String,
    }

    /// What is worth knowing before a queue or exchange is declared.
    pub struct DeclarationPreview {
        /// A sentence for each argument that would have no effect.
        pub ignored_arguments: Vec<String>,
    }

    /// What a change of policies would do.
    pub struct PolicyReach {
        /// How many queues and exchanges would follow the policy, or stop following it.
        pub queue_count: u64,
        pub exchange_count: u64,
        /// The sum over all of those queues.
        pub messages_dropped: u64,
        /// How many of them have `expires`.
        pub queues_expiring: u64,
        /// How many of them have `max_age`.
        pub streams_shortened: u64,
        /// Those that would lose the most.
        pub queues: Vec<ReachedQueue>,
        pub exchanges: Vec<String>,
    }

    /// What a change of policies would do to one queue.
    pub struct ReachedQueue {
        pub name: String,
        pub policy_before: Option<String>,
        pub policy_after: Option<String>,
        /// All that it holds.
        pub messages: u64,
        /// How many a length limit would push out at once.
        pub messages_dropped: u64,
        /// Whether that comes from a limit in bytes and the mean size of a body.
        pub is_estimate: bool,
        /// Where those would go.
        pub dead_letter_exchange: Option<String>,
        /// Whether it would be full, and refuse what is published.
        pub refuses: bool,
        /// A new or shorter time to live, in milliseconds. It holds for messages that come later.
        pub message_ttl: Option<u64>,
        /// A new or shorter age, in milliseconds, past which a stream drops what it keeps.
        pub max_age: Option<u64>,
        /// A new or shorter time after which it is deleted, in milliseconds, if it has no consumer.
        pub expires: Option<u64>,
    }
}
