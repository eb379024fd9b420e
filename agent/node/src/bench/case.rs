//! One collective at one size on one rank: its buffers, its time, and the check of its result.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use memmap2::MmapMut;
use reknit_comm::{Communicator, Error, Kind, Message, Operation, Post, Span};
use reknit_config::{Series, Test};
use serde::{Deserialize, Serialize};

use super::pattern::{Pattern, Tile};

/// One line of the results.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Row {
    pub test: Test,
    /// The bytes of the larger buffer, and the elements that one rank sends to one other.
    pub size: u64,
    pub count: u64,
    /// The slowest rank's mean for a call.
    pub seconds: f64,
    /// Elements, over all ranks. None if they were not checked.
    pub wrong: Option<u64>,
}

pub struct Rank {
    pub rank: usize,
    pub pattern: Pattern,
    pub communicator: Communicator,
    /// Only for a series with sends and receives.
    pub post: Option<Post>,
}

struct Case<'a> {
    on: &'a Rank,
    test: Test,
    root: usize,
    /// In bytes: what one rank has for one other.
    part: usize,
    input: MmapMut,
    output: MmapMut,
}

/// Whether a size is that of one part for each rank.
fn is_cut(test: Test) -> bool {
    use Test::*;
    matches!(test, AllGather | ReduceScatter | AllToAll | Gather | Scatter)
}

impl Rank {
    pub fn measure(&self, series: &Series, test: Test, bytes: u64) -> Result<Row, Error> {
        let (element, parts) =
            (self.pattern.dtype.size(), if is_cut(test) { self.pattern.ranks } else { 1 });
        let count = bytes as usize / parts / element;
        let size = count * element * parts;
        let buffer = || {
            MmapMut::map_anon(size)
                .map_err(|error| Error::Invalid(format!("no memory for {size} bytes: {error}")))
        };
        let (root, part) = (series.root as usize, count * element);
        let mut case = Case { on: self, test, root, part, input: buffer()?, output: buffer()? };
        self.pattern.of(self.rank).fill(&mut case.input);
        case.repeat(1)?;
        let wrong = if series.checks { case.count_wrong() } else { 0 };
        case.repeat(series.warm_ups)?;
        self.communicator.run(&Operation::Barrier)?;
        let time = case.repeat(series.iterations)?.as_nanos() as u64;

        let ballot = [time, wrong].map(u64::to_le_bytes).concat();
        let ballots = self.communicator.vote(Kind::Exchange, &ballot)?;
        let column = |at| {
            ballots
                .iter()
                .filter_map(move |b| b.as_chunks().0.get(at).copied().map(u64::from_le_bytes))
        };
        let seconds =
            column(0).max().unwrap_or(0) as f64 / 1e9 / f64::from(series.iterations.max(1));
        let wrong = series.checks.then(|| column(1).fold(0, u64::saturating_add));
        Ok(Row { test, size: size as u64, count: count as u64, seconds, wrong })
    }

    pub fn abort(&self) {
        self.communicator.abort();
        self.post.iter().for_each(Post::abort);
    }
}

impl Case<'_> {
    fn repeat(&mut self, times: u32) -> Result<Duration, Error> {
        // SAFETY: the buffers outlive every call, since each is waited for here.
        let [input, output] = [&mut self.input, &mut self.output]
            .map(|buffer| unsafe { Span::new(buffer.as_mut_ptr(), buffer.len()) });
        let (operation, began) = (self.operation(input, output), Instant::now());
        for _ in 0..times {
            match &self.on.post {
                Some(post) if self.test == Test::SendRecv => self.pass_on(post, input, output)?,
                _ => self.on.communicator.run(&operation)?,
            }
        }
        Ok(began.elapsed())
    }

    /// Those with one buffer work in place, as `torch.distributed` has them.
    fn operation(&self, input: Span, output: Span) -> Operation {
        let (Pattern { dtype, op, ranks }, root) = (self.on.pattern, self.root);
        let cut = |whole: Span, wanted: bool| -> Vec<Span> {
            (0..ranks)
                .filter(|_| wanted)
                .map(|rank| whole.part(rank * self.part, self.part))
                .collect()
        };
        let (one_in, one_out, is_root) =
            (input.part(0, self.part), output.part(0, self.part), self.on.rank == root);
        match self.test {
            Test::AllReduce => Operation::AllReduce { data: input, dtype, op },
            Test::Reduce => Operation::Reduce { data: input, dtype, op, root },
            Test::Broadcast => Operation::Broadcast { parts: vec![input], dtype, root },
            Test::AllGather => {
                Operation::Gather { input: one_in, outputs: cut(output, true), dtype, root: None }
            }
            Test::Gather => Operation::Gather {
                input: one_in,
                outputs: cut(output, is_root),
                dtype,
                root: Some(root),
            },
            Test::Scatter => {
                Operation::Scatter { inputs: cut(input, is_root), output: one_out, dtype, root }
            }
            Test::ReduceScatter => {
                Operation::ReduceScatter { inputs: cut(input, true), output: one_out, dtype, op }
            }
            Test::AllToAll => {
                Operation::AllToAll { inputs: cut(input, true), outputs: cut(output, true), dtype }
            }
            Test::SendRecv | Test::Barrier => Operation::Barrier,
        }
    }

    /// Each rank sends to the next, in a ring.
    fn pass_on(&self, post: &Post, input: Span, output: Span) -> Result<(), Error> {
        let (Pattern { dtype, ranks, .. }, rank) = (self.on.pattern, self.on.rank);
        let message = |data, peer: usize| Message { data, dtype, tag: 0, peer: Some(peer % ranks) };
        let started =
            [post.receive(message(output, rank + ranks - 1)), post.send(message(input, rank + 1))];
        let [received, sent] = started.map(|pending| pending?.wait());
        received.and(sent)
    }

    fn count_wrong(&self) -> u64 {
        let (pattern, rank, root) = (self.on.pattern, self.on.rank, self.root);
        let part = |at: usize, tile: Tile, offset| {
            tile.count_wrong(&self.output[at * self.part..][..self.part], offset)
        };
        let from_each =
            |offset| (0..pattern.ranks).map(|from| part(from, pattern.of(from), offset)).sum();
        match self.test {
            Test::Barrier => 0,
            Test::Reduce | Test::Gather if rank != root => 0,
            Test::AllReduce | Test::Reduce => pattern.reduced().count_wrong(&self.input, 0),
            Test::Broadcast => pattern.of(root).count_wrong(&self.input, 0),
            Test::AllGather | Test::Gather => from_each(0),
            Test::AllToAll => from_each(rank * self.part),
            Test::Scatter => part(0, pattern.of(root), rank * self.part),
            Test::ReduceScatter => part(0, pattern.reduced(), rank * self.part),
            Test::SendRecv => part(0, pattern.of((rank + pattern.ranks - 1) % pattern.ranks), 0),
        }
    }
}
