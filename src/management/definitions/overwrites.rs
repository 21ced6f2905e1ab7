//! Finds what an import would overwrite or drop, for the report of a dry run.

use std::collections::BTreeMap;

use super::read::Secret;
use super::report::note;
use super::step::{Change, Step, Subject};
use crate::engine::Core;
use crate::engine::access::{Password, Right};
use crate::engine::topology::{Policy, Tier};
use crate::error::Error;
use crate::management::reach;

/// Is shown every step of an import, and then gives its sentences.
pub(super) struct Overwrites<'a> {
    core: &'a Core,
    /// The new and changed policies of each virtual host, which take effect together.
    policies: BTreeMap<String, Vec<(Tier, Policy)>>,
    sentences: Vec<String>,
}

impl<'a> Overwrites<'a> {
    pub(super) fn new(core: &'a Core) -> Overwrites<'a> {
        Overwrites { core, policies: BTreeMap::new(), sentences: Vec::new() }
    }

    pub(super) fn add(&mut self, Step { subject, change }: Step) {
        let user = || self.core.access.user(&subject.name).ok();
        let vhost = || self.core.vhosts.get(subject.vhost()).ok();
        match change {
            Change::User { tags, secret, .. } => {
                let Some(user) = user() else { return };
                let hash = user.password.as_ref().map(Password::hash);
                match secret {
                    Some(Secret::Hashed(new)) if new.as_ref().map(Password::hash) == hash => {}
                    Some(Secret::Hashed(None)) => self.note(&subject, "the password is taken away"),
                    Some(_) => self.note(&subject, "the password becomes the one in the file"),
                    None => {}
                }
                for tag in user.tags.iter().filter(|tag| !tags.contains(tag)) {
                    self.note(&subject, &format!("the user loses the tag '{tag}'"));
                }
            }
            Change::Permission(new) => {
                let Some(old) = user().zip(vhost()).and_then(|(user, it)| user.permission(&it).cloned())
                else {
                    return;
                };
                for right in Right::ALL.into_iter().filter(|it| old.pattern(*it) != new.pattern(*it)) {
                    let (old, new) = (old.pattern(right), new.pattern(right));
                    self.note(&subject, &format!("{right} goes from '{old}' to '{new}'"));
                }
            }
            Change::Policy(tier, policy) => {
                let Some(vhost) = vhost() else { return };
                if vhost.policies(tier).iter().any(|old| old.name == policy.name) {
                    self.note(&subject, "it replaces the policy of that name");
                }
                self.policies.entry(subject.vhost().into()).or_default().push((tier, policy));
            }
            _ => {}
        }
    }

    /// `pause` lets other work run between two queues.
    pub(super) async fn finish<F: Future<Output = ()>>(
        mut self,
        pause: fn() -> F,
    ) -> Result<Vec<String>, Error> {
        for (name, policies) in std::mem::take(&mut self.policies) {
            let vhost = self.core.vhosts.get(&name)?;
            for queue in reach::of_policies(&vhost, &policies, &[], pause).await?.queues {
                let (held, policy) = (queue.messages, queue.policy_after.unwrap_or_default());
                let subject = Subject { noun: "queue", name: queue.name, vhost: Some(name.clone()) };
                if queue.messages_dropped > 0 {
                    let about = if queue.is_estimate { "about " } else { "" };
                    let dropped = queue.messages_dropped;
                    self.note(
                        &subject,
                        &format!("policy '{policy}' drops {about}{dropped} of its {held} messages"),
                    );
                }
                if let Some(ms) = queue.max_age {
                    self.note(
                        &subject,
                        &format!("policy '{policy}' drops its messages that are older than {ms} ms"),
                    );
                }
                if let Some(ms) = queue.expires {
                    self.note(
                        &subject,
                        &format!("policy '{policy}' deletes it once it is unused for {ms} ms"),
                    );
                }
            }
        }
        Ok(self.sentences)
    }

    fn note(&mut self, subject: &Subject, what: &str) {
        note(&mut self.sentences, format!("{subject}: {what}"));
    }
}
