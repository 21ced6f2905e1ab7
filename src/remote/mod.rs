//! An engine in another process, as the library's handles reach it.
//!
//! The handles leave commands in a mailbox, and one thread, the *driver*, does the rest. It keeps two AMQP
//! connections: one that only publishes, so that an alarm which stops it never stops an ack, and one for all else.
//! When either is lost it replaces both, declares again what the handles declared, and restarts the consumers.
//!
//! Only the driver needs the `client` feature. Without it nothing makes a [`Link`].

mod description;
#[cfg(feature = "client")]
mod driver;
mod feed;
mod link;
mod mailbox;
mod request;
mod subscription;
mod target;

pub use description::Description;
pub use link::{Confirmation, Link};
pub use mailbox::{Reply, Settler};
pub use request::{Binding, Commit, Publish, Question, Request};
pub use subscription::{Canceller, Subscription};
pub use target::{Kind, Target};

use crate::error::{Error, ErrorKind};

/// The error of a call that only an engine in this process can serve.
#[cold]
pub fn unsupported(call: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{call} needs an engine in this process, not a remote one"))
}
