//! The metrics of shovels.

use super::page::Page;
use crate::management::call::Call;
use crate::management::failure::Failure;
use crate::shovel::{Shovels, State, Status};

/// A name, its help, and how to read it.
type Family = (&'static str, &'static str, fn(&Status) -> u64);

const FAMILIES: [Family; 6] = [
    ("leveret_shovel_down", "Shovels with an end that has failed", |it| (it.state == State::Down).into()),
    ("leveret_shovel_blocked", "Shovels whose destination takes nothing", |it| {
        (it.state == State::Blocked).into()
    }),
    ("leveret_shovel_pending", "Messages taken from a source and not yet confirmed", |it| it.pending),
    ("leveret_shovel_forwarded_total", "Messages that a destination has confirmed", |it| it.forwarded),
    ("leveret_shovel_unroutable_total", "Messages that a destination routed to no queue", |it| it.unroutable),
    ("leveret_shovel_failures_total", "Times that an end was lost or not reached", |it| it.failures),
];

/// Writes a series for each shovel if `is_each`, and otherwise the sums of the gauges. A broker with no shovels
/// has none of these.
pub(super) async fn write(page: &mut Page<'_>, call: &Call, is_each: bool) -> Result<(), Failure> {
    let parameters = call.vhosts()?.into_iter().flat_map(|vhost| call.core().parameters.of(&vhost));
    let shovels =
        Vec::from_iter(parameters.map(|parameter| (Shovels::status(call.core(), &parameter), parameter)));
    if shovels.is_empty() {
        return Ok(());
    }
    for (name, help, read) in FAMILIES {
        if is_each {
            page.family(name, help).await?;
            for (status, it) in &shovels {
                page.series(name, &[("vhost", &it.vhost.name), ("shovel", &it.name)], read(status)).await?;
            }
        } else if !name.ends_with("_total") {
            let sum: u64 = shovels.iter().map(|(status, _)| read(status)).sum();
            page.single(name, help, sum).await?;
        }
    }
    Ok(())
}
