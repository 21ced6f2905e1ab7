//! Helpers for driving the store through its handle, and the log by hand on a fake disk.

mod accounts;
mod basics;
mod damage;
mod faults;
mod memory;
mod migration;
mod model;
#[cfg(feature = "cluster")]
mod replica;
mod room;
mod simulation;
mod start;
mod streams;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::apply::Application;
use super::fetch::Fetcher;
use super::housekeeping::Housekeeper;
use super::replay::{Plan, Reply, Tools};
use super::space::Sizes;
use super::*;
use crate::error::Error;
use crate::message::{Head, Message};
use crate::sync::Receipt;

const KEY_HEADER: &str = "key";

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Default)]
struct Contents {
    scopes: BTreeMap<u64, Entries>,
    messages: Vec<(u64, Stored)>,
    streams: BTreeMap<u64, (Bounds, Vec<Stored>)>,
}

impl Contents {
    fn of(opened: Opened) -> Contents {
        Contents::read(opened.contents).unwrap()
    }

    /// Reads everything, and checks what the index says of each span against its messages.
    fn read(recovered: Recovered) -> Result<Contents, Error> {
        let scopes = recovered.scopes().map(|scope| (scope, Vec::new())).collect();
        let mut contents = Contents { scopes, ..Contents::default() };
        recovered.entries(|scope, key, value| {
            contents.scopes.get_mut(&scope).unwrap().push((key.to_vec(), value.to_vec()));
            Ok(())
        })?;
        let (streams, queues): (Vec<u64>, Vec<u64>) =
            recovered.scopes().partition(|id| recovered.is_stream(*id));
        for scope in streams {
            contents.streams.insert(scope, (recovered.bounds(scope), recovered.stream_messages(scope)?));
        }
        for (scope, span) in queues.into_iter().flat_map(|id| recovered.spans(id).map(move |span| (id, span)))
        {
            let (mut messages, mut rows) = (Vec::new(), Vec::new());
            span.messages(|stored| messages.push(stored))?;
            span.rows(&[KEY_HEADER.into()], |row| {
                rows.push((row.seq, row.meta, row.body_bytes as usize, row.key(0).map(Into::into)));
            })?;
            let row_of =
                |it: &Stored| (it.seq, it.meta, it.message.body().len(), it.message.header_key(KEY_HEADER));
            assert_eq!(rows, messages.iter().map(row_of).collect::<Vec<_>>());
            let body_bytes = rows.iter().map(|row| row.2 as u64).sum();
            assert_eq!(
                (span.first(), span.last(), span.count(), span.body_bytes()?),
                (rows[0].0, rows[rows.len() - 1].0, rows.len() as u64, body_bytes)
            );
            assert!(span.may_be_flagged() || rows.iter().all(|row| row.1 & ROW_FLAG == 0));
            assert!(span.may_have_meta() || rows.iter().all(|row| row.1 == 0));
            contents.messages.extend(messages.into_iter().map(|stored| (scope, stored)));
        }
        recovered.finish();
        Ok(contents)
    }

    fn of_folder(dir: &Path) -> Contents {
        let (_store, opened) = Store::open(dir, Options::default()).unwrap();
        Contents::of(opened)
    }

    fn seqs(&self, scope: u64) -> Vec<u64> {
        self.messages.iter().filter(|(of, _)| *of == scope).map(|(_, stored)| stored.seq).collect()
    }
}

fn open(dir: &Path) -> Store {
    Store::open(dir, Options { free_disk_limit: Some(0), ..Options::default() }).unwrap().0
}

fn create(scope: u64) -> Op {
    Op::Create { scope, durable: true }
}

fn enqueue(scope: u64, seq: u64, message: impl Into<Message>) -> Op {
    Op::Enqueue { scope, seq, meta: !seq & !ROW_FLAG, message: message.into(), durable: true, group: None }
}

fn remove(scope: u64, first: u64, last: u64) -> Op {
    Op::Remove { scope, first, last }
}

/// Returns whether the batch was confirmed.
fn commit(store: &Store, ops: impl IntoIterator<Item = Op>) -> bool {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let mut receipt = Receipt::default();
    store.submit(&mut Batch { ops: ops.into_iter().collect(), shares: vec![receipt.share()] });
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match receipt.poll(&waker) {
            Poll::Ready(verdict) => return !verdict.failed,
            Poll::Pending => thread::park(),
        }
    }
}

fn read(store: &Store, scope: u64, first: u64, last: u64, max_bytes: usize) -> Result<Page, Error> {
    let (sender, answer) = mpsc::channel();
    let reply = Box::new(move |page| sender.send(page).unwrap());
    store.read(Read { scope, first, last, max_bytes, reply });
    answer.recv().unwrap()
}

fn live_seqs(store: &Store, scope: u64) -> Vec<u64> {
    read(store, scope, 0, u64::MAX, usize::MAX).unwrap().entries.iter().map(|stored| stored.seq).collect()
}

const SIZES: Sizes = Sizes {
    segment_bytes: 64 << 10,
    frame_bytes: 16 << 10,
    reserve_bytes: 32 << 10,
    free_limit: 64 << 10,
    max_changes_bytes: 1 << 20,
};

/// A log and its housekeeper, driven by hand as the worker would.
struct Log {
    log: log::Log,
    housekeeper: Housekeeper,
}

impl Log {
    fn open(disk: &FakeDisk, sizes: Sizes) -> Result<(Log, Opened), Error> {
        Log::open_as(disk, sizes, Role::Single)
    }

    fn open_as(disk: &FakeDisk, sizes: Sizes, role: Role) -> Result<(Log, Opened), Error> {
        let (mut log, opened) = log::Log::open(Arc::new(disk.clone()), sizes, role)?;
        Ok((Log { housekeeper: Housekeeper::start(&mut log), log }, opened))
    }

    fn apply(&mut self, batch: &mut Batch) {
        let mut batch = Application::new(std::mem::take(batch));
        while !self.log.apply(&mut batch) {
            self.log.flush();
        }
    }

    fn read(&self, scope: u64, first: u64, last: u64, max_bytes: usize) -> Result<Page, Error> {
        self.plan_page((scope, first, last), max_bytes).read(
            &mut Fetcher::default(),
            self.buffer(),
            max_bytes,
        )
    }

    /// Answers a query about a stream as the worker would.
    fn ask<T: Send + 'static>(
        &mut self,
        scope: u64,
        query: impl FnOnce(Reply<T>) -> StreamQuery,
    ) -> Result<T, Error> {
        let (sender, answer) = mpsc::channel();
        let query = query(Box::new(move |answer| sender.send(answer).unwrap()));
        if Plan::new(self, scope, &query).needs_flush() {
            self.flush();
        }
        let (fetcher, files) = &mut Default::default();
        Plan::new(self, scope, &query).answer(query, Tools { fetcher, files, buffer: self.buffer() });
        answer.recv().unwrap()
    }

    fn read_stream(&mut self, scope: u64, first: u64, max_bytes: usize) -> Result<StreamPage, Error> {
        let make = |_, head: Head<'_>, body: &[u8], _: &mut _| Message::copied(head, body);
        self.ask(scope, |reply| StreamQuery::Read { first, max_bytes, make, reply })
    }

    fn seek(
        &mut self,
        scope: u64,
        is_reached: impl Fn(Mark) -> bool + Send + 'static,
    ) -> Result<Mark, Error> {
        self.ask(scope, |reply| StreamQuery::Seek { is_reached: Box::new(is_reached), reply })
    }

    /// Runs one job, and returns whether there was one.
    fn housekeep(&mut self, is_idle: bool) -> bool {
        self.housekeeper.wake();
        self.housekeeper.run_inline(&mut self.log, is_idle)
    }

    fn poll(&mut self) {
        self.housekeeper.poll(&mut self.log);
    }

    fn close(mut self) -> Result<(), Error> {
        self.housekeeper.close(&mut self.log);
        self.log.close()
    }
}

impl Deref for Log {
    type Target = log::Log;

    fn deref(&self) -> &log::Log {
        &self.log
    }
}

impl DerefMut for Log {
    fn deref_mut(&mut self) -> &mut log::Log {
        &mut self.log
    }
}

fn open_log(disk: &FakeDisk) -> Result<(Log, Opened), Error> {
    Log::open(disk, SIZES)
}

fn fresh_log() -> (FakeDisk, Log) {
    let disk = FakeDisk::new(0, 1 << 30);
    let (log, _) = open_log(&disk).unwrap();
    (disk, log)
}

/// The released sample of format 1, whose contents `tests/format` knows in full.
fn disk_of_format_1(seed: u64, total_bytes: u64) -> FakeDisk {
    let disk = FakeDisk::new(seed, total_bytes);
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/format-1");
    for file in std::fs::read_dir(dir).unwrap().map(Result::unwrap) {
        disk.put_file(file.file_name().to_str().unwrap(), &std::fs::read(file.path()).unwrap());
    }
    disk
}

fn contents_of(disk: &FakeDisk) -> Contents {
    let (_log, opened) = open_log(disk).unwrap();
    Contents::of(opened)
}

/// Writes one frame. Returns whether it was confirmed.
fn write(log: &mut Log, ops: impl IntoIterator<Item = Op>) -> bool {
    let mut receipt = Receipt::default();
    log.apply(&mut Batch { ops: ops.into_iter().collect(), shares: vec![receipt.share()] });
    log.flush();
    !receipt.try_take().unwrap().failed
}
