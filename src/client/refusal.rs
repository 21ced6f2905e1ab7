//! Turns what a broker says into errors and text that are safe to show.

use crate::amqp::codec::Method;
use crate::error::{Error, ErrorKind};

/// The error for a close from `peer`. `request` is the class and method that it refused, or zeros.
#[cold]
pub(super) fn refusal(peer: &str, reply_code: u16, reply_text: &[u8], request: (u16, u16)) -> Error {
    let open = Method::ConnectionOpen { virtual_host: b"" }.ids();
    let (kind, advice) = match reply_code {
        403 if request.0 <= open.0 => (ErrorKind::AccessRefused, "; check the URL's user and password"),
        403 => (ErrorKind::AccessRefused, "; check the user's rights"),
        530 if request == open => {
            (ErrorKind::AccessRefused, "; check the URL's vhost, and the user's rights in it")
        }
        404 => (ErrorKind::NotFound, ""),
        405 => (ErrorKind::Locked, ""),
        406 => (ErrorKind::Conflict, ""),
        _ => (ErrorKind::Closed, ""),
    };
    Error::new(
        kind,
        format!("{peer} answered {reply_code} {}{advice}", printable(reply_text).trim_end_matches('.')),
    )
}

/// The error for a `reply` that does not belong to `request`.
#[cold]
pub(super) fn wrong_reply(request: &str, reply: Method<'_>) -> Error {
    Error::new(ErrorKind::Damaged, format!("the broker answered {request} with {reply:?}"))
}

/// Text from the broker, made safe for one line of a terminal or a log.
pub(super) fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, " ")
}
