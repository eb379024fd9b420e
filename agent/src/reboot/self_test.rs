//! The short test that a node passes before it takes seats again: memory, shared memory, threads
//! and arithmetic, through a real all-reduce whose result is known.

#![allow(unsafe_code)]

use std::time::Duration;

use reknit_comm::{Communicator, DType, Operation, ReduceOp, Span, Topology, create_memory};

const RANKS: usize = 2;
const ELEMENTS: usize = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run() -> Result<(), String> {
    let result =
        tokio::task::spawn_blocking(all_reduce).await.map_err(|error| error.to_string()).flatten();
    result.map_err(|problem| {
        format!("this node has failed its self-test, and takes no seats: {problem}")
    })
}

/// Whole numbers that f32 adds exactly.
fn value(rank: usize, at: usize) -> f32 {
    ((at * 2_654_435_761 + rank * 40_503) % (1 << 22)) as f32
}

fn all_reduce() -> Result<(), String> {
    let memory = create_memory(RANKS).map_err(|error| format!("no shared memory: {error}"))?;
    let one = |rank: usize| {
        let opened =
            Communicator::open(&memory, Topology::new(rank, &[(); RANKS]), Vec::new(), TIMEOUT);
        let mut values: Vec<f32> = (0..ELEMENTS).map(|at| value(rank, at)).collect();
        // SAFETY: `values` outlives the collective, which runs to its end on this thread.
        let data = unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(&values[..])) };
        let sum = Operation::AllReduce { data, dtype: DType::F32, op: ReduceOp::Sum };
        opened.map_err(|error| error.to_string())?.run(&sum).map_err(|error| error.to_string())?;
        let is_wrong =
            |&at: &usize| values[at] != (0..RANKS).map(|rank| value(rank, at)).sum::<f32>();
        (0..ELEMENTS)
            .find(is_wrong)
            .map_or(Ok(()), |at| Err(format!("a sum is wrong at element {at}")))
    };
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new().spawn_scoped(scope, || one(1));
        let other = other.map_err(|error| format!("no thread: {error}"))?;
        one(0).and(other.join().unwrap_or_else(|_| Err("a thread has crashed".into())))
    })
}
