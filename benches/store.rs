//! The store against a bare file, and the time that it takes to open with a backlog.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use criterion::{Criterion, SamplingMode, Throughput};
use leveret::Message;
use leveret::internals::store::{Batch, Op, Options, Receipt, Store};
use tempfile::TempDir;

const BODY: &[u8] = &[7; 1024];
const MESSAGES: u64 = 100_000;
const BATCH: u64 = 50;
const UNCONFIRMED: u64 = 1000;
const QUEUE: u64 = 1;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("store");
    group.sample_size(10).sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(MESSAGES));
    group.bench_function("bare file", |bencher| bencher.iter(|| bare_file(folder().path())));
    group.bench_function("backlog", |bencher| bencher.iter(|| publish(folder().path(), false)));
    group.bench_function("relay", |bencher| bencher.iter(|| publish(folder().path(), true)));
    group.bench_function("recover", |bencher| {
        let dir = folder();
        publish(dir.path(), false);
        bencher.iter(|| recover(dir.path()));
    });
    group.finish();
    criterion.final_summary();
}

/// Under `target`, as the system's temporary folder is often in memory.
fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn bare_file(dir: &Path) {
    let mut file = File::create(dir.join("bare")).unwrap();
    let window = BODY.repeat(UNCONFIRMED as usize);
    for _ in 0..MESSAGES / UNCONFIRMED {
        file.write_all(&window).unwrap();
        file.sync_data().unwrap();
    }
}

fn publish(dir: &Path, acked: bool) {
    let (store, _) = Store::open(dir, Options::default()).unwrap();
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut receipts: VecDeque<Receipt> = VecDeque::new();
    let mut batch = Batch { ops: vec![Op::Create { scope: QUEUE, durable: true }], shares: Vec::new() };
    for first in (1..=MESSAGES).step_by(BATCH as usize) {
        if receipts.len() as u64 == UNCONFIRMED / BATCH {
            let mut oldest = receipts.pop_front().unwrap();
            while oldest.poll(&waker).is_pending() {
                thread::park();
            }
        }
        batch.ops.extend((first..first + BATCH).map(|seq| {
            let message = Message::from(BODY);
            Op::Enqueue { scope: QUEUE, seq, meta: 0, message, durable: true, group: None }
        }));
        batch.ops.extend(acked.then_some(Op::Remove { scope: QUEUE, first: 0, last: first - 1 }));
        let receipt = Receipt::default();
        batch.shares.push(receipt.share());
        receipts.push_back(receipt);
        store.submit(&mut batch);
    }
    store.close().unwrap();
}

fn recover(dir: &Path) {
    let (_store, opened) = Store::open(dir, Options::default()).unwrap();
    assert_eq!(opened.contents.spans(QUEUE).map(|span| span.count()).sum::<u64>(), MESSAGES);
    opened.contents.finish();
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
