//! The allocator of the `leveret` binary. `main.rs` includes this file, and the library does not, so a program
//! that embeds the engine keeps its own allocator.
//!
//! It is mimalloc. The others that `docs/performance.md` measures are no faster, and it has three advantages:
//!
//! - A body is usually freed by another thread than the one that allocated it. mimalloc does that with no lock.
//! - All threads share its address space. glibc reserves 64 MiB for each, which exhausts a `ulimit -v` long
//!   before messages reach the memory limit.
//! - It can give free pages back to the system from any thread.
//!
//! mimalloc gives pages back only during later calls, so a broker that went quiet after a burst would keep them.
//! The thread `leveret-purge` does it instead:
//!
//! 1. A free that finds `HAS_FREED` clear sets it and wakes the thread. Other frees only read it.
//! 2. The thread clears the flag until it stays clear for a `LULL`, or `MAX_LULLS` have passed. Then it purges, and
//!    parks. An idle process never wakes it.
//!
//! The flag guards no data, so it is relaxed and has no loom model. At worst, a free that races the clearing has
//! its pages returned after the next free.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use mimalloc::MiMalloc;

/// Free pages are kept for reuse until nothing has been freed for this long.
const LULL: Duration = Duration::from_millis(250);
/// A busy process has them returned after this many times that.
const MAX_LULLS: u32 = 12;

static HAS_FREED: CachePadded<AtomicBool> = CachePadded::new(AtomicBool::new(false));
static PURGER: OnceLock<Thread> = OnceLock::new();

/// mimalloc, with frees reported to the purging thread.
pub struct Allocator;

// SAFETY: every call is passed on to `MiMalloc` unchanged. `note_free` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantees are those that `MiMalloc` needs.
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`, and `block` came from `MiMalloc`.
        let moved = unsafe { MiMalloc.realloc(block, layout, new_size) };
        note_free();
        moved
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { MiMalloc.dealloc(block, layout) };
        note_free();
    }
}

#[inline]
fn note_free() {
    if !HAS_FREED.load(Relaxed) {
        wake_purger();
    }
}

#[cold]
fn wake_purger() {
    if let Some(purger) = PURGER.get() {
        HAS_FREED.store(true, Relaxed);
        purger.unpark();
    }
}

/// Starts the thread that gives free pages back. If it cannot start, they go back during later allocations.
pub fn start_purging() {
    let purge = || {
        // SAFETY: it has no preconditions. Without it, `mi_collect` does nothing on a thread that never allocated.
        unsafe { libmimalloc_sys::mi_thread_init() };
        loop {
            while !HAS_FREED.load(Relaxed) {
                thread::park();
            }
            await_lull();
            HAS_FREED.store(false, Relaxed);
            // SAFETY: it may be called on any thread, and touches only free memory.
            unsafe { libmimalloc_sys::mi_collect(true) };
        }
    };
    if let Ok(handle) = thread::Builder::new().name("leveret-purge".into()).spawn(purge) {
        PURGER.get_or_init(|| handle.thread().clone());
    }
}

fn await_lull() {
    for _ in 0..MAX_LULLS {
        HAS_FREED.store(false, Relaxed);
        thread::sleep(LULL);
        if !HAS_FREED.load(Relaxed) {
            return;
        }
    }
}

/// Keeps both allocators from reserving address space that `ulimit -v` and `ulimit -d` would count. It runs
/// before `main`, since Rust's runtime allocates before that.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static LIMIT_RESERVATIONS: extern "C" fn() = {
    /// `mi_option_arena_reserve` in `mimalloc.h`, which the bindings leave out. Its default is 1 GiB.
    const ARENA_RESERVE_KIB: libmimalloc_sys::mi_option_t = 23;
    /// `mi_option_arena_max_object_size`. A larger block is mapped by itself, and unmapped when it is freed.
    const ARENA_MAX_OBJECT_KIB: libmimalloc_sys::mi_option_t = 45;

    /// `mi_option_arena_eager_commit`. Without it, `ulimit -d` counts only the part of an arena that has been used.
    const ARENA_EAGER_COMMIT: libmimalloc_sys::mi_option_t = 4;

    extern "C" fn limit_reservations() {
        let is_capped = [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().any(|resource| {
            let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
            // SAFETY: `limit` is valid for the write.
            unsafe { libc::getrlimit(resource, &raw mut limit) };
            limit.rlim_cur != libc::RLIM_INFINITY
        });
        // Large bodies, and the buffers that they grow through, would take arenas that count against the cap for good.
        if is_capped {
            // SAFETY: options may be set while there is one thread.
            unsafe {
                libmimalloc_sys::mi_option_set_default(ARENA_MAX_OBJECT_KIB, 1 << 10);
                libmimalloc_sys::mi_option_set_default(ARENA_EAGER_COMMIT, 0);
            }
        }
        // SAFETY: options may be set while there is one thread. mimalloc doubles the size as the heap grows.
        unsafe { libmimalloc_sys::mi_option_set_default(ARENA_RESERVE_KIB, 32 << 10) };
        // The C library still uses its own `malloc`, at least once on each new thread.
        #[cfg(target_env = "gnu")]
        // SAFETY: `M_ARENA_MAX` takes any positive number, at any time.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
    }
    limit_reservations
};
