//! A view of the `basic` class's properties, which a message keeps as wire bytes.

use super::table::TableBytes;
use super::wire::{Cursor, Malformed, put_long, put_short};

/// The properties, in their order on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
}

/// The thirteen above, and a reserved string that once named a cluster.
const FIELD_COUNT: usize = 14;
const HEADERS: usize = Property::Headers as usize;
const DELIVERY_MODE: usize = Property::DeliveryMode as usize;
const PRIORITY: usize = Property::Priority as usize;
const TIMESTAMP: usize = Property::Timestamp as usize;

/// The `delivery_mode` of a message that is to outlive a restart.
pub(super) const PERSISTENT_MODE: &[u8] = &[2];

/// Each property's bytes, without any length in front.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Properties<'a>([Option<&'a [u8]>; FIELD_COUNT]);

impl Property {
    /// Whether encoded properties hold this one. Reads only the flags.
    #[inline]
    pub(crate) fn is_in(self, encoded: &[u8]) -> bool {
        encoded.first_chunk().is_some_and(|flags| u16::from_be_bytes(*flags) & flag(self as usize) != 0)
    }

    /// This one of the encoded properties. Reads no further than it lies.
    #[inline]
    pub(crate) fn find_in(self, encoded: &[u8]) -> Option<&[u8]> {
        let mut from = Cursor::new(encoded);
        let mut flags = from.u16().ok().filter(|_| self.is_in(encoded))?;
        loop {
            let index = flags.leading_zeros() as usize;
            flags &= !flag(index);
            let field = take_field(index, &mut from).ok()?;
            if index == self as usize {
                return Some(field);
            }
        }
    }
}

#[inline]
fn take_field<'a>(index: usize, from: &mut Cursor<'a>) -> Result<&'a [u8], Malformed> {
    match index {
        HEADERS => from.long(),
        DELIVERY_MODE | PRIORITY => from.take(1),
        TIMESTAMP => from.take(8),
        FIELD_COUNT.. => Err(Malformed("the property flags name a property that does not exist")),
        _ => from.short(),
    }
}

const fn flag(index: usize) -> u16 {
    0x8000 >> index
}

impl<'a> Properties<'a> {
    /// Splits the flags and fields. Does not look inside the headers.
    #[inline]
    pub(crate) fn parse(encoded: &'a [u8]) -> Result<Properties<'a>, Malformed> {
        let mut from = Cursor::new(encoded);
        let mut flags = from.u16()?;
        let mut properties = Properties::default();
        while flags != 0 {
            let index = flags.leading_zeros() as usize;
            flags &= !flag(index);
            let field = take_field(index, &mut from)?;
            properties.0[index] = Some(field);
        }
        if from.is_empty() { Ok(properties) } else { Err(Malformed("bytes follow the last property")) }
    }

    #[inline]
    pub(crate) fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    #[must_use]
    pub(crate) fn with(mut self, property: Property, field: Option<&'a [u8]>) -> Properties<'a> {
        self.0[property as usize] = field;
        self
    }

    pub(crate) fn headers(&self) -> TableBytes<'a> {
        TableBytes(self.get(Property::Headers).unwrap_or_default())
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = vec![0; 2];
        let mut flags: u16 = 0;
        for (index, field) in self.0.iter().enumerate() {
            let Some(field) = field else { continue };
            flags |= flag(index);
            match index {
                HEADERS => put_long(&mut out, field),
                DELIVERY_MODE | PRIORITY | TIMESTAMP => out.extend_from_slice(field),
                _ => put_short(&mut out, field),
            }
        }
        out[..2].copy_from_slice(&flags.to_be_bytes());
        out
    }
}
