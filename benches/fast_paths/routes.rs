//! Matching a key against topic patterns, by itself.

use std::hint::black_box;

use leveret::Table;
use leveret::internals::{Bindings, Matching, TableBytes};

use super::Pair;
use super::support::Cost;

/// An exchange has room for this many shapes of patterns, and gives further ones to its trie.
const MAX_SHAPES: usize = 8;

pub(super) const PAIRS: &[Pair] = &[
    Pair { name: "topic shapes, 10 patterns, by itself", plain: "the trie", run: shapes::<10> },
    Pair { name: "topic shapes, 10,000 patterns, by itself", plain: "the trie", run: shapes::<10_000> },
];

/// The patterns have three shapes, and each key fits one pattern.
fn shapes<const PATTERNS: u32>(is_fast: bool, count: u64) -> Cost {
    let (mut bindings, none) = (Bindings::<u32>::new(Matching::Topic), Table::new());
    // These take all the room for shapes while the others are bound, and those then stay in the trie.
    let fillers =
        Vec::from_iter((0..if is_fast { 0 } else { MAX_SHAPES }).map(|more| "a.".repeat(5 + more) + "z"));
    fillers.iter().for_each(|filler| assert!(bindings.insert(filler, &none, 0).unwrap()));
    for number in 0..PATTERNS {
        let (city, shop) = (number / 100, number % 100);
        let patterns = [
            format!("city{city}.shop{shop}.#"),
            format!("city{city}.*.till{number}.*"),
            format!("*.shop{shop}.till{number}.#"),
        ];
        bindings.insert(&patterns[number as usize % patterns.len()], &none, number).unwrap();
    }
    fillers.iter().for_each(|filler| assert!(bindings.remove(filler, &none, &0)));

    let scattered = (0..PATTERNS).map(|number| number * 7919 % PATTERNS);
    let keys = Vec::from_iter(scattered.map(|it| format!("city{}.shop{}.till{it}.sale", it / 100, it % 100)));
    Cost::of(count, || {
        let mut matches = 0;
        for key in keys.iter().cycle().take(count as usize) {
            bindings.router().route(black_box(key.as_bytes()), TableBytes::default(), &mut |_| matches += 1);
        }
        assert_eq!(matches, count);
    })
}
