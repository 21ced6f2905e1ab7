//! A list that may grow to millions of items without ever being one block of memory.
//!
//! A `Vec` is copied as it grows, has room that nobody counts, and is freed only after its last item is taken. Turning
//! it into another list takes the memory of both. This one grows, and is freed, a chunk at a time.

use std::iter::Flatten;

use smallvec::SmallVec;

/// The most items in a chunk, which is as many as a queue deals with in one step.
pub(super) const CHUNK_ITEMS: usize = 4096;

/// No chunk is empty, and all but the last are full.
pub struct Chunks<T>(SmallVec<[Vec<T>; 1]>);

/// The chunks of a list, in order.
pub type IntoChunks<T> = smallvec::IntoIter<[Vec<T>; 1]>;

/// The items of a list, in order.
pub struct IntoItems<T> {
    items: Flatten<IntoChunks<T>>,
    len: usize,
}

impl<T> Chunks<T> {
    /// How many items there are.
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK_ITEMS + last.len())
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds an item at the end.
    #[inline]
    pub fn push(&mut self, item: T) {
        match self.0.last_mut() {
            Some(last) if last.len() < CHUNK_ITEMS => last.push(item),
            full => {
                let mut chunk = Vec::with_capacity(if full.is_some() { CHUNK_ITEMS } else { 1 });
                chunk.push(item);
                self.0.push(chunk);
            }
        }
    }

    /// The items, in order.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    /// The same, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten()
    }

    /// The chunks themselves.
    pub fn into_chunks(self) -> IntoChunks<T> {
        self.0.into_iter()
    }
}

impl<T> Default for Chunks<T> {
    fn default() -> Chunks<T> {
        Chunks(SmallVec::new())
    }
}

impl<T> Extend<T> for Chunks<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        items.into_iter().for_each(|item| self.push(item));
    }
}

impl<T> FromIterator<T> for Chunks<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Chunks<T> {
        let mut all = Chunks::default();
        all.extend(items);
        all
    }
}

impl<T> From<Vec<T>> for Chunks<T> {
    fn from(items: Vec<T>) -> Chunks<T> {
        items.into_iter().collect()
    }
}

impl<T> IntoIterator for Chunks<T> {
    type Item = T;
    type IntoIter = IntoItems<T>;

    fn into_iter(self) -> IntoItems<T> {
        IntoItems { len: self.len(), items: self.into_chunks().flatten() }
    }
}

impl<T> Iterator for IntoItems<T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        self.items.next().inspect(|_| self.len -= 1)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl<T> ExactSizeIterator for IntoItems<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_has_no_block_larger_than_a_chunk() {
        for count in [0, 1, CHUNK_ITEMS, CHUNK_ITEMS + 1, 3 * CHUNK_ITEMS] {
            let list = Chunks::from_iter(0..count);
            assert!(list.0.iter().all(|chunk| chunk.capacity() <= CHUNK_ITEMS));
            assert_eq!((list.len(), list.is_empty()), (count, count == 0));
            let mut items = list.into_iter();
            assert!(items.by_ref().take(5).eq((0..count).take(5)));
            assert_eq!(items.len(), count.saturating_sub(5));
            assert!(items.eq(5..count));
        }
    }
}
