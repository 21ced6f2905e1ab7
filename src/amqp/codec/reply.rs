//! The codes with which a channel or connection is closed, or a message returned.

macro_rules! reply_codes {
    ($($(#[$doc:meta])* $code:literal $name:literal $variant:ident,)*) => {
        /// Why a peer closes or returns something.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ReplyCode {
            $($(#[$doc])* $variant = $code,)*
        }

        impl ReplyCode {
            /// The word that begins a reply's text, such as `NOT_FOUND`. Clients match on it.
            pub fn name(self) -> &'static str {
                match self { $(ReplyCode::$variant => $name,)* }
            }
        }
    };
}

reply_codes! {
    /// A mandatory message reached no queue.
    312 "NO_ROUTE" NoRoute,
    /// An operator closed the connection, or the server is stopping.
    320 "CONNECTION_FORCED" ConnectionForced,
    /// The login is wrong, a right is missing, or the name is reserved.
    403 "ACCESS_REFUSED" AccessRefused,
    /// There is no queue or exchange of that name.
    404 "NOT_FOUND" NotFound,
    /// The queue belongs to another connection.
    405 "RESOURCE_LOCKED" ResourceLocked,
    /// The request contradicts what exists, or an argument is not valid.
    406 "PRECONDITION_FAILED" PreconditionFailed,
    /// A frame cannot be decoded.
    501 "FRAME_ERROR" FrameError,
    /// The method is not valid at this point.
    503 "COMMAND_INVALID" CommandInvalid,
    /// The channel is not open, or is open already.
    504 "CHANNEL_ERROR" ChannelError,
    /// A frame of another kind was due.
    505 "UNEXPECTED_FRAME" UnexpectedFrame,
    /// The server has run out of something.
    506 "RESOURCE_ERROR" ResourceError,
    /// The server's rules forbid it.
    530 "NOT_ALLOWED" NotAllowed,
    /// The server does not do that.
    540 "NOT_IMPLEMENTED" NotImplemented,
    /// The server is at fault.
    541 "INTERNAL_ERROR" InternalError,
}

impl ReplyCode {
    /// The number on the wire.
    pub fn code(self) -> u16 {
        self as u16
    }

    /// Whether the error ends the whole connection. The others end at most a channel.
    pub fn closes_connection(self) -> bool {
        self == ReplyCode::ConnectionForced || self.code() >= 500
    }
}
