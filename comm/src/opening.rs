//! How a collective that spans nodes begins: one pass over the tree of nodes, in which all ranks
//! learn whether they make the same call. A vote or a small collective rides along, and is then done.
//! Nothing large is sent before, so no node is sent what it will not read.

use reknit_protocol::tree::{self, Step};
use smallvec::smallvec;

use crate::barrier::Barrier;
use crate::bridge::{Crossing, Gateway, Stages};
use crate::channel::SLOT;
use crate::collectives::{BALLOT_AT, SMALL, ballot_in, cast};
use crate::span::{Buffer, Spans};
use crate::{Error, Signature, Span};

const HEAD: usize = 72;
/// The most bytes that all ranks' parts may come to.
const MAX_SUM: u64 = 1 << 30;

/// Adds up parts that are given in rank order. None if one of them is malformed.
pub type Fold<'a> = &'a (dyn Fn(&[Vec<u8>]) -> Option<Vec<u8>> + Sync);

/// How the parts of consecutive ranks become one.
#[derive(Clone, Copy)]
pub(crate) enum Merge<'a> {
    /// End to end, node by node.
    Append,
    Reduce(Stages),
    Fold(Fold<'a>),
}

/// A rank, and the signature of its call.
type Caller = (u64, [u64; 3]);

/// What some ranks call. `other` is the first that differs from `first`, or else equal to it.
#[derive(Clone, Copy)]
struct Head {
    first: Caller,
    other: Caller,
    /// Of the sum of their parts, which follows.
    length: u64,
}

impl Head {
    fn of(mut callers: impl Iterator<Item = Caller>) -> Self {
        let first = callers.next().unwrap_or_default();
        let other = callers.find(|other| other.1 != first.1).unwrap_or(first);
        Self { first, other, length: 0 }
    }

    fn agrees(self) -> bool {
        self.first.1 == self.other.1
    }

    fn write(self, place: Span) {
        let Self { first: (first, [a, b, c]), other: (other, [x, y, z]), length } = self;
        place.write([first, a, b, c, other, x, y, z, length].map(u64::to_le_bytes).as_flattened());
    }

    fn read(place: Span) -> Self {
        let mut words = [[0; 8]; HEAD / 8];
        place.read(words.as_flattened_mut());
        let [first, a, b, c, other, x, y, z, length] = words.map(u64::from_le_bytes);
        Self { first: (first, [a, b, c]), other: (other, [x, y, z]), length }
    }
}

/// What travels along the tree: a head, and the sum behind it. Its memory is used again and again.
#[derive(Debug)]
pub(crate) struct Packet(Buffer);

impl Default for Packet {
    fn default() -> Self {
        Self(Buffer::new(HEAD + SMALL))
    }
}

impl Packet {
    fn head(&self) -> Head {
        Head::read(self.0.span())
    }

    fn whole(&self) -> Span {
        self.0.span().part(0, HEAD + self.head().length as usize)
    }

    fn sum(&self) -> Span {
        self.whole().part(HEAD, usize::MAX)
    }

    /// Keeps as much of the sum as fits.
    fn resize(&mut self, length: usize) -> Span {
        if HEAD + length > self.0.span().len() {
            let larger = Buffer::new((HEAD + length).next_power_of_two());
            larger.span().copy_from(self.0.span());
            self.0 = larger;
        }
        Head { length: length as u64, ..self.head() }.write(self.0.span());
        self.sum()
    }

    fn append(&mut self, part: Span) {
        let end = self.sum().len();
        self.resize(end + part.len()).part(end, usize::MAX).copy_from(part);
    }

    fn fold(&mut self, fold: Fold<'_>, parts: &[Vec<u8>]) -> Result<(), Error> {
        let sum = fold(parts).ok_or_else(malformed)?;
        self.resize(sum.len()).write(&sum);
        Ok(())
    }

    /// Adds that of the nodes that come next.
    fn add(&mut self, next: &Self, merge: Merge<'_>, is_last: bool) -> Result<(), Error> {
        let (ours, theirs) = (self.head(), next.head());
        let all = Head::of([ours.first, ours.other, theirs.first, theirs.other].into_iter());
        Head { length: ours.length * u64::from(all.agrees()), ..all }.write(self.0.span());
        match merge {
            _ if !all.agrees() => {}
            Merge::Append => self.append(next.sum()),
            Merge::Reduce(_) if ours.length != theirs.length => return Err(malformed()),
            Merge::Reduce(stages) => stages.add(self.sum(), next.sum(), self.sum(), is_last),
            Merge::Fold(fold) => self.fold(fold, &[self.sum().to_vec(), next.sum().to_vec()])?,
        }
        Ok(())
    }
}

pub(crate) fn malformed() -> Error {
    Error::Invalid("another rank sent what is no vote".into())
}

impl Crossing<'_> {
    pub(crate) fn agree(&self, mine: Signature) -> Result<(), Error> {
        self.open(mine, &[], Merge::Append, |_| ())
    }

    /// Every rank gives `parts`, and `take` gets the sum of all.
    pub(crate) fn open<T>(
        &self,
        mine: Signature,
        parts: &[Span],
        merge: Merge<'_>,
        take: impl FnOnce(Span) -> T,
    ) -> Result<T, Error> {
        let channel = self.channel;
        channel.check_open()?;
        channel.post_signature(mine.encode());
        cast(channel, parts);
        self.barrier()?;
        let mut packets = self.gateway.map(Gateway::packets);
        if let Some([ours, theirs]) = packets.as_deref_mut() {
            let passed = self.collect(ours, merge).and_then(|()| self.pass(ours, theirs, merge));
            passed.inspect_err(|_| channel.abort())?;
            channel.outbox().copy_from(ours.whole());
        }
        self.barrier()?;
        let Head { first, other, length } = Head::read(channel.inbox(0));
        if let Some((peer, theirs)) = [first, other].into_iter().find(|it| it.1 != mine.encode()) {
            let theirs = Signature::decode(theirs).ok_or_else(malformed)?;
            let (rank, peer) = (self.topology.rank, peer as usize);
            return Err(Error::Mismatch { rank, mine, peer, theirs });
        }
        let length = length as usize;
        if HEAD + length <= SLOT {
            return Ok(take(channel.inbox(0).part(HEAD, length)));
        }
        let room = Buffer::new(if packets.is_some() { 0 } else { length });
        let sum = packets.as_ref().map_or(room.span(), |packets| packets[0].sum());
        self.spread(&[sum], 0).map(|()| take(sum))
    }

    /// Adds up what the ranks of this node have cast.
    fn collect(&self, packet: &mut Packet, merge: Merge<'_>) -> Result<(), Error> {
        let channel = self.channel;
        let here = self.topology.neighbours().iter().enumerate();
        let head = Head::of(here.map(|(at, &rank)| (rank as u64, channel.signature(at))));
        head.write(packet.0.span());
        let ballots = (0..channel.size).map(|rank| ballot_in(channel, rank));
        match merge {
            _ if !head.agrees() => {}
            Merge::Append => ballots.for_each(|ballot| packet.append(ballot)),
            Merge::Reduce(Stages { inside, .. }) => {
                let sum = packet.resize(ballot_in(channel, 0).len());
                inside.apply(channel.inboxes(BALLOT_AT), sum);
            }
            Merge::Fold(fold) => packet.fold(fold, &Vec::from_iter(ballots.map(Span::to_vec)))?,
        }
        Ok(())
    }

    /// The gateway's steps in the tree. They leave the sum of all nodes in `ours`.
    fn pass(&self, ours: &mut Packet, theirs: &mut Packet, merge: Merge<'_>) -> Result<(), Error> {
        let (me, nodes) = (self.topology.node, self.topology.nodes.len());
        for step in tree::steps(me, nodes) {
            let peer = step.peer();
            match step {
                Step::Tell(_) => self.talk(peer, smallvec![ours.whole()], Spans::new())?,
                Step::Hear(_) => self.receive(peer, Spans::new(), theirs)?,
                Step::Ask(_) => {
                    self.talk(peer, smallvec![ours.whole()], Spans::new())?;
                    self.receive(peer, Spans::new(), ours)?;
                }
                // Both may have more to send than a socket holds, so they send as they receive.
                Step::Swap(_) => {
                    let head = |packet: &Packet| smallvec![packet.0.span().part(0, HEAD)];
                    let is_short = ours.whole().len() <= HEAD + SMALL;
                    let first = if is_short { smallvec![ours.whole()] } else { head(ours) };
                    self.talk(peer, first, Spans::new())?;
                    let rest = if is_short { Spans::new() } else { smallvec![ours.sum()] };
                    self.receive(peer, rest, theirs)?;
                    if peer < me {
                        std::mem::swap(ours, theirs);
                    }
                }
            }
            if let Step::Hear(_) | Step::Swap(_) = step {
                ours.add(theirs, merge, step == Step::Swap(peer))?;
            }
        }
        Ok(())
    }

    /// Sends `meanwhile` while the sum comes in.
    fn receive(&self, peer: usize, meanwhile: Spans, packet: &mut Packet) -> Result<(), Error> {
        self.talk(peer, Spans::new(), smallvec![packet.0.span().part(0, HEAD)])?;
        let length =
            Some(packet.head().length).filter(|&it| it <= MAX_SUM).ok_or_else(malformed)?;
        self.talk(peer, meanwhile, smallvec![packet.resize(length as usize)])
    }

    fn talk(&self, peer: usize, outgoing: Spans, incoming: Spans) -> Result<(), Error> {
        let nodes = &self.topology.nodes;
        self.send_and_receive([(peer, outgoing, incoming)]).map_err(|error| match error {
            Error::Timeout { waited, .. } if tree::peers(peer, nodes.len()).count() > 1 => {
                Error::TimeoutBeyond { rank: nodes[peer][0], waited }
            }
            error => error,
        })
    }
}
