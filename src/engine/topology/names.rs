//! Which names may be used, and which have a meaning of their own.

use crate::engine::unique_name;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;

/// The name that stands for a channel's own reply queue.
pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Checks that a name can be said over AMQP.
pub(in crate::engine) fn check_name(noun: &str, name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_SHORT_BYTES => Ok(()),
        length => Err(Error::invalid(format!("the {noun} name must have 1 to 255 bytes, not {length}"))),
    }
}

pub(super) fn check_not_reserved(noun: &str, name: &str) -> Result<(), Error> {
    if name.starts_with("amq.") {
        let text = format!("{noun} name '{name}' contains reserved prefix 'amq.*'");
        return Err(Error::new(ErrorKind::AccessRefused, text));
    }
    Ok(())
}

/// Refuses the exchange with no name, which can only be published to.
pub fn check_not_default(name: &str) -> Result<(), Error> {
    if name.is_empty() {
        return Err(Error::new(ErrorKind::AccessRefused, "operation not permitted on the default exchange"));
    }
    Ok(())
}

/// A name of the shape that clients expect of RabbitMQ: [`REPLY_TO`] and two pieces of base64, the second
/// of 16 bytes.
pub(super) fn new_reply_name() -> String {
    format!("{REPLY_TO}.{}.{}A==", &unique_name("")[..20], &unique_name("")[..21])
}

/// Whether this is the address of a direct reply, whose requester may or may not still be there.
pub fn is_direct_reply(exchange: &[u8], key: &[u8]) -> bool {
    let pieces = key.strip_prefix(REPLY_TO.as_bytes()).and_then(|rest| rest.strip_prefix(b"."));
    exchange.is_empty() && pieces.is_some_and(|pieces| pieces.contains(&b'.') && pieces.ends_with(b"=="))
}
