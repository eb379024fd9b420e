//! Each collective as a sequence of rounds on a channel.

use crate::channel::{Channel, SLOT};
use crate::reduce::{reduce, reduce_to_mean_of};
use crate::shuffle::Sizes;
use crate::span::Tape;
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

pub(crate) fn run(channel: &Channel, operation: &Operation, number: u64) -> Result<(), Error> {
    let mut call = Call::begin(channel, operation.signature().numbered(number))?;
    match *operation {
        Operation::Barrier => call.barrier(),
        Operation::AllReduce { data, dtype, op } | Operation::Reduce { data, dtype, op, .. } => {
            call.all_reduce(channel.size, data, dtype, op)
        }
        Operation::AllToAll { ref inputs, ref outputs, dtype } => {
            let sizes = Sizes::agree(&call.vote(&Sizes::ballot(inputs, outputs))?, dtype)?;
            let each = |spans: &[Span]| spans.iter().map(|&span| Tape::new(vec![span])).collect();
            call.shuffle(each(inputs), each(outputs), sizes.longest())
        }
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
pub(crate) fn vote(
    channel: &Channel,
    signature: Signature,
    ballot: &[u8],
) -> Result<Vec<Vec<u8>>, Error> {
    Call::begin(channel, signature)?.vote(ballot)
}

/// Sends each rank a tape, and fills one from each. None of any rank's is over `longest`.
pub(crate) fn shuffle(
    channel: &Channel,
    outgoing: Vec<Tape>,
    incoming: Vec<Tape>,
    longest: usize,
) -> Result<(), Error> {
    Call::begin(channel, Signature::bare(Kind::AllToAll))?.shuffle(outgoing, incoming, longest)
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

    fn vote(&mut self, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let channel = self.channel;
        channel.outbox().write(&(ballot.len() as u64).to_ne_bytes());
        channel.outbox().part(size_of::<u64>(), MAX_BALLOT).write(ballot);
        self.barrier()?;
        let read = |slot: Span| {
            let mut len = [0; size_of::<u64>()];
            slot.read(&mut len);
            let mut ballot = vec![0; (u64::from_ne_bytes(len) as usize).min(MAX_BALLOT)];
            slot.part(len.len(), MAX_BALLOT).read(&mut ballot);
            ballot
        };
        Ok((0..channel.size).map(|rank| read(channel.inbox(rank))).collect())
    }

    fn shuffle(
        &mut self,
        mut outgoing: Vec<Tape>,
        mut incoming: Vec<Tape>,
        longest: usize,
    ) -> Result<(), Error> {
        let (channel, piece) = (self.channel, self.max_piece());
        for _ in offsets(longest, piece) {
            for (rank, tape) in outgoing.iter_mut().enumerate() {
                tape.play(channel.outbox().part(rank * piece, piece));
            }
            self.barrier()?;
            for (rank, tape) in incoming.iter_mut().enumerate() {
                tape.record(channel.inbox(rank).part(channel.rank * piece, piece));
            }
        }
        Ok(())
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
        let mut tape = Tape::new(parts.to_vec());
        for _ in offsets(parts.iter().map(|part| part.len()).sum(), SLOT) {
            if channel.rank == root && channel.size > 1 {
                tape.play(channel.outbox());
            }
            self.barrier()?;
            if channel.rank != root {
                tape.record(channel.inbox(root));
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
