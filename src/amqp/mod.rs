//! AMQP 0-9-1, with no sockets and no clock: bytes and time in, bytes out.

pub(crate) mod codec;
