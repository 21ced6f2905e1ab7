//! The routes for what RabbitMQ has and Leveret does not.
//!
//! Each answers as a RabbitMQ with none of that thing would: a list is empty, and removing a protection
//! succeeds. A request to make one is refused, with the reason.

use crate::management::call::Call;
use crate::management::definitions::unsupported;
use crate::management::failure::{Failure, OrMissing, Reply, done};
use crate::management::listing::{self, Item};

impl Item for () {}

/// Checks that the node, virtual host and user in the path are there.
fn check_path(call: &Call) -> Result<(), Failure> {
    call.check_node()?;
    call.vhosts()?;
    call.param("user").map_or(Ok(()), |user| call.core().access.user(user).map(drop).or_missing())
}

pub async fn none(call: Call) -> Reply {
    check_path(&call)?;
    listing::list(&call, || Ok(Vec::new()), |&()| ()).await
}

/// For a request whose aim holds already, such as to start a virtual host.
pub async fn already_so(call: Call) -> Reply {
    check_path(&call).and_then(|()| done())
}

/// The settings of RabbitMQ's Erlang applications, as an Erlang list.
pub async fn erlang_settings(call: Call) -> Reply {
    let mut output = call.output("text/plain");
    output.write(b"[]\n").await?;
    output.finish().await
}

macro_rules! refusals {
    ($($name:ident: $reason:expr,)*) => {$(
        pub async fn $name(_: Call) -> Reply {
            Err(Failure::bad_request($reason))
        }
    )*};
}

refusals! {
    protection: unsupported::PROTECTION,
    replicas: "every node holds every queue; add or remove a node with /api/cluster/members",
    queue_actions: "a queue has no actions",
    cookie_login: "Leveret sets no cookies; POST /api/session gives a token",
}
