//! One child process: started in a session of its own, watched by a pidfd, signalled as a group.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::Arc;

use nix::sys::signal::SigSet;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use reknit_protocol::{Signal, WorkerId};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;

use super::{Wake, Waker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Code(i32),
    Signal(Signal),
}

/// Starts a child that is reaped by its pid.
pub fn spawn(mut command: Command) -> io::Result<Pid> {
    Ok(Pid::from_child(&tie(&mut command).spawn()?))
}

/// Gives a command a session of its own, and ends it with this thread.
pub fn tie(command: &mut Command) -> &mut Command {
    // Trackers record a script's whole environment.
    command.env_remove(reknit_config::SECRET_VARIABLE);
    let parent = rustix::process::getpid();
    let prepare = move || {
        rustix::process::setsid()?;
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        SigSet::empty().thread_set_mask()?;
        if rustix::process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    };
    // SAFETY: between fork and exec, `prepare` makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) }
}

/// Any thread may take a signal that is sent to a stopped process, while the main one runs on.
pub fn signal_main_thread(pid: u32, signal: rustix::process::Signal) {
    let (pid, signal) = (nix::libc::c_long::from(pid), nix::libc::c_long::from(signal.as_raw()));
    // SAFETY: the call takes three numbers, and touches no memory.
    unsafe { nix::libc::syscall(nix::libc::SYS_tgkill, pid, pid, signal) };
}

/// Lets the event loop wait until `fd` can be read.
pub fn watchable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is held.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Reaps children that have ended, up to the first for which `is_watched` holds.
pub fn reap_orphans(is_watched: impl Fn(Pid) -> bool) {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while let Ok(status) = waitid(Id::All, peek)
        && status != WaitStatus::StillAlive
        && let Some(pid) = status.pid().and_then(|pid| Pid::from_raw(pid.as_raw()))
        && !is_watched(pid)
        && rustix::process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED).is_ok()
    {}
}

/// A child that has not been reaped, so that its pid and its group's are still its own.
pub struct Process {
    pub pid: Pid,
    pub pidfd: Arc<AsyncFd<OwnedFd>>,
}

impl Process {
    pub fn watch(pid: Pid, worker: WorkerId, waker: Waker) -> io::Result<Self> {
        let pidfd = Arc::new(watchable(rustix::process::pidfd_open(pid, PidfdFlags::empty())?)?);
        let watched = Arc::clone(&pidfd);
        tokio::spawn(async move {
            let _ = watched.readable().await;
            waker.wake(Wake::Exited(worker)).await;
        });
        Ok(Self { pid, pidfd })
    }

    pub fn id(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    pub fn signal(&self, signal: Signal) {
        let Some(signal) = rustix::process::Signal::from_named_raw(signal.0) else { return };
        self.send(signal);
        // A stopped process would keep the signal pending until its grace ran out.
        let _ = rustix::process::kill_process_group(self.pid, rustix::process::Signal::CONT);
    }

    pub fn send(&self, signal: rustix::process::Signal) {
        if rustix::process::kill_process_group(self.pid, signal).is_err() {
            let _ = rustix::process::pidfd_send_signal(self.pidfd.get_ref(), signal);
        }
    }

    /// For a process that has ended.
    pub fn reap(self) -> Status {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let reaped = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
        let status = reaped.ok().flatten().map(|s| (s.exit_status(), s.terminating_signal()));
        match status.or_else(|| self.peek()) {
            Some((Some(code), _)) => Status::Code(code),
            Some((_, Some(signal))) => Status::Signal(Signal(signal)),
            _ => Status::Signal(Signal::KILL),
        }
    }

    /// Whether SIGKILL is ending it, while its memory may not be free yet.
    pub fn is_killed(&self) -> bool {
        self.peek().is_some_and(|(_, signal)| signal == Some(Signal::KILL.0))
    }

    /// The end of a process that cannot be reaped yet. One that a debugger holds is, as an orphan.
    fn peek(&self) -> Option<(Option<i32>, Option<i32>)> {
        const EXIT_CODE_FIELD: usize = 52;
        let stat = std::fs::read(format!("/proc/{}/stat", self.id())).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The second field is the name, in brackets, which may hold spaces.
        let raw = stat.rsplit_once(')')?.1.split_whitespace().nth(EXIT_CODE_FIELD - 3)?;
        let status = std::process::ExitStatus::from_raw(raw.parse().ok()?);
        Some((status.code(), status.signal()))
    }
}
