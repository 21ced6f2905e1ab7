//! Each protocol of `sync` by itself. Loom also checks every access to a slot, a node or guarded state.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use leveret::internals::concurrent::{
    BiasedOwner, Gate, Generation, Held, Latch, Notices, Parker, ReadyList, Receipt, Snapshot, Spares, Stack,
    Turn, Verdict,
};

use crate::explore::{Fact, Wakes, assert_reached, explore, race, race3, reach, with};

/// A turn whose state is the commands that it has run.
type Log = Arc<Turn<Vec<u32>, u32>>;

fn run_all(mut held: Held<'_, Vec<u32>, u32>) {
    loop {
        while let Some(command) = held.next_command() {
            held.state().push(command);
        }
        match held.release(Gate::Shut) {
            Ok(()) => return,
            Err(kept) => held = kept,
        }
    }
}

fn send(turn: &Log, commands: &[u32]) {
    let mut spares = Spares::default();
    for command in commands {
        if let Some(mut held) = turn.try_hold(Gate::Shut) {
            held.state().push(*command);
            run_all(held);
        } else if let Some(held) = turn.submit(*command, Gate::Shut, &mut spares) {
            reach("a turn won by leaving a command");
            run_all(held);
        }
    }
}

fn commands_run(turn: &Log) -> Vec<u32> {
    turn.try_hold(Gate::Shut).expect("the turn is idle and its inbox empty").state().clone()
}

/// The tens of a value name its sender.
fn assert_once_in_each_senders_order(mut values: Vec<u32>, expected: &[u32]) {
    values.sort_by_key(|value| value / 10);
    assert_eq!(values, expected);
}

#[test]
fn a_turn_runs_every_command_once_in_each_senders_order() {
    explore(4, || {
        let turn: Log = Arc::new(Turn::new(Vec::new(), Gate::Shut));
        race(with(&turn, |turn| send(&turn, &[10, 11])), with(&turn, |turn| send(&turn, &[20, 21, 22])));
        assert_once_in_each_senders_order(commands_run(&turn), &[10, 11, 20, 21, 22]);
    });
    assert_reached(&["a turn won by leaving a command"]);
}

#[test]
fn a_turn_serves_three_senders() {
    explore(3, || {
        let turn: Log = Arc::new(Turn::new(Vec::new(), Gate::Shut));
        let sender = |commands: &'static [u32]| with(&turn, move |turn| send(&turn, commands));
        race3(sender(&[10]), sender(&[20, 21]), sender(&[30]));
        assert_once_in_each_senders_order(commands_run(&turn), &[10, 20, 21, 30]);
    });
}

#[test]
fn a_paused_turn_is_picked_up_by_whoever_comes_next() {
    explore(2, || {
        let turn: Log = Arc::new(Turn::new(Vec::new(), Gate::Shut));
        let pause = with(&turn, |turn| {
            if let Some(mut held) = turn.submit(10, Gate::Shut, &mut Spares::default()) {
                let first = held.next_command();
                held.state().extend(first);
                held.pause();
                turn.resume().map(run_all);
            }
        });
        let leave = with(&turn, |turn| {
            turn.leave(20, Gate::Shut, &mut Spares::default());
            turn.resume().map(run_all);
        });
        race3(pause, leave, with(&turn, |turn| send(&turn, &[30])));
        assert_once_in_each_senders_order(commands_run(&turn), &[10, 20, 30]);
    });
}

#[test]
fn a_stack_hands_over_every_value_once_in_each_pushers_order() {
    explore(3, || {
        let stack = Arc::new(Stack::default());
        let (_, _, mut taken) = race3(
            with(&stack, |stack| [10, 11].into_iter().for_each(|value| stack.push(value))),
            with(&stack, |stack| stack.push(20)),
            with(&stack, |stack| stack.take().collect::<Vec<u32>>()),
        );
        taken.extend(stack.take());
        assert_once_in_each_senders_order(taken, &[10, 11, 20]);
    });
}

#[test]
fn a_receipt_completes_only_after_every_share() {
    explore(3, || {
        let (mut receipt, wakes, stored) = (Receipt::default(), Arc::new(Wakes::default()), Fact::default());
        let (first, second, waker) = (receipt.share(), receipt.share(), wakes.waker());
        let refuse = with(&stored, move |stored| {
            let part = first.split();
            first.done();
            part.refuse(7);
            stored.establish();
            part.done();
        });
        let wait = with(&stored, move |stored| {
            let verdict = receipt.poll(&waker);
            assert!(verdict.is_pending() || stored.is_seen());
            (verdict, receipt)
        });
        let (_, _, (verdict, mut receipt)) = race3(refuse, move || drop(second), wait);
        let expected = Verdict { failed: true, refused: vec![7], ..Verdict::default() };
        match verdict {
            Poll::Ready(verdict) => assert_eq!(verdict, expected),
            Poll::Pending => assert_eq!((wakes.count(), receipt.try_take()), (1, Some(expected))),
        }
    });
}

/// Raises one key of a ready list.
type Raise = Arc<dyn Fn() + Send + Sync>;

fn by_waker(list: &mut ReadyList, key: usize) -> Raise {
    let waker = list.waker(key);
    Arc::new(move || waker.wake_by_ref())
}

fn by_bundle(list: &mut ReadyList, key: usize) -> Raise {
    let signal = list.bundled_signal(key);
    Arc::new(move || signal.wake())
}

#[test]
fn a_wake_always_reaches_a_sleeping_loop() {
    every_raise_reaches_a_sleeping_loop(by_waker);
}

#[test]
fn a_bundled_signal_always_reaches_a_sleeping_loop() {
    every_raise_reaches_a_sleeping_loop(by_bundle);
}

fn every_raise_reaches_a_sleeping_loop(raise_for: fn(&mut ReadyList, usize) -> Raise) {
    explore(2, move || {
        let wakes = Arc::new(Wakes::default());
        let mut list = ReadyList::new(wakes.waker());
        let raises = [raise_for(&mut list, 0), raise_for(&mut list, 1)];
        let work = [Fact::default(), Fact::default(), Fact::default()];
        // Work 0 and 2 belong to the same key, so that one wake may find it listed by the other.
        let post = |items: &'static [usize]| {
            with(&(raises.clone(), work.clone()), move |(raises, work)| {
                for item in items {
                    work[*item].establish();
                    raises[item % 2]();
                }
            })
        };
        let look = |list: &mut ReadyList, work: &[Fact; 3], seen: &mut [bool; 3]| {
            let mut keys = Vec::new();
            list.take(&mut keys);
            (0..3)
                .filter(|item| keys.contains(&(item % 2)))
                .for_each(|item| seen[item] |= work[item].is_seen());
        };
        let run = with(&work, move |work| {
            let mut seen = [false; 3];
            look(&mut list, &work, &mut seen);
            (list.prepare_to_sleep(), list, seen)
        });
        let (_, _, (is_asleep, mut list, mut seen)) = race3(post(&[0, 1]), post(&[2]), run);
        if !is_asleep || wakes.count() > 0 {
            look(&mut list, &work, &mut seen);
        }
        assert_eq!(seen, [true; 3]);
    });
}

/// Whatever the other raiser has got to, the second's own raise is enough to list the key and end the sleep.
#[test]
fn a_raise_that_stops_halfway_holds_up_no_other() {
    explore(4, || {
        let wakes = Arc::new(Wakes::default());
        let mut list = ReadyList::new(wakes.waker());
        let waker = list.waker(7);
        assert!(list.prepare_to_sleep());
        let second = with(&(waker.clone(), wakes), move |(waker, wakes)| {
            let mut keys = Vec::new();
            waker.wake_by_ref();
            list.take(&mut keys);
            assert!(keys.contains(&7) && wakes.count() > 0);
            reach(if keys.len() > 1 { "a proxy beside its flag" } else { "one key" });
            list
        });
        race(with(&waker, Waker::wake), second);
    });
    assert_reached(&["a proxy beside its flag", "one key"]);
}

/// The same, where the other raiser has another bit of the same flag.
#[test]
fn a_bundled_raise_that_stops_halfway_holds_up_no_other() {
    explore(4, || {
        let wakes = Arc::new(Wakes::default());
        let mut list = ReadyList::new(wakes.waker());
        let (other, own) = (list.bundled_signal(6), list.bundled_signal(7));
        assert!(list.prepare_to_sleep());
        let second = with(&(own, wakes), move |(own, wakes)| {
            let mut keys = Vec::new();
            own.wake();
            list.take(&mut keys);
            assert!(keys.contains(&7) && wakes.count() > 0);
            reach(if keys.contains(&6) { "both keys" } else { "its own key" });
            (list, keys)
        });
        let (_, (mut list, mut keys)) = race(with(&other, |other| other.wake()), second);
        list.take(&mut keys);
        keys.sort_unstable();
        assert_eq!(keys, [6, 7]);
    });
    assert_reached(&["both keys", "its own key"]);
}

#[test]
fn a_parked_thread_sees_what_came_before_its_wake() {
    explore(4, || {
        let shared = Arc::new((Fact::default(), Parker::default()));
        let wake = with(&shared, |shared| {
            shared.0.establish();
            shared.1.unpark();
        });
        let sleep = with(&shared, |shared| {
            while let seen = shared.1.wake_count()
                && !shared.0.is_seen()
            {
                shared.1.park(seen, None);
            }
        });
        race(wake, sleep);
    });
}

#[test]
fn a_wake_that_races_with_the_end_of_its_loop_leaks_nothing() {
    explore(4, || {
        let wakes = Arc::new(Wakes::default());
        let list = ReadyList::new(wakes.waker());
        let waker = list.waker(0);
        race(move || (0..2).for_each(|_| waker.wake_by_ref()), move || drop(list));
        assert_eq!(Arc::strong_count(&wakes), 1);
    });
}

#[test]
fn a_generation_is_never_ahead_of_what_it_counts() {
    explore(4, || {
        let shared = Arc::new((Generation::default(), Snapshot::new(0)));
        let change = with(&shared, |shared| {
            for changes in 1..=2 {
                shared.1.store(changes);
                shared.0.advance();
            }
        });
        race(change, with(&shared, |shared| assert!(shared.0.get() <= **shared.1.load())));
    });
}

#[test]
fn a_listener_sees_a_change_or_is_woken() {
    explore(4, || {
        let (shared, wakes) = (Arc::new((Fact::default(), Notices::default())), Arc::new(Wakes::default()));
        let change = with(&shared, |shared| {
            shared.0.establish();
            shared.1.post();
        });
        let listen = with(&(Arc::clone(&shared), wakes.waker()), |(shared, waker)| {
            shared.1.listen(&waker);
            shared.0.is_seen()
        });
        assert!(race(change, listen).1 || wakes.count() == 1);
    });
}

#[test]
fn a_latch_shows_all_that_came_before_it() {
    explore(4, || {
        let shared = Arc::new((Fact::default(), Latch::default()));
        let set = with(&shared, |shared| {
            shared.0.establish();
            shared.1.set(());
        });
        race(set, with(&shared, |shared| assert!(shared.1.get().is_none() || shared.0.is_seen())));
    });
}

#[test]
fn a_biased_arc_drops_its_value_once_and_after_every_use() {
    struct Value([Fact; 3], Arc<AtomicUsize>);

    impl Drop for Value {
        fn drop(&mut self) {
            assert!(self.0.iter().all(Fact::is_seen));
            self.1.fetch_add(1, Relaxed);
        }
    }

    explore(3, || {
        let drops = Arc::new(AtomicUsize::new(0));
        let mut owner = BiasedOwner::new(Value(Default::default(), Arc::clone(&drops)));
        let (first, second) = (owner.new_ref(), owner.new_ref());
        race3(
            move || first.0[0].establish(),
            move || second.0[1].establish(),
            move || owner.new_ref().0[2].establish(),
        );
        assert_eq!(drops.load(Relaxed), 1);
    });
}
