//! Every method, listed once. The enum, its parser and its encoder all come from that list.

use std::fmt;

use super::field::{Reader, Writer};
use super::frame::{FRAME_END, FrameError, FrameKind, HEAD_BYTES, head};
use crate::message::TableBytes;
use crate::message::wire::Malformed;

impl<'a> Method<'a> {
    /// Reads the payload of a method frame, and checks its tables to any depth.
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Method<'a>, FrameError> {
        let Some((&[c0, c1, m0, m1], fields)) = payload.split_first_chunk() else {
            let cause = Malformed("the frame is too short to name a method");
            return Err(FrameError::BadMethod { class_id: 0, method_id: 0, cause });
        };
        Method::read::<true>(u16::from_be_bytes([c0, c1]), u16::from_be_bytes([m0, m1]), fields)
    }

    /// Appends the method as a whole frame. A `reply_text` or `reason` is cut to fit; the caller has
    /// checked that no other short string is longer than 255 bytes.
    #[inline(always)]
    pub fn encode(&self, channel: u16, out: &mut Vec<u8>) {
        self.write::<true>(channel, out);
    }

    /// Whether a content header and a body follow.
    pub fn has_content(&self) -> bool {
        matches!(
            self,
            Method::BasicPublish { .. }
                | Method::BasicReturn { .. }
                | Method::BasicDeliver { .. }
                | Method::BasicGetOk { .. }
        )
    }

    #[inline(never)]
    fn read_rare(class_id: u16, method_id: u16, fields: &'a [u8]) -> Result<Method<'a>, FrameError> {
        Method::read::<false>(class_id, method_id, fields)
    }

    #[inline(never)]
    fn write_rare(&self, channel: u16, out: &mut Vec<u8>) {
        self.write::<false>(channel, out);
    }
}

/// Publish, deliver and ack come with every message, and their code is inlined into the caller.
const fn is_frequent(class_id: u16, method_id: u16) -> bool {
    matches!((class_id, method_id), (60, 40 | 60 | 80))
}

/// Appends a method frame around the fields that `fill` writes.
#[inline(always)]
fn put_method(out: &mut Vec<u8>, channel: u16, ids: (u16, u16), fill: impl FnOnce(&mut Writer<'_>)) {
    let start = out.len();
    let mut front: [u8; HEAD_BYTES + 4] = [0; _];
    front[..HEAD_BYTES].copy_from_slice(&head(FrameKind::Method, channel, 0));
    front[HEAD_BYTES..].copy_from_slice(&(u32::from(ids.0) << 16 | u32::from(ids.1)).to_be_bytes());
    out.extend_from_slice(&front);
    fill(&mut Writer::new(out));
    let payload_bytes = (out.len() - start - HEAD_BYTES) as u32;
    out[start..][HEAD_BYTES - 4..HEAD_BYTES].copy_from_slice(&payload_bytes.to_be_bytes());
    out.push(FRAME_END);
}

/// Shows the name alone: the fields of some methods are passwords.
impl fmt::Debug for Method<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[rustfmt::skip]
macro_rules! field_type {
    (bit $a:lifetime) => { bool };
    (octet $a:lifetime) => { u8 };
    (short $a:lifetime) => { u16 };
    (long $a:lifetime) => { u32 };
    (longlong $a:lifetime) => { u64 };
    (shortstr $a:lifetime) => { &$a [u8] };
    (prose $a:lifetime) => { &$a [u8] };
    (longstr $a:lifetime) => { &$a [u8] };
    (table $a:lifetime) => { TableBytes<$a> };
}

/// A type in brackets is a reserved field, which is skipped when read and written as zero.
macro_rules! methods {
    ($(
        $class:literal $id:literal $name:literal $variant:ident
        $({ $($([$before:ident])? $field:ident: $kind:ident),* })? $([$after:ident])*;
    )*) => {
        /// A request or a reply, borrowing its strings and tables. Reserved fields are left out.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Method<'a> {$(
            #[doc = concat!("`", $name, "`")]
            $variant $({$(
                #[doc = concat!("A field of type `", stringify!($kind), "`.")]
                $field: field_type!($kind 'a)
            ),*})?,
        )*}

        impl<'a> Method<'a> {
            /// The class id and the method id.
            #[inline]
            pub fn ids(&self) -> (u16, u16) {
                match self { $(Method::$variant { .. } => ($class, $id),)* }
            }

            /// The specification's name, such as `basic.get-ok`.
            pub fn name(&self) -> &'static str {
                match self { $(Method::$variant { .. } => $name,)* }
            }

            #[inline(always)]
            fn read<const FREQUENT: bool>(
                class_id: u16,
                method_id: u16,
                fields: &'a [u8],
            ) -> Result<Method<'a>, FrameError> {
                let bad = |cause: Malformed| FrameError::BadMethod { class_id, method_id, cause };
                let mut from = Reader::new(fields);
                $(if const { is_frequent($class, $id) == FREQUENT } && (class_id, method_id) == ($class, $id) {
                    let method = Method::$variant $({$($field: {
                        $(from.$before().map_err(bad)?;)?
                        from.$kind().map_err(bad)?
                    }),*})?;
                    $(from.$after().map_err(bad)?;)*
                    from.finish().map_err(bad)?;
                    return Ok(method);
                })*
                if FREQUENT {
                    Method::read_rare(class_id, method_id, fields)
                } else {
                    Err(FrameError::UnknownMethod { class_id, method_id })
                }
            }

            #[inline(always)]
            fn write<const FREQUENT: bool>(&self, channel: u16, out: &mut Vec<u8>) {
                $(if const { is_frequent($class, $id) == FREQUENT }
                    && let Method::$variant $({ $($field),* })? = *self
                {
                    return put_method(out, channel, ($class, $id), #[inline(always)] |_to| {
                        $($($(_to.$before(Default::default());)? _to.$kind($field);)*)?
                        $(_to.$after(Default::default());)*
                    });
                })*
                if FREQUENT {
                    self.write_rare(channel, out);
                }
            }
        }
    };
}

methods! {
    10 10 "connection.start" ConnectionStart {
        version_major: octet, version_minor: octet, server_properties: table, mechanisms: longstr,
        locales: longstr
    };
    10 11 "connection.start-ok" ConnectionStartOk {
        client_properties: table, mechanism: shortstr, response: longstr, locale: shortstr
    };
    10 20 "connection.secure" ConnectionSecure { challenge: longstr };
    10 21 "connection.secure-ok" ConnectionSecureOk { response: longstr };
    10 30 "connection.tune" ConnectionTune { channel_max: short, frame_max: long, heartbeat: short };
    10 31 "connection.tune-ok" ConnectionTuneOk { channel_max: short, frame_max: long, heartbeat: short };
    10 40 "connection.open" ConnectionOpen { virtual_host: shortstr } [shortstr] [bit];
    10 41 "connection.open-ok" ConnectionOpenOk [shortstr];
    10 50 "connection.close" ConnectionClose {
        reply_code: short, reply_text: prose, class_id: short, method_id: short
    };
    10 51 "connection.close-ok" ConnectionCloseOk;
    10 60 "connection.blocked" ConnectionBlocked { reason: prose };
    10 61 "connection.unblocked" ConnectionUnblocked;
    10 70 "connection.update-secret" ConnectionUpdateSecret { new_secret: longstr, reason: prose };
    10 71 "connection.update-secret-ok" ConnectionUpdateSecretOk;

    20 10 "channel.open" ChannelOpen [shortstr];
    20 11 "channel.open-ok" ChannelOpenOk [longstr];
    20 20 "channel.flow" ChannelFlow { active: bit };
    20 21 "channel.flow-ok" ChannelFlowOk { active: bit };
    20 40 "channel.close" ChannelClose {
        reply_code: short, reply_text: prose, class_id: short, method_id: short
    };
    20 41 "channel.close-ok" ChannelCloseOk;

    30 10 "access.request" AccessRequest {
        realm: shortstr, exclusive: bit, passive: bit, active: bit, write: bit, read: bit
    };
    30 11 "access.request-ok" AccessRequestOk { ticket: short };

    40 10 "exchange.declare" ExchangeDeclare {
        [short] exchange: shortstr, kind: shortstr, passive: bit, durable: bit, auto_delete: bit,
        internal: bit, no_wait: bit, arguments: table
    };
    40 11 "exchange.declare-ok" ExchangeDeclareOk;
    40 20 "exchange.delete" ExchangeDelete { [short] exchange: shortstr, if_unused: bit, no_wait: bit };
    40 21 "exchange.delete-ok" ExchangeDeleteOk;
    40 30 "exchange.bind" ExchangeBind {
        [short] destination: shortstr, source: shortstr, routing_key: shortstr, no_wait: bit,
        arguments: table
    };
    40 31 "exchange.bind-ok" ExchangeBindOk;
    40 40 "exchange.unbind" ExchangeUnbind {
        [short] destination: shortstr, source: shortstr, routing_key: shortstr, no_wait: bit,
        arguments: table
    };
    40 51 "exchange.unbind-ok" ExchangeUnbindOk;

    50 10 "queue.declare" QueueDeclare {
        [short] queue: shortstr, passive: bit, durable: bit, exclusive: bit, auto_delete: bit,
        no_wait: bit, arguments: table
    };
    50 11 "queue.declare-ok" QueueDeclareOk { queue: shortstr, message_count: long, consumer_count: long };
    50 20 "queue.bind" QueueBind {
        [short] queue: shortstr, exchange: shortstr, routing_key: shortstr, no_wait: bit, arguments: table
    };
    50 21 "queue.bind-ok" QueueBindOk;
    50 30 "queue.purge" QueuePurge { [short] queue: shortstr, no_wait: bit };
    50 31 "queue.purge-ok" QueuePurgeOk { message_count: long };
    50 40 "queue.delete" QueueDelete { [short] queue: shortstr, if_unused: bit, if_empty: bit, no_wait: bit };
    50 41 "queue.delete-ok" QueueDeleteOk { message_count: long };
    50 50 "queue.unbind" QueueUnbind {
        [short] queue: shortstr, exchange: shortstr, routing_key: shortstr, arguments: table
    };
    50 51 "queue.unbind-ok" QueueUnbindOk;

    60 10 "basic.qos" BasicQos { prefetch_size: long, prefetch_count: short, global: bit };
    60 11 "basic.qos-ok" BasicQosOk;
    60 20 "basic.consume" BasicConsume {
        [short] queue: shortstr, consumer_tag: shortstr, no_local: bit, no_ack: bit, exclusive: bit,
        no_wait: bit, arguments: table
    };
    60 21 "basic.consume-ok" BasicConsumeOk { consumer_tag: shortstr };
    60 30 "basic.cancel" BasicCancel { consumer_tag: shortstr, no_wait: bit };
    60 31 "basic.cancel-ok" BasicCancelOk { consumer_tag: shortstr };
    60 40 "basic.publish" BasicPublish {
        [short] exchange: shortstr, routing_key: shortstr, mandatory: bit, immediate: bit
    };
    60 50 "basic.return" BasicReturn {
        reply_code: short, reply_text: prose, exchange: shortstr, routing_key: shortstr
    };
    60 60 "basic.deliver" BasicDeliver {
        consumer_tag: shortstr, delivery_tag: longlong, redelivered: bit, exchange: shortstr,
        routing_key: shortstr
    };
    60 70 "basic.get" BasicGet { [short] queue: shortstr, no_ack: bit };
    60 71 "basic.get-ok" BasicGetOk {
        delivery_tag: longlong, redelivered: bit, exchange: shortstr, routing_key: shortstr,
        message_count: long
    };
    60 72 "basic.get-empty" BasicGetEmpty [shortstr];
    60 80 "basic.ack" BasicAck { delivery_tag: longlong, multiple: bit };
    60 90 "basic.reject" BasicReject { delivery_tag: longlong, requeue: bit };
    60 100 "basic.recover-async" BasicRecoverAsync { requeue: bit };
    60 110 "basic.recover" BasicRecover { requeue: bit };
    60 111 "basic.recover-ok" BasicRecoverOk;
    60 120 "basic.nack" BasicNack { delivery_tag: longlong, multiple: bit, requeue: bit };

    85 10 "confirm.select" ConfirmSelect { no_wait: bit };
    85 11 "confirm.select-ok" ConfirmSelectOk;

    90 10 "tx.select" TxSelect;
    90 11 "tx.select-ok" TxSelectOk;
    90 20 "tx.commit" TxCommit;
    90 21 "tx.commit-ok" TxCommitOk;
    90 30 "tx.rollback" TxRollback;
    90 31 "tx.rollback-ok" TxRollbackOk;
}
