//! The library's side of the `dispatch` benchmark, as a line of JSON for each case. `scripts/compare` builds
//! this against two revisions, and runs them by turns.

pub mod support;

use support::cases::{self, Leveret};
use support::{Cost, Options};

fn main() {
    let options = Options::from_args(3);
    for case in cases::all::<Leveret>().iter().filter(|case| options.wants(case.name)) {
        let Cost { wall_ns, cpu_ns } = Cost::median(&options.by_turns(case.count, &[&case.run])[0]);
        println!(r#"{{"case":"{}","wall_ns":{wall_ns:.2},"cpu_ns":{cpu_ns:.2}}}"#, case.name);
    }
    options.finish();
}
