//! Reads a shovel's definition, which has RabbitMQ's keys, and checks what its author may ask for.
//!
//! An error names a key and never quotes a value, which may hold a password.

use std::time::Duration;

use super::forward::{Edits, PropertyEdit};
use crate::client::{Login, Url};
use crate::engine::Core;
use crate::engine::access::{GUEST, Right, User};
use crate::engine::topology::nearest;
use crate::error::{Error, ErrorKind};
use crate::message::wire::MAX_SHORT_BYTES;
use crate::message::{Property, Table, Value};

const MAX_URIS: usize = 64;
const DEFAULT_PREFETCH: u16 = 1000;
const URI_KEYS: [&str; 2] = ["src-uri", "dest-uri"];
const KEYS: [&str; 23] = [
    "ack-mode",
    "reconnect-delay",
    "src-protocol",
    "src-uri",
    "src-queue",
    "src-queue-args",
    "src-exchange",
    "src-exchange-key",
    "src-consumer-args",
    "src-predeclared",
    "src-prefetch-count",
    "src-delete-after",
    "dest-protocol",
    "dest-uri",
    "dest-queue",
    "dest-queue-args",
    "dest-exchange",
    "dest-exchange-key",
    "dest-keep-routing-key",
    "dest-predeclared",
    "dest-publish-properties",
    "dest-add-forward-headers",
    "dest-add-timestamp-header",
];
/// Keys that had no prefix in earlier releases of RabbitMQ, each with that older name.
const OLDER_KEYS: [(&str, &str); 4] = [
    ("src-prefetch-count", "prefetch-count"),
    ("src-delete-after", "delete-after"),
    ("dest-publish-properties", "publish-properties"),
    ("dest-add-forward-headers", "add-forward-headers"),
];
const PROPERTIES: [(&str, Property); 12] = [
    ("content_type", Property::ContentType),
    ("content_encoding", Property::ContentEncoding),
    ("delivery_mode", Property::DeliveryMode),
    ("priority", Property::Priority),
    ("correlation_id", Property::CorrelationId),
    ("reply_to", Property::ReplyTo),
    ("expiration", Property::Expiration),
    ("message_id", Property::MessageId),
    ("timestamp", Property::Timestamp),
    ("type", Property::Type),
    ("user_id", Property::UserId),
    ("app_id", Property::AppId),
];

pub(crate) struct Definition {
    /// Each end's URIs, the source's first. There is at least one, and no file of theirs has been read.
    pub(crate) uris: [Vec<Url>; 2],
    pub(super) source: Source,
    pub(super) target: Target,
    pub(super) consumer_arguments: Table,
    pub(super) prefetch: u16,
    pub(super) delete_after: DeleteAfter,
    /// The first wait after a failure. `None` means that the shovel stays down.
    pub(super) reconnect_delay: Option<Duration>,
    /// Its `trail` is empty, if there is one: what goes there is known only once the ends are connected.
    pub(super) edits: Edits,
}

pub(super) enum Source {
    Queue(Queue),
    /// Through an exclusive queue of the shovel's own.
    Exchange {
        exchange: String,
        binding_key: String,
    },
}

pub(super) enum Target {
    Queue {
        queue: Queue,
        keeps_routing_key: bool,
    },
    /// Where either part is `None`, each message keeps its own.
    Exchange {
        exchange: Option<String>,
        routing_key: Option<String>,
    },
}

pub(super) struct Queue {
    pub(super) name: String,
    /// The arguments to declare it with if it is missing. `None` if it has to exist.
    pub(super) arguments: Option<Table>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeleteAfter {
    Never,
    /// The messages that are ready when it connects.
    QueueLength,
    Messages(u64),
}

/// The keys of a definition. `null` counts as absent.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Table);

impl Definition {
    /// Fails with `InvalidInput`, or with `Unsupported` for another protocol.
    pub(crate) fn read(value: &Table) -> Result<Definition, Error> {
        let keys = Keys(value);
        for key in ["src-protocol", "dest-protocol"] {
            if !matches!(keys.name(key)?.as_deref(), None | Some("amqp091" | "local")) {
                let text =
                    format!("'{key}' must be amqp091 or local; Leveret's shovels speak only AMQP 0-9-1");
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        let is_known = |key: &str| KEYS.contains(&key) || OLDER_KEYS.iter().any(|(_, older)| key == *older);
        if let Some((key, _)) = value.iter().find(|(key, _)| !is_known(key)) {
            let nearest = nearest(key, KEYS);
            // A key with no likeness to any may be a value in the wrong place.
            let key = if key.contains(['@', ':']) { "..." } else { key };
            return Err(Error::invalid(format!("a shovel has no key '{key}'; the nearest is '{nearest}'")));
        }
        // Every mode is served by the safest: a message is acked once it is confirmed.
        keys.read("ack-mode", "on-confirm, on-publish or no-ack", |mode| {
            matches!(mode.as_str()?, "on-confirm" | "on-publish" | "no-ack").then_some(())
        })?;
        let prefetch = keys.read("src-prefetch-count", "a whole number of at least 0", number::<u64>)?;
        let delay_s = keys.read("reconnect-delay", "a whole number of seconds", number::<u32>)?.unwrap_or(1);
        let definition = Definition {
            uris: [keys.uris("src-uri")?, keys.uris("dest-uri")?],
            source: keys.source()?,
            target: keys.target()?,
            consumer_arguments: keys.table("src-consumer-args")?,
            prefetch: match prefetch {
                None => DEFAULT_PREFETCH,
                Some(count) => u16::try_from(count).ok().filter(|count| *count > 0).unwrap_or(u16::MAX),
            },
            delete_after: keys.delete_after()?,
            reconnect_delay: (delay_s > 0).then(|| Duration::from_secs(delay_s.into())),
            edits: Edits {
                properties: keys.properties()?,
                trail: keys.flag("dest-add-forward-headers")?.then(Table::new),
                adds_time: keys.flag("dest-add-timestamp-header")?,
            },
        };
        definition.check_ends_differ().map(|()| definition)
    }

    /// The keys that say which queues and exchanges it joins, with their values.
    pub(crate) fn ends(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let source = match &self.source {
            Source::Queue(queue) => [Some(&queue.name), None, None],
            Source::Exchange { exchange, binding_key } => [None, Some(exchange), Some(binding_key)],
        };
        let target = match &self.target {
            Target::Queue { queue, .. } => [Some(&queue.name), None, None],
            Target::Exchange { exchange, routing_key } => [None, exchange.as_ref(), routing_key.as_ref()],
        };
        let keys = [
            "src-queue",
            "src-exchange",
            "src-exchange-key",
            "dest-queue",
            "dest-exchange",
            "dest-exchange-key",
        ];
        keys.into_iter().zip(source.into_iter().chain(target)).filter_map(|(key, name)| Some((key, &**name?)))
    }

    fn check_ends_differ(&self) -> Result<(), Error> {
        let [sources, targets] = &self.uris;
        let is_shared = |source: &Url| targets.iter().any(|target| target.shown() == source.shown());
        match (&self.source, &self.target) {
            (Source::Queue(from), Target::Queue { queue, .. })
                if from.name == queue.name && sources.iter().any(is_shared) =>
            {
                Err(Error::invalid("the source and the destination are the same queue"))
            }
            _ => Ok(()),
        }
    }

    /// Refuses what only an administrator's shovel may do: use the broker's files, or its place on this machine,
    /// or be another user without that user's password.
    pub(crate) fn check_unprivileged(&self, author: &str) -> Result<(), Error> {
        for (key, url) in
            URI_KEYS.iter().zip(&self.uris).flat_map(|(key, all)| all.iter().map(move |it| (key, it)))
        {
            let is_vouched_for = url.is_hostless() && url.login() != Login::UserAndPassword;
            let wish = if url.names_a_file() {
                "name a file"
            } else if is_vouched_for && url.login() == Login::User && url.user != author {
                "name another user without a password"
            } else if !is_vouched_for && url.user == GUEST {
                "log in as guest, as a URI with a host and no user does"
            } else {
                continue;
            };
            return Err(Error::new(
                ErrorKind::AccessRefused,
                format!("only an administrator's '{key}' may {wish}"),
            ));
        }
        Ok(())
    }

    /// Refuses ends on this broker that `author` could not use now. Their connections check again as they run.
    pub(crate) fn check_local_rights(&self, core: &Core, author: &User) -> Result<(), Error> {
        let read = match &self.source {
            Source::Queue(queue) => ("queue", &*queue.name),
            Source::Exchange { exchange, .. } => ("exchange", &**exchange),
        };
        let written = match &self.target {
            Target::Queue { .. } => Some(""),
            Target::Exchange { exchange, .. } => exchange.as_deref(),
        };
        let needs =
            [Some((Right::Read, read)), written.map(|exchange| (Right::Write, ("exchange", exchange)))];
        for (uris, need) in self.uris.iter().zip(needs) {
            for url in uris.iter().filter(|url| url.is_hostless() && url.login() != Login::UserAndPassword) {
                if author.has_token() {
                    let text = "a shovel outlasts a token, so its URIs need a user and a password";
                    return Err(Error::new(ErrorKind::AccessRefused, text));
                }
                let name = url.vhost_or_default();
                let vhost = core.vhosts.get(name).ok().filter(|vhost| author.may_enter(vhost));
                let vhost = vhost.ok_or_else(|| {
                    let text = format!("access to vhost '{name}' refused for user '{}'", author.name);
                    Error::new(ErrorKind::AccessRefused, text)
                })?;
                need.map_or(Ok(()), |(right, (noun, name))| author.check(&vhost, right, noun, name))?;
            }
        }
        Ok(())
    }
}

/// A definition whose URIs have neither logins nor options.
pub(crate) fn without_logins(value: &Table) -> Table {
    let shown = |url: &Url| Value::from(url.shown());
    URI_KEYS.into_iter().fold(value.clone(), |table, key| {
        match &Keys(value).uris(key).unwrap_or_default()[..] {
            [only] => table.with(key, shown(only)),
            all => table.with(key, Vec::from_iter(all.iter().map(shown))),
        }
    })
}

impl<'a> Keys<'a> {
    fn read<T>(
        self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let older = OLDER_KEYS.into_iter().find(|(newer, _)| *newer == key).map(|(_, older)| older);
        let given = |key| Some((key, self.0.get(key).filter(|value| !matches!(value, Value::Void))?));
        let Some((key, value)) = given(key).or_else(|| given(older?)) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| Error::invalid(format!("'{key}' must be {expected}")))
    }

    fn name(self, key: &str) -> Result<Option<String>, Error> {
        self.read(key, "a string of at most 255 bytes", |value| {
            value.as_str().filter(|text| text.len() <= MAX_SHORT_BYTES).map(String::from)
        })
    }

    fn flag(self, key: &str) -> Result<bool, Error> {
        let read = |value: &Value| value.as_bool().or_else(|| value.as_str()?.parse().ok());
        Ok(self.read(key, "true or false", read)?.unwrap_or(false))
    }

    /// Erlang writes an empty object as `[]`.
    fn table(self, key: &str) -> Result<Table, Error> {
        let read = |value: &Value| {
            value.as_table().cloned().or_else(|| value.as_array()?.is_empty().then(Table::new))
        };
        Ok(self.read(key, "an object", read)?.unwrap_or_default())
    }

    fn uris(self, key: &str) -> Result<Vec<Url>, Error> {
        let texts = self.read(key, &format!("a URI, or a list of 1 to {MAX_URIS}"), |value| {
            let all = value.as_array().unwrap_or(std::slice::from_ref(value));
            let texts = all.iter().map(Value::as_str).collect::<Option<Vec<&str>>>();
            texts.filter(|texts| (1..=MAX_URIS).contains(&texts.len()))
        })?;
        let parse = |text: &str| match Url::parse_leaving_files(text, &format!("'{key}'"))? {
            url if url.is_hostless() && url.options.tls.is_some() => {
                Err(Error::invalid(format!("'{key}' needs a host for TLS; this broker is amqp:///VHOST")))
            }
            url => Ok(url),
        };
        texts.ok_or_else(|| Error::invalid(format!("'{key}' is missing")))?.into_iter().map(parse).collect()
    }

    /// The queue of `end`, which is `src` or `dest`. Forms send an empty string for none.
    fn queue(self, end: &str) -> Result<Option<Queue>, Error> {
        let arguments = self.table(&format!("{end}-queue-args"))?;
        let arguments = (!self.flag(&format!("{end}-predeclared"))?).then_some(arguments);
        let Some(name) = self.name(&format!("{end}-queue"))?.filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        match self.name(&format!("{end}-exchange"))?.as_deref() {
            None | Some("") => Ok(Some(Queue { name, arguments })),
            Some(_) => Err(Error::invalid(format!("give '{end}-queue' or '{end}-exchange', not both"))),
        }
    }

    fn source(self) -> Result<Source, Error> {
        let binding_key = self.name("src-exchange-key")?.unwrap_or_default();
        match (self.queue("src")?, self.name("src-exchange")?) {
            (Some(queue), _) => Ok(Source::Queue(queue)),
            (None, Some(exchange)) if !exchange.is_empty() => Ok(Source::Exchange { exchange, binding_key }),
            _ => Err(Error::invalid("give 'src-queue' or 'src-exchange'")),
        }
    }

    fn target(self) -> Result<Target, Error> {
        let (routing_key, keeps_routing_key) =
            (self.name("dest-exchange-key")?, self.flag("dest-keep-routing-key")?);
        match self.queue("dest")? {
            Some(queue) => Ok(Target::Queue { queue, keeps_routing_key }),
            None if keeps_routing_key && routing_key.is_some() => {
                Err(Error::invalid("give 'dest-keep-routing-key' or 'dest-exchange-key', not both"))
            }
            None => Ok(Target::Exchange { exchange: self.name("dest-exchange")?, routing_key }),
        }
    }

    fn delete_after(self) -> Result<DeleteAfter, Error> {
        let read = |value: &Value| match value.as_str() {
            Some("never") => Some(DeleteAfter::Never),
            Some("queue-length") => Some(DeleteAfter::QueueLength),
            _ => number(value).map(DeleteAfter::Messages),
        };
        let expected = "never, queue-length or a whole number of messages";
        Ok(self.read("src-delete-after", expected, read)?.unwrap_or(DeleteAfter::Never))
    }

    fn properties(self) -> Result<Vec<PropertyEdit>, Error> {
        let table = self.table("dest-publish-properties")?;
        let edit = |(name, _): (&str, &Value)| {
            let (keys, names) = (Keys(&table), PROPERTIES.map(|(name, _)| name));
            let Some((_, property)) = PROPERTIES.into_iter().find(|(known, _)| *known == name) else {
                return Err(Error::invalid(format!(
                    "'dest-publish-properties' may have {}",
                    names.join(", ")
                )));
            };
            let field = match property {
                Property::DeliveryMode | Property::Priority => {
                    keys.read(name, "a whole number from 0 to 255", number::<u8>)?.map(|octet| vec![octet])
                }
                Property::Timestamp => keys
                    .read(name, "a whole number of seconds", number::<u64>)?
                    .map(|it| it.to_be_bytes().into()),
                _ => keys.name(name)?.map(String::into_bytes),
            };
            Ok((property, field))
        };
        table.iter().map(edit).collect()
    }
}

/// Command-line tools send `"5"`, and languages with one type of number send `5.0`.
fn number<T: TryFrom<i64>>(value: &Value) -> Option<T> {
    let whole = || value.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i64);
    value.as_i64().or_else(whole).or_else(|| value.as_str()?.trim().parse().ok())?.try_into().ok()
}
