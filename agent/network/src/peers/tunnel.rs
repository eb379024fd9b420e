//! One tunnel: how two agents open it, and how each relays it to a socket on its own node.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use reknit_protocol::{Address, News, NodeId, RunId, Tunnel};
use rustix::net::{Shutdown, sockopt};
use rustix::pipe::{PipeFlags, SpliceFlags};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::trust::Secured;
use super::{Pipe, Service, Trust};
use crate::link;

const BUFFER: usize = 256 << 10;

#[derive(Clone)]
pub struct Options {
    pub node: NodeId,
    pub trust: Trust,
    /// None to encrypt what leaves the machine.
    pub encrypt: Option<bool>,
    /// How long a tunnel's packets may go unanswered before it counts as cut.
    pub patience: watch::Receiver<Duration>,
    pub cuts: UnboundedSender<News>,
    /// While drills hold any, no byte passes.
    pub partitions: watch::Receiver<u32>,
}

impl Options {
    fn encrypts(&self, socket: &TcpStream) -> io::Result<bool> {
        let (own, peer) = (socket.local_addr()?.ip(), socket.peer_addr()?.ip());
        Ok(self.encrypt.unwrap_or(own != peer && !peer.to_canonical().is_loopback()))
    }
}

/// The first message of the side that connects. `tunnel.peer` is that side.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// None for the test of a pair, whose round stands in for the epoch.
    pub run: Option<RunId>,
    pub tunnel: Tunnel,
    encrypt: bool,
}

/// Both sides prove themselves through TLS. Unless either wants it kept, they then leave it: the
/// last byte, sent after that, keeps plain bytes out of what TLS has read ahead.
pub async fn dial(
    address: Address,
    run: Option<RunId>,
    tunnel: Tunnel,
    options: Options,
) -> Result<Secured, link::Error> {
    let mut stream = options.trust.connect(&address, Service::Plane).await?;
    notice_silence(stream.socket(), *options.patience.borrow())?;
    let encrypt = options.encrypts(stream.socket())?;
    let opening = Opening { run, tunnel: Tunnel { peer: options.node, ..tunnel }, encrypt };
    link::write(&mut stream.io(), &opening).await?;
    let theirs: bool = link::read(&mut stream.io()).await?;
    let mut stream = if theirs || encrypt { stream } else { stream.into_plain() };
    link::write(&mut stream.io(), &()).await?;
    Ok(stream)
}

pub async fn answer(
    stream: TcpStream,
    options: Options,
) -> Result<(Opening, Secured), link::Error> {
    notice_silence(&stream, *options.patience.borrow())?;
    let encrypt = options.encrypts(&stream)?;
    let open = async {
        let mut stream = options.trust.welcome(stream, Service::Plane).await?;
        let opening: Opening = link::read(&mut stream.io()).await?;
        link::write(&mut stream.io(), &encrypt).await?;
        let mut stream = if opening.encrypt || encrypt { stream } else { stream.into_plain() };
        link::read::<()>(&mut stream.io()).await?;
        Ok((opening, stream))
    };
    tokio::time::timeout(link::PATIENCE, open).await.map_err(io::Error::from)?
}

/// Two nodes may lose each other while the leader hears both.
fn notice_silence(socket: &impl AsFd, patience: Duration) -> io::Result<()> {
    let probe_every = (patience / 4).clamp(Duration::from_secs(1), Duration::from_secs(600));
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, probe_every)?;
    sockopt::set_tcp_keepintvl(socket, probe_every)?;
    Ok(sockopt::set_tcp_user_timeout(socket, patience.as_millis().min(i32::MAX as u128) as u32)?)
}

/// Fails only for the network. A worker that dies ends its side in good order, and is no cut.
pub async fn relay(socket: OwnedFd, peer: Secured, mut options: Options) -> io::Result<()> {
    let twin = peer.socket().as_fd().try_clone_to_owned()?;
    let follow_patience = async {
        while options.patience.changed().await.is_ok() {
            let _ = notice_silence(&twin, *options.patience.borrow());
        }
        std::future::pending().await
    };
    tokio::select! {
        result = carry(socket, peer, options.partitions) => result,
        never = follow_patience => never,
    }
}

async fn carry(socket: OwnedFd, peer: Secured, partitions: watch::Receiver<u32>) -> io::Result<()> {
    let healed = async || {
        if *partitions.borrow() > 0 {
            let _ = partitions.clone().wait_for(|held| *held == 0).await;
        }
    };
    let socket = std::os::unix::net::UnixStream::from(socket);
    socket.set_nonblocking(true)?;
    let _ = sockopt::set_socket_send_buffer_size(&socket, 4 * BUFFER);
    let worker = UnixStream::from_std(socket)?;
    match (peer, Chute::new().zip(Chute::new())) {
        (Secured::Plain(peer), Some((up, down))) => {
            let up = async {
                while let Ok(length @ 1..) = up.fill(&worker).await {
                    healed().await;
                    up.empty(length, &peer).await?;
                }
                Ok(rustix::net::shutdown(&peer, Shutdown::Write)?)
            };
            let down = async {
                while let length @ 1.. = down.fill(&peer).await? {
                    healed().await;
                    if down.empty(length, &worker).await.is_err() {
                        // Nobody is left to read, and the other node must not be held up.
                        return discard(&peer).await;
                    }
                }
                let _ = rustix::net::shutdown(&worker, Shutdown::Write);
                Ok(())
            };
            tokio::try_join!(up, down).map(drop)
        }
        (peer, _) => copy(worker, peer.into_pipe(), healed).await,
    }
}

async fn discard(peer: &TcpStream) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    let mut read = || Ok(rustix::io::read(peer, &mut buffer[..])?);
    while peer.async_io(Interest::READABLE, &mut read).await? > 0 {}
    Ok(())
}

async fn copy(worker: UnixStream, peer: Pipe, healed: impl AsyncFn()) -> io::Result<()> {
    let (mut from_worker, to_worker) = worker.into_split();
    let (mut from_peer, mut to_peer) = tokio::io::split(peer);
    let up = async {
        let mut buffer = vec![0; BUFFER];
        while let Ok(length @ 1..) = from_worker.read(&mut buffer).await {
            healed().await;
            to_peer.write_all(&buffer[..length]).await?;
            to_peer.flush().await?;
        }
        to_peer.shutdown().await
    };
    let down = async {
        // The worker sees the end of the stream when this is dropped.
        let mut to_worker = to_worker;
        let mut buffer = vec![0; BUFFER];
        while let length @ 1.. = from_peer.read(&mut buffer).await? {
            healed().await;
            let _ = to_worker.write_all(&buffer[..length]).await;
        }
        Ok(())
    };
    tokio::try_join!(up, down).map(drop)
}

trait Socket: AsFd {
    async fn when<T>(&self, ready: Interest, io: impl FnMut() -> io::Result<T>) -> io::Result<T>;
}

macro_rules! socket {
    ($($stream:ty),*) => {$(
        impl Socket for $stream {
            async fn when<T>(&self, ready: Interest, io: impl FnMut() -> io::Result<T>) -> io::Result<T> {
                self.async_io(ready, io).await
            }
        }
    )*};
}
socket!(TcpStream, UnixStream);

/// A pipe through which the kernel hands pages from one socket to another, with no copy.
struct Chute {
    out: OwnedFd,
    into: OwnedFd,
}

impl Chute {
    /// None where the user has no more room in pipes; a small one would be slower than a copy.
    fn new() -> Option<Self> {
        let (out, into) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        rustix::pipe::fcntl_setpipe_size(&into, BUFFER).ok()?;
        Some(Self { out, into })
    }

    /// Gives how many bytes it has taken in, and 0 at the end of the stream.
    async fn fill(&self, from: &impl Socket) -> io::Result<usize> {
        from.when(Interest::READABLE, || splice(from.as_fd(), self.into.as_fd(), 4 * BUFFER)).await
    }

    async fn empty(&self, mut length: usize, to: &impl Socket) -> io::Result<()> {
        while length > 0 {
            length -= to
                .when(Interest::WRITABLE, || splice(self.out.as_fd(), to.as_fd(), length))
                .await?;
        }
        Ok(())
    }
}

fn splice(from: BorrowedFd<'_>, to: BorrowedFd<'_>, most: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}
