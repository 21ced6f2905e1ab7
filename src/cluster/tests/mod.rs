//! Real nodes, with real stores and engines, on a fake network, disk and clock. `docs/verification.md` has the method.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `LEVERET_CLUSTER_SEEDS` | How many seeds to run |
//! | `LEVERET_CLUSTER_SEED` | The first of them. Without the other, it is run alone and tells all that happens |

mod clients;
mod ledger;
mod lessons;
mod network;
pub(super) mod runtime;
mod storage;
mod story;
mod streams;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

const QUICK_SEEDS: u64 = 24;
const MAX_FAILURES: usize = 5;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn no_promise_is_broken() {
    let (first, count) = (setting("LEVERET_CLUSTER_SEED"), setting("LEVERET_CLUSTER_SEEDS"));
    let is_loud = first.is_some() && count.is_none();
    let (first, count) = (first.unwrap_or(0), count.unwrap_or(if is_loud { 1 } else { QUICK_SEEDS }));
    let mut seen: BTreeMap<&str, u64> = BTreeMap::new();
    let fails = |seed: &u64| {
        let Ok(ledger) = catch_unwind(|| story::run(*seed, is_loud)) else {
            eprintln!("to replay: LEVERET_CLUSTER_SEED={seed} cargo test --lib cluster::tests::no_promise");
            return true;
        };
        ledger.seen.into_iter().for_each(|(what, times)| *seen.entry(what).or_default() += times);
        false
    };
    let failed: Vec<u64> = (first..first + count).filter(fails).take(MAX_FAILURES).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!("{seen:#?}");
    // A simulation that no longer reaches these would pass for the wrong reason.
    for what in ledger::MUST_BE_SEEN.iter().filter(|_| count >= QUICK_SEEDS) {
        assert!(seen.contains_key(what), "no seed came to this: {what}");
    }
}

#[test]
fn a_seed_replays_event_for_event() {
    assert_eq!(story::run(1, false).digest(), story::run(1, false).digest());
}
