//! Streams: logs that every consumer reads from an offset of its own. `docs/streams.md` describes them.
//!
//! A stream takes the place of a queue's backlog, as a [`SharedLog`](crate::dispatch::SharedLog). So names,
//! bindings, confirms, transactions, prefetch and rings work for it as for any queue, and all of this room runs in
//! that queue's turn.
//!
//! 1. The store gives a message its offset as it applies the append. So an append can wait for its transaction's
//!    commit, and leaves no gap if there is none.
//! 2. Readers get messages only by asking the store, which answers only with what is synced or committed.
//! 3. The stream's own idea of its end counts the appends that it has handed over, and so is never ahead of the
//!    store's once those are applied.
//!
//! | File | Its job |
//! | --- | --- |
//! | `log` | One stream: takes appends, and serves its readers |
//! | `reader` | One consumer's cursor, and the pages that it has read ahead |
//! | `groups` | The places that the broker keeps |
//! | `retention` | Which messages are to stay |
//! | `backing` | Where the messages are: in the store, or in memory |
//! | `reading` | What a consumer asks for |
//! | `stamp` | The header that tells a message's offset |

mod backing;
mod groups;
mod log;
mod reader;
mod reading;
mod retention;
mod stamp;

pub use log::{delete_group, make, restore};
pub use reading::{Filter, Reading, Start};
pub use stamp::OFFSET_HEADER;
