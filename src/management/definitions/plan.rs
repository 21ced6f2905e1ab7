//! Reads a whole file of definitions into steps, so that a malformed one changes nothing.

use ahash::AHashSet;
use serde_json::Value as Json;

use super::read::Secret;
use super::{read, unsupported};
use crate::engine::Core;
use crate::engine::access::Permission;
use crate::engine::topology::{
    ExchangeSpec, Policy, QueueSpec, Vhost, VhostSpec, nearest, unknown_queue_arguments,
};
use crate::error::Error;
use crate::management::fields::Fields;
use crate::message::{Table, Value};

/// In the order in which they are applied, with what one item is called.
const SECTIONS: [(&str, &str); 10] = [
    ("users", "user"),
    ("vhosts", "vhost"),
    ("permissions", "permission of"),
    ("topic_permissions", "topic permission of"),
    ("global_parameters", "global parameter"),
    ("parameters", "parameter"),
    ("policies", "policy"),
    ("exchanges", "exchange"),
    ("queues", "queue"),
    ("bindings", "binding from"),
];
/// The sections before this one are about the whole broker.
const FIRST_OF_A_VHOST: usize = 5;

/// One change.
pub(super) struct Step<'a> {
    /// `queue 'jobs' in vhost '/'`, and the like.
    pub(super) title: String,
    pub(super) vhost: &'a str,
    pub(super) name: &'a str,
    pub(super) change: Change<'a>,
}

pub(super) enum Change<'a> {
    User(Vec<String>, Secret),
    Vhost(VhostSpec),
    Permission(Permission),
    Policy(Policy),
    Exchange(ExchangeSpec),
    Queue(QueueSpec),
    Binding { to_queue: bool, destination: &'a str, key: &'a str, arguments: Table },
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// The steps of a stage need only those of earlier stages.
    pub(super) stages: Vec<Vec<Step<'a>>>,
    pub(super) skipped: Vec<String>,
    vhosts: AHashSet<&'a str>,
    /// The virtual host and name of what is skipped, and whether that is a queue.
    left_out: AHashSet<(&'a str, &'a str, bool)>,
}

impl<'a> Plan<'a> {
    /// With `only`, everything goes into that virtual host, whatever it names.
    pub(super) fn of(core: &Core, json: &'a Json, only: Option<&'a Vhost>) -> Result<Plan<'a>, Error> {
        let (all, mut plan) = (Fields::of(json)?, Plan::default());
        plan.note_unknown_sections(all);
        // An export of one virtual host names it only once.
        let home = all.text("original_vhost_name")?;
        if let Some(name) = home.filter(|name| only.is_none() && core.vhosts.get(name).is_err()) {
            let change = Change::Vhost(read::vhost(all, &VhostSpec::default())?);
            plan.stages.push(vec![Step { title: format!("vhost '{name}'"), vhost: name, name, change }]);
            plan.vhosts.insert(name);
        }
        for (order, (section, noun)) in SECTIONS.into_iter().enumerate() {
            if only.is_some() && order < FIRST_OF_A_VHOST {
                let why = "they are not part of one vhost; import them without naming one";
                plan.skipped.extend(all.has_content(section).then(|| format!("{section}: {why}")));
                continue;
            }
            let mut steps: Vec<Step<'a>> = Vec::new();
            for (at, item) in all.list(section)?.iter().enumerate() {
                let step = Fields::of(item).and_then(|fields| {
                    let vhost = only.map(|only| &*only.name).or(fields.text("vhost")?).or(home);
                    plan.step(core, section, noun, vhost, fields)
                });
                let place = |error: Error| Error::invalid(format!("item {} of '{section}': {error}", at + 1));
                steps.extend(step.map_err(place)?);
            }
            plan.stages.push(steps);
        }
        Ok(plan)
    }

    fn note_unknown_sections(&mut self, all: Fields<'a>) {
        let known = || SECTIONS.iter().map(|(section, _)| *section);
        let is_list = |key: &&str| all.has_content(key) && all.get(key).is_some_and(Json::is_array);
        for key in all.keys().filter(is_list).filter(|key| !known().any(|section| section == *key)) {
            self.skipped.push(match key {
                "limits" => format!("limits: {}", unsupported::LIMITS),
                _ => format!(
                    "'{key}' is not a section of definitions; the nearest is '{}'",
                    nearest(key, known())
                ),
            });
        }
    }

    /// The step for one item, if any of it can be honoured.
    fn step(
        &mut self,
        core: &Core,
        section: &str,
        noun: &str,
        vhost: Option<&'a str>,
        fields: Fields<'a>,
    ) -> Result<Option<Step<'a>>, Error> {
        let name = fields.needed(match section {
            "permissions" | "topic_permissions" => "user",
            "bindings" => "source",
            _ => "name",
        })?;
        let (vhost, title) = match vhost {
            _ if matches!(section, "users" | "vhosts" | "global_parameters") => {
                (name, format!("{noun} '{name}'"))
            }
            None => return Err(Error::invalid("'vhost' is missing; add it, or import into one vhost")),
            Some(vhost) if self.vhosts.contains(vhost) || core.vhosts.get(vhost).is_ok() => {
                (vhost, format!("{noun} '{name}' in vhost '{vhost}'"))
            }
            Some(vhost) => {
                return Err(Error::invalid(format!(
                    "there is no vhost '{vhost}', here or in the definitions"
                )));
            }
        };
        let mut lacking: Vec<String> = Vec::new();
        let change: Option<Change<'a>> = match section {
            "users" => {
                lacking.extend(fields.has_content("limits").then(|| unsupported::LIMITS.into()));
                Some(Change::User(fields.words("tags")?.unwrap_or_default(), read::secret(fields)?))
            }
            "vhosts" => {
                self.vhosts.insert(name);
                lacking.extend(unsupported::of_vhost(fields)?.into_iter().map(String::from));
                let current = core.vhosts.get(name).map(|vhost| vhost.spec()).unwrap_or_default();
                Some(Change::Vhost(read::vhost(fields, &current)?))
            }
            "permissions" => Some(Change::Permission(read::permission(fields)?)),
            "policies" => policy(name, fields, &mut lacking)?,
            "exchanges" => exchange(name, fields, &mut lacking)?,
            "queues" => queue(name, fields, &mut lacking)?,
            "bindings" => self.binding(vhost, name, fields, &mut lacking)?,
            _ => {
                lacking.extend(lack_of(section, name, fields)?.map(String::from));
                None
            }
        };
        if change.is_none() && !lacking.is_empty() && matches!(section, "exchanges" | "queues") {
            self.left_out.insert((vhost, name, section == "queues"));
        }
        self.skipped.extend(lacking.into_iter().map(|lack| format!("{title}: {lack}")));
        Ok(change.map(|change| Step { title, vhost, name, change }))
    }

    fn binding(
        &self,
        vhost: &'a str,
        source: &'a str,
        fields: Fields<'a>,
        lacking: &mut Vec<String>,
    ) -> Result<Option<Change<'a>>, Error> {
        let (destination, key) = (fields.needed("destination")?, fields.text("routing_key")?.unwrap_or(""));
        let to_queue = match fields.text("destination_type")? {
            None | Some("queue") => true,
            Some("exchange") => false,
            Some(_) => return Err(Error::invalid("'destination_type' must be queue or exchange")),
        };
        if source.is_empty() && to_queue && key == destination {
            return Ok(None);
        }
        let ends = [(vhost, source, false), (vhost, destination, to_queue)];
        if let Some((_, name, _)) = ends.iter().find(|end| self.left_out.contains(end) || is_internal(end.1))
        {
            lacking.push(format!("it would lead to '{destination}', but '{name}' was not imported"));
            return Ok(None);
        }
        Ok(Some(Change::Binding { to_queue, destination, key, arguments: fields.table("arguments")? }))
    }
}

/// RabbitMQ's own exchanges for logs, traces and events.
fn is_internal(name: &str) -> bool {
    name.starts_with("amq.rabbitmq.")
}

/// For a section of which nothing can be honoured.
fn lack_of(section: &str, name: &str, fields: Fields<'_>) -> Result<Option<&'static str>, Error> {
    Ok(match (section, fields.text("component")?) {
        ("topic_permissions", _) => Some(unsupported::TOPIC_PERMISSIONS),
        // Every export has these, and they set nothing.
        ("global_parameters", _) if name == "internal_cluster_id" || !fields.has_content("value") => None,
        ("global_parameters", _) if name == "imported_definition_hash_value" => None,
        ("global_parameters", _) => Some(unsupported::GLOBAL_PARAMETERS),
        (_, Some("operator_policy")) => Some(unsupported::OPERATOR_POLICIES),
        (_, Some("vhost-limits")) => Some(unsupported::LIMITS),
        _ => Some(unsupported::PARAMETERS),
    })
}

/// Keeps the keys that Leveret knows.
fn policy<'a>(
    name: &str,
    fields: Fields<'_>,
    lacking: &mut Vec<String>,
) -> Result<Option<Change<'a>>, Error> {
    if fields.text("apply-to")? == Some("streams") {
        lacking.push(unsupported::STREAMS.into());
        return Ok(None);
    }
    let mut policy = read::policy(name, fields)?;
    let all = std::mem::take(&mut policy.definition);
    for (key, value) in all.iter() {
        if Policy::keys().any(|known| known == key) {
            policy.definition.insert(key, value.clone());
        } else {
            lacking.push(format!("Leveret has no policy key '{key}'"));
        }
    }
    if policy.definition.is_empty() && !all.is_empty() {
        lacking.push("none of its keys is left, so it was not imported".into());
        return Ok(None);
    }
    Ok(Some(Change::Policy(policy)))
}

fn exchange<'a>(
    name: &str,
    fields: Fields<'_>,
    lacking: &mut Vec<String>,
) -> Result<Option<Change<'a>>, Error> {
    let spec = read::exchange(fields)?;
    let delayed_type = spec.arguments.get("x-delayed-type").and_then(Value::as_str);
    let is_plugin = |kind: &&str| kind.starts_with("x-") && *kind != "x-delayed-message";
    if let Some(kind) = [spec.kind.as_str()].into_iter().chain(delayed_type).find(is_plugin) {
        lacking.push(format!("Leveret has no exchanges of type '{kind}'"));
    } else if is_internal(name) {
        lacking.push("it is part of RabbitMQ itself".into());
    }
    Ok((lacking.is_empty() && !name.is_empty()).then_some(Change::Exchange(spec)))
}

fn queue<'a>(name: &str, fields: Fields<'_>, lacking: &mut Vec<String>) -> Result<Option<Change<'a>>, Error> {
    let spec = read::queue(fields)?;
    if name.is_empty() {
        return Err(Error::invalid("'name' is empty"));
    } else if spec.arguments.get("x-queue-type").and_then(Value::as_str) == Some("stream") {
        lacking.push(unsupported::STREAMS.into());
    } else if name.starts_with("amq.") {
        lacking.push("only a broker can choose a name that starts with 'amq.'".into());
    }
    if !lacking.is_empty() {
        return Ok(None);
    }
    let unknown = unknown_queue_arguments(&spec.arguments);
    lacking.extend(unknown.map(|name| format!("its argument '{name}' is kept, but has no effect")));
    Ok(Some(Change::Queue(spec)))
}
