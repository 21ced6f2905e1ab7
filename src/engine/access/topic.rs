//! Topic permissions: which routing keys a user may publish or bind with, at one topic exchange.

use std::fmt::Write;
use std::sync::Arc;

use super::{Access, Right, User};
use crate::engine::Pattern;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::engine::events::Event;
use crate::engine::record::{self, Entries};
use crate::engine::topology::{Exchange, Vhost, check_name};
use crate::error::{Error, ErrorKind};
use crate::message::Table;
use crate::message::wire::put_short;
use crate::store::Op;
use crate::sync::lock;

/// The key in the virtual host's scope is this letter, the user's name after its length, and the exchange's name.
const TOPIC_PERMISSION: u8 = b'c';
/// The memory of one without its patterns, the store's copy included.
const TOPIC_PERMISSION_BYTES: usize = 1024;

/// One user's rights at one exchange.
#[derive(Debug)]
pub struct TopicPermission {
    /// The exchange's name.
    pub exchange: Arc<str>,
    /// The keys to publish with, as it was given.
    pub write: String,
    /// The keys to bind with, as it was given.
    pub read: String,
    /// Those two, with their variables filled in.
    patterns: [Pattern; 2],
    _claim: Claim,
}

impl TopicPermission {
    /// In the patterns, `{username}` and `{vhost}` stand for those names. An empty one covers the empty key.
    fn new(
        user: &str,
        vhost: &str,
        exchange: &str,
        write: &str,
        read: &str,
    ) -> Result<TopicPermission, Error> {
        check_name("exchange", exchange)?;
        let compile = |text: &str| match text {
            "" => Pattern::new("^$"),
            _ => Pattern::new(&text.replace("{username}", &quoted(user)).replace("{vhost}", &quoted(vhost))),
        };
        Ok(TopicPermission {
            patterns: [compile(write)?, compile(read)?],
            _claim: DECLARATIONS.claim(TOPIC_PERMISSION_BYTES + 3 * (write.len() + read.len())),
            exchange: exchange.into(),
            write: write.into(),
            read: read.into(),
        })
    }

    fn weight(&self) -> usize {
        self._claim.bytes() + self.patterns.iter().map(Pattern::weight).sum::<usize>()
    }
}

/// A pattern that matches just `name`, so that the user `a.b` does not get the keys of `axb`.
fn quoted(name: &str) -> String {
    name.chars().fold(String::new(), |mut pattern, letter| {
        match letter.is_ascii() && !letter.is_ascii_alphanumeric() {
            true => _ = write!(pattern, "\\x{:02x}", letter as u8),
            false => pattern.push(letter),
        }
        pattern
    })
}

fn store_key(user: &str, exchange: &str) -> Vec<u8> {
    let mut key = Vec::new();
    put_short(&mut key, user.as_bytes());
    [&key, exchange.as_bytes()].concat()
}

impl User {
    /// The user's topic permissions in `vhost`, by exchange.
    pub fn topic_permissions(&self, vhost: &Vhost) -> impl Iterator<Item = &Arc<TopicPermission>> {
        self.topics.get(&vhost.id).into_iter().flat_map(|by_exchange| by_exchange.values())
    }

    /// The one for the exchange called `exchange`.
    pub fn topic_permission(&self, vhost: &Vhost, exchange: &str) -> Option<&Arc<TopicPermission>> {
        self.topics.get(&vhost.id)?.get(exchange)
    }

    /// Whether [`check_key`](User::check_key) could refuse any key at `exchange`.
    pub fn has_keys_checked(&self, vhost: &Vhost, exchange: &Exchange) -> bool {
        exchange.is_topic()
            && (self.token.is_some() || self.topic_permission(vhost, &exchange.name).is_some())
    }

    /// Checks that the user may publish to `exchange` with `key`, or for [`Right::Read`], bind to it.
    pub fn check_key(
        &self,
        vhost: &Vhost,
        right: Right,
        exchange: &Exchange,
        key: &[u8],
    ) -> Result<(), Error> {
        let key = String::from_utf8_lossy(key);
        let is_allowed = match (&self.token, self.topic_permission(vhost, &exchange.name)) {
            _ if !exchange.is_topic() => Ok(true),
            (Some(token), _) => Ok(token.allows_key(&vhost.name, right, &exchange.name, &key)),
            (None, Some(permission)) => permission.patterns[usize::from(right == Right::Read)].matches(&key),
            (None, None) => Ok(true),
        };
        let cause = match is_allowed {
            Ok(true) => return Ok(()),
            Ok(false) => String::new(),
            Err(cause) => format!(": {cause}"),
        };
        let title = vhost.title("exchange", &exchange.name);
        let text =
            format!("{right} access to topic '{key}' in {title} refused for user '{}'{cause}", self.name);
        Err(Error::new(ErrorKind::AccessRefused, text))
    }

    /// Checks the key of a binding that is to be added to the exchange called `source`, or removed from it.
    pub fn check_binding_key(&self, vhost: &Vhost, source: &str, key: &str) -> Result<(), Error> {
        vhost.exchange(source).map_or(Ok(()), |it| self.check_key(vhost, Right::Read, &it, key.as_bytes()))
    }

    /// The ops that remove all of the user's topic permissions from the store.
    pub(super) fn topic_deletions(&self) -> impl Iterator<Item = Op> {
        self.topics.iter().flat_map(move |(vhost_id, by_exchange)| {
            by_exchange
                .keys()
                .map(move |it| record::delete(*vhost_id, TOPIC_PERMISSION, &store_key(&self.name, it)))
        })
    }

    /// Returns the one that it replaces.
    fn insert_topic(
        &mut self,
        vhost: &Vhost,
        permission: Arc<TopicPermission>,
    ) -> Option<Arc<TopicPermission>> {
        let mut by_exchange = self.topics.get(&vhost.id).cloned().unwrap_or_default();
        let old = by_exchange.get(&permission.exchange).cloned();
        by_exchange.insert_mut(Arc::clone(&permission.exchange), permission);
        self.topics.insert_mut(vhost.id, by_exchange);
        old
    }
}

impl Access {
    /// Limits the user called `name` to some keys at one exchange. Returns whether that had no such limit before.
    pub async fn put_topic_permission(
        &self,
        vhost: &Vhost,
        name: &str,
        exchange: &str,
        [write, read]: [&str; 2],
    ) -> Result<bool, Error> {
        let permission = Arc::new(TopicPermission::new(name, &vhost.name, exchange, write, read)?);
        let is_new = {
            let _setup = lock(&self.setup);
            let mut user = User::clone(&*self.user(name)?);
            vhost.ended().cloned().map_or(Ok(()), Err)?;
            let old = user.insert_topic(vhost, Arc::clone(&permission));
            if old.as_ref().is_none_or(|old| permission.weight() > old.weight()) {
                DECLARATIONS.check()?;
            }
            let fields =
                Table::from_iter([("user", name), ("exchange", exchange), ("write", write), ("read", read)]);
            self.install(
                [record::put(vhost.id, TOPIC_PERMISSION, &store_key(name, exchange), &fields)],
                user,
            );
            old.is_none()
        };
        vhost.record(
            event("topic.permission.created", name, exchange).with("write", write).with("read", read),
        );
        self.services.sync().await.map(|()| is_new)
    }

    /// Deletes a user's topic permission for `exchange`, or all in `vhost`. Returns whether there were any.
    pub async fn delete_topic_permissions(
        &self,
        vhost: &Vhost,
        name: &str,
        exchange: Option<&str>,
    ) -> Result<bool, Error> {
        let deleted: Vec<Arc<str>> = {
            let _setup = lock(&self.setup);
            let mut user = User::clone(&*self.user(name)?);
            vhost.ended().cloned().map_or(Ok(()), Err)?;
            let mut kept = user.topics.get(&vhost.id).cloned().unwrap_or_default();
            let deleted = Vec::from_iter(
                kept.keys().filter(|it| exchange.is_none_or(|named| named == &***it)).cloned(),
            );
            deleted.iter().for_each(|exchange| _ = kept.remove_mut(exchange));
            match kept.is_empty() {
                true => _ = user.topics.remove_mut(&vhost.id),
                false => user.topics.insert_mut(vhost.id, kept),
            }
            self.install(
                deleted.iter().map(|it| record::delete(vhost.id, TOPIC_PERMISSION, &store_key(name, it))),
                user,
            );
            deleted
        };
        deleted.iter().for_each(|exchange| vhost.record(event("topic.permission.deleted", name, exchange)));
        self.services.sync().await.map(|()| !deleted.is_empty())
    }

    /// Loads those among the `entries` of `vhost`.
    pub(super) fn restore_topic_permissions(&self, vhost: &Vhost, entries: &Entries) -> Result<(), Error> {
        for stored in record::all(entries, TOPIC_PERMISSION) {
            let stored = stored?;
            // Only a salvaged store can lack the user.
            let Ok(mut user) = self.user(stored.text("user")?).map(Arc::unwrap_or_clone) else { continue };
            let (exchange, write, read) =
                (stored.text("exchange")?, stored.text("write")?, stored.text("read")?);
            let permission = TopicPermission::new(&user.name, &vhost.name, exchange, write, read);
            user.insert_topic(vhost, Arc::new(permission.map_err(record::damaged)?));
            self.insert(user);
        }
        Ok(())
    }
}

fn event(kind: &'static str, user: &str, exchange: &str) -> Event {
    Event::new(kind).named(user).with("user", user).with("exchange", exchange)
}
