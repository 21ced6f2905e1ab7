//! Bytes that lie in place when they are few, and are shared when they are many, in five whole words.
//!
//! An `enum` would do, but its tag is a single byte. The compiler then moves the rest in pieces that
//! straddle words, and reading those back just after they were written stalls the processor. That would
//! more than double the cost of a small message. For the same reason a clone or a drop passes words, and not the
//! value's address, to whatever it calls: the value can then stay in registers.
//!
//! 1. The low two bits of `word` say what the value holds. Inline, its other bits are the length, the
//!    note, and the length of the *tail*, which is the last of the slices that were joined. Otherwise
//!    they are a pointer from `Arc::into_raw`, of which the value owns one count.
//! 2. Behind a pointer, `area` holds the note, the length of the joined bytes, and that of their tail.
//! 3. Behind a pointer to a value of any type, `area` holds the note, the address of the [`Widen`] for that
//!    type, the value's size, and a few bytes. If there are more bytes, the value is a [`Labelled`].

use std::any::Any;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::join::{read_padded, total_bytes, write_parts};
use super::prefetch::prefetch;

/// The most bytes that lie in place.
const INLINE_BYTES: usize = 32;

const KIND: usize = 3;
const JOINED: usize = 0;
const INLINE: usize = 1;
const BOXED: usize = 2;
const VALUE: usize = 3;
const LENGTH_SHIFT: u32 = 2;
const NOTE_SHIFT: u32 = 8;
const TAIL_SHIFT: u32 = usize::BITS - 8;
const MAX_INLINE_NOTE: usize = usize::MAX >> 16;

/// Where the parts of rule 3 lie in `area`, after the note and the function.
const SIZE_AT: usize = 16;
const LENGTH_AT: usize = 19;
const BYTES_AT: usize = 20;
/// A larger value counts as this large.
const MAX_SIZE_BYTES: usize = (1 << 24) - 1;
/// In place of the length.
const IS_LABELLED: u8 = u8::MAX;

type AnyValue = dyn Any + Send + Sync;
pub(crate) type SharedValue = Arc<AnyValue>;

/// Gives a pointer to a value its type back.
type Widen = fn(*const u8) -> *const AnyValue;

fn widen<T: Any + Send + Sync>(pointer: *const u8) -> *const AnyValue {
    pointer.cast::<T>()
}

/// A value with bytes that do not fit in place.
struct Labelled<B> {
    bytes: Box<[u8]>,
    /// Is not labelled itself.
    value: Compact<B>,
}

/// A [`Compact`] that holds a value.
pub(crate) struct ValueView<'a, B>(&'a Compact<B>);

/// A note, and with it some bytes, a `B`, or bytes and a value of any type.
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
    Value(ValueView<'a, B>),
}

// SAFETY: it is plain bytes, an `Arc<[u8]>`, an `Arc<B>` or a `SharedValue`.
unsafe impl<B: Send + Sync> Send for Compact<B> {}
// SAFETY: as above.
unsafe impl<B: Send + Sync> Sync for Compact<B> {}

impl Area {
    #[inline(always)]
    fn of(note: u64, length: usize) -> Area {
        Area::of_halves([u128::from(note) | (length as u128) << 64, 0])
    }

    #[inline(always)]
    fn of_halves([low, high]: [u128; 2]) -> Area {
        let mut area: Area = Area([0; INLINE_BYTES]);
        area.0[..16].copy_from_slice(&low.to_le_bytes());
        area.0[16..].copy_from_slice(&high.to_le_bytes());
        area
    }

    #[inline(always)]
    fn half(&self, index: usize) -> u128 {
        u128::from_le_bytes(self.0.as_chunks::<16>().0[index])
    }

    #[inline(always)]
    fn by_words(&self) -> Area {
        Area::of_halves([self.half(0), self.half(1)])
    }

    /// `parts` must fit.
    #[inline(always)]
    fn of_parts<const N: usize>(parts: [&[u8]; N]) -> Area {
        let length: usize = total_bytes(&parts);
        assert!(length <= INLINE_BYTES);
        // A body by itself is put together in registers.
        if let Some(last) = parts.last().filter(|last| last.len() == length) {
            return Area::of_halves(match last.split_first_chunk::<16>() {
                Some((first, rest)) => [u128::from_le_bytes(*first), read_padded(rest)],
                None => [read_padded(last), 0],
            });
        }
        let mut area: Area = Area([0; INLINE_BYTES]);
        // SAFETY: the area is new, and long enough.
        unsafe { write_parts(area.0.as_mut_ptr(), parts) };
        area.by_words()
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
        let (length, tail_bytes): (usize, usize) = (total_bytes(&parts), parts[N - 1].len());
        if length <= INLINE_BYTES && note <= MAX_INLINE_NOTE as u64 {
            let area: Area = Area::of_parts(parts);
            let word: NonZeroUsize = NonZeroUsize::MIN
                | length << LENGTH_SHIFT
                | (note as usize) << NOTE_SHIFT
                | tail_bytes << TAIL_SHIFT;
            return Compact { area, word: NonNull::without_provenance(word), boxed: PhantomData };
        }
        let start: *mut u8 = Arc::into_raw(Arc::<[u8]>::new_uninit_slice(length)).cast_mut().cast();
        // SAFETY: the allocation is new and unshared, and is as long as all the parts together.
        unsafe { write_parts(start, parts) };
        Compact::shared(Area::of_halves([Area::of(note, length).half(0), tail_bytes as u128]), start, JOINED)
    }

    pub(crate) fn boxed(note: u64, value: B) -> Compact<B> {
        Compact::shared(Area::of(note, 0), Arc::into_raw(Arc::new(value)).cast_mut().cast(), BOXED)
    }

    /// Holds `value` and no bytes.
    #[inline(always)]
    pub(crate) fn value<T: Any + Send + Sync>(note: u64, value: Arc<T>) -> Compact<B> {
        let mut area: Area = Area::of(note, (widen::<T> as Widen as *const ()).expose_provenance());
        let size: u64 = size_of::<T>().min(MAX_SIZE_BYTES) as u64;
        area.0[SIZE_AT..SIZE_AT + 8].copy_from_slice(&size.to_le_bytes());
        Compact::shared(area, Arc::into_raw(value).cast_mut().cast(), VALUE)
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
        if self.kind() == INLINE {
            (self.word.addr().get() >> NOTE_SHIFT & MAX_INLINE_NOTE) as u64
        } else {
            self.area.word(0)
        }
    }

    /// How many clones share the allocation at this moment. It is 1 for bytes that lie in place.
    #[inline]
    pub(crate) fn holders(&self) -> usize {
        match self.kind() {
            INLINE => 1,
            // SAFETY: rule 1. The `Arc` is never dropped, so the value keeps its count.
            JOINED => Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(self.as_joined()) })),
            // SAFETY: as above.
            BOXED => Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(self.as_boxed()) })),
            // SAFETY: as above.
            _ => Arc::strong_count(&ManuallyDrop::new(unsafe { Arc::from_raw(self.as_value()) })),
        }
    }

    /// Asks for the cache lines of the count and the first bytes, unless it lies in place.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        if self.kind() != INLINE {
            prefetch::<true, _>(self.word.as_ptr().wrapping_sub(2 * size_of::<usize>()));
            prefetch::<false, _>(self.word.as_ptr().wrapping_add(48));
        }
    }

    /// Sets bits in the low byte of the note.
    #[inline(always)]
    pub(crate) fn add_to_note(&mut self, bits: u8) {
        if self.kind() == INLINE {
            self.word = self.word.map_addr(|address| address | usize::from(bits) << NOTE_SHIFT);
        } else {
            let note: u64 = self.area.word(0) | u64::from(bits);
            self.area.0[..8].copy_from_slice(&note.to_le_bytes());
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

    /// # Safety
    ///
    /// The kind is `VALUE`.
    #[inline(always)]
    unsafe fn as_value(&self) -> *const AnyValue {
        let address: *const () = ptr::with_exposed_provenance(self.area.word(1) as usize);
        // SAFETY: rule 3: `value` put the address of a `Widen` there.
        let widen: Widen = unsafe { std::mem::transmute::<*const (), Widen>(address) };
        widen(self.word.as_ptr().wrapping_sub(VALUE))
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_, B> {
        // Tests of single bits, as a `match` on the kind would jump through a table.
        let address: usize = self.word.addr().get();
        if self.kind() == INLINE {
            View::Inline(&self.area.0[..usize::from(address as u8 >> LENGTH_SHIFT).min(INLINE_BYTES)])
        } else if address & BOXED == 0 {
            // SAFETY: rules 1 and 2; `joined` wrote every byte.
            View::Joined(unsafe { &*self.as_joined() })
        } else if address & INLINE == 0 {
            // SAFETY: rule 1.
            View::Boxed(unsafe { &*self.as_boxed() })
        } else {
            View::Value(ValueView(self))
        }
    }

    /// The same value. A plain move is a copy of memory, and a chain of those goes through the stack at each step.
    /// Once one step reads the words, the compiler keeps them in registers for the whole chain.
    #[inline(always)]
    pub(crate) fn by_words(self) -> Compact<B> {
        let moved = Compact { area: self.area.by_words(), word: self.word, boxed: PhantomData };
        std::mem::forget(self);
        moved
    }

    /// The last of the slices that were [`joined`](Compact::joined), if that made this value.
    #[inline(always)]
    pub(crate) fn tail(&self) -> Option<&[u8]> {
        let address: usize = self.word.addr().get();
        let (start, length, tail_bytes): (*const u8, usize, usize) = if self.kind() == INLINE {
            (self.area.0.as_ptr(), usize::from(address as u8 >> LENGTH_SHIFT), address >> TAIL_SHIFT)
        } else if address & BOXED == 0 {
            (self.word.as_ptr(), self.area.word(1) as usize, self.area.word(2) as usize)
        } else {
            return None;
        };
        // SAFETY: rules 1 and 2: `joined` wrote `length` bytes there, of which these are the last.
        Some(unsafe { std::slice::from_raw_parts(start.add(length - tail_bytes), tail_bytes) })
    }

    /// Whether both lie in place, and have the same note, the same lengths, and the same first `start_bytes`.
    #[inline(always)]
    pub(crate) fn is_like(&self, other: &Compact<B>, start_bytes: usize) -> bool {
        let differs = |half: usize| {
            let bits: u32 = 8 * start_bytes.saturating_sub(16 * half).min(16) as u32;
            (self.area.half(half) ^ other.area.half(half)) & !u128::MAX.unbounded_shl(bits)
        };
        other.kind() == INLINE && self.word == other.word && differs(0) | differs(1) == 0
    }

    /// Adds a count to the `Arc` of the value that has this `word`, and this second word in its area, or takes one away.
    ///
    /// # Safety
    ///
    /// That value does not lie in place, and owns a count, which it gives up unless `ADDS`.
    #[inline(never)]
    unsafe fn count<const ADDS: bool>(word: NonNull<u8>, second: u64) {
        /// # Safety
        ///
        /// As above.
        #[inline(always)]
        unsafe fn change<T: ?Sized>(pointer: *const T, adds: bool) {
            // SAFETY: the caller's promise.
            unsafe {
                if adds { Arc::increment_strong_count(pointer) } else { Arc::decrement_strong_count(pointer) }
            }
        }
        let this =
            ManuallyDrop::new(Compact::<B> { area: Area::of(0, second as usize), word, boxed: PhantomData });
        // SAFETY: rule 1, and the caller's promise. No pointer needs more of the area than its second word.
        unsafe {
            match this.kind() {
                JOINED => change(this.as_joined(), ADDS),
                BOXED => change(this.as_boxed(), ADDS),
                _ => change(this.as_value(), ADDS),
            }
        }
    }
}

impl<'a, B: Send + Sync + 'static> ValueView<'a, B> {
    #[inline(always)]
    fn labelled(&self) -> Option<&'a Labelled<B>> {
        let pointer: *const Labelled<B> = self.0.word.as_ptr().wrapping_sub(VALUE).cast();
        // SAFETY: rules 1 and 3: only `with_bytes` sets the mark, and it has put a `Labelled` there.
        (self.0.area.0[LENGTH_AT] == IS_LABELLED).then(|| unsafe { &*pointer })
    }

    /// What points at the value itself.
    #[inline(always)]
    fn holder(&self) -> &'a Compact<B> {
        self.labelled().map_or(self.0, |labelled| &labelled.value)
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> &'a dyn Any {
        // SAFETY: the holder's kind is `VALUE`, and its count keeps the value alive.
        unsafe { &*self.holder().as_value() }
    }

    pub(crate) fn share(&self) -> SharedValue {
        // SAFETY: the holder's kind is `VALUE`. The clone is never dropped, so its count passes to the `Arc`.
        unsafe { Arc::from_raw(ManuallyDrop::new(self.holder().clone()).as_value()) }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &'a [u8] {
        match self.labelled() {
            Some(labelled) => &labelled.bytes,
            None => &self.0.area.0[BYTES_AT..][..self.0.area.0[LENGTH_AT].into()],
        }
    }

    /// The size of the value, and of any bytes that do not lie in place.
    #[inline(always)]
    pub(crate) fn size_bytes(&self) -> usize {
        self.0.area.word(SIZE_AT / 8) as usize & MAX_SIZE_BYTES
    }

    /// The same value, with another note and with `parts` for its bytes.
    pub(crate) fn with_bytes(&self, note: u64, parts: [&[u8]; 3]) -> Compact<B> {
        let (mut value, length) = (self.holder().clone(), total_bytes(&parts));
        if length > INLINE_BYTES - BYTES_AT {
            let size: usize = ValueView(&value).size_bytes() + size_of::<Labelled<B>>() + length;
            let mut outer = Compact::value(note, Arc::new(Labelled { bytes: parts.concat().into(), value }));
            outer.area.0[SIZE_AT..LENGTH_AT].copy_from_slice(&size.min(MAX_SIZE_BYTES).to_le_bytes()[..3]);
            outer.area.0[LENGTH_AT] = IS_LABELLED;
            return outer;
        }
        value.area.0[..8].copy_from_slice(&note.to_le_bytes());
        value.area.0[LENGTH_AT] = length as u8;
        value.area.0[BYTES_AT..]
            .iter_mut()
            .zip(parts.into_iter().flatten())
            .for_each(|(to, byte)| *to = *byte);
        value
    }
}

impl<B> Clone for Compact<B> {
    #[inline(always)]
    fn clone(&self) -> Compact<B> {
        if self.kind() != INLINE {
            // SAFETY: rule 1: this value's own count keeps the `Arc` alive.
            unsafe { Compact::<B>::count::<true>(self.word, self.area.word(1)) };
        }
        Compact { area: self.area.by_words(), word: self.word, boxed: PhantomData }
    }
}

impl<B> Drop for Compact<B> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.kind() != INLINE {
            // SAFETY: rule 1: this gives up the value's own count.
            unsafe { Compact::<B>::count::<false>(self.word, self.area.word(1)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_keeps_its_type_under_any_bytes_and_is_dropped_once() {
        #[repr(align(128))]
        struct Wide(Arc<()>);
        let witness = Arc::new(());
        let mut compact = Compact::<()>::value(1, Arc::new(Wide(witness.clone())));
        for length in [0, 12, 13, 300, 5] {
            let View::Value(before) = compact.view() else { panic!() };
            compact = before.with_bytes(length as u64, [&vec![7; length], &[], &[]]).clone();

            let View::Value(after) = compact.view() else { panic!() };
            assert_eq!((compact.note(), after.bytes()), (length as u64, &vec![7; length][..]));
            assert!(Arc::ptr_eq(&after.get().downcast_ref::<Wide>().unwrap().0, &witness));
            assert!(after.share().is::<Wide>() && after.size_bytes() >= 128);
        }
        drop(compact);
        assert_eq!(Arc::strong_count(&witness), 1);
    }

    #[test]
    fn bytes_in_place_are_alike_up_to_the_first_that_differs() {
        let bytes: [u8; 32] = std::array::from_fn(|at| at as u8 + 1);
        let model = Compact::<()>::joined(1, [&bytes, &[]]);
        for at in 0..32 {
            let other = Compact::joined(1, [&bytes[..at], &[0], &bytes[at + 1..], &[]]);
            assert!(other.is_like(&model, at) && !other.is_like(&model, at + 1));
            assert!(!Compact::joined(1, [&bytes[..at], &[]]).is_like(&model, 0));
        }
        assert!(model.is_like(&model, 32) && !Compact::joined(2, [&bytes, &[]]).is_like(&model, 0));
    }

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
