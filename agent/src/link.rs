//! Messages over a Unix socket: the greeting, the frames, and file descriptors that go with them.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use reknit_protocol::WorkerId;
use reknit_protocol::wire::{self, Greeting};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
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
        uid if uid == 0 || uid == rustix::process::geteuid().as_raw() => greet(stream).await,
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
    Ok(stream.write_all(&wire::frame(message)?).await?)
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
