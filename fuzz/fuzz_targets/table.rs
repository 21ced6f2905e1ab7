//! Field tables. The input is a table's entries.
//!
//! 1. Checking in place accepts exactly what decoding accepts.
//! 2. A decoded table that is encoded decodes to the same.
//! 3. Looking a name up in place finds what decoding finds.
//! 4. A headers exchange that is bound with a table matches the bytes that the table came from.

#![no_main]

use leveret::internals::{Bindings, Matching, TableBytes, table};

libfuzzer_sys::fuzz_target!(|entries: &[u8]| {
    let decoded = table::decode(entries);
    assert_eq!(table::check(entries), decoded.is_some());
    let Some(decoded) = decoded else { return };
    assert_eq!(table::decode(&table::encode(&decoded)).as_ref(), Some(&decoded));

    // Decoding replaces what is not UTF-8 in a name, and the bytes then have no entry of that name.
    if decoded.iter().any(|(name, _)| name.contains(char::REPLACEMENT_CHARACTER)) {
        return;
    }
    for (name, value) in decoded.iter() {
        assert_eq!(table::get(entries, name).as_ref(), Some(value));
    }

    let (mut bindings, mut matched) = (Bindings::new(Matching::Headers), false);
    bindings.insert("", &decoded.with("x-match", "all-with-x"), ()).unwrap();
    bindings.router().route(b"", TableBytes(entries), &mut |()| matched = true);
    assert!(matched);
});
