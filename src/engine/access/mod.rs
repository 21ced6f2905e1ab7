//! Users, their passwords, and their rights in each virtual host.

mod broker;
mod first_user;
mod login_thread;
mod password;
mod permission;

use std::sync::{Arc, Mutex};

use rpds::RedBlackTreeMapSync;

use first_user::Setup;
use login_thread::LoginThread;
pub use password::{Algorithm, Password};
pub use permission::{Permission, Right, Role};

use super::allowance::{Claim, DECLARATIONS};
use super::events::{self, Actor, Event, Events};
use super::record;
use super::topology::{Target, Vhost, Vhosts, check_name};
use super::{Settings, Threads};
use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Table, Value};
use crate::store::Op;
use crate::sync::{Notices, Snapshot, lock};

/// A user's key in scope 0 of the store is this letter, followed by the user's name.
const USER: u8 = b'u';
/// A permission's key in its virtual host's scope is this letter, followed by the user's name.
const PERMISSION: u8 = b'p';

/// The default user. Its password is well known, so it can log in only from the same machine.
pub const GUEST: &str = "guest";
const MAX_USERS: usize = 100_000;
const MAX_TAGS: usize = 64;
/// The memory of a user and of each tag, without their texts. The store's copy is included.
const USER_BYTES: usize = 1024;
const TAG_BYTES: usize = 64;

/// The id of a scope in the store, with its keys and values.
type Scope = (u64, Vec<(Vec<u8>, Vec<u8>)>);

/// One user. It is immutable: a change replaces it, and [`Access::refresh`] finds the replacement.
#[derive(Clone, Debug)]
pub struct User {
    /// The login name.
    pub name: Arc<str>,
    /// `administrator`, `monitoring`, `policymaker`, `management`, `impersonator`, and any others.
    pub tags: Vec<String>,
    /// `None` if the user can log in only with a client certificate.
    pub password: Option<Password>,
    /// Tells this user from one of the same name who was deleted.
    id: u64,
    /// The user's rights, keyed by the id of the virtual host.
    permissions: RedBlackTreeMapSync<u64, Arc<Permission>>,
    claim: Arc<Claim>,
}

/// An engine's users. Logins and checks of rights read a snapshot, and take no lock.
pub struct Access {
    users: Snapshot<RedBlackTreeMapSync<Arc<str>, Arc<User>>>,
    /// Held for every change to `users`, so that the store sees changes in the same order.
    setup: Mutex<Setup>,
    login_thread: LoginThread,
    services: Arc<Services>,
    notices: Arc<Notices>,
    events: Arc<Events>,
}

impl User {
    /// A user with no rights.
    fn new(id: u64, name: &str, tags: Vec<String>, password: Option<Password>) -> User {
        let tag_bytes: usize = tags.iter().map(|tag| TAG_BYTES + 2 * tag.len()).sum();
        // Any usable hash fits in `USER_BYTES`, so that a new password never needs room.
        let odd_hash_bytes =
            password.as_ref().filter(|it| !it.is_usable()).map_or(0, |it| 2 * it.hash().len());
        let claim = Arc::new(DECLARATIONS.claim(USER_BYTES + 3 * name.len() + tag_bytes + odd_hash_bytes));
        User { name: name.into(), tags, password, id, permissions: Default::default(), claim }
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

    /// What the user may do in `vhost`. `None` means that the user may not open it.
    pub fn permission(&self, vhost: &Vhost) -> Option<&Arc<Permission>> {
        self.permissions.get(&vhost.id)
    }

    /// Checks that the user has `right` to `name`. `kind` is `queue` or `exchange`.
    pub fn check(&self, vhost: &Vhost, right: Right, kind: &str, name: &str) -> Result<(), Error> {
        let name = if name.is_empty() && kind == "exchange" { "amq.default" } else { name };
        let cause = match self.permission(vhost).map_or(Ok(false), |it| it.allows(right, name)) {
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
    fn can_administer(&self) -> bool {
        self.has_role(Role::Administrator) && self.password.as_ref().is_some_and(Password::is_usable)
    }

    fn record(&self) -> Op {
        let mut fields = Table::new().with("name", &*self.name).with("tags", record::list(&self.tags));
        fields
            .insert("algorithm", self.password.as_ref().map_or("", |password| password.algorithm().as_str()));
        fields.insert(
            "hash",
            Value::Bytes(self.password.as_ref().map(|password| password.hash().to_vec()).unwrap_or_default()),
        );
        record::put(0, USER, self.name.as_bytes(), &fields)
    }

    /// The op that stores the user's rights in one virtual host, or that there are none.
    fn permission_record(&self, vhost_id: u64) -> Op {
        let Some(permission) = self.permissions.get(&vhost_id) else {
            return record::delete(vhost_id, PERMISSION, self.name.as_bytes());
        };
        let patterns = Right::ALL.map(|right| (right.to_string(), permission.pattern(right)));
        let fields = Table::from_iter(patterns).with("user", &*self.name);
        record::put(vhost_id, PERMISSION, self.name.as_bytes(), &fields)
    }

    /// The ops that remove the user and all of its rights from the store.
    fn deletion(&self) -> Vec<Op> {
        let name = self.name.as_bytes();
        let rights = self.permissions.keys().map(|vhost_id| record::delete(*vhost_id, PERMISSION, name));
        rights.chain([record::delete(0, USER, name)]).collect()
    }
}

fn refused() -> Error {
    Error::new(ErrorKind::AccessRefused, "the user name or password is wrong")
}

impl Access {
    pub(super) fn new(
        services: &Arc<Services>,
        notices: &Arc<Notices>,
        events: &Arc<Events>,
        threads: &Threads,
    ) -> Access {
        Access {
            users: Snapshot::default(),
            setup: Mutex::default(),
            login_thread: LoginThread::new(threads.clone()),
            services: Arc::clone(services),
            notices: Arc::clone(notices),
            events: Arc::clone(events),
        }
    }

    /// The user called `name`.
    pub fn user(&self, name: &str) -> Result<Arc<User>, Error> {
        self.users
            .load()
            .get(name)
            .cloned()
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("no user '{name}'")))
    }

    /// All users, by name.
    pub fn users(&self) -> Vec<Arc<User>> {
        self.users.load().values().cloned().collect()
    }

    /// The current version of `user`, who logged in earlier. `None` once that user is deleted.
    pub fn refresh(&self, user: &User) -> Option<Arc<User>> {
        if user.is_broker() {
            return Some(Arc::new(user.clone()));
        }
        self.users.load().get(&user.name).filter(|now| now.id == user.id).cloned()
    }

    /// Checks a name and password. An Argon2 hash is checked on the login thread.
    pub async fn login(&self, name: &str, password: &[u8], is_loopback: bool) -> Result<Arc<User>, Error> {
        let user = self.user(name).ok();
        let is_right = password::verify(
            &self.login_thread,
            user.as_ref().and_then(|user| user.password.as_ref()),
            password,
        )
        .await?;
        let checked = user.filter(|_| is_right).ok_or_else(refused)?;
        // The password may have changed while the check was queued.
        let now = self.admit(name, is_loopback)?;
        if now.has_login_of(&checked) { Ok(now) } else { Err(refused()) }
    }

    /// Logs in a user who is authenticated already, by a client certificate or a console session.
    pub fn admit(&self, name: &str, is_loopback: bool) -> Result<Arc<User>, Error> {
        if name == GUEST && !is_loopback {
            return Err(Error::new(ErrorKind::AccessRefused, "user 'guest' can only connect via localhost"));
        }
        self.user(name).map_err(|_| refused())
    }

    /// Records that a client's login over `protocol` has failed.
    pub fn record_refusal(&self, client: Actor, protocol: &str, cause: &Error) {
        let name = &client.user[..client.user.floor_char_boundary(MAX_SHORT_BYTES)];
        let event = Event::new("user.authentication.failure").named(name).with("protocol", protocol);
        // People type passwords into the field for the name.
        let event = event.refusal(cause, self.user(name).is_err());
        self.events.record(event.by(Some(Actor { user: name.into(), address: client.address })));
    }

    /// Hashes a new password with Argon2, on the login thread.
    pub async fn hash(&self, password: &str) -> Result<Password, Error> {
        let password = password.to_owned();
        self.login_thread.run(move || Password::argon2(&password)).await?
    }

    /// Adds a user or replaces one's tags and password, and returns whether the user is new.
    pub async fn put_user(
        &self,
        name: &str,
        tags: Vec<String>,
        password: Option<Password>,
    ) -> Result<bool, Error> {
        let is_unusable = password.as_ref().is_some_and(|password| !password.is_usable());
        let (old, new) = self.set_user(name, tags, password, true)?;
        let event = |kind| Event::new(kind).named(name).with("tags", record::list(&new.tags));
        let is_new = old.is_none();
        let changes = [
            (is_new, "user.created"),
            (old.as_ref().is_some_and(|old| old.tags != new.tags), "user.tags.set"),
            (
                old.is_some_and(|old| !new.has_login_of(&old)),
                if new.password.is_some() { "user.password.changed" } else { "user.password.cleared" },
            ),
        ];
        changes
            .into_iter()
            .filter(|(has_happened, _)| *has_happened)
            .for_each(|(_, kind)| self.events.record(event(kind)));
        if is_unusable {
            tracing::warn!(user = ?name, "no password can log in with this user's hash");
        }
        self.services.sync().await.map(|()| is_new)
    }

    /// Returns the user before and after.
    fn set_user(
        &self,
        name: &str,
        tags: Vec<String>,
        password: Option<Password>,
        store: bool,
    ) -> Result<(Option<Arc<User>>, User), Error> {
        check_name("user", name)?;
        tags.iter().try_for_each(|tag| check_name("tag", tag))?;
        if tags.len() > MAX_TAGS {
            return Err(Error::invalid(format!("a user has at most {MAX_TAGS} tags")));
        }
        let _setup = lock(&self.setup);
        let old = self.user(name).ok();
        if old.is_none() && self.users.load().size() >= MAX_USERS {
            return Err(Error::new(
                ErrorKind::ResourceLimit,
                format!("there are {MAX_USERS} users, which is the limit"),
            ));
        }
        let id = old.as_ref().map_or_else(|| self.services.ids.add(1), |old| old.id);
        let permissions = old.as_ref().map(|old| old.permissions.clone()).unwrap_or_default();
        let user = User { permissions, ..User::new(id, name, tags, password) };
        if store && old.as_ref().is_none_or(|old| user.claim.bytes() > old.claim.bytes()) {
            DECLARATIONS.check()?;
        }
        old.iter().filter(|_| !user.can_administer()).try_for_each(|old| self.check_dispensable(old))?;
        self.install(store.then(|| user.record()), user.clone());
        Ok((old, user))
    }

    /// Keeps a client from locking everybody out by removing the last administrator. Definitions that are read
    /// at a start may, as whoever wrote those can also mend them. Only for the holder of the lock on `setup`.
    fn check_dispensable(&self, user: &User) -> Result<(), Error> {
        let has_peer =
            || self.users.load().values().any(|other| other.id != user.id && other.can_administer());
        if Actor::current().is_none() || !user.can_administer() || has_peer() {
            return Ok(());
        }
        let text =
            format!("user '{}' is the last administrator with a password; make another one first", user.name);
        Err(Error::new(ErrorKind::Conflict, text))
    }

    /// Puts `user` in place, and stores `op`. Only for the holder of the lock on `setup`.
    fn install(&self, op: Option<Op>, user: User) {
        self.services.record(op.into_iter().collect());
        self.insert(user);
        self.notices.post();
    }

    fn insert(&self, user: User) {
        self.users.edit(|users| users.insert_mut(Arc::clone(&user.name), Arc::new(user)));
    }

    /// Deletes a user, whose connections are closed.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        {
            let _setup = lock(&self.setup);
            let user = self.user(name)?;
            self.check_dispensable(&user)?;
            self.services.record(user.deletion());
            self.users.edit(|users| users.remove_mut(name));
        }
        self.notices.post();
        self.events.record(Event::new("user.deleted").named(name));
        self.services.sync().await
    }

    /// Sets what a user may do in a virtual host, or with `None` shuts the user out of it. Returns
    /// whether the user had rights there before.
    pub async fn put_permission(
        &self,
        vhost: &Vhost,
        name: &str,
        permission: Option<Permission>,
    ) -> Result<bool, Error> {
        let event = match &permission {
            Some(permission) => {
                Right::ALL.into_iter().fold(Event::new("permission.created"), |event, right| {
                    event.with(&right.to_string(), permission.pattern(right))
                })
            }
            None => Event::new("permission.deleted"),
        };
        let is_granted = permission.is_some();
        let had_rights = self.set_permission(vhost, name, permission, true)?;
        if is_granted || had_rights {
            vhost.record(event.named(name).with("user", name));
        }
        self.services.sync().await.map(|()| had_rights)
    }

    fn set_permission(
        &self,
        vhost: &Vhost,
        name: &str,
        permission: Option<Permission>,
        store: bool,
    ) -> Result<bool, Error> {
        let _setup = lock(&self.setup);
        let mut user = User::clone(&*self.user(name)?);
        vhost.ended().cloned().map_or(Ok(()), Err)?;
        let old_weight = user.permission(vhost).map_or(0, |old| old.weight());
        let had_rights = user.permissions.remove_mut(&vhost.id);
        if let Some(permission) = permission {
            if store && permission.weight() > old_weight {
                DECLARATIONS.check()?;
            }
            user.permissions.insert_mut(vhost.id, Arc::new(permission));
        }
        self.install(store.then(|| user.permission_record(vhost.id)), user);
        Ok(had_rights)
    }

    /// Drops every user's rights in a virtual host that has been deleted. The store dropped them with it.
    #[cfg(feature = "management")]
    pub(super) fn forget_vhost(&self, vhost: &Vhost) {
        let _setup = lock(&self.setup);
        for user in self.users().iter().filter(|user| user.permission(vhost).is_some()) {
            self.insert(User { permissions: user.permissions.remove(&vhost.id), ..User::clone(user) });
        }
    }

    /// Loads the stored users and permissions, and then sets up the first user.
    pub(super) fn restore(
        &self,
        scopes: &[Scope],
        vhosts: &Vhosts,
        settings: &Settings,
    ) -> Result<(), Error> {
        let entries_of =
            |id: u64| scopes.binary_search_by_key(&id, |(id, _)| *id).map_or(&[][..], |at| &scopes[at].1);
        for stored in record::all(entries_of(0), USER) {
            let stored = stored?;
            let password = match stored.text("algorithm")? {
                "" => None,
                name => Some(
                    Password::from_hash(Algorithm::parse(name)?, stored.bytes("hash")?)
                        .map_err(record::damaged)?,
                ),
            };
            self.set_user(stored.text("name")?, stored.list("tags")?, password, false)?;
        }
        for vhost in vhosts.all() {
            for stored in record::all(entries_of(vhost.id), PERMISSION) {
                let stored = stored?;
                let permission =
                    Permission::new(stored.text("configure")?, stored.text("write")?, stored.text("read")?);
                // This fails if the user does not exist, which happens only in a salvaged store.
                drop(self.set_permission(
                    &vhost,
                    stored.text("user")?,
                    Some(permission.map_err(record::damaged)?),
                    false,
                ));
            }
        }
        self.set_up_first_user(entries_of(0), vhosts, settings.first_user.as_ref())
    }
}
