//! The one place where loom's types are swapped in, with stand-ins for crates that loom cannot see into.

#[cfg(leveret_loom)]
pub use imp::ALLOWS_STALE_LOADS;
pub(crate) use imp::*;

#[cfg(not(leveret_loom))]
mod imp {
    pub(crate) use std::sync::Arc;
    #[cfg(not(target_os = "linux"))]
    pub(crate) use std::sync::Condvar;
    pub(crate) use std::sync::Mutex;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence};
    pub(crate) use std::thread_local;

    pub(crate) use arc_swap::ArcSwap;
    pub(crate) use atomic_waker::AtomicWaker;

    pub type Loaded<T> = arc_swap::Guard<std::sync::Arc<T>>;

    /// `std`'s cell behind the closures through which loom checks every access.
    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        #[inline]
        pub(crate) fn new(value: T) -> UnsafeCell<T> {
            UnsafeCell(std::cell::UnsafeCell::new(value))
        }

        #[inline(always)]
        pub(crate) fn with<R>(&self, access: impl FnOnce(*const T) -> R) -> R {
            access(self.0.get())
        }

        #[inline(always)]
        pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

/// Each stand-in is one operation that loom sees, and promises no more order than the real thing.
/// Its `std` mutex is only a cell: loom never switches threads while one is held.
#[cfg(leveret_loom)]
mod imp {
    use std::cell::Cell;
    use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Release};
    use std::task::Waker;

    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, fence};
    pub(crate) use loom::sync::{Arc, Condvar, Mutex};
    pub(crate) use loom::thread_local;

    std::thread_local! {
        /// Whether a load may give any value that the memory model allows, or only the newest. Loom tries each
        /// of the older values in turn, which is more than the largest models can afford.
        pub static ALLOWS_STALE_LOADS: Cell<bool> = const { Cell::new(true) };
    }

    /// Loom's atomic, with a load that heeds `ALLOWS_STALE_LOADS`.
    macro_rules! atomic {
        ($name:ident, $value:ty) => {
            #[derive(Default)]
            pub(crate) struct $name(loom::sync::atomic::$name);

            impl $name {
                pub(crate) fn new(value: $value) -> $name {
                    $name(value.into())
                }

                pub(crate) fn load(&self, order: Ordering) -> $value {
                    if ALLOWS_STALE_LOADS.get() {
                        return self.0.load(order);
                    }
                    // An exchange always reads the newest value, and this one changes none.
                    let (Ok(value) | Err(value)) =
                        self.0.compare_exchange(<$value>::MAX, <$value>::MAX, order, order);
                    value
                }
            }

            impl std::ops::Deref for $name {
                type Target = loom::sync::atomic::$name;

                fn deref(&self) -> &Self::Target {
                    &self.0
                }
            }
        };
    }

    atomic!(AtomicU64, u64);
    atomic!(AtomicUsize, usize);

    pub(crate) struct AtomicWaker {
        state: AtomicUsize,
        waker: std::sync::Mutex<Option<Waker>>,
    }

    impl AtomicWaker {
        pub(crate) fn new() -> AtomicWaker {
            AtomicWaker { state: AtomicUsize::new(0), waker: None.into() }
        }

        fn exchange(&self, waker: Option<Waker>) -> Option<Waker> {
            self.state.swap(0, AcqRel);
            std::mem::replace(&mut self.waker.lock().unwrap(), waker)
        }

        pub(crate) fn register(&self, waker: &Waker) {
            self.exchange(Some(waker.clone()));
        }

        pub(crate) fn wake(&self) {
            self.take().into_iter().for_each(Waker::wake);
        }

        pub(crate) fn take(&self) -> Option<Waker> {
            self.exchange(None)
        }
    }

    pub type Loaded<T> = Box<std::sync::Arc<T>>;

    /// Keeps every version, so that a reader which nothing orders may get an old one.
    pub(crate) struct ArcSwap<T> {
        newest: AtomicUsize,
        versions: std::sync::Mutex<Vec<std::sync::Arc<T>>>,
    }

    impl<T> ArcSwap<T> {
        pub(crate) fn new(value: std::sync::Arc<T>) -> ArcSwap<T> {
            ArcSwap { newest: AtomicUsize::new(0), versions: vec![value].into() }
        }

        pub(crate) fn load(&self) -> Loaded<T> {
            let version: usize = self.newest.load(Acquire);
            Box::new(self.versions.lock().unwrap()[version].clone())
        }

        pub(crate) fn store(&self, value: std::sync::Arc<T>) {
            self.versions.lock().unwrap().push(value);
            let version: usize = self.versions.lock().unwrap().len() - 1;
            self.newest.store(version, Release);
        }
    }
}
