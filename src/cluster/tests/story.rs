//! The story of one seed: what goes wrong, and when it is mended.

use super::ledger::Ledger;
use super::world::{World, member};
use crate::cluster::node;
use crate::sync::lock;

pub fn run(seed: u64, is_loud: bool) -> Ledger {
    let mut world = World::new(seed, is_loud);
    for _ in 0..fastrand::u8(2..6) {
        world.pass(fastrand::u64(..500));
        harm(&mut world);
        world.pass([50, 300, 750, 900, 1450, 2000][fastrand::usize(..6)]);
        if fastrand::u8(..3) > 0 {
            world.mend();
        }
    }
    world.reckon();
    std::mem::take(&mut *lock(&world.ledger))
}

fn harm(world: &mut World) {
    let leader = world.leader();
    let host = leader.filter(|_| fastrand::bool()).unwrap_or_else(|| fastrand::usize(..3));
    let (other, kind) = ((host + fastrand::usize(1..3)) % 3, fastrand::u8(..19));
    // A cluster outlives the loss of a minority's disks, and damage that has not been found yet counts as one.
    let may_lose_disk = world.is_healthy() && world.hosts.iter().all(|host| !host.is_damaged);
    world.say(format_args!("fault {kind} on {host}, or with {other}"));
    match kind {
        0 | 1 => world.kill(host),
        2 => world.cut_power(host),
        3 => (0..4).for_each(|host| world.cut_power(host)),
        4 => world.stop(host),
        5 | 6 => world.hosts[host].is_paused = true,
        7..10 => world.isolate(host),
        10 => (0..4).filter(|from| *from != host).for_each(|from| world.cut(from, host)),
        11 => (world.cut(host, other), world.cut(other, host)).0,
        12 => {
            lock(&world.shared).stalled_disks[host] = true;
            world.pass(fastrand::u64(..3000));
        }
        13 => {
            lock(&world.ledger).has_full_disks = true;
            world.hosts[host].disk.leave_free(Some(fastrand::u64(..50_000)));
        }
        14 | 15 if may_lose_disk => {
            lock(&world.ledger).count("a lost disk");
            world.wipe(host);
        }
        16 if may_lose_disk => world.damage(host, {
            let is_raft = fastrand::bool();
            move |name| name.starts_with("raft/") == is_raft
        }),
        17 => leader.into_iter().for_each(|leader| {
            world.command(leader, async move |node| node::hand_over(&node, &member(other).name));
        }),
        _ => leader.into_iter().for_each(|leader| change_membership(world, leader)),
    }
}

/// Adds the host that is not a member, or removes one of four. Another fault follows before that has ended.
fn change_membership(world: &mut World, leader: usize) {
    let members = world.members();
    match (0..4).find(|host| !members.contains(host)) {
        Some(outsider) => {
            lock(&world.ledger).has_fourth_host = true;
            if world.hosts[outsider].process.is_none() {
                world.start(outsider);
                world.pass(100);
            }
            lock(&world.ledger).count("an addition");
            world.command(leader, async move |node| node::add(&node, member(outsider)).await);
        }
        None => {
            lock(&world.ledger).count("a removal");
            let name = member(fastrand::usize(..4)).name;
            world.command(leader, async move |node| node::remove(&node, &name).await);
        }
    }
    world.pass(fastrand::u64(..900));
    harm(world);
}
