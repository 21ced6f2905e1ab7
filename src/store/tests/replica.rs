//! Stores that follow one log: they agree whichever restarts, and can be copied and replaced whole.

use std::num::NonZeroU64;

use fastrand::Rng;

use super::model::{Model, Workload};
use super::*;
use crate::error::ErrorKind;
use crate::store::deferral::Deferral;

fn open_replica(disk: &FakeDisk) -> Result<(Log, Opened), Error> {
    Log::open_as(disk, SIZES, Role::Replica)
}

fn position(number: usize) -> Op {
    Op::Position(number.to_string().into_bytes())
}

fn shared(disk: &FakeDisk) -> Arc<dyn Disk> {
    Arc::new(disk.clone())
}

fn copy(log: &mut Log, mut import: Import) -> Result<(), Error> {
    let mut export = Export::new(log);
    while let Some(piece) = export.next_piece()? {
        piece.chunks(1000).try_for_each(|bytes| import.write(bytes))?;
    }
    import.finish()
}

/// A replica with one scope, whose messages are `seqs`.
fn replica_with(seqs: std::ops::Range<u64>) -> (FakeDisk, Log) {
    let disk = FakeDisk::new(seqs.start, 1 << 30);
    let (mut log, _) = open_replica(&disk).unwrap();
    assert!(write(&mut log, [position(0), create(1)]));
    for seq in seqs {
        assert!(write(&mut log, [enqueue(1, seq, vec![7; 9000])]));
        log.housekeep(false);
    }
    (disk, log)
}

#[test]
fn a_follower_that_loses_power_at_any_time_ends_up_as_its_leader() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let (mut leader, _) = open_replica(&FakeDisk::new(seed, 1 << 30)).unwrap();
        let disk = FakeDisk::new(seed, 1 << 30);
        let mut follower = open_replica(&disk).unwrap().0;
        let (mut model, mut workload) = (Model::default(), Workload::after(leader.state().next_ids()));
        let (mut entries, mut applied) = (Vec::<Option<Vec<u8>>>::new(), 0);
        let mut deferral = Deferral::default();
        for number in 1..=300 {
            let begins_epoch = number % 100 == 0;
            let ops = if begins_epoch { vec![Op::BeginEpoch] } else { workload.ops(&mut random, &model) };
            let mut changes = Changes::default();
            ops.iter().for_each(|op| (changes.push(op), model.apply(op)).0);
            entries.push((!begins_epoch).then(|| changes.into_bytes()));
            assert!(write(&mut leader, [position(number)].into_iter().chain(ops)));
            if random.u8(..20) == 0 {
                drop((follower, deferral.take()));
                disk.cut_power();
                let (log, opened) = open_replica(&disk).unwrap();
                (follower, applied) = (log, str::from_utf8(&opened.position).unwrap().parse().unwrap_or(0));
            }
            for entry in &entries[applied..] {
                applied += 1;
                let mut ops = vec![position(applied)];
                match entry {
                    Some(bytes) => Changes::decode(bytes, &mut ops).unwrap(),
                    None => ops.push(Op::BeginEpoch),
                }
                deferral.push(ops, 0);
            }
            if random.u8(..6) == 0 || number == 300 {
                follower.apply(&mut deferral.take().unwrap().0);
            }
            if random.u8(..4) == 0 {
                follower.flush();
                follower.housekeep(random.bool());
                leader.housekeep(random.bool());
            }
        }
        follower.flush();
        assert!(model.matches(&Contents::of(leader.contents())), "the leader of seed {seed}");
        assert!(model.matches(&Contents::of(follower.contents())), "the follower of seed {seed}");
    }
}

#[test]
fn a_message_that_is_soon_removed_is_never_written_and_its_seq_stays_used() {
    let (disk, options) = (FakeDisk::new(0, 1 << 30), Options { role: Role::Replica, ..Options::default() });
    let (store, _, mut stepper) = Store::stepped(shared(&disk), options).unwrap();
    let is_on_disk =
        |body: &[u8]| disk.files().values().any(|file| file.windows(body.len()).any(|it| it == body));
    for ops in [
        vec![position(1), create(1), enqueue(1, 5, "it waits"), enqueue(1, 90, "it is acked")],
        vec![position(2), remove(1, 6, u64::MAX)],
    ] {
        store.submit(&mut Batch { ops, shares: Vec::new() });
        stepper.step(std::time::Duration::from_millis(10));
    }
    for _ in 0..2 {
        stepper.step(std::time::Duration::from_secs(1));
    }

    assert_eq!(
        (is_on_disk(b"it waits"), is_on_disk(b"it is acked"), store.backlog_bytes()),
        (true, false, 0)
    );
    drop((stepper, store));
    let (_, opened) = open_replica(&disk).unwrap();
    assert_eq!((&opened.position[..], opened.next_seq), (&b"2"[..], 91));
}

#[test]
fn a_group_that_is_open_at_a_restart_can_still_commit() {
    let (disk, mut log) = replica_with(0..0);
    let (group, message) = (NonZeroU64::new(9).unwrap(), Message::from("half"));
    write(&mut log, [Op::Enqueue { scope: 1, seq: 5, meta: 0, message, durable: true, group: Some(group) }]);
    log.close().unwrap();

    let (mut log, _) = open_replica(&disk).unwrap();
    write(&mut log, [Op::Commit { group }, Op::BeginEpoch]);

    assert_eq!(Contents::of(log.contents()).seqs(1), [5]);
}

#[test]
fn a_refused_op_stops_a_replica() {
    let (_, mut log) = replica_with(3..4);
    assert!(!write(&mut log, [enqueue(1, 3, "again")]));
    assert_eq!((log.health(), log.fault().unwrap().error().kind()), (Health::Stopped, ErrorKind::Damaged));
}

#[test]
fn a_fan_out_travels_once() {
    let (message, mut changes) = (Message::from(vec![1; 10_000]), Changes::default());
    let ops: Vec<Op> = (1..=100).map(|scope| enqueue(scope, 0, message.clone())).collect();
    ops.iter().for_each(|op| changes.push(op));
    let (bytes, mut decoded) = (changes.into_bytes(), Vec::new());

    Changes::decode(&bytes, &mut decoded).unwrap();

    assert!(bytes.len() < 20_000);
    assert!(matches!(&decoded[99], Op::Enqueue { scope: 100, message, .. } if message.holders() == 100));
    assert!(Changes::decode(&bytes[..bytes.len() - 1], &mut decoded).is_err());
}

#[test]
fn a_copy_opens_alone_and_a_nodes_own_folder_does_not() {
    let ((disk, mut log), backup) = (replica_with(0..30), FakeDisk::new(1, 1 << 30));
    disk.put_file("raft/manifest", b"");
    copy(&mut log, Import::new(shared(&backup)).unwrap()).unwrap();
    log.close().unwrap();
    backup.cut_power();

    assert!(open_log(&disk).err().unwrap().to_string().contains("belongs to a node of a cluster"));
    let (log, opened) = open_log(&backup).unwrap();
    assert!(!opened.clean && opened.position.is_empty());
    assert_eq!(Contents::of(opened).seqs(1), Vec::from_iter(0..30));
    log.close().unwrap();
    assert!(open_replica(&backup).unwrap().1.position.is_empty());
}

#[test]
fn a_copy_keeps_only_the_files_that_it_has_yet_to_read() {
    let ((disk, mut log), backup) = (replica_with(0..60), FakeDisk::new(1, 1 << 30));
    let (mut export, mut import) = (Export::new(&mut log), Import::new(shared(&backup)).unwrap());
    let segments_after_cleaning = |log: &mut Log| {
        (0..20).for_each(|_| _ = log.housekeep(true));
        disk.files().keys().filter(|name| name.ends_with(".log")).count()
    };
    let copied = log.segments().count();
    assert!(copied > 2);
    for seq in 60..180 {
        assert!(write(&mut log, [enqueue(1, seq, vec![7; 9000])]));
        log.housekeep(false);
    }
    assert!(write(&mut log, [remove(1, 0, 179)]));

    assert_eq!(segments_after_cleaning(&mut log), copied + 1);
    while let Some(piece) = export.next_piece().unwrap() {
        import.write(&piece).unwrap();
    }

    assert_eq!(segments_after_cleaning(&mut log), 1);
    import.finish().unwrap();
    assert_eq!(contents_of(&backup).seqs(1), Vec::from_iter(0..60));
}

#[test]
fn a_copy_opens_no_file_once_its_store_has_closed() {
    let (_, mut log) = replica_with(0..30);
    let mut export = Export::new(&mut log);
    export.next_piece().unwrap();
    log.close().unwrap();
    assert_eq!(export.next_piece().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_damaged_or_short_copy_never_becomes_a_store() {
    let (_, mut log) = replica_with(0..30);
    let mut export = Export::new(&mut log);
    let stream: Vec<u8> = std::iter::from_fn(|| export.next_piece().unwrap()).flatten().collect();
    let mut flipped = stream.clone();
    flipped[stream.len() - 5000] ^= 1;

    for bad in [&stream[..stream.len() - 1], &stream[..3], &flipped, b"<html>no</html>"] {
        let disk = FakeDisk::new(0, 1 << 30);
        let mut import = Import::new(shared(&disk)).unwrap();
        assert_eq!(import.write(bad).and_then(|()| import.finish()).unwrap_err().kind(), ErrorKind::Damaged);
        assert!(!disk.files().contains_key("manifest"));
    }
}

#[test]
fn a_power_cut_while_a_snapshot_is_adopted_leaves_the_old_store_or_the_new() {
    let (_, mut leader) = replica_with(100..130);
    for changes in 0.. {
        let (disk, old) = replica_with(changes..changes + 20);
        old.close().unwrap();
        copy(&mut leader, receive_incoming(shared(&disk)).unwrap()).unwrap();
        disk.go_down_after(changes);
        let is_done = adopt_incoming(shared(&disk)).is_ok();
        disk.cut_power();

        finish_adoption(shared(&disk)).unwrap();

        let seqs = Contents::of(open_replica(&disk).unwrap().1).seqs(1);
        assert!(
            seqs == Vec::from_iter(100..130) || !is_done && seqs == Vec::from_iter(changes..changes + 20)
        );
        if is_done {
            return;
        }
    }
}

#[test]
fn what_is_set_aside_is_kept_whole_and_leaves_room_for_a_new_store() {
    let (disk, log) = replica_with(0..20);
    log.close().unwrap();
    disk.put_file("raft/manifest", b"vote");
    disk.put_file("damaged/older", b"");
    let kept = disk.files().into_iter().filter(|(name, _)| !name.starts_with("damaged/"));
    let expected: BTreeMap<_, _> = kept.map(|(name, bytes)| (format!("damaged/{name}"), bytes)).collect();

    set_aside(shared(&disk)).unwrap();

    disk.cut_power();
    assert!(disk.files() == expected);
    assert!(Contents::of(open_replica(&disk).unwrap().1).messages.is_empty());
}
