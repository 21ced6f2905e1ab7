//! What a store should hold after some ops, written the plain way, and a source of random ops.

use std::num::NonZeroU64;

use fastrand::Rng;

use super::*;
use crate::store::record::NextIds;

#[derive(Clone)]
struct Held {
    meta: u64,
    message: Message,
    durable: bool,
    group: Option<NonZeroU64>,
}

/// A stream's messages, each after the point that has its own time, and the point after the last.
#[derive(Clone, Default)]
pub struct StreamModel {
    pub messages: Vec<(Mark, Message)>,
    pub end: Mark,
}

impl StreamModel {
    fn append(&mut self, time_us: u64, message: Message) {
        let after = self.end.after(time_us, Mark::size_of(&message));
        self.messages.push((Mark { time_us: after.time_us, ..self.end }, message));
        self.end = after;
    }

    /// The first point that meets a condition, or else the end.
    pub fn seek(&self, is_reached: impl Fn(Mark) -> bool) -> Mark {
        self.messages.iter().map(|(mark, _)| *mark).find(|mark| is_reached(*mark)).unwrap_or(self.end)
    }

    /// Whether `found` are the first of its messages from the offset `first` on.
    pub fn begins_with(&self, first: u64, found: &[Stored]) -> bool {
        let expected = self.messages.iter().filter(|(mark, _)| mark.offset >= first).take(found.len());
        let expected =
            expected.map(|(mark, message)| (mark.offset, mark.time_us, message.head(), message.body()));
        expected.eq(found.iter().map(|it| (it.seq, it.meta, it.message.head(), it.message.body())))
    }

    fn matches(&self, (bounds, found): &(Bounds, Vec<Stored>)) -> bool {
        let start = self.seek(|_| true);
        (bounds.start.offset, bounds.start.bytes, bounds.end) == (start.offset, start.bytes, self.end)
            && found.len() == self.messages.len()
            && self.begins_with(0, found)
    }
}

#[derive(Clone, Default)]
pub struct Model {
    /// Whether each is durable. Scope 0 is implied.
    scopes: BTreeMap<u64, bool>,
    entries: BTreeMap<(u64, Vec<u8>), Vec<u8>>,
    messages: BTreeMap<(u64, u64), Held>,
    pub streams: BTreeMap<u64, StreamModel>,
}

impl Model {
    pub fn of(contents: Contents) -> Model {
        let mut model = Model::default();
        for (scope, entries) in contents.scopes {
            model.scopes.extend((scope != 0).then_some((scope, true)));
            model.entries.extend(entries.into_iter().map(|(key, value)| ((scope, key), value)));
        }
        for (scope, Stored { seq, meta, message }) in contents.messages {
            model.messages.insert((scope, seq), Held { meta, message, durable: true, group: None });
        }
        model
    }

    pub fn apply(&mut self, op: &Op) {
        match op.clone() {
            Op::Create { scope, durable } => _ = self.scopes.insert(scope, durable),
            Op::Drop { scope } => {
                self.scopes.remove(&scope);
                self.streams.remove(&scope);
                self.entries.retain(|key, _| key.0 != scope);
                self.messages.retain(|key, _| key.0 != scope);
            }
            Op::Put { scope, key, value } if scope == 0 || self.scopes.get(&scope) == Some(&true) => {
                self.entries.insert((scope, key), value);
            }
            Op::Delete { scope, key } => _ = self.entries.remove(&(scope, key)),
            Op::DeleteRange { scope, first, last } => {
                self.entries.retain(|(of, key), _| *of != scope || !(&first..=&last).contains(&key));
            }
            Op::Enqueue { scope, seq, meta, message, durable, group } => {
                if let Some(&lasting) = self.scopes.get(&scope) {
                    self.messages
                        .insert((scope, seq), Held { meta, message, durable: durable && lasting, group });
                }
            }
            Op::Append { scope, time_us, message } if self.scopes.get(&scope) == Some(&true) => {
                self.streams.entry(scope).or_default().append(time_us, message);
            }
            Op::Trim { scope, start } => {
                if let Some(stream) = self.streams.get_mut(&scope) {
                    stream.messages.retain(|(mark, _)| mark.offset >= start.offset);
                }
            }
            Op::Remove { scope, first, last } => {
                self.messages.extract_if((scope, first)..=(scope, last), |_, _| true).for_each(drop);
            }
            Op::Commit { group } => {
                self.messages.values_mut().for_each(|held| _ = held.group.take_if(|of| *of == group));
            }
            Op::BeginEpoch => *self = self.recovered(),
            Op::Put { .. }
            | Op::Append { .. }
            | Op::IndexHeaders { .. }
            | Op::Barrier
            | Op::Reserve { .. }
            | Op::Position(_) => {}
        }
    }

    /// What is left of this after a restart.
    pub fn recovered(&self) -> Model {
        let mut model = self.clone();
        model.scopes.retain(|_, durable| *durable);
        model.messages.retain(|_, held| held.durable && held.group.is_none());
        model
    }

    pub fn matches(&self, contents: &Contents) -> bool {
        let entries = (contents.scopes.iter())
            .flat_map(|(&scope, entries)| entries.iter().map(move |(key, value)| (scope, key, value)));
        contents.scopes.keys().eq([&0].into_iter().chain(self.scopes.keys()))
            && entries.eq(self.entries.iter().map(|((scope, key), value)| (*scope, key, value)))
            && self.streams.keys().eq(contents.streams.keys())
            && self.streams.values().zip(contents.streams.values()).all(|(own, found)| own.matches(found))
            && same(self.messages.iter(), contents.messages.iter().map(|(scope, stored)| (*scope, stored)))
    }

    pub fn matches_range(&self, scope: u64, first: u64, last: u64, found: &[Stored]) -> bool {
        same(self.messages.range((scope, first)..=(scope, last)), found.iter().map(|stored| (scope, stored)))
    }

    /// Whether `opened` hands out nothing that is in use.
    pub fn is_below(&self, opened: NextIds) -> bool {
        self.scopes.keys().all(|&scope| scope < opened.next_id)
            && self.messages.keys().all(|&(_, seq)| seq << 8 >> 8 < opened.next_seq)
    }
}

fn same<'a>(
    expected: impl Iterator<Item = (&'a (u64, u64), &'a Held)>,
    found: impl Iterator<Item = (u64, &'a Stored)>,
) -> bool {
    let expected = expected.map(|(&key, held)| (key, held.meta, held.message.head(), held.message.body()));
    expected.eq(found.map(|(scope, at)| ((scope, at.seq), at.meta, at.message.head(), at.message.body())))
}

/// Makes the ops of a busy broker.
pub struct Workload {
    next_id: u64,
    next_seq: u64,
    open_group: Option<NonZeroU64>,
}

impl Workload {
    pub fn after(opened: NextIds) -> Workload {
        Workload { next_id: opened.next_id, next_seq: opened.next_seq, open_group: None }
    }

    /// Some scope that is no stream, now and then one that is gone.
    pub fn scope(&self, random: &mut Rng, model: &Model) -> u64 {
        loop {
            let known = random.choice(model.scopes.keys()).filter(|_| random.u8(..20) > 0);
            let scope = known.copied().unwrap_or_else(|| random.u64(1..=self.next_id));
            if !model.streams.contains_key(&scope) {
                return scope;
            }
        }
    }

    fn stream_ops(&mut self, random: &mut Rng, model: &Model) -> Vec<Op> {
        let message = Message::from(bytes(random, [30, 600, 6000][self.next_seq as usize % 3]));
        // The clock may go back.
        let append = |scope: u64, end: Mark, random: &mut Rng| Op::Append {
            scope,
            time_us: (end.time_us + random.u64(..9)).saturating_sub(3),
            message: message.clone(),
        };
        let Some((&scope, stream)) = random.choice(&model.streams).filter(|_| random.u8(..60) > 0) else {
            let scope = self.id();
            return vec![create(scope), append(scope, Mark::default(), random)];
        };
        match random.u8(..100) {
            roll if roll < 1 || model.streams.len() > 2 => vec![Op::Drop { scope }],
            roll if roll < 4 || stream.messages.len() > 70 => {
                let start = stream.messages.get(random.usize(..50)).map_or(stream.end, |(mark, _)| *mark);
                vec![Op::Trim { scope, start }]
            }
            ..20 => model.streams.iter().map(|(&scope, stream)| append(scope, stream.end, random)).collect(),
            _ => vec![append(scope, stream.end, random)],
        }
    }

    pub fn ops(&mut self, random: &mut Rng, model: &Model) -> Vec<Op> {
        if random.u8(..4) == 0 {
            return self.stream_ops(random, model);
        }
        let (scope, queue_count) = (self.scope(random, model), model.scopes.len() - model.streams.len());
        let key = vec![b'k', random.u8(..4)];
        let crowded = model.messages.len() > 60;
        match random.u8(..100) {
            roll if queue_count < 2 || roll < 3 && queue_count < 5 => {
                vec![Op::Create { scope: self.id(), durable: random.u8(..5) > 0 }]
            }
            ..5 => vec![Op::Drop { scope }],
            5..12 => vec![Op::Put { scope: scope * random.u64(..2), key, value: bytes(random, 200) }],
            12..15 => vec![Op::Delete { scope: scope * random.u64(..2), key }],
            15..20 => self.open_group.take().map(|group| Op::Commit { group }).into_iter().collect(),
            20..24 => {
                self.open_group = NonZeroU64::new(self.id());
                self.publish(random, model, self.open_group)
            }
            24..28 => self.publish(random, model, self.open_group),
            28..65 if !crowded => self.publish(random, model, None),
            65 => vec![remove(scope, 0, u64::MAX)],
            66 => vec![Op::Barrier],
            67..69 => {
                let last = vec![b'k', random.u8(..4)];
                vec![Op::DeleteRange { scope: scope * random.u64(..2), first: key, last }]
            }
            69..72 => {
                let names = [&[KEY_HEADER][..], &[KEY_HEADER, "other"], &["other"], &[]]
                    .get(random.usize(..5))
                    .copied();
                let headers = names.map(|names| names.iter().map(|&name| name.into()).collect());
                vec![Op::IndexHeaders { scope, headers }]
            }
            _ => match random.choice(model.messages.keys()) {
                Some(&(scope, seq)) => vec![remove(scope, seq, seq + [0, 0, 3, 400][random.usize(..4)])],
                None => Vec::new(),
            },
        }
    }

    fn publish(&mut self, random: &mut Rng, model: &Model, group: Option<NonZeroU64>) -> Vec<Op> {
        let most = [30, 600, 600, 6000][random.usize(..4)];
        let message = Message::builder(bytes(random, most));
        let key = "k".repeat(random.usize(..40));
        let message = if random.bool() { message.header(KEY_HEADER, key) } else { message }.build().unwrap();
        let copy = |_| {
            self.next_seq += [1, 1, 1, 1, 2, 9, 300][random.usize(..7)];
            let seq = [0, 0, 0, 255 << 56][random.usize(..4)] | self.next_seq;
            let (scope, durable) = (self.scope(random, model), random.u8(..6) > 0);
            Op::Enqueue {
                scope,
                seq,
                meta: (random.u64(..) >> random.u8(..4)) * random.u64(..2),
                message: message.clone(),
                durable,
                group,
            }
        };
        (0..1 + message.body().len() % 3).map(copy).collect()
    }

    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }
}

fn bytes(random: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = random.u64(..).to_be_bytes().repeat(most / 8);
    bytes.truncate(random.usize(..most));
    bytes
}
