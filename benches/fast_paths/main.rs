//! Each fast path beside the plain way of doing the same work. A fast path has to gain 5% to stay.
//!
//! Where no `FastPath` switches it off, the plain way is reached by an input that the fast path does not take. Then the
//! plain side also pays for finding that out. An argument picks the pairs whose names contain it.

mod protocol;
mod queues;
mod routes;
#[path = "../support/mod.rs"]
pub mod support;

use support::{Cost, Options, print_heading, quantile};

const MIN_GAIN: f64 = 0.05;
const COUNT: u64 = 51_200;

/// A fast path, and the plain way.
struct Pair {
    name: &'static str,
    /// What the plain side does instead.
    plain: &'static str,
    /// Passes that many messages, by the fast path if the flag is set.
    run: fn(bool, u64) -> Cost,
}

fn main() {
    let options = Options::from_args(9);
    print_heading(&[
        "Fast path",
        "Plain way",
        "Fast, ns (CPU)",
        "Plain, ns (CPU)",
        "Gain",
        "Spread",
        "Under 5%",
    ]);
    let pairs = [queues::PAIRS, routes::PAIRS, protocol::PAIRS].into_iter().flatten();
    for Pair { name, plain, run } in pairs.filter(|pair| options.wants(pair.name)) {
        let costs = options.by_turns(COUNT, &[&|count| run(true, count), &|count| run(false, count)]);
        let gains = costs[0].iter().zip(&costs[1]).map(|(fast, plain)| 1.0 - fast.wall_ns / plain.wall_ns);
        let [least, gain, most] = [0.0, 0.5, 1.0].map(|share| quantile(gains.clone(), share));
        let cell = |cost: Cost| format!("{:.1} ({:.1})", cost.wall_ns, cost.cpu_ns);
        println!(
            "| {name} | {plain} | {} | {} | {:.0}% | {:.0} to {:.0}% | {} |",
            cell(Cost::median(&costs[0])),
            cell(Cost::median(&costs[1])),
            gain * 100.0,
            least * 100.0,
            most * 100.0,
            if gain < MIN_GAIN { "yes" } else { "" },
        );
    }
    options.finish();
}
