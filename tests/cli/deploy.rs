//! The commands and settings of the deployment files, run without systemd or Docker, and on loopback.

use std::fs;

use crate::process::{Broker, leveret, run};

const DOCKERFILE: &str = include_str!("../../Dockerfile");

fn instructions(start: &'static str) -> impl Iterator<Item = &'static str> {
    DOCKERFILE.lines().filter_map(move |line| line.strip_prefix(start))
}

fn words(start: &'static str) -> String {
    let line = instructions(start).next().unwrap();
    serde_json::from_str::<Vec<String>>(&line[line.find('[').unwrap()..]).unwrap().join(" ")
}

#[test]
fn the_image_starts_a_broker_that_passes_its_health_check() {
    let (volume, entry) = (tempfile::tempdir().unwrap(), format!("{} {}", words("ENTRYPOINT"), words("CMD")));
    let variables: Vec<(&str, &str)> =
        instructions("ENV ").map(|pair| pair.split_once('=').unwrap()).collect();
    let mounted = instructions("VOLUME ").next().unwrap();
    let local = |value| if value == mounted { volume.path().to_str().unwrap() } else { "127.0.0.1:0" };
    assert!(variables.iter().all(|(_, value)| *value == mounted || value.starts_with("0.0.0.0:")));
    let mut command = leveret(entry.strip_prefix("leveret").unwrap());
    command.envs(variables.iter().map(|&(name, value)| (name, local(value))));
    let compose =
        include_str!("../../compose.yaml").lines().filter_map(|line| line.trim().split_once(": ${"));
    let mut broker = Broker::start(command.envs(compose.map(|(name, _)| (name, "admin"))));

    assert_eq!(broker.run(words("HEALTHCHECK").strip_prefix("leveret").unwrap()).ok(), "ok\n");
    broker.login = "admin:admin";
    broker.run("publish jobs one --declare").ok();
    broker.stop();
    assert_eq!(run(leveret("store check --json").arg(volume.path()), b"").json()["messages"], 1);
}

#[test]
fn the_unit_starts_a_broker_with_its_settings_file() {
    let (folder, unit) = (tempfile::tempdir().unwrap(), include_str!("../../deploy/leveret.service"));
    let here = folder.path().to_str().unwrap();
    let settings = include_str!("../../deploy/leveret.toml").replace("/var/lib", here);
    fs::write(folder.path().join("leveret.toml"), settings.replace(":5672", ":0").replace(":15672", ":0"))
        .unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/leveret")).unwrap();

    Broker::start(&mut leveret(&line.replace("/etc/leveret", here))).stop();

    assert!(unit.contains("\nStateDirectory=leveret\n") && folder.path().join("leveret").is_dir());
}
