//! Votes and small collectives across nodes, which need nothing but the opening's pass over the tree.

use crate::bridge::Crossing;
use crate::collectives::SMALL;
use crate::opening::{Fold, Merge, malformed};
use crate::shuffle::Sizes;
use crate::span::{Buffer, Tape};
use crate::{Error, Operation, Signature, Span};

/// The most bytes from each rank in a gather that goes along the tree.
const SMALL_TO_GATHER: usize = 4 << 10;

impl Crossing<'_> {
    /// None if it is not small. That depends only on its signature.
    pub(crate) fn run_if_small(
        &self,
        operation: &Operation,
        signature: Signature,
    ) -> Option<Result<(), Error>> {
        let (rank, size, len) = (self.topology.rank, self.topology.size, signature.bytes as usize);
        let append =
            |parts: &[Span], take: &dyn Fn(Span)| self.open(signature, parts, Merge::Append, take);
        Some(match *operation {
            Operation::AllReduce { data, dtype, op }
            | Operation::Reduce { data, dtype, op, .. }
                if len <= SMALL =>
            {
                let merge = Merge::Reduce(self.stages(dtype, op));
                self.open(signature, &[data], merge, |sum| data.copy_from(sum))
            }
            Operation::ReduceScatter { ref inputs, output, dtype, op } if len * size <= SMALL => {
                let merge = Merge::Reduce(self.stages(dtype, op));
                self.open(signature, inputs, merge, |sum| {
                    output.copy_from(sum.part(rank * len, len))
                })
            }
            Operation::Broadcast { ref parts, root, .. } if len <= SMALL && rank == root => {
                append(parts, &|_| ())
            }
            Operation::Broadcast { ref parts, .. } if len <= SMALL => {
                append(&[], &|all| Tape::new(parts.iter().copied()).record(all))
            }
            Operation::Scatter { ref inputs, output, root, .. } if len * size <= SMALL => {
                let parts = if rank == root { &inputs[..] } else { &[] };
                append(parts, &|all| output.copy_from(all.part(rank * len, len)))
            }
            Operation::Gather { input, ref outputs, .. } if len <= SMALL_TO_GATHER => {
                let places = || self.ranks_by_node().filter_map(|rank| outputs.get(rank).copied());
                append(&[input], &|all| Tape::new(places()).record(all))
            }
            _ => return None,
        })
    }

    /// The same for an all-to-all, once its sizes are known.
    pub(crate) fn all_to_all_if_small(
        &self,
        signature: Signature,
        (inputs, outputs): (&[Span], &[Span]),
        sizes: &Sizes,
    ) -> Option<Result<(), Error>> {
        let (me, size) = (self.topology.rank, self.topology.size);
        let pairs = || self.ranks_by_node().flat_map(|from| (0..size).map(move |to| (from, to)));
        let total: usize = pairs().map(|(from, to)| sizes.between(from, to)).sum();
        let pick = |all: Span| {
            pairs().fold(0, |at, (from, to)| {
                if to == me {
                    outputs[from].copy_from(all.part(at, usize::MAX));
                }
                at + sizes.between(from, to)
            });
        };
        (total <= SMALL).then(|| self.open(signature, inputs, Merge::Append, pick))
    }

    /// Gives every rank's ballot.
    pub(crate) fn vote(&self, mine: Signature, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let framed = Buffer::of(&[&(ballot.len() as u32).to_le_bytes(), ballot].concat());
        let by_node = self.open(mine, &[framed.span()], Merge::Append, Span::to_vec)?;
        let (mut ballots, mut rest) = (vec![Vec::new(); self.topology.size], &by_node[..]);
        for peer in self.ranks_by_node() {
            let (length, after) = rest.split_first_chunk().ok_or_else(malformed)?;
            let length = u32::from_le_bytes(*length) as usize;
            let (ballot, after) = after.split_at_checked(length).ok_or_else(malformed)?;
            (ballots[peer], rest) = (ballot.to_vec(), after);
        }
        Ok(ballots)
    }

    /// Gives only their sum.
    pub(crate) fn count(
        &self,
        mine: Signature,
        ballot: &[u8],
        fold: Fold<'_>,
    ) -> Result<Vec<u8>, Error> {
        self.open(mine, &[Buffer::of(ballot).span()], Merge::Fold(fold), Span::to_vec)
    }

    fn ranks_by_node(&self) -> impl Iterator<Item = usize> {
        self.topology.nodes.iter().flatten().copied()
    }
}
