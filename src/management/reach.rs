//! Which queues and exchanges a change of policies would reach, and what they would lose.

use std::cmp::Reverse;

use super::json::{PolicyReach, ReachedQueue};
use crate::engine::queues::{Overflow, Rules, Stats};
use crate::engine::topology::{Policy, Tier, Vhost};
use crate::error::Error;

/// How many queues and how many exchanges are named.
const MAX_LISTED: usize = 100;

/// For `set` being added or replaced, and the policies that `deleted` names being deleted. `pause` lets other
/// work run between two queues.
pub(super) async fn of_policies<F: Future<Output = ()>>(
    vhost: &Vhost,
    set: &[(Tier, Policy)],
    deleted: &[(Tier, String)],
    pause: impl Fn() -> F,
) -> Result<PolicyReach, Error> {
    let proposal = vhost.propose_policies(set, deleted)?;
    let mut reach = PolicyReach::default();
    for declared in vhost.queues() {
        pause().await;
        let Some([before, after]) = proposal.policies_of(&declared)? else { continue };
        let (queue, rules) = (&declared.queue, proposal.rules_of(&declared)?);
        let Ok(stats) = queue.stats().await else { continue };
        let row = ReachedQueue {
            name: queue.name.to_string(),
            policy_before: before.map(|policy| policy.name.clone()),
            policy_after: after.map(|policy| policy.name.clone()),
            ..effects(&stats, &queue.rules(), &rules)
        };
        reach.queue_count += 1;
        reach.messages_dropped += row.messages_dropped;
        reach.queues_expiring += u64::from(row.expires.is_some());
        reach.streams_shortened += u64::from(row.max_age.is_some());
        reach.queues.push(row);
        if reach.queues.len() == 2 * MAX_LISTED {
            keep_worst(&mut reach.queues);
        }
    }
    keep_worst(&mut reach.queues);
    for exchange in vhost.exchanges() {
        pause().await;
        if proposal.reaches_exchange(&exchange.name) {
            reach.exchange_count += 1;
            reach.exchanges.extend((reach.exchanges.len() < MAX_LISTED).then(|| exchange.name.to_string()));
        }
    }
    Ok(reach)
}

fn keep_worst(queues: &mut Vec<ReachedQueue>) {
    queues.sort_by_key(|it| Reverse((it.messages_dropped, it.expires.or(it.max_age).is_some(), it.messages)));
    queues.truncate(MAX_LISTED);
}

/// What going from the rules `old` to `new` does to a queue that holds `stats`.
fn effects(stats: &Stats, old: &Rules, new: &Rules) -> ReachedQueue {
    let (count, bytes) = (stats.ready.count, stats.ready.body_bytes);
    let over_length = new.max_length.map_or(0, |max| count.saturating_sub(max));
    // Bodies are taken to be of one size, as the queue would have to be read to know better.
    let over_bytes = (new.max_bytes.or(new.stream.and_then(|it| it.max_bytes)))
        .filter(|max| bytes > *max)
        .map_or(0, |max| (u128::from(bytes - max) * u128::from(count)).div_ceil(bytes.into()) as u64);
    let (excess, drops) = (over_length.max(over_bytes), new.overflow == Overflow::DropHead);
    let shortened = |old: Option<u64>, new: Option<u64>| new.filter(|new| old.is_none_or(|old| *new < old));
    let age_ms = |rules: &Rules| rules.stream.and_then(|it| it.max_age_us).map(|age_us| age_us / 1000);
    ReachedQueue {
        messages: count + stats.unacked + stats.delayed,
        messages_dropped: if drops { excess } else { 0 },
        is_estimate: drops && over_bytes > 0,
        refuses: !drops && (excess > 0 || new.max_length == Some(count)),
        dead_letter_exchange: new.dead_letter_exchange.clone(),
        message_ttl: shortened(old.message_ttl_ms, new.message_ttl_ms),
        max_age: shortened(age_ms(old), age_ms(new)),
        expires: shortened(old.expires_ms, new.expires_ms).filter(|_| stats.consumers.is_empty()),
        ..ReachedQueue::default()
    }
}
