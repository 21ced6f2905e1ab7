//! The administrator that an engine starts with, and when `guest` gives way to another.
//!
//! 1. A new engine gets the first user of its settings, or else `guest` with the password `guest`.
//! 2. That `guest` is provisional until a server starts. If definitions that are imported before then name
//!    other users and do not mention `guest`, it is deleted. The mark is stored, so that a start which fails
//!    halfway does not settle the matter.
//! 3. The first time that an existing folder is opened with a first user, that user replaces an administrator
//!    `guest` whose password is `guest`. After that the setting has no effect, so it never undoes a change
//!    that was made through the API.

use std::sync::Arc;

use super::{Access, GUEST, Password, Permission, Role, User};
use crate::engine::record::{self, Entries};
use crate::engine::topology::{Vhosts, check_name};
use crate::error::Error;
use crate::message::Table;
use crate::store::Op;
use crate::sync::lock;

/// The key in scope 0 that says that the first user has been made. Its value holds the [`Setup`].
const SEEDED: u8 = b'j';

/// How far the choice of the first user has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Setup {
    /// No first user was given, and no server has started yet.
    Provisional,
    /// No first user has been given.
    #[default]
    Default,
    /// A first user has been given, and the setting is spent.
    Chosen,
}

impl Setup {
    /// `None` for a new folder.
    fn stored(global: &Entries) -> Result<Option<Setup>, Error> {
        let Some(seeded) = record::all(global, SEEDED).next().transpose()? else { return Ok(None) };
        Ok(Some(match seeded.text("setup") {
            Ok("provisional") => Setup::Provisional,
            Ok("chosen") => Setup::Chosen,
            _ => Setup::Default,
        }))
    }

    /// Moves to `next`, and returns the op that stores the change.
    fn advance(&mut self, next: Setup) -> Op {
        *self = next;
        let fields = match next {
            Setup::Provisional => Table::new().with("setup", "provisional"),
            Setup::Default => Table::new(),
            Setup::Chosen => Table::new().with("setup", "chosen"),
        };
        record::put(0, SEEDED, &[], &fields)
    }

    /// Makes a provisional `guest` permanent. Returns the op that stores the change, if there is one.
    fn keep_guest(&mut self) -> Option<Op> {
        (*self == Setup::Provisional).then(|| self.advance(Setup::Default))
    }
}

impl Access {
    /// Deletes a provisional `guest` if there are other users. Call it after a start's definitions are imported.
    pub fn drop_provisional_guest(&self) {
        let mut setup = lock(&self.setup);
        if *setup == Setup::Provisional
            && self.users.load().size() > 1
            && let Ok(guest) = self.user(GUEST)
        {
            let mut ops = guest.deletion();
            ops.push(setup.advance(Setup::Default));
            self.services.record(ops);
            self.users.edit(|users| users.remove_mut(GUEST));
            tracing::info!("there is no user guest, as the definitions name this broker's users");
        }
    }

    /// Makes a provisional `guest` permanent. Call it before clients are served, and when definitions mention `guest`.
    pub fn keep_guest(&self) {
        let mut setup = lock(&self.setup);
        self.services.record(setup.keep_guest().into_iter().collect());
    }

    /// Applies rules 1 and 3, once the stored users are back. `global` is scope 0 of the store.
    pub(super) fn set_up_first_user(
        &self,
        global: &Entries,
        vhosts: &Vhosts,
        given: Option<&(String, String)>,
    ) -> Result<(), Error> {
        let stored = Setup::stored(global)?;
        let mut setup = lock(&self.setup);
        *setup = stored.unwrap_or_default();
        let chosen = given.filter(|(name, password)| name != GUEST || password != GUEST);
        // One batch, so that a crash cannot leave the folder between two administrators.
        let mut ops = Vec::new();
        match (stored, chosen) {
            (Some(Setup::Chosen), _) => {}
            (None, None) => {
                ops = self.add_administrator(GUEST, Password::well_known(GUEST), vhosts);
                ops.push(setup.advance(if given.is_some() { Setup::Default } else { Setup::Provisional }));
            }
            (Some(_), None) => ops.extend(given.and_then(|_| setup.keep_guest())),
            (_, Some((name, password))) => {
                check_name("user", name)?;
                if stored.is_none() {
                    ops = self.add_administrator(name, Password::argon2(password)?, vhosts);
                } else if let Some(guest) = self.well_known_administrator() {
                    ops = self.replace_guest(&guest, name, Password::argon2(password)?, vhosts);
                }
                ops.push(setup.advance(Setup::Chosen));
            }
        }
        self.services.record(ops);
        Ok(())
    }

    /// `guest`, if it is an administrator whose password is `guest`.
    fn well_known_administrator(&self) -> Option<Arc<User>> {
        self.user(GUEST).ok().filter(|guest| {
            guest.has_role(Role::Administrator)
                && guest.password.as_ref().is_some_and(|password| password.matches(GUEST.as_bytes()))
        })
    }

    /// Returns the ops that store the change. A user `name` who exists already is left as it is.
    fn replace_guest(&self, guest: &User, name: &str, password: Password, vhosts: &Vhosts) -> Vec<Op> {
        if name == GUEST {
            tracing::info!("the user guest now has the password that was given");
            let guest = User { password: Some(password), ..guest.clone() };
            let ops = vec![guest.record()];
            self.insert(guest);
            return ops;
        }
        tracing::info!(user = ?name, "the user guest is deleted, as another administrator was named");
        let mut ops = guest.deletion();
        self.users.edit(|users| users.remove_mut(GUEST));
        if self.user(name).is_err() {
            ops.extend(self.add_administrator(name, password, vhosts));
        }
        ops
    }

    /// Adds an administrator with every right in every virtual host. Returns the ops that store the change.
    fn add_administrator(&self, name: &str, password: Password, vhosts: &Vhosts) -> Vec<Op> {
        let all = Arc::new(Permission::all());
        let user = User {
            permissions: vhosts.all().iter().map(|vhost| (vhost.id, Arc::clone(&all))).collect(),
            ..User::new(self.services.ids.add(1), name, vec!["administrator".into()], Some(password))
        };
        let mut ops = vec![user.record()];
        ops.extend(user.permissions.keys().map(|vhost_id| user.permission_record(*vhost_id)));
        self.insert(user);
        ops
    }
}
