//! A consumer as an iterator.

use std::iter::{FusedIterator, from_fn};

use super::{Consumer, Delivery};

/// The iterator of a consumer that was given up for it. See [`Consumer::iter`].
#[derive(Debug)]
pub struct IntoIter(Consumer);

/// The iterator of [`Consumer::iter`].
#[derive(Debug)]
pub struct Iter<'a>(&'a mut Consumer);

impl Consumer {
    /// Waits for one delivery after another, until the consumer ends. A [`recv`](Consumer::recv) then says why.
    pub fn iter(&mut self) -> Iter<'_> {
        Iter(self)
    }

    /// Gives deliveries for as long as [`try_recv`](Consumer::try_recv) has one.
    pub fn try_iter(&mut self) -> impl Iterator<Item = Delivery> {
        from_fn(|| self.try_recv().ok()?)
    }
}

impl Iterator for Iter<'_> {
    type Item = Delivery;

    #[inline]
    fn next(&mut self) -> Option<Delivery> {
        self.0.recv().ok()
    }
}

impl Iterator for IntoIter {
    type Item = Delivery;

    #[inline]
    fn next(&mut self) -> Option<Delivery> {
        self.0.recv().ok()
    }
}

impl FusedIterator for Iter<'_> {}
impl FusedIterator for IntoIter {}

impl IntoIterator for Consumer {
    type Item = Delivery;
    type IntoIter = IntoIter;

    fn into_iter(self) -> IntoIter {
        IntoIter(self)
    }
}

impl<'a> IntoIterator for &'a mut Consumer {
    type Item = Delivery;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}
