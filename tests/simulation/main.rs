//! The whole broker from one seed: clients, cut connections, the clock, crashes and a faulty disk.
//!
//! Nothing runs on another thread and nothing reads the time, so a seed replays byte for byte.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `LEVERET_SIMULATION_SEEDS` | How many seeds to run |
//! | `LEVERET_SIMULATION_SEED` | Run this one alone, and print all that happens |

mod broker;
mod channel;
mod client;
mod findings;
mod ledger;
mod plan;
mod wire;
mod world;

use std::panic::catch_unwind;

use world::World;

const QUICK_SEEDS: u64 = 100;
const MAX_FAILURES: usize = 10;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn no_promise_is_broken() {
    let only = setting("LEVERET_SIMULATION_SEED");
    let seeds =
        only.map_or(0..setting("LEVERET_SIMULATION_SEEDS").unwrap_or(QUICK_SEEDS), |seed| seed..seed + 1);
    let mut seen = ledger::Seen::new();
    let fails = |seed: &u64| {
        let Ok(story) = catch_unwind(|| World::run(*seed, only.is_some())) else {
            eprintln!("to replay: LEVERET_SIMULATION_SEED={seed} cargo test --test simulation no_promise");
            return true;
        };
        story.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
        false
    };
    let failed: Vec<u64> = seeds.clone().filter(fails).take(MAX_FAILURES).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!("{seen:#?}");
    // A simulation that no longer reaches these would pass for the wrong reason.
    for what in ledger::MUST_BE_SEEN.iter().filter(|_| seeds.end - seeds.start >= QUICK_SEEDS) {
        assert!(seen.contains_key(what), "no seed came to this: {what}");
    }
}

#[test]
fn a_seed_replays_byte_for_byte() {
    for seed in 0..10 {
        assert_eq!(World::run(seed, false).digest, World::run(seed, false).digest, "seed {seed}");
    }
}
