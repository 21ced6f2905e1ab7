//! Tracks publisher confirms. A *verdict* is the broker's ack or nack of one message. Verdicts come in any
//! order, and [`Confirms::take`] returns them in the order of publishing.

use std::collections::VecDeque;

use crate::error::{Error, ErrorKind};

#[derive(Default)]
pub(crate) struct Confirms {
    /// How many verdicts `take` has returned.
    taken: u64,
    /// For each message after those, whether it was acked. `None` until its verdict has come.
    verdicts: VecDeque<Option<bool>>,
    /// The length of the prefix of `verdicts` that has no `None`.
    decided: usize,
}

impl Confirms {
    /// Notes that this many more messages have been published.
    pub(crate) fn expect(&mut self, messages: usize) {
        self.verdicts.resize(self.verdicts.len() + messages, None);
    }

    /// Records a `basic.ack` or a `basic.nack`. A second verdict on one message is an error.
    pub(crate) fn record(&mut self, tag: u64, multiple: bool, accepted: bool) -> Result<(), Error> {
        let published = self.taken + self.verdicts.len() as u64;
        let last = if multiple && tag == 0 { published } else { tag };
        let count = last.saturating_sub(self.taken) as usize;
        if last > published || !multiple && (count == 0 || self.verdicts[count - 1].is_some()) {
            let text = format!("the broker confirmed message {tag} twice, or before it was sent");
            return Err(Error::new(ErrorKind::Damaged, text));
        }
        let first = if multiple { self.decided.min(count) } else { count - 1 };
        for verdict in self.verdicts.range_mut(first..count) {
            verdict.get_or_insert(accepted);
        }
        while let Some(Some(_)) = self.verdicts.get(self.decided) {
            self.decided += 1;
        }
        Ok(())
    }

    /// How many messages lie at or after the first that has no verdict.
    pub(crate) fn undecided(&self) -> usize {
        self.verdicts.len() - self.decided
    }

    /// The verdict on the oldest message, if it has come.
    pub(crate) fn take(&mut self) -> Option<bool> {
        let accepted = (*self.verdicts.front()?)?;
        self.verdicts.pop_front();
        (self.taken, self.decided) = (self.taken + 1, self.decided - 1);
        Some(accepted)
    }

    /// Gives up on the messages that have no verdict, and counts them as refused.
    pub(crate) fn refuse_undecided(&mut self) {
        self.verdicts.iter_mut().for_each(|verdict| _ = verdict.get_or_insert(false));
        self.decided = self.verdicts.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cumulative_ack_does_not_overturn_a_nack() {
        let mut confirms = Confirms::default();
        confirms.expect(4);
        confirms.record(2, false, false).unwrap();
        assert_eq!((confirms.take(), confirms.undecided()), (None, 4));
        confirms.record(3, true, true).unwrap();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| confirms.take())), [true, false, true]);
        assert_eq!(confirms.undecided(), 1);
    }

    #[test]
    fn a_repeated_or_early_confirm_is_an_error() {
        let mut confirms = Confirms::default();
        confirms.expect(3);
        [1, 3].into_iter().for_each(|tag| confirms.record(tag, false, true).unwrap());
        confirms.take();
        assert!([0, 1, 3, 4].into_iter().all(|tag| confirms.record(tag, false, true).is_err()));
        assert!(confirms.record(u64::MAX, true, true).is_err());
    }
}
