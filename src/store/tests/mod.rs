//! Helpers for driving the store through its handle, and the log by hand on a fake disk.

mod accounts;
mod basics;
mod damage;
mod faults;
mod model;
mod room;
mod simulation;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::log::Log;
use super::space::Sizes;
use super::*;
use crate::error::Error;
use crate::message::Message;
use crate::sync::Receipt;

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Default)]
struct Contents {
    scopes: BTreeMap<u64, Entries>,
    messages: Vec<(u64, Stored)>,
}

impl Visitor for Contents {
    fn scope(&mut self, scope: u64, entries: Entries) -> Result<(), Error> {
        assert!(self.messages.is_empty());
        self.scopes.insert(scope, entries);
        Ok(())
    }

    fn message(&mut self, scope: u64, stored: Stored) {
        self.messages.push((scope, stored));
    }
}

impl Contents {
    fn of(opened: Opened) -> Contents {
        let mut contents = Contents::default();
        opened.contents.visit(&mut contents).unwrap();
        contents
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
    Op::Enqueue { scope, seq, meta: !seq, message: message.into(), durable: true, group: None }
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

const SIZES: Sizes =
    Sizes { segment_bytes: 64 << 10, frame_bytes: 16 << 10, reserve_bytes: 32 << 10, free_limit: 64 << 10 };

fn open_log(disk: &FakeDisk) -> Result<(Log, Opened), Error> {
    Log::open(Arc::new(disk.clone()), SIZES)
}

fn fresh_log() -> (FakeDisk, Log) {
    let disk = FakeDisk::new(0, 1 << 30);
    let (log, _) = open_log(&disk).unwrap();
    (disk, log)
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
