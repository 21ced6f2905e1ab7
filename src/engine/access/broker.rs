//! The broker itself as a user, for what runs inside it on an administrator's word.

use std::sync::Arc;

use super::{Permission, User};
use crate::engine::topology::Vhost;

/// No stored user has this id, as the engine's ids start from 1.
const ID: u64 = 0;

impl User {
    /// A user with every right in `vhost`, who may publish in any user's name. Nobody can log in as it.
    pub fn broker(vhost: &Vhost) -> Arc<User> {
        let mut user =
            User::new(ID, "(broker)", ["administrator", "impersonator"].map(String::from).into(), None);
        user.permissions.insert_mut(vhost.id, Arc::new(Permission::all()));
        Arc::new(user)
    }

    /// Whether [`User::broker`] made it.
    pub(super) fn is_broker(&self) -> bool {
        self.id == ID
    }
}
