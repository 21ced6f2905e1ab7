//! The log and the state machine by themselves: openraft's own suite, their format, and how a line cuts rounds.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures_util::Stream;
use openraft::StorageError;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::alias::SnapshotOf;

use super::world::{FakeMachine, member};
use crate::Message;
use crate::cluster::machine::Machine;
use crate::cluster::node::open_log;
use crate::cluster::raft::line::Line;
use crate::cluster::raft::log::RaftLog;
use crate::cluster::raft::replica::{Opener, Replica, SnapshotBuilder, SnapshotFiles, advance};
use crate::cluster::raft::types::*;
use crate::store::{self, Batch, FakeDisk, Op, Store};
use crate::sync::{Meter, Receipt};

/// A replica that copies a snapshot's files itself, as there is no network to do so.
struct Copying(Replica, Arc<dyn Machine>);

impl RaftStateMachine<Types> for Copying {
    type SnapshotData = SnapshotFiles;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        self.0.applied_state().await
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        entries: S,
    ) -> io::Result<()> {
        self.0.apply(entries).await
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.0.get_snapshot_builder().await
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, files: SnapshotFiles) -> io::Result<()> {
        let (mut export, mut import) = (files.unwrap(), store::receive_incoming(self.1.disk()).unwrap());
        while let Some(piece) = export.next_piece().unwrap() {
            import.write(&piece).unwrap();
        }
        import.finish().unwrap();
        self.0.install_snapshot(meta, None).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, SnapshotFiles>>> {
        self.0.get_current_snapshot().await
    }
}

struct Builder;

impl StoreBuilder<Types, RaftLog, Copying> for Builder {
    async fn build(&self) -> Result<((), RaftLog, Copying), StorageError<Types>> {
        let machine =
            Arc::new(FakeMachine { host: 0, disk: FakeDisk::new(0, 1 << 30), shared: Arc::default() });
        let opener =
            Opener { machine: machine.clone(), meter: Meter::new(u64::MAX, || ()), free_disk_limit: None };
        let ((store, _), (log, index)) =
            (opener.open_replica().unwrap(), open_log(&opener, |_| Ok(())).unwrap());
        Ok((
            (),
            RaftLog::new(log, index),
            Copying(Replica::new(opener, Arc::new(store), Position::default()), machine),
        ))
    }
}

#[tokio::test(start_paused = true)]
async fn openrafts_own_suite_passes() {
    Suite::test_all(Builder).await.unwrap();
}

fn entry(index: u64, proposal: Proposal) -> Entry {
    Entry {
        log_id: LogId::new(LeaderId { term: 2, node_id: 3 }, index),
        payload: openraft::EntryPayload::Normal(proposal),
    }
}

fn round(epoch: u64, number: u64) -> Proposal {
    let changes = vec![9].into();
    Proposal::Round(Round { epoch, number, time_us: 6, next_id: 7, next_seq: 8, is_last: false, changes })
}

/// openraft's own types are part of what is stored, so an upgrade of it must leave these bytes readable.
#[test]
fn the_format_is_as_released() {
    let (entry, members) = (entry(4, round(5, 0)), std::collections::BTreeMap::from([(3, member(0))]));
    let membership = StoredMembership::new(Some(entry.log_id), members.into());
    let position =
        Position { cluster: 1, applied: Some(entry.log_id), membership, time_us: 9, ..Position::default() };

    assert_eq!(encode(&entry), [2, 3, 4, 1, 1, 5, 0, 6, 7, 8, 0, 1, 9]);
    assert_eq!(encode(&Vote::new_committed(2, 3)), [2, 3, 1]);
    assert_eq!(
        encode(&position),
        b"\x01\x01\x02\x03\x04\x01\x02\x03\x04\x01\x01\x03\x01\x03\x01a\x03a:1\0\0\0\0\x09"
    );
}

#[test]
fn a_round_counts_once_and_only_after_all_before_it_in_its_epoch() {
    let proposals =
        [Proposal::Begin, round(0, 1), round(0, 0), round(0, 0), round(0, 1), Proposal::Begin, round(0, 2)];
    let mut position = Position::default();

    let taken = (0..)
        .zip(proposals)
        .filter_map(|(index, it)| advance(&mut position, entry(index, it)).1.map(|_| index));

    assert_eq!(Vec::from_iter(taken), [2, 4]);
}

#[test]
fn a_large_transaction_is_spread_over_rounds_and_confirmed_by_the_last() {
    let (store, opened, _stepper) =
        Store::stepped(Arc::new(FakeDisk::new(0, 1 << 30)), store::Options::default()).unwrap();
    let ((front, submissions), group) = (store.front(), NonZeroU64::new(5).unwrap());
    let (mut line, mut receipt) = (Line::new(1, submissions, &opened, &Arc::default()), Receipt::default());
    let message = || Message::from(vec![0; 100_000]);
    let enqueue =
        |seq| Op::Enqueue { scope: 1, seq, meta: 0, message: message(), durable: true, group: Some(group) };
    let ops = (0..40).map(enqueue).chain([Op::Commit { group }]).collect();
    front.submit(&mut Batch { ops, shares: vec![receipt.share()] });

    let mut sizes: Vec<usize> = Vec::new();
    while let Poll::Ready(round) = line.poll_round(&store, Waker::noop()) {
        assert!(receipt.try_take().is_none() && front.backlog_bytes() > 4_000_000);
        sizes.push(round.changes.len());
        line.commit(Vec::new(), &store);
    }

    assert!(!receipt.try_take().unwrap().failed);
    assert!(
        sizes.iter().sum::<usize>() > 4_000_000 && sizes.iter().all(|bytes| *bytes < 1 << 20),
        "{sizes:?}"
    );
}
