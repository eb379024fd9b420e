//! The runner's link to its agent: a task in this process, or another process that may come and go.

use std::path::PathBuf;
use std::time::Duration;

use reknit_protocol::{ToAgent, Wishes, wire};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::{Wake, Waker};
use crate::{agent, link};

const RETRY_EVERY: Duration = Duration::from_millis(50);

pub enum News {
    /// The link is up. The first message must be a registration.
    Up(mpsc::UnboundedSender<ToAgent>),
    Message(reknit_protocol::FromAgent),
    Down,
    /// It can never work, for this reason.
    Hopeless(String),
}

/// Runs an agent in this process, over the same messages as any other.
pub fn embed(waker: Waker) -> std::io::Result<()> {
    let (ours, mut theirs) = UnixStream::pair()?;
    let failure = waker.clone();
    tokio::task::spawn_local(async move {
        let lead = async {
            let register = agent::register(&mut theirs).await?;
            agent::lead(theirs, register, Wishes::default(), |_| {}).await
        };
        if let Err(error) = lead.await {
            failure
                .wake(Wake::Agent(News::Hopeless(format!("the agent has failed: {error}"))))
                .await;
        }
    });
    tokio::spawn(async move { converse(ours, &waker).await });
    Ok(())
}

/// Keeps a link to the agent at `socket`, for as long as the runner lives.
pub fn follow(socket: PathBuf, waker: Waker) {
    tokio::spawn(async move {
        loop {
            if let Ok(stream) = UnixStream::connect(&socket).await
                && let Err(error @ (link::Error::Wire(_) | link::Error::Stranger(_))) =
                    converse(stream, &waker).await
            {
                let problem =
                    format!("the agent at {} cannot serve this runner: {error}", socket.display());
                waker.wake(Wake::Agent(News::Hopeless(problem))).await;
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    });
}

async fn converse(mut stream: UnixStream, waker: &Waker) -> Result<(), link::Error> {
    wire::agree(wire::VERSIONS, link::greet(&mut stream).await?.versions)?;
    let (mut reader, mut writer) = stream.into_split();
    let (outbox, mut queue) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(message) = queue.recv().await
            && link::write(&mut writer, &message).await.is_ok()
        {}
    });
    waker.wake(Wake::Agent(News::Up(outbox))).await;
    while let Ok(message) = link::read(&mut reader).await {
        waker.wake(Wake::Agent(News::Message(message))).await;
    }
    waker.wake(Wake::Agent(News::Down)).await;
    Ok(())
}
