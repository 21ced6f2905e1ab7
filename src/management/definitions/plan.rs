//! Turns each item of a file into steps, and notes what of it cannot be honoured.

use ahash::{AHashSet, RandomState};

use super::document::{Document, Section};
use super::parameter::Component;
use super::read::{self, Secret};
use super::report::note;
use super::step::{Binding, Change, Step, Subject};
use super::{rights, shovel, unsupported};
use crate::engine::Core;
use crate::engine::access::Right;
use crate::engine::limits::{Limit, Limits};
use crate::engine::topology::unknown_queue_arguments;
use crate::engine::topology::{
    Declared, Dialect, ExchangeSpec, Policy, QueueSpec, Tier, Vhost, VhostSpec, nearest,
};
use crate::error::Error;
use crate::management::fields::{Fields, absent};
use crate::management::json::ImportReport;
use crate::management::raw::Raw;
use crate::message::{Table, Value};

/// A policy key this few edits from a known one is taken for a slip.
const MAX_SLIP_EDITS: usize = 2;

/// Goes through a file once, in the order of [`Section::ALL`].
pub(super) struct Planner<'a> {
    core: &'a Core,
    document: &'a Document<'a>,
    /// The virtual host that everything goes into.
    only: Option<&'a Vhost>,
    /// Whether items that name another virtual host than `only` are left out.
    is_filtered: bool,
    dialect: Dialect,
    /// Hashes of the names of the file's virtual hosts, and of the queues and exchanges that are left out.
    vhosts: AHashSet<u64>,
    left_out: AHashSet<u64>,
    hasher: RandomState,
    /// Only its `skipped` and `widened` are filled in.
    pub(super) notes: ImportReport,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        core: &'a Core,
        document: &'a Document<'a>,
        only: Option<&'a Vhost>,
    ) -> Result<Planner<'a>, Error> {
        let mut notes = ImportReport { skipped: document.ignored.clone(), ..ImportReport::default() };
        let mut is_filtered = false;
        if let Some(Vhost { name, .. }) = only {
            let (has_several, has_it) = document.spans_vhosts(name);
            if has_several && !has_it {
                return Err(Error::invalid(format!(
                    "the definitions are of several vhosts, and '{name}' is none of them; import them \
                     without naming one"
                )));
            } else if has_several {
                note(&mut notes.skipped, format!("all that names another vhost than '{name}'"));
            }
            is_filtered = has_several;
        }
        let (dialect, hasher) = (document.dialect()?, RandomState::new());
        let (vhosts, left_out) = (AHashSet::new(), AHashSet::new());
        Ok(Planner { core, document, only, is_filtered, dialect, vhosts, left_out, hasher, notes })
    }

    /// An export of one virtual host names it only once. Returns the step that makes it, if it is new.
    pub(super) fn home(&mut self) -> Result<Option<Step>, Error> {
        let header = self.document.header()?;
        let is_new = |name: &&str| self.only.is_none() && self.core.vhosts.get(name).is_err();
        let Some(name) = header.text("original_vhost_name")?.filter(is_new) else { return Ok(None) };
        self.vhosts.insert(self.hasher.hash_one(name));
        let subject = Subject { noun: Section::Vhosts.noun(), name: name.into(), vhost: None };
        Ok(Some(Step { subject, change: Change::Vhost(read::vhost(header, &VhostSpec::default())?) }))
    }

    /// Whether the items of `section` are to be planned.
    pub(super) fn enter(&mut self, section: Section) -> bool {
        let is_taken = self.only.is_none() || section.is_of_a_vhost();
        if !is_taken && section != Section::UsersPermissions && self.document.items(section).next().is_some()
        {
            let why = "they are not part of one vhost; import them without naming one";
            note(&mut self.notes.skipped, format!("{}: {why}", section.key()));
        }
        is_taken
    }

    /// The steps for the item at `index` of `section`.
    pub(super) fn plan(&mut self, section: Section, index: usize, item: Raw<'_>) -> Result<Vec<Step>, Error> {
        item.parse()
            .and_then(|json| self.steps(section, Fields::of(&json)?))
            .map_err(|error| Error::invalid(format!("item {} of '{}': {error}", index + 1, section.key())))
    }

    fn steps(&mut self, section: Section, fields: Fields<'_>) -> Result<Vec<Step>, Error> {
        if section.key() == "parameters" && shovel::is_one(fields) != (section == Section::Shovels) {
            return Ok(Vec::new());
        }
        let name = fields.needed(section.name_field())?;
        let mut subject = Subject { noun: section.noun(), name: name.into(), vhost: None };
        match section {
            Section::Users | Section::Vhosts | Section::GlobalParameters => {}
            Section::UsersPermissions => {
                let step = |(vhost, fields)| {
                    let subject = Subject { vhost: Some(self.known_vhost(vhost)?), ..subject.clone() };
                    Ok(Step { change: self.permission(&subject, fields)?, subject })
                };
                return read::permissions_of_user(fields)?.into_iter().map(step).collect();
            }
            _ => {
                let (named, only) = (fields.text("vhost")?, self.only.map(|only| &*only.name));
                if self.is_filtered && named.is_some() && named != only {
                    return Ok(Vec::new());
                }
                let vhost = only.or(named).or(self.document.header()?.text("original_vhost_name")?);
                let missing = || Error::invalid("'vhost' is missing; add it, or import into one vhost");
                subject.vhost = Some(self.known_vhost(vhost.ok_or_else(missing)?)?);
            }
        }
        let change = match section {
            Section::Users => Some(self.user(&subject, fields)?),
            Section::Vhosts if fields.has_content("limits") => {
                let inside = Subject { vhost: Some(name.into()), ..subject.clone() };
                let limits = Step { change: self.vhost_limits(&inside, fields, "limits")?, subject: inside };
                return Ok(vec![Step { change: self.vhost(&subject, fields)?, subject }, limits]);
            }
            Section::Vhosts => Some(self.vhost(&subject, fields)?),
            Section::Permissions | Section::UsersPermissions => Some(self.permission(&subject, fields)?),
            Section::Policies => Some(self.policy(Tier::Ordinary, &subject, fields)?),
            Section::Exchanges => self.exchange(&subject, fields)?,
            Section::Queues => self.queue(&subject, fields)?,
            Section::Bindings => self.binding(&subject, fields)?,
            Section::TopicPermissions => Some(self.topic_permission(&subject, fields)?),
            Section::GlobalParameters => self.global(&subject, fields)?,
            Section::Parameters => self.parameter(&subject, fields)?,
            Section::Shovels => {
                shovel::plan(self.core, &subject, fields).map_err(|why| self.skip(&subject, why)).ok()
            }
        };
        Ok(change.map(|change| Step { subject, change }).into_iter().collect())
    }

    fn known_vhost(&self, name: &str) -> Result<String, Error> {
        if self.vhosts.contains(&self.hasher.hash_one(name)) || self.core.vhosts.get(name).is_ok() {
            return Ok(name.into());
        }
        Err(Error::invalid(format!("there is no vhost '{name}', here or in the definitions")))
    }

    fn skip(&mut self, subject: &Subject, why: impl std::fmt::Display) {
        note(&mut self.notes.skipped, format!("{subject}: {why}"));
    }

    fn widen(&mut self, subject: &Subject, how: impl std::fmt::Display) {
        note(&mut self.notes.widened, format!("{subject}: {how}"));
    }

    fn leave_out(&mut self, subject: &Subject, is_queue: bool, why: impl std::fmt::Display) {
        self.left_out.insert(self.hasher.hash_one((subject.vhost(), subject.name.as_str(), is_queue)));
        self.skip(subject, why);
    }

    fn is_left_out(&self, vhost: &str, name: &str, is_queue: bool) -> bool {
        self.left_out.contains(&self.hasher.hash_one((vhost, name, is_queue)))
            || (name.starts_with("amq.rabbitmq.")
                && self.core.vhosts.get(vhost).and_then(|it| it.exchange(name)).is_err())
    }

    /// What the entry does not mention stays as it is.
    fn user(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Change, Error> {
        let current = self.core.access.user(&subject.name).ok();
        let tags = read::tags(fields)?.or_else(|| Some(current.as_ref()?.tags.clone())).unwrap_or_default();
        let secret = match read::unknown_algorithm(fields)? {
            None => read::secret(fields)?,
            Some(name) => {
                self.skip(
                    subject,
                    format_args!("Leveret cannot check a hash of '{name}'; set a new password"),
                );
                Some(Secret::Hashed(None))
            }
        };
        if matches!(&secret, Some(Secret::Hashed(Some(password))) if !password.is_usable()) {
            self.skip(subject, "its hash fits no password, or only an empty one, so no password logs in");
        }
        let limits = read::limits(fields, "limits", Limit::OF_USER)?;
        self.note_looser(subject, current.as_ref().map(|user| user.limits).unwrap_or_default(), limits);
        for tag in current.map(|current| rights::gained_tags(&current, &tags)).unwrap_or_default() {
            self.widen(subject, format_args!("the user gains the tag '{tag}'"));
        }
        Ok(Change::User { tags, secret, limits })
    }

    fn vhost(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Change, Error> {
        self.vhosts.insert(self.hasher.hash_one(subject.name.as_str()));
        for why in unsupported::of_vhost(fields)? {
            self.skip(subject, why);
        }
        let current = self.core.vhosts.get(&subject.name).ok().map(|vhost| vhost.spec());
        let spec = read::vhost(fields, &current.clone().unwrap_or_default())?;
        Ok(if current.as_deref() == Some(&spec) { Change::Nothing } else { Change::Vhost(spec) })
    }

    fn permission(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Change, Error> {
        let (user, vhost) = (self.core.access.user(&subject.name), self.core.vhosts.get(subject.vhost()));
        let (Ok(user), Ok(vhost)) = (user, vhost) else {
            return read::permission(fields).map(Change::Permission);
        };
        let current = user.permission(&vhost).map(|it| &**it);
        let patterns = read::patterns(fields)?;
        if current.is_some_and(|current| Right::ALL.map(|right| current.pattern(right)) == patterns) {
            return Ok(Change::Nothing);
        }
        let permission = read::permission(fields)?;
        let gains = rights::gained_rights(current, &permission);
        if !gains.is_empty() {
            self.widen(subject, gains.join(", "));
        }
        Ok(Change::Permission(permission))
    }

    /// A policy is never left out and never loses a key, as either changes what happens to messages. One
    /// that cannot be honoured therefore fails the whole import.
    fn policy(&mut self, tier: Tier, subject: &Subject, fields: Fields<'_>) -> Result<Change, Error> {
        let policy = read::policy(&subject.name, fields, self.dialect)?;
        tier.check(&policy)?;
        for key in policy.unknown_keys() {
            if strsim::damerau_levenshtein(key, nearest(key, Policy::keys())) <= MAX_SLIP_EDITS {
                let definition = Table::new().with(key, Value::Void);
                Policy { definition, ..policy.clone() }.check_keys()?;
            }
            self.skip(subject, format_args!("its key '{key}' is kept, but has no effect"));
        }
        let current =
            self.core.vhosts.get(subject.vhost()).map(|vhost| vhost.policies(tier)).unwrap_or_default();
        // A file that was imported by 0.1, and is imported again at each start, keeps its meaning too.
        let is_same = |current: &Policy| {
            current.has_text_of(&policy)
                && (current.dialect == policy.dialect
                    || (current.dialect, policy.dialect) == (Dialect::Leveret01, Dialect::Leveret))
        };
        Ok(if current.iter().any(|current| is_same(current)) {
            Change::Nothing
        } else {
            Change::Policy(tier, policy)
        })
    }

    fn exchange(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Option<Change>, Error> {
        let spec = read::exchange(fields, true)?;
        let current = self.core.vhosts.get(subject.vhost()).and_then(|it| it.exchange(&subject.name)).ok();
        let delayed_type = spec.arguments.get("x-delayed-type").and_then(Value::as_str);
        let is_plugin = |kind: &&str| kind.starts_with("x-") && !ExchangeSpec::is_known_kind(kind);
        if subject.name.is_empty() || unsupported::STANDARD_EXCHANGES.contains(&subject.name.as_str()) {
            return Ok(None);
        } else if let Some(kind) = [spec.kind.as_str()].into_iter().chain(delayed_type).find(is_plugin) {
            self.leave_out(subject, false, format_args!("Leveret has no exchanges of type '{kind}'"));
            return Ok(None);
        } else if subject.name.starts_with("amq.") {
            self.leave_out(subject, false, unsupported::RESERVED_NAME);
            return Ok(None);
        }
        let is_same = current.is_some_and(|current| {
            let own = &current.spec;
            (&own.kind, own.durable, own.auto_delete, own.internal, &own.arguments)
                == (&spec.kind, spec.durable, spec.auto_delete, spec.internal, &spec.arguments)
        });
        Ok(Some(if is_same { Change::Nothing } else { Change::Exchange(spec) }))
    }

    fn queue(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Option<Change>, Error> {
        let spec = read::queue(fields, true)?;
        let argument = |name: &str| spec.arguments.get(name).and_then(Value::as_str);
        if subject.name.is_empty() {
            return Err(Error::invalid("'name' is empty"));
        } else if subject.name.starts_with("amq.") {
            self.leave_out(subject, true, unsupported::RESERVED_NAME);
            return Ok(None);
        }
        for name in unknown_queue_arguments(&spec.arguments) {
            self.skip(subject, format_args!("its argument '{name}' is kept, but has no effect"));
        }
        let is_left_out = |name: &&str| self.is_left_out(subject.vhost(), name, false);
        if let Some(name) = argument("x-dead-letter-exchange").filter(is_left_out) {
            self.skip(subject, format_args!("its dead letters go to '{name}', which was not imported"));
        }
        let current = self.core.vhosts.get(subject.vhost()).and_then(|it| it.find_queue(&subject.name));
        let is_same = current.is_ok_and(|current| is_declared_as(&current, &spec));
        Ok(Some(if is_same { Change::Nothing } else { Change::Queue(spec) }))
    }

    fn binding(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Option<Change>, Error> {
        let binding = Binding {
            destination: fields.needed("destination")?.into(),
            key: fields.text_or_number("routing_key")?.unwrap_or_default(),
            to_queue: match fields.text("destination_type")? {
                None | Some("queue") => true,
                Some("exchange") => false,
                Some(_) => return Err(Error::invalid("'destination_type' must be queue or exchange")),
            },
            arguments: fields.table("arguments")?,
        };
        let (vhost, source, destination) = (subject.vhost(), &subject.name, &binding.destination);
        if source.is_empty() && binding.to_queue && binding.key == *destination {
            return Ok(None);
        }
        let ends = [(source, false), (destination, binding.to_queue)];
        if let Some((name, _)) = ends.into_iter().find(|end| self.is_left_out(vhost, end.0, end.1)) {
            self.skip(
                subject,
                format_args!("it would lead to '{destination}', but '{name}' was not imported"),
            );
            return Ok(None);
        }
        let has_it =
            |vhost: &Vhost| vhost.has_binding(source, binding.target(), &binding.key, &binding.arguments);
        let is_there = self.core.vhosts.get(vhost).is_ok_and(|vhost| has_it(&vhost));
        Ok(Some(if is_there { Change::Nothing } else { Change::Binding(binding) }))
    }

    fn topic_permission(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Change, Error> {
        let (exchange, write, read) =
            (fields.needed("exchange")?, fields.needed("write")?, fields.needed("read")?);
        let (user, vhost) =
            (self.core.access.user(&subject.name).ok(), self.core.vhosts.get(subject.vhost()).ok());
        if let Some(old) =
            user.zip(vhost).and_then(|(user, vhost)| user.topic_permission(&vhost, exchange).cloned())
        {
            if (&*old.write, &*old.read) == (write, read) {
                return Ok(Change::Nothing);
            }
            let gains =
                [rights::gain(Right::Write, &old.write, write), rights::gain(Right::Read, &old.read, read)];
            for gain in gains.into_iter().flatten() {
                self.widen(subject, format_args!("at exchange '{exchange}', {gain}"));
            }
        }
        Ok(Change::TopicPermission { exchange: exchange.into(), write: write.into(), read: read.into() })
    }

    fn global(&self, subject: &Subject, fields: Fields<'_>) -> Result<Option<Change>, Error> {
        let (name, value) = (subject.name.as_str(), read::global(fields)?);
        // Every export of RabbitMQ has these, and they say nothing of this broker.
        if matches!(
            (name, &*value),
            ("internal_cluster_id" | "imported_definition_hash_value", _) | ("cluster_tags", "[]")
        ) {
            return Ok(None);
        }
        let is_same = self.core.globals.get(name).is_some_and(|current| current.value == value);
        Ok(Some(if is_same { Change::Nothing } else { Change::Global(value) }))
    }

    fn parameter(&mut self, subject: &Subject, fields: Fields<'_>) -> Result<Option<Change>, Error> {
        match fields.text("component")?.and_then(Component::parse) {
            Some(Component::OperatorPolicy) => self
                .policy(Tier::Operator, subject, fields.object("value")?.ok_or_else(|| absent("value"))?)
                .map(Some),
            Some(Component::VhostLimits) => self.vhost_limits(subject, fields, "value").map(Some),
            _ => {
                self.skip(subject, unsupported::PARAMETERS);
                Ok(None)
            }
        }
    }

    /// For the limits at `key` in `fields`.
    fn vhost_limits(&mut self, subject: &Subject, fields: Fields<'_>, key: &str) -> Result<Change, Error> {
        let limits = read::limits(fields, key, Limit::OF_VHOST)?;
        let current = self.core.vhosts.get(subject.vhost()).map(|vhost| vhost.limits()).unwrap_or_default();
        self.note_looser(subject, current, limits);
        Ok(if current.updated(limits) == current { Change::Nothing } else { Change::Limits(limits) })
    }

    fn note_looser(&mut self, subject: &Subject, current: Limits, given: Limits) {
        for limit in current.updated(given).looser_than(current) {
            self.widen(subject, format_args!("its limit '{}' is raised", limit.as_str()));
        }
    }
}

/// Whether declaring `spec` would surely change nothing. Where it is unsure, the engine compares them.
fn is_declared_as(current: &Declared, spec: &QueueSpec) -> bool {
    let untyped = |arguments: &Table| {
        let mut arguments = arguments.clone();
        (arguments.remove("x-queue-type"), arguments)
    };
    let ((own_type, own), (named_type, named)) = (untyped(&current.spec.arguments), untyped(&spec.arguments));
    let is_same_type = named_type == own_type || named_type == Some(current.kind.as_str().into());
    is_same_type
        && (own, current.spec.durable, current.spec.auto_delete, current.spec.exclusive)
            == (named, spec.durable, spec.auto_delete, spec.exclusive)
}
