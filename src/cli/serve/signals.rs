//! The signals that stop the broker or reload its certificates.
//!
//! While the broker starts, SIGTERM and SIGINT end the process at once, with status 0. Recovery and an import
//! can take minutes, no client has been served yet, and the store is safe against a kill at any moment.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::{flag, iterator};

pub(super) struct Signals {
    received: iterator::Signals,
    is_starting: Arc<AtomicBool>,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Signals> {
        let is_starting = Arc::new(AtomicBool::new(true));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(signal, 0, Arc::clone(&is_starting))?;
        }
        Ok(Signals { received: iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?, is_starting })
    }

    /// From now on a signal waits for [`wait_for_stop`](Signals::wait_for_stop).
    pub(super) fn finish_start(&self) {
        self.is_starting.store(false, Ordering::SeqCst);
    }

    /// What makes [`wait_for_stop`](Signals::wait_for_stop) return, from any thread.
    #[cfg(feature = "cluster")]
    pub(super) fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let handle = self.received.handle();
        move || handle.close()
    }

    /// Returns at SIGTERM or SIGINT, and calls `reload` for each SIGHUP before that.
    pub(super) fn wait_for_stop(&mut self, mut reload: impl FnMut()) {
        self.received.forever().take_while(|signal| *signal == SIGHUP).for_each(|_| reload());
    }
}
