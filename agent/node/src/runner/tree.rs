//! The processes below this one: adopting them, and ending them all.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions};

/// How long killed processes may take to end at the end of a job.
pub const AT_THE_END: Duration = Duration::from_secs(5);
/// The same between two attempts, where recovery must not wait for a corpse.
pub const IN_PASSING: Duration = Duration::from_millis(200);

/// Makes this process the parent of every descendant whose own parent ends.
pub fn adopt_orphans() -> rustix::io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
}

/// One field of a process's `/proc/PID/status`.
pub fn status_field(pid: impl std::fmt::Display, name: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn children() -> Vec<Pid> {
    let me = std::process::id().to_string();
    let pids = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    pids.filter(|pid| status_field(pid, "PPid").as_ref() == Some(&me))
        .filter_map(Pid::from_raw)
        .collect()
}

/// Kills and reaps every descendant but the children in `spared` and theirs.
///
/// Only children are signalled, whose pids cannot be reused before they are reaped. As each ends,
/// its own children become this process's, whatever session they are in. One that is stuck in
/// the kernel is left behind after `patience`.
pub fn kill_all(spared: &[Pid], patience: Duration) {
    let began = Instant::now();
    while began.elapsed() < patience {
        let mut doomed = children();
        doomed.retain(|child| !spared.contains(child));
        if doomed.is_empty() {
            return;
        }
        for &child in &doomed {
            let _ = rustix::process::kill_process_group(child, Signal::KILL);
            let _ = rustix::process::kill_process(child, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
        for child in doomed {
            let _ = rustix::process::waitpid(Some(child), WaitOptions::NOHANG);
        }
    }
}
