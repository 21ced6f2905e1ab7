//! Lays slices end to end, with one check of the room and no call to copy a short one.
//!
//! A delivery is a dozen short pieces. Pushing each onto a `Vec` would add a third to its cost.

use std::mem::MaybeUninit;

#[inline(always)]
pub(super) fn total_bytes<const N: usize>(parts: &[&[u8]; N]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Writes `parts` at `to`.
///
/// # Safety
///
/// `to` has room for [`total_bytes`] of them, and overlaps none.
#[inline(always)]
pub(super) unsafe fn write_parts<const N: usize>(mut to: *mut u8, parts: [&[u8]; N]) {
    // Spelt out, so that the lengths which the caller knows stay constants.
    macro_rules! write_each {
        ($($index:literal)*) => {$(
            if let Some(part) = parts.get($index) {
                // SAFETY: the caller's promise covers each part in turn.
                unsafe {
                    write(to, part);
                    to = to.add(part.len());
                }
            }
        )*};
    }
    const { assert!(N <= 16) };
    write_each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    let _end: *mut u8 = to;
}

/// # Safety
///
/// `to` has room for `part`, and does not overlap it.
#[inline(always)]
unsafe fn write(to: *mut u8, part: &[u8]) {
    let length: usize = part.len();
    if length == 0 {
        return;
    }
    // SAFETY: each branch writes within the first `length` bytes.
    unsafe {
        if length >= 8 {
            if length <= 16 {
                write_ends::<8>(to, part);
            } else if length <= 32 {
                write_ends::<16>(to, part);
            } else {
                to.copy_from_nonoverlapping(part.as_ptr(), length);
            }
        } else if length >= 4 {
            write_ends::<4>(to, part);
        } else if length >= 2 {
            write_ends::<2>(to, part);
        } else {
            write_ends::<1>(to, part);
        }
    }
}

/// Copies the first and the last `N` bytes, which is all of a part of up to twice that.
///
/// # Safety
///
/// As for [`write()`].
#[inline(always)]
unsafe fn write_ends<const N: usize>(to: *mut u8, part: &[u8]) {
    if let (Some(first), Some(last)) = (part.first_chunk::<N>(), part.last_chunk::<N>()) {
        // SAFETY: the part has at least `N` bytes, so both writes are within its length.
        unsafe {
            to.cast::<[u8; N]>().write(*first);
            to.add(part.len() - N).cast::<[u8; N]>().write(*last);
        }
    }
}

/// Up to 16 bytes as a little-endian number.
#[inline(always)]
pub(super) fn read_padded(bytes: &[u8]) -> u128 {
    // Where the two ends overlap, they agree.
    if let (Some(first), Some(last)) = (bytes.first_chunk::<8>(), bytes.last_chunk::<8>()) {
        u128::from(u64::from_le_bytes(*first))
            | u128::from(u64::from_le_bytes(*last)) << (8 * (bytes.len() - 8))
    } else if let (Some(first), Some(last)) = (bytes.first_chunk::<4>(), bytes.last_chunk::<4>()) {
        (u64::from(u32::from_le_bytes(*first))
            | u64::from(u32::from_le_bytes(*last)) << (8 * (bytes.len() - 4)))
            .into()
    } else {
        bytes.iter().rev().fold(0, |number: u32, byte| number << 8 | u32::from(*byte)).into()
    }
}

/// Writes `part` over the start of `to`.
#[inline(always)]
pub(crate) fn overwrite(to: &mut [u8], part: &[u8]) {
    // SAFETY: the slice has the part's length, and `&mut` keeps it from the part.
    unsafe { write(to[..part.len()].as_mut_ptr(), part) }
}

/// Pushes what `make` gives. Unlike `Vec::push` it makes the room first, so that the value is built where it stays.
/// One that is built on the stack and copied at once stalls the processor.
#[inline(always)]
pub(crate) fn push_with<T>(list: &mut Vec<T>, make: impl FnOnce() -> T) {
    if list.len() == list.capacity() {
        list.reserve(1);
    }
    // SAFETY: there is room for one more, which `make` cannot reach and the write fills.
    unsafe {
        list.as_mut_ptr().add(list.len()).write(make());
        list.set_len(list.len() + 1);
    }
}

/// Appends all of `parts`.
#[inline(always)]
pub(crate) fn append<const N: usize>(out: &mut Vec<u8>, parts: [&[u8]; N]) {
    let length: usize = total_bytes(&parts);
    out.reserve(length);
    let spare: &mut [MaybeUninit<u8>] = out.spare_capacity_mut();
    // SAFETY: `reserve` has made the room, which `&mut` keeps from the parts, and every byte of it is written.
    unsafe {
        write_parts(spare.as_mut_ptr().cast(), parts);
        out.set_len(out.len() + length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_every_length_come_out_end_to_end() {
        let bytes: Vec<u8> = (1..=70).collect();
        for length in 0..=bytes.len() {
            let (first, second) = bytes.split_at(length);
            let mut out = vec![0];
            append(&mut out, [first, &[], second, &[71]]);
            assert!(out.into_iter().eq(0..=71));
        }
    }
}
