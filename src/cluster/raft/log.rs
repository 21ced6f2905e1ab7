//! The Raft log, with the node's id and vote. It is a second [`Store`], in a subfolder, so it is checksummed, synced,
//! recovered and trimmed by the same code as the messages are.
//!
//! Each entry is one message of one scope. Seqs only ever ascend, so the entries that replace a truncated suffix get
//! new ones. An entry's index is in its body.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex};

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use tokio::sync::{mpsc, oneshot};

use super::stores;
use super::types::{Entry, LogId, NodeId, Types, Vote, decode, encode, encode_after, size_of_entry};
use crate::error::{Error, ErrorKind};
use crate::message::{Head, Message};
use crate::store::{Batch, MAX_OP_BYTES, Op, Opened, Read, Store};
use crate::sync::{Receipt, lock};

const ENTRIES: u64 = 1;
/// The keys of scope 0.
const IDENTITY: &[u8] = b"i";
const VOTE: &[u8] = b"v";
const PURGED: &[u8] = b"p";
/// Each sync takes at least a sector, so no entry counts as less of the log.
const MIN_ENTRY_BYTES: u64 = 4096;
/// One request to a follower carries about this much, unless it is a single entry. The simulation's traffic is light,
/// and would never fill a request of the real size.
const REQUEST_BYTES: u64 = if cfg!(test) { 4 << 10 } else { 1 << 20 };
/// The newest entries stay in memory up to this size.
const CACHE_BYTES: u64 = 16 << 20;

/// A node's id and name.
pub type Identity = (NodeId, String);

/// A handle on the log. Clones share it.
#[derive(Clone)]
pub struct RaftLog {
    store: Arc<Store>,
    index: Arc<Mutex<Index>>,
    /// The appends that wait for their sync, in order.
    unsynced: mpsc::UnboundedSender<(Receipt, IOFlushed<Types>)>,
}

/// All of the log but the entries themselves.
#[derive(Default)]
pub struct Index {
    identity: Option<Identity>,
    vote: Option<Vote>,
    purged: Option<LogId>,
    /// The index up to which a purge has been asked for.
    doomed: Option<u64>,
    slots: VecDeque<Slot>,
    /// The size of all entries.
    bytes: u64,
    next_seq: u64,
    /// The entries of the last slots.
    cache: VecDeque<Entry>,
    cached_bytes: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    id: LogId,
    seq: u64,
    bytes: u64,
}

impl Index {
    /// Reads and checks every entry, so that a node never votes on the strength of a damaged log. Blocks.
    pub fn load(opened: Opened, mut visit: impl FnMut(Entry) -> Result<(), Error>) -> Result<Index, Error> {
        let mut index = Index { next_seq: opened.next_seq, ..Index::default() };
        opened.contents.entries(|_, key, value| {
            match key {
                IDENTITY => index.identity = Some(decode(value)?),
                VOTE => index.vote = Some(decode(value)?),
                PURGED => index.purged = Some(decode(value)?),
                _ => {}
            }
            Ok(())
        })?;
        for span in opened.contents.spans(ENTRIES) {
            let mut messages = Vec::new();
            span.messages(|stored| messages.push(stored))?;
            for stored in messages {
                let entry: Entry = decode(stored.message.body())?;
                index.push(&entry, stored.seq);
                visit(entry)?;
            }
        }
        Ok(index)
    }

    fn push(&mut self, entry: &Entry, seq: u64) {
        let bytes = size_of_entry(entry).max(MIN_ENTRY_BYTES);
        self.slots.push_back(Slot { id: entry.log_id, seq, bytes });
        self.bytes += bytes;
    }

    /// Where the entry `index` is or would be in `slots`.
    fn slot_of(&self, index: u64) -> usize {
        self.slots.partition_point(|slot| slot.id.index < index)
    }

    fn evict_while(&mut self, should_go: impl Fn(&Index, &Entry) -> bool) {
        while self.cache.front().is_some_and(|oldest| should_go(self, oldest)) {
            self.cached_bytes -= self.cache.pop_front().as_ref().map_or(0, size_of_entry);
        }
    }

    /// Takes out `slots`, and returns the op that does so on disk.
    fn remove(&mut self, slots: Range<usize>) -> Option<Op> {
        let gone: Vec<Slot> = self.slots.drain(slots).collect();
        let (first, last) = (gone.first()?, gone.last()?);
        self.bytes -= gone.iter().map(|slot| slot.bytes).sum::<u64>();
        self.cache.retain(|entry| !(first.id.index..=last.id.index).contains(&entry.log_id.index));
        self.cached_bytes = self.cache.iter().map(size_of_entry).sum();
        Some(Op::Remove { scope: ENTRIES, first: first.seq, last: last.seq })
    }
}

impl RaftLog {
    /// Starts the task that reports syncs, which ends with the last handle.
    pub fn new(store: Store, index: Index) -> RaftLog {
        let store = Arc::new(store);
        store.submit(&mut Batch {
            ops: vec![Op::Create { scope: ENTRIES, durable: true }],
            shares: Vec::new(),
        });
        let (unsynced, mut appends) = mpsc::unbounded_channel::<(Receipt, IOFlushed<Types>)>();
        let syncing = Arc::clone(&store);
        tokio::spawn(async move {
            while let Some((receipt, callback)) = appends.recv().await {
                callback.io_completed(stores::synced(&syncing, receipt).await.map_err(io::Error::other));
            }
        });
        RaftLog { store, index: Arc::new(Mutex::new(index)), unsynced }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn identity(&self) -> Option<Identity> {
        lock(&self.index).identity.clone()
    }

    pub async fn set_identity(&self, identity: Identity) -> Result<(), Error> {
        stores::write(&self.store, vec![put(IDENTITY, &identity)]).await?;
        lock(&self.index).identity = Some(identity);
        Ok(())
    }

    /// The size of all entries, and of those that are in memory.
    pub fn sizes(&self) -> (u64, u64) {
        let index = lock(&self.index);
        (index.bytes, index.cached_bytes)
    }

    /// The index up to which the log has to be purged for `bytes` of it to be left.
    pub fn purge_point(&self, bytes: u64) -> Option<u64> {
        let index = lock(&self.index);
        let mut left = index.bytes;
        let going = index.slots.iter().take_while(|slot| {
            let is_too_long = left > bytes;
            left -= slot.bytes;
            is_too_long
        });
        going.last().map(|slot| slot.id.index)
    }

    /// Notes that the entries up to `last` are to be purged.
    pub fn doom(&self, last: u64) {
        let mut index = lock(&self.index);
        index.doomed = index.doomed.max(Some(last));
    }

    /// Whether the entry `index` is to be purged. openraft puts off all purging for as long as it sends a follower such entries.
    pub fn is_doomed(&self, index: u64) -> bool {
        lock(&self.index).doomed >= Some(index)
    }

    /// Lets go of the entries up to `last` that are in memory.
    pub fn evict(&self, last: u64) {
        lock(&self.index).evict_while(|_, oldest| oldest.log_id.index <= last);
    }

    /// The entries of `range` that the log has, up to the one that brings their size to `max_bytes`.
    async fn read(&self, mut range: Range<u64>, max_bytes: u64) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        loop {
            let (first, last) = {
                let index = lock(&self.index);
                let (start, end) = (index.slot_of(range.start), index.slot_of(range.end));
                let first_cached = index.slots.len() - index.cache.len();
                if start >= first_cached || start >= end || bytes >= max_bytes {
                    let cached = index.cache.iter().skip(start.saturating_sub(first_cached));
                    for entry in cached.take(end.saturating_sub(start)) {
                        if bytes >= max_bytes {
                            break;
                        }
                        bytes += size_of_entry(entries.push_mut(entry.clone()));
                    }
                    return Ok(entries);
                }
                (index.slots[start], index.slots[end.min(first_cached) - 1])
            };
            let page = self.read_page(first.seq, last.seq).await?;
            if page.first().is_none_or(|entry| entry.log_id != first.id) {
                return Err(Error::new(ErrorKind::Io, "the Raft log has changed during a read"));
            }
            range.start = first.id.index + page.len() as u64;
            bytes += page.iter().map(size_of_entry).sum::<u64>();
            entries.extend(page);
        }
    }

    async fn read_page(&self, first: u64, last: u64) -> Result<Vec<Entry>, Error> {
        let (reply, answer) = oneshot::channel();
        let reply = Box::new(move |page| drop(reply.send(page)));
        self.store.read(Read { scope: ENTRIES, first, last, max_bytes: REQUEST_BYTES as usize, reply });
        let page = answer.await.map_err(|_| crate::engine::closed())??;
        page.entries.iter().map(|stored| decode(stored.message.body())).collect()
    }

    async fn write(&self, ops: impl IntoIterator<Item = Op>) -> io::Result<()> {
        stores::write(&self.store, ops.into_iter().collect()).await.map_err(io::Error::other)
    }
}

/// The op that leaves a log without an id, so that no node takes part under it again.
pub fn forget_identity() -> Op {
    Op::Delete { scope: 0, key: IDENTITY.into() }
}

fn put(key: &[u8], value: &impl serde::Serialize) -> Op {
    Op::Put { scope: 0, key: key.into(), value: encode(value) }
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, u64::MAX).await.map_err(io::Error::other)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, REQUEST_BYTES).await.map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(lock(&self.index).vote)
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = RaftLog;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let index = lock(&self.index);
        Ok(LogState {
            last_purged_log_id: index.purged,
            last_log_id: index.slots.back().map(|slot| slot.id).or(index.purged),
        })
    }

    async fn get_log_reader(&mut self) -> RaftLog {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write([put(VOTE, vote)]).await?;
        lock(&self.index).vote = Some(*vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let (mut index, mut ops) = (lock(&self.index), Vec::new());
        for entry in entries {
            let (bytes, seq) = (size_of_entry(&entry), index.next_seq);
            let message =
                Message::owned(Head::PLAIN, encode_after(Vec::with_capacity(bytes as usize), &entry));
            if message.weight() > MAX_OP_BYTES {
                return Err(io::Error::other(format!(
                    "an entry of {bytes} bytes is too large for the Raft log"
                )));
            }
            ops.push(Op::Enqueue { scope: ENTRIES, seq, meta: 0, message, durable: true, group: None });
            index.push(&entry, seq);
            index.cache.push_back(entry);
            (index.next_seq, index.cached_bytes) = (seq + 1, index.cached_bytes + bytes);
        }
        index.evict_while(|index, _| index.cached_bytes > CACHE_BYTES && index.cache.len() > 1);
        let appended = (stores::submit(&self.store, ops), callback);
        self.unsynced.send(appended).map_err(|_| io::Error::other(crate::engine::closed()))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let removal = {
            let mut index = lock(&self.index);
            let slots = index.slot_of(last.map_or(0, |id| id.index + 1))..index.slots.len();
            index.remove(slots)
        };
        // Otherwise the store could get to disk with entries that a restart finds contradicted here.
        self.write(removal).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut index = lock(&self.index);
        let slots = 0..index.slot_of(last.index + 1);
        index.purged = Some(last);
        let ops = [put(PURGED, &last)].into_iter().chain(index.remove(slots)).collect();
        self.store.submit(&mut Batch { ops, shares: Vec::new() });
        Ok(())
    }
}
