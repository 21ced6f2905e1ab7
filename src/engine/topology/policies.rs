//! Policies: arguments that an operator gives to the queues and exchanges whose names match.
//!
//! Only the matching policy of the highest priority applies.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Vhost;
use super::arguments::Arguments;
use super::exchanges::{ALTERNATE, ExchangeSpec};
use super::policy::{ApplyTo, Dialect, Policy};
use super::queues::{QueueSpec, REPLY_TO};
use crate::engine::record::{self, Entries, POLICY};
use crate::error::Error;
use crate::message::Table;
use crate::queue::Rules;

const MAX_POLICIES: usize = 1000;

impl Vhost {
    /// The policies, the best priority first.
    pub fn policies(&self) -> Vec<Arc<Policy>> {
        self.policies.load().to_vec()
    }

    fn policy_of(&self, name: &str, suits: impl Fn(&Policy) -> bool) -> Option<Arc<Policy>> {
        self.policies.load().iter().find(|policy| suits(policy) && policy.pattern.matches(name)).cloned()
    }

    /// The policy of a queue.
    pub fn queue_policy(&self, name: &str, quorum: bool) -> Option<Arc<Policy>> {
        self.policy_of(name, |policy| policy.suits_queues(quorum)).filter(|_| !name.starts_with(REPLY_TO))
    }

    /// The policy of an exchange.
    pub fn exchange_policy(&self, name: &str) -> Option<Arc<Policy>> {
        self.policy_of(name, |policy| matches!(policy.apply_to, ApplyTo::All | ApplyTo::Exchanges))
            .filter(|_| !name.is_empty())
    }

    pub(super) fn rules_of(&self, name: &str, spec: &QueueSpec, quorum: bool) -> Result<Rules, Error> {
        let merged =
            self.queue_policy(name, quorum).map(|policy| policy.merged_with(&spec.arguments, quorum));
        let table = merged.as_ref().unwrap_or(&spec.arguments);
        Arguments { table, owner: &self.title("queue", name) }.rules(quorum, spec.auto_delete)
    }

    pub(super) fn alternate_of(&self, name: &str, spec: &ExchangeSpec) -> Option<Arc<str>> {
        let named = |table: &Table| table.get(ALTERNATE)?.as_str().map(Arc::from);
        named(&spec.arguments).or_else(|| named(&self.exchange_policy(name)?.definition))
    }

    /// Adds or replaces a policy, and returns whether it is new. Live queues follow it at once.
    pub async fn put_policy(&self, policy: Policy) -> Result<bool, Error> {
        policy.check_keys()?;
        Ok(self.put_policies(vec![policy]).await? > 0)
    }

    /// Adds or replaces all of `policies` or none, and returns how many are new.
    ///
    /// They take effect together. One at a time, a low policy could trim a queue that a higher one spares.
    pub async fn put_policies(&self, policies: Vec<Policy>) -> Result<usize, Error> {
        policies.iter().try_for_each(Policy::check)?;
        let added = {
            let _index = self.change()?;
            let (mut all, mut ops) = (self.policies(), Vec::new());
            let before = all.len();
            for policy in policies {
                all.retain(|other| other.name != policy.name);
                self.check_count(all.len(), MAX_POLICIES, "policies")?;
                ops.push(record::put(self.id, POLICY, policy.name.as_bytes(), &fields_of(&policy)));
                all.push(Arc::new(policy));
            }
            self.record(ops);
            let added = all.len() - before;
            self.install(all);
            added
        };
        self.follow_policies().await.map(|()| added)
    }

    /// Deletes a policy.
    pub async fn delete_policy(&self, name: &str) -> Result<(), Error> {
        {
            let _index = self.change()?;
            let mut all = self.policies();
            all.extract_if(.., |policy| policy.name == name)
                .last()
                .ok_or_else(|| self.not_found("policy", name))?;
            self.record(vec![record::delete(self.id, POLICY, name.as_bytes())]);
            self.install(all);
        }
        self.follow_policies().await
    }

    fn install(&self, mut all: Vec<Arc<Policy>>) {
        all.sort_by_cached_key(|policy| (Reverse(policy.priority), policy.name.clone()));
        self.policies.store(all);
        for exchange in self.exchanges() {
            let alternate = self.alternate_of(&exchange.name, &exchange.spec);
            if exchange.routes.load().alternate != alternate {
                exchange.routes.edit(|routes| routes.alternate = alternate);
            }
        }
        self.generation.advance();
    }

    async fn follow_policies(&self) -> Result<(), Error> {
        for declared in self.all_queues() {
            // Worked out anew after each change, in case another policy was set meanwhile.
            loop {
                let rules = self.rules_of(&declared.queue.name, &declared.spec, declared.quorum)?;
                if rules == *declared.queue.rules() || declared.queue.set_rules(rules).await.is_err() {
                    break;
                }
            }
        }
        self.sync_if(true).await
    }

    pub(super) fn restore_policies(&self, entries: &Entries) -> Result<(), Error> {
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
        record::all(entries, POLICY)
            .map(restore)
            .collect::<Result<Vec<_>, Error>>()
            .map(|all| self.install(all))
    }
}

fn fields_of(policy: &Policy) -> Table {
    Table::new()
        .with("name", policy.name.as_str())
        .with("pattern", policy.pattern.as_str())
        .with("apply_to", policy.apply_to.as_str())
        .with("priority", policy.priority)
        .with("definition", record::sealed(&policy.definition))
        .with("dialect", policy.dialect.as_str())
}
