//! The processes below this one: adopting them, and ending them all.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions};

/// How long killed processes may take to end. One that is stuck in the kernel is left behind.
const PATIENCE: Duration = Duration::from_secs(5);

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

/// Kills and reaps every descendant.
///
/// Only children are signalled, whose pids cannot be reused before they are reaped. As each ends,
/// its own children become this process's, whatever session they are in.
pub fn kill_all() {
    let (me, began) = (std::process::id().to_string(), Instant::now());
    while began.elapsed() < PATIENCE {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
        let pids = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
        for child in pids
            .filter(|pid| status_field(pid, "PPid").as_ref() == Some(&me))
            .filter_map(Pid::from_raw)
        {
            let _ = rustix::process::kill_process_group(child, Signal::KILL);
            let _ = rustix::process::kill_process(child, Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}
