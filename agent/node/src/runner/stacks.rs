//! Takes the Python stacks of workers.
//!
//! Each worker has Python's `faulthandler` write to a file on a signal. That needs no GIL, so it
//! answers from native code too, and the signal is one that any other process ignores.

use std::fmt;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reknit_protocol::{NodeId, Seat};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

/// The first looks at a dump come sooner.
const LOOK_EVERY: Duration = Duration::from_millis(25);
const MAX_LOOKS: u32 = 90;
/// A quarter of a second. The others wait for a frozen worker, and its stack is not worth more.
const MAX_LOOKS_AT_THE_FROZEN: u32 = 14;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "File \"{}\", line {}, in {}", self.file, self.line, self.function)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStacks {
    pub seat: Seat,
    pub pid: u32,
    /// The main thread first, each with its most recent call last; or why there is none.
    pub threads: Result<Vec<Vec<Frame>>, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobStacks {
    pub job: String,
    pub node: NodeId,
    pub workers: Vec<WorkerStacks>,
}

pub struct Subject {
    pub seat: Seat,
    pub pid: u32,
    pub pidfd: Arc<AsyncFd<OwnedFd>>,
    pub file: PathBuf,
    /// Two takers at once would empty the file for each other.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    /// If it is stopped, it may run again to give its stack.
    pub may_wake: bool,
}

pub async fn take(subjects: Vec<Subject>) -> Vec<WorkerStacks> {
    let tasks: tokio::task::JoinSet<_> = subjects
        .into_iter()
        .map(|subject| async move {
            WorkerStacks { seat: subject.seat, pid: subject.pid, threads: ask(&subject).await }
        })
        .collect();
    let mut workers = tasks.join_all().await;
    workers.sort_by_key(|worker| worker.seat);
    workers
}

async fn ask(subject: &Subject) -> Result<Vec<Vec<Frame>>, String> {
    let _turn = subject.turn.lock().await;
    if !subject.may_wake
        && super::tree::status_field(subject.pid, "State")
            .is_some_and(|state| state.starts_with(['T', 't']))
    {
        return Err("it is stopped, by SIGSTOP or a debugger".into());
    }
    let emptied = std::fs::File::options().write(true).truncate(true).open(&subject.file);
    emptied.map_err(|_| "it is still starting, or runs under --no-python")?;
    let send = |signal| {
        rustix::process::pidfd_send_signal(subject.pidfd.get_ref(), signal)
            .map_err(|_| "it has ended")
    };
    if subject.may_wake {
        // This shows that the pid is still its own. A dump of frames that are changing could crash it.
        send(Signal::STOP)?;
        super::process::signal_main_thread(subject.pid, Signal::URG);
        send(Signal::CONT)?;
    } else {
        send(Signal::URG)?;
    }
    let mut last = Vec::new();
    for look in 1..=if subject.may_wake { MAX_LOOKS_AT_THE_FROZEN } else { MAX_LOOKS } {
        tokio::time::sleep(LOOK_EVERY.min(LOOK_EVERY * look / 10)).await;
        let dump = std::fs::read(&subject.file).unwrap_or_default();
        // A dump has no end mark, but its last frame is the one that started the script.
        let text = String::from_utf8_lossy(&dump);
        let whole = text
            .lines()
            .last()
            .is_some_and(|line| line.contains("/_reknit_") || line.trim() == "...");
        if dump == last && whole {
            return Ok(parse(&text));
        }
        last = dump;
    }
    let threads = parse(&String::from_utf8_lossy(&last));
    if threads.is_empty() {
        Err("it does not answer; it may be stuck in the kernel".into())
    } else {
        Ok(threads)
    }
}

fn parse(dump: &str) -> Vec<Vec<Frame>> {
    let frame = |line: &str| {
        let (file, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        let frame =
            Frame { file: file.into(), line: line.parse().unwrap_or(0), function: function.into() };
        (!file.contains("/_reknit_")).then_some(frame)
    };
    // The oldest thread, which is the main one, is dumped last.
    let threads = dump.rsplit("\n\n").filter(|thread| !thread.is_empty());
    threads.map(|thread| thread.lines().rev().filter_map(frame).collect()).collect()
}
