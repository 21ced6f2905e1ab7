//! Topic matching. Each line of the input is a step: `+pattern` binds, `-pattern` unbinds, and any
//! other line is a key to route.
//!
//! Routing has to agree with a list of patterns that are tested one by one, and a snapshot has to
//! stay as it was when it was taken.

#![no_main]

use std::collections::BTreeSet;

use leveret::Table;
use leveret::internals::{Bindings, Matching, TableBytes};

const MAX_KEY_BYTES: usize = 255;
const MAX_STEPS: usize = 64;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let (mut bindings, mut patterns) = (Bindings::new(Matching::Topic), BTreeSet::new());
    let mut snapshots = Vec::new();
    for line in text.split('\n').filter(|line| line.len() <= MAX_KEY_BYTES).take(MAX_STEPS) {
        if let Some(pattern) = line.strip_prefix('+') {
            assert_eq!(bindings.insert(pattern, &Table::new(), pattern).unwrap(), patterns.insert(pattern));
        } else if let Some(pattern) = line.strip_prefix('-') {
            assert_eq!(bindings.remove(pattern, &Table::new(), &pattern), patterns.remove(pattern));
        } else {
            snapshots.push((line, bindings.clone(), patterns.clone()));
        }
    }
    for (key, bindings, mut patterns) in snapshots {
        assert_eq!(bindings.len(), patterns.len());
        let mut found = BTreeSet::new();
        bindings
            .router()
            .route(key.as_bytes(), TableBytes::default(), &mut |pattern| _ = found.insert(*pattern));
        patterns.retain(|pattern| fits(pattern, key));
        assert_eq!(found, patterns, "key {key:?}");
    }
});

/// `reached[n]` says whether the pattern so far can stand for the first `n` words of the key.
fn fits(pattern: &str, key: &str) -> bool {
    let key = words(key);
    let mut reached: Vec<bool> = (0..=key.len()).map(|count| count == 0).collect();
    for wanted in words(pattern) {
        let first = reached.iter().position(|reached| *reached);
        let reaches = |count: usize| match wanted {
            "#" => first.is_some_and(|first| first <= count),
            _ => count > 0 && reached[count - 1] && (wanted == "*" || wanted == key[count - 1]),
        };
        reached = (0..=key.len()).map(reaches).collect();
    }
    reached[key.len()]
}

fn words(text: &str) -> Vec<&str> {
    if text.is_empty() { Vec::new() } else { text.split('.').collect() }
}
