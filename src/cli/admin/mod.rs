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

use clap::{Args, Subcommand};

use self::output::Format;
use crate::error::Error;

#[derive(Subcommand)]
pub(super) enum Command {
    /// List, add, change or delete users, or reset a lost password
    Users(users::Options),
    /// List, add, change or delete virtual hosts
    Vhosts(vhosts::Options),
    /// List, set or take away what users may do in a virtual host
    Permissions(permissions::Options),
    /// List, set or delete policies
    Policies(policies::Options),
    /// List, declare or delete exchanges
    Exchanges(exchanges::Options),
    /// List, set or delete the limits of virtual hosts and users
    Limits(limits::Options),
    /// List, set or delete global parameters, which hold any JSON for your own tools
    GlobalParameters(globals::Options),
    Events(events::Options),
}

/// The options of a command that has verbs. Its flags may stand on either side of the verb.
#[derive(Args)]
#[command(mut_args(|flag| flag.global(true)))]
pub(super) struct Group<Verb: Subcommand, Target: Args> {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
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
