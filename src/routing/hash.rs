//! Consistent hashing: each key has one destination, and a change of bindings moves no more keys than it must.
//!
//! This is weighted rendezvous hashing. Every destination draws a number for the key, from its own name, and the best
//! draw wins. So the outcome does not depend on the order of binding, and is the same after a restart or an import.
//! That makes the hash functions here part of the stored format: with others, keys would move at an upgrade.

use std::collections::BTreeMap;
use std::sync::Arc;

use rpds::HashTrieMapSync;
use siphasher::sip::SipHasher13;

use super::destinations::Change;
use crate::error::Error;

/// Each key costs a draw for each destination.
const MAX_DESTINATIONS: usize = 10_000;

/// Gives the bytes that tell a destination from all others, for good.
pub type NameOf<D> = fn(&D) -> Vec<u8>;

/// Destinations with their weights.
#[derive(Clone)]
pub(super) struct Shares<D> {
    name_of: NameOf<D>,
    /// Each destination under its seed, with the weight of each of its bindings. The greatest counts.
    by_seed: HashTrieMapSync<u64, (D, Vec<u64>)>,
    /// Among equal weights the highest draw wins, which saves a logarithm for each destination.
    seeds_by_weight: Arc<BTreeMap<u64, Arc<Vec<u64>>>>,
}

impl<D> Shares<D> {
    pub(super) fn new(name_of: NameOf<D>) -> Shares<D> {
        Shares { name_of, by_seed: HashTrieMapSync::new_sync(), seeds_by_weight: Arc::default() }
    }

    /// The destination of `key`, unless there are none.
    #[inline(never)]
    pub(super) fn route(&self, key: &[u8]) -> Option<&D> {
        let key = SipHasher13::new().hash(key);
        let finalists = self.seeds_by_weight.iter().filter_map(|(weight, seeds)| {
            let (draw, seed) = seeds.iter().map(|seed| (mixed(key ^ seed), *seed)).max()?;
            let uniform = ((draw >> 12) as f64 + 0.5) / (1_u64 << 52) as f64;
            Some((uniform.ln() / *weight as f64, seed))
        });
        let (_, seed) = finalists.max_by(|one, other| one.0.total_cmp(&other.0))?;
        self.by_seed.get(&seed).map(|(destination, _)| destination)
    }
}

impl<D: Clone> Shares<D> {
    /// `key` is the binding's weight. Only what was bound may be unbound.
    pub(super) fn apply(&mut self, change: Change, key: &str, destination: &D) -> Result<(), Error> {
        let weight: u64 = key.parse().ok().filter(|weight| *weight > 0).ok_or_else(|| {
            Error::invalid(format!("the binding key must be a whole number above 0, its weight, not '{key}'"))
        })?;
        let seed = SipHasher13::new().hash(&(self.name_of)(destination));
        let mut weights = self.by_seed.get(&seed).map(|(_, weights)| weights.clone()).unwrap_or_default();
        let before = weights.iter().copied().max();
        match change {
            Change::Bind if before.is_none() && self.by_seed.size() >= MAX_DESTINATIONS => {
                let text = format!("a consistent-hash exchange has at most {MAX_DESTINATIONS} destinations");
                return Err(Error::invalid(text));
            }
            Change::Bind => weights.push(weight),
            Change::Unbind => {
                _ = weights.iter().position(|it| *it == weight).map(|at| weights.swap_remove(at))
            }
        }
        let groups = Arc::make_mut(&mut self.seeds_by_weight);
        if let Some(seeds) = before.and_then(|weight| groups.get_mut(&weight)) {
            Arc::make_mut(seeds).retain(|other| *other != seed);
            groups.retain(|_, seeds| !seeds.is_empty());
        }
        match weights.iter().copied().max() {
            Some(weight) => {
                Arc::make_mut(groups.entry(weight).or_default()).push(seed);
                // A deleted queue's bindings may go after a new queue of its name was bound.
                let bound = self.by_seed.get(&seed).filter(|_| change == Change::Unbind);
                let destination: D = bound.map_or(destination, |(bound, _)| bound).clone();
                self.by_seed.insert_mut(seed, (destination, weights));
            }
            None => _ = self.by_seed.remove_mut(&seed),
        }
        Ok(())
    }
}

/// The finaliser of SplitMix64.
#[inline]
fn mixed(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: usize = 10_000;

    fn shares(bindings: &[(char, &str)]) -> Shares<char> {
        let mut shares = Shares::new(|name: &char| name.to_string().into());
        bindings.iter().for_each(|(name, weight)| shares.apply(Change::Bind, weight, name).unwrap());
        shares
    }

    fn homes(shares: &Shares<char>) -> String {
        (0..KEYS).map(|key| shares.route(key.to_string().as_bytes()).unwrap()).collect()
    }

    #[test]
    fn a_late_unbind_leaves_the_new_destination_of_that_name() {
        let mut shares = Shares::new(|(name, _): &(char, u8)| name.to_string().into());
        for (change, incarnation) in [(Change::Bind, 1), (Change::Bind, 2), (Change::Unbind, 1)] {
            shares.apply(change, "1", &('q', incarnation)).unwrap();
        }
        assert_eq!(shares.route(b"key"), Some(&('q', 2)));
    }

    #[test]
    fn each_destination_gets_keys_in_proportion_to_its_greatest_weight() {
        let homes = homes(&shares(&[('a', "1"), ('b', "1"), ('c', "5"), ('c', "2"), ('d', "3")]));
        for (name, tenths) in [('a', 1), ('b', 1), ('c', 5), ('d', 3)] {
            assert!(homes.matches(name).count().abs_diff(tenths * KEYS / 10) < KEYS / 70, "{name}");
        }
    }

    #[test]
    fn only_the_keys_of_a_destination_that_comes_or_goes_move() {
        let mut shares = shares(&[('a', "1"), ('b', "2"), ('c', "2")]);
        let before = homes(&shares);
        shares.apply(Change::Unbind, "2", &'b').unwrap();
        assert!(before.chars().zip(homes(&shares).chars()).all(|(was, is)| (was == is) == (was != 'b')));
        shares.apply(Change::Bind, "2", &'b').unwrap();
        assert_eq!(homes(&shares), before);
    }

    #[test]
    fn keys_have_the_homes_that_they_had_in_earlier_releases() {
        assert_eq!(&homes(&shares(&[('c', "2"), ('a', "1"), ('b', "1")]))[..24], "ccbccaaaccccccaabcbaaccb");
    }
}
