//! Each collective as a sequence of rounds on a channel.

use crate::channel::{Channel, SLOT};
use crate::reduce::{reduce, reduce_to_mean_of};
use crate::{DType, Error, Kind, Operation, ReduceOp, Signature, Span};

/// The most bytes that one rank may put into a vote.
pub const MAX_BALLOT: usize = SLOT - size_of::<u64>();
/// Up to this size every rank reduces the whole tensor, which saves a barrier.
pub(crate) const SMALL: usize = 32 << 10;
/// Pieces of a slot start on a cache line, which is also a multiple of every element's size.
const LINE: usize = 64;

/// One collective in progress. Its first barrier also checks that all ranks make the same call.
struct Call<'a> {
    channel: &'a Channel,
    unchecked: Option<Signature>,
}

/// An all-reduce as one node's part of a larger one, of `ranks` ranks. A mean is divided by all of
/// them here, where its total is still wide, so that half precision does not overflow.
pub(crate) fn all_reduce_of(
    ranks: usize,
    channel: &Channel,
    data: Span,
    dtype: DType,
    op: ReduceOp,
) -> Result<(), Error> {
    let signature = Operation::AllReduce { data, dtype, op }.signature();
    Call::begin(channel, signature)?.all_reduce(ranks, data, dtype, op)
}

pub(crate) fn run(channel: &Channel, operation: &Operation) -> Result<(), Error> {
    let mut call = Call::begin(channel, operation.signature())?;
    match *operation {
        Operation::Barrier => call.barrier(),
        Operation::AllReduce { data, dtype, op } => call.all_reduce(channel.size, data, dtype, op),
        Operation::Broadcast { ref parts, root, .. } => call.broadcast(parts, root),
        Operation::Gather { input, ref outputs, .. } => call.gather(input, outputs),
        Operation::Scatter { ref inputs, output, root, .. } => {
            call.deal(inputs, output, |part, source| part.copy_from(source(root)))
        }
        Operation::ReduceScatter { ref inputs, output, dtype, op } => {
            call.deal(inputs, output, |part, source| reduce(part, channel.size, source, dtype, op))
        }
    }
}

/// Gathers one short message of any length from each rank.
pub(crate) fn vote(channel: &Channel, kind: Kind, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    let mut call = Call::begin(channel, Signature::bare(kind))?;
    channel.outbox().write(&(ballot.len() as u64).to_ne_bytes());
    channel.outbox().part(size_of::<u64>(), MAX_BALLOT).write(ballot);
    call.barrier()?;
    let read = |slot: Span| {
        let mut len = [0; size_of::<u64>()];
        slot.read(&mut len);
        let mut ballot = vec![0; (u64::from_ne_bytes(len) as usize).min(MAX_BALLOT)];
        slot.part(len.len(), MAX_BALLOT).read(&mut ballot);
        ballot
    };
    Ok((0..channel.size).map(|rank| read(channel.inbox(rank))).collect())
}

/// Where each round starts. An empty tensor still takes one round, to compare signatures.
fn offsets(len: usize, step: usize) -> impl Iterator<Item = usize> {
    (0..len.max(1)).step_by(step)
}

impl<'a> Call<'a> {
    fn begin(channel: &'a Channel, signature: Signature) -> Result<Self, Error> {
        // After a failed barrier, the slots of this round may still be in use.
        channel.check_open()?;
        channel.post_signature(signature.encode());
        Ok(Self { channel, unchecked: Some(signature) })
    }

    fn barrier(&mut self) -> Result<(), Error> {
        let channel = self.channel;
        channel.barrier().inspect_err(|_| channel.abort())?;
        let Some(mine) = self.unchecked.take() else { return Ok(()) };
        // If any two ranks differ, every rank differs from someone, so all stop in this round.
        match (0..channel.size).find(|&peer| channel.signature(peer) != mine.encode()) {
            None => Ok(()),
            Some(peer) => Err(match Signature::decode(channel.signature(peer)) {
                Some(theirs) => Error::Mismatch { rank: channel.rank, mine, peer, theirs },
                None => Error::Invalid(format!("rank {peer} wrote over the group's memory")),
            }),
        }
    }

    /// The largest piece of which a slot holds one for each rank.
    fn max_piece(&self) -> usize {
        SLOT / self.channel.size / LINE * LINE
    }

    /// The tensor is cut into chunks, and each chunk into one piece for each rank. In one round a
    /// rank hands out the pieces of a chunk, reduces its own piece of the chunk before, and
    /// collects the reduced pieces of the chunk before that.
    fn all_reduce(
        &mut self,
        count: usize,
        data: Span,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<(), Error> {
        let channel = self.channel;
        let (me, size) = (channel.rank, channel.size);
        if size == 1 {
            if op == ReduceOp::Avg && count > 1 {
                reduce_to_mean_of(count, data, 1, &|_| data, dtype, op);
            }
            return Ok(());
        }
        if data.len() <= SMALL {
            channel.outbox().copy_from(data);
            self.barrier()?;
            reduce_to_mean_of(count, data, size, &|rank| channel.inbox(rank), dtype, op);
            return Ok(());
        }
        let chunks = data.len().div_ceil(self.max_piece() * size);
        let piece = data.len().div_ceil(chunks * size).next_multiple_of(LINE);
        let in_data = |chunk: usize, rank: usize| data.part((chunk * size + rank) * piece, piece);
        let in_slot = |slot: Span, rank: usize| slot.part(rank * piece, piece);
        let others = || (0..size).filter(|&rank| rank != me);
        for round in 0..chunks + 2 {
            if round > 0 {
                self.barrier()?;
            }
            if round >= 2 {
                for rank in others() {
                    in_data(round - 2, rank).copy_from(in_slot(channel.inbox(rank), rank));
                }
            }
            if (1..=chunks).contains(&round) {
                let mine = in_data(round - 1, me);
                let source =
                    |rank| if rank == me { mine } else { in_slot(channel.inbox(rank), me) };
                reduce_to_mean_of(count, mine, size, &source, dtype, op);
                in_slot(channel.outbox(), me).copy_from(mine);
            }
            if round < chunks {
                for rank in others() {
                    in_slot(channel.outbox(), rank).copy_from(in_data(round, rank));
                }
            }
        }
        Ok(())
    }

    fn broadcast(&mut self, parts: &[Span], root: usize) -> Result<(), Error> {
        let channel = self.channel;
        let (mut next, mut done) = (0, 0);
        // Pairs the next slot's worth of the parts with their places in `slot`.
        let mut walk = |mut slot: Span, copy: fn(Span, Span)| {
            while let Some(part) = parts.get(next).filter(|_| !slot.is_empty()) {
                let piece = part.part(done, slot.len());
                copy(piece, slot);
                slot = slot.part(piece.len(), SLOT);
                done += piece.len();
                if done == part.len() {
                    (next, done) = (next + 1, 0);
                }
            }
        };
        for _ in offsets(parts.iter().map(|part| part.len()).sum(), SLOT) {
            if channel.rank == root && channel.size > 1 {
                walk(channel.outbox(), |piece, slot| slot.copy_from(piece));
            }
            self.barrier()?;
            if channel.rank != root {
                walk(channel.inbox(root), |piece, slot| piece.copy_from(slot));
            }
        }
        Ok(())
    }

    fn gather(&mut self, input: Span, outputs: &[Span]) -> Result<(), Error> {
        let channel = self.channel;
        for offset in offsets(input.len(), SLOT) {
            channel.outbox().copy_from(input.part(offset, SLOT));
            self.barrier()?;
            for (rank, output) in outputs.iter().enumerate() {
                output.part(offset, SLOT).copy_from(channel.inbox(rank));
            }
        }
        Ok(())
    }

    /// Hands `inputs[r]` to rank r, where `take` makes a part of `output` from what each rank sent.
    fn deal(
        &mut self,
        inputs: &[Span],
        output: Span,
        take: impl Fn(Span, &dyn Fn(usize) -> Span),
    ) -> Result<(), Error> {
        let (channel, piece) = (self.channel, self.max_piece());
        for offset in offsets(output.len(), piece) {
            for (rank, input) in inputs.iter().enumerate() {
                channel.outbox().part(rank * piece, piece).copy_from(input.part(offset, piece));
            }
            self.barrier()?;
            let source = |rank| channel.inbox(rank).part(channel.rank * piece, piece);
            take(output.part(offset, piece), &source);
        }
        Ok(())
    }
}
