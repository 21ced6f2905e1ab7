//! Processor time and memory, as Linux gives them under `/proc`. Elsewhere they go unreported.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, ErrorKind};

/// A process, or one thread of this one.
#[derive(Clone)]
pub(super) struct Process {
    folder: PathBuf,
    /// A thread has no memory of its own.
    is_thread: bool,
}

impl Process {
    pub(super) fn find(pid: u32) -> Result<Process, Error> {
        let process = Process { folder: format!("/proc/{pid}").into(), is_thread: false };
        let text = format!("cannot read /proc/{pid}; --pid needs Linux, and a broker on this machine");
        process.cpu_time().map(|_| process).ok_or_else(|| Error::new(ErrorKind::NotFound, text))
    }

    pub(super) fn this_thread() -> Option<Process> {
        Some(Process { folder: fs::canonicalize("/proc/thread-self").ok()?, is_thread: true })
    }

    /// User and system time together.
    pub(super) fn cpu_time(&self) -> Option<Duration> {
        let ticks = cpu_ticks(&fs::read_to_string(self.folder.join("stat")).ok()?)?;
        (ticks * 1000).checked_div(rustix::param::clock_ticks_per_second()).map(Duration::from_millis)
    }

    pub(super) fn resident_bytes(&self) -> Option<u64> {
        let statm = fs::read_to_string(self.folder.join("statm")).ok().filter(|_| !self.is_thread)?;
        Some(statm.split(' ').nth(1)?.parse::<u64>().ok()? * rustix::param::page_size() as u64)
    }
}

/// The share of one core that was used between two readings of [`Process::cpu_time`], taken `seconds` apart.
pub(super) fn cpu_share(first: Option<Duration>, last: Option<Duration>, seconds: f64) -> Option<f64> {
    Some(last?.checked_sub(first?)?.as_secs_f64() / seconds)
}

/// Fields 14 and 15 of `stat`. The second field is a name in parentheses, which may hold anything.
fn cpu_ticks(stat: &str) -> Option<u64> {
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).map(|field| field.parse::<u64>().ok());
    Some(fields.next()?? + fields.next()??)
}

#[cfg(target_os = "linux")]
pub(super) fn pin_this_thread(cpu: u16) -> Result<(), Error> {
    use rustix::thread::{CpuSet, sched_setaffinity};

    let mut only = CpuSet::new();
    if usize::from(cpu) < CpuSet::MAX_CPU {
        only.set(cpu.into());
    }
    sched_setaffinity(None, &only)
        .map_err(|_| Error::invalid(format!("cannot run on processor {cpu}; choose another --floor-cpu")))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn pin_this_thread(_: u16) -> Result<(), Error> {
    Err(Error::new(ErrorKind::Unsupported, "--floor-cpu needs Linux; leave it out"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_with_spaces_and_parentheses_does_not_shift_the_fields() {
        assert_eq!(super::cpu_ticks("7 (a) (b c) S 1 7 7 0 -1 4194560 9 0 0 0 30 12 5 5 20 0"), Some(42));
    }
}
