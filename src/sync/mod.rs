//! Every `unsafe` block and hand-written atomic protocol of the crate.
//!
//! Each file states its rules at the top and names the loom models that check them.

#![allow(unsafe_code)]

mod concat;
mod primitives;
mod receipt;
mod stack;

pub(crate) use concat::concat;
pub use receipt::{Receipt, Share, Verdict};
pub use stack::Stack;
