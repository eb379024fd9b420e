//! Framed messages over any stream, and for Unix sockets the greeting and file descriptors.

use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use reknit_protocol::wire::{self, Greeting};
use reknit_protocol::{ToAgent, WorkerId};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

/// How long a peer may take over its first message.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Wire(#[from] wire::Error),
    #[error("the peer runs as another user (uid {0})")]
    Stranger(u32),
    #[error("{0}")]
    Distrust(String),
}

impl Error {
    /// Whether another try would fail in the same way.
    pub fn is_hopeless(&self) -> bool {
        !matches!(self, Self::Io(_))
    }
}

/// The next client. After an error, such as no free file descriptor, it stays in the queue.
pub async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// The names of the abstract sockets in this network namespace that begin with `prefix`.
pub fn abstract_sockets(prefix: &str) -> io::Result<BTreeSet<String>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.lines().filter_map(|line| line.rsplit_once(" @").map(|(_, name)| name));
    Ok(names.filter(|name| name.starts_with(prefix)).map(String::from).collect())
}

/// Exchanges greetings with a peer of the same user, or with root, and gives the peer's.
pub async fn greet(stream: &mut UnixStream) -> Result<Greeting, Error> {
    let (theirs, ours) = (stream.peer_cred()?.uid(), rustix::process::geteuid().as_raw());
    if theirs != ours && theirs != 0 && ours != 0 {
        return Err(Error::Stranger(theirs));
    }
    stream.write_all(&Greeting::new(WorkerId(0)).encode()).await?;
    let mut bytes = [0; Greeting::SIZE];
    tokio::time::timeout(PATIENCE, stream.read_exact(&mut bytes))
        .await
        .map_err(io::Error::from)??;
    Ok(Greeting::decode(bytes)?)
}

/// As `greet`, for the side that listens: root serves no other user's process.
pub async fn welcome(stream: &mut UnixStream) -> Result<Greeting, Error> {
    match stream.peer_cred()?.uid() {
        uid if is_own_or_root(uid) => greet(stream).await,
        uid => Err(Error::Stranger(uid)),
    }
}

/// Not to be cancelled halfway, unless the stream is dropped too.
pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> Result<T, Error> {
    let mut header = [0; wire::HEADER];
    stream.read_exact(&mut header).await?;
    let mut body = vec![0; wire::length(header)?];
    stream.read_exact(&mut body).await?;
    Ok(wire::decode(&body)?)
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> Result<(), Error> {
    stream.write_all(&wire::frame(message)?).await?;
    Ok(stream.flush().await?)
}

/// Welcomes a client of the agent, and gives what it has come for.
pub async fn first_message(stream: &mut UnixStream) -> Result<ToAgent, Error> {
    wire::agree(welcome(stream).await?.versions, wire::VERSIONS)?;
    tokio::time::timeout(PATIENCE, read(stream)).await.map_err(io::Error::from)?
}

/// Receives one byte, and the file descriptor that came with it.
pub async fn receive_fd(stream: &UnixStream) -> io::Result<OwnedFd> {
    let receive = || {
        let (mut space, mut byte) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut byte)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let fd = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        fd.ok_or_else(|| io::Error::other("no file descriptor came"))
    };
    tokio::time::timeout(PATIENCE, stream.async_io(Interest::READABLE, receive)).await?
}

/// The other side of `receive_fd`.
pub async fn send_fd(stream: &UnixStream, fd: BorrowedFd<'_>) -> io::Result<()> {
    stream.async_io(Interest::WRITABLE, || send_with_fds(stream, &[0], &[fd])).await.map(drop)
}

/// Sends some of `bytes`, and up to three file descriptors with the first of them.
pub fn send_with_fds(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many file descriptors for one message"));
    }
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

/// The users that a node's local sockets serve.
pub fn is_own_or_root(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}
