//! AMQP 0-9-1, with no sockets and no clock: bytes and time in, bytes out.
//!
//! A [`Connection`] belongs to one thread. It never waits: a method that needs an answer from a queue
//! or from the disk leaves its channel holding a future, and the channel's later frames, until the
//! connection's waker says that there is news.

#[cfg(feature = "server")]
mod channel;
pub(crate) mod codec;
#[cfg(feature = "server")]
mod connection;
pub(crate) mod extensions;
#[cfg(feature = "server")]
mod fault;
#[cfg(feature = "server")]
mod large;
#[cfg(feature = "cluster")]
pub mod relay;
#[cfg(feature = "server")]
mod wire;

use std::time::Duration;

#[cfg(feature = "server")]
pub use connection::Connection;

/// The release of RabbitMQ whose behaviour Leveret follows. Clients choose features by it.
pub const RABBITMQ_VERSION: &str = "4.2.0";
/// The most channels on one connection.
const CHANNEL_MAX: u16 = 2047;
/// The largest frame.
pub const FRAME_MAX_BYTES: usize = 131_072;

/// What a server's connections offer and allow.
#[derive(Clone, Debug)]
pub struct Config {
    /// The heartbeat interval that is proposed, in seconds. Clients have the last word.
    pub heartbeat_s: u16,
    /// How long a client may take from connecting to opening a virtual host.
    pub handshake_timeout: Duration,
    /// Whether a change of prefetch reaches consumers that are running.
    pub live_prefetch: LivePrefetch,
    /// Whether other connections run on other threads, and so may lag behind this one.
    pub has_other_loops: bool,
    /// How many connections may be open at once.
    pub max_connections: u64,
}

/// Whether `basic.qos` also changes the prefetch of a channel's running consumers. On RabbitMQ it
/// reaches only later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LivePrefetch {
    /// Only for py-amqp clients, since Celery stalls without it.
    #[default]
    Auto,
    /// For every client.
    Always,
    /// For none.
    Never,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            heartbeat_s: 60,
            handshake_timeout: Duration::from_secs(10),
            live_prefetch: LivePrefetch::Auto,
            has_other_loops: false,
            max_connections: u64::MAX,
        }
    }
}
