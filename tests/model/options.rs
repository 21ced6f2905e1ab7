//! The options of one run's queue, and the messages that it is sent. Times are in milliseconds.

use std::time::Duration;

use fastrand::Rng;
use leveret::{Message, Table};

/// One such body makes a queue leave what follows to the store, while memory is short.
const LARGE_BYTES: u64 = 66_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overflow {
    DropHead,
    Reject,
    RejectAndDeadLetter,
}

/// Which options and steps a run draws from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mix {
    Basic,
    /// Those, with the rules for who goes next and the steps of somebody on call.
    Steered,
}

#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub min: u64,
    pub max: Option<u64>,
    pub doubles: bool,
    pub kind: &'static str,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub mix: Mix,
    pub has_fast_paths: bool,
    /// How many messages in five are transient.
    pub transient_fifths: u8,
    /// Memory is short most of the time, and some bodies are large.
    pub paged: bool,
    pub ttl: Option<u64>,
    pub own_ttls: bool,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Overflow,
    pub max_priority: Option<u8>,
    pub quorum: bool,
    pub dead_letters: bool,
    /// The dead-letter queue refuses past this length, so letters have to wait for room.
    pub dead_length: Option<u64>,
    pub delivery_limit: Option<u64>,
    pub delays: bool,
    pub retry: Option<Retry>,
    /// How many different keys there are.
    pub keys: Option<u8>,
    pub deduplicates: bool,
    /// The time and the size.
    pub cache: Option<(u64, usize)>,
    pub timeout: Option<u64>,
    /// How many messages of a key may be out.
    pub concurrency: usize,
    /// How many different tenants there are, and whether the declaration has them take turns.
    pub tenants: Option<u8>,
    pub is_fair: bool,
    /// How many different values there are, of which the latest is kept.
    pub values: Option<u8>,
    /// The time between two deliveries, and the burst.
    pub rate: Option<(u64, u64)>,
}

/// What is published.
#[derive(Clone, Copy, Debug)]
pub struct Draft {
    pub id: u64,
    /// Whether a header has its id.
    pub is_named: bool,
    pub bytes: u64,
    pub persistent: bool,
    pub priority: Option<u8>,
    pub ttl: Option<u64>,
    pub delay: Option<u64>,
    pub key: Option<u8>,
    /// Its deduplication key.
    pub name: Option<u8>,
    /// Its time of delivery.
    pub at: Option<u64>,
    pub tenant: Option<u8>,
    pub value: Option<u8>,
}

fn one_in<T>(odds: u8, random: &mut Rng, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (random.u8(..odds) == 0).then(|| make(random))
}

/// Deadlines often meet, unless the run is `paged`: which of two goes first then depends on the disk.
pub fn span(paged: bool, random: &mut Rng) -> u64 {
    if paged { random.u64(1..=20_000_000) } else { random.u64(1..=20) }
}

impl Options {
    pub fn random(random: &mut Rng) -> Options {
        let (paged, quorum, deduplicates) = (random.u8(..3) == 0, random.u8(..8) == 0, random.u8(..3) == 0);
        let time = |random: &mut Rng| span(paged, random);
        let overflows = [Overflow::DropHead, Overflow::Reject, Overflow::RejectAndDeadLetter];
        let mut options = Options {
            mix: Mix::Basic,
            has_fast_paths: true,
            transient_fifths: 1,
            paged,
            ttl: one_in(4, random, |random| if !paged && random.u8(..6) == 0 { 0 } else { 3 * time(random) }),
            own_ttls: random.u8(..3) == 0,
            max_length: one_in(4, random, |random| random.u64(..12)),
            max_bytes: one_in(6, random, |random| random.u64(..4 * if paged { LARGE_BYTES } else { 100 })),
            overflow: overflows[random.usize(..3)],
            max_priority: one_in(3, random, |random| [1, 3, 9, 255][random.usize(..4)]).filter(|_| !quorum),
            quorum,
            dead_letters: random.u8(..4) != 0,
            dead_length: one_in(4, random, |random| random.u64(1..3)),
            delivery_limit: one_in(3, random, |random| random.u64(..4)),
            delays: random.bool(),
            retry: one_in(3, random, |random| {
                let (min, kind) = (time(random), ["all", "failed", "returned"][random.usize(..3)]);
                Retry {
                    min,
                    max: one_in(2, random, |random| min + time(random)),
                    doubles: random.bool(),
                    kind,
                }
            }),
            keys: one_in(2, random, |random| random.u8(1..6)),
            deduplicates,
            cache: one_in(2, random, |random| (4 * time(random), random.usize(1..8)))
                .filter(|_| deduplicates),
            timeout: one_in(4, random, |random| 2 * time(random)),
            concurrency: 1,
            tenants: None,
            is_fair: false,
            values: None,
            rate: None,
        };
        // A delayed message that is given room may then join before a page arrives, or after. With keys or
        // priorities that changes what happens next. A recovered backup of a duplicate is delayed too.
        let reorders = options.keys.is_some() || options.max_priority.is_some() || quorum;
        if paged && options.is_limited() && reorders {
            (options.delays, options.deduplicates, options.cache) = (false, false, None);
        }
        // The same goes for a key that is freed once its dead letter is safe, a moment after the rejection.
        options.dead_letters &= !(paged && options.keys.is_some());
        options
    }

    /// With some of the rules for who goes next.
    pub fn steered(self, random: &mut Rng) -> Options {
        // The rate that these make is exact as a float.
        let intervals: &[u64] = if self.paged { &[1000 << 8, 1000 << 11] } else { &[1, 2, 4, 5, 8, 20] };
        let tenants = one_in(2, random, |random| random.u8(1..5));
        let mut options = Options {
            mix: Mix::Steered,
            concurrency: random.usize(1..4),
            tenants,
            is_fair: tenants.is_some() && random.u8(..4) != 0,
            values: one_in(3, random, |random| random.u8(1..12)),
            rate: one_in(4, random, |random| (intervals[random.usize(..intervals.len())], random.u64(1..6))),
            ..self
        };
        // A delayed message may join before a page arrives, or after, and so take another turn or replace another.
        if options.paged && options.may_sort() && (options.is_limited() || options.keys.is_some()) {
            (options.delays, options.deduplicates, options.cache) = (false, false, None);
        }
        options
    }

    pub fn may_sort(&self) -> bool {
        self.tenants.is_some() || self.values.is_some()
    }

    /// Without the options that make every message go through the rules.
    pub fn made_plain(self) -> Options {
        let (ttl, max_length, max_bytes, max_priority, keys, cache, timeout, quorum, deduplicates) =
            Default::default();
        let transient_fifths = 4;
        Options {
            transient_fifths,
            ttl,
            max_length,
            max_bytes,
            max_priority,
            keys,
            cache,
            timeout,
            quorum,
            deduplicates,
            ..self
        }
    }

    pub fn outlives_restart(&self, draft: &Draft) -> bool {
        draft.persistent || self.quorum
    }

    pub fn is_limited(&self) -> bool {
        self.max_length.is_some() || self.max_bytes.is_some()
    }

    pub fn arguments(&self) -> Table {
        let numbers = [
            ("x-message-ttl", self.ttl),
            ("x-max-length", self.max_length),
            ("x-max-length-bytes", self.max_bytes),
            ("x-max-priority", self.max_priority.map(u64::from)),
            ("x-delivery-limit", self.delivery_limit),
            ("x-delayed-retry-min", self.retry.map(|retry| retry.min)),
            ("x-delayed-retry-max", self.retry.and_then(|retry| retry.max)),
            ("x-delayed-retry-multiplier", self.retry.and_then(|retry| retry.doubles.then_some(2))),
            ("x-cache-ttl", self.cache.map(|cache| cache.0)),
            ("x-cache-size", self.cache.map(|cache| cache.1 as u64)),
            ("x-consumer-timeout", self.timeout),
            ("x-group-concurrency", self.keys.map(|_| self.concurrency as u64)),
            ("x-max-delivery-burst", self.rate.map(|rate| rate.1)),
        ];
        let texts = [
            (
                "x-overflow",
                Some(["drop-head", "reject-publish", "reject-publish-dlx"][self.overflow as usize]),
            ),
            ("x-queue-type", self.quorum.then_some("quorum")),
            ("x-dead-letter-exchange", self.dead_letters.then_some("")),
            ("x-dead-letter-routing-key", self.dead_letters.then_some("dead")),
            ("x-delayed-retry-type", self.retry.map(|retry| retry.kind)),
            ("x-group-header", self.keys.map(|_| "key")),
            ("x-fair-header", self.is_fair.then_some("tenant")),
            ("x-latest-header", self.values.map(|_| "value")),
        ];
        let mut table = Table::new().with("x-message-deduplication", self.deduplicates);
        for (name, number) in numbers.into_iter().filter_map(|(name, number)| Some((name, number?))) {
            table.insert(name, number as i64);
        }
        for (name, text) in texts.into_iter().filter_map(|(name, text)| Some((name, text?))) {
            table.insert(name, text);
        }
        self.rate.map(|(interval, _)| table.insert("x-max-delivery-rate", 1000.0 / interval as f64));
        table
    }

    pub fn dead_arguments(&self) -> Table {
        let refusing = Table::new().with("x-overflow", "reject-publish");
        self.dead_length.map_or_else(Table::new, |length| refusing.with("x-max-length", length as i64))
    }

    pub fn draft(&self, id: u64, now: u64, random: &mut Rng) -> Draft {
        let time = |random: &mut Rng| span(self.paged, random);
        Draft {
            id,
            is_named: self.mix == Mix::Steered,
            bytes: if self.paged && random.u8(..6) == 0 { LARGE_BYTES } else { random.u64(8..60) },
            persistent: random.u8(..5) >= self.transient_fifths,
            priority: one_in(2, random, |random| random.u8(..7))
                .filter(|_| self.quorum || self.max_priority.is_some()),
            ttl: one_in(2, random, |random| 2 * (time(random) - 1)).filter(|_| self.own_ttls),
            delay: one_in(3, random, time).filter(|_| self.delays),
            key: self.keys.map(|keys| random.u8(..keys)).filter(|_| random.u8(..8) != 0),
            name: Some(random.u8(..20)).filter(|name| self.deduplicates && *name < 16),
            at: (self.delays && self.mix == Mix::Steered && random.u8(..5) == 0)
                .then(|| now + time(random) - 3),
            tenant: self.tenants.map(|tenants| random.u8(..=tenants)).filter(|tenant| *tenant > 0),
            value: self.values.map(|values| random.u8(..=values)).filter(|value| *value > 0),
        }
    }
}

impl Draft {
    /// When it may join the queue, if that is after `now`.
    pub fn due(&self, now: u64) -> Option<u64> {
        self.delay.map(|delay| now + delay).max(self.at.filter(|at| *at > now))
    }

    pub fn body(&self) -> Vec<u8> {
        [&self.id.to_be_bytes()[..], &vec![self.id as u8; self.bytes as usize - 8]].concat()
    }

    pub fn message(&self) -> Message {
        let mut builder = Message::builder(self.body()).persistent(self.persistent);
        if let Some(priority) = self.priority {
            builder = builder.priority(priority);
        }
        if let Some(ttl) = self.ttl {
            builder = builder.expiration(Duration::from_millis(ttl));
        }
        if let Some(delay) = self.delay {
            builder = builder.delay(Duration::from_millis(delay));
        }
        if let Some(key) = self.key {
            builder = builder.header("key", format!("key {key}"));
        }
        if let Some(name) = self.name {
            builder = builder.deduplication_key(name);
        }
        let numbers = [("id", Some(self.id).filter(|_| self.is_named)), ("x-deliver-at", self.at)];
        let small =
            [("tenant", self.tenant), ("value", self.value)].map(|(name, it)| (name, it.map(u64::from)));
        for (name, number) in numbers.into_iter().chain(small).filter_map(|(name, it)| Some((name, it?))) {
            builder = builder.header(name, number as i64);
        }
        builder.build().unwrap()
    }
}

pub fn id_of(message: &Message) -> u64 {
    u64::from_be_bytes(*message.body().first_chunk().unwrap())
}
