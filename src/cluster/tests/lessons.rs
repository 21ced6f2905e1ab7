//! A story for each fault that another replicated system has shipped, and for what the random ones do not time.

use std::time::Duration;

use super::world::{World, member};
use crate::cluster::node::{self, Node, Report};
use crate::sync::lock;

/// A cluster that has confirmed some messages, with its leader and the two others.
fn cluster(seed: u64) -> (World, [usize; 3]) {
    let mut world = World::new(seed, false);
    world.pass(1000);
    assert_eq!(world.leader(), Some(0), "the first in the list leads first");
    (world, [0, 1, 2])
}

fn confirms(world: &World) -> usize {
    lock(&world.ledger).confirmed.len()
}

fn elections(world: &World) -> u64 {
    world.report().unwrap().elections
}

fn log_bytes(world: &World, host: usize) -> usize {
    world.hosts[host]
        .disk
        .files()
        .iter()
        .filter(|(name, _)| name.starts_with("raft/"))
        .map(|(_, bytes)| bytes.len())
        .sum()
}

#[test]
fn what_was_confirmed_outlives_a_power_cut_of_all() {
    for seed in 0..3 {
        let (mut world, [leader, first, second]) = cluster(seed);
        world.until_confirm();
        [leader, first, second].into_iter().for_each(|host| world.cut_power(host));
        // The old leader's copy must not be needed.
        world.wipe(leader);
        world.reckon();
    }
}

#[test]
fn a_node_with_a_damaged_file_wins_no_election() {
    for is_raft in [true, false] {
        let (mut world, [leader, lagging, damaged]) = cluster(1);
        world.isolate(lagging);
        world.pass(1000);
        world.kill(leader);
        world.damage(damaged, |name| name.starts_with("raft/") == is_raft);
        lock(&world.shared).network.cuts.clear();
        let engines = lock(&world.ledger).engines;
        world.start(damaged);

        world.pass(4000);

        assert_eq!(lock(&world.ledger).engines, engines);
        assert!(
            !world.hosts[damaged].disk.files().keys().any(|name| name.starts_with("damaged/")),
            "there is no leader yet"
        );
        world.reckon();
        assert!(lock(&world.ledger).seen.contains_key("a node has set damaged files aside"));
    }
}

#[test]
fn a_node_that_has_lost_its_disk_makes_no_majority_with_one_that_lags() {
    let (mut world, [leader, lagging, wiped]) = cluster(2);
    world.isolate(lagging);
    world.pass(1000);
    world.kill(leader);
    world.wipe(wiped);
    lock(&world.shared).network.cuts.clear();
    world.start(wiped);

    world.pass(4000);

    assert_eq!(lock(&world.ledger).engines, 1);
    world.reckon();
}

#[test]
fn a_node_whose_folder_is_put_back_from_a_copy_starts_afresh() {
    let (mut world, [_, restored, _]) = cluster(3);
    let copy = world.hosts[restored].disk.files();
    world.pass(600);
    world.wipe(restored);
    copy.iter().for_each(|(name, bytes)| world.hosts[restored].disk.put_file(name, bytes));
    world.hosts[restored].is_damaged = true;

    world.reckon();

    assert!(lock(&world.ledger).seen.contains_key("a node has set damaged files aside"));
}

#[test]
fn removing_a_node_amid_kills_and_partitions_loses_nothing() {
    for delay_ms in [10, 40, 80] {
        let (mut world, [leader, first, second]) = cluster(delay_ms);
        lock(&world.ledger).has_fourth_host = true;
        world.start(3);
        world.pass(200);
        world.command(leader, async |node| node::add(&node, member(3)).await);
        world.until("four voters", |world| world.members().len() == 4 && world.is_healthy());

        world.command(leader, async move |node| node::remove(&node, &member(first).name).await);
        world.pass(delay_ms);
        world.kill(leader);
        world.isolate(second);
        world.pass(2000);

        world.reckon();
    }
}

#[test]
fn what_a_cut_off_leader_took_is_in_no_store() {
    let (mut world, [leader, ..]) = cluster(4);
    world.isolate(leader);
    world.pass(100);
    let first = lock(&world.ledger).published;
    let count = confirms(&world);
    world.pass(700);
    let uncommitted = first..lock(&world.ledger).published;
    assert!(!uncommitted.is_empty() && confirms(&world) == count);
    world.until_confirm();

    // This also compares the stores, seq by seq.
    world.reckon();

    assert!(!lock(&world.ledger).kept.iter().any(|id| uncommitted.contains(id)));
}

#[test]
fn a_leader_whose_disk_has_stalled_hands_over() {
    let (mut world, [leader, ..]) = cluster(5);
    lock(&world.shared).stalled_disks[leader] = true;

    let time = world.until("another leader", |world| world.leader().is_some_and(|host| host != leader));

    assert!(time < Duration::from_secs(5), "{time:?}");
    world.until_confirm();
    world.reckon();
}

#[test]
fn a_paused_follower_neither_stalls_the_leader_nor_fills_its_disk() {
    let (mut world, [leader, paused, _]) = cluster(6);
    world.hosts[paused].is_paused = true;
    let mut longest = Duration::ZERO;
    for _ in 0..300 {
        longest = longest.max(world.until_confirm());
    }
    let report = world.report().unwrap();

    assert!(longest < Duration::from_secs(1) && report.elections == 1, "{longest:?}");
    // Every entry takes a sector, and the oldest message has been in `kept` all along.
    assert!(log_bytes(&world, leader) < report.committed as usize * 4096 * 3 / 4);
    // So it is sent a snapshot, after which no acked message may be back when it leads.
    world.mend();
    world.settle();
    world.command(leader, async move |node| node::hand_over(&node, &member(paused).name));
    world.until("the handover", |world| world.leader() == Some(paused));
    world.reckon();
    assert!(!lock(&world.ledger).acked.is_empty());
}

#[test]
fn a_slow_follower_that_keeps_answering_pins_no_log() {
    let (mut world, [leader, slow, _]) = (0..).map(cluster).find(|it| it.0.volume_bytes == 4 << 20).unwrap();
    lock(&world.shared).network.trickle = Some((slow, 10));
    let (allowed_bytes, mut worst_lag) = (world.volume_bytes / 4, 0);

    for _ in 0..20 {
        world.pass(1000);
        let Report { log_bytes, members, .. } = world.report().unwrap();
        worst_lag = worst_lag.max(members[slow].lag);
        assert!(log_bytes < allowed_bytes * 5 / 4, "{log_bytes} of {allowed_bytes}");
    }

    assert!(worst_lag * 4096 > allowed_bytes * 5 / 4, "it has kept up: {worst_lag}, {allowed_bytes}");
    assert_eq!(world.leader(), Some(leader));
    world.reckon();
}

#[test]
fn one_old_message_pins_no_log() {
    let (mut world, hosts) = cluster(7);
    world.pass(25_000);
    let written_bytes = world.report().unwrap().committed as usize * 4096;

    assert!(hosts.into_iter().all(|host| log_bytes(&world, host) < written_bytes * 3 / 4));
    world.reckon();
    assert!(lock(&world.ledger).kept[0] < 10);
}

#[test]
fn what_was_unacked_at_an_election_is_delivered_again() {
    let (mut world, [leader, ..]) = cluster(8);
    let is_held = |world: &mut World| {
        let ledger = lock(&world.ledger);
        ledger
            .worked
            .iter()
            .filter(|id| ledger.confirmed.contains(id) && !ledger.acked.contains_key(id))
            .count()
            > 2
    };
    world.until("unacked messages", is_held);
    world.kill(leader);

    world.reckon();

    assert!(lock(&world.ledger).seen.contains_key("a redelivery"));
}

#[test]
fn a_kill_and_a_stop_are_followed_by_a_leader_before_any_timeout() {
    for end in [World::kill, World::stop] {
        let (mut world, [leader, ..]) = cluster(9);
        end(&mut world, leader);

        let time = world.until("another leader", |world| world.leader().is_some_and(|host| host != leader));

        assert!(time < Duration::from_millis(600), "{time:?}");
        world.reckon();
    }
}

#[test]
fn a_follower_that_comes_back_unseats_nobody() {
    let (mut world, [leader, first, _]) = cluster(10);
    for fault in
        [|world: &mut World| world.isolate(1), |world: &mut World| (world.cut(0, 1), world.cut(1, 0)).0]
    {
        fault(&mut world);
        world.pass(3000);
        assert!(world.ask(first, Node::fault).unwrap().is_some());
        world.mend();
        world.settle();
    }
    assert_eq!((world.leader(), elections(&world), lock(&world.ledger).engines), (Some(leader), 1, 1));
}

#[test]
fn a_leader_that_comes_back_from_a_kill_unseats_nobody() {
    let (mut world, _) = cluster(12);
    for engines in 2..8 {
        world.kill(world.leader().unwrap());
        world.until("another leader", |world| world.leader().is_some());
        world.mend();
        world.settle();
        assert_eq!(lock(&world.ledger).engines, engines);
    }
}

#[test]
fn a_new_leader_goes_on_with_the_old_ones_time_whatever_its_own_clock_says() {
    let (mut world, [leader, ..]) = cluster(11);
    assert!(world.hosts[1..3].iter().all(|host| host.wall_us.abs_diff(world.hosts[0].wall_us) > 10_000_000));
    world.kill(leader);
    world.until_confirm();

    let [(first_us, first), (second_us, second), ..] = lock(&world.ledger).starts[..] else {
        panic!("one engine")
    };
    assert!((second_us - first_us).abs_diff((second - first).as_micros() as u64) < 1_000_000);
}

#[test]
fn a_streams_own_files_reach_a_node_that_heals_and_it_serves_them_as_the_leader() {
    let (mut world, [leader, wiped, _]) = cluster(12);
    let has_file = |world: &World, host: usize| {
        world.hosts[host].disk.files().keys().any(|name| name.ends_with(".stream"))
    };
    world.until("a stream file", |world| (world.pass(500), has_file(world, leader)).1);
    world.wipe(wiped);
    world.start(wiped);
    world.pass(500);
    world.settle();
    assert!(has_file(&world, wiped));

    world.command(leader, async move |node| node::hand_over(&node, &member(wiped).name));
    world.until("the handover", |world| world.leader() == Some(wiped));

    world.reckon();
}
