//! A virtual host's policies: arguments that an operator gives to the queues and exchanges whose names match.
//!
//! Only the matching policy of the highest priority applies, within the operator policy that is chosen likewise.

use std::cmp::Reverse;
use std::sync::Arc;

use super::arguments::Arguments;
use super::exchange::{ALTERNATE, Exchange};
use super::names::REPLY_TO;
use super::policy::{ApplyTo, Dialect, Policy};
use super::queue::{self, QueueSpec};
use super::queue_type::QueueType;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::record::{self, Entries, OPERATOR_POLICY, POLICY};
use crate::error::Error;
use crate::message::Table;
use crate::queue::Rules;
use crate::store::Op;
use crate::sync::Snapshot;

pub(super) const MAX_POLICIES: usize = 1000;

/// One of a virtual host's two sets of policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// Those that its users set.
    Ordinary,
    /// Those that an administrator sets, as limits on its queues that its users cannot raise.
    Operator,
}

/// The policies of one virtual host in each [`Tier`], the best priority first.
#[derive(Default)]
pub(super) struct Policies {
    tiers: [Snapshot<Vec<Arc<Policy>>>; 2],
    claims: [Snapshot<Option<Claim>>; 2],
}

impl Tier {
    /// Both.
    pub const ALL: [Tier; 2] = [Tier::Ordinary, Tier::Operator];

    /// What the keys of its policies start with in the store.
    pub(super) fn letter(self) -> u8 {
        [POLICY, OPERATOR_POLICY][self as usize]
    }

    /// Checks the name and the values of a policy for this tier.
    pub fn check(self, policy: &Policy) -> Result<(), Error> {
        policy.check()?;
        if self == Tier::Operator { policy.check_for_operator() } else { Ok(()) }
    }
}

impl Policies {
    pub(super) fn all(&self, tier: Tier) -> Vec<Arc<Policy>> {
        self.tiers[tier as usize].load().to_vec()
    }

    /// Only for the holder of the virtual host's lock.
    pub(super) fn replace(&self, tier: Tier, mut all: Vec<Arc<Policy>>) {
        all.sort_by_cached_key(|policy| (Reverse(policy.priority), policy.name.clone()));
        self.claims[tier as usize]
            .store(Some(DECLARATIONS.claim(all.iter().map(|policy| policy.weight()).sum())));
        self.tiers[tier as usize].store(all);
    }

    /// Refuses `all` in place of the present policies if they take more memory, and there is none.
    pub(super) fn check_room(&self, tier: Tier, all: &[Arc<Policy>]) -> Result<(), Error> {
        let weight =
            |all: &[Arc<Policy>]| all.iter().map(|it| it.weight() + it.pattern.weight()).sum::<usize>();
        if weight(all) > weight(&self.tiers[tier as usize].load()) { DECLARATIONS.check() } else { Ok(()) }
    }

    /// Refuses a new name if some policy's pattern cannot tell whether it matches.
    pub(super) fn check_name(&self, name: &str) -> Result<(), Error> {
        self.tiers
            .iter()
            .try_for_each(|all| all.load().iter().try_for_each(|policy| policy.matches(name).map(drop)))
    }

    /// New names and new policies are checked against each other, so a match can fail only between those that
    /// Leveret 0.1 stored. The policy did not apply there, and does not here.
    fn find(&self, tier: Tier, name: &str, suits: impl Fn(&Policy) -> bool) -> Option<Arc<Policy>> {
        self.tiers[tier as usize]
            .load()
            .iter()
            .find(|policy| suits(policy) && policy.matches(name).unwrap_or(false))
            .cloned()
    }

    pub(super) fn of_queue(&self, tier: Tier, name: &str, kind: QueueType) -> Option<Arc<Policy>> {
        self.find(tier, name, |policy| policy.suits_queues(kind)).filter(|_| !name.starts_with(REPLY_TO))
    }

    /// A queue's policy and operator policy as one.
    pub(super) fn effective(&self, name: &str, kind: QueueType) -> Option<Arc<Policy>> {
        match Tier::ALL.map(|tier| self.of_queue(tier, name, kind)) {
            [Some(ordinary), Some(operator)] => Some(Arc::new(ordinary.within(&operator))),
            [ordinary, operator] => ordinary.or(operator),
        }
    }

    pub(super) fn of_exchange(&self, name: &str) -> Option<Arc<Policy>> {
        self.find(Tier::Ordinary, name, |policy| matches!(policy.apply_to, ApplyTo::All | ApplyTo::Exchanges))
            .filter(|_| !name.is_empty())
    }

    /// The rules of a queue, from its arguments and its policy. `title` names it in an error.
    pub(super) fn rules_of(
        &self,
        name: &str,
        spec: &QueueSpec,
        kind: QueueType,
        title: &str,
    ) -> Result<Rules, Error> {
        let merged = self.effective(name, kind).map(|policy| policy.merged_with(&spec.arguments, kind));
        let table = merged.as_ref().unwrap_or(&spec.arguments);
        queue::rules(&Arguments { table, owner: title }, kind, spec.auto_delete)
    }

    /// The name of an exchange's alternate, from its arguments or else its policy.
    pub(super) fn alternate_of(&self, exchange: &Exchange) -> Option<Arc<str>> {
        let named = |table: &Table| table.get(ALTERNATE)?.as_str().map(Arc::from);
        named(&exchange.spec.arguments).or_else(|| named(&self.of_exchange(&exchange.name)?.definition))
    }
}

/// The record that stores `policy` in `scope`, which is its virtual host's.
pub(super) fn record(tier: Tier, policy: &Policy, scope: u64) -> Op {
    let fields = Table::new()
        .with("name", policy.name.as_str())
        .with("pattern", policy.pattern.as_str())
        .with("apply_to", policy.apply_to.as_str())
        .with("priority", policy.priority)
        .with("definition", record::nested(&policy.definition))
        .with("dialect", policy.dialect.as_str());
    record::put(scope, tier.letter(), policy.name.as_bytes(), &fields)
}

/// Reads back the policies among the `entries` of a virtual host.
pub(super) fn restore(tier: Tier, entries: &Entries) -> Result<Vec<Arc<Policy>>, Error> {
    let restore = |stored: Result<record::Record, Error>| {
        let stored = stored?;
        let dialect = stored.text("dialect").map_or(Ok(Dialect::Leveret01), Dialect::parse);
        let dialect = dialect.map_err(record::damaged)?;
        Ok(Arc::new(Policy {
            name: stored.text("name")?.into(),
            pattern: dialect.pattern(stored.text("pattern")?).map_err(record::damaged)?,
            apply_to: ApplyTo::parse(stored.text("apply_to")?).map_err(record::damaged)?,
            priority: stored.integer("priority")?,
            definition: stored.table("definition")?,
            dialect,
        }))
    };
    record::all(entries, tier.letter()).map(restore).collect()
}
