//! Each collective as a sequence of rounds on a channel.

use crate::barrier::{Barrier, Wait};
use crate::channel::{Channel, SLOT};
use crate::reduce::Reduction;
use crate::shuffle::Sizes;
use crate::span::{Buffer, Row, Tape};
use crate::transfer::transfer;
use crate::{Error, Kind, Operation, ReduceOp, Signature, Span};

/// A ballot's length stands before it in its slot.
pub(crate) const BALLOT_AT: usize = size_of::<u64>();
/// The most bytes that one rank may put into a vote. Across nodes it carries its length again.
pub const MAX_BALLOT: usize = SLOT - 2 * BALLOT_AT;
/// Up to this size every rank reduces the whole tensor, which saves a barrier.
pub(crate) const SMALL: usize = 32 << 10;
const SMALL_FOR_A_PAIR: usize = 2 << 10;
/// Pieces of a slot start on a cache line, which is also a multiple of every element's size.
pub(crate) const LINE: usize = 64;

/// One collective in progress. Its first barrier also checks that all ranks make the same call.
struct Call<'a> {
    channel: &'a Channel,
    unchecked: Option<Signature>,
    wait: Wait,
}

/// One node's part of a reduction over several. Only its first rank is sure to get the result.
pub(crate) fn reduce_to_first(
    channel: &Channel,
    data: Span,
    reduction: Reduction,
) -> Result<(), Error> {
    Call::part(channel)?.reduce(data, reduction, channel.rank == 0)
}

/// A broadcast as a part of a collective on which the ranks have agreed.
pub(crate) fn spread(channel: &Channel, parts: &[Span], root: usize) -> Result<(), Error> {
    if channel.size == 1 { Ok(()) } else { Call::part(channel)?.broadcast(parts, root) }
}

pub(crate) fn run(channel: &Channel, operation: &Operation, number: u64) -> Result<(), Error> {
    let mut call = Call::begin(channel, operation.signature().numbered(number))?;
    let count = channel.size;
    match *operation {
        Operation::Barrier => call.barrier(),
        Operation::AllReduce { data, dtype, op } => {
            call.reduce(data, Reduction { dtype, op, count }, true)
        }
        Operation::Reduce { data, dtype, op, root } => {
            call.reduce(data, Reduction { dtype, op, count }, channel.rank == root)
        }
        Operation::AllToAll { ref inputs, ref outputs, dtype } => {
            let sizes = Sizes::agree(&call.vote(&Sizes::ballot(inputs, outputs))?, dtype)?;
            let each = |spans: &[Span]| spans.iter().map(|&span| Tape::new([span])).collect();
            call.shuffle(each(inputs), each(outputs), sizes.longest())
        }
        Operation::Broadcast { ref parts, root, .. } => call.broadcast(parts, root),
        Operation::Transfer { ref parts, root } => {
            call.wait = Wait::Sleeps;
            transfer(parts, channel.rank == root, |parts| call.broadcast(parts, root))
        }
        Operation::Gather { input, ref outputs, .. } => call.gather(input, outputs),
        Operation::Scatter { ref inputs, output, root, .. } => {
            call.deal(inputs, output, |part, own, offset| {
                let sent = channel.inbox(root).part(offset, part.len());
                part.copy_from(own.unwrap_or(sent));
            })
        }
        Operation::ReduceScatter { ref inputs, output, dtype, op } => {
            call.deal(inputs, output, |part, own, offset| {
                let sources = channel.inboxes(offset);
                let sources = own.map_or(sources, |own| sources.with(channel.rank, own));
                Reduction { dtype, op, count }.apply(sources, part);
            })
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

pub(crate) fn cast(channel: &Channel, parts: &[Span]) {
    let end = parts.iter().fold(BALLOT_AT, |at, &part| {
        channel.outbox().part(at, usize::MAX).copy_from(part);
        at + part.len()
    });
    channel.outbox().write(&((end - BALLOT_AT) as u64).to_ne_bytes());
}

/// What `rank` has cast in the round that has just ended.
pub(crate) fn ballot_in(channel: &Channel, rank: usize) -> Span {
    let (slot, mut len) = (channel.inbox(rank), [0; BALLOT_AT]);
    slot.read(&mut len);
    slot.part(BALLOT_AT, u64::from_ne_bytes(len) as usize)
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
        Ok(Self { channel, unchecked: Some(signature), wait: Wait::Lingers })
    }

    fn part(channel: &'a Channel) -> Result<Self, Error> {
        channel.check_open().map(|()| Self { channel, unchecked: None, wait: Wait::Lingers })
    }

    fn barrier(&mut self) -> Result<(), Error> {
        let channel = self.channel;
        channel.barrier_that(self.wait).inspect_err(|_| channel.abort())?;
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
        cast(channel, &[Buffer::of(ballot).span()]);
        self.barrier()?;
        Ok((0..channel.size).map(|rank| ballot_in(channel, rank).to_vec()).collect())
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
    fn reduce(&mut self, data: Span, reduction: Reduction, collects: bool) -> Result<(), Error> {
        let channel = self.channel;
        let (me, size) = (channel.rank, channel.size);
        if size == 1 {
            if reduction.op == ReduceOp::Avg && reduction.count > 1 {
                reduction.apply(Row::new(data, 0, 1), data);
            }
            return Ok(());
        }
        if data.len() <= if size == 2 { SMALL_FOR_A_PAIR } else { SMALL } {
            channel.outbox().copy_from(data);
            self.barrier()?;
            if collects {
                reduction.apply(channel.inboxes(0).with(me, data), data);
            }
            return Ok(());
        }
        let chunks = data.len().div_ceil(self.max_piece() * size);
        let piece = data.len().div_ceil(chunks * size).next_multiple_of(LINE);
        let in_data = |chunk: usize, rank: usize| data.part((chunk * size + rank) * piece, piece);
        let in_slot = |slot: Span, rank: usize| slot.part(rank * piece, piece);
        if size == 2 {
            return self.reduce_as_a_pair(chunks, in_data, reduction, collects);
        }
        let others = || (0..size).filter(|&rank| rank != me);
        for round in 0..chunks + 2 {
            if round > 0 {
                self.barrier()?;
            }
            if round >= 2 && collects {
                for rank in others() {
                    in_data(round - 2, rank).copy_from(in_slot(channel.inbox(rank), rank));
                }
            }
            if (1..=chunks).contains(&round) {
                let mine = in_data(round - 1, me);
                let sources = channel.inboxes(me * piece).with(me, mine);
                reduction.apply_and_copy(sources, mine, in_slot(channel.outbox(), me));
            }
            if round < chunks {
                for rank in others() {
                    in_slot(channel.outbox(), rank).copy_from(in_data(round, rank));
                }
            }
        }
        Ok(())
    }

    /// As `reduce`, but a rank leaves its result where it found the other's piece, and its next
    /// piece where it found the other's result. So a line of cache changes cores half as often.
    fn reduce_as_a_pair(
        &mut self,
        chunks: usize,
        in_data: impl Fn(usize, usize) -> Span,
        reduction: Reduction,
        collects: bool,
    ) -> Result<(), Error> {
        let channel = self.channel;
        let (me, other) = (channel.rank, 1 - channel.rank);
        for round in 0..chunks + 2 {
            if round > 0 {
                self.barrier()?;
            }
            let (outbox, inbox) = (channel.outbox(), channel.inbox(other));
            // Before the first chunk and past the last, a piece is empty.
            let piece = |age, rank| in_data(round.checked_sub(age).unwrap_or(chunks), rank);
            if collects {
                piece(2, other).copy_from(outbox);
            }
            outbox.copy_from(piece(0, other));
            let mine = piece(1, me);
            reduction.apply_and_copy(Row::new(inbox, 0, 2).with(me, mine), mine, inbox);
        }
        Ok(())
    }

    fn broadcast(&mut self, parts: &[Span], root: usize) -> Result<(), Error> {
        let channel = self.channel;
        let mut tape = Tape::new(parts.iter().copied());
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

    /// Hands `inputs[r]` to rank r. There `take` makes a part of `output`, from the rank's own part
    /// if it has inputs, and from what lies at an offset in the others' inboxes.
    fn deal(
        &mut self,
        inputs: &[Span],
        output: Span,
        take: impl Fn(Span, Option<Span>, usize),
    ) -> Result<(), Error> {
        let (channel, piece) = (self.channel, self.max_piece());
        for offset in offsets(output.len(), piece) {
            for (rank, input) in inputs.iter().enumerate().filter(|(to, _)| *to != channel.rank) {
                channel.outbox().part(rank * piece, piece).copy_from(input.part(offset, piece));
            }
            self.barrier()?;
            let own = inputs.get(channel.rank).map(|input| input.part(offset, piece));
            take(output.part(offset, piece), own, channel.rank * piece);
        }
        Ok(())
    }
}
