//! Routing a message through each kind of exchange, and changing a large set of bindings.

use std::hint::black_box;

use criterion::Criterion;
use leveret::Table;
use leveret::internals::{Bindings, Matching, TableBytes, table};

const BINDINGS: u32 = 10_000;
const NONE: Table = Table::new();

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    route(&mut criterion);
    change(&mut criterion);
    criterion.final_summary();
}

/// The key changes with every message, so most of a large index is not in the processor's first cache.
fn route(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("route");
    let mut measure = |name: &str, bindings: Bindings<u32>, message: fn(u32) -> (String, Table)| {
        let scattered = (0..BINDINGS).map(|number| message(number * 7919 % BINDINGS));
        let messages: Vec<_> = scattered.map(|(key, headers)| (key, table::encode(&headers))).collect();
        let mut messages = messages.iter().cycle();
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let ((key, headers), mut matches) = (messages.next().unwrap(), 0);
                bindings.router().route(key.as_bytes(), TableBytes(headers), &mut |to| {
                    black_box(to);
                    matches += 1;
                });
                assert!(matches > 0);
            });
        });
    };
    measure("direct, 10,000 keys", bound(Matching::Direct, BINDINGS, keyed), keyed);
    measure("fanout, 10 queues", bound(Matching::Fanout, 10, keyed), keyed);
    measure("topic, 10,000 patterns", bound(Matching::Topic, BINDINGS, pattern), keyed);
    measure("headers, 10,000 rules", bound(Matching::Headers, BINDINGS, labelled), labelled);
    let hashes = bound(Matching::Topic, 1, |_| ("#.a.".repeat(60) + "b", NONE));
    measure("topic, 60 hashes against 121 words", hashes, |_| ("a.".repeat(120) + "b", NONE));
}

/// A snapshot is held throughout, as publishers hold one, so each change copies its path.
fn change(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("bind and unbind among 100,000");
    let mut measure = |name: &str, matching: Matching, binding: fn(u32) -> (String, Table)| {
        let (mut bindings, (key, arguments)) = (bound(matching, 100_000, binding), binding(100_000));
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let _before = bindings.router().clone();
                assert!(bindings.insert(&key, &arguments, u32::MAX).unwrap());
                let _between = bindings.router().clone();
                assert!(bindings.remove(&key, &arguments, &u32::MAX));
            });
        });
    };
    measure("direct", Matching::Direct, keyed);
    measure("direct, all on one key", Matching::Direct, |_| ("key".into(), NONE));
    measure("topic", Matching::Topic, pattern);
    measure("headers", Matching::Headers, labelled);
}

fn bound(matching: Matching, count: u32, binding: fn(u32) -> (String, Table)) -> Bindings<u32> {
    let mut bindings = Bindings::new(matching);
    for number in 0..count {
        let (key, arguments) = binding(number);
        bindings.insert(&key, &arguments, number).unwrap();
    }
    bindings
}

fn keyed(number: u32) -> (String, Table) {
    (format!("site{}.rack{}.probe{number}.{}", number / 100, number % 100, number * 31), NONE)
}

/// Fits the key of the same number, and no other.
fn pattern(number: u32) -> (String, Table) {
    let (site, rack) = (number / 100, number % 100);
    let pattern = match number % 7 {
        0 | 1 => format!("site{site}.rack{rack}.#"),
        2 | 3 => format!("site{site}.*.probe{number}.*"),
        4 => format!("site{site}.rack{rack}.*.*"),
        _ => format!("*.rack{rack}.probe{number}.#"),
    };
    (pattern, NONE)
}

fn labelled(number: u32) -> (String, Table) {
    (String::new(), Table::new().with("format", "pdf").with("tenant", number))
}
