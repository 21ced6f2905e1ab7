//! Policies: arguments that an operator gives to the queues and exchanges whose names match.
//!
//! Only the matching policy of the highest priority applies. Where it and a queue both give a limit
//! the lower one holds; for anything else the queue's own argument does.

use std::cmp::Reverse;
use std::sync::Arc;

use super::arguments::{Arguments, CHANGEABLE, nearest};
use super::exchanges::{ALTERNATE, ExchangeSpec};
use super::queues::{QueueSpec, REPLY_TO};
use super::{Vhost, check_name};
use crate::engine::Pattern;
use crate::engine::record::{self, Entries, POLICY};
use crate::error::Error;
use crate::message::{Table, Value};
use crate::queue::Rules;

const MAX_POLICIES: usize = 1000;
const LIMITS: [&str; 5] =
    ["x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-delivery-limit"];

/// One policy.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Its name in its virtual host.
    pub name: String,
    /// Which names it matches.
    pub pattern: Pattern,
    /// Which sort of thing it matches.
    pub apply_to: ApplyTo,
    /// The highest wins.
    pub priority: i64,
    /// Arguments, named without their `x-`.
    pub definition: Table,
}

/// Which sort of thing a policy matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyTo {
    /// Queues and exchanges.
    All,
    /// Exchanges.
    Exchanges,
    /// Queues of either type.
    Queues,
    /// Classic queues.
    ClassicQueues,
    /// Quorum queues.
    QuorumQueues,
}

impl ApplyTo {
    const ALL: [ApplyTo; 5] =
        [ApplyTo::All, ApplyTo::Exchanges, ApplyTo::Queues, ApplyTo::ClassicQueues, ApplyTo::QuorumQueues];

    /// RabbitMQ's word for it.
    pub fn as_str(self) -> &'static str {
        ["all", "exchanges", "queues", "classic_queues", "quorum_queues"][self as usize]
    }

    /// The reverse of [`as_str`](ApplyTo::as_str).
    pub fn parse(word: &str) -> Result<ApplyTo, Error> {
        let words = || ApplyTo::ALL.map(ApplyTo::as_str).join(", ");
        let found: Option<ApplyTo> = ApplyTo::ALL.into_iter().find(|choice| choice.as_str() == word);
        found.ok_or_else(|| Error::invalid(format!("apply-to '{word}' is not one of {}", words())))
    }
}

impl Policy {
    /// The keys that a definition may have.
    pub fn keys() -> impl Iterator<Item = &'static str> {
        CHANGEABLE.iter().map(|name| &name[2..]).chain([ALTERNATE])
    }

    fn check(&self) -> Result<(), Error> {
        check_name("policy", &self.name)?;
        if self.definition.is_empty() {
            return Err(Error::invalid(format!("policy '{}' has an empty definition", self.name)));
        }
        if let Some((key, _)) =
            self.definition.iter().find(|(key, _)| !Policy::keys().any(|known| known == *key))
        {
            let nearest: &str = nearest(key, Policy::keys());
            return Err(Error::invalid(format!(
                "'{key}' is not a recognised policy setting; the nearest is '{nearest}'"
            )));
        }
        let owner: String = format!("policy '{}'", self.name);
        let arguments: Arguments<'_> = Arguments { table: &self.definition, owner: &owner };
        arguments.check()?;
        arguments.name(ALTERNATE)?;
        Arguments { table: &self.laid_under(&Table::new()), owner: &owner }.rules(false, false).map(drop)
    }

    /// A queue's arguments with this policy's.
    fn laid_under(&self, own: &Table) -> Table {
        let mut merged: Table = own.clone();
        for (key, value) in self.definition.iter() {
            let name: String = format!("x-{key}");
            // As unsigned numbers, -1 for "no limit" is the highest.
            let number = |value: &Value| value.as_i64().map(i64::cast_unsigned);
            if own.get(&name).is_none_or(|own| LIMITS.contains(&name.as_str()) && number(value) < number(own))
            {
                merged.insert(name, value.clone());
            }
        }
        merged
    }
}

impl Vhost {
    /// The policies, the best priority first.
    pub fn policies(&self) -> Vec<Arc<Policy>> {
        self.policies.load().to_vec()
    }

    fn policy_of(&self, name: &str, sorts: &[ApplyTo]) -> Option<Arc<Policy>> {
        let applies =
            |policy: &&Arc<Policy>| sorts.contains(&policy.apply_to) && policy.pattern.matches(name);
        self.policies.load().iter().find(applies).cloned()
    }

    /// The policy of a queue.
    pub fn queue_policy(&self, name: &str, quorum: bool) -> Option<Arc<Policy>> {
        let own_type: ApplyTo = if quorum { ApplyTo::QuorumQueues } else { ApplyTo::ClassicQueues };
        self.policy_of(name, &[ApplyTo::All, ApplyTo::Queues, own_type])
            .filter(|_| !name.starts_with(REPLY_TO))
    }

    /// The policy of an exchange.
    pub fn exchange_policy(&self, name: &str) -> Option<Arc<Policy>> {
        self.policy_of(name, &[ApplyTo::All, ApplyTo::Exchanges]).filter(|_| !name.is_empty())
    }

    pub(super) fn rules_of(&self, name: &str, spec: &QueueSpec, quorum: bool) -> Result<Rules, Error> {
        let merged: Option<Table> =
            self.queue_policy(name, quorum).map(|policy| policy.laid_under(&spec.arguments));
        let arguments: Arguments<'_> = Arguments {
            table: merged.as_ref().unwrap_or(&spec.arguments),
            owner: &self.title("queue", name),
        };
        arguments.rules(quorum, spec.auto_delete)
    }

    pub(super) fn alternate_of(&self, name: &str, spec: &ExchangeSpec) -> Option<Arc<str>> {
        let named = |table: &Table| table.get(ALTERNATE)?.as_str().map(Arc::from);
        named(&spec.arguments).or_else(|| named(&self.exchange_policy(name)?.definition))
    }

    /// Adds or replaces a policy, and returns whether it is new. Live queues follow it at once.
    pub async fn put_policy(&self, policy: Policy) -> Result<bool, Error> {
        policy.check()?;
        let fields: Table = Table::new()
            .with("name", policy.name.as_str())
            .with("pattern", policy.pattern.as_str())
            .with("apply_to", policy.apply_to.as_str())
            .with("priority", policy.priority)
            .with("definition", record::sealed(&policy.definition));
        let is_new: bool = {
            let _index = self.change()?;
            let mut all: Vec<Arc<Policy>> = self.policies();
            let is_new: bool = all.extract_if(.., |other| other.name == policy.name).count() == 0;
            self.check_count(all.len(), MAX_POLICIES, "policies")?;
            self.record(vec![record::put(self.id, POLICY, policy.name.as_bytes(), &fields)]);
            all.push(Arc::new(policy));
            self.install(all);
            is_new
        };
        self.follow_policies().await.map(|()| is_new)
    }

    /// Deletes a policy.
    pub async fn delete_policy(&self, name: &str) -> Result<(), Error> {
        {
            let _index = self.change()?;
            let mut all: Vec<Arc<Policy>> = self.policies();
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
            let alternate: Option<Arc<str>> = self.alternate_of(&exchange.name, &exchange.spec);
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
                let rules: Rules = self.rules_of(&declared.queue.name, &declared.spec, declared.quorum)?;
                if rules == *declared.queue.rules() || declared.queue.set_rules(rules).await.is_err() {
                    break;
                }
            }
        }
        self.sync_if(true).await
    }

    pub(super) fn restore_policies(&self, entries: &Entries) -> Result<(), Error> {
        let restore = |stored: Result<record::Record, Error>| {
            let stored: record::Record = stored?;
            Ok(Arc::new(Policy {
                name: stored.text("name")?.into(),
                pattern: Pattern::new(stored.text("pattern")?).map_err(record::damaged)?,
                apply_to: ApplyTo::parse(stored.text("apply_to")?).map_err(record::damaged)?,
                priority: stored.integer("priority")?,
                definition: stored.table("definition")?,
            }))
        };
        record::all(entries, POLICY)
            .map(restore)
            .collect::<Result<Vec<_>, Error>>()
            .map(|all| self.install(all))
    }
}
