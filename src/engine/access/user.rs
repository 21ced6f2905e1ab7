//! One user: what that user may do, and how that is stored.

use std::sync::Arc;

use rpds::RedBlackTreeMapSync;

use super::{Password, Permission, Right, Role, Token, TopicPermission};
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::limits::Limits;
use crate::engine::topology::{Target, Vhost};
use crate::engine::{events, record};
use crate::error::{Error, ErrorKind};
use crate::message::{Table, Value};
use crate::store::Op;

/// A user's key in scope 0 of the store is this letter, followed by the user's name.
pub(super) const USER: u8 = b'u';
/// A permission's key in its virtual host's scope is this letter, followed by the user's name.
pub(super) const PERMISSION: u8 = b'p';

/// The memory of a user and of each tag, without their texts. The store's copy is included.
const USER_BYTES: usize = 1024;
const TAG_BYTES: usize = 64;

/// One user. It is immutable: a change replaces it, and [`refresh`](super::Access::refresh) finds the replacement.
#[derive(Clone, Debug)]
pub struct User {
    /// The login name.
    pub name: Arc<str>,
    /// `administrator`, `monitoring`, `policymaker`, `management`, `impersonator`, and any others.
    pub tags: Vec<String>,
    /// `None` if the user can log in only with a client certificate.
    pub password: Option<Password>,
    /// How many connections and channels the user may have.
    pub limits: Limits,
    /// Tells this user from one of the same name who was deleted.
    pub(super) id: u64,
    /// The user's rights, keyed by the id of the virtual host.
    pub(super) permissions: RedBlackTreeMapSync<u64, Arc<Permission>>,
    /// The user's topic permissions, keyed likewise and then by exchange.
    pub(super) topics: RedBlackTreeMapSync<u64, RedBlackTreeMapSync<Arc<str>, Arc<TopicPermission>>>,
    /// Gives all rights of a user who has logged in with it.
    pub(super) token: Option<Arc<dyn Token>>,
    pub(super) claim: Arc<Claim>,
}

impl User {
    /// A user with no rights.
    pub(super) fn new(id: u64, name: &str, tags: Vec<String>, password: Option<Password>) -> User {
        let tag_bytes: usize = tags.iter().map(|tag| TAG_BYTES + 2 * tag.len()).sum();
        // Any usable hash fits in `USER_BYTES`, so that a new password never needs room.
        let odd_hash_bytes =
            password.as_ref().filter(|it| !it.is_usable()).map_or(0, |it| 2 * it.hash().len());
        let claim = Arc::new(DECLARATIONS.claim(USER_BYTES + 3 * name.len() + tag_bytes + odd_hash_bytes));
        let (limits, permissions, topics, token) = Default::default();
        User { name: name.into(), tags, password, id, limits, permissions, topics, token, claim }
    }

    /// Whether the user has `tag`.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }

    /// Whether the user's tags give `role`.
    pub fn has_role(&self, role: Role) -> bool {
        role.tags().iter().any(|tag| self.has_tag(tag))
    }

    /// Whether this is the same user as `earlier`, and still has the same password.
    pub fn has_login_of(&self, earlier: &User) -> bool {
        let hashes = [self, earlier].map(|user| user.password.as_ref().map(Password::hash));
        self.id == earlier.id && hashes[0] == hashes[1]
    }

    /// Whether the user may open `vhost`.
    pub fn may_enter(&self, vhost: &Vhost) -> bool {
        self.token
            .as_ref()
            .map_or_else(|| self.permission(vhost).is_some(), |token| token.may_enter(&vhost.name))
    }

    /// What a stored user may do in `vhost`.
    pub fn permission(&self, vhost: &Vhost) -> Option<&Arc<Permission>> {
        self.permissions.get(&vhost.id)
    }

    /// For each of [`Right::ALL`], a regular expression for the names that it covers. `None` without entry to `vhost`.
    pub fn patterns(&self, vhost: &Vhost) -> Option<[String; 3]> {
        match &self.token {
            Some(token) => self.may_enter(vhost).then(|| Right::ALL.map(|it| token.pattern(&vhost.name, it))),
            None => self.permission(vhost).map(|own| Right::ALL.map(|it| own.pattern(it).to_owned())),
        }
    }

    /// Checks that the user has `right` to `name`. `kind` is `queue` or `exchange`.
    pub fn check(&self, vhost: &Vhost, right: Right, kind: &str, name: &str) -> Result<(), Error> {
        let name = if name.is_empty() && kind == "exchange" { "amq.default" } else { name };
        let is_allowed = match &self.token {
            Some(token) => Ok(token.allows(&vhost.name, right, name)),
            None => self.permission(vhost).map_or(Ok(false), |it| it.allows(right, name)),
        };
        let cause = match is_allowed {
            Ok(true) => return Ok(()),
            Ok(false) => String::new(),
            Err(cause) => format!(": {cause}"),
        };
        let text =
            format!("{right} access to {} refused for user '{}'{cause}", vhost.title(kind, name), self.name);
        Err(Error::new(ErrorKind::AccessRefused, text))
    }

    /// Checks the rights to declare a queue, and to publish to its dead-letter exchange.
    pub fn check_queue_declaration(&self, vhost: &Vhost, name: &str, arguments: &Table) -> Result<(), Error> {
        self.check_declaration(vhost, "queue", name, arguments.get("x-dead-letter-exchange"))
    }

    /// Checks the rights to declare an exchange, and to publish to its alternate exchange.
    pub fn check_exchange_declaration(
        &self,
        vhost: &Vhost,
        name: &str,
        arguments: &Table,
    ) -> Result<(), Error> {
        self.check_declaration(vhost, "exchange", name, arguments.get("alternate-exchange"))
    }

    fn check_declaration(
        &self,
        vhost: &Vhost,
        kind: &str,
        name: &str,
        forwards_to: Option<&Value>,
    ) -> Result<(), Error> {
        self.check(vhost, Right::Configure, kind, name)?;
        let Some(forwards_to) = forwards_to.and_then(Value::as_str) else { return Ok(()) };
        self.check(vhost, Right::Read, kind, name)?;
        self.check(vhost, Right::Write, "exchange", forwards_to)
    }

    /// Checks the rights to add or remove a binding.
    pub fn check_binding(&self, vhost: &Vhost, source: &str, target: Target<'_>) -> Result<(), Error> {
        match target {
            Target::Queue(name, _) => self.check(vhost, Right::Write, "queue", name)?,
            Target::Exchange(name) => self.check(vhost, Right::Write, "exchange", name)?,
        }
        self.check(vhost, Right::Read, "exchange", source)?;
        // Events tell of every virtual host, which a right in one must not reveal.
        if source == events::EXCHANGE && !self.has_role(Role::Monitoring) {
            let text = format!("user '{}' needs the tag 'monitoring' to read from '{source}'", self.name);
            return Err(Error::new(ErrorKind::AccessRefused, text));
        }
        Ok(())
    }

    /// Whether the user is an administrator who can log in to the management API.
    pub(super) fn can_administer(&self) -> bool {
        self.has_role(Role::Administrator) && self.password.as_ref().is_some_and(Password::is_usable)
    }

    pub(super) fn record(&self) -> Op {
        let mut fields = Table::new().with("name", &*self.name).with("tags", record::list(&self.tags));
        fields
            .insert("algorithm", self.password.as_ref().map_or("", |password| password.algorithm().as_str()));
        fields.insert(
            "hash",
            Value::Bytes(self.password.as_ref().map(|password| password.hash().to_vec()).unwrap_or_default()),
        );
        if self.limits != Limits::default() {
            fields.insert("limits", record::nested(&self.limits.to_table()));
        }
        record::put(0, USER, self.name.as_bytes(), &fields)
    }

    /// The op that stores the user's rights in one virtual host, or that there are none.
    pub(super) fn permission_record(&self, vhost_id: u64) -> Op {
        let Some(permission) = self.permissions.get(&vhost_id) else {
            return record::delete(vhost_id, PERMISSION, self.name.as_bytes());
        };
        let patterns = Right::ALL.map(|right| (right.to_string(), permission.pattern(right)));
        let fields = Table::from_iter(patterns).with("user", &*self.name);
        record::put(vhost_id, PERMISSION, self.name.as_bytes(), &fields)
    }

    /// The ops that remove the user and all of its rights from the store.
    pub(super) fn deletion(&self) -> Vec<Op> {
        let name = self.name.as_bytes();
        let rights = self.permissions.keys().map(|vhost_id| record::delete(*vhost_id, PERMISSION, name));
        rights.chain(self.topic_deletions()).chain([record::delete(0, USER, name)]).collect()
    }
}
