//! Bytes that lie in place when they are few, and are shared when they are many, in five whole words.
//!
//! An `enum` would do, but its tag is a single byte. The compiler then moves the rest in pieces that
//! straddle words, and reading those back just after they were written stalls the processor. That would
//! more than double the cost of a small message.
//!
//! 1. The low two bits of `word` say what the value holds. Inline, its other bits are the length and
//!    the note. Otherwise they are a pointer from `Arc::into_raw`, of which the value owns one count.
//! 2. Behind a pointer, `area` holds the note and the length of the joined bytes.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::join::{total_bytes, write_parts};

/// The most bytes that lie in place.
const INLINE_BYTES: usize = 32;

const KIND: usize = 3;
const JOINED: usize = 0;
const INLINE: usize = 1;
const BOXED: usize = 2;
const LENGTH_SHIFT: u32 = 2;
const NOTE_SHIFT: u32 = 8;

/// A note, and with it some bytes or a `B`.
#[repr(C)]
pub(crate) struct Compact<B> {
    area: Area,
    word: NonNull<u8>,
    boxed: PhantomData<Arc<B>>,
}

#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Area([u8; INLINE_BYTES]);

/// What a [`Compact`] holds beside its note.
pub(crate) enum View<'a, B> {
    Inline(&'a [u8]),
    Joined(&'a [u8]),
    Boxed(&'a B),
}

// SAFETY: it is plain bytes, an `Arc<[u8]>` or an `Arc<B>`.
unsafe impl<B: Send + Sync> Send for Compact<B> {}
// SAFETY: as above.
unsafe impl<B: Send + Sync> Sync for Compact<B> {}

impl Area {
    #[inline(always)]
    fn of(note: u64, length: usize) -> Area {
        let mut area: Area = Area([0; INLINE_BYTES]);
        area.0[..16].copy_from_slice(&(u128::from(note) | (length as u128) << 64).to_le_bytes());
        area
    }

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.0.as_chunks::<8>().0[index])
    }
}

impl<B> Compact<B> {
    /// Joins slices: in place if they and the note are small enough, and otherwise in one allocation.
    #[inline(always)]
    pub(crate) fn joined<const N: usize>(note: u64, parts: [&[u8]; N]) -> Compact<B> {
        let length: usize = total_bytes(&parts);
        if length <= INLINE_BYTES && note <= (usize::MAX >> NOTE_SHIFT) as u64 {
            let mut area: Area = Area([0; INLINE_BYTES]);
            // SAFETY: the area is new, and long enough.
            unsafe { write_parts(area.0.as_mut_ptr(), parts) };
            let word: NonZeroUsize =
                NonZeroUsize::MIN | length << LENGTH_SHIFT | (note as usize) << NOTE_SHIFT;
            return Compact { area, word: NonNull::without_provenance(word), boxed: PhantomData };
        }
        let start: *mut u8 = Arc::into_raw(Arc::<[u8]>::new_uninit_slice(length)).cast_mut().cast();
        // SAFETY: the allocation is new and unshared, and is as long as all the parts together.
        unsafe { write_parts(start, parts) };
        Compact::shared(Area::of(note, length), start, JOINED)
    }

    pub(crate) fn boxed(note: u64, value: B) -> Compact<B> {
        Compact::shared(Area::of(note, 0), Arc::into_raw(Arc::new(value)).cast_mut().cast(), BOXED)
    }

    #[inline(always)]
    fn shared(area: Area, pointer: *mut u8, kind: usize) -> Compact<B> {
        // An `Arc` keeps its value after two counts, so the value is aligned like them.
        let pointer: NonNull<u8> =
            NonNull::new(pointer).filter(|at| at.addr().get() & KIND == 0).expect("an `Arc` is aligned");
        Compact { area, word: pointer.map_addr(|address| address | kind), boxed: PhantomData }
    }

    #[inline(always)]
    fn kind(&self) -> usize {
        self.word.addr().get() & KIND
    }

    #[inline(always)]
    pub(crate) fn note(&self) -> u64 {
        if self.kind() == INLINE { (self.word.addr().get() >> NOTE_SHIFT) as u64 } else { self.area.word(0) }
    }

    /// How many clones share the allocation at this moment. It is 1 for bytes that lie in place.
    #[inline]
    pub(crate) fn holders(&self) -> usize {
        match self.kind() {
            INLINE => 1,
            // SAFETY: rule 1. The `Arc` is never dropped, so the value keeps its count.
            JOINED => Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(self.as_joined()) })),
            // SAFETY: as above.
            _ => Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(self.as_boxed()) })),
        }
    }

    /// Sets bits in the low byte of the note.
    #[inline(always)]
    pub(crate) fn add_to_note(&mut self, bits: u8) {
        if self.kind() == INLINE {
            self.word = self.word.map_addr(|address| address | usize::from(bits) << NOTE_SHIFT);
        } else {
            self.area = Area::of(self.area.word(0) | u64::from(bits), self.area.word(1) as usize);
        }
    }

    #[inline(always)]
    fn as_joined(&self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.word.as_ptr(), self.area.word(1) as usize)
    }

    #[inline(always)]
    fn as_boxed(&self) -> *const B {
        self.word.as_ptr().wrapping_sub(BOXED).cast()
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_, B> {
        match self.kind() {
            INLINE => View::Inline(
                &self.area.0[..usize::from(self.word.addr().get() as u8 >> LENGTH_SHIFT).min(INLINE_BYTES)],
            ),
            // SAFETY: rules 1 and 2; `joined` wrote every byte.
            JOINED => View::Joined(unsafe { &*self.as_joined() }),
            // SAFETY: rule 1.
            _ => View::Boxed(unsafe { &*self.as_boxed() }),
        }
    }
}

impl<B> Clone for Compact<B> {
    #[inline(always)]
    fn clone(&self) -> Compact<B> {
        match self.kind() {
            INLINE => {}
            // SAFETY: rule 1: this value's own count keeps the `Arc` alive.
            JOINED => unsafe { Arc::increment_strong_count(self.as_joined()) },
            // SAFETY: as above.
            _ => unsafe { Arc::increment_strong_count(self.as_boxed()) },
        }
        Compact { area: self.area, word: self.word, boxed: PhantomData }
    }
}

impl<B> Drop for Compact<B> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.kind() {
            INLINE => {}
            // SAFETY: rule 1: this gives up the value's own count.
            JOINED => unsafe { Arc::decrement_strong_count(self.as_joined()) },
            // SAFETY: as above.
            _ => unsafe { Arc::decrement_strong_count(self.as_boxed()) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clone_outlives_its_original_and_the_last_one_drops_the_value() {
        let value = Arc::new(());
        let originals = [
            Compact::joined(1, [&[7; 32]]),
            Compact::joined(1 << 60, [&[7; 30], &[], &[7; 2]]),
            Compact::boxed(2, value.clone()),
        ];
        let mut clones = originals.clone();
        drop(originals);
        clones.iter_mut().for_each(|clone| clone.add_to_note(4));

        assert_eq!(clones.each_ref().map(Compact::note), [5, 1 << 60 | 4, 6]);
        let [View::Inline(few), View::Joined(many), View::Boxed(boxed)] =
            clones.each_ref().map(Compact::view)
        else {
            panic!()
        };
        assert_eq!((few, many, Arc::strong_count(boxed)), (&[7; 32][..], &[7; 32][..], 2));
        drop(clones);
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
