//! The little of AMQP that a cluster's follower speaks itself, to send a client away when there is no leader.

use super::FRAME_MAX_BYTES;
pub use super::codec::PROTOCOL_HEADER;
use super::codec::{Frame, FrameKind, Method, ReplyCode};
use crate::message::{Table, TableBytes};

/// Follows what a broker sends to one client.
#[derive(Default)]
pub struct Downstream {
    has_closed: bool,
}

impl Downstream {
    /// How many of `bytes` are whole frames. What is no frame, such as the answer to a wrong protocol header, ends
    /// the connection and counts whole.
    pub fn whole_frames(&mut self, bytes: &[u8]) -> usize {
        let mut whole = 0;
        loop {
            match Frame::parse(&bytes[whole..], FRAME_MAX_BYTES) {
                Ok(None) => return whole,
                Ok(Some((frame, length))) => {
                    self.has_closed |= (frame.kind, frame.channel) == (FrameKind::Method, 0)
                        && matches!(
                            Method::parse(frame.payload),
                            Ok(Method::ConnectionClose { .. } | Method::ConnectionCloseOk)
                        );
                    whole += length;
                }
                Err(_) => {
                    self.has_closed = true;
                    return bytes.len();
                }
            }
        }
    }

    /// Whether the broker has closed the connection, or answered its close.
    pub fn has_closed(&self) -> bool {
        self.has_closed
    }
}

/// A `connection.start` that any client can answer.
pub fn greeting() -> Vec<u8> {
    let (mut properties, mut frame) = (Vec::new(), Vec::new());
    let capabilities = Table::new().with("authentication_failure_close", true);
    Table::new().with("capabilities", capabilities).with("product", "Leveret").encode(&mut properties);
    let (server_properties, mechanisms) = (TableBytes(&properties), b"PLAIN AMQPLAIN EXTERNAL");
    Method::ConnectionStart {
        version_major: 0,
        version_minor: 9,
        server_properties,
        mechanisms,
        locales: b"en_US",
    }
    .encode(0, &mut frame);
    frame
}

/// A `connection.close` with 320.
pub fn farewell(why: &str) -> Vec<u8> {
    let (reply_code, text) = (ReplyCode::ConnectionForced.code(), format!("CONNECTION_FORCED - {why}"));
    let mut frame = Vec::new();
    Method::ConnectionClose { reply_code, reply_text: text.as_bytes(), class_id: 0, method_id: 0 }
        .encode(0, &mut frame);
    frame
}
