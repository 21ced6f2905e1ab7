//! The `leveret` command: its flags, and a module for each subcommand.
//!
//! Results go to standard output and progress to standard error. A failure is one line that says what
//! to do, with exit status 1, or 2 for a bad flag or setting.

mod admin;
mod backup;
mod client;
mod cluster;
mod columns;
mod consume;
mod definitions;
mod perf;
mod publish;
mod queues;
mod repair;
mod search;
mod serve;
mod shovels;
mod status;
mod target;
mod terminal;
mod transfer;

use std::fmt::Display;
use std::process::ExitCode;

use clap::error::ErrorKind as UsageKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::error::{Error, ErrorKind};

/// An AMQP 0-9-1 message broker, and tools for any such broker
#[derive(Parser)]
#[command(name = "leveret", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Options),
    Status(status::Options),
    Health(status::HealthOptions),
    Queues(queues::ListOptions),
    Publish(publish::Options),
    Consume(consume::Options),
    Peek(queues::PeekOptions),
    Purge(queues::PurgeOptions),
    Pause(queues::PauseOptions),
    /// Let a queue that is paused deliver again
    Resume(queues::PauseOptions),
    Find(search::FindOptions),
    Remove(search::RemoveOptions),
    Redrive(search::RedriveOptions),
    Move(transfer::Options),
    #[command(flatten)]
    Admin(admin::Command),
    Shovels(shovels::Options),
    #[command(subcommand)]
    Definitions(definitions::Command),
    #[command(subcommand)]
    Store(repair::Command),
    Backup(backup::Options),
    #[command(subcommand)]
    Cluster(cluster::Command),
    Perf(perf::Options),
    /// Print a script that completes these commands in a shell
    Completions {
        shell: Shell,
    },
}

/// Runs the command that the process's arguments name. It is here for the binary, and is not stable.
pub fn run_command() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(usage) if !usage.use_stderr() => usage.exit(),
        Err(usage) if usage.kind() == UsageKind::DisplayHelpOnMissingArgumentOrSubcommand => usage.exit(),
        Err(usage) => return usage_error(&one_line(&usage)),
    };
    let outcome = match arguments.command {
        Command::Serve(options) => match options.check() {
            Ok(broker) => broker.run(),
            Err(mistake) if mistake.kind() == ErrorKind::InvalidInput => return usage_error(&mistake),
            Err(failure) => Err(failure),
        },
        Command::Status(options) => status::run(&options),
        Command::Health(options) => status::health(&options),
        Command::Queues(options) => queues::list(&options),
        Command::Publish(options) => publish::run(&options),
        Command::Consume(options) => consume::run(&options),
        Command::Peek(options) => queues::peek(&options),
        Command::Purge(options) => queues::purge(&options),
        Command::Pause(options) => queues::set_paused(&options, true),
        Command::Resume(options) => queues::set_paused(&options, false),
        Command::Find(options) => search::find(&options),
        Command::Remove(options) => search::remove(&options),
        Command::Redrive(options) => search::redrive(&options),
        Command::Move(options) => transfer::run(&options),
        Command::Admin(command) => admin::run(command),
        Command::Shovels(options) => shovels::run(&options),
        Command::Definitions(command) => definitions::run(&command),
        Command::Store(command) => repair::run(&command),
        Command::Backup(options) => backup::run(&options),
        Command::Cluster(command) => cluster::run(&command),
        Command::Perf(options) => perf::run(&options),
        Command::Completions { shell } => print_completions(shell),
    };
    outcome.inspect_err(terminal::report).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn usage_error(mistake: &impl Display) -> ExitCode {
    terminal::print_error(mistake);
    ExitCode::from(2)
}

fn print_completions(shell: Shell) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "leveret", &mut script);
    terminal::print(String::from_utf8_lossy(&script).trim_end())
}

/// The cause and any tip, without the usage that follows them. clap quotes the argument that it could
/// not place, which may be a URL with a password.
fn one_line(usage: &clap::Error) -> String {
    let text = usage.to_string();
    let parts = text.trim_start_matches("error: ").split("\n\n");
    let parts = parts.take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let parts: Vec<String> =
        parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    format!("{}; see --help", client::without_login(&parts.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complaint(line: &str) -> String {
        one_line(&Arguments::try_parse_from(line.split(' ')).err().unwrap())
    }

    #[test]
    fn the_flags_are_consistent() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn a_misspelt_flag_gets_one_line_with_the_nearest_one() {
        let line = complaint("leveret perf --secnds 3");
        assert!(line.contains("'--seconds'") && !line.contains('\n') && !line.contains("Usage"), "{line}");
    }

    #[test]
    fn a_misplaced_url_is_quoted_without_its_password() {
        for line in ["leveret perf amqp://ann:hunter2@host", "leveret move jobs amqp://ann:hunter2@host"] {
            let line = complaint(line);
            assert!(line.contains("@host") && !line.contains("hunter2"), "{line}");
        }
    }
}
