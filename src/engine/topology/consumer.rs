//! Reads the `x-` arguments of a consumer.

use std::sync::Arc;

use super::arguments::Arguments;
use super::stream_arguments;
use crate::dispatch::{ConsumerSpec, Queue};
use crate::error::Error;

const OF_CONSUMERS: &[&str] = &["x-priority", "x-consumer-timeout", "x-cancel-on-ha-failover"];
/// What only a stream's consumer takes.
const OF_READERS: &[&str] = &[
    "x-stream-offset",
    "x-stream-since-us",
    "x-stream-filter",
    "x-stream-match-unfiltered",
    "x-stream-group",
];

/// Fills in what the arguments of a consumer of `queue` say. `owner` names the consumer in an error.
pub fn consumer_options(mut spec: ConsumerSpec, queue: &Queue, owner: &str) -> Result<ConsumerSpec, Error> {
    let arguments = Arguments { table: &spec.arguments, owner };
    arguments.check()?;
    if queue.is_stream() {
        spec.reading = Some(Arc::new(stream_arguments::reading(&arguments)?));
    } else {
        arguments.refuse_any(OF_READERS, "only the consumer of a stream takes it")?;
    }
    arguments.log_unknown(&[OF_CONSUMERS, OF_READERS].concat());
    if spec.auto_ack {
        arguments.log_incomplete("x-consumer-timeout", "a consumer that acks");
    }
    spec.priority = arguments.integer("x-priority", i64::MIN, i64::MAX)?.unwrap_or(0);
    spec.timeout_ms = arguments.time_ms("x-consumer-timeout", 1)?;
    Ok(spec)
}
