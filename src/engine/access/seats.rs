//! Counts open connections and channels, against the limits of their virtual hosts and users.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use ahash::AHashMap;

use super::Access;
use crate::engine::limits::Limit;
use crate::engine::topology::Vhost;
use crate::error::{Error, ErrorKind};
use crate::sync::lock;

/// How many seats of each sort are taken. They are counted with or without a limit, as one may be set later.
#[derive(Default)]
pub(super) struct Seats(Mutex<AHashMap<Sort, u64>>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Sort {
    /// A connection to the virtual host of this id.
    InVhost(u64),
    OfUser(Arc<str>, Limit),
}

/// One connection or channel that counts against a limit, until this is dropped.
pub struct Seat(Arc<Seats>, Sort);

impl Seats {
    /// Fails with `most` if that many are taken.
    fn take(self: &Arc<Seats>, sort: Sort, most: Option<u64>) -> Result<Seat, u64> {
        let mut taken = lock(&self.0);
        if let Some(most) = most.filter(|most| taken.get(&sort).unwrap_or(&0) >= most) {
            return Err(most);
        }
        *taken.entry(sort.clone()).or_default() += 1;
        Ok(Seat(Arc::clone(self), sort))
    }

    fn count(&self, sort: &Sort) -> u64 {
        lock(&self.0).get(sort).copied().unwrap_or(0)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Entry::Occupied(mut taken) = lock(&self.0.0).entry(self.1.clone()) {
            *taken.get_mut() -= 1;
            if *taken.get() == 0 {
                taken.remove();
            }
        }
    }
}

impl Access {
    /// Counts a connection of the user called `user` to `vhost`, unless one of them is at its limit.
    pub fn seat_connection(&self, user: &Arc<str>, vhost: &Vhost) -> Result<[Seat; 2], Error> {
        let in_vhost = self.seats.take(Sort::InVhost(vhost.id), vhost.limits().get(Limit::Connections));
        let in_vhost = in_vhost.map_err(|most| {
            refusal(format!(
                "access to vhost '{}' refused for user '{user}': connection limit ({most}) is reached",
                vhost.name
            ))
        })?;
        let of_user = self.seat(user, Limit::Connections).map_err(|most| {
            refusal(format!(
                "connection refused for user '{user}': user connection limit ({most}) is reached"
            ))
        })?;
        Ok([in_vhost, of_user])
    }

    /// Counts a channel of the user called `user`, unless that user is at the limit.
    pub fn seat_channel(&self, user: &Arc<str>) -> Result<Seat, Error> {
        self.seat(user, Limit::Channels).map_err(|most| {
            refusal(format!(
                "number of channels opened for user '{user}' has reached the user's limit ({most})"
            ))
        })
    }

    /// Limits go by name, so they also hold for a token that names a stored user.
    fn seat(&self, user: &Arc<str>, limit: Limit) -> Result<Seat, u64> {
        let most = self.users.load().get(user).and_then(|stored| stored.limits.get(limit));
        self.seats.take(Sort::OfUser(Arc::clone(user), limit), most)
    }

    /// How many connections `vhost` has.
    pub fn connections_to(&self, vhost: &Vhost) -> u64 {
        self.seats.count(&Sort::InVhost(vhost.id))
    }

    /// How many of what `limit` counts the user called `user` has.
    pub fn used_by(&self, user: &Arc<str>, limit: Limit) -> u64 {
        self.seats.count(&Sort::OfUser(Arc::clone(user), limit))
    }
}

fn refusal(text: String) -> Error {
    Error::new(ErrorKind::ResourceLimit, text)
}
