//! The way back: makes the folder of a node that is not running a single broker's.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::net::Os;
use super::node::open_log;
use super::raft::log::forget_identity;
use super::raft::replica::{Opener, apply};
use super::raft::types::Position;
use crate::error::{Error, ErrorKind};
use crate::store::{self, BACKLOG_BYTES, Batch, Op, RAFT_FOLDER, Store};
use crate::sync::{Meter, block_on};

/// What a detached folder holds, and what it may lack.
pub struct Detached {
    /// Of the last entry.
    term: u64,
    index: u64,
    /// On the clock of the leader that made it. Zero if there never was a change.
    time_us: u64,
}

/// Applies all of the Raft log to the store, committed or not, and deletes the log. An entry that was not committed
/// may have been, for all that this node knows, and a message twice is better than none.
pub fn detach(dir: &Path) -> Result<Detached, Error> {
    let not_a_node = || {
        Error::new(ErrorKind::NotFound, format!("{} is not the folder of a cluster's node", dir.display()))
    };
    if !dir.join(RAFT_FOLDER).is_dir() {
        return Err(not_a_node());
    }
    let machine = Arc::new(Os::offline(store::real_disk(dir)?));
    let opener = Opener { machine, meter: Meter::new(u64::MAX, || ()), free_disk_limit: Some(0) };
    let (store, opened) = opener.open_replica()?;
    let mut position = Position::of(&opened.position)?.ok_or_else(not_a_node)?;
    drop(opened);
    // From here on the store may differ from the others', so the node must not come back if this is cut short.
    let (log, _) = open_log(&opener, |_| Ok(()))?;
    write(&log, forget_identity())?;
    log.close()?;
    let (log, _) = open_log(&opener, |entry| {
        let next = position.applied.map_or(0, |id| id.index + 1);
        if entry.log_id.index > next {
            return Err(Error::new(
                ErrorKind::Damaged,
                format!("the Raft log of {} lacks entry {next}", dir.display()),
            ));
        }
        if entry.log_id.index == next {
            apply(&store, &mut position, None, entry)?;
        }
        if store.backlog_bytes() > BACKLOG_BYTES { write(&store, Op::Barrier) } else { Ok(()) }
    })?;
    log.close()?;
    write(&store, Op::BeginEpoch)?;
    write(&store, Op::Position(Vec::new()))?;
    store.close()?;
    let raft = dir.join(RAFT_FOLDER);
    std::fs::remove_dir_all(&raft)
        .map_err(|cause| Error::io(format_args!("cannot delete {}", raft.display()), &cause))?;
    let (term, index) = position.applied.map_or((0, 0), |id| (id.leader_id.term, id.index));
    Ok(Detached { term, index, time_us: position.time_us })
}

fn write(store: &Store, op: Op) -> Result<(), Error> {
    let receipt = crate::sync::Receipt::default();
    store.submit(&mut Batch { ops: vec![op], shares: vec![receipt.share()] });
    match block_on(receipt.verdict()).failed {
        true => Err(store
            .fault()
            .cloned()
            .unwrap_or_else(|| Error::new(ErrorKind::Io, "the disk is full; make room, and try again"))),
        false => Ok(()),
    }
}

impl fmt::Display for Detached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "It has the cluster's log up to entry {} of term {}", self.index, self.term)?;
        if self.time_us > 0 {
            let time = SystemTime::UNIX_EPOCH + Duration::from_micros(self.time_us);
            write!(f, ", and its last change is from {}", humantime::format_rfc3339_seconds(time))?;
        }
        f.write_str(
            ".\nWhatever the other nodes confirmed after that is LOST: messages, and changes to definitions. Messages \
             that were acked after that will be delivered again.\nNever start the other nodes on their old folders \
             beside this broker: they would serve the same messages.",
        )
    }
}
