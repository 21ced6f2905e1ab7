use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::error::ErrorKind;
use crate::message::Value;

const NONE: Table = Table::new();

fn routed(bindings: &Bindings<u32>, key: &str, headers: &Table) -> BTreeSet<u32> {
    let (mut bytes, mut found) = (Vec::new(), BTreeSet::new());
    headers.encode(&mut bytes);
    bindings
        .router()
        .route(key.as_bytes(), TableBytes(&bytes), &mut |destination| _ = found.insert(*destination));
    found
}

fn assert_routes_each_as_alone(bindings: &Bindings<u32>, keys: &[String]) {
    let (router, keys) = (bindings.router(), Vec::from_iter(keys.iter().map(String::as_bytes)));
    let (mut alone, mut together) = (Vec::new(), Vec::new());
    for (at, key) in keys.iter().enumerate() {
        router.route(key, TableBytes::default(), &mut |destination| alone.push((at, *destination)));
    }
    router.route_each(&keys, &mut |at, destination| together.push((at, *destination)));
    assert_eq!(together, alone, "{keys:?}");
}

fn fits(pattern: &str, key: &str) -> bool {
    let mut bindings = Bindings::new(Matching::Topic);
    bindings.insert(pattern, &NONE, 1).unwrap();
    !routed(&bindings, key, &NONE).is_empty()
}

fn naive_topic(pattern: &str, key: &str) -> bool {
    fn words(text: &str) -> Vec<&str> {
        if text.is_empty() { Vec::new() } else { text.split('.').collect() }
    }
    fn fit(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            ([], _) => key.is_empty(),
            (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| fit(rest, &key[skipped..])),
            ([wanted, rest @ ..], [word, more @ ..]) => (*wanted == "*" || wanted == word) && fit(rest, more),
            (_, []) => false,
        }
    }
    fit(&words(pattern), &words(key))
}

fn naive_headers(arguments: &Table, headers: &Table) -> bool {
    let mode = arguments.get("x-match").and_then(Value::as_str).unwrap_or("all");
    let mut outcomes = arguments
        .iter()
        .filter(|(name, _)| *name != "x-match" && (mode.ends_with("with-x") || !name.starts_with("x-")))
        .map(|(name, wanted)| {
            headers.get(name).is_some_and(|found| *wanted == Value::Void || found == wanted)
        });
    if mode.starts_with("all") { outcomes.all(|holds| holds) } else { outcomes.any(|holds| holds) }
}

fn random_key(random: &mut Rng) -> String {
    let words = (0..random.usize(..6)).map(|_| ["a", "b", "", "*", "#"][random.usize(..5)]);
    words.collect::<Vec<_>>().join(".")
}

fn random_table(random: &mut Rng) -> Table {
    let values: [Value; 7] = [
        Value::Void,
        1_u8.into(),
        1_i64.into(),
        "1".into(),
        true.into(),
        vec![1_i16.into()].into(),
        vec![1_u32.into()].into(),
    ];
    let entry = |_| (["a", "b", "c", "x-a"][random.usize(..4)], values[random.usize(..7)].clone());
    let mut table: Table = (0..3).map(entry).collect();
    for _ in 0..random.usize(..5) {
        table.remove(["a", "b", "c", "x-a"][random.usize(..4)]);
    }
    match random.choice(["", "all", "any", "all-with-x", "any-with-x"]) {
        Some("") | None => table,
        Some(mode) => table.with("x-match", mode),
    }
}

fn agrees_with(matching: Matching, naive: fn(&str, &Table, &str, &Table) -> bool) {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let (mut bindings, mut model) = (Bindings::new(matching), Vec::<(String, Table, u32)>::new());
        let mut snapshots = Vec::new();
        for step in 0..160 {
            if step < 80 || random.u8(..8) == 0 {
                let new = (random_key(random), random_table(random), random.u32(..40));
                let is_new = !model.contains(&new);
                assert_eq!(bindings.insert(&new.0, &new.1, new.2).unwrap(), is_new, "seed {seed}");
                assert!(!bindings.insert(&new.0, &new.1, new.2).unwrap(), "seed {seed}");
                model.extend(is_new.then_some(new));
            } else if !model.is_empty() {
                let (key, arguments, destination) = model.swap_remove(random.usize(..model.len()));
                assert!(bindings.remove(&key, &arguments, &destination), "seed {seed}");
                assert!(!bindings.remove(&key, &arguments, &destination), "seed {seed}");
            }
            snapshots.push((bindings.clone(), model.clone()));
        }
        for (bindings, model) in snapshots {
            let (key, headers) = (random_key(random), random_table(random));
            let matched = model.iter().filter(|bound| naive(&bound.0, &bound.1, &key, &headers));
            let expected: BTreeSet<u32> = matched.map(|bound| bound.2).collect();
            assert_eq!(routed(&bindings, &key, &headers), expected, "seed {seed}: {key:?} {headers:?}");
            assert_eq!(bindings.len(), model.len(), "seed {seed}");
            let keys = Vec::from_iter((0..random.usize(..=KEYS_AT_ONCE)).map(|_| random_key(random)));
            assert_routes_each_as_alone(&bindings, &keys);
        }
        let mut listed = Vec::new();
        bindings.for_each(|key, arguments, to| listed.push((key.to_owned(), arguments.clone(), *to)));
        assert!(
            listed.len() == model.len() && model.iter().all(|bound| listed.contains(bound)),
            "seed {seed}"
        );
        assert!(listed.iter().all(|(key, arguments, to)| bindings.remove(key, arguments, to)), "seed {seed}");
        assert!(bindings.is_empty(), "seed {seed}");
    }
}

#[test]
fn direct_agrees_with_comparing_each_key() {
    agrees_with(Matching::Direct, |bound, _, key, _| bound == key);
}

#[test]
fn fanout_reaches_every_destination() {
    agrees_with(Matching::Fanout, |_, _, _, _| true);
}

#[test]
fn topic_agrees_with_backtracking() {
    agrees_with(Matching::Topic, |pattern, _, key, _| naive_topic(pattern, key));
}

#[test]
fn headers_agree_with_testing_each_binding() {
    agrees_with(Matching::Headers, |_, arguments, _, headers| naive_headers(arguments, headers));
}

#[test]
fn the_empty_key_has_no_word_but_empty_words_count() {
    assert!(fits("", "") && fits("#", "") && !fits("*", "") && !fits("#.*", ""));
    assert!(fits("*.*", ".") && !fits("*", ".") && fits("a.*.c", "a..c") && fits("order.#", "order."));
    assert!(fits("a.*.c.#", "a.b.c") && !fits("a*.b#", "ax.b"));
}

/// Backtracking would not finish these.
#[test]
fn patterns_full_of_hashes_are_searched_without_backtracking() {
    let key = ["a"; 127].join(".");
    for repeated in ["#.", "#.a.", "#.*."] {
        assert!(!fits(&(repeated.repeat(60) + "b"), &key));
        assert!(fits(&(repeated.repeat(60) + "a"), &key));
    }
}

#[test]
fn the_deepest_pattern_is_bound_routed_and_dropped() {
    assert!(fits(&".".repeat(255), &".".repeat(255)));
    let refused = Bindings::new(Matching::Topic).insert(&".".repeat(256), &NONE, 1).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
}

#[test]
fn unbinding_leaves_no_node_behind() {
    let mut trie = topic::Trie::default();
    for change in [Change::Bind, Change::Unbind] {
        ["a.#.b", "a.*", "#", ""].iter().for_each(|pattern| trie.apply(change, pattern.as_bytes(), &1));
    }
    assert!(map::Vacant::is_vacant(&trie));
}

#[test]
fn a_destination_bound_under_many_keys_of_a_fanout_is_reported_once() {
    let mut bindings = Bindings::new(Matching::Fanout);
    (0..1000).for_each(|key| _ = bindings.insert(&key.to_string(), &NONE, 7));
    let mut found = Vec::new();
    bindings.router().route(b"", TableBytes::default(), &mut |destination| found.push(*destination));
    assert_eq!((bindings.len(), found), (1000, vec![7]));
}

#[test]
fn a_bad_x_match_is_refused_and_binds_nothing() {
    let mut bindings = Bindings::new(Matching::Headers);
    for (mode, words) in [(Value::from("most"), "field value <<\"most\">>"), (1.into(), "field type")] {
        let refused = bindings.insert("", &Table::new().with("x-match", mode), 1).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
        assert!(refused.to_string().contains(words), "{refused}");
    }
    assert!(bindings.is_empty());
}

#[test]
fn of_two_headers_with_one_name_the_first_counts() {
    let mut bindings = Bindings::new(Matching::Headers);
    (1..=2).for_each(|number| _ = bindings.insert("", &Table::new().with("n", number), number));
    let mut found = Vec::new();
    bindings
        .router()
        .route(b"", TableBytes(b"\x01nb\x02\x01nb\x01"), &mut |destination| found.push(*destination));
    assert_eq!(found, [2]);
}
