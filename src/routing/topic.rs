//! Topic patterns, as a trie of words.
//!
//! Words are what lies between dots, and may be empty; only the empty key has no word at all. In a
//! pattern, `*` stands for one word and `#` for any number.
//!
//! A search reaches each node at most once for each word of the key. A `#` tries every number of
//! words from where it was entered, the fewest first, so entering it again further on can find
//! nothing new and is skipped.

use std::hash::Hash;
use std::sync::Arc;

use ahash::AHashSet;
use smallvec::SmallVec;

use super::destinations::{Change, Destinations};
use super::map::{Map, Text, Vacant, hash_of};

/// A search that enters more nested `#` nodes than this remembers the rest on the heap.
const INLINE_ENTERED: usize = 16;

/// The patterns that begin with the words that lead here.
#[derive(Clone)]
pub(super) struct Trie<D> {
    literal: Map<Text, Arc<Trie<D>>>,
    /// The patterns that go on with `*`.
    one: Option<Arc<Trie<D>>>,
    /// The patterns that go on with `#`.
    many: Option<Arc<Trie<D>>>,
    /// The destinations of the pattern that ends here.
    destinations: Destinations<D>,
}

/// A word of the routing key, hashed once for all the nodes that look it up.
pub(super) type Word<'k> = (u64, &'k [u8]);

impl<D> Trie<D> {
    #[inline(always)]
    pub(super) fn route<'a>(&'a self, key: &[Word<'_>], found: &mut impl FnMut(&'a D)) {
        if !self.is_vacant() {
            self.search(key, None, found);
        }
    }

    /// Reports the patterns below here that fit `words`. `entered` is there once the search has
    /// passed a `#`: before that, there is only one way to each node.
    fn search<'a>(
        &'a self,
        mut words: &[Word<'_>],
        mut entered: Option<&mut Entered>,
        found: &mut impl FnMut(&'a D),
    ) {
        let mut node = self;
        loop {
            if let Some(many) = &node.many
                && entered.as_mut().is_none_or(|entered| entered.insert(Arc::as_ptr(many).addr()))
            {
                many.enter(words, entered.as_deref_mut(), found);
            }
            let Some((&(hash, word), rest)) = words.split_first() else {
                return node.destinations.report(found);
            };
            words = rest;
            node = match (node.literal.get_hashed(hash, word), &node.one) {
                (None, None) => return,
                (Some(next), None) | (None, Some(next)) => next,
                (Some(literal), Some(one)) => {
                    literal.search(words, entered.as_deref_mut(), found);
                    one
                }
            };
        }
    }

    /// Searches from behind a `#`, letting it stand for each number of words in turn.
    #[inline]
    fn enter<'a>(&'a self, words: &[Word<'_>], entered: Option<&mut Entered>, found: &mut impl FnMut(&'a D)) {
        if self.is_leaf() {
            return self.destinations.report(found);
        }
        let entered = match entered {
            Some(entered) => entered,
            None => &mut Entered::default(),
        };
        for skipped in 0..=words.len() {
            self.search(&words[skipped..], Some(entered), found);
        }
    }

    #[inline]
    fn is_leaf(&self) -> bool {
        self.literal.is_empty() && self.one.is_none() && self.many.is_none()
    }
}

impl<D: Clone + Eq + Hash> Trie<D> {
    pub(super) fn apply(&mut self, change: Change, pattern: &[u8], destination: &D) {
        self.apply_below(change, words(pattern), destination);
    }

    fn apply_below<'p>(
        &mut self,
        change: Change,
        mut words: impl Iterator<Item = &'p [u8]>,
        destination: &D,
    ) {
        let Some(word) = words.next() else { return self.destinations.apply(change, destination) };
        let descend = |next: &mut Arc<Trie<D>>| Arc::make_mut(next).apply_below(change, words, destination);
        let wildcard = match word {
            b"*" => &mut self.one,
            b"#" => &mut self.many,
            _ => return self.literal.alter(Text::new(word), descend),
        };
        descend(wildcard.get_or_insert_default());
        wildcard.take_if(|next| next.is_vacant());
    }
}

/// Appends the words of `key` to `list`, which is not returned because moving it would copy all of its inline room.
#[inline(always)]
pub(super) fn hash_words<'k, const N: usize>(key: &'k [u8], list: &mut SmallVec<[Word<'k>; N]>) {
    words(key).for_each(|word| list.push((hash_of(word), word)));
}

#[inline]
fn words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|byte| *byte == b'.').filter(|_| !key.is_empty())
}

/// The addresses of the `#` nodes that a search has entered.
#[derive(Default)]
struct Entered {
    first: SmallVec<[usize; INLINE_ENTERED]>,
    rest: Option<AHashSet<usize>>,
}

impl Entered {
    /// Returns whether `address` is new.
    fn insert(&mut self, address: usize) -> bool {
        if self.first.contains(&address) {
            false
        } else if self.first.len() < INLINE_ENTERED {
            self.first.push(address);
            true
        } else {
            self.rest.get_or_insert_default().insert(address)
        }
    }
}

impl<D> Default for Trie<D> {
    fn default() -> Trie<D> {
        Trie { literal: Map::default(), one: None, many: None, destinations: Destinations::default() }
    }
}

impl<D> Vacant for Trie<D> {
    #[inline]
    fn is_vacant(&self) -> bool {
        self.is_leaf() && self.destinations.is_vacant()
    }
}
