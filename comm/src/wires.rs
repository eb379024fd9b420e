//! The sockets by which one rank of a node, its gateway, reaches the group's other nodes.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fmt, io};

use reknit_protocol::tree;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::barrier::Barrier;
use crate::channel::{Channel, PATIENCE, SLOT};
use crate::span::{Spans, Tape};
use crate::{Clock, Error, Span, Topology};

/// Gives a socket to another node's gateway, by its rank. It must not wait for that rank.
pub type Dial = Box<dyn Fn(usize) -> Result<OwnedFd, Error> + Send + Sync>;

pub(crate) struct Wires {
    /// For each node, the rank of its gateway, and the socket to it once one is needed.
    sockets: Vec<(usize, OnceLock<OwnedFd>)>,
    dial: Dial,
    /// The first rank of another node that is known to have exited.
    departed: OnceLock<usize>,
    bell: OwnedFd,
    timeout: Duration,
}

impl fmt::Debug for Wires {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wires").field("sockets", &self.sockets).finish_non_exhaustive()
    }
}

/// Lists with an entry for each node need no allocation up to this many.
const FEW: usize = 8;

/// Moves bytes until `io` would block. Gives whether any moved, or none if the socket is closed.
pub(crate) fn advance(tape: &mut Tape, io: impl Fn(Span) -> Result<usize, Errno>) -> Option<bool> {
    let mut moved = false;
    while let Some(span) = tape.peek() {
        match io(span) {
            Ok(done @ 1..) => _ = tape.take(done),
            Err(Errno::INTR) => continue,
            Err(Errno::AGAIN) => break,
            Ok(0) | Err(_) => return None,
        }
        moved = true;
    }
    Some(moved)
}

impl Wires {
    /// `sockets` lead to `topology.peers()`.
    pub(crate) fn new(
        topology: &Topology,
        (sockets, dial): (Vec<OwnedFd>, Dial),
        timeout: Duration,
    ) -> io::Result<Self> {
        if sockets.len() != topology.peers().count() {
            return Err(io::Error::other("a gateway needs one socket for each of its peers"));
        }
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let places = topology.nodes.iter().map(|ranks| (ranks[0], OnceLock::new())).collect();
        let wires = Self { sockets: places, dial, departed: OnceLock::new(), bell, timeout };
        for (node, socket) in tree::peers(topology.node, topology.nodes.len()).zip(sockets) {
            wires.keep(node, socket);
        }
        Ok(wires)
    }

    fn keep(&self, node: usize, socket: OwnedFd) -> &OwnedFd {
        // With room for more, the agent and the gateway wake each other less often.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&socket, SLOT);
        self.sockets[node].1.get_or_init(|| socket)
    }

    fn socket(&self, node: usize) -> Result<&OwnedFd, Error> {
        let (rank, place) = &self.sockets[node];
        place.get().map_or_else(|| Ok(self.keep(node, (self.dial)(*rank)?)), Ok)
    }

    /// Passes a departure on, to peers that would otherwise wait for this node's answer.
    pub(crate) fn hang_up(&self) {
        for socket in self.sockets.iter().filter_map(|(_, place)| place.get()) {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        }
    }

    /// Makes a waiting `exchange` look again.
    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    pub(crate) fn depart(&self, rank: usize) {
        self.departed.get_or_init(|| rank);
        self.ring();
    }

    /// For each node that is listed, sends the first spans and fills the second, all at once. A
    /// time-out names nodes.
    ///
    /// A closed socket is waited on as a silent one is. Only the leader says who is lost.
    pub(crate) fn exchange(
        &self,
        channel: &Channel,
        flows: impl IntoIterator<Item = (usize, Spans, Spans)>,
    ) -> Result<(), Error> {
        let mut open = SmallVec::<[_; FEW]>::new();
        for (node, outgoing, incoming) in flows {
            let (out, into) = (Tape::new(outgoing), Tape::new(incoming));
            if !(out.is_done() && into.is_done()) {
                open.push((node, self.socket(node)?, out, into));
            }
        }
        let (mut closed, mut silence, mut stirred) = (Vec::new(), Clock::default(), Instant::now());
        loop {
            channel.check_open()?;
            open.retain_mut(|(node, socket, out, into)| {
                let sent = advance(out, |span| span.send(socket.as_fd()));
                let received = advance(into, |span| span.receive(socket.as_fd()));
                if sent == Some(true) || received == Some(true) {
                    (silence, stirred) = (Clock::default(), Instant::now());
                }
                let is_open = sent.is_some() && received.is_some();
                closed.extend((!is_open).then_some(*node));
                is_open && !(out.is_done() && into.is_done())
            });
            if open.is_empty() && closed.is_empty() {
                return Ok(());
            }
            if let Some(&rank) = self.departed.get().filter(|_| !closed.is_empty()) {
                return Err(Error::Departed { rank });
            }
            if stirred.elapsed() < PATIENCE {
                std::thread::yield_now();
                continue;
            }
            let left = silence.nap(self.timeout);
            if left.is_zero() {
                closed.extend(open.iter().map(|(node, ..)| *node));
                return Err(Error::Timeout { missing: closed, waited: self.timeout });
            }
            let wanted =
                |flow: &Tape, flags| if flow.is_done() { PollFlags::empty() } else { flags };
            let mut waits: SmallVec<[_; FEW]> = open
                .iter()
                .map(|(_, socket, out, into)| {
                    PollFd::new(*socket, wanted(out, PollFlags::OUT) | wanted(into, PollFlags::IN))
                })
                .chain([PollFd::new(&self.bell, PollFlags::IN)])
                .collect();
            // A wait that ends for any reason leads to another look.
            let _ = poll(&mut waits, Timespec::try_from(left).ok().as_ref());
            if waits.last().is_some_and(|bell| !bell.revents().is_empty()) {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            }
        }
    }
}
