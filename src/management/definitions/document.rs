//! The outline of a file of definitions: its few small fields, and where its lists are.

use ahash::AHashSet;
use serde_json::{Map, Value as Json};

use super::report::note;
use crate::engine::topology::{Dialect, nearest};
use crate::error::Error;
use crate::management::fields::Fields;
use crate::management::raw::{Raw, Values};

/// The fields beside the lists that an import reads.
const HEADER_KEYS: [&str; 9] = [
    "original_vhost_name",
    "metadata",
    "description",
    "tags",
    "default_queue_type",
    "product_name",
    "rabbit_version",
    "rabbitmq_version",
    "policy_dialect",
];

/// One pass over a list. A section's items depend only on those of earlier sections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Users,
    Vhosts,
    /// The `permissions` inside each user, which have to wait for the virtual hosts.
    UsersPermissions,
    Permissions,
    TopicPermissions,
    GlobalParameters,
    Parameters,
    Policies,
    Exchanges,
    Queues,
    Bindings,
    /// The shovels among the parameters. They come last, as one that starts declares the queues that it misses.
    Shovels,
}

pub(super) struct Document<'a> {
    header: Json,
    lists: Vec<(&'static str, Raw<'a>)>,
    /// A sentence for each list that is not a section.
    pub(super) ignored: Vec<String>,
}

impl Section {
    pub(super) const ALL: [Section; 12] = [
        Section::Users,
        Section::Vhosts,
        Section::UsersPermissions,
        Section::Permissions,
        Section::TopicPermissions,
        Section::GlobalParameters,
        Section::Parameters,
        Section::Policies,
        Section::Exchanges,
        Section::Queues,
        Section::Bindings,
        Section::Shovels,
    ];

    /// The key of its list, what one item is called, and the field that names an item.
    fn words(self) -> [&'static str; 3] {
        match self {
            Section::Users => ["users", "user", "name"],
            Section::Vhosts => ["vhosts", "vhost", "name"],
            Section::UsersPermissions => ["users", "permission of", "name"],
            Section::Permissions => ["permissions", "permission of", "user"],
            Section::TopicPermissions => ["topic_permissions", "topic permission of", "user"],
            Section::GlobalParameters => ["global_parameters", "global parameter", "name"],
            Section::Parameters => ["parameters", "parameter", "name"],
            Section::Policies => ["policies", "policy", "name"],
            Section::Exchanges => ["exchanges", "exchange", "name"],
            Section::Queues => ["queues", "queue", "name"],
            Section::Bindings => ["bindings", "binding from", "source"],
            Section::Shovels => ["parameters", "shovel", "name"],
        }
    }

    pub(super) fn key(self) -> &'static str {
        self.words()[0]
    }

    pub(super) fn noun(self) -> &'static str {
        self.words()[1]
    }

    pub(super) fn name_field(self) -> &'static str {
        self.words()[2]
    }

    /// Whether its items are users or their rights.
    pub(super) fn is_of_a_user(self) -> bool {
        matches!(
            self,
            Section::Users | Section::UsersPermissions | Section::Permissions | Section::TopicPermissions
        )
    }

    /// Whether an import into one virtual host takes it.
    pub(super) fn is_of_a_vhost(self) -> bool {
        self as u8 >= Section::Parameters as u8
    }
}

impl<'a> Document<'a> {
    pub(super) fn read(text: &'a str) -> Result<Document<'a>, Error> {
        let members = Raw::new(text)?.members();
        let members = members.ok_or_else(|| Error::invalid("definitions must be a JSON object"))?;
        let (mut header, mut lists, mut ignored) = (Map::new(), Vec::new(), Vec::new());
        let keys = Section::ALL.map(Section::key);
        let mut is_error_answer = false;
        for (key, value) in members.filter(|(_, value)| value.as_str() != "null") {
            let has_items = value.items().is_some_and(|mut items| items.next().is_some());
            if let Some(section) = keys.into_iter().find(|section| *section == key) {
                if value.items().is_none() {
                    return Err(Error::invalid(format!("'{key}' must be a list")));
                } else if lists.iter().any(|(earlier, _)| *earlier == section) {
                    return Err(Error::invalid(format!("'{key}' is there twice; join the two lists")));
                }
                lists.push((section, value));
            } else if HEADER_KEYS.contains(&key.as_str()) {
                header.insert(key, value.parse()?);
            } else if has_items {
                let key = &key[..key.floor_char_boundary(255)];
                let nearest = nearest(key, keys);
                note(
                    &mut ignored,
                    format!("'{key}' is not a section of definitions; the nearest is '{nearest}'"),
                );
            } else {
                is_error_answer |= key == "error";
            }
        }
        if lists.is_empty() {
            let why = match ignored.first() {
                _ if is_error_answer => "it is an error answer that was saved in place of an export",
                Some(sentence) => sentence,
                None => "it has no list such as 'queues' or 'users'",
            };
            return Err(Error::invalid(format!("the text holds no definitions: {why}")));
        }
        Ok(Document { header: header.into(), lists, ignored })
    }

    pub(super) fn header(&self) -> Result<Fields<'_>, Error> {
        Fields::of(&self.header)
    }

    pub(super) fn items(&self, section: Section) -> Values<'a> {
        let list = self.lists.iter().find(|(key, _)| *key == section.key());
        list.and_then(|(_, list)| list.items()).unwrap_or_default()
    }

    /// The dialect of the policies that name none, which depends on who wrote the file.
    pub(super) fn dialect(&self) -> Result<Dialect, Error> {
        let header = self.header()?;
        if let Some(named) = header.text("policy_dialect")? {
            return Dialect::parse(named);
        }
        Ok(match header.get("rabbit_version").or(header.get("rabbitmq_version")) {
            _ if header.text("product_name")? == Some("Leveret") => Dialect::Leveret01,
            Some(_) => Dialect::RabbitMq,
            None => Dialect::Leveret,
        })
    }

    /// Whether the items name more than one virtual host, and whether `vhost` is one that they name.
    pub(super) fn spans_vhosts(&self, vhost: &str) -> (bool, bool) {
        let (mut two, mut has_it) = (AHashSet::new(), false);
        let sections = Section::ALL.into_iter().filter(|section| section.is_of_a_vhost());
        for item in sections.flat_map(|section| self.items(section)) {
            if let Some(Json::String(named)) = item.get("vhost").and_then(|named| named.parse().ok()) {
                has_it |= named == vhost;
                if two.len() < 2 {
                    two.insert(named);
                }
            }
        }
        (two.len() > 1, has_it)
    }
}
