//! What RabbitMQ can define and Leveret cannot honour, in the words of a report or a refusal.

use super::read::vhost_field;
use crate::error::Error;
use crate::management::fields::Fields;

pub const PARAMETERS: &str = "Leveret has no runtime parameters, and so no shovels or federation";
pub const GLOBAL_PARAMETERS: &str = "Leveret has no global parameters";
pub const TOPIC_PERMISSIONS: &str = "Leveret has no topic permissions, so a user may use any routing key";
pub const LIMITS: &str = "Leveret has no limits for a single user or vhost";
pub const OPERATOR_POLICIES: &str = "Leveret has no operator policies; use an ordinary policy";
pub const STREAMS: &str = "Leveret has no streams";

/// What a virtual host asks for in vain.
pub fn of_vhost(fields: Fields<'_>) -> Result<Vec<&'static str>, Error> {
    let is_set = |key: &str| Ok::<bool, Error>(vhost_field(fields, key)?.flag(key)? == Some(true));
    let queue_type = vhost_field(fields, "default_queue_type")?.text("default_queue_type")?;
    let lacks = [
        (fields.has_content("limits"), LIMITS),
        (queue_type == Some("stream"), STREAMS),
        (is_set("tracing")?, "Leveret has no message tracing"),
        (is_set("protected_from_deletion")?, "Leveret does not protect a vhost from deletion"),
    ];
    Ok(lacks.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, lack)| lack).collect())
}
