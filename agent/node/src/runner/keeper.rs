//! The two processes of `reknit run`, which watch each other.
//!
//! The keeper is the process that the user started: it only passes signals on. Its child, in a
//! session of its own, is the runner. Whichever dies, even by SIGKILL, the other ends all the rest.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use reknit_base::error::{Doing, Error};

use super::{Job, preloaded, tree};

pub enum Side {
    /// The job is over, with this exit code.
    Keeper(Result<u8, Error>),
    Runner(Lifeline),
}

/// The runner's tie to the keeper.
pub struct Lifeline {
    /// Reads as closed once the keeper has died.
    pub pipe: OwnedFd,
    blocked: SigSet,
}

impl Lifeline {
    /// Lets in the signals that were held back until the runner could handle them.
    pub fn unblock_signals(&self) -> nix::Result<()> {
        self.blocked.thread_unblock()
    }
}

/// Must be called before any thread is started.
pub fn split(job: &Job) -> Result<Side, Error> {
    let handled = job.config.signals.iter().filter_map(|signal| Signal::try_from(signal.0).ok());
    let blocked: SigSet = handled.chain([Signal::SIGCHLD]).collect();
    blocked.thread_block().doing("block signals")?;
    // SAFETY: this installs no handler. An inherited "ignore" would make children unwaitable.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, nix::sys::signal::SigHandler::SigDfl) }
        .doing("reset SIGCHLD")?;
    // A shell makes the filter of `> >(tee log)` a child of the command.
    let inherited = tree::children();
    tree::adopt_orphans().doing("become a subreaper")?;
    let (pipe, held) =
        rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC).doing("make a pipe")?;
    if preloaded::is_offered() {
        std::mem::forget(held);
        return Ok(Side::Runner(Lifeline { pipe, blocked }));
    }
    // SAFETY: the process has one thread, so the child may do all that its parent could.
    match unsafe { nix::unistd::fork() }.doing("start the runner")? {
        ForkResult::Child => {
            drop(held);
            // A signal to the terminal's process group must reach one of the two, not both.
            rustix::process::setsid().doing("start a session")?;
            tree::adopt_orphans().doing("become a subreaper")?;
            Ok(Side::Runner(Lifeline { pipe, blocked }))
        }
        ForkResult::Parent { child } => {
            let code = keep(child, &blocked);
            tree::kill_all(&inherited, tree::AT_THE_END);
            let _ = std::fs::remove_dir_all(job.scratch());
            Ok(Side::Keeper(code))
        }
    }
}

fn keep(runner: Pid, blocked: &SigSet) -> Result<u8, Error> {
    loop {
        match blocked.wait().doing("wait for a signal")? {
            Signal::SIGCHLD => {
                match waitpid(runner, Some(WaitPidFlag::WNOHANG)).doing("wait for the runner")? {
                    WaitStatus::Exited(_, code) => return Ok(code as u8),
                    WaitStatus::Signaled(_, signal, _) => {
                        return Err(Error::Failed(format!(
                            "the runner was killed by {signal}, so its workers are ended too"
                        )));
                    }
                    _ => {}
                }
            }
            signal => kill(runner, signal).doing("pass a signal on")?,
        }
    }
}
