//! What the settings mean. All are checked, and their small files read, before anything starts.
//!
//! A setting that is wrong in itself fails with `InvalidInput`. One that may come right unchanged, because it
//! names a file or a host that is not ready yet, fails with `Io`, so that a service manager tries again.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use tracing::level_filters::LevelFilter;

use super::node::NodeSettings;
use super::sources::{Rank, Sources};
use crate::engine::MAX_MAX_BODY_BYTES;
use crate::engine::access::GUEST;
use crate::error::{Error, ErrorKind};
use crate::server::{self, Listener, MAX_LOOPS};
use crate::{Engine, EngineBuilder, LivePrefetch, Server, ServerBuilder, Tls, TlsBuilder, text_file};

/// A smaller `memory_limit` is almost certainly a number whose unit was forgotten.
const MIN_MEMORY_BYTES: u64 = 64 << 10;

pub(super) struct Settings {
    /// Never empty.
    pub(super) amqp: Vec<Address>,
    pub(super) http: Vec<Address>,
    /// `None` keeps nothing on disk.
    pub(super) data_dir: Option<PathBuf>,
    pub(super) definitions: Option<PathBuf>,
    pub(super) engine: EngineBuilder,
    pub(super) default_user: Option<String>,
    pub(super) ignored_variables: Vec<String>,
    /// `None` for a single broker.
    pub(super) node: Option<NodeSettings>,
    threads: Option<usize>,
    max_connections: Option<usize>,
    heartbeat: Option<Duration>,
    live_prefetch: LivePrefetch,
}

/// Where to listen.
pub(super) struct Address {
    resolved: Vec<SocketAddr>,
    pub(super) tls: Option<Tls>,
    /// The flag, variable or key that set this address, for errors.
    origin: String,
}

impl Settings {
    pub(super) fn read(sources: Sources) -> Result<Settings, Error> {
        let [amqp, http] = addresses(&sources)?;
        let data_dir = data_dir(&sources)?;
        let login = login(&sources, data_dir.as_deref())?;
        let loops = format!("a number from 1 to {MAX_LOOPS}");
        let live_prefetch =
            [("auto", LivePrefetch::Auto), ("always", LivePrefetch::Always), ("never", LivePrefetch::Never)];
        Ok(Settings {
            amqp,
            http,
            node: NodeSettings::read(&sources, data_dir.as_deref())?,
            data_dir,
            definitions: sources.path("definitions"),
            default_user: sources.get("default_user").map(|user| user.text.clone()),
            engine: engine(&sources, login)?,
            threads: sources.parse("threads", &loops, |text| {
                text.parse().ok().filter(|count| (1..=MAX_LOOPS).contains(count))
            })?,
            max_connections: sources.parse("max_connections", "a number of at least 1", |text| {
                text.parse().ok().filter(|count| *count > 0)
            })?,
            heartbeat: sources.parse("heartbeat", "whole seconds, from 0 to 65535", heartbeat)?,
            live_prefetch: sources
                .parse("live_prefetch", "auto, always or never", |text| choose(text, &live_prefetch))?
                .unwrap_or_default(),
            ignored_variables: sources.ignored_variables,
        })
    }

    pub(super) fn server(&self, engine: &Engine) -> ServerBuilder {
        let builder = Server::builder(engine).live_prefetch(self.live_prefetch);
        let builder = self.threads.into_iter().fold(builder, ServerBuilder::threads);
        let builder = self.heartbeat.into_iter().fold(builder, ServerBuilder::heartbeat);
        self.max_connections.into_iter().fold(builder, ServerBuilder::max_connections)
    }
}

impl Address {
    /// Looks `text` up. `origin` is the flag, variable or key that has it.
    pub(super) fn resolve(text: &str, origin: String) -> Result<Address, Error> {
        let resolved = (text.to_socket_addrs())
            .map_err(|cause| Error::io(format_args!("cannot look up {text:?} (see {origin})"), &cause))?;
        Ok(Address { resolved: resolved.collect(), tls: None, origin })
    }

    /// Whether other machines may reach it.
    pub(super) fn is_public(&self) -> bool {
        self.resolved.first().is_some_and(|addr| !addr.ip().is_loopback())
    }

    pub(super) fn bind(&self) -> Result<Listener, Error> {
        server::bind(&self.resolved[..], self.tls.as_ref())
            .map_err(|cause| Error::new(cause.kind(), format!("{cause} (see {})", self.origin)))
    }
}

/// Reads `log_level` apart from the other settings, so that the log is running while they are checked.
pub(super) fn log_level(sources: &Sources) -> Result<LevelFilter, Error> {
    let levels = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("warning", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
    ];
    let level =
        sources.parse("log_level", "off, error, warn, info or debug", |text| choose(text, &levels))?;
    Ok(level.unwrap_or(LevelFilter::INFO))
}

/// Reads `log_format`, which is needed as early.
pub(super) fn is_log_json(sources: &Sources) -> Result<bool, Error> {
    let formats = [("text", false), ("json", true)];
    Ok(sources.parse("log_format", "text or json", |text| choose(text, &formats))?.unwrap_or(false))
}

/// Marks a failure as one that may pass, such as a certificate that is still being written.
pub(super) fn retryable(cause: Error) -> Error {
    Error::new(ErrorKind::Io, cause.to_string())
}

/// The address in the setting `name`, or `None` if it is off. `port` is for the example in an error.
pub(super) fn address(sources: &Sources, name: &str, port: u16) -> Result<Option<Address>, Error> {
    let Some(given) = sources.get(name).filter(|given| !given.text.eq_ignore_ascii_case("off")) else {
        return Ok(None);
    };
    let expected = format!("an address such as 127.0.0.1:{port} or 0.0.0.0:{port}, or off");
    sources.parse(name, &expected, |text| {
        let (host, port) = text.rsplit_once(':')?;
        port.parse::<u16>().ok().filter(|_| !host.is_empty() && !host.contains(['/', '@', ' ']))
    })?;
    Address::resolve(&given.text, given.to_string()).map(Some)
}

/// The addresses for AMQP, and those for HTTP.
fn addresses(sources: &Sources) -> Result<[Vec<Address>; 2], Error> {
    let (plain, http) = (address(sources, "listen", 5672)?, address(sources, "http", 15672)?);
    let (mut amqps, mut https) = (address(sources, "amqps", 5671)?, address(sources, "https", 15671)?);
    if plain.is_none() && amqps.is_none() {
        return Err(Error::invalid("--listen and --amqps are both off; give one an address"));
    }
    let is_required = switch(sources, "tls_require_client_cert")?;
    let client_option =
        sources.get("tls_require_client_cert").filter(|_| is_required).or(sources.get("tls_client_ca"));
    if let (Some(unused), None) = (client_option, &amqps) {
        return Err(Error::invalid(format!("{unused} needs an address for TLS; add --amqps ADDR")));
    }
    if is_required && sources.get("tls_client_ca").is_none() {
        return Err(Error::invalid(
            "to require client certificates, name the CA that signs them in --tls-client-ca",
        ));
    }
    if let (Some(unused), None, None) = (sources.get("tls_cert").or(sources.get("tls_key")), &amqps, &https) {
        return Err(Error::invalid(format!(
            "{unused} needs an address for TLS; add --amqps ADDR or --https ADDR"
        )));
    }
    let files = |address: &Address| {
        let no_certificate =
            || Error::invalid(format!("{} needs a certificate; add --tls-cert FILE", address.origin));
        let certificate = sources.path("tls_cert").ok_or_else(no_certificate)?;
        Ok::<TlsBuilder, Error>(Tls::builder(
            &certificate,
            sources.path("tls_key").unwrap_or(certificate.clone()),
        ))
    };
    if let Some(address) = &mut amqps {
        let files = sources.path("tls_client_ca").into_iter().fold(files(address)?, TlsBuilder::client_ca);
        address.tls = Some(files.require_client_certificate(is_required).load().map_err(retryable)?);
    }
    if let Some(address) = &mut https {
        address.tls = Some(files(address)?.load().map_err(retryable)?);
    }
    Ok([[plain, amqps], [http, https]].map(|pair| pair.into_iter().flatten().collect()))
}

fn data_dir(sources: &Sources) -> Result<Option<PathBuf>, Error> {
    let is_in_memory = switch(sources, "in_memory")? && outranks(sources, "in_memory", "data_dir")?;
    let dir = sources.path("data_dir").filter(|_| !is_in_memory);
    // Adding a settings file to a container must not hide the messages in the image's volume.
    if let Some(given) = sources.get(if is_in_memory { "in_memory" } else { "data_dir" })
        && given.rank == Rank::File
        && let Some(base) = sources.base_data_dir.as_deref().filter(|base| holds_store(base))
        && !dir.as_deref().is_some_and(holds_store)
    {
        return Err(Error::invalid(format!(
            "{given} would start an empty broker, while {} holds data; remove that line, or move the data",
            base.display()
        )));
    }
    Ok(dir)
}

/// Whether a broker has kept data in `dir`.
fn holds_store(dir: &Path) -> bool {
    dir.join("manifest").exists()
}

/// The first user's name and password, if any were given.
fn login(sources: &Sources, data_dir: Option<&Path>) -> Result<Option<(String, String)>, Error> {
    let password = match sources.path("default_pass_file") {
        Some(path) if outranks(sources, "default_pass_file", "default_pass")? => {
            Some(text_file::read_secret(&path).map_err(retryable)?)
        }
        _ => sources.get("default_pass").map(|given| given.text.clone()),
    };
    match (sources.get("default_user"), password) {
        (user, Some(password)) => Ok(Some((user.map_or(GUEST, |user| &user.text).into(), password))),
        (Some(user), None) if user.text == GUEST => Ok(Some((GUEST.into(), GUEST.into()))),
        // Only the first start needs the password, so it can be taken out of the environment afterwards.
        (Some(user), None) if !data_dir.is_some_and(holds_store) => Err(Error::invalid(format!(
            "{user} needs a password; set LEVERET_DEFAULT_PASS, or add --default-pass-file FILE"
        ))),
        (_, None) => Ok(None),
    }
}

fn engine(sources: &Sources, login: Option<(String, String)>) -> Result<EngineBuilder, Error> {
    let mut engine = Engine::builder();
    let memory = |text: &str| size(text).filter(|bytes| *bytes >= MIN_MEMORY_BYTES);
    if let Some(bytes) = sources.parse("memory_limit", "a size such as 2GiB, of at least 64KiB", memory)? {
        engine = engine.memory_limit(bytes);
    }
    if let Some(bytes) = sources.parse("free_disk_limit", "a size such as 500MB or 2GiB", size)? {
        engine = engine.free_disk_limit(bytes);
    }
    let body = |text: &str| size(text).filter(|bytes| (1..=MAX_MAX_BODY_BYTES as u64).contains(bytes));
    if let Some(bytes) = sources.parse("max_body_size", "a size such as 64MiB, of at most 512MiB", body)? {
        engine = engine.max_body_size(bytes as usize);
    }
    if let Some(config) = super::oauth::read(sources)? {
        engine = engine.tokens(config.into_verifier());
    }
    if let Some(vhost) = sources.get("default_vhost") {
        engine = engine.virtual_host(&vhost.text);
    }
    Ok(login.into_iter().fold(engine, |engine, (name, password)| engine.first_user(name, password)))
}

/// Of two settings that exclude each other, whether the first comes from the stronger source.
pub(super) fn outranks(sources: &Sources, first: &str, second: &str) -> Result<bool, Error> {
    match (sources.get(first), sources.get(second)) {
        (Some(first), Some(second)) if first.rank == second.rank => {
            Err(Error::invalid(format!("{first} cannot be used with {second}; keep one")))
        }
        (first, second) => Ok(first.map(|it| it.rank) > second.map(|it| it.rank)),
    }
}

fn switch(sources: &Sources, name: &str) -> Result<bool, Error> {
    let words = [("true", true), ("yes", true), ("1", true), ("false", false), ("no", false), ("0", false)];
    Ok(sources.parse(name, "true or false", |text| choose(text, &words))?.unwrap_or(false))
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, choice)| *choice)
}

/// Parses a size in bytes. A fraction with no unit is refused, since to RabbitMQ it means a share of the machine.
fn size(text: &str) -> Option<u64> {
    let has_unit = text.ends_with(|last: char| last.is_ascii_alphabetic());
    if has_unit { text.parse::<ByteSize>().ok().map(|size| size.as_u64()) } else { text.parse().ok() }
}

fn heartbeat(text: &str) -> Option<Duration> {
    let interval = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)).ok()?;
    (interval.subsec_nanos() == 0 && interval.as_secs() <= u16::MAX.into()).then_some(interval)
}
