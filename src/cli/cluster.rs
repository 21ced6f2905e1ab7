//! `leveret cluster`: shows and changes a cluster's members.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Subcommand;
use indicatif::HumanBytes;
use serde_json::json;

use super::client::{Api, segment, typed};
use super::columns::{Align, counted, number, table};
use super::target::OverHttp;
use super::terminal;
use crate::error::{Error, ErrorKind};
use crate::management::json::{Cluster, Member};

const POLL_PAUSE: Duration = Duration::from_millis(100);
const HANDOVER_PATIENCE: Duration = Duration::from_secs(15);

/// Show a cluster's nodes, add or remove one, or move the lead
#[derive(Subcommand)]
pub(super) enum Command {
    /// Show each node's role, health and lag. Exits with 1 unless all are healthy
    Status {
        #[command(flatten)]
        broker: OverHttp,
        /// Print the API's answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Add a node that is running on an empty folder, and wait until it has caught up and votes
    Add {
        #[command(flatten)]
        broker: OverHttp,
        /// The node's own entry in its --peers
        #[arg(value_name = "NAME=HOST:PORT")]
        member: String,
    },
    /// Take a node out for good. It need not be running
    Remove {
        #[command(flatten)]
        broker: OverHttp,
        /// The node's name
        name: String,
    },
    /// Have a node lead. Every client's connection is closed
    Lead {
        #[command(flatten)]
        broker: OverHttp,
        /// The node's name
        name: String,
    },
    /// Make a stopped node's folder a single broker's, when its cluster's majority is gone for good. What that node
    /// had not received is lost
    Detach {
        /// The node's data folder
        dir: PathBuf,
    },
}

pub(super) fn run(command: &Command) -> Result<(), Error> {
    match command {
        Command::Status { broker, json } => status(&broker.api()?, *json),
        Command::Add { broker, member } => add(&broker.api()?, member),
        Command::Remove { broker, name } => {
            let name = without_prefix(name);
            broker
                .api()?
                .delete(&format!("/api/cluster/members/{}", segment(name)))
                .map_err(without_advice)?;
            terminal::print(format_args!(
                "removed {}; stop that node, and delete its folder",
                terminal::escaped(name)
            ))
        }
        Command::Lead { broker, name } => lead(&broker.api()?, without_prefix(name)),
        Command::Detach { dir } => detach(dir),
    }
}

/// `leveret status` and the API's list of nodes show a name with this before it.
fn without_prefix(name: &str) -> &str {
    name.strip_prefix("leveret@").unwrap_or(name)
}

/// These routes say themselves what is missing.
fn without_advice(error: Error) -> Error {
    match error.to_string().split_once("; check that this is the port") {
        Some((cause, _)) if error.kind() == ErrorKind::NotFound => Error::new(error.kind(), cause),
        _ => error,
    }
}

fn status(api: &Api, as_json: bool) -> Result<(), Error> {
    let answer = api.get("/api/cluster").map_err(without_advice)?;
    let cluster: Cluster = typed(&answer);
    if as_json {
        terminal::print_json(&answer)?;
    } else {
        let row = |it: &Member| {
            let (version, free) = if it.online {
                (it.version.clone(), HumanBytes(it.disk_free).to_string())
            } else {
                Default::default()
            };
            let state = it.fault.clone().unwrap_or_else(|| "healthy".into());
            [it.name.clone(), it.address.clone(), it.role.clone(), number(it.lag), free, version, state]
        };
        let head = ["NODE", "ADDRESS", "ROLE", "LAG", "DISK FREE", "VERSION", "STATE"].map(String::from);
        let aligns =
            [Align::Left, Align::Left, Align::Left, Align::Right, Align::Right, Align::Left, Align::Left];
        terminal::print(table(aligns, [head].into_iter().chain(cluster.members.iter().map(row))))?;
        let (id, elections) = (terminal::escaped(&cluster.id), counted(cluster.elections, "election"));
        terminal::print(format_args!("\nCluster {id}, in term {} after {elections}", cluster.term))?;
    }
    match cluster.members.iter().find(|member| !member.healthy) {
        Some(member) => {
            Err(Error::new(ErrorKind::Io, format!("node {} does not serve", terminal::escaped(&member.name))))
        }
        None => Ok(()),
    }
}

fn add(api: &Api, member: &str) -> Result<(), Error> {
    let (name, address) =
        member.split_once('=').ok_or_else(|| Error::invalid("give the node as NAME=HOST:PORT"))?;
    let (name, body) = (name.trim(), json!({ "address": address.trim() }).to_string());
    api.put(&format!("/api/cluster/members/{}", segment(name)), &body).map_err(without_advice)?;
    let (_spinner, started) = (terminal::spinner(format!("{name} is catching up")), Instant::now());
    loop {
        let cluster: Cluster = typed(&api.get("/api/cluster")?);
        match cluster.members.iter().find(|member| member.name == name) {
            Some(member) if member.healthy => {
                return terminal::print(format_args!("{name} has caught up, and votes"));
            }
            Some(member) if member.online || started.elapsed() < HANDOVER_PATIENCE => {
                std::thread::sleep(POLL_PAUSE)
            }
            _ => {
                return Err(Error::new(
                    ErrorKind::Io,
                    format!("{name} has gone before it caught up; start it, or remove it"),
                ));
            }
        }
    }
}

fn lead(api: &Api, name: &str) -> Result<(), Error> {
    api.put("/api/cluster/leader", &json!({ "name": name }).to_string()).map_err(without_advice)?;
    let started = Instant::now();
    // A request may fail while the leader changes.
    while !api.get("/api/cluster").is_ok_and(|answer| typed::<Cluster>(&answer).leader == name) {
        if started.elapsed() > HANDOVER_PATIENCE {
            return Err(Error::new(
                ErrorKind::TimedOut,
                format!("{name} has not taken over; see `leveret cluster status`"),
            ));
        }
        std::thread::sleep(POLL_PAUSE);
    }
    terminal::print(format_args!("{name} leads"))
}

#[cfg(feature = "cluster")]
fn detach(dir: &Path) -> Result<(), Error> {
    let detached = crate::cluster::detach(dir)?;
    terminal::print(format_args!("{} is now a single broker's folder. {detached}", dir.display()))
}

#[cfg(not(feature = "cluster"))]
fn detach(_: &Path) -> Result<(), Error> {
    Err(Error::new(ErrorKind::Unsupported, "this Leveret was built without the feature `cluster`"))
}
