//! Setting a virtual host's policies, and applying them to what it has.

use std::sync::Arc;

use super::Vhost;
use crate::engine::events::Event;
use crate::engine::record;
use crate::engine::topology::policies::{self, MAX_POLICIES, Tier};
use crate::engine::topology::policy::Policy;
use crate::engine::topology::queue::Declared;
use crate::engine::topology::queue_type::QueueType;
use crate::error::Error;

impl Vhost {
    /// The policies of one tier, the best priority first.
    pub fn policies(&self, tier: Tier) -> Vec<Arc<Policy>> {
        self.policies.all(tier)
    }

    /// The policy of a queue in one tier.
    pub fn queue_policy(&self, tier: Tier, name: &str, kind: QueueType) -> Option<Arc<Policy>> {
        self.policies.of_queue(tier, name, kind)
    }

    /// What a queue's policies of both tiers set together.
    pub fn effective_policy(&self, name: &str, kind: QueueType) -> Option<Arc<Policy>> {
        self.policies.effective(name, kind)
    }

    /// The policy of an exchange.
    pub fn exchange_policy(&self, name: &str) -> Option<Arc<Policy>> {
        self.policies.of_exchange(name)
    }

    /// Adds or replaces a policy, and returns whether it is new. Live queues follow it at once.
    pub async fn put_policy(&self, tier: Tier, policy: Policy) -> Result<bool, Error> {
        policy.check_keys()?;
        Ok(self.put_policies(vec![(tier, policy)]).await? > 0)
    }

    /// Adds or replaces all of `policies` or none, and returns how many are new.
    ///
    /// They take effect together. One at a time, a low policy could trim a queue that a higher one spares.
    pub async fn put_policies(&self, policies: Vec<(Tier, Policy)>) -> Result<usize, Error> {
        policies.iter().try_for_each(|(tier, policy)| tier.check(policy))?;
        let check = |name: &str| policies.iter().try_for_each(|(_, policy)| policy.matches(name).map(drop));
        self.directory.all_queues().iter().try_for_each(|declared| check(&declared.queue.name))?;
        self.exchanges().iter().try_for_each(|exchange| check(&exchange.name))?;
        let added = self.try_edit(|editor| {
            let mut tiers = Tier::ALL.map(|tier| self.policies(tier));
            let (mut added, mut ops, mut events) = (0, Vec::new(), Vec::new());
            for (tier, policy) in policies {
                let all = &mut tiers[tier as usize];
                added += usize::from(all.extract_if(.., |other| other.name == policy.name).last().is_none());
                self.directory.check_count(all.len(), MAX_POLICIES, "policies")?;
                ops.push(policies::record(tier, &policy, self.id));
                events.push(policy.event(["policy.set", "operator.policy.set"][tier as usize]));
                all.push(Arc::new(policy));
            }
            Tier::ALL
                .into_iter()
                .try_for_each(|tier| self.policies.check_room(tier, &tiers[tier as usize]))?;
            self.journal.record(ops);
            Tier::ALL.into_iter().zip(tiers).for_each(|(tier, all)| self.install_policies(tier, all));
            events.into_iter().for_each(|event| editor.note(event));
            Ok(added)
        })?;
        self.apply_policies_to_queues().await.map(|()| added)
    }

    /// Deletes a policy.
    pub async fn delete_policy(&self, tier: Tier, name: &str) -> Result<(), Error> {
        self.try_edit(|editor| {
            let mut all = self.policies(tier);
            let removed = all.extract_if(.., |policy| policy.name == name).last();
            removed.ok_or_else(|| self.directory.not_found("policy", name))?;
            self.journal.record(vec![record::delete(self.id, tier.letter(), name.as_bytes())]);
            self.install_policies(tier, all);
            editor.note(Event::new(["policy.cleared", "operator.policy.cleared"][tier as usize]).named(name));
            Ok(())
        })?;
        self.apply_policies_to_queues().await
    }

    /// Replaces the policies of a tier, and applies them to the exchanges. Only for the holder of the lock.
    pub(super) fn install_policies(&self, tier: Tier, all: Vec<Arc<Policy>>) {
        self.policies.replace(tier, all);
        self.exchanges().iter().for_each(|it| it.set_alternate(self.policies.alternate_of(it)));
        self.directory.invalidate_routes();
    }

    async fn apply_policies_to_queues(&self) -> Result<(), Error> {
        for declared in self.directory.all_queues() {
            let Declared { queue, spec, kind, .. } = &*declared;
            // Worked out anew after each change, in case another policy was set meanwhile.
            loop {
                let rules =
                    self.policies.rules_of(&queue.name, spec, *kind, &self.title("queue", &queue.name))?;
                if rules == *queue.rules() || queue.set_rules(rules).await.is_err() {
                    break;
                }
            }
        }
        self.journal.sync_if(true).await
    }
}
