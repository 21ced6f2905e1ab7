//! Loom models of the crate's own `sync` and `dispatch` code. `docs/verification.md` says what they show.
#![cfg(test)]

#[cfg(not(leveret_loom))]
compile_error!(
    "without `--cfg leveret_loom` the models check nothing: run `cargo loom`, with RUSTFLAGS unset"
);

mod confirms;
mod delivery;
mod direct;
mod endings;
mod explore;
mod groups;
mod prefetch;
mod primitives;
mod rings;
mod stage;
mod timers;
mod waits;
mod wakes;
