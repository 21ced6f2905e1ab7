//! What the settings mean. All are checked, and their small files read, before anything starts.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use tracing::level_filters::LevelFilter;

use super::sources::{Given, Sources};
use crate::engine::MAX_MAX_BODY_BYTES;
use crate::engine::access::GUEST;
use crate::error::Error;
use crate::server::{self, Listener, MAX_LOOPS};
use crate::{Engine, EngineBuilder, LivePrefetch, Server, ServerBuilder, Tls, TlsBuilder, text_file};

/// Less is surely a number that lacks its unit.
const MIN_MEMORY_BYTES: u64 = 64 << 10;
const MAX_PASSWORD_FILE_BYTES: u64 = 64 << 10;

pub(super) struct Settings {
    /// At least one.
    pub(super) amqp: Vec<Address>,
    pub(super) http: Vec<Address>,
    /// `None` keeps nothing on disk.
    pub(super) data_dir: Option<PathBuf>,
    pub(super) definitions: Option<PathBuf>,
    pub(super) engine: EngineBuilder,
    pub(super) default_user: Option<String>,
    pub(super) log_level: LevelFilter,
    pub(super) doubtful_variables: Vec<String>,
    threads: Option<usize>,
    max_connections: Option<usize>,
    heartbeat: Option<Duration>,
    live_prefetch: LivePrefetch,
}

/// Where to listen.
pub(super) struct Address {
    resolved: Vec<SocketAddr>,
    pub(super) tls: Option<Tls>,
    /// The flag, variable or key that says so.
    origin: String,
}

impl Settings {
    pub(super) fn read(sources: Sources) -> Result<Settings, Error> {
        let [amqp, http] = addresses(&sources)?;
        let login: Option<(String, String)> = login(&sources)?;
        let loops: String = format!("a number from 1 to {MAX_LOOPS}");
        let live_prefetch: [(&str, LivePrefetch); 3] =
            [("auto", LivePrefetch::Auto), ("always", LivePrefetch::Always), ("never", LivePrefetch::Never)];
        let levels: [(&str, LevelFilter); 6] = [
            ("off", LevelFilter::OFF),
            ("error", LevelFilter::ERROR),
            ("warn", LevelFilter::WARN),
            ("warning", LevelFilter::WARN),
            ("info", LevelFilter::INFO),
            ("debug", LevelFilter::DEBUG),
        ];
        Ok(Settings {
            amqp,
            http,
            data_dir: data_dir(&sources)?,
            definitions: sources.path("definitions"),
            default_user: login.as_ref().map(|(name, _)| name.clone()),
            engine: engine(&sources, login)?,
            log_level: sources
                .parse("log_level", "off, error, warn, info or debug", |text| choose(text, &levels))?
                .unwrap_or(LevelFilter::INFO),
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
            doubtful_variables: sources.doubtful,
        })
    }

    pub(super) fn server(&self, engine: &Engine) -> ServerBuilder {
        let builder: ServerBuilder = Server::builder(engine).live_prefetch(self.live_prefetch);
        let builder: ServerBuilder = self.threads.into_iter().fold(builder, ServerBuilder::threads);
        let builder: ServerBuilder = self.heartbeat.into_iter().fold(builder, ServerBuilder::heartbeat);
        self.max_connections.into_iter().fold(builder, ServerBuilder::max_connections)
    }
}

impl Address {
    pub(super) fn bind(&self) -> Result<Listener, Error> {
        server::bind(&self.resolved[..], self.tls.as_ref())
            .map_err(|cause| Error::new(cause.kind(), format!("{cause} (see {})", self.origin)))
    }
}

/// Those for AMQP, and those for HTTP.
fn addresses(sources: &Sources) -> Result<[Vec<Address>; 2], Error> {
    let read = |name: &str, port: u16| {
        let expected: String = format!("an address such as 127.0.0.1:{port} or 0.0.0.0:{port}, or off");
        let resolved: Option<Vec<SocketAddr>> = sources.parse(name, &expected, |text| match text {
            _ if text.eq_ignore_ascii_case("off") => Some(Vec::new()),
            _ => text.to_socket_addrs().ok().map(Iterator::collect),
        })?;
        let found = resolved.filter(|resolved| !resolved.is_empty()).zip(sources.get(name));
        Ok::<_, Error>(found.map(|(resolved, given)| Address {
            resolved,
            tls: None,
            origin: given.to_string(),
        }))
    };
    let (plain, http) = (read("listen", 5672)?, read("http", 15672)?);
    let (mut amqps, mut https) = (read("amqps", 5671)?, read("https", 15671)?);
    if plain.is_none() && amqps.is_none() {
        return Err(Error::invalid("--listen and --amqps are both off; give one an address"));
    }
    let is_required: bool = switch(sources, "tls_require_client_cert")?;
    let of_clients: Option<&Given> =
        sources.get("tls_require_client_cert").filter(|_| is_required).or(sources.get("tls_client_ca"));
    if let (Some(unused), None) = (of_clients, &amqps) {
        return Err(Error::invalid(format!("{unused} needs an address for TLS; add --amqps ADDR")));
    }
    if let (Some(unused), None, None) = (sources.get("tls_cert").or(sources.get("tls_key")), &amqps, &https) {
        return Err(Error::invalid(format!(
            "{unused} needs an address for TLS; add --amqps ADDR or --https ADDR"
        )));
    }
    let files = |address: &Address| {
        let lacking =
            || Error::invalid(format!("{} needs a certificate; add --tls-cert FILE", address.origin));
        let certificate: PathBuf = sources.path("tls_cert").ok_or_else(lacking)?;
        Ok::<TlsBuilder, Error>(Tls::builder(
            &certificate,
            sources.path("tls_key").unwrap_or(certificate.clone()),
        ))
    };
    if let Some(address) = &mut amqps {
        let files: TlsBuilder =
            sources.path("tls_client_ca").into_iter().fold(files(address)?, TlsBuilder::client_ca);
        address.tls = Some(files.require_client_certificate(is_required).load()?);
    }
    if let Some(address) = &mut https {
        address.tls = Some(files(address)?.load()?);
    }
    Ok([[plain, amqps], [http, https]].map(|pair| pair.into_iter().flatten().collect()))
}

fn data_dir(sources: &Sources) -> Result<Option<PathBuf>, Error> {
    let is_in_memory: bool = switch(sources, "in_memory")?;
    let overrides: bool = is_in_memory && outranks(sources, "in_memory", "data_dir")?;
    Ok(sources.path("data_dir").filter(|_| !overrides))
}

/// The first user's name and password, unless they are `guest` and `guest`.
fn login(sources: &Sources) -> Result<Option<(String, String)>, Error> {
    let password: Option<String> = match sources.path("default_pass_file") {
        Some(path) if outranks(sources, "default_pass_file", "default_pass")? => {
            let text: String = text_file::read(&path, MAX_PASSWORD_FILE_BYTES)?;
            match text.lines().filter(|line| !line.trim().is_empty()).collect::<Vec<&str>>()[..] {
                [password] => Some(password.into()),
                _ => {
                    return Err(Error::invalid(format!(
                        "{} must hold one line, the password",
                        path.display()
                    )));
                }
            }
        }
        _ => sources.get("default_pass").map(|given| given.text.clone()),
    };
    let user: Option<&Given> = sources.get("default_user").filter(|user| user.text != GUEST);
    match (user, password) {
        (Some(user), Some(password)) => Ok(Some((user.text.clone(), password))),
        (Some(user), None) => Err(Error::invalid(format!(
            "{user} needs a password; set LEVERET_DEFAULT_PASS, or add --default-pass-file FILE"
        ))),
        (None, password) => Ok(password.filter(|password| password != GUEST).map(|it| (GUEST.into(), it))),
    }
}

fn engine(sources: &Sources, login: Option<(String, String)>) -> Result<EngineBuilder, Error> {
    let mut engine: EngineBuilder = Engine::builder();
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
    if let Some(vhost) = sources.get("default_vhost") {
        engine = engine.virtual_host(&vhost.text);
    }
    Ok(login.into_iter().fold(engine, |engine, (name, password)| engine.first_user(name, password)))
}

/// Of two settings that exclude each other, whether the first comes from the stronger source.
fn outranks(sources: &Sources, first: &str, second: &str) -> Result<bool, Error> {
    match (sources.get(first), sources.get(second)) {
        (Some(first), Some(second)) if first.rank == second.rank => {
            Err(Error::invalid(format!("{first} cannot be used with {second}; keep one")))
        }
        (first, second) => Ok(first.map(|it| it.rank) > second.map(|it| it.rank)),
    }
}

fn switch(sources: &Sources, name: &str) -> Result<bool, Error> {
    let words: [(&str, bool); 6] =
        [("true", true), ("yes", true), ("1", true), ("false", false), ("no", false), ("0", false)];
    Ok(sources.parse(name, "true or false", |text| choose(text, &words))?.unwrap_or(false))
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, choice)| *choice)
}

/// A fraction with no unit is refused: to RabbitMQ it means a share of the machine.
fn size(text: &str) -> Option<u64> {
    let has_unit: bool = text.ends_with(|last: char| last.is_ascii_alphabetic());
    if has_unit { text.parse::<ByteSize>().ok().map(|size| size.as_u64()) } else { text.parse().ok() }
}

fn heartbeat(text: &str) -> Option<Duration> {
    let interval: Duration =
        text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)).ok()?;
    (interval.subsec_nanos() == 0 && interval.as_secs() <= u16::MAX.into()).then_some(interval)
}
