//! An engine in memory on which a dry run applies its steps, so that the real rules judge them.
//!
//! Before each step, what it touches is copied from the real engine. So the scratch engine holds only
//! what the import would change, and its declarations count against the same allowance of memory.

use std::sync::Arc;

use super::step::{Change, Step};
use crate::engine::access::{Role, User};
use crate::engine::events::{self, Actor};
use crate::engine::topology::Vhost;
use crate::engine::{Core, Manual, Owner, Settings};
use crate::error::Error;

pub(super) struct Scratch(Owner);

impl Scratch {
    pub(super) async fn new() -> Result<Scratch, Error> {
        // A clock that stands still, so that no queue expires.
        let clock = Some(Arc::new(Manual::starting_at(0)));
        let scratch = Owner::in_memory(Settings { clock, ..Settings::default() })?;
        scratch.events.set_enabled(false);
        for user in scratch.access.users() {
            Actor::scope(None, scratch.access.delete_user(&user.name)).await?;
        }
        for vhost in scratch.vhosts.all() {
            scratch.vhosts.delete(&vhost.name).await?;
        }
        Ok(Scratch(scratch))
    }

    pub(super) fn core(&self) -> &Core {
        &self.0
    }

    /// Copies from `real` what `step` depends on, unless an earlier step has made or copied it.
    pub(super) async fn prepare(&self, real: &Core, step: &Step) -> Result<(), Error> {
        let name = step.subject.name.as_str();
        if let (Change::User { .. } | Change::Permission(_) | Change::TopicPermission { .. }, Ok(user)) =
            (&step.change, real.access.user(name))
            && self.copy_user(&user).await?
            && user.has_role(Role::Administrator)
        {
            // They decide whether this one may step down.
            for other in real.access.users().iter().filter(|it| it.has_role(Role::Administrator)) {
                self.copy_user(other).await?;
            }
        }
        let Ok(from) = real.vhosts.get(step.subject.vhost()) else { return Ok(()) };
        let to = self.0.vhosts.ensure(&from.name, (*from.spec()).clone())?;
        match &step.change {
            Change::Exchange(_) => copy_exchange(&from, &to, name).await,
            Change::Queue(_) => copy_queue(&from, &to, name).await,
            Change::Binding(binding) => {
                copy_exchange(&from, &to, name).await?;
                match binding.to_queue {
                    true => copy_queue(&from, &to, &binding.destination).await,
                    false => copy_exchange(&from, &to, &binding.destination).await,
                }
            }
            _ => Ok(()),
        }
    }

    /// Returns false if there is a user of that name already.
    async fn copy_user(&self, user: &User) -> Result<bool, Error> {
        match self.0.access.user(&user.name) {
            Ok(_) => Ok(false),
            Err(_) => {
                self.0.access.put_user(&user.name, user.tags.clone(), user.password.clone()).await?;
                self.0.access.edit_limits(&user.name, |_| user.limits).await.map(|_| true)
            }
        }
    }
}

async fn copy_exchange(from: &Vhost, to: &Vhost, name: &str) -> Result<(), Error> {
    if let (Ok(exchange), Err(_)) = (from.exchange(name), to.exchange(name)) {
        match name {
            events::EXCHANGE => to.host_events(),
            _ => drop(to.declare_exchange(name, exchange.spec.clone()).await?),
        }
    }
    Ok(())
}

async fn copy_queue(from: &Vhost, to: &Vhost, name: &str) -> Result<(), Error> {
    if let (Ok(declared), Err(_)) = (from.find_queue(name), to.find_queue(name)) {
        let mut spec = declared.spec.clone();
        spec.arguments.insert("x-queue-type", declared.kind.as_str());
        to.declare_queue(name, spec, declared.owner).await?;
    }
    Ok(())
}
