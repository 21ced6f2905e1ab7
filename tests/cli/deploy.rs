//! The commands and settings of the deployment files, run without systemd or Docker, and on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Broker, leveret, run};

const DOCKERFILE: &str = include_str!("../../Dockerfile");
const COMPOSE: &str = include_str!("../../compose.yaml");
const UNIT: &str = include_str!("../../deploy/leveret.service");

fn instructions(start: &'static str) -> impl Iterator<Item = &'static str> {
    DOCKERFILE.lines().filter_map(move |line| line.strip_prefix(start))
}

fn words(start: &'static str) -> String {
    let line = instructions(start).next().unwrap();
    serde_json::from_str::<Vec<String>>(&line[line.find('[').unwrap()..]).unwrap().join(" ")
}

/// A folder that stands for a container's file system.
struct Container(TempDir);

impl Container {
    fn new() -> Container {
        Container(tempfile::tempdir().unwrap())
    }

    fn volume(&self) -> PathBuf {
        self.0.path().join("volume")
    }

    /// The image's command with the image's environment, moved to this folder and to loopback.
    fn command(&self) -> Command {
        let [variable] = instructions("ENV ").collect::<Vec<_>>()[..] else {
            panic!("one variable is expected")
        };
        let (name, path) = variable.split_once('=').unwrap();
        assert!(DOCKERFILE.contains(&format!("/deploy/image.toml {path}\n")));
        let defaults = include_str!("../../deploy/image.toml")
            .replace(instructions("VOLUME ").next().unwrap(), self.volume().to_str().unwrap())
            .replace("0.0.0.0:5672", "127.0.0.1:0")
            .replace("0.0.0.0:15672", "127.0.0.1:0");
        fs::write(self.0.path().join("image.toml"), defaults).unwrap();
        let entry = format!("{} {}", words("ENTRYPOINT"), words("CMD"));
        let mut command = leveret(entry.strip_prefix("leveret").unwrap());
        command.env(name, self.0.path().join("image.toml"));
        command
    }

    fn command_with(&self, settings: &str) -> Command {
        let (mut command, path) = (self.command(), self.0.path().join("leveret.toml"));
        fs::write(&path, settings).unwrap();
        command.env("LEVERET_CONFIG", path);
        command
    }
}

/// The variables that `compose.yaml` sets, each with what it has when the shell sets none.
fn compose_variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    COMPOSE.lines().filter_map(|line| line.trim().split_once(": ${")).map(|(name, rest)| {
        // A variable that is required would be required by `docker compose down` too.
        (name, rest.split_once(":-").expect("it has a default").1.trim_end_matches('}'))
    })
}

#[test]
fn the_image_starts_a_broker_that_passes_its_health_check() {
    let container = Container::new();
    let mut broker =
        Broker::start(container.command().envs(compose_variables().map(|(name, _)| (name, "admin"))));

    assert_eq!(broker.run(words("HEALTHCHECK").strip_prefix("leveret").unwrap()).ok(), "ok\n");
    broker.login = "admin:admin";
    broker.run("publish jobs one --declare").ok();
    broker.stop();
    assert_eq!(run(leveret("store check --json").arg(container.volume()), b"").json()["messages"], 1);
}

#[test]
fn compose_needs_the_password_for_the_first_start_alone() {
    let container = Container::new();
    let mut command = container.command();
    run(command.envs(compose_variables()), b"").fails(2, "needs a password");
    Broker::start(command.env("LEVERET_DEFAULT_PASS", "hunter2")).stop();

    let mut broker = Broker::start(command.envs(compose_variables()));
    broker.login = "admin:hunter2";
    broker.run("status").ok();
}

#[test]
fn a_settings_file_overrides_the_image() {
    let (container, authority) = (Container::new(), crate::authority::Authority::new());
    let tls = format!("amqps = '127.0.0.1:0'\ntls_cert = {:?}", authority.issue("broker"));

    let broker = Broker::start(
        &mut container.command_with(&format!("listen = 'off'\nhttp = 'off'\ndata_dir = 'mounted'\n{tls}")),
    );

    assert_eq!((broker.address("amqp"), broker.address("http")), (None, None));
    assert!(container.0.path().join("mounted").is_dir() && !container.volume().exists());
}

#[test]
fn a_settings_file_cannot_hide_the_data_in_the_images_volume() {
    let container = Container::new();
    Broker::start(&mut container.command()).run("publish jobs kept --declare").ok();
    for settings in ["data_dir = 'mounted'", "in_memory = true"] {
        run(&mut container.command_with(settings), b"").fails(2, "volume holds data");
    }

    fs::rename(container.volume(), container.0.path().join("mounted")).unwrap();
    let broker = Broker::start(&mut container.command_with("data_dir = 'mounted'"));
    assert_eq!(broker.run("consume jobs -n 1").ok(), "kept\n");
}

#[test]
fn the_image_has_authorities_to_trust() {
    let last_stage = DOCKERFILE.rsplit("\nFROM ").next().unwrap();
    assert!(
        last_stage.lines().any(|line| line.contains("apt-get install") && line.contains(" ca-certificates"))
    );
}

#[test]
fn the_unit_waits_for_readiness_and_keeps_its_data_in_a_real_folder() {
    let value = |key: &str| UNIT.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    assert_eq!((value("Type"), value("TimeoutStartSec")), (Some("notify"), Some("infinity")));
    assert_eq!((value("DynamicUser"), value("User")), (None, Some("leveret")));
}

#[test]
fn the_unit_starts_a_broker_with_its_settings_file() {
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path().to_str().unwrap();
    let settings = include_str!("../../deploy/leveret.toml").replace("/var/lib", here);
    fs::write(folder.path().join("leveret.toml"), settings.replace(":5672", ":0").replace(":15672", ":0"))
        .unwrap();
    let line = UNIT.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/leveret")).unwrap();

    Broker::start(&mut leveret(&line.replace("/etc/leveret", here))).stop();

    assert!(UNIT.contains("\nStateDirectory=leveret\n") && folder.path().join("leveret").is_dir());
}
