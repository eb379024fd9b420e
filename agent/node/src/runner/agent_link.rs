//! The runner's link to its agent: a thread in this process, or another process that may come and go.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_base::error::Doing;
use reknit_base::runtime;
use reknit_network::link;
use reknit_protocol::{ToAgent, Tunnel, wire};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Job, Wake, Waker};
use crate::agent::{self, Defaults, Host};
use crate::exporters::Exporters;
use crate::health::{Health, cgroup};

const RETRY_EVERY: Duration = Duration::from_millis(50);

pub enum AgentMessage {
    /// The link is up. The first message must be a registration.
    Up(mpsc::UnboundedSender<ToAgent>),
    Message(reknit_protocol::FromAgent),
    Down,
    /// It can never work, for this reason.
    Hopeless(String),
}

/// For the sockets of workers that the agent is to join to other nodes.
pub type Tunnels = mpsc::UnboundedSender<(Tunnel, OwnedFd)>;

/// Resolves once an agent in this process has nothing left to do.
pub type Done = oneshot::Receiver<()>;

pub fn start(job: &Job, console: Console, waker: Waker) -> std::io::Result<(Tunnels, Done)> {
    let ((tunnels, sockets), (busy, done)) = (mpsc::unbounded_channel(), oneshot::channel());
    match job.config.agent.clone() {
        Some(socket) => {
            tokio::spawn(follow(socket.clone(), waker));
            tokio::spawn(hand_over(socket, sockets));
        }
        None => embed(job, console, waker, sockets, busy)?,
    }
    Ok((tunnels, done))
}

/// Runs an agent in this process, over the same messages as any other.
fn embed(
    job: &Job,
    console: Console,
    waker: Waker,
    tunnels: agent::Tunnels,
    busy: oneshot::Sender<()>,
) -> std::io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let theirs = theirs.into_std()?;
    let defaults = Defaults { node: job.config.node.clone(), ..Defaults::default() };
    runtime::on_a_thread("agent", move || async move {
        let mut stream = UnixStream::from_std(theirs).doing("start the agent")?;
        if let Ok(ToAgent::Register(register)) = link::first_message(&mut stream).await {
            let health = Health::start(&defaults.node.health).await.map(Rc::new);
            let exporters = Exporters::start(&defaults.node.exporters, false, &console);
            match exporters.and_then(|exporters| Ok((exporters, health?))) {
                Ok((exporters, health)) => {
                    let (defaults, console) = (watch::channel(defaults).1, &console);
                    let (status_cache, tell) =
                        (Rc::clone(&exporters.status_cache), &mut |_: &_| {});
                    let host = Host {
                        defaults,
                        health,
                        console,
                        status_cache,
                        is_standalone: false,
                        stays: false,
                        oom_watcher: None,
                        tell,
                    };
                    agent::serve(stream, *register, tunnels, host).await;
                    exporters.end_job();
                    exporters.flush().await;
                }
                Err(error) => drop(link::write(&mut stream, &agent::refusal(&error)).await),
            }
        }
        drop(busy);
        Ok(())
    })?;
    tokio::spawn(async move {
        let _ = converse(ours, None, &waker).await;
        waker.wake(Wake::Agent(AgentMessage::Hopeless("the agent has failed".into()))).await;
    });
    Ok(())
}

/// Keeps a link to the agent at `socket`, for as long as the runner lives.
async fn follow(socket: PathBuf, waker: Waker) {
    loop {
        if let Ok(stream) = UnixStream::connect(&socket).await
            && let Err(error @ (link::Error::Wire(_) | link::Error::Stranger(_))) =
                converse(stream, cgroup::oom_count(), &waker).await
        {
            let problem =
                format!("the agent at {} cannot serve this runner: {error}", socket.display());
            waker.wake(Wake::Agent(AgentMessage::Hopeless(problem))).await;
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// A socket that finds no agent is closed, and its worker waits for the halt that must follow.
async fn hand_over(socket: PathBuf, mut tunnels: agent::Tunnels) {
    async fn send(socket: &Path, tunnel: Tunnel, fd: OwnedFd) -> Result<(), link::Error> {
        let mut stream = UnixStream::connect(socket).await?;
        link::greet(&mut stream).await?;
        link::write(&mut stream, &ToAgent::Tunnel(tunnel)).await?;
        Ok(link::send_fd(&stream, fd.as_fd()).await?)
    }
    while let Some((tunnel, fd)) = tunnels.recv().await {
        let _ = send(&socket, tunnel, fd).await;
    }
}

async fn converse(
    mut stream: UnixStream,
    oom_count: Option<File>,
    waker: &Waker,
) -> Result<(), link::Error> {
    wire::agree(wire::VERSIONS, link::greet(&mut stream).await?.versions)?;
    if let Some(file) = oom_count {
        link::write(&mut stream, &ToAgent::OomCount).await?;
        link::send_fd(&stream, file.as_fd()).await?;
    }
    let (mut reader, mut writer) = stream.into_split();
    let (outbox, mut queue) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(message) = queue.recv().await
            && link::write(&mut writer, &message).await.is_ok()
        {}
    });
    waker.wake(Wake::Agent(AgentMessage::Up(outbox))).await;
    while let Ok(message) = link::read(&mut reader).await {
        waker.wake(Wake::Agent(AgentMessage::Message(message))).await;
    }
    waker.wake(Wake::Agent(AgentMessage::Down)).await;
    Ok(())
}
