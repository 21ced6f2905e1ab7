//! Reads the `x-` arguments of streams and of their consumers.

use super::arguments::Arguments;
use crate::error::Error;
use crate::message::Value;
use crate::queue::{Retention, Rules};
use crate::stream::{Filter, Reading, Start};

/// RabbitMQ's size of a segment. It keeps up to that much beyond a stream's limit, which readers rely on.
const DEFAULT_GRACE_BYTES: u64 = 500_000_000;
const MAX_GRACE_BYTES: i64 = 3_000_000_000;
const AGE: &str = "an age such as '90s', with one of the units Y, M, D, h, m and s";

/// The microseconds of an age such as `7D`, which is at least a second.
pub(super) fn age_us(value: &Value) -> Option<u64> {
    const DAY: u64 = 86_400;
    let units = [('Y', 365 * DAY), ('M', 30 * DAY), ('D', DAY), ('h', 3600), ('m', 60), ('s', 1)];
    let text = value.as_str()?;
    let (digits, seconds) =
        units.into_iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))?;
    let count: u64 = digits.parse().ok().filter(|count| *count > 0 && !digits.starts_with('+'))?;
    Some(count.saturating_mul(seconds * 1_000_000))
}

/// The rules of a stream with these arguments.
pub(super) fn rules(arguments: &Arguments<'_>) -> Result<Rules, Error> {
    arguments.integer("x-stream-filter-size-bytes", 16, 255)?;
    arguments.count("x-initial-cluster-size", 1)?;
    let grace_bytes = arguments.integer("x-stream-max-segment-size-bytes", 0, MAX_GRACE_BYTES)?;
    let retention = Retention {
        max_bytes: arguments.count("x-max-length-bytes", 0)?,
        grace_bytes: grace_bytes.map_or(DEFAULT_GRACE_BYTES, i64::unsigned_abs),
        max_age_us: arguments.read("x-max-age", AGE, age_us)?,
    };
    let consumer_timeout_ms = arguments.time_ms("x-consumer-timeout", 1)?;
    Ok(Rules { stream: Some(retention), consumer_timeout_ms, ..Rules::default() })
}

/// What a consumer with these arguments asks of its stream.
pub(super) fn reading(arguments: &Arguments<'_>) -> Result<Reading, Error> {
    if arguments.table.get("x-priority").is_some() {
        return Err(arguments.invalid("x-priority", "a stream gives every message to every consumer"));
    }
    let expected = format!("first, last, next, an offset, a timestamp or {AGE}");
    let start =
        match (arguments.read("x-stream-offset", expected, start)?, arguments.count("x-stream-since-us", 0)?)
        {
            (Some(_), Some(_)) => {
                return Err(arguments.invalid("x-stream-since-us", "x-stream-offset is given too"));
            }
            (start, since_us) => start.or(since_us.map(Start::Time)).unwrap_or_default(),
        };
    let values =
        arguments.read("x-stream-filter", "a string, or an array of strings", |value| match value {
            Value::Array(values) => values.iter().map(text).collect(),
            value => text(value).map(|value| vec![value]),
        })?;
    let takes_unmarked = arguments.flag("x-stream-match-unfiltered")?;
    let group = arguments.name("x-stream-group")?;
    if group == Some("") {
        return Err(arguments.invalid("x-stream-group", "the name is empty"));
    }
    // As on RabbitMQ, an empty array is no filter.
    let filter = values.filter(|values| !values.is_empty()).map(|values| Filter::new(values, takes_unmarked));
    Ok(Reading { start, filter, group: group.map(Into::into) })
}

fn text(value: &Value) -> Option<Vec<u8>> {
    if let Value::String(bytes) | Value::Bytes(bytes) = value { Some(bytes.clone()) } else { None }
}

fn start(value: &Value) -> Option<Start> {
    match (value, value.as_str()) {
        (Value::Timestamp(seconds), _) => Some(Start::Time(seconds.saturating_mul(1_000_000))),
        (_, Some("first")) => Some(Start::First),
        (_, Some("last")) => Some(Start::Last),
        (_, Some("next")) => Some(Start::Next),
        (_, Some(_)) => age_us(value).map(Start::Ago),
        (_, None) => value.as_i64().map(|offset| Start::Offset(offset.try_into().unwrap_or(0))),
    }
}
