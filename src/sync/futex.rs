//! Sleeping until a word changes: Linux's futex, or elsewhere a condition variable that stands in for it.

use std::time::Duration;

use super::primitives::AtomicU32;

#[derive(Default)]
pub(super) struct Futex {
    pub(super) word: AtomicU32,
    #[cfg(any(not(target_os = "linux"), leveret_loom))]
    sleepers: (super::primitives::Mutex<()>, super::primitives::Condvar),
}

#[cfg(all(target_os = "linux", not(leveret_loom)))]
impl Futex {
    /// Sleeps if the word is `expected`, until a wake, the timeout or a signal.
    pub(super) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        // Every error is one of those reasons to return, and the caller looks again.
        let _ = rustix::thread::futex::wait(
            &self.word,
            rustix::thread::futex::Flags::PRIVATE,
            expected,
            timeout.as_ref(),
        );
    }

    /// To be called after the word has changed.
    pub(super) fn wake(&self) {
        // It fails only on a bad address.
        let _ = rustix::thread::futex::wake(&self.word, rustix::thread::futex::Flags::PRIVATE, 1);
    }
}

#[cfg(any(not(target_os = "linux"), leveret_loom))]
impl Futex {
    /// Sleeps if the word is `expected`, until a wake or the timeout. Under loom no time passes.
    pub(super) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let (mutex, changed) = &self.sleepers;
        let Ok(guard) = mutex.lock() else { return };
        if self.word.load(std::sync::atomic::Ordering::Relaxed) == expected {
            match timeout {
                Some(timeout) => drop(changed.wait_timeout(guard, timeout)),
                None => drop(changed.wait(guard)),
            }
        }
    }

    /// To be called after the word has changed.
    pub(super) fn wake(&self) {
        drop(self.sleepers.0.lock());
        self.sleepers.1.notify_one();
    }
}
