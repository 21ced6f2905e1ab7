//! The queues and limits that a seed chooses, and the messages that are sent to them.

use fastrand::Rng;
use leveret::internals::table;
use leveret::{Table, Value};

pub const DELAYED_EXCHANGE: &str = "later";
/// The first queue takes the others' dead letters, and keeps them.
pub const DEAD: usize = 0;
/// No run lasts this long.
const HOUR_MS: u32 = 3_600_000;

#[derive(Debug)]
pub struct Plan {
    pub queues: Vec<QueuePlan>,
    pub memory_limit: u64,
    pub volume_bytes: u64,
    pub max_body_bytes: usize,
    pub has_deletes: bool,
}

#[derive(Debug, Default)]
pub struct QueuePlan {
    pub name: String,
    pub durable: bool,
    pub dead_letters: bool,
    pub ttl_ms: Option<u32>,
    pub max_length: Option<u32>,
    /// What a full queue does.
    pub overflow: &'static str,
    pub delivery_limit: Option<u32>,
    pub is_quorum: bool,
    has_priorities: bool,
    has_keys: bool,
    has_retries: bool,
    is_single_active: bool,
}

#[derive(Clone, Debug)]
pub struct Note {
    pub id: usize,
    pub queues: Vec<usize>,
    pub persistent: bool,
    pub delay_ms: Option<u32>,
    pub ttl_ms: Option<u32>,
    pub body_bytes: usize,
}

pub fn one_in(random: &mut Rng, count: u32) -> bool {
    random.u32(..count) == 0
}

impl Plan {
    pub fn new(random: &mut Rng) -> Plan {
        let mut queues = vec![QueuePlan { name: "dead".into(), durable: true, ..QueuePlan::default() }];
        queues.extend((1..=random.usize(1..=3)).map(|number| QueuePlan::new(number, random)));
        Plan {
            queues,
            memory_limit: random.choice([150_000, 300_000, 1 << 30]).unwrap(),
            volume_bytes: random.choice([4 << 20, 4 << 20, 64 << 20]).unwrap(),
            max_body_bytes: random.choice([40, 2000, 30_000]).unwrap(),
            has_deletes: one_in(random, 3),
        }
    }

    pub fn work_queue(&self, random: &mut Rng) -> usize {
        random.usize(1..self.queues.len())
    }

    pub fn note(&self, id: usize, random: &mut Rng) -> Note {
        let mut queues = vec![self.work_queue(random)];
        queues.extend(Some(self.work_queue(random)).filter(|other| *other != queues[0] && one_in(random, 3)));
        Note {
            id,
            queues,
            persistent: !one_in(random, 5),
            delay_ms: one_in(random, 8).then(|| random.u32(1..500)),
            ttl_ms: one_in(random, 10).then(|| random.u32(..500)),
            body_bytes: random.usize(8..self.max_body_bytes),
        }
    }

    /// A second queue is named by a `CC` header.
    pub fn properties(&self, note: &Note, random: &mut Rng) -> Vec<u8> {
        let mut headers = Table::new().with("key", random.u8(..4).to_string());
        if let Some(other) = note.queues.get(1) {
            headers.insert("CC", vec![Value::from(&*self.queues[*other].name)]);
        }
        if let Some(delay_ms) = note.delay_ms {
            headers.insert("x-delay", delay_ms);
        }
        let headers = table::encode(&headers);
        let mut out = vec![0x38 | u8::from(note.ttl_ms.is_some()), 0];
        out.extend((headers.len() as u32).to_be_bytes());
        out.extend(headers);
        out.extend([1 + u8::from(note.persistent), random.u8(..6)]);
        if let Some(text) = note.ttl_ms.map(|ttl_ms| ttl_ms.to_string()) {
            out.push(text.len() as u8);
            out.extend(text.bytes());
        }
        out
    }
}

impl QueuePlan {
    fn new(number: usize, random: &mut Rng) -> QueuePlan {
        let durable = !one_in(random, 6);
        let is_quorum = durable && one_in(random, 5);
        QueuePlan {
            name: format!("q{number}"),
            durable,
            dead_letters: !one_in(random, 4),
            ttl_ms: one_in(random, 3).then(|| random.choice([0, 30, 400, HOUR_MS]).unwrap()),
            max_length: one_in(random, 3).then(|| random.u32(1..20)),
            overflow: random.choice(["drop-head", "reject-publish", "reject-publish-dlx"]).unwrap(),
            delivery_limit: (is_quorum || one_in(random, 6)).then(|| random.u32(..4)),
            is_quorum,
            has_priorities: !is_quorum && one_in(random, 4),
            has_keys: one_in(random, 4),
            has_retries: one_in(random, 4),
            is_single_active: one_in(random, 8),
        }
    }

    /// The shorter of its own TTL and the message's, if that can run out.
    pub fn lifetime_ms(&self, note: &Note) -> Option<u32> {
        self.ttl_ms.into_iter().chain(note.ttl_ms).min().filter(|ttl_ms| *ttl_ms < HOUR_MS)
    }

    pub fn arguments(&self) -> Vec<u8> {
        let all: [(&str, Option<Value>); 11] = [
            ("x-dead-letter-exchange", self.dead_letters.then(|| "".into())),
            ("x-dead-letter-routing-key", self.dead_letters.then(|| "dead".into())),
            ("x-message-ttl", self.ttl_ms.map(Value::from)),
            ("x-max-length", self.max_length.map(Value::from)),
            ("x-overflow", self.max_length.map(|_| self.overflow.into())),
            ("x-delivery-limit", self.delivery_limit.map(Value::from)),
            ("x-queue-type", self.is_quorum.then(|| "quorum".into())),
            ("x-max-priority", self.has_priorities.then(|| 3.into())),
            ("x-group-header", self.has_keys.then(|| "key".into())),
            ("x-delayed-retry-min", self.has_retries.then(|| 20.into())),
            ("x-single-active-consumer", self.is_single_active.then(|| true.into())),
        ];
        table::encode(&all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}

impl Note {
    /// The id, over and over.
    pub fn body(&self) -> Vec<u8> {
        let mut body = (self.id as u64).to_be_bytes().repeat(self.body_bytes.div_ceil(8));
        body.truncate(self.body_bytes);
        body
    }
}
