//! Drives a real queue with random mixes of all its options, beside a simple model of it.
//!
//! `LEVERET_MODEL_STEPS` sets the number of steps. A failure prints its seed, and `LEVERET_MODEL_SEED`
//! starts from there.

mod model;
mod on_call;
mod options;
mod rig;
mod run;
mod steering;

use std::panic::{AssertUnwindSafe, catch_unwind};

use options::Mix;
use run::Run;

const STEPS_PER_RUN: u64 = 250;
const QUICK_STEPS: u64 = 25_000;
/// How much of a failed run is printed.
const TOLD_STEPS: usize = 40;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn a_queue_with_any_mix_of_options_does_what_its_model_does() {
    compare_runs(Mix::Basic, true);
}

#[test]
fn it_does_so_too_when_it_is_steered() {
    compare_runs(Mix::Steered, true);
}

#[test]
fn it_does_the_same_when_no_message_may_skip_the_rules() {
    compare_runs(Mix::Basic, false);
}

#[test]
fn a_timeout_dead_letters_in_the_queues_order() {
    compare_run(1416, Mix::Basic, true);
}

#[test]
fn a_find_sees_a_message_that_came_back_from_the_direct_path() {
    compare_run(119, Mix::Steered, true);
}

#[test]
fn the_room_that_a_replacement_frees_is_used_at_once() {
    compare_run(172, Mix::Steered, true);
}

#[test]
fn nothing_expires_while_the_oldest_is_read_to_be_dropped() {
    compare_run(280, Mix::Steered, true);
}

#[test]
fn a_redrive_holds_its_keys_until_it_commits() {
    compare_run(849, Mix::Steered, true);
}

#[test]
fn a_search_sees_a_message_that_is_parked_meanwhile() {
    compare_run(326, Mix::Steered, true);
}

#[test]
fn messages_expire_behind_a_key_after_a_replacement_has_freed_another() {
    compare_run(1232, Mix::Steered, true);
}

fn compare_runs(mix: Mix, has_fast_paths: bool) {
    let first = setting("LEVERET_MODEL_SEED").unwrap_or(0);
    let runs = setting("LEVERET_MODEL_STEPS").unwrap_or(QUICK_STEPS).div_ceil(STEPS_PER_RUN);
    (first..first + runs).for_each(|seed| compare_run(seed, mix, has_fast_paths));
}

fn compare_run(seed: u64, mix: Mix, has_fast_paths: bool) {
    let mut run = Run::new(seed, mix, has_fast_paths);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        (1..STEPS_PER_RUN).for_each(|_| run.step());
        run.restart();
        run.compare();
    }));
    if outcome.is_err() {
        let story = run.story[run.story.len().saturating_sub(TOLD_STEPS)..].join("\n");
        let kept: Vec<String> = run.model.kept.iter().map(|kept| format!("{kept:?}")).collect();
        println!("{:?}\n\nThe last steps:\n{story}\n\nThe model holds:\n{}", run.options, kept.join("\n"));
        panic!("the queue and its model differ; replay with LEVERET_MODEL_SEED={seed}");
    }
}
