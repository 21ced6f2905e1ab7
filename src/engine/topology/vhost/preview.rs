//! What a declaration or a change of policies would do. Nothing here changes anything.

use std::sync::Arc;

use super::Vhost;
use crate::engine::topology::arguments::Arguments;
use crate::engine::topology::ignored::ignored_queue_arguments;
use crate::engine::topology::policies::{Policies, Tier};
use crate::engine::topology::policy::Policy;
use crate::engine::topology::queue::{Declared, QueueSpec};
use crate::engine::topology::queue_type::QueueType;
use crate::error::Error;
use crate::queue::Rules;

/// A virtual host's policies as they would be after a change.
pub struct Proposal<'a> {
    vhost: &'a Vhost,
    policies: Policies,
    /// The names of those that are set or deleted.
    changed: Vec<(Tier, String)>,
}

impl Vhost {
    /// The policies with `set` added or replaced, and without those that `deleted` names.
    pub fn propose_policies(
        &self,
        set: &[(Tier, Policy)],
        deleted: &[(Tier, String)],
    ) -> Result<Proposal<'_>, Error> {
        set.iter().try_for_each(|(tier, policy)| tier.check(policy))?;
        let changed =
            set.iter().map(|(tier, policy)| (*tier, policy.name.clone())).chain(deleted.iter().cloned());
        let proposal = Proposal { vhost: self, policies: Policies::default(), changed: changed.collect() };
        for tier in Tier::ALL {
            let mut all = self.policies(tier);
            all.retain(|old| !proposal.changes(tier, old));
            all.extend(set.iter().filter(|new| new.0 == tier).map(|(_, policy)| Arc::new(policy.clone())));
            proposal.policies.replace(tier, all);
        }
        Ok(proposal)
    }

    /// A sentence for each argument that would have no effect on a new queue called `name`.
    pub fn preview_queue(&self, name: &str, spec: &QueueSpec) -> Result<Vec<String>, Error> {
        let title = self.title("queue", name);
        let usual = if spec.needs_classic(false).is_none() {
            self.spec().default_queue_type
        } else {
            QueueType::Classic
        };
        let kind = Arguments { table: &spec.arguments, owner: &title }.queue_type()?.unwrap_or(usual);
        Ok(ignored_queue_arguments(&spec.arguments, &self.policies.rules_of(name, spec, kind, &title)?))
    }
}

impl Proposal<'_> {
    fn changes(&self, tier: Tier, policy: &Policy) -> bool {
        self.changed.iter().any(|(its_tier, name)| *its_tier == tier && *name == policy.name)
    }

    /// A queue's policy before and after, if the change is to either of them.
    pub fn policies_of(&self, declared: &Declared) -> Result<Option<[Option<Arc<Policy>>; 2]>, Error> {
        let (name, kind) = (&declared.queue.name, declared.kind);
        self.policies.check_name(name)?;
        Ok(Tier::ALL.into_iter().find_map(|tier| {
            let both = [&self.vhost.policies, &self.policies].map(|it| it.of_queue(tier, name, kind));
            both.iter().flatten().any(|policy| self.changes(tier, policy)).then_some(both)
        }))
    }

    /// The rules that a queue would have.
    pub fn rules_of(&self, declared: &Declared) -> Result<Rules, Error> {
        let Declared { queue, spec, kind, .. } = declared;
        self.policies.rules_of(&queue.name, spec, *kind, &self.vhost.title("queue", &queue.name))
    }

    /// Whether the change is to the policy that an exchange has, or to the one that it would have.
    pub fn reaches_exchange(&self, name: &str) -> bool {
        let mut both =
            [&self.vhost.policies, &self.policies].into_iter().filter_map(|it| it.of_exchange(name));
        both.any(|policy| self.changes(Tier::Ordinary, &policy))
    }
}
