//! What RabbitMQ can define and Leveret cannot honour, in the words of a report or a refusal.

use super::read::vhost_field;
use crate::error::Error;
use crate::management::fields::Fields;

pub const PARAMETERS: &str = "Leveret has no runtime parameters of that component, and so no federation";
pub const PROTECTION: &str = "Leveret does not protect a vhost from deletion";
pub const RESERVED_NAME: &str = "only a broker can choose a name that starts with 'amq.'";
/// Every virtual host has these, so a file that names one loses nothing.
pub const STANDARD_EXCHANGES: [&str; 5] =
    ["amq.direct", "amq.fanout", "amq.topic", "amq.headers", "amq.match"];

/// What a virtual host asks for and cannot have.
pub fn of_vhost(fields: Fields<'_>) -> Result<Vec<&'static str>, Error> {
    let is_set = |key: &str| Ok::<bool, Error>(vhost_field(fields, key)?.flag(key)? == Some(true));
    let features = [
        (is_set("tracing")?, "Leveret has no message tracing"),
        (is_set("protected_from_deletion")?, PROTECTION),
    ];
    Ok(features.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, reason)| reason).collect())
}
