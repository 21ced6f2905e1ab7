//! The workloads that first fill a queue or a stream, and then time how fast it is read.

use std::path::Path;
use std::time::Instant;

use super::load::{Load, Monitor, RunLength};
use super::process::cpu_share;
use super::report::Figures;
use super::topology::Topology;
use super::workload::Workload;
use super::{Options, SETTLING_TIME, bystander};
use crate::error::Error;

const BACKLOG_MESSAGES: u64 = 50_000;
const STREAM_MESSAGES: u64 = 500_000;

pub(super) fn run(
    load: &mut Load,
    topology: &Topology<'_>,
    options: &Options,
    monitor: &Monitor<'_>,
) -> Result<Figures, Error> {
    let workload = topology.spec.workload;
    let messages =
        options.count.unwrap_or(if workload.uses_stream() { STREAM_MESSAGES } else { BACKLOG_MESSAGES });
    let empty_bytes = monitor.resident_bytes();
    let fill = load.run(RunLength::Count(messages), &monitor.phase("filling"))?;
    if monitor.process.is_some() || options.cold.is_some() || workload == Workload::Bystander {
        std::thread::sleep(SETTLING_TIME);
    }
    let resident_bytes = monitor.resident_bytes();
    if let Some(folder) = &options.cold {
        let cannot =
            |cause| Error::io(format!("cannot drop {} from the page cache", folder.display()), &cause);
        drop_from_cache(folder).map_err(cannot)?;
    }
    let mut read = || {
        // Deliveries begin as soon as there is a consumer, so the time to start one counts.
        let (began, cpu_before) = (Instant::now(), monitor.cpu_time());
        load.add_consumers(topology.consumers()?);
        load.run(RunLength::Count(messages), &monitor.phase("reading"))?;
        let seconds = began.elapsed().as_secs_f64();
        Ok(Figures {
            messages,
            seconds,
            broker_cpu_share: cpu_share(cpu_before, monitor.cpu_time(), seconds),
            fill_cpu_ns_per_message: fill.cpu_ns_per_message(),
            body_bytes: fill.body_bytes,
            fill_per_s: Some(fill.per_s()),
            resident_bytes,
            empty_bytes,
            ..Figures::default()
        })
    };
    if workload == Workload::Bystander { bystander::beside(topology, monitor, read) } else { read() }
}

/// Has the system forget its copy of every file under `folder`. A link is not followed.
#[cfg(target_os = "linux")]
fn drop_from_cache(folder: &Path) -> std::io::Result<()> {
    let drop_entry = |entry: std::fs::DirEntry| match entry.file_type()? {
        kind if kind.is_dir() => drop_from_cache(&entry.path()),
        kind if kind.is_file() => {
            let file = std::fs::File::open(entry.path())?;
            // Only pages that are on the disk can be dropped.
            file.sync_data()?;
            Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
        }
        _ => Ok(()),
    };
    std::fs::read_dir(folder)?.try_for_each(|entry| match drop_entry(entry?) {
        // The broker has deleted it meanwhile.
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    })
}

#[cfg(not(target_os = "linux"))]
fn drop_from_cache(_: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
