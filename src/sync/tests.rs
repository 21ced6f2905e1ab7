//! The `unsafe` code on real threads. Loom checks its orderings; these let Miri check its pointers.

use std::sync::Arc;
use std::task::Waker;
use std::thread;

use super::*;

const COUNT: usize = if cfg!(miri) { 40 } else { 2000 };

fn run_all(mut held: Held<'_, Vec<usize>, Box<usize>>) {
    loop {
        while let Some(command) = held.next_command() {
            held.state().push(*command);
        }
        let Err(kept) = held.release(Gate::Open) else { return };
        held = kept;
    }
}

#[test]
fn a_turn_runs_the_commands_of_threads_that_pause_it() {
    let turn = Turn::new(Vec::new(), Gate::Open);
    thread::scope(|scope| {
        for sender in 0..3 {
            let turn = &turn;
            scope.spawn(move || {
                let mut spares = Spares::default();
                for command in sender * COUNT..(sender + 1) * COUNT {
                    let held = turn.submit(Box::new(command), Gate::Shut, &mut spares);
                    held.into_iter().for_each(if command % 5 == 0 { Held::pause } else { run_all });
                }
                turn.resume().map(run_all);
            });
        }
    });
    let mut run = turn.try_hold(Gate::Open).unwrap().state().clone();
    run.sort_by_key(|command| command / COUNT);
    assert_eq!(run, Vec::from_iter(0..3 * COUNT));
}

#[test]
fn a_dropped_turn_frees_its_commands_wherever_they_wait() {
    let (value, turn, mut spares) = (Arc::new(()), Turn::new((), Gate::Open), Spares::default());
    (0..600).for_each(|_| turn.leave(Arc::clone(&value), Gate::Shut, &mut spares));
    let mut held = turn.resume().unwrap();
    (0..590).for_each(|_| drop(held.next_command()));
    held.pause();
    turn.leave(Arc::clone(&value), Gate::Shut, &mut spares);
    assert_eq!(Arc::strong_count(&value), 12);

    drop(turn);

    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_sleeping_owner_hears_of_every_value_on_its_stacks() {
    let stacks: [Stack<Box<usize>>; 2] = Default::default();
    let parker = Arc::new(Parker::default());
    let mut list = ReadyList::new(Arc::clone(&parker).into());
    let wakers: [Waker; 2] = [list.waker(0), list.waker(1)];
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for value in 0..COUNT {
                    stacks[value % 2].push(Box::new(value));
                    wakers[value % 2].wake_by_ref();
                }
            });
        }
        let (mut keys, mut taken) = (Vec::new(), Vec::new());
        while taken.len() < 2 * COUNT {
            let seen = parker.wake_count();
            if list.prepare_to_sleep() {
                parker.park(seen, None);
            }
            list.take(&mut keys);
            taken.extend(keys.drain(..).flat_map(|key| stacks[key].take()).map(|value| *value));
        }
        drop(list);
        taken.sort_unstable();
        assert!(taken.into_iter().eq((0..COUNT).flat_map(|value| [value; 2])));
    });
}

#[test]
fn bundled_signals_list_just_the_keys_that_were_raised_once_each() {
    let mut list = ReadyList::new(Waker::noop().clone());
    let signals: Vec<Signal> = (0..100).map(|key| list.bundled_signal(key)).collect();
    signals[33].set_key(1033);
    let mut keys = Vec::new();

    [99, 31, 0, 33, 32, 31].into_iter().for_each(|at| signals[at].wake());
    list.take(&mut keys);

    assert_eq!(std::mem::take(&mut keys), [99, 0, 31, 32, 1033]);
    signals[1].wake();
    list.take(&mut keys);
    assert_eq!(keys, [1]);
    assert!(list.prepare_to_sleep());
}
