//! Joins slices in one shared allocation. Going through a `Vec` would allocate and copy twice.

use std::mem::MaybeUninit;
use std::sync::Arc;

#[inline]
pub(crate) fn concat<const N: usize>(parts: [&[u8]; N]) -> Arc<[u8]> {
    let joined: Arc<[MaybeUninit<u8>]> = Arc::new_uninit_slice(parts.iter().map(|part| part.len()).sum());
    let mut to: *mut u8 = Arc::as_ptr(&joined).cast_mut().cast();
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        // SAFETY: the allocation is new and unshared, and is as long as all the parts together.
        unsafe {
            to.copy_from_nonoverlapping(part.as_ptr(), part.len());
            to = to.add(part.len());
        }
    }
    // SAFETY: the parts have filled it from end to end.
    unsafe { joined.assume_init() }
}
