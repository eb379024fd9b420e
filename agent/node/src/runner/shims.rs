//! The runner's socket, which the workers' shims and `reknit stacks` connect to.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use reknit_network::link;
use reknit_protocol::{Cause, Notice, Plan, Query, ToRunner, ToWorker, WorkerId, wire};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

use super::{Wake, Waker};

/// Abstract names leave no file behind, and `reknit stacks` finds them by this prefix.
pub const SOCKET_PREFIX: &str = "reknit-runner-";

/// Messages on their way to one worker.
pub type Outbox = mpsc::UnboundedSender<(Frame, Option<OwnedFd>)>;
type Frame = Arc<Result<Vec<u8>, wire::Error>>;

/// The runner's end of one worker's socket. Dropping it hangs up.
pub struct Connection {
    pub outbox: Outbox,
    socket: OwnedFd,
    /// Closed once no more messages will come.
    reading: watch::Receiver<()>,
}

impl Connection {
    /// For a worker that has ended: waits until all that it had sent has gone to the dispatcher.
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        // A killed process closes its socket only after its memory is freed, and a child may hold it too.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read);
        let mut reading = self.reading.clone();
        async move { while reading.changed().await.is_ok() {} }
    }
}

/// Encodes a plan once for all workers, since that of a large job has megabytes.
#[derive(Default)]
pub struct Framer(Option<(Arc<Plan>, Frame)>);

impl Framer {
    pub fn frame(&mut self, message: &ToWorker) -> Frame {
        let encode = || Arc::new(wire::frame(message));
        let ToWorker::Plan(plan) = message else { return encode() };
        self.0.take_if(|(last, _)| !Arc::ptr_eq(last, plan));
        Arc::clone(&self.0.get_or_insert_with(|| (Arc::clone(plan), encode())).1)
    }
}

pub fn listen(token: &str, waker: Waker) -> io::Result<()> {
    let listener = UnixListener::bind(format!("\0{SOCKET_PREFIX}{token}"))?;
    tokio::spawn(async move {
        loop {
            tokio::spawn(attend(link::accept(&listener).await, waker.clone()));
        }
    });
    Ok(())
}

async fn attend(mut stream: UnixStream, waker: Waker) -> Result<(), link::Error> {
    let greeting = link::welcome(&mut stream).await?;
    let worker = greeting.worker;
    if let Err(error) = wire::agree(greeting.versions, wire::VERSIONS) {
        let message = format!(
            "the reknit Python package and the reknit command have no protocol in common: {error}"
        );
        let refusal = ToRunner::Notice(Notice::Failed(Cause::BadInput { message }));
        waker.wake(Wake::Message(worker, refusal)).await;
        // The shim waits for this socket to close, so that its exit is not taken for the cause.
        return link::read(&mut stream).await;
    }
    if worker == WorkerId(0) {
        return answer_query(stream, waker).await;
    }
    let socket = stream.as_fd().try_clone_to_owned()?;
    let (mut reader, writer) = stream.into_split();
    let ((outbox, queue), (_held, reading)) = (mpsc::unbounded_channel(), watch::channel(()));
    tokio::spawn(deliver(queue, writer));
    waker.wake(Wake::Connected(worker, Connection { outbox, socket, reading })).await;
    loop {
        waker.wake(Wake::Message(worker, link::read(&mut reader).await?)).await;
    }
}

async fn deliver(
    mut queue: mpsc::UnboundedReceiver<(Frame, Option<OwnedFd>)>,
    mut writer: OwnedWriteHalf,
) -> Result<(), link::Error> {
    while let Some((frame, fd)) = queue.recv().await
        && let Ok(frame) = &*frame
    {
        let mut sent = 0;
        if let Some(fd) = fd {
            let stream: &UnixStream = writer.as_ref();
            sent = stream
                .async_io(Interest::WRITABLE, || link::send_with_fds(stream, frame, &[fd.as_fd()]))
                .await?;
        }
        writer.write_all(&frame[sent..]).await?;
    }
    Ok(())
}

async fn answer_query(mut stream: UnixStream, waker: Waker) -> Result<(), link::Error> {
    let query = tokio::time::timeout(link::PATIENCE, link::read(&mut stream)).await;
    match query.map_err(io::Error::from)?? {
        Query::Stacks(job) => {
            let (reply, answer) = oneshot::channel();
            waker.wake(Wake::Stacks { job, reply }).await;
            link::write(&mut stream, &answer.await.ok()).await
        }
        Query::ProgressPage(worker) => {
            let (pid, (outbox, queue)) = (stream.peer_cred()?.pid(), mpsc::unbounded_channel());
            waker.wake(Wake::ProgressPage { worker, pid, outbox }).await;
            deliver(queue, stream.into_split().1).await
        }
    }
}
