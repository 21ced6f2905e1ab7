//! What the operating system says about this process. Where it says nothing, there is no figure.

use std::fs;

use rustix::process::{Resource, getrlimit};

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(super) fn resident_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

pub(super) fn open_files() -> Option<u64> {
    Some(fs::read_dir("/dev/fd").ok()?.count() as u64)
}

pub(super) fn max_open_files() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}
