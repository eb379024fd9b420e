//! The runner that an agent starts for the job in its config file. It outlives that agent, and the
//! next one finds it by a lock.

use std::fs::{File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use reknit_base::error::{Doing, Error};
use reknit_config::OwnJob;
use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::sync::oneshot;

pub(super) struct OwnRunner {
    /// None for one that an earlier agent has started.
    pidfd: Option<OwnedFd>,
    /// Its exit code, if this agent can know it.
    pub(super) ended: oneshot::Receiver<Option<u8>>,
}

impl OwnRunner {
    pub(super) fn start(job: &OwnJob, socket: &Path) -> Result<Self, Error> {
        let path = socket.with_added_extension("lock");
        let lock = File::create(&path)
            .and_then(|_| File::open(&path))
            .doing(format!("write to {}", path.display()))?;
        let (end, ended) = oneshot::channel();
        let (pidfd, wait): (_, Box<dyn FnOnce() -> Option<u8> + Send>) = match lock.try_lock() {
            Err(TryLockError::WouldBlock) => (None, Box::new(move || lock.lock().ok().and(None))),
            locked => {
                locked.doing("lock the runner's file")?;
                let mut command = Command::new(std::env::current_exe().doing("find this program")?);
                reknit_node::systemd::VARIABLES
                    .into_iter()
                    .for_each(|name| _ = command.env_remove(name));
                // As its standard input, the lock lasts exactly as long as the runner and its workers.
                command
                    .arg("run")
                    .arg("--agent")
                    .arg(socket)
                    .envs(job.variables.clone())
                    .stdin(lock);
                let mut child = command.process_group(0).spawn().doing("start the runner")?;
                let pidfd =
                    rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
                (pidfd.ok(), Box::new(move || Some(child.wait().ok()?.code()? as u8)))
            }
        };
        std::thread::Builder::new()
            .name("runner".into())
            .spawn(|| end.send(wait()))
            .doing("start a thread")?;
        Ok(Self { pidfd, ended })
    }

    /// False if it is not this agent's child.
    pub(super) fn interrupt(&self) -> bool {
        self.pidfd
            .as_ref()
            .is_some_and(|pidfd| rustix::process::pidfd_send_signal(pidfd, Signal::INT).is_ok())
    }
}
