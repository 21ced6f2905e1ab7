//! Why a channel or a connection is closed, in the codes and words that clients match on.

use std::fmt::Display;

use super::codec::{FrameError, ReplyCode};
use crate::error::{Error, ErrorKind};

/// A reason to close. Boxed, so that a `Result` with it is one word.
#[derive(Debug)]
pub(super) struct Fault(Box<Parts>);

#[derive(Debug)]
struct Parts {
    code: ReplyCode,
    text: String,
    ids: Option<(u16, u16)>,
}

impl Fault {
    #[cold]
    pub(super) fn new(code: ReplyCode, text: impl Display) -> Fault {
        Fault(Box::new(Parts { code, text: format!("{} - {text}", code.name()), ids: None }))
    }

    /// A 406.
    #[cold]
    pub(super) fn precondition(text: impl Display) -> Fault {
        Fault::new(ReplyCode::PreconditionFailed, text)
    }

    /// Names the method at fault, unless one is named already.
    pub(super) fn of(mut self, ids: (u16, u16)) -> Fault {
        self.0.ids.get_or_insert(ids);
        self
    }

    pub(super) fn code(&self) -> ReplyCode {
        self.0.code
    }

    pub(super) fn text(&self) -> &str {
        &self.0.text
    }

    pub(super) fn ids(&self) -> (u16, u16) {
        self.0.ids.unwrap_or_default()
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Fault {
        let code = match error.kind() {
            ErrorKind::NotFound | ErrorKind::Deleted => ReplyCode::NotFound,
            ErrorKind::AccessRefused => ReplyCode::AccessRefused,
            ErrorKind::Locked => ReplyCode::ResourceLocked,
            ErrorKind::Closed => ReplyCode::ConnectionForced,
            ErrorKind::Unsupported => ReplyCode::NotImplemented,
            ErrorKind::Io => ReplyCode::ResourceError,
            ErrorKind::Damaged | ErrorKind::Internal => ReplyCode::InternalError,
            _ => ReplyCode::PreconditionFailed,
        };
        Fault::new(code, error)
    }
}

impl From<FrameError> for Fault {
    #[cold]
    fn from(error: FrameError) -> Fault {
        Fault::new(error.reply_code(), error).of(error.ids())
    }
}

/// A short string that has to be text.
pub(super) fn text<'a>(what: &str, bytes: &'a [u8]) -> Result<&'a str, Fault> {
    str::from_utf8(bytes)
        .map_err(|_| Fault::precondition(format_args!("the {what} '{}' is not UTF-8", bytes.escape_ascii())))
}
