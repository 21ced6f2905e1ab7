//! Deduplication: the keys of the messages in a queue, and of those that left it lately.

use std::collections::VecDeque;

use ahash::{AHashMap, AHashSet};

use super::key::{Key, key_of};
use super::notes::REMEMBERED;
use super::rules::Deduplication;
use super::step::Step;
use crate::message::{DEDUPLICATION_HEADER, Message};

/// Roughly what a key costs in one table.
const KEY_BYTES: u64 = 80;

pub(super) struct Twins {
    pub(super) rule: Deduplication,
    durable: bool,
    /// Each key with the message that has it, waiting or unacked.
    live: AHashMap<Key, u64>,
    remembered: AHashSet<Key>,
    /// The same keys, with when each is forgotten, oldest first.
    order: VecDeque<(u64, Key)>,
}

impl Twins {
    pub(super) fn new(rule: Deduplication, durable: bool) -> Twins {
        Twins { rule, durable, live: AHashMap::new(), remembered: AHashSet::new(), order: VecDeque::new() }
    }

    pub(super) fn resident(&self) -> u64 {
        (self.live.len() + 2 * self.order.len()) as u64 * KEY_BYTES
    }

    pub(super) fn is_duplicate(&mut self, message: &Message, step: &mut Step) -> bool {
        let Some(key) = key_of(message, DEDUPLICATION_HEADER) else { return false };
        self.forget_old(step);
        self.live.contains_key(&*key) || self.remembered.contains(&*key)
    }

    /// Notes a message that has joined the queue, or that has a new number in it.
    pub(super) fn joined(&mut self, seq: u64, message: &Message) {
        if let Some(key) = key_of(message, DEDUPLICATION_HEADER) {
            self.live.insert(Key::from_slice(&key), seq);
        }
    }

    /// Notes a message that has left for good.
    pub(super) fn left(&mut self, seq: u64, message: &Message, step: &mut Step) {
        if let Some(key) = key_of(message, DEDUPLICATION_HEADER)
            && let Some((key, twin)) = self.live.remove_entry(&*key)
        {
            if twin == seq {
                self.remember(key, step);
            } else {
                self.live.insert(key, twin);
            }
        }
    }

    /// Notes that the messages for which `is_gone` holds have left.
    pub(super) fn all_left(&mut self, is_gone: impl Fn(u64) -> bool, step: &mut Step) {
        let mut gone: Vec<(Key, u64)> = self.live.extract_if(|_, seq| is_gone(*seq)).collect();
        gone.sort_unstable_by_key(|(_, seq)| *seq);
        gone.into_iter().for_each(|(key, _)| self.remember(key, step));
    }

    fn remember(&mut self, key: Key, step: &mut Step) {
        if self.rule.cache_ttl_ms == 0 || !self.remembered.insert(key.clone()) {
            return;
        }
        let until_us: u64 = step.after_ms(self.rule.cache_ttl_ms);
        if self.durable {
            step.note(REMEMBERED, &key, until_us.to_be_bytes().into());
        }
        self.order.push_back((until_us, key));
        self.forget_old(step);
    }

    /// Takes back the keys of an earlier run.
    pub(super) fn restore(&mut self, mut keys: Vec<(u64, Key)>) {
        keys.sort_unstable();
        self.remembered = keys.iter().map(|(_, key)| key.clone()).collect();
        self.order = keys.into();
    }

    pub(super) fn forget_old(&mut self, step: &mut Step) {
        while let Some((until_us, key)) = self.order.front()
            && (self.order.len() as u64 > self.rule.cache_size || step.has_come(*until_us))
        {
            self.remembered.remove(key);
            if self.durable {
                step.erase(REMEMBERED, key);
            }
            self.order.pop_front();
        }
    }
}
