//! `leveret serve`: runs the broker until it is told to stop.

mod catalog;
#[cfg_attr(not(feature = "cluster"), path = "node_absent.rs")]
mod node;
mod notify;
mod oauth;
mod settings;
mod signals;
mod sources;

use std::path::Path;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use catalog::Setting;
use settings::{Address, Settings};
use signals::Signals;
use sources::Sources;

use crate::engine::Threads;
use crate::engine::access::{Access, GUEST, Role};
use crate::error::{Error, ErrorKind};
use crate::management::{Management, definitions};
use crate::server::Listener;
use crate::{Engine, Server, Tls};

const AFTER_HELP: &str = "Each setting is also a variable and a key in the --config file: --data-dir is \
    LEVERET_DATA_DIR and data_dir.\nA flag overrides a variable, and a variable the file.";

/// The flags of `leveret serve`. [`Sources`] merges them with variables and files.
pub(super) struct Options(ArgMatches);

/// A broker whose settings have been checked.
pub(super) struct Broker {
    settings: Settings,
    signals: Signals,
}

impl Options {
    /// Fails with `InvalidInput` for a setting that is wrong, and with `Io` if a later try may succeed.
    pub(super) fn check(&self) -> Result<Broker, Error> {
        // First, since reading the settings can wait for a name server or a pipe.
        let signals = Signals::catch().map_err(|cause| Error::io("cannot catch signals", &cause))?;
        let sources = Sources::gather(&self.0, std::env::vars_os())?;
        start_log(settings::log_level(&sources)?, settings::is_log_json(&sources)?);
        Ok(Broker { settings: Settings::read(sources)?, signals })
    }
}

impl Broker {
    pub(super) fn run(self) -> Result<(), Error> {
        let Broker { mut settings, mut signals } = self;
        raise_descriptor_limit();
        // Bound before recovery, so that a port in use is reported at once, and early clients wait in the
        // backlog.
        let bind = |all: &[Address]| all.iter().map(Address::bind).collect::<Result<Vec<Listener>, Error>>();
        let (amqp, http) = (bind(&settings.amqp)?, bind(&settings.http)?);
        urls("http", &http).for_each(|url| tracing::info!("the console is at {url}"));
        let urls: Vec<String> = urls("amqp", &amqp).collect();
        if let Some(node) = settings.node.take() {
            tracing::info!("Leveret {} is listening on {}", env!("CARGO_PKG_VERSION"), urls.join(" and "));
            return node.run(settings, signals, [amqp, http]);
        }
        let settings = &settings;
        // HTTP starts early, so that `/health` can answer 503 until recovery and the import are over.
        let http = (!http.is_empty()).then(|| Management::start(http, &Threads::default())).transpose()?;

        let builder = settings.engine.clone();
        let engine = match &settings.data_dir {
            Some(dir) => builder.open(dir).map_err(|cause| advise_salvage(cause, dir))?,
            None => builder.in_memory()?,
        };
        import_definitions(settings, &engine)?;
        signals.finish_start();
        let server = http.into_iter().fold(settings.server(&engine).serve(amqp)?, Server::managed_by);
        warn_about_setup(settings, &engine.owner().access);
        tracing::info!("Leveret {} is listening on {}", env!("CARGO_PKG_VERSION"), urls.join(" and "));
        notify::send("READY=1");

        signals.wait_for_stop(|| reload_certificates(settings));
        notify::send("STOPPING=1");
        tracing::info!("stopping");
        drop(server);
        engine.close()
    }
}

fn import_definitions(settings: &Settings, engine: &Engine) -> Result<(), Error> {
    if let Some(path) = &settings.definitions {
        definitions::import_file(engine.owner(), path)?;
        engine.owner().access.drop_provisional_guest();
    }
    Ok(())
}

fn start_log(level: LevelFilter, is_json: bool) {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    // Otherwise logging to a closed pipe would panic.
    let log = log.log_internal_errors(false).with_max_level(level);
    // openraft logs each retry as an error. The node says in its own words what matters.
    let raft = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(level).with_target("openraft", raft);
    match is_json {
        true => log.json().flatten_event(true).finish().with(targets).init(),
        false => log.finish().with(targets).init(),
    }
}

fn advise_salvage(cause: Error, dir: &Path) -> Error {
    let advice = format!("restore a backup, or run `leveret store salvage {} NEWDIR`", dir.display());
    if cause.kind() == ErrorKind::Damaged {
        Error::new(cause.kind(), format!("{cause}; {advice}"))
    } else {
        cause
    }
}

fn urls<'a>(scheme: &'a str, listeners: &'a [Listener]) -> impl Iterator<Item = String> + 'a {
    listeners
        .iter()
        .map(move |it| format!("{scheme}{}://{}", if it.tls.is_some() { "s" } else { "" }, it.addr))
}

fn warn_about_setup(settings: &Settings, access: &Access) {
    for name in &settings.ignored_variables {
        tracing::warn!(
            "{} is ignored; ports are part of LEVERET_LISTEN and LEVERET_HTTP",
            name.escape_debug()
        );
    }
    if settings.default_user.as_ref().is_some_and(|name| access.user(name).is_err()) {
        tracing::warn!("the default user was not made, as this data folder already has its users");
    }
    if !access.users().iter().any(|user| user.has_role(Role::Administrator)) {
        tracing::warn!("no user is an administrator; name one in --definitions");
    }
    if settings.amqp.iter().any(Address::is_public) && access.users().iter().all(|user| &*user.name == GUEST)
    {
        tracing::warn!("no other machine can log in, as guest works only from this one; add a user");
    }
}

fn reload_certificates(settings: &Settings) {
    let all: Vec<&Tls> =
        settings.amqp.iter().chain(&settings.http).filter_map(|it| it.tls.as_ref()).collect();
    let Some(first) = all.first() else {
        return tracing::info!("SIGHUP reloads only certificates, and there are none");
    };
    match all.iter().try_for_each(|tls| tls.reload()) {
        Ok(()) => {
            let expiry = humantime::format_rfc3339_seconds(first.expires_at());
            tracing::info!("read the TLS files again; the certificate expires at {expiry}");
        }
        Err(error) => tracing::error!("the old certificate stays in use: {error}"),
    }
}

/// Raises the soft limit on open files to the hard one. The usual 1,024 only protects programs that use `select`.
pub(super) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}

impl Args for Options {
    fn augment_args(command: Command) -> Command {
        command
            .about("Run the broker")
            .after_help(AFTER_HELP)
            .args(catalog::ALL.iter().filter_map(Setting::argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Options::augment_args(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Options, clap::Error> {
        Ok(Options(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Options::from_arg_matches(matches).map(|options| *self = options)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::sources::CLIENT_VARIABLES;

    fn variables(command: &clap::Command) -> Vec<String> {
        let own = command.get_arguments().filter_map(|flag| Some(flag.get_env()?.to_str()?.to_owned()));
        own.chain(command.get_subcommands().flat_map(variables)).collect()
    }

    #[test]
    fn the_broker_knows_the_variables_of_every_other_command() {
        let found = variables(&crate::cli::Arguments::command());
        assert!(
            !found.is_empty() && found.iter().all(|name| CLIENT_VARIABLES.contains(&&**name)),
            "{found:?}"
        );
    }
}
