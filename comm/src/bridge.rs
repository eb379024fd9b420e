//! Collectives of a group that spans nodes: inside each node first, then once across the network.
//!
//! A sum runs over each node's ranks in order, and then over the nodes in the order of their tree.
//! So it does not depend on timing or on how a tensor is cut, but half precision is rounded at each
//! level of the tree. A large collective goes straight from each node to those that need it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reknit_protocol::tree;
use smallvec::smallvec;

use crate::barrier::Barrier;
use crate::channel::{Channel, SLOT};
use crate::collectives::{self, LINE};
use crate::opening::Packet;
use crate::reduce::Reduction;
use crate::shuffle::Sizes;
use crate::span::{Buffer, Row, Spans, Tape};
use crate::transfer::transfer;
use crate::wires::{Dial, Wires};
use crate::{DType, Error, Operation, ReduceOp, Span, Topology};

/// How much of a tensor is reduced inside the nodes, between them, and handed back, before the next.
const LEG: usize = 4 << 20;

/// What only the first rank of a node has.
#[derive(Debug)]
pub(crate) struct Gateway {
    wires: Wires,
    packets: Mutex<[Packet; 2]>,
    /// Room for what all nodes send of one leg.
    received: Buffer,
}

impl Gateway {
    pub(crate) fn packets(&self) -> MutexGuard<'_, [Packet; 2]> {
        self.packets.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a reduction does inside each node, and in the last addition between them.
#[derive(Clone, Copy)]
pub(crate) struct Stages {
    pub(crate) inside: Reduction,
    last: Reduction,
}

impl Stages {
    /// One addition of the tree.
    pub(crate) fn add(self, left: Span, right: Span, output: Span, is_last: bool) {
        let is_early_mean = self.last.op == ReduceOp::Avg && !is_last;
        let op = if is_early_mean { ReduceOp::Sum } else { self.last.op };
        Reduction { op, ..self.last }.apply(Row::new(right, 0, 2).with(0, left), output);
    }
}

#[derive(Debug)]
pub(crate) struct Bridge {
    topology: Topology,
    gateway: Option<Gateway>,
}

impl Bridge {
    /// `sockets` lead to `topology.peers()`.
    pub(crate) fn new(
        topology: Topology,
        sockets: (Vec<OwnedFd>, Dial),
        timeout: Duration,
    ) -> io::Result<Self> {
        let gateway = topology.is_gateway().then(|| {
            let (packets, received) =
                (Mutex::default(), Buffer::new(2 * LEG + topology.nodes.len() * LINE));
            Wires::new(&topology, sockets, timeout).map(|wires| Gateway {
                wires,
                packets,
                received,
            })
        });
        Ok(Self { topology, gateway: gateway.transpose()? })
    }

    pub(crate) fn ring(&self) {
        self.gateway.iter().for_each(|gateway| gateway.wires.ring());
    }

    pub(crate) fn depart(&self, rank: usize) {
        self.gateway.iter().for_each(|gateway| gateway.wires.depart(rank));
    }

    pub(crate) fn cross<T>(
        &self,
        channel: &Channel,
        collective: impl FnOnce(Crossing<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (topology, gateway) = (&self.topology, self.gateway.as_ref());
        let result = collective(Crossing { topology, gateway, channel });
        if let (Some(gateway), Err(Error::Departed { .. })) = (gateway, &result) {
            gateway.wires.hang_up();
        }
        result
    }
}

/// One collective in progress.
pub(crate) struct Crossing<'a> {
    pub(crate) topology: &'a Topology,
    pub(crate) gateway: Option<&'a Gateway>,
    pub(crate) channel: &'a Channel,
}

impl Crossing<'_> {
    pub(crate) fn run(&self, operation: &Operation, number: u64) -> Result<(), Error> {
        let signature = operation.signature().numbered(number);
        if let Some(result) = self.run_if_small(operation, signature) {
            return result;
        } else if !matches!(operation, Operation::AllToAll { .. }) {
            self.agree(signature)?;
        }
        match *operation {
            Operation::Barrier => Ok(()),
            Operation::AllReduce { data, dtype, op }
            | Operation::Reduce { data, dtype, op, .. } => self.all_reduce(data, dtype, op),
            Operation::AllToAll { ref inputs, ref outputs, dtype } => {
                let ballots = self.vote(signature, &Sizes::ballot(inputs, outputs))?;
                let sizes = Sizes::agree(&ballots, dtype)?;
                self.all_to_all_if_small(signature, (inputs, outputs), &sizes)
                    .unwrap_or_else(|| self.all_to_all(inputs, outputs, &sizes))
            }
            Operation::Broadcast { ref parts, root, .. } => self.broadcast(parts, root),
            Operation::Transfer { ref parts, root } => {
                transfer(parts, self.topology.rank == root, |parts| self.broadcast(parts, root))
            }
            Operation::Gather { input, ref outputs, root, .. } => self.gather(input, outputs, root),
            Operation::Scatter { ref inputs, output, root, .. } => {
                self.scatter(inputs, output, root)
            }
            Operation::ReduceScatter { ref inputs, output, dtype, op } => {
                self.reduce_scatter(inputs, output, dtype, op)
            }
        }
    }

    pub(crate) fn stages(&self, dtype: DType, op: ReduceOp) -> Stages {
        let (inside, last) = op.in_two_stages(dtype);
        let [inside, last] =
            [inside, last].map(|op| Reduction { dtype, op, count: self.topology.size });
        Stages { inside, last }
    }

    /// Adds the others' parts in `room` to this node's, in the order of the tree.
    fn add_nodes(&self, stages: Stages, mine: Span, room: Span) {
        let (me, nodes) = (self.topology.node, self.topology.nodes.len());
        let of = |node| if node == me { mine } else { room.part(node * mine.len(), mine.len()) };
        for (count, (left, right)) in (2..).zip(tree::additions(nodes)) {
            let is_last = count == nodes;
            stages.add(of(left), of(right), if is_last { mine } else { of(left) }, is_last);
        }
    }

    fn all_reduce(&self, data: Span, dtype: DType, op: ReduceOp) -> Result<(), Error> {
        let stages @ Stages { inside, last } = self.stages(dtype, op);
        // More nodes cut a leg into pieces, which must stay large enough to be worth a trip.
        let step = if self.topology.nodes.len() == 2 { SLOT } else { LEG };
        if self.channel.size == 2 && step == SLOT {
            return self.all_reduce_as_a_pair(data, inside, last);
        }
        for leg in (0..data.len()).step_by(step).map(|offset| data.part(offset, step)) {
            self.locally(collectives::reduce_to_first(self.channel, leg, inside))?;
            if let Some(gateway) = self.gateway {
                self.reduce_between(leg, stages, gateway.received.span())?;
            }
            self.spread(&[leg], 0)?;
        }
        Ok(())
    }

    /// The gateway adds up a leg where its one neighbour has put it, and leaves the result there.
    /// Meanwhile the neighbour takes the last result from its other slot, and puts in the next leg.
    fn all_reduce_as_a_pair(
        &self,
        data: Span,
        inside: Reduction,
        between: Reduction,
    ) -> Result<(), Error> {
        let (channel, legs) = (self.channel, data.len().div_ceil(SLOT));
        for round in 0..legs + 2 {
            if round > 0 {
                self.barrier()?;
            }
            // Before the first leg and past the last, it is empty.
            let leg = |age| data.part(round.checked_sub(age).unwrap_or(legs) * SLOT, SLOT);
            match self.gateway {
                None => {
                    leg(2).copy_from(channel.outbox());
                    channel.outbox().copy_from(leg(0));
                }
                Some(gateway) => {
                    let (mine, slot) = (leg(1), channel.inbox(1));
                    inside.apply(Row::new(slot, 0, 2).with(0, mine), mine);
                    let room = gateway.received.span();
                    self.exchange(|_| smallvec![mine], |_| smallvec![room.part(0, mine.len())])?;
                    let sums = Row::new(room, 0, 2).with(self.topology.node, mine);
                    between.apply_and_copy(sums, mine, slot);
                }
            }
        }
        Ok(())
    }

    /// Each node reduces a piece, and sends that to the others. But if there is only one
    /// other, each reduces all of it: that saves a trip, and costs no bytes.
    fn reduce_between(&self, data: Span, stages: Stages, room: Span) -> Result<(), Error> {
        let (me, nodes) = (self.topology.node, self.topology.nodes.len());
        let is_whole = nodes == 2;
        let piece = data.len().div_ceil(nodes).next_multiple_of(LINE);
        let part = |node: usize| if is_whole { data } else { data.part(node * piece, piece) };
        let mine = part(me);
        let from = |node: usize| room.part(node * mine.len(), mine.len());
        self.exchange(|node| smallvec![part(node)], |node| smallvec![from(node)])?;
        self.add_nodes(stages, mine, room);
        if is_whole {
            return Ok(());
        }
        self.exchange(|_| smallvec![mine], |node| smallvec![part(node)])
    }

    fn broadcast(&self, parts: &[Span], root: usize) -> Result<(), Error> {
        let source = self.topology.node_of(root);
        if let Some(root) = self.topology.local_rank(root) {
            self.spread(parts, root)?;
            return self.exchange(|_| parts.into(), |_| Spans::new());
        }
        self.exchange(
            |_| Spans::new(),
            |node| if Some(node) == source { parts.into() } else { Spans::new() },
        )?;
        self.spread(parts, 0)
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
        self.exchange(
            |node| only_if(gets(node), *me).into(),
            |node| only_if(gets(*me), node).into(),
        )?;
        let came = (0..nodes.len()).flat_map(|node| only_if(gets(*me) && node != *me, node));
        self.spread(&came.collect::<Spans>(), 0)
    }

    fn scatter(&self, inputs: &[Span], output: Span, root: usize) -> Result<(), Error> {
        let Topology { node: me, nodes, .. } = self.topology;
        let (_kept, inputs) = self.list_or_buffer(inputs, output.len());
        let of =
            |node: usize| -> Vec<Span> { nodes[node].iter().map(|&rank| inputs[rank]).collect() };
        if let Some(root) = self.topology.local_rank(root) {
            self.spread(&inputs, root)?;
            self.exchange(|node| of(node).into(), |_| Spans::new())?;
        } else {
            let source = self.topology.node_of(root);
            self.exchange(
                |_| Spans::new(),
                |node| if Some(node) == source { of(*me).into() } else { Spans::new() },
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
        let stages = self.stages(dtype, op);
        self.locally(collectives::reduce_to_first(self.channel, sums.span(), stages.inside))?;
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
        if self.gateway.is_some() {
            let received = Buffer::new(nodes.len() * mine.len());
            let from = |node: usize| received.span().part(node * mine.len(), mine.len());
            self.exchange(|node| smallvec![of(node)], |node| smallvec![from(node)])?;
            self.add_nodes(stages, mine, received.span());
        }
        self.deal((0..nodes[*me].len()).map(|at| mine.part(at * len, len)).collect(), output)
    }

    /// What leaves the node goes to the gateway along with what stays, and what comes in is handed
    /// out by the gateway afterwards.
    fn all_to_all(&self, inputs: &[Span], outputs: &[Span], sizes: &Sizes) -> Result<(), Error> {
        let Topology { node: me, nodes, size, .. } = self.topology;
        let (here, is_gateway) = (&nodes[*me], self.gateway.is_some());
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
        self.exchange(
            |node| between(here, &nodes[node]).into(),
            |node| between(&nodes[node], here).into(),
        )?;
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

    pub(crate) fn spread(&self, parts: &[Span], root: usize) -> Result<(), Error> {
        self.locally(collectives::spread(self.channel, parts, root))
    }

    /// Gives each rank of the node its part of the gateway's.
    fn deal(&self, parts: Vec<Span>, output: Span) -> Result<(), Error> {
        let inputs = if self.gateway.is_some() { parts } else { Vec::new() };
        self.local(&Operation::Scatter { inputs, output, dtype: DType::U8, root: 0 })
    }

    /// Among the ranks of this node.
    pub(crate) fn barrier(&self) -> Result<(), Error> {
        self.locally(self.channel.barrier().inspect_err(|_| self.channel.abort()))
    }

    fn local(&self, operation: &Operation) -> Result<(), Error> {
        self.locally(collectives::run(self.channel, operation, 0))
    }

    /// The channel's errors name ranks by their place on this node.
    pub(crate) fn locally<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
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

    /// With every other node at once.
    fn exchange(
        &self,
        outgoing: impl Fn(usize) -> Spans,
        incoming: impl Fn(usize) -> Spans,
    ) -> Result<(), Error> {
        let others = (0..self.topology.nodes.len()).filter(|&node| node != self.topology.node);
        self.send_and_receive(others.map(|node| (node, outgoing(node), incoming(node))))
    }

    /// Nothing, for a rank that is not the gateway.
    pub(crate) fn send_and_receive(
        &self,
        flows: impl IntoIterator<Item = (usize, Spans, Spans)>,
    ) -> Result<(), Error> {
        let Some(Gateway { wires, .. }) = self.gateway else { return Ok(()) };
        wires.exchange(self.channel, flows).map_err(|error| {
            // The sockets may stand in the middle of a message.
            self.channel.abort();
            let Error::Timeout { missing, waited } = error else { return error };
            let ranks = missing.into_iter().flat_map(|node| self.topology.nodes[node].clone());
            Error::Timeout { missing: ranks.collect(), waited }
        })
    }
}
