//! The collective benchmark. A node's ranks are threads, on the memory and tunnels that workers use.

pub mod agents;
mod case;
mod pattern;
pub mod rendezvous;
pub mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

pub use case::Row;
use reknit_comm::{
    Communicator, DType, Error, MAX_MEMBERS, Post, ReduceOp, Topology, create_memory,
};
use reknit_config::{Series, Test};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use self::case::Rank;
use self::pattern::Pattern;

/// A benchmark as one node sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bench {
    pub series: Series,
    /// How many ranks each node has.
    pub nodes: Vec<u32>,
    pub node: usize,
    pub timeout: Duration,
}

/// A socket between two ranks, the lower first: for collectives, or else for messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wire {
    pub ranks: [usize; 2],
    pub for_messages: bool,
}

impl Wire {
    pub fn new(one: usize, other: usize, for_messages: bool) -> Self {
        Self { ranks: [one.min(other), one.max(other)], for_messages }
    }
}

/// Ends the waits of threads that nobody waits for any more.
struct Abort(Vec<Arc<Rank>>);

impl Drop for Abort {
    fn drop(&mut self) {
        self.0.iter().for_each(|rank| rank.abort());
    }
}

impl Bench {
    pub fn ranks(&self) -> usize {
        self.nodes.iter().map(|&ranks| ranks as usize).sum()
    }

    fn node_of_each_rank(&self) -> Vec<usize> {
        let each = |(node, &ranks): (usize, &u32)| std::iter::repeat_n(node, ranks as usize);
        self.nodes.iter().enumerate().flat_map(each).collect()
    }

    pub fn check_root(&self) -> Result<(), String> {
        let problem = || format!("-r: with {} ranks, give a root below that", self.ranks());
        ((self.series.root as usize) < self.ranks()).then_some(()).ok_or_else(problem)
    }

    /// Refuses what cannot run, or would not fit in this node's memory.
    pub fn check(&self) -> Result<(), String> {
        let is_sound =
            self.nodes.iter().all(|&ranks| (1..=MAX_MEMBERS).contains(&(ranks as usize)));
        let here =
            self.nodes.get(self.node).filter(|_| is_sound && self.nodes.len() <= MAX_MEMBERS);
        let here = here.ok_or(format!(
            "a benchmark has 1 to {MAX_MEMBERS} nodes, and as many ranks on each"
        ))?;
        self.check_root()?;
        // Two buffers and two slots for each rank, and what a gateway holds for the others.
        let largest = self.series.sizes.iter().max().unwrap_or(&0).saturating_add(1 << 20);
        let needed =
            largest.saturating_mul(u64::from(*here) * if self.nodes.len() > 1 { 4 } else { 2 });
        match crate::health::available_memory() {
            Some(free) if free < needed => Err(format!(
                "{here} ranks would need {} MiB, and this node has {} MiB free; give a smaller -e",
                needed >> 20,
                free >> 20
            )),
            _ => Ok(()),
        }
    }

    /// The sockets with an end on this node, each with the node of its other end.
    fn wires(&self) -> BTreeMap<Wire, usize> {
        let nodes = self.node_of_each_rank();
        let first = |node: usize| nodes.partition_point(|&other| other < node);
        let others = (0..self.nodes.len()).filter(|&node| node != self.node);
        let mut wires: BTreeSet<_> =
            others.map(|node| Wire::new(first(node), first(self.node), false)).collect();
        if self.series.tests.contains(&Test::SendRecv) && nodes.len() > 1 {
            wires.extend(
                (0..nodes.len()).map(|rank| Wire::new(rank, (rank + 1) % nodes.len(), true)),
            );
        }
        let far_end = |wire: Wire| match wire.ranks.map(|rank| nodes[rank]) {
            [near, far] | [far, near] if near == self.node => Some((wire, far)),
            _ => None,
        };
        wires.into_iter().filter_map(far_end).collect()
    }

    fn open(&self, mut away: BTreeMap<Wire, OwnedFd>) -> std::io::Result<Vec<Arc<Rank>>> {
        let (nodes, Series { dtype, op, tests, .. }) = (self.node_of_each_rank(), &self.series);
        let known = DType::from_name(dtype).zip(ReduceOp::from_name(op));
        let (dtype, op) =
            known.ok_or_else(|| std::io::Error::other("unknown type or operation"))?;
        let memory = create_memory(self.nodes[self.node] as usize)?;
        let mut end = |wire: Wire| -> std::io::Result<OwnedFd> {
            if let Some(end) = away.remove(&wire) {
                return Ok(end);
            }
            let (mine, theirs) = UnixStream::pair()?;
            away.insert(wire, theirs.into());
            Ok(mine.into())
        };
        let open = |rank: usize| {
            let topology = Topology::new(rank, &nodes);
            let ends =
                topology.other_gateways().map(|it| Ok((it, end(Wire::new(rank, it, false))?)));
            let mut ends = ends.collect::<std::io::Result<BTreeMap<_, _>>>()?;
            let other = ends.keys().next().copied();
            let sockets = topology.peers().filter_map(|peer| ends.remove(&peer)).collect();
            let dial =
                move |peer| ends[&peer].try_clone().map_err(|it| Error::Invalid(it.to_string()));
            let communicator =
                Communicator::open(&memory, topology, sockets, Box::new(dial), self.timeout)?;
            // No leader will say so, and a socket that closes is then an error at once.
            other.into_iter().for_each(|peer| communicator.depart(peer));
            let post = tests
                .contains(&Test::SendRecv)
                .then(|| Post::open(rank, self.timeout))
                .transpose()?;
            for peer in [1, nodes.len() - 1].map(|step| (rank + step) % nodes.len()) {
                if let Some(post) = post.as_ref().filter(|post| !post.is_connected(peer)) {
                    post.connect(peer, end(Wire::new(rank, peer, true))?);
                }
            }
            Ok(Arc::new(Rank {
                rank,
                pattern: Pattern { dtype, op, ranks: nodes.len() },
                communicator,
                post,
            }))
        };
        (0..nodes.len()).filter(|&rank| nodes[rank] == self.node).map(open).collect()
    }

    /// Runs this node's ranks. `away` has its ends of the wires to other nodes.
    pub async fn run(
        &self,
        away: BTreeMap<Wire, OwnedFd>,
        on_row: &mut impl AsyncFnMut(Row),
    ) -> Result<(), String> {
        let ranks =
            Abort(self.open(away).map_err(|error| format!("the ranks cannot start: {error}"))?);
        let (sender, mut rows) = mpsc::unbounded_channel();
        for (at, rank) in ranks.0.iter().enumerate() {
            let (rank, series, sender) = (Arc::clone(rank), self.series.clone(), sender.clone());
            let work = move || {
                let sizes = |test| if test == Test::Barrier { &[0] } else { &series.sizes[..] };
                let mut cases = series
                    .tests
                    .iter()
                    .flat_map(|&test| sizes(test).iter().map(move |&size| (test, size)));
                cases.try_for_each(|(test, size)| {
                    let row = rank.measure(&series, test, size);
                    let goes_on = row.is_ok();
                    if at == 0 || !goes_on {
                        sender.send(row).ok()?;
                    }
                    goes_on.then_some(())
                })
            };
            std::thread::Builder::new()
                .name("bench".into())
                .spawn(work)
                .map_err(|error| format!("no thread: {error}"))?;
        }
        drop(sender);
        while let Some(row) = rows.recv().await {
            let row = row.map_err(|error| match error {
                Error::Departed { rank } => {
                    format!("the connection to the node of rank {rank} has ended; see why there")
                }
                error => error.to_string(),
            });
            on_row(row?).await;
        }
        Ok(())
    }
}
