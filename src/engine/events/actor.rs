//! On whose behalf the engine works at this moment.
//!
//! A door sets the actor around its call, as one would a tracing span, so that no operation has to pass it on.
//! It holds for the caller's own thread. Work that another thread may finish, such as a queue's deletion, has to
//! take the actor along.

use std::cell::RefCell;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

thread_local! {
    static CURRENT: RefCell<Option<Actor>> = const { RefCell::new(None) };
}

/// A client. Where there is none, the broker acts by itself or for the program that embeds it.
#[derive(Clone, Debug)]
pub struct Actor {
    /// The name that it has logged in with, or has tried to.
    pub user: Arc<str>,
    /// Its end of the socket.
    pub address: SocketAddr,
}

/// Puts the earlier actor back when dropped.
struct Restore(Option<Actor>);

impl Actor {
    /// The one that this thread works for.
    pub fn current() -> Option<Actor> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Runs `work` on behalf of `actor`.
    pub fn during<T>(actor: Option<Actor>, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(replace(actor));
        work()
    }

    /// Runs `work` on behalf of `actor`, on whichever thread polls it.
    pub async fn scope<T>(actor: Option<Actor>, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| Actor::during(actor.clone(), || work.as_mut().poll(context))).await
    }
}

/// A thread that is ending has no actor any more.
fn replace(actor: Option<Actor>) -> Option<Actor> {
    CURRENT.try_with(|current| current.replace(actor)).ok().flatten()
}

impl Drop for Restore {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}
