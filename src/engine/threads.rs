//! Every thread of the engine and its servers starts here, with a name and the user's hook.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

/// Runs first on each new thread, with the thread's name.
pub type StartHook = Arc<dyn Fn(&str) + Send + Sync>;

/// Starts named threads, each of which first runs the user's hook.
#[derive(Clone, Default)]
pub struct Threads {
    /// The user's hook.
    pub on_start: Option<StartHook>,
}

impl Threads {
    /// Starts a thread. Linux shows the first 15 bytes of `name`.
    pub fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
        let on_start = self.on_start.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            if let Some(hook) = on_start {
                let call =
                    std::panic::AssertUnwindSafe(|| hook(thread::current().name().unwrap_or_default()));
                if std::panic::catch_unwind(call).is_err() {
                    tracing::error!("the thread start hook panicked; the thread goes on without it");
                }
            }
            run();
        })
    }
}
