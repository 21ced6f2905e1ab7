//! A broker in a process of its own, and what `/proc` and its folder say about it.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use tempfile::TempDir;

use crate::Result;

pub struct Broker {
    child: Child,
    folder: TempDir,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub memory_kib: u64,
    pub descriptors: u64,
    pub disk_kib: u64,
    pub cpu: Duration,
}

impl Broker {
    pub fn start(port: u16) -> Result<Broker> {
        // Or the load would go to whatever listens there.
        TcpListener::bind(("127.0.0.1", port))
            .map_err(|cause| format!("cannot use port {port}: {cause}; choose another --port"))?;
        let folder: TempDir = tempfile::tempdir()?;
        let child: Child = Command::new(std::env::current_exe()?)
            .args(["serve", "--listen", &format!("127.0.0.1:{port}")])
            .args(["--http", &format!("127.0.0.1:{}", port + 10_000), "--data-dir"])
            .arg(folder.path().join("data"))
            .stderr(File::create(folder.path().join("log"))?)
            .spawn()?;
        let mut broker: Broker = Broker { child, folder };
        for _ in 0..1000 {
            broker.check()?;
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return Ok(broker);
            }
            sleep(Duration::from_millis(10));
        }
        Err("the broker did not listen within 10 s".into())
    }

    /// Fails if the broker has exited.
    pub fn check(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        let log: String = fs::read_to_string(self.folder.path().join("log"))?;
        Err(format!("the broker ended with {status}: {}", log.lines().last().unwrap_or_default()).into())
    }

    /// The lines of its log that tell of a fault of its own.
    pub fn errors(&self) -> Result<Vec<String>> {
        let log: String = fs::read_to_string(self.folder.path().join("log"))?;
        let is_bad = |line: &&str| line.contains("ERROR") || line.contains("panicked");
        Ok(log.lines().filter(is_bad).map(String::from).collect())
    }

    pub fn sample(&mut self) -> Result<Sample> {
        self.check()?;
        let process: String = format!("/proc/{}", self.child.id());
        let statm: String = fs::read_to_string(format!("{process}/statm"))?;
        let pages: u64 = statm.split(' ').nth(1).ok_or("cannot read statm")?.parse()?;
        let stat: String = fs::read_to_string(format!("{process}/stat"))?;
        let fields = stat.rsplit_once(") ").ok_or("cannot read stat")?.1.split(' ');
        let ticks: u64 = fields.skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
        Ok(Sample {
            memory_kib: pages * rustix::param::page_size() as u64 / 1024,
            descriptors: fs::read_dir(format!("{process}/fd"))?.count() as u64,
            disk_kib: disk_kib(&self.folder.path().join("data"))?,
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
        })
    }
}

/// A file that is deleted while the folder is read counts as nothing.
fn disk_kib(folder: &Path) -> Result<u64> {
    Ok(fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.blocks() / 2)).sum())
}

impl Drop for Broker {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            drop(self.child.wait());
        }
    }
}
