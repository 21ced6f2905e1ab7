//! Users, their passwords, and their rights in each virtual host.

mod broker;
mod first_user;
mod login_thread;
mod password;
mod permission;
mod seats;
mod sessions;
mod token;
mod topic;
mod user;

use std::sync::{Arc, Mutex};

use rpds::RedBlackTreeMapSync;

use first_user::Setup;
use login_thread::LoginThread;
pub use password::{Algorithm, Password};
pub use permission::{Permission, Right, Role};
pub use seats::Seat;
use seats::Seats;
use sessions::Sessions;
pub use sessions::{MAX_SESSION_IDLE, TokenDigest};
pub use token::{NewVerifier, Token, Verifier, Verifying};
pub use topic::TopicPermission;
pub use user::User;
use user::{PERMISSION, USER};

use super::Settings;
use super::allowance::DECLARATIONS;
use super::events::{Actor, Event, Events};
use super::limits::Limits;
use super::record;
use super::topology::{Vhost, Vhosts, check_name};
use crate::dispatch::Services;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::store::Op;
use crate::sync::{Notices, Snapshot, lock};

/// The default user. Its password is well known, so it can log in only from the same machine.
pub const GUEST: &str = "guest";
const MAX_USERS: usize = 100_000;
const MAX_TAGS: usize = 64;

/// The id of a scope in the store, with its keys and values.
type Scope = (u64, Vec<(Vec<u8>, Vec<u8>)>);

/// An engine's users. Logins and checks of rights read a snapshot, and take no lock.
pub struct Access {
    users: Snapshot<RedBlackTreeMapSync<Arc<str>, Arc<User>>>,
    /// Held for every change to `users`, so that the store sees changes in the same order.
    setup: Mutex<Setup>,
    sessions: Sessions,
    login_thread: LoginThread,
    verifier: Option<Box<dyn Verifier>>,
    seats: Arc<Seats>,
    services: Arc<Services>,
    notices: Arc<Notices>,
    events: Arc<Events>,
}

fn refused() -> Error {
    Error::new(ErrorKind::AccessRefused, "the user name or password is wrong")
}

impl Access {
    pub(super) fn new(
        services: &Arc<Services>,
        notices: &Arc<Notices>,
        events: &Arc<Events>,
        settings: &Settings,
    ) -> Access {
        Access {
            users: Snapshot::default(),
            setup: Mutex::default(),
            login_thread: LoginThread::new(settings.threads.clone()),
            verifier: settings.tokens.as_ref().map(|new_verifier| new_verifier(&settings.threads)),
            seats: Arc::default(),
            sessions: Sessions::default(),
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

    /// The current version of `user`, who logged in earlier. `None` once that user is deleted, or the token
    /// has expired.
    pub fn refresh(&self, user: &User) -> Option<Arc<User>> {
        if user.is_broker() || user.has_token() {
            return (!self.has_expired(user)).then(|| Arc::new(user.clone()));
        }
        self.users.load().get(&user.name).filter(|now| now.id == user.id).cloned()
    }

    /// Checks a name and password, or a token in place of the password, with any name.
    pub async fn login(&self, name: &str, secret: &[u8], is_loopback: bool) -> Result<Arc<User>, Error> {
        match self.login_by_token(secret).await {
            Some(Ok(user)) => Ok(user),
            // A password may look like a token.
            Some(Err(refusal)) => {
                self.login_by_password(name, secret, is_loopback).await.map_err(|_| refusal)
            }
            None => self.login_by_password(name, secret, is_loopback).await,
        }
    }

    /// An Argon2 hash is checked on the login thread.
    pub async fn login_by_password(
        &self,
        name: &str,
        password: &[u8],
        is_loopback: bool,
    ) -> Result<Arc<User>, Error> {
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
        let mut user = User::new(id, name, tags, password);
        if let Some(old) = &old {
            (user.limits, user.permissions, user.topics) =
                (old.limits, old.permissions.clone(), old.topics.clone());
        }
        if store && old.as_ref().is_none_or(|old| user.claim.bytes() > old.claim.bytes()) {
            DECLARATIONS.check()?;
        }
        old.iter().filter(|_| !user.can_administer()).try_for_each(|old| self.check_dispensable(old))?;
        if old.as_ref().is_some_and(|old| !user.has_login_of(old)) {
            self.sessions.end_all(name, "the password was changed", &self.services);
        }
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

    /// Puts `user` in place, and stores `ops`. Only for the holder of the lock on `setup`.
    fn install(&self, ops: impl IntoIterator<Item = Op>, user: User) {
        self.services.record(ops.into_iter().collect());
        self.insert(user);
        self.notices.post();
    }

    fn insert(&self, user: User) {
        self.users.edit(|users| users.insert_mut(Arc::clone(&user.name), Arc::new(user)));
    }

    /// Changes a user's limits, and returns whether that made a difference. What is over a new limit stays.
    pub async fn edit_limits(&self, name: &str, edit: impl FnOnce(Limits) -> Limits) -> Result<bool, Error> {
        let changed = {
            let _setup = lock(&self.setup);
            let old = self.user(name)?;
            let user = User { limits: edit(old.limits), ..User::clone(&old) };
            Some(user.limits)
                .filter(|new| *new != old.limits)
                .inspect(|_| self.install([user.record()], user))
        };
        if let Some(limits) = changed {
            let kind = if limits == Limits::default() { "user.limits.cleared" } else { "user.limits.set" };
            self.events.record(Event::new(kind).named(name).with("limits", limits.to_table()));
        }
        self.services.sync().await.map(|()| changed.is_some())
    }

    /// Deletes a user, whose connections are closed.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        {
            let _setup = lock(&self.setup);
            let user = self.user(name)?;
            self.check_dispensable(&user)?;
            self.sessions.end_all(name, "its user was deleted", &self.services);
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
        for user in
            self.users().iter().filter(|user| user.may_enter(vhost) || user.topics.contains_key(&vhost.id))
        {
            let (permissions, topics) = (user.permissions.remove(&vhost.id), user.topics.remove(&vhost.id));
            self.insert(User { permissions, topics, ..User::clone(user) });
        }
    }

    /// Loads the stored users and permissions, sets up the first user, and loads the sessions.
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
            let (_, user) = self.set_user(stored.text("name")?, stored.list("tags")?, password, false)?;
            if stored.bytes("limits").is_ok() {
                self.insert(User { limits: Limits::from_table(&stored.table("limits")?), ..user });
            }
        }
        for vhost in vhosts.all() {
            self.restore_topic_permissions(&vhost, entries_of(vhost.id))?;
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
        self.set_up_first_user(entries_of(0), vhosts, settings.first_user.as_ref())?;
        self.restore_sessions(entries_of(0))
    }
}
