//! Topic patterns, sorted by where their wildcards stand.
//!
//! Applications bind many patterns of few *shapes*, such as `word.*.word.#`. Within one shape, a key's
//! words in the literal positions name the one pattern that can fit, so a shape costs one lookup in one map.
//! A trie follows a chain of pointers for each word, and misses the cache at each once it is large.
//! So the trie takes only what is left: patterns with a `#` before the end, long ones, and those of further shapes.

use std::borrow::Borrow;
use std::hash::Hash;
use std::num::NonZero;

use smallvec::SmallVec;

use super::KEYS_AT_ONCE;
use super::destinations::{Change, Destinations};
use super::map::{Map, Probe, Text};
use super::topic::{Trie, Word, hash_words};

const MAX_SHAPES: usize = 8;
const MAX_WORDS: usize = u16::BITS as usize;

/// The words of one key. More than fit here are on the heap.
type Words<'k> = SmallVec<[Word<'k>; MAX_WORDS]>;

/// The patterns of one shape, by their literal words, each with a dot after it.
type Shaped<D> = Map<Text, Destinations<D>>;

#[derive(Clone)]
pub(super) struct Patterns<D> {
    shaped: Vec<(Shape, Shaped<D>)>,
    others: Trie<D>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    /// How many words the pattern has, not counting a final `#`.
    word_count: usize,
    /// Whether the pattern ends in `#`.
    is_open: bool,
    /// A bit for each word that is not `*`.
    literal_mask: u16,
}

impl Shape {
    fn of(pattern: &[Word<'_>]) -> Option<Shape> {
        let is_open = matches!(pattern.last(), Some((_, b"#")));
        let fixed: &[Word<'_>] = &pattern[..pattern.len() - usize::from(is_open)];
        (fixed.len() <= MAX_WORDS && fixed.iter().all(|(_, word)| *word != b"#")).then(|| Shape {
            word_count: fixed.len(),
            is_open,
            literal_mask: fixed
                .iter()
                .rev()
                .fold(0, |positions, (_, word)| positions << 1 | u16::from(*word != b"*")),
        })
    }

    #[inline]
    fn fits(self, word_count: usize) -> bool {
        word_count == self.word_count || (self.is_open && word_count > self.word_count)
    }

    #[inline]
    fn literals<'w, 'k>(self, words: &'w [Word<'k>]) -> impl Iterator<Item = &'w Word<'k>> {
        let mut left: u16 = self.literal_mask;
        std::iter::from_fn(move || {
            let position: usize = NonZero::new(left)?.trailing_zeros() as usize;
            left &= left - 1;
            words.get(position)
        })
    }

    /// The words' own hashes are random and secret, so this need only keep their order.
    #[inline]
    fn hash(self, words: &[Word<'_>]) -> u64 {
        self.literals(words)
            .fold(0, |hash, (word, _)| (hash.rotate_left(23) ^ word).wrapping_mul(0x9E37_79B9))
    }

    /// The destinations of the pattern that `words` name, among those that `probe` has found by their hash.
    #[inline(always)]
    fn find<'a, D>(
        self,
        probe: &Probe<'a, Text, Destinations<D>>,
        words: &[Word<'_>],
    ) -> Option<&'a Destinations<D>> {
        probe.find(|text| {
            let mut literals = self.literals(words);
            literals
                .try_fold(text.borrow(), |rest: &[u8], (_, word)| {
                    rest.strip_prefix(*word)?.strip_prefix(b".")
                })
                .is_some()
        })
    }
}

impl<D> Patterns<D> {
    #[inline]
    pub(super) fn route<'a>(&'a self, key: &[u8], found: &mut impl FnMut(&'a D)) {
        let mut words = Words::new();
        hash_words(key, &mut words);
        let words: &[Word<'_>] = &words;
        for (shape, patterns) in self.fitting(words) {
            if let Some(destinations) = shape.find(&patterns.probe(shape.hash(words)), words) {
                destinations.report(found);
            }
        }
        self.others.route(words, found);
    }

    /// Each step is taken for all keys before the next, as a large index misses the cache twice for each key.
    #[inline]
    pub(super) fn route_each<'a>(&'a self, keys: &[&[u8]], found: &mut impl FnMut(usize, &'a D)) {
        let mut all_words: SmallVec<[Word<'_>; KEYS_AT_ONCE * MAX_WORDS]> = SmallVec::new();
        let mut ends: [usize; KEYS_AT_ONCE + 1] = [0; _];
        for (at, key) in keys.iter().enumerate() {
            hash_words(key, &mut all_words);
            ends[at + 1] = all_words.len();
        }
        let all_words: &[Word<'_>] = &all_words;
        let words_of = |at: usize| &all_words[ends[at]..ends[at + 1]];
        let mut lookups: SmallVec<[_; KEYS_AT_ONCE * MAX_SHAPES]> = SmallVec::new();
        for at in 0..keys.len() {
            for (shape, patterns) in self.fitting(words_of(at)) {
                let hash: u64 = shape.hash(words_of(at));
                patterns.prefetch(hash);
                lookups.push((at, shape, patterns, hash));
            }
        }
        let mut probes: SmallVec<[_; KEYS_AT_ONCE * MAX_SHAPES]> = SmallVec::new();
        for &(at, shape, patterns, hash) in &lookups {
            let probe = patterns.probe(hash);
            if !probe.is_empty() {
                probe.prefetch();
                probes.push((at, shape, probe));
            }
        }
        let mut probes = probes.iter().peekable();
        for at in 0..keys.len() {
            let (words, found) = (words_of(at), &mut |destination| found(at, destination));
            while let Some((_, shape, probe)) = probes.next_if(|(key, ..)| *key == at) {
                shape.find(probe, words).into_iter().for_each(|destinations| destinations.report(found));
            }
            self.others.route(words, found);
        }
    }

    #[inline(always)]
    fn fitting(&self, words: &[Word<'_>]) -> impl Iterator<Item = &(Shape, Shaped<D>)> {
        self.shaped.iter().filter(|(shape, _)| shape.fits(words.len()))
    }
}

impl<D: Clone + Eq + Hash> Patterns<D> {
    pub(super) fn apply(&mut self, change: Change, pattern: &[u8], destination: &D) {
        let mut words = Words::new();
        hash_words(pattern, &mut words);
        if self.apply_shaped(change, &words, destination).is_none() {
            self.others.apply(change, pattern, destination);
        }
    }

    /// `None` if the change is for the trie.
    fn apply_shaped(&mut self, change: Change, pattern: &[Word<'_>], destination: &D) -> Option<()> {
        let shape = Shape::of(pattern)?;
        let at = self.shaped.iter().position(|(known, _)| *known == shape).or_else(|| {
            (change == Change::Bind && self.shaped.len() < MAX_SHAPES).then(|| {
                self.shaped.push((shape, Map::default()));
                self.shaped.len() - 1
            })
        })?;
        let patterns = &mut self.shaped[at].1;
        if change == Change::Unbind {
            // It may have been bound while there was no room for its shape.
            let bound = shape.find(&patterns.probe(shape.hash(pattern)), pattern);
            bound.filter(|destinations| destinations.contains(destination))?;
        }
        let text: Vec<u8> =
            shape.literals(pattern).flat_map(|(_, word)| word.iter().chain(b".")).copied().collect();
        patterns
            .alter_hashed(shape.hash(pattern), Text::new(&text), |bound| bound.apply(change, destination));
        if patterns.is_empty() {
            self.shaped.remove(at);
        }
        Some(())
    }
}

impl<D> Default for Patterns<D> {
    fn default() -> Patterns<D> {
        Patterns { shaped: Vec::new(), others: Trie::default() }
    }
}
