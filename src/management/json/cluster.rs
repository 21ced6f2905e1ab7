//! A cluster and its members.

objects! {
    /// The cluster, as its leader sees it.
    pub struct Cluster {
        /// 16 hexadecimal digits, drawn when it formed.
        pub id: String,
        /// The name of a member.
        pub leader: String,
        pub term: u64,
        /// How many leaders it has elected.
        pub elections: u64,
        /// The index of the last committed entry.
        pub committed: u64,
        /// The size of the leader's Raft log.
        pub log_bytes: u64,
        pub members: Vec<Member>,
    }

    /// One node. The figures of one that is not online are zero.
    pub struct Member {
        pub name: String,
        pub address: String,
        /// `leader`, `follower`, or `learner` while it does not vote.
        pub role: String,
        /// It answers the leader.
        pub online: bool,
        /// Its `/health` passes. Otherwise `fault` says why not.
        pub healthy: bool,
        pub fault: Option<String>,
        /// How many committed entries it has not synced.
        pub lag: u64,
        pub version: String,
        /// In milliseconds.
        pub uptime: u64,
        pub mem_used: u64,
        pub mem_limit: u64,
        pub disk_used: u64,
        pub disk_free: u64,
        pub disk_free_limit: u64,
    }
}
