//! Commands that list and change what a broker has, for scripts. Each lists if it is given no verb.
//!
//! A `set` or `declare` can be repeated. A change prints nothing if it succeeds.

mod events;
mod exchanges;
mod globals;
mod limits;
mod output;
mod password;
mod permissions;
mod policies;
mod reset;
mod users;
mod vhosts;

use clap::Subcommand;

use crate::error::Error;

#[derive(Subcommand)]
pub(super) enum Command {
    Users(users::Options),
    Vhosts(vhosts::Options),
    Permissions(permissions::Options),
    Policies(policies::Options),
    Exchanges(exchanges::Options),
    Limits(limits::Options),
    GlobalParameters(globals::Options),
    Events(events::Options),
}

pub(super) fn run(command: Command) -> Result<(), Error> {
    match command {
        Command::Users(options) => users::run(options),
        Command::Vhosts(options) => vhosts::run(options),
        Command::Permissions(options) => permissions::run(options),
        Command::Policies(options) => policies::run(options),
        Command::Exchanges(options) => exchanges::run(options),
        Command::Limits(options) => limits::run(options),
        Command::GlobalParameters(options) => globals::run(options),
        Command::Events(options) => events::run(&options),
    }
}
