//! What /proc tells of a process: whether it runs, and how much it and its children have done.

use std::time::Duration;

use crate::health::Device;

/// The most processes below one worker that are added up.
const MAX_PROCESSES: usize = 1024;

/// Processor time, and bytes read or written. They drop when a child's work goes unreaped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub processor: Duration,
    pub bytes: u64,
}

fn read(pid: u32, file: &str) -> Option<String> {
    std::fs::read(format!("/proc/{pid}/{file}"))
        .ok()
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The fields from the third on. The second is the name, in brackets, which may hold spaces.
fn stat(pid: u32, file: &str) -> Option<String> {
    Some(read(pid, file)?.rsplit_once(") ")?.1.to_owned())
}

/// Of its main thread, as `ps` shows it.
pub fn state(pid: u32) -> Option<char> {
    stat(pid, &format!("task/{pid}/stat"))?.chars().next()
}

/// It changes whenever the main thread has run and gone to sleep again.
pub fn sleeps(pid: u32) -> Option<u64> {
    super::tree::status_field(pid, "voluntary_ctxt_switches")?.parse().ok()
}

/// Whether the main thread is in `signal.pause()`, which any handled signal would end.
pub fn waits_for_a_signal(pid: u32) -> bool {
    read(pid, "wchan").is_some_and(|name| name.contains("pause") || name.contains("sigsuspend"))
}

/// Whether the main thread waits for a lock or a condition. A signal does no harm to such a wait.
pub fn waits_in_a_futex(pid: u32) -> bool {
    let number = read(pid, "syscall").and_then(|call| call.split(' ').next()?.parse().ok());
    number == Some(nix::libc::SYS_futex)
        || read(pid, "wchan").is_some_and(|name| name.contains("futex"))
}

/// The worker and the processes below it.
fn family(worker: u32) -> impl Iterator<Item = u32> {
    let mut open = vec![worker];
    let next = move || {
        let pid = open.pop()?;
        for task in std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children =
                std::fs::read_to_string(task.path().join("children")).unwrap_or_default();
            open.extend(children.split(' ').filter_map(|child| child.parse::<u32>().ok()));
        }
        Some(pid)
    };
    std::iter::from_fn(next).take(MAX_PROCESSES)
}

pub fn usage(worker: u32) -> Usage {
    let (mut total, mut ticks) = (Usage::default(), 0);
    for pid in family(worker) {
        // Its own time in user and kernel mode, and that of the children that it has reaped.
        let times = stat(pid, "stat").unwrap_or_default();
        ticks +=
            times.split(' ').skip(11).take(4).filter_map(|n| n.parse::<u64>().ok()).sum::<u64>();
        let io = read(pid, "io").unwrap_or_default();
        let counts = io.lines().filter_map(|line| line.split_once(": ")?.1.parse::<u64>().ok());
        total.bytes = counts.fold(total.bytes, u64::saturating_add);
    }
    let per_second = rustix::param::clock_ticks_per_second().max(1);
    Usage { processor: Duration::from_millis(ticks * 1000 / per_second), ..total }
}

/// The GPUs and InfiniBand adapters that the worker or a child holds open, as in `nvidia3`.
pub fn devices(worker: u32) -> impl Iterator<Item = String> {
    let files = family(worker).flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")));
    let name = |file: std::fs::DirEntry| {
        Some(std::fs::read_link(file.path()).ok()?.file_name()?.to_str()?.to_owned())
    };
    files.flatten().flatten().filter_map(name).filter(|name| Device::is_file_name(name))
}
