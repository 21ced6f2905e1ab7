//! Where settings come from, and what is said about a bad one.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Broker, Running, leveret, run, serve};

/// The folder holds the file, and has to outlive the command.
fn with_file(flags: &str, text: impl AsRef<[u8]>) -> (Command, TempDir) {
    let (mut command, folder) = (serve(flags), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("leveret.toml"), text).unwrap();
    command.arg("--config").arg(folder.path().join("leveret.toml")).current_dir(&folder);
    (command, folder)
}

fn memory_limit(command: &mut Command) -> u64 {
    Broker::start(command).run("status --json").json()["node"]["mem_limit"].as_u64().unwrap()
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let (mut command, _folder) = with_file("--in-memory", "memory_limit = 1_000_000");
    assert_eq!(memory_limit(command.env("LEVERET_MEMORY_LIMIT", "")), 1_000_000);
    assert_eq!(memory_limit(command.env("LEVERET_MEMORY_LIMIT", "2 MB\r")), 2_000_000);
    assert_eq!(memory_limit(command.arg("--memory-limit=1.5GiB")), 3 << 29);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "\u{feff}# Limits\r\n\r\nmemory-limit = \"3MiB\"  \r\n\tin_memory = true\r\n\r\n";
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let (mut command, _folder) = with_file("", bytes);
        assert_eq!(memory_limit(&mut command), 3 << 20);
    }
}

#[test]
fn a_path_in_the_file_is_relative_to_it_and_a_flag_can_set_it_aside() {
    let (mut command, folder) = with_file("--in-memory", "data_dir = 'data'");
    Broker::start(&mut command).stop();
    assert!(!folder.path().join("data").exists());

    let (mut command, folder) = with_file("", "data_dir = 'data'");
    Broker::start(&mut command).stop();
    assert!(folder.path().join("data").is_dir());
}

#[test]
fn a_mistake_in_the_file_is_placed_and_no_password_is_quoted() {
    for (text, words) in [
        ("\nmemroy_limit = 5", "is not a setting; the nearest is 'memory_limit'"),
        ("\n\nthreads = 'many'", "'threads' on line 3 of"),
        ("default_pass = hunter2", "not TOML on line 1 of"),
        ("default_pass = ['hunter2']", "must be text in quotes"),
        ("default_password = 'hunter2'", "the nearest is 'default_pass'"),
        ("[tls]\ncert = 'a.pem'", "write each setting at the top level"),
        ("log_level = 'info'\nlog-level = 'warn'", "are the same setting"),
        ("in_memory = true\ndata_dir = 'data'", "cannot be used with"),
        ("memory_limit = 0.4", "a size such as 2GiB"),
    ] {
        run(&mut with_file("", text).0, b"").fails(2, words);
    }
}

#[test]
fn a_bad_flag_gets_one_line_that_says_what_to_do() {
    for (flags, words) in [
        ("--thraeds 2", "'--threads'"),
        ("--threads 0", "--threads must be a number from 1 to 1024, not \"0\""),
        ("--listen 5672", "an address such as 127.0.0.1:5672"),
        ("--listen amqp://ann:hunter2@", "an address such as"),
        ("--listen off", "both off"),
        ("--heartbeat 1500ms", "whole seconds"),
        ("--memory-limit 512", "at least 64KiB"),
        ("--log-level loud", "warn, info or debug"),
        ("--in-memory --data-dir data", "--in-memory cannot be used with --data-dir"),
        ("--default-user ann", "set LEVERET_DEFAULT_PASS"),
        ("--default-pass=hunter2", "'--default-pass-file'"),
        ("--amqps 127.0.0.1:0", "add --tls-cert FILE"),
        ("--tls-cert a.pem", "add --amqps ADDR"),
        ("--amqps 127.0.0.1:0 --tls-cert a.pem --tls-require-client-cert", "name the CA"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        run(leveret(&format!("serve {flags}")).current_dir(&folder), b"").fails(2, words);
    }
}

#[test]
fn a_file_that_is_not_ready_yet_exits_1_so_that_a_service_manager_tries_again() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty"), "").unwrap();
    for (flags, words) in [
        ("--config absent", "cannot read absent"),
        ("--default-pass-file absent", "cannot read absent"),
        ("--default-pass-file empty", "must hold one line"),
        ("--amqps 127.0.0.1:0 --tls-cert absent", "cannot read absent"),
        ("--https 127.0.0.1:0 --tls-cert empty", "must hold certificates"),
    ] {
        run(serve(flags).current_dir(&folder), b"").fails(1, words);
    }
}

#[test]
fn a_misspelt_variable_is_an_error_but_those_of_clients_and_kubernetes_are_not() {
    let mut command = serve("--in-memory");
    command.envs([
        ("LEVERET_URL", "amqp://ann:hunter2@broker"),
        ("LEVERET_TO", "amqp://broker"),
        ("LEVERET_PORT", "tcp://10.0.0.1:5672"),
        ("LEVERET_PORT_5672_TCP_PORT", "5672"),
        ("LEVERET_SERVICE_HOST", "10.0.0.1"),
        ("LEVERET_SERVICE_PORT_AMQP", "5672"),
        ("LEVERET_CONSOLE_SERVICE_PORT", "15672"),
        ("RABBITMQ_DEFAULT_OTHER", "1"),
    ]);
    assert!(!Broker::start(&mut command).stop().contains("WARN"));
    assert!(Broker::start(command.env("LEVERET_PORT", "5673")).stop().contains("LEVERET_PORT is ignored"));
    run(serve("--in-memory").env("LEVERET_DEFAULT_PAS", "hunter2"), b"")
        .fails(2, "the nearest is LEVERET_DEFAULT_PASS");
}

#[test]
fn the_first_user_comes_from_rabbitmqs_variables_and_the_password_is_never_shown() {
    let mut command = serve("--in-memory --log-level debug");
    command.envs([
        ("RABBITMQ_DEFAULT_USER", "ann"),
        ("RABBITMQ_DEFAULT_PASS", "hunter2"),
        ("RABBITMQ_DEFAULT_VHOST", "shop"),
    ]);
    let mut broker = Broker::start(&mut command);
    broker.run("status").fails(1, "401");
    broker.login = "ann:hunter2";
    broker.run("publish jobs one --declare --vhost shop").ok();
    assert_eq!(broker.run("queues --json").json()[0]["vhost"], "shop");

    let helps = [
        broker.run("publish --help").ok(),
        broker.run("status --help").ok(),
        run(command.arg("--help"), b"").ok(),
    ];
    assert!(!(helps.concat() + &broker.stop()).contains("hunter2"));
}

#[test]
fn a_password_file_beats_rabbitmqs_variable_and_counts_only_once() {
    let (mut command, folder) = with_file("", "default_user = 'ann'\ndata_dir = 'data'");
    fs::write(folder.path().join("secret"), "\u{feff}hunter2\r\n\r\n").unwrap();
    command
        .env("RABBITMQ_DEFAULT_PASS", "other")
        .env("LEVERET_DEFAULT_PASS_FILE", folder.path().join("secret"));
    Broker::start(&mut command).stop();

    let mut broker = Broker::start(command.env("LEVERET_DEFAULT_USER", "bob"));
    assert!(broker.log.contains("the default user was not made"));
    broker.login = "ann:hunter2";
    broker.run("status").ok();
}

#[test]
fn a_connection_past_the_limit_is_refused() {
    let broker = Broker::start(&mut serve("--in-memory --max-connections 1"));
    broker.feed("definitions import - --vhost /", r#"{"queues": [{"name": "jobs"}]}"#).ok();
    let mut consumer = Running(broker.command("consume jobs").spawn().unwrap());
    while broker.run("queues --json").json()[0]["consumers"] == 0 {
        assert!(consumer.0.try_wait().unwrap().is_none());
    }
    broker.run("purge jobs").fails(1, "limit");
}

#[test]
fn the_log_level_hides_what_is_below_it() {
    let lines = |level: &str| {
        run(&mut serve(&format!("--in-memory --definitions /dev/stdin --log-level {level}")), b"?")
            .err
            .lines()
            .count()
    };
    assert_eq!([lines("info"), lines("WARN")], [2, 1]);
}

#[test]
fn the_heartbeat_and_the_limit_on_bodies_reach_clients() {
    let broker = Broker::start(&mut serve("--in-memory --heartbeat 2m --max-body-size 1KiB --threads 3"));
    broker.feed("publish jobs --declare --whole", [0; 1024]).ok();
    broker.feed("publish jobs --whole", [0; 1025]).fails(1, "406");

    let mut socket = TcpStream::connect(broker.address("amqp").unwrap()).unwrap();
    let mut ask = |request: &[u8]| {
        socket.write_all(request).unwrap();
        let mut head = [0; 7];
        socket.read_exact(&mut head).unwrap();
        let mut rest = vec![0; usize::from(u16::from_be_bytes([head[5], head[6]])) + 1];
        socket.read_exact(&mut rest).map(|()| rest).unwrap()
    };
    ask(b"AMQP\0\0\x09\x01");
    let tune = ask(b"\x01\0\0\0\0\0\x24\0\x0a\0\x0b\0\0\0\0\x05PLAIN\0\0\0\x0c\0guest\0guest\x05en_US\xce");
    assert!(tune.ends_with(&[0, 120, 0xce]), "{tune:?}");
}
