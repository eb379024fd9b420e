//! The runner's side of the template: a Python process that has done the script's heavy imports,
//! and forks workers from there. Its own side is in `python/`.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use reknit_config::ProgramKind;
use reknit_network::link;
use reknit_protocol::WorkerId;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use rustix::process::Pid;
use serde::Deserialize;
use serde_json::json;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::output::{self, Route, Stream};
use super::{Job, Wake, Waker, environment, preloaded, process};

const SOURCES: [(&str, &str); 6] = [
    ("_reknit_adapter.py", include_str!("python/_reknit_adapter.py")),
    ("_reknit_start.py", include_str!("python/_reknit_start.py")),
    ("_reknit_sources.py", include_str!("python/_reknit_sources.py")),
    ("_reknit_scan.py", include_str!("python/_reknit_scan.py")),
    ("_reknit_preload.py", include_str!("python/_reknit_preload.py")),
    ("_reknit_template.py", include_str!("python/_reknit_template.py")),
];

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TemplateMessage {
    Ready {
        /// The script has a `reknit.Job`, or a loop that an adapter will run.
        has_job: bool,
        /// The adapter that the script could have, and lacks.
        adapter: Option<String>,
        /// It has imported something, so forking is worth it.
        warm: bool,
        /// It has PyTorch, and so can host the workers' TCP store.
        has_torch: bool,
        /// Why an import was left to the workers.
        remark: Option<String>,
    },
    /// The script cannot be run at all.
    Refused(String),
    Forked {
        worker: WorkerId,
        pid: i32,
    },
    Gone,
}

/// The sources are part of the binary, so that it needs no Python package beside it.
pub fn write_sources(scratch: &Path) -> io::Result<()> {
    SOURCES.iter().try_for_each(|(name, source)| std::fs::write(scratch.join(name), source))
}

/// The command that runs one of the sources with the script's name and `args` after it.
pub fn command(job: &Job, python: &Path, source: &str, args: &[OsString]) -> Command {
    let options = json!({
        "module": job.config.program.kind == ProgramKind::Module,
        "warm": job.config.warm_start && job.config.numa_binding.is_none(),
        "numa_binding": job.config.numa_binding,
        "adapter": if job.config.is_rehearsal { "off" } else { job.config.adapter },
    });
    let mut command = Command::new(python);
    command.arg("-u").arg(job.scratch().join(source)).arg(options.to_string());
    command.arg(&job.config.program.name).args(args);
    command
}

pub struct Template {
    socket: Arc<AsyncFd<OwnedFd>>,
    pub pid: Pid,
    /// Keeps the process from being mistaken for another with its pid.
    pidfd: OwnedFd,
}

impl Template {
    pub fn start(job: &Job, python: &Path, waker: Waker) -> io::Result<Self> {
        let (ours, theirs) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let mut command = command(job, python, "_reknit_template.py", &job.config.program.args);
        let own = environment::own_names(job);
        command.envs(environment::shared(job)).env("REKNIT_TEMPLATE_OWN", own.join(","));
        let screen = |stream| output::open(Route::to_screen(stream)).map(|(sink, _)| sink);
        let (out, err) = (screen(Stream::Stdout)?, screen(Stream::Stderr)?);
        let stdio = [theirs.as_fd(), out.as_fd(), err.as_fd()];
        let pid = match preloaded::run(process::tie(&mut command), stdio) {
            Some(pid) => pid,
            None => Pid::from_child(&command.stdin(theirs).stdout(out).stderr(err).spawn()?),
        };
        let pidfd = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
        let socket = Arc::new(process::watchable(ours)?);
        tokio::spawn(listen(Arc::clone(&socket), waker));
        Ok(Self { socket, pid, pidfd })
    }

    /// Ends the last attempt's TCP store, and serves an empty one on `listener`.
    pub fn host_store(&self, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.send(&json!({ "store": true }), &[listener])
    }

    /// Answered by `TemplateMessage::Forked`. `args` are those that differ from the template's, by index.
    pub fn fork(
        &self,
        worker: WorkerId,
        variables: &environment::Variables,
        args: &[(usize, String)],
        stdio: [BorrowedFd<'_>; 3],
    ) -> io::Result<()> {
        self.send(&json!({ "worker": worker, "variables": variables, "args": args }), &stdio)
    }

    fn send(&self, request: &serde_json::Value, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        link::send_with_fds(self.socket.get_ref(), request.to_string().as_bytes(), fds).map(drop)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, rustix::process::Signal::KILL);
    }
}

async fn listen(socket: Arc<AsyncFd<OwnedFd>>, waker: Waker) {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let receive =
            |fd: &OwnedFd| Ok(rustix::net::recv(fd, &mut buffer[..], RecvFlags::DONTWAIT)?.0);
        let received = socket.async_io(Interest::READABLE, receive).await;
        let Some(news) = received.ok().and_then(|len| serde_json::from_slice(&buffer[..len]).ok())
        else {
            return waker.wake(Wake::Template(TemplateMessage::Gone)).await;
        };
        waker.wake(Wake::Template(news)).await;
    }
}
