//! The socket to the runner: the greeting, and frames that may bring a file descriptor.

use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use reknit_protocol::wire::{self, Greeting};
use reknit_protocol::{Query, ToRunner, ToWorker, WorkerId};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

pub fn connect(name: &str, worker: WorkerId) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    send_all(&stream, &Greeting::new(worker).encode())?;
    let mut bytes = [0; Greeting::SIZE];
    stream.read_exact(&mut bytes)?;
    let theirs = Greeting::decode(bytes).map_err(io::Error::other)?;
    if let Err(error) = wire::agree(wire::VERSIONS, theirs.versions) {
        // The runner has seen the same. It reports it once for all workers, and ends them.
        let _ = stream.read(&mut bytes);
        return Err(io::Error::other(error));
    }
    Ok(stream)
}

pub fn send(stream: &UnixStream, message: &ToRunner) -> io::Result<()> {
    send_all(stream, &wire::frame(message).map_err(io::Error::other)?)
}

/// It has a connection of its own, since a script may have a progress page and no link.
pub fn ask_for_progress_page(name: &str, worker: WorkerId) -> io::Result<Option<OwnedFd>> {
    let stream = connect(name, WorkerId(0))?;
    send_all(&stream, &wire::frame(&Query::ProgressPage(worker)).map_err(io::Error::other)?)?;
    Ok(receive(&stream)?.1)
}

/// The script may have given SIGPIPE its default action, so no write may raise it.
fn send_all(stream: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| rustix::net::send(stream, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

pub fn receive(stream: &UnixStream) -> io::Result<(ToWorker, Option<OwnedFd>)> {
    let (mut header, mut fd) = ([0; wire::HEADER], None);
    fill(stream, &mut header, &mut fd)?;
    let mut body = vec![0; wire::length(header).map_err(io::Error::other)?];
    fill(stream, &mut body, &mut fd)?;
    Ok((wire::decode(&body).map_err(io::Error::other)?, fd))
}

fn fill(stream: &UnixStream, mut bytes: &mut [u8], fd: &mut Option<OwnedFd>) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(bytes)];
        let received =
            match rustix::net::recvmsg(stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::INTR) => continue,
                Ok(message) if message.bytes == 0 => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                result => result?.bytes,
            };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(mut fds) = message {
                *fd = fds.next();
            }
        }
        bytes = &mut bytes[received..];
    }
    Ok(())
}
