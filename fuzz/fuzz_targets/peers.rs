//! What a cluster's node reads from its peers' port, once TLS is open. The input is a link's bytes.
//!
//! 1. No frame, and no change in it, makes the parser panic or take memory for bytes that have not come.
//! 2. A frame that is read, and written again, reads the same.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (kind, rewritten) in leveret::internals::rewrite_peer_frame(bytes) {
        let again = leveret::internals::rewrite_peer_frame(&rewritten);
        assert!(again.contains(&(kind, rewritten)), "as {kind}");
    }
});
