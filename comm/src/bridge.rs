//! Collectives of a group that spans nodes: inside each node first, then once across the network.
//!
//! A sum runs over each node's ranks in order, and then over the nodes in order. So it does not
//! depend on timing or on how a tensor is cut, but half precision is rounded twice.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::channel::{Channel, SLOT};
use crate::collectives::{self, SMALL};
use crate::reduce::reduce_to_mean_of;
use crate::shuffle::Sizes;
use crate::span::{Buffer, Tape};
use crate::wires::Wires;
use crate::{
    DType, Error, Kind, MAX_BALLOT, MAX_MEMBERS, Operation, ReduceOp, Signature, Span, Topology,
};

/// A node's first bytes in each collective: their full length, and as many as fit.
const OPENING: usize = 512;
pub(crate) const SIGNATURE: usize = 24;

#[derive(Debug)]
pub(crate) struct Bridge {
    topology: Topology,
    /// Only the gateway has them.
    wires: Option<Wires>,
}

impl Bridge {
    /// `sockets` lead to `topology.peers()`.
    pub(crate) fn new(
        topology: Topology,
        sockets: Vec<OwnedFd>,
        timeout: Duration,
    ) -> io::Result<Self> {
        if sockets.len() != topology.peers().count() {
            return Err(io::Error::other("a gateway needs one socket for each other node"));
        }
        let mut sockets: Vec<_> = sockets.into_iter().map(Some).collect();
        let wires = (!sockets.is_empty()).then(|| {
            sockets.insert(topology.node, None);
            Wires::new(sockets, timeout)
        });
        Ok(Self { topology, wires: wires.transpose()? })
    }

    pub(crate) fn ring(&self) {
        self.wires.iter().for_each(Wires::ring);
    }

    pub(crate) fn depart(&self, rank: usize) {
        if let (Some(wires), Some(node)) = (&self.wires, self.topology.node_of(rank)) {
            wires.depart(node, rank);
        }
    }

    pub(crate) fn on<'a>(&'a self, channel: &'a Channel) -> Crossing<'a> {
        Crossing { topology: &self.topology, wires: self.wires.as_ref(), channel }
    }
}

/// One collective in progress.
pub(crate) struct Crossing<'a> {
    topology: &'a Topology,
    wires: Option<&'a Wires>,
    channel: &'a Channel,
}

impl Crossing<'_> {
    pub(crate) fn run(&self, operation: &Operation, number: u64) -> Result<(), Error> {
        let ballot = match operation {
            Operation::AllToAll { inputs, outputs, .. } => Sizes::ballot(inputs, outputs),
            _ => Vec::new(),
        };
        let ballots = self.vote(operation.signature().numbered(number), &ballot)?;
        match *operation {
            Operation::Barrier => Ok(()),
            Operation::AllReduce { data, dtype, op }
            | Operation::Reduce { data, dtype, op, .. } => self.all_reduce(data, dtype, op),
            Operation::AllToAll { ref inputs, ref outputs, dtype } => {
                self.all_to_all(inputs, outputs, &Sizes::agree(&ballots, dtype)?)
            }
            Operation::Broadcast { ref parts, root, .. } => self.broadcast(parts, root),
            Operation::Gather { input, ref outputs, root, .. } => self.gather(input, outputs, root),
            Operation::Scatter { ref inputs, output, root, .. } => {
                self.scatter(inputs, output, root)
            }
            Operation::ReduceScatter { ref inputs, output, dtype, op } => {
                self.reduce_scatter(inputs, output, dtype, op)
            }
        }
    }

    /// Gives every rank's ballot, once all are known to make the same call. Nothing large is sent
    /// before this, so no node is sent what it is not about to read.
    pub(crate) fn vote(&self, mine: Signature, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let signature = mine.encode().map(u64::to_le_bytes).concat();
        let cast = self.locally(collectives::vote(
            self.channel,
            Signature::bare(Kind::Vote),
            &[&signature, ballot].concat(),
        ))?;
        let by_node = self.share(&self.swap(pack(&cast))?)?;
        let malformed = || Error::Invalid("another node sent what is no vote".into());
        let mut ballots = vec![Vec::new(); self.topology.size];
        let mut rest = &by_node[..];
        for &peer in self.topology.nodes.iter().flatten() {
            let (length, after) = rest.split_first_chunk().ok_or_else(malformed)?;
            let (entry, after) = after
                .split_at_checked(u32::from_le_bytes(*length) as usize)
                .ok_or_else(malformed)?;
            let (theirs, ballot) = entry.split_first_chunk::<SIGNATURE>().ok_or_else(malformed)?;
            if *theirs != *signature {
                let word = |at: usize| u64::from_le_bytes(theirs.as_chunks().0[at]);
                let theirs = Signature::decode([0, 1, 2].map(word)).ok_or_else(malformed)?;
                return Err(Error::Mismatch { rank: self.topology.rank, mine, peer, theirs });
            }
            (ballots[peer], rest) = (ballot.to_vec(), after);
        }
        Ok(ballots)
    }

    /// For the gateway, every node's message end to end.
    fn swap(&self, message: Vec<u8>) -> Result<Vec<u8>, Error> {
        let Topology { node, nodes, .. } = self.topology;
        if self.wires.is_none() {
            return Ok(Vec::new());
        }
        let framed =
            Buffer::of(&[&(message.len() as u64).to_le_bytes()[..], &message].concat(), OPENING);
        let openings = Buffer::new(nodes.len() * OPENING);
        let opening = |node: usize| openings.span().part(node * OPENING, OPENING);
        opening(*node).copy_from(framed.span());
        self.exchange(|_| vec![framed.span().part(0, OPENING)], |node| vec![opening(node)])?;
        let lengths = (0..nodes.len()).map(|node| {
            let mut length = [0; 8];
            opening(node).read(&mut length);
            usize::try_from(u64::from_le_bytes(length))
                .ok()
                .filter(|&length| length <= MAX_MEMBERS * SLOT)
        });
        let too_long = || Error::Invalid("another node sent what is no vote".into());
        let messages: Vec<Buffer> =
            lengths.map(|n| n.map(Buffer::new)).collect::<Option<_>>().ok_or_else(too_long)?;
        for (node, message) in messages.iter().enumerate() {
            message.span().copy_from(opening(node).part(8, OPENING));
        }
        messages[*node].span().write(&message);
        let rest = |node: usize| vec![messages[node].span().part(OPENING - 8, usize::MAX)];
        self.exchange(|_| rest(*node), rest)?;
        Ok(messages.iter().flat_map(Buffer::to_vec).collect())
    }

    /// Gives every rank of the node the gateway's bytes, of any length.
    fn share(&self, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let (mut shared, mut chunks) = (Vec::new(), bytes.chunks(MAX_BALLOT));
        loop {
            let mine = chunks.next().unwrap_or_default();
            let chunk = self
                .locally(collectives::vote(self.channel, Signature::bare(Kind::Vote), mine))?
                .swap_remove(0);
            shared.extend_from_slice(&chunk);
            if chunk.len() < MAX_BALLOT {
                return Ok(shared);
            }
        }
    }

    fn all_reduce(&self, data: Span, dtype: DType, op: ReduceOp) -> Result<(), Error> {
        let Topology { node: me, nodes, size, .. } = self.topology;
        let (inside, between) = op.in_two_stages(dtype);
        self.locally(collectives::all_reduce_of(*size, self.channel, data, dtype, inside))?;
        if self.wires.is_some() {
            // A small tensor goes whole to every node, and a large one in pieces that each reduces.
            let is_small = data.len() <= SMALL;
            let piece = if is_small {
                SMALL
            } else {
                data.len().div_ceil(nodes.len()).next_multiple_of(64).min(SLOT)
            };
            let received = Buffer::new(nodes.len() * piece.min(data.len()));
            for offset in (0..data.len()).step_by(piece * nodes.len()) {
                let part = |node: usize| {
                    if is_small { data } else { data.part(offset + node * piece, piece) }
                };
                let mine = part(*me);
                let from = |node: usize| {
                    if node == *me {
                        mine
                    } else {
                        received.span().part(node * mine.len(), mine.len())
                    }
                };
                self.exchange(|node| vec![part(node)], |node| vec![from(node)])?;
                reduce_to_mean_of(*size, mine, nodes.len(), &from, dtype, between);
                if !is_small {
                    self.exchange(|_| vec![mine], |node| vec![part(node)])?;
                }
            }
        }
        self.spread(vec![data], 0)
    }

    fn broadcast(&self, parts: &[Span], root: usize) -> Result<(), Error> {
        let source = self.topology.node_of(root);
        if let Some(root) = self.topology.local_rank(root) {
            self.spread(parts.to_vec(), root)?;
            return self.exchange(|_| parts.to_vec(), |_| Vec::new());
        }
        self.exchange(
            |_| Vec::new(),
            |node| if Some(node) == source { parts.to_vec() } else { Vec::new() },
        )?;
        self.spread(parts.to_vec(), 0)
    }

    fn gather(&self, input: Span, outputs: &[Span], root: Option<usize>) -> Result<(), Error> {
        let Topology { node: me, nodes, .. } = self.topology;
        let (_kept, outputs) = self.list_or_buffer(outputs, input.len());
        let of =
            |node: usize| -> Vec<Span> { nodes[node].iter().map(|&rank| outputs[rank]).collect() };
        self.local(&Operation::Gather { input, outputs: of(*me), dtype: DType::U8, root: None })?;
        let target = root.and_then(|root| self.topology.node_of(root));
        let gets = |node: usize| target.is_none_or(|target| target == node);
        let only_if = |wanted: bool, node| if wanted { of(node) } else { Vec::new() };
        self.exchange(|node| only_if(gets(node), *me), |node| only_if(gets(*me), node))?;
        self.spread(
            (0..nodes.len()).flat_map(|node| only_if(gets(*me) && node != *me, node)).collect(),
            0,
        )
    }

    fn scatter(&self, inputs: &[Span], output: Span, root: usize) -> Result<(), Error> {
        let Topology { node: me, nodes, .. } = self.topology;
        let (_kept, inputs) = self.list_or_buffer(inputs, output.len());
        let of =
            |node: usize| -> Vec<Span> { nodes[node].iter().map(|&rank| inputs[rank]).collect() };
        if let Some(root) = self.topology.local_rank(root) {
            self.spread(inputs.clone(), root)?;
            self.exchange(of, |_| Vec::new())?;
        } else {
            let source = self.topology.node_of(root);
            self.exchange(
                |_| Vec::new(),
                |node| if Some(node) == source { of(*me) } else { Vec::new() },
            )?;
        }
        self.deal(of(*me), output)
    }

    fn reduce_scatter(
        &self,
        inputs: &[Span],
        output: Span,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let (Topology { node: me, nodes, size, .. }, len) = (self.topology, output.len());
        // The parts lie node by node, so that each node's are one stretch.
        let sums = Buffer::new(size * len);
        for (at, &rank) in nodes.iter().flatten().enumerate() {
            sums.span().part(at * len, len).copy_from(inputs[rank]);
        }
        let (inside, between) = op.in_two_stages(dtype);
        self.locally(collectives::all_reduce_of(*size, self.channel, sums.span(), dtype, inside))?;
        let ends: Vec<usize> = nodes
            .iter()
            .scan(0, |end, ranks| {
                *end += ranks.len() * len;
                Some(*end)
            })
            .collect();
        let of = |node: usize| {
            sums.span().part(ends[node] - nodes[node].len() * len, nodes[node].len() * len)
        };
        let mine = of(*me);
        if self.wires.is_some() {
            let received = Buffer::new(nodes.len() * mine.len());
            let from = |node: usize| {
                if node == *me { mine } else { received.span().part(node * mine.len(), mine.len()) }
            };
            self.exchange(|node| vec![of(node)], |node| vec![from(node)])?;
            reduce_to_mean_of(*size, mine, nodes.len(), &from, dtype, between);
        }
        self.deal((0..nodes[*me].len()).map(|at| mine.part(at * len, len)).collect(), output)
    }

    /// What leaves the node goes to the gateway along with what stays, and what comes in is handed
    /// out by the gateway afterwards.
    fn all_to_all(&self, inputs: &[Span], outputs: &[Span], sizes: &Sizes) -> Result<(), Error> {
        let Topology { node: me, nodes, size, .. } = self.topology;
        let (here, is_gateway) = (&nodes[*me], self.wires.is_some());
        let away: Vec<usize> = (0..*size).filter(|rank| !here.contains(rank)).collect();
        let pairs = here
            .iter()
            .filter(|_| is_gateway)
            .flat_map(|&near| away.iter().flat_map(move |&far| [(near, far), (far, near)]));
        let held: BTreeMap<_, _> =
            pairs.map(|(from, to)| ((from, to), Buffer::new(sizes.between(from, to)))).collect();
        let between = |senders: &[usize], receivers: &[usize]| -> Vec<Span> {
            let pairs =
                senders.iter().flat_map(|&from| receivers.iter().map(move |&to| (from, to)));
            pairs.filter_map(|pair| held.get(&pair).map(Buffer::span)).collect()
        };
        let if_gateway = |rank: usize, spans: &[Span]| -> Vec<Span> {
            away.iter().filter(|_| rank == here[0]).map(|&far| spans[far]).collect()
        };
        let tapes = |spans: &dyn Fn(usize) -> Vec<Span>| {
            here.iter().map(|&rank| Tape::new(spans(rank))).collect()
        };
        let most = |bytes: &dyn Fn(usize, usize) -> usize| {
            here.iter()
                .map(|&near| (0..*size).map(|other| bytes(near, other)).sum())
                .max()
                .unwrap_or(0)
        };
        self.locally(collectives::shuffle(
            self.channel,
            tapes(&|to| [vec![inputs[to]], if_gateway(to, inputs)].concat()),
            tapes(&|from| [vec![outputs[from]], between(&[from], &away)].concat()),
            most(&|near, other| sizes.between(near, other)),
        ))?;
        self.exchange(|node| between(here, &nodes[node]), |node| between(&nodes[node], here))?;
        self.locally(collectives::shuffle(
            self.channel,
            tapes(&|to| between(&away, &[to])),
            tapes(&|from| if_gateway(from, outputs)),
            most(&|near, other| sizes.between(other, near)),
        ))
    }

    /// A span for each rank: those of `list`, or where that is empty, of a buffer.
    fn list_or_buffer(&self, list: &[Span], len: usize) -> (Buffer, Vec<Span>) {
        let buffer = Buffer::new(if list.is_empty() { self.topology.size * len } else { 0 });
        let spans = (0..self.topology.size).map(|rank| buffer.span().part(rank * len, len));
        let spans = if list.is_empty() { spans.collect() } else { list.to_vec() };
        (buffer, spans)
    }

    fn spread(&self, parts: Vec<Span>, root: usize) -> Result<(), Error> {
        self.local(&Operation::Broadcast { parts, dtype: DType::U8, root })
    }

    /// Gives each rank of the node its part of the gateway's.
    fn deal(&self, parts: Vec<Span>, output: Span) -> Result<(), Error> {
        let inputs = if self.wires.is_some() { parts } else { Vec::new() };
        self.local(&Operation::Scatter { inputs, output, dtype: DType::U8, root: 0 })
    }

    fn local(&self, operation: &Operation) -> Result<(), Error> {
        self.locally(collectives::run(self.channel, operation, 0))
    }

    /// The channel's errors name ranks by their place on this node.
    fn locally<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        let ranks = self.topology.neighbours();
        result.map_err(|error| match error {
            Error::Departed { rank } => Error::Departed { rank: ranks[rank] },
            Error::Timeout { missing, waited } => Error::Timeout {
                missing: missing.into_iter().map(|at| ranks[at]).collect(),
                waited,
            },
            error => error,
        })
    }

    /// Nothing, for a rank that is not the gateway.
    fn exchange(
        &self,
        outgoing: impl Fn(usize) -> Vec<Span>,
        incoming: impl Fn(usize) -> Vec<Span>,
    ) -> Result<(), Error> {
        let Some(wires) = self.wires else { return Ok(()) };
        wires.exchange(self.channel, outgoing, incoming).map_err(|error| {
            // The sockets may stand in the middle of a message.
            self.channel.abort();
            let Error::Timeout { missing, waited } = error else { return error };
            let ranks = missing.into_iter().flat_map(|node| self.topology.nodes[node].clone());
            Error::Timeout { missing: ranks.collect(), waited }
        })
    }
}

fn pack(entries: &[Vec<u8>]) -> Vec<u8> {
    let framed =
        entries.iter().map(|entry| [&(entry.len() as u32).to_le_bytes()[..], entry].concat());
    framed.flatten().collect()
}
