//! A set of indexes in which finding the next member does not depend on how many are missing.

use smallvec::SmallVec;

const BITS: usize = u64::BITS as usize;

#[derive(Default)]
pub(super) struct Bitmap {
    words: SmallVec<[u64; 2]>,
    /// A bit for each word that is not zero.
    summary: SmallVec<[u64; 2]>,
}

/// The first set bit at or after `from`, looking only at the word that holds `from`.
#[inline]
fn first_in_word(words: &[u64], from: usize) -> Option<usize> {
    let rest: u64 = words.get(from / BITS)? >> (from % BITS);
    (rest != 0).then(|| from + rest.trailing_zeros() as usize)
}

impl Bitmap {
    #[inline]
    pub(super) fn insert(&mut self, index: usize) {
        let word: usize = index / BITS;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
            self.summary.resize(word / BITS + 1, 0);
        }
        self.words[word] |= 1 << (index % BITS);
        self.summary[word / BITS] |= 1 << (word % BITS);
    }

    #[inline]
    pub(super) fn remove(&mut self, index: usize) {
        let word: usize = index / BITS;
        if let Some(bits) = self.words.get_mut(word) {
            *bits &= !(1 << (index % BITS));
            if *bits == 0 {
                self.summary[word / BITS] &= !(1 << (word % BITS));
            }
        }
    }

    #[inline]
    pub(super) fn set(&mut self, index: usize, is_member: bool) {
        if is_member { self.insert(index) } else { self.remove(index) }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.summary.iter().all(|bits| *bits == 0)
    }

    pub(super) fn contains(&self, index: usize) -> bool {
        first_in_word(&self.words, index) == Some(index)
    }

    /// The first member at or after `from`, going round to the start if need be.
    #[inline(always)]
    pub(super) fn next_around(&self, from: usize) -> Option<usize> {
        if let [only] = self.words[..] {
            let from: usize = if from < BITS { from } else { 0 };
            let turned: u64 = only.rotate_right(from as u32);
            return (only != 0).then(|| (from + turned.trailing_zeros() as usize) % BITS);
        }
        self.next(from).or_else(|| self.next(0))
    }

    /// The member, if there is just one and the set has always been small.
    #[inline(always)]
    pub(super) fn only(&self) -> Option<usize> {
        let [word] = self.words[..] else { return None };
        word.is_power_of_two().then_some(word.trailing_zeros() as usize)
    }

    /// The first member at or after `from`.
    pub(super) fn next(&self, from: usize) -> Option<usize> {
        first_in_word(&self.words, from).or_else(|| {
            let after: usize = from / BITS + 1;
            let starts =
                std::iter::once(after).chain((after / BITS + 1..self.summary.len()).map(|at| at * BITS));
            let word: usize = starts.into_iter().find_map(|start| first_in_word(&self.summary, start))?;
            first_in_word(&self.words, word * BITS)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_lone_member_is_told_from_several() {
        let mut bitmap = Bitmap::default();
        assert_eq!([5, 9].map(|index| (bitmap.insert(index), bitmap.only()).1), [Some(5), None]);
    }

    #[test]
    fn the_next_member_is_the_one_that_a_sorted_set_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [3, 64, 65, 10_000] {
            let (mut bitmap, mut model) = (Bitmap::default(), BTreeSet::new());
            for _ in 0..2000 {
                if random.u8(..5) < 2 {
                    let index = random.usize(..size);
                    bitmap.insert(index);
                    model.insert(index);
                } else if let Some(index) = model.pop_last() {
                    bitmap.remove(index);
                }
                let from = random.usize(..=size + 70);
                assert_eq!(bitmap.next_around(from), model.range(from..).next().or(model.first()).copied());
            }
        }
    }
}
