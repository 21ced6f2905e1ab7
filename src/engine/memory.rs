//! How much memory there is, and how much of it messages may take when nobody has said.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The total that is assumed where there is no `/proc`.
const UNKNOWN_TOTAL_BYTES: u64 = 4 << 30;

/// The machine's memory, or the container's or the process's cap if that is less.
pub(super) fn available_bytes() -> u64 {
    static TOTAL_BYTES: LazyLock<u64> = LazyLock::new(|| total_bytes(Path::new("/")));
    *TOTAL_BYTES
}

/// The default memory limit: 40% of [`available_bytes`]. The rest is for declarations, connections and
/// fragmentation.
pub(super) fn default_limit() -> u64 {
    available_bytes() / 5 * 2
}

fn total_bytes(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let machine = read("proc/meminfo".as_ref())
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:")?.trim_end_matches("kB").trim().parse::<u64>().ok())
        .map(|kib| kib * 1024);
    let groups = read("proc/self/cgroup".as_ref());
    let caps = groups.lines().flat_map(cap_files).filter_map(|path| read(&path).trim().parse::<u64>().ok());
    let limits = read("proc/self/limits".as_ref());
    let own_caps = limits.lines().filter_map(|line| {
        let values = line.strip_prefix("Max data size").or(line.strip_prefix("Max address space"))?;
        values.split_whitespace().next()?.parse::<u64>().ok()
    });
    caps.chain(own_caps).chain(machine).min().unwrap_or(UNKNOWN_TOTAL_BYTES)
}

/// The files that may cap the control group on one `line` of `/proc/self/cgroup`: its own and its ancestors'.
///
/// `memory.high` counts as a cap. The kernel kills nothing there, but without swap it throttles the process
/// almost to a halt.
fn cap_files(line: &str) -> Vec<PathBuf> {
    let (base, files, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => ("sys/fs/cgroup", &["memory.max", "memory.high"][..], group),
        [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
            ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..], group)
        }
        _ => return Vec::new(),
    };
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .flat_map(|group| files.iter().map(move |file| Path::new(base).join(group).join(file)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_cap_above_the_process_counts() -> std::io::Result<()> {
        let root = tempfile::tempdir()?;
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap())?;
            fs::write(root.path().join(path), text)
        };
        write("proc/meminfo", "MemTotal:       8000 kB\nMemFree: 1 kB\n")?;
        assert_eq!(total_bytes(root.path()), 8_192_000);

        write("proc/self/cgroup", "0::/pod/app\n")?;
        write("sys/fs/cgroup/pod/app/memory.max", "max\n")?;
        write("sys/fs/cgroup/pod/memory.max", "5000000\n")?;
        assert_eq!(total_bytes(root.path()), 5_000_000);

        write("sys/fs/cgroup/pod/memory.high", "4500000\n")?;
        assert_eq!(total_bytes(root.path()), 4_500_000);
        write("sys/fs/cgroup/pod/app/memory.high", "4000000\n")?;
        assert_eq!(total_bytes(root.path()), 4_000_000);

        write("proc/self/cgroup", "4:cpu,memory:/docker/abc\n")?;
        write("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000000\n")?;
        assert_eq!(total_bytes(root.path()), 3_000_000);

        let limits =
            "Max data size  unlimited  unlimited  bytes\nMax address space  2000000  4000000  bytes\n";
        write("proc/self/limits", limits)?;
        assert_eq!(total_bytes(root.path()), 2_000_000);
        Ok(())
    }
}
