//! Messages, their properties, and field tables.

mod builder;
mod key;
mod layout;
mod properties;
mod read;
mod rust_value;
mod table;
mod value;
pub(crate) mod wire;

use std::time::Duration;

pub use builder::MessageBuilder;
pub(crate) use key::{Digest, HeaderKey, digest_of};
pub use layout::Message;
pub(crate) use layout::{Head, MIN_METERED_BYTES, NO_PROPERTIES};
pub(crate) use properties::{Properties, Property};
pub use table::{Table, TableBytes};
pub use value::Value;

/// What a content header in a frame of 128 KiB leaves for properties.
const MAX_PROPERTY_BYTES: usize = 131_072 - 20;

/// Milliseconds for which a message is held back.
pub(crate) const DELAY_HEADER: &str = "x-delay";
/// The time before which a message is held back, in milliseconds since 1970.
pub(crate) const DELIVER_AT_HEADER: &str = "x-deliver-at";
/// The latest such time: the start of the year 3000. A time in microseconds is above it.
pub(crate) const MAX_DELIVER_AT_MS: u64 = 32_503_680_000_000;
/// How often a message has come back.
pub(crate) const DELIVERY_COUNT_HEADER: &str = "x-delivery-count";
/// Further keys that route a message.
pub(crate) const CC: &str = "CC";
/// The same, and nobody gets to see them.
pub(crate) const BCC: &str = "BCC";
/// The history of a dead letter.
pub(crate) const DEATH_HEADER: &str = "x-death";
/// Why a consumer rejected a message.
const REJECT_REASON_HEADER: &str = "x-reject-reason";
pub(crate) const MAX_REJECT_REASON_BYTES: usize = 1024;
/// The longest time in an argument or an `expiration`: ten years, as on RabbitMQ.
pub(crate) const MAX_TIME_MS: i64 = 315_360_000_000;
/// What a deduplicating queue compares.
pub(crate) const DEDUPLICATION_HEADER: &str = "x-deduplication-header";

/// A duration as AMQP's arguments state it. Rounds up, so that nothing happens early.
pub(crate) fn whole_ms(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX)
}
