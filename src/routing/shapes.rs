//! Topic patterns, sorted by where their wildcards stand.
//!
//! Applications bind many patterns of few *shapes*, such as `word.*.word.#`. Within one shape, a key's
//! words in the literal positions name the one pattern that can fit, so a shape costs one lookup in one map.
//! A trie follows a chain of pointers for each word, and misses the cache at each once it is large.
//! So the trie takes only what is left: patterns with a `#` before the end, long ones, and those of further shapes.

use std::borrow::Borrow;
use std::hash::Hash;

use super::destinations::{Change, Destinations};
use super::map::{Map, Text, Vacant};
use super::topic::{Trie, Word, hashed_words};

const MAX_SHAPES: usize = 8;
const MAX_WORDS: usize = u16::BITS as usize;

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
        let positions = words[..self.word_count].iter().enumerate();
        positions.filter(move |(position, _)| self.literal_mask >> position & 1 != 0).map(|(_, word)| word)
    }

    /// The words' own hashes are random and secret, so this need only keep their order.
    #[inline]
    fn hash(self, words: &[Word<'_>]) -> u64 {
        self.literals(words)
            .fold(0, |hash, (word, _)| (hash.rotate_left(23) ^ word).wrapping_mul(0x9E37_79B9))
    }

    /// The destinations of the pattern that `words` name.
    #[inline]
    fn find<'a, D>(self, patterns: &'a Shaped<D>, words: &[Word<'_>]) -> Option<&'a Destinations<D>> {
        let is_named = |text: &Text| {
            let mut literals = self.literals(words);
            literals
                .try_fold(text.borrow(), |rest: &[u8], (_, word)| {
                    rest.strip_prefix(*word)?.strip_prefix(b".")
                })
                .is_some()
        };
        patterns.find(self.hash(words), is_named)
    }
}

impl<D> Patterns<D> {
    #[inline]
    pub(super) fn route<'a>(&'a self, key: &[u8], found: &mut impl FnMut(&'a D)) {
        let words: &[Word<'_>] = &hashed_words(key);
        for (shape, patterns) in self.shaped.iter().filter(|(shape, _)| shape.fits(words.len())) {
            shape.find(patterns, words).into_iter().for_each(|destinations| destinations.report(found));
        }
        if !self.others.is_vacant() {
            self.others.route(words, found);
        }
    }
}

impl<D: Clone + Eq + Hash> Patterns<D> {
    pub(super) fn apply(&mut self, change: Change, pattern: &[u8], destination: &D) {
        if self.apply_shaped(change, &hashed_words(pattern), destination).is_none() {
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
            shape.find(patterns, pattern).filter(|destinations| destinations.contains(destination))?;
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
