//! Runs the binary, in a folder of its own and with no variable but those that a test sets.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

/// `line` is split at spaces.
pub fn leveret(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret"));
    command.args(line.split_whitespace()).env_clear();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A broker on ports of the system's choice.
pub fn serve(flags: &str) -> Command {
    leveret(&format!("serve --listen 127.0.0.1:0 --http 127.0.0.1:0 {flags}"))
}

/// A line for each number.
pub fn numbers(range: std::ops::Range<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub fn run(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = command.spawn().unwrap();
    // A command that fails need not read it all.
    _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code().unwrap(), out: text(&output.stdout), err: text(&output.stderr) }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!((self.code, &*self.err), (0, ""));
        self.out
    }

    #[track_caller]
    pub fn json(self) -> Json {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// It must have failed with one line, which has `words` and not the tests' password.
    #[track_caller]
    pub fn fails(self, code: i32, words: &str) -> String {
        let lines: Vec<&str> = self.err.lines().filter(|line| !line.contains(" INFO ")).collect();
        assert!(self.code == code && lines.len() == 1 && lines[0].contains(words), "{self:?}");
        assert!(!self.err.contains("hunter2"), "{self:?}");
        self.out
    }
}

/// A process that is killed if its test fails.
pub struct Running(pub Child);

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Broker {
    pub process: Running,
    /// What has been read of the log.
    pub log: String,
    /// What commands log in with.
    pub login: &'static str,
    lines: Lines<BufReader<ChildStderr>>,
    folder: TempDir,
}

impl Broker {
    pub fn new() -> Broker {
        Broker::start(&mut serve("--in-memory"))
    }

    pub fn start(command: &mut Command) -> Broker {
        let mut broker = Broker::spawn(command);
        broker.await_log("is listening");
        broker
    }

    pub fn spawn(command: &mut Command) -> Broker {
        let folder = tempfile::tempdir().unwrap();
        let mut process = Running(command.current_dir(&folder).spawn().unwrap());
        let lines = BufReader::new(process.0.stderr.take().unwrap()).lines();
        Broker { process, log: String::new(), login: "guest:guest", lines, folder }
    }

    pub fn await_log(&mut self, words: &str) {
        loop {
            let line = self.lines.next().unwrap_or_else(|| panic!("no '{words}' in:\n{}", self.log)).unwrap();
            self.log += &format!("{line}\n");
            if line.contains(words) {
                return;
            }
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn address(&self, scheme: &str) -> Option<&str> {
        self.log.split_whitespace().find_map(|word| word.strip_prefix(scheme)?.strip_prefix("://"))
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}@{}", self.login, self.address(scheme).unwrap_or("127.0.0.1:0"))
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = leveret(line);
        command
            .env("LEVERET_URL", self.url("amqp"))
            .env("LEVERET_HTTP_URL", self.url("http"))
            .current_dir(self.folder());
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        self.feed(line, "")
    }

    pub fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Ran {
        run(&mut self.command(line), input.as_ref())
    }

    /// Declares a durable queue in `/`.
    pub fn declare(&self, queue: &str, arguments: Json) {
        let queue = json!({ "vhost": "/", "name": queue, "durable": true, "arguments": arguments });
        self.import(json!({ "queues": [queue] }));
    }

    pub fn import(&self, definitions: Json) {
        self.feed("definitions import -", definitions.to_string()).ok();
    }

    /// The ready messages of a queue, as `peek` describes them.
    pub fn ready(&self, queue: &str) -> Vec<Json> {
        let lines = self.run(&format!("peek {queue} -n 100000 --json")).ok();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// A line for the body of each ready message.
    pub fn bodies(&self, queue: &str) -> String {
        self.ready(queue)
            .iter()
            .map(|message| format!("{}\n", message["payload"].as_str().unwrap()))
            .collect()
    }

    /// Stops it as a service manager would, and returns the whole log.
    pub fn stop(mut self) -> String {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.0.wait().unwrap().code(), Some(0));
        self.log + &self.lines.map(|line| line.unwrap() + "\n").collect::<String>()
    }
}
