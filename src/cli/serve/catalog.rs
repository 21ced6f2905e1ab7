//! Every setting of `leveret serve`. A setting's flag, variable and TOML key are all derived from its name.

use clap::{Arg, ArgAction};

pub(super) struct Setting {
    /// The key in a settings file.
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    /// The default, unless it has to be worked out when the broker starts.
    pub(super) default: Option<&'static str>,
    help: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Plain text. The field is its placeholder in `--help`.
    Value(&'static str),
    /// Like `Value`, but in a settings file it is relative to that file.
    Path(&'static str),
    /// `true` or `false`.
    Switch,
    /// Never shown, and with no flag, since anybody can list a process's arguments.
    Secret,
}

const ADDR: Kind = Kind::Value("ADDR");
const FILE: Kind = Kind::Path("FILE");
const SIZE: Kind = Kind::Value("SIZE");
const NAME: Kind = Kind::Value("NAME");

macro_rules! settings {
    ($($name:ident: $kind:expr, $default:expr, $help:literal;)*) => {
        &[$(Setting { name: stringify!($name), kind: $kind, default: $default, help: $help },)*]
    };
}

pub(super) static ALL: &[Setting] = settings! {
    config: FILE, None, "A TOML file of these settings";
    base_config: FILE, None, "Another such file, which everything else overrides; for an image's defaults";
    listen: ADDR, Some("127.0.0.1:5672"), "Where to listen for AMQP, or off";
    http: ADDR, Some("127.0.0.1:15672"), "Where to serve the console, the management API and metrics, or off";
    data_dir: Kind::Path("DIR"), Some("./leveret-data"), "Where to keep data";
    in_memory: Kind::Switch, None, "Keep nothing on disk";
    threads: Kind::Value("N"), None, "Event loops [default: one for each core]";
    definitions: FILE, None, "Users, vhosts and topology in RabbitMQ's JSON, to import at each start";
    default_user: NAME, None, "The first administrator, in place of guest";
    default_pass: Kind::Secret, None, "";
    default_pass_file: FILE, None, "Holds that user's password; or set LEVERET_DEFAULT_PASS";
    default_vhost: NAME, Some("/"), "The virtual host that a new broker starts with";
    amqps: ADDR, Some("off"), "Where to listen for AMQP over TLS";
    https: ADDR, Some("off"), "Where to serve HTTP over TLS";
    tls_cert: FILE, None, "The broker's certificate and any intermediate ones, in PEM form";
    tls_key: FILE, None, "Its private key [default: in the certificate's file]";
    tls_client_ca: FILE, None, "Who signs the certificates that AMQP clients may log in with";
    tls_require_client_cert: Kind::Switch, None, "Refuse a client of --amqps that shows no certificate";
    oauth_audience: NAME, None, "Take OAuth 2 tokens that are for this audience";
    oauth_issuer: Kind::Value("URL"), None, "Their issuer, which is also asked for its keys if none are given";
    oauth_jwks_url: Kind::Value("URL"), None, "Where the issuer's keys are";
    oauth_key_file: FILE, None, "Holds the issuer's keys, in JSON or PEM form";
    oauth_ca_file: FILE, None, "Who signs the issuer's certificate [default: the system's authorities]";
    oauth_scope_prefix: Kind::Value("TEXT"), None, "What scopes start with [default: the audience and a dot]";
    oauth_scope_claims: Kind::Value("CLAIMS"), None, "Claims that hold scopes, beside scope";
    oauth_scope_aliases: Kind::Value("TEXT"), None, "Words that stand for scopes: 'WORD=SCOPE SCOPE; WORD=SCOPE'";
    oauth_username_claims: Kind::Value("CLAIMS"), None, "Claims that name the user, before sub and client_id";
    memory_limit: SIZE, None, "Hold publishers when messages take more, such as 2GiB [default: 40% of memory]";
    free_disk_limit: SIZE, None, "Hold publishers when less is free [default: 256MiB, less on a small disk]";
    max_body_size: SIZE, None, "The largest body of a message [default: 16MiB]";
    max_connections: Kind::Value("N"), None, "The most AMQP connections [default: as open files allow]";
    heartbeat: Kind::Value("SECONDS"), None, "The interval proposed to clients; 0 for none [default: 60]";
    live_prefetch: Kind::Value("WHEN"), Some("auto"),
        "Whether a new prefetch reaches running consumers: auto, always or never";
    node: NAME, None, "This node's name in --peers";
    peers: Kind::Value("LIST"), None, "The nodes of a cluster, as NAME=HOST:PORT,...; the same on each";
    peer_listen: ADDR, None, "Where to listen for the other nodes [default: this node's entry in --peers]";
    cluster_secret: Kind::Secret, None, "";
    cluster_secret_file: FILE, None, "Holds the secret that the nodes share; or set LEVERET_CLUSTER_SECRET";
    log_level: Kind::Value("LEVEL"), Some("info"), "off, error, warn, info or debug";
    log_format: Kind::Value("FORMAT"), Some("text"), "text, or json for one object on each line";
};

impl Setting {
    pub(super) fn variable(&self) -> String {
        format!("LEVERET_{}", self.name.to_ascii_uppercase())
    }

    /// The flag's name, without the leading dashes.
    pub(super) fn flag(&self) -> String {
        self.name.replace('_', "-")
    }

    /// The clap argument, or `None` for a secret. It has no default, which would override variables and files.
    pub(super) fn argument(&self) -> Option<Arg> {
        let default = self.default.map(|value| format!(" [default: {value}]")).unwrap_or_default();
        let help = format!("{}{default}", self.help);
        let long: &'static str = self.flag().leak();
        let flag = Arg::new(self.name).long(long).help(help).action(ArgAction::Set);
        match self.kind {
            Kind::Value(name) | Kind::Path(name) => Some(flag.value_name(name)),
            Kind::Switch => Some(
                flag.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
            ),
            Kind::Secret => None,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_a_row_for_every_setting() {
        let manual =
            [include_str!("../../../docs/operations.md"), include_str!("../../../docs/oauth.md")].concat();
        for setting in super::ALL {
            assert!(manual.contains(&format!("\n| `{}` |", setting.name)), "{}", setting.name);
        }
    }
}
