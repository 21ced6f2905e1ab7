//! A method's fields, one at a time. Each type has a name here that the list of methods uses.
//!
//! Bits that follow one another share a byte, the first in its lowest place. Inlined into a method,
//! the state that tracks this is constant and costs nothing.

use crate::message::TableBytes;
use crate::message::wire::{Cursor, MAX_SHORT_BYTES, Malformed, put_long, put_short};

pub(super) struct Reader<'a> {
    from: Cursor<'a>,
    bits: u8,
    /// The place of the next bit in `bits`, or zero when it begins a new byte.
    mask: u8,
}

pub(super) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    /// The place of the next bit in the last byte of `out`, or zero when it begins a new byte.
    mask: u8,
}

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(fields: &'a [u8]) -> Reader<'a> {
        Reader { from: Cursor::new(fields), bits: 0, mask: 0 }
    }

    #[inline]
    pub(super) fn finish(&self) -> Result<(), Malformed> {
        if self.from.is_empty() { Ok(()) } else { Err(Malformed("bytes follow the last field")) }
    }

    #[inline]
    pub(super) fn bit(&mut self) -> Result<bool, Malformed> {
        if self.mask == 0 {
            (self.bits, self.mask) = (self.from.u8()?, 1);
        }
        let set = self.bits & self.mask != 0;
        self.mask <<= 1;
        Ok(set)
    }

    #[inline]
    pub(super) fn octet(&mut self) -> Result<u8, Malformed> {
        self.bytes().u8()
    }

    #[inline]
    pub(super) fn short(&mut self) -> Result<u16, Malformed> {
        self.bytes().u16()
    }

    #[inline]
    pub(super) fn long(&mut self) -> Result<u32, Malformed> {
        self.bytes().u32()
    }

    #[inline]
    pub(super) fn longlong(&mut self) -> Result<u64, Malformed> {
        self.bytes().u64()
    }

    #[inline]
    pub(super) fn shortstr(&mut self) -> Result<&'a [u8], Malformed> {
        self.bytes().short()
    }

    #[inline]
    pub(super) fn longstr(&mut self) -> Result<&'a [u8], Malformed> {
        self.bytes().long()
    }

    pub(super) fn prose(&mut self) -> Result<&'a [u8], Malformed> {
        self.shortstr()
    }

    pub(super) fn table(&mut self) -> Result<TableBytes<'a>, Malformed> {
        let table = TableBytes(self.longstr()?);
        table.check().map(|()| table)
    }

    /// Ends a run of bits.
    #[inline]
    fn bytes(&mut self) -> &mut Cursor<'a> {
        self.mask = 0;
        &mut self.from
    }
}

impl<'a> Writer<'a> {
    #[inline]
    pub(super) fn new(out: &'a mut Vec<u8>) -> Writer<'a> {
        Writer { out, mask: 0 }
    }

    #[inline]
    pub(super) fn bit(&mut self, set: bool) {
        match self.out.last_mut() {
            Some(bits) if self.mask != 0 => *bits |= self.mask * u8::from(set),
            _ => {
                self.out.push(set.into());
                self.mask = 1;
            }
        }
        self.mask <<= 1;
    }

    #[inline]
    pub(super) fn octet(&mut self, number: u8) {
        self.bytes().push(number);
    }

    #[inline]
    pub(super) fn short(&mut self, number: u16) {
        self.bytes().extend_from_slice(&number.to_be_bytes());
    }

    #[inline]
    pub(super) fn long(&mut self, number: u32) {
        self.bytes().extend_from_slice(&number.to_be_bytes());
    }

    #[inline]
    pub(super) fn longlong(&mut self, number: u64) {
        self.bytes().extend_from_slice(&number.to_be_bytes());
    }

    #[inline]
    pub(super) fn shortstr(&mut self, text: &[u8]) {
        // The default exchange's name is empty, and is spared a call to copy nothing.
        if text.is_empty() { self.octet(0) } else { put_short(self.bytes(), text) }
    }

    pub(super) fn longstr(&mut self, text: &[u8]) {
        put_long(self.bytes(), text);
    }

    /// A short string for people. One that is too long is cut between characters, and ends in dots.
    pub(super) fn prose(&mut self, text: &[u8]) {
        const DOTS: &[u8] = b"...";
        if text.len() <= MAX_SHORT_BYTES {
            return self.shortstr(text);
        }
        let begins_character = |byte: &u8| byte & 0xC0 != 0x80;
        let end = text[..=MAX_SHORT_BYTES - DOTS.len()].iter().rposition(begins_character).unwrap_or(0);
        self.shortstr(&[&text[..end], DOTS].concat());
    }

    pub(super) fn table(&mut self, table: TableBytes<'_>) {
        self.longstr(table.0);
    }

    /// Ends a run of bits.
    #[inline]
    fn bytes(&mut self) -> &mut Vec<u8> {
        self.mask = 0;
        self.out
    }
}
