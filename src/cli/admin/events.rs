//! `leveret events`.

use std::time::{Duration, UNIX_EPOCH};

use clap::Args;

use super::output::{Format, cell};
use crate::cli::client::segment;
use crate::cli::target::Scope;
use crate::error::Error;
use crate::management::json::Event;

/// Show who did what lately: changes, purges and refused logins
#[derive(Args)]
pub(in crate::cli) struct Options {
    /// Only events of this kind, such as queue or queue.purged
    kind: Option<String>,
    /// Only what this user did
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Show at most this many, the latest
    #[arg(long, short = 'n', value_name = "N", default_value_t = 100)]
    count: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(options: &Options) -> Result<(), Error> {
    let (api, vhost) = options.scope.resolve()?;
    let [kind, user, vhost] =
        [&options.kind, &options.user, &vhost].map(|text| segment(text.as_deref().unwrap_or_default()));
    let mut events = api.get(&format!("/api/events?event={kind}&user={user}&vhost={vhost}"))?;
    if let Some(all) = events.as_array_mut() {
        all.drain(..all.len().saturating_sub(options.count));
    }
    let head = ["TIME", "EVENT", "USER", "ADDRESS", "VHOST", "NAME", "DETAILS"];
    options.format.print(&events, head, |it: Event| {
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(it.timestamp));
        let [user, address, vhost, name] =
            [it.user, it.address, it.vhost, it.name].map(Option::unwrap_or_default);
        [time.to_string(), it.event, user, address, vhost, name, cell(&it.details)]
    })
}
