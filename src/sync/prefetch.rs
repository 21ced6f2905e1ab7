//! Asks for a cache line before it is needed.

use super::FastPath;

/// Hints that this core will soon read, or write, at `address`.
#[inline(always)]
pub(crate) fn prefetch<const TO_WRITE: bool, T>(address: *const T) {
    if !FastPath::Prefetch.is_on() {
        return;
    }
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    unsafe {
        if TO_WRITE {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
    let _unused_elsewhere: *const T = address;
}

/// Asks for every cache line of `value`.
#[inline(always)]
pub(crate) fn prefetch_all<const TO_WRITE: bool, T>(value: &T) {
    let start: *const u8 = std::ptr::from_ref(value).cast();
    (0..size_of::<T>())
        .step_by(64)
        .chain([size_of::<T>() - 1])
        .for_each(|at| prefetch::<TO_WRITE, u8>(start.wrapping_add(at)));
}
