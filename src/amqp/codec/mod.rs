//! AMQP 0-9-1 on the wire, with RabbitMQ's extensions: frames, methods and content.
//!
//! Parsing borrows from the input and encoding appends to a buffer, so neither allocates. Nothing
//! here keeps state: which frame may follow which is for the connection to say.
//!
//! Fuzz target: `frame`.

mod content;
mod deliver;
mod field;
mod frame;
mod method;
mod reply;
#[cfg(test)]
mod tests;

pub(super) use content::put_body;
pub use content::{BASIC_CLASS, ContentHeader, put_content};
pub use deliver::{Deliver, DeliverTemplate};
pub(super) use frame::FRAME_OVERHEAD_BYTES;
pub use frame::{FRAME_END, Frame, FrameError, FrameKind, MIN_FRAME_BYTES, PROTOCOL_HEADER, put_heartbeat};
pub use method::Method;
pub use reply::ReplyCode;
