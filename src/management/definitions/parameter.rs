//! What RabbitMQ keeps as a virtual host's runtime parameters: shovels, operator policies and limits.
//!
//! The engine holds each where it takes effect. This is the one list of them, for an export and for `/api/parameters`.

use std::sync::Arc;

use super::write;
use crate::engine::Core;
use crate::engine::limits::Limits;
use crate::engine::parameters::Parameter;
use crate::engine::topology::{Policy, Tier, Vhost};
use crate::management::fields::from_table;
use crate::management::json;

/// The name of a virtual host's one parameter of [`Component::VhostLimits`].
pub const LIMITS: &str = "limits";

/// A kind of parameter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Shovel,
    OperatorPolicy,
    VhostLimits,
}

/// One parameter of any component.
pub enum Entry {
    Shovel(Arc<Parameter>),
    OperatorPolicy(Arc<Policy>),
    VhostLimits(Limits),
}

impl Component {
    /// `None` for one that Leveret lacks.
    pub fn parse(name: &str) -> Option<Component> {
        let all = [Component::Shovel, Component::OperatorPolicy, Component::VhostLimits];
        all.into_iter().find(|component| component.as_str() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Component::Shovel => "shovel",
            Component::OperatorPolicy => "operator_policy",
            Component::VhostLimits => "vhost-limits",
        }
    }
}

impl Entry {
    /// Those of `vhost`.
    pub fn all(core: &Core, vhost: &Vhost) -> Vec<Entry> {
        let shovels = core.parameters.of(vhost).into_iter().map(Entry::Shovel);
        let policies = vhost.policies(Tier::Operator).into_iter().map(Entry::OperatorPolicy);
        let limits = Some(vhost.limits()).filter(|limits| *limits != Limits::default());
        shovels.chain(policies).chain(limits.map(Entry::VhostLimits)).collect()
    }

    pub fn component(&self) -> Component {
        match self {
            Entry::Shovel(_) => Component::Shovel,
            Entry::OperatorPolicy(_) => Component::OperatorPolicy,
            Entry::VhostLimits(_) => Component::VhostLimits,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Entry::Shovel(shovel) => &shovel.name,
            Entry::OperatorPolicy(policy) => &policy.name,
            Entry::VhostLimits(_) => LIMITS,
        }
    }

    /// `vhost` is the name to show, if any.
    pub fn write(&self, vhost: Option<&str>) -> json::Parameter {
        let (value, author) = match self {
            Entry::Shovel(shovel) => (from_table(&shovel.value), shovel.author.clone()),
            Entry::OperatorPolicy(policy) => (without_name(&write::policy(None, policy)), None),
            Entry::VhostLimits(limits) => (from_table(&limits.to_table()), None),
        };
        let (component, name) = (self.component().as_str().into(), self.name().into());
        json::Parameter { vhost: vhost.map(String::from), component, name, value, author }
    }
}

fn without_name(policy: &json::Policy) -> json::Object {
    let mut fields = serde_json::json!(policy).as_object().cloned().unwrap_or_default();
    fields.shift_remove("name");
    fields
}
