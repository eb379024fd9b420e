//! Collectives between threads that stand for ranks, against plain arithmetic.

#![allow(unsafe_code)]

use std::time::Duration;

use half::bf16;
use reknit_comm::{Communicator, DType, Error, Kind, Operation, ReduceOp, Span, create_memory};

const LONG: Duration = Duration::from_secs(60);
/// Lengths in f32 on either side of each change of algorithm, piece and chunk.
const LENGTHS: [usize; 9] = [0, 1, 17, 8192, 8193, 100_003, 262_144, 262_145, 700_001];

fn span<T>(values: &mut [T]) -> Span {
    // SAFETY: each test keeps its vectors until its collectives are done.
    unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(values)) }
}

fn group(size: usize, timeout: Duration) -> Vec<Communicator> {
    let memory = create_memory(size).unwrap();
    (0..size).map(|rank| Communicator::open(&memory, rank, size, timeout).unwrap()).collect()
}

fn on_each_rank<T: Send>(size: usize, work: impl Fn(usize, &Communicator) -> T + Sync) -> Vec<T> {
    let (group, work) = (group(size, LONG), &work);
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            group.iter().enumerate().map(|(rank, c)| scope.spawn(move || work(rank, c))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Values of very different sizes, so that the order of a sum shows in its bits.
fn values(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u32(0..20)) as f32).collect()
}

fn sum_in_order(seeds: impl Iterator<Item = usize>, len: usize) -> Vec<f32> {
    let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    seeds.map(|seed| values(seed, len)).reduce(add).unwrap()
}

fn sum(data: &mut [f32]) -> Operation {
    Operation::AllReduce { data: span(data), dtype: DType::F32, op: ReduceOp::Sum }
}

#[test]
fn all_reduce_sums_in_rank_order_at_every_length() {
    for size in 1..=5 {
        let expected = LENGTHS.map(|len| sum_in_order(0..size, len));
        on_each_rank(size, |rank, comm| {
            for expected in &expected {
                let mut data = values(rank, expected.len());
                comm.run(&sum(&mut data)).unwrap();
                assert!(data == *expected, "{size} ranks, {} elements", data.len());
            }
        });
    }
}

#[test]
fn buckets_in_the_background_give_the_bits_of_one_large_sum() {
    let expected = sum_in_order(0..3, 500_000);
    on_each_rank(3, |rank, comm| {
        let mut data = values(rank, expected.len());
        let mut cuts = fastrand::Rng::with_seed(1);
        let (mut rest, mut pending) = (&mut data[..], Vec::new());
        while !rest.is_empty() {
            let bucket = rest.split_off_mut(..cuts.usize(1..40_000).min(rest.len())).unwrap();
            pending.push(comm.start(sum(bucket)).unwrap());
        }
        comm.run(&Operation::Barrier).unwrap();
        pending.iter().for_each(|pending| pending.wait().unwrap());
        assert!(data == expected);
    });
}

#[test]
fn half_precision_is_rounded_once() {
    // In bf16, 256 + 1 is 256, so adding one rank at a time would lose both ones.
    on_each_rank(3, |rank, comm| {
        let mut data = [bf16::from_f32([256.0, 1.0, 1.0][rank])];
        let op =
            Operation::AllReduce { data: span(&mut data), dtype: DType::BF16, op: ReduceOp::Sum };
        comm.run(&op).unwrap();
        assert_eq!(data[0].to_f32(), 258.0);
    });
}

#[test]
fn broadcast_fills_parts_that_straddle_slots() {
    on_each_rank(3, |rank, comm| {
        let mut parts = LENGTHS.map(|len| values(rank + len, len));
        let spans = parts.iter_mut().map(|part| span(part)).collect();
        comm.run(&Operation::Broadcast { parts: spans, dtype: DType::F32, root: 1 }).unwrap();
        assert!(parts == LENGTHS.map(|len| values(1 + len, len)));
    });
}

#[test]
fn gather_scatter_and_reduce_scatter_put_each_part_in_its_place() {
    let dtype = DType::F32;
    on_each_rank(3, |rank, comm| {
        for len in [0, 5, 300_001] {
            let mut lists: Vec<_> = (0..3).map(|to| values(rank * 3 + to, len)).collect();
            let spans: Vec<Span> = lists.iter_mut().map(|list| span(list)).collect();
            let mut one = vec![0.0; len];
            let output = span(&mut one);

            let inputs = spans.clone();
            comm.run(&Operation::ReduceScatter { inputs, output, dtype, op: ReduceOp::Sum })
                .unwrap();
            assert!(one == sum_in_order((0..3).map(|from| from * 3 + rank), len));

            let inputs = if rank == 2 { spans.clone() } else { Vec::new() };
            comm.run(&Operation::Scatter { inputs, output, dtype, root: 2 }).unwrap();
            assert!(one == values(6 + rank, len));

            comm.run(&Operation::Gather { input: output, outputs: spans, dtype, root: None })
                .unwrap();
            assert!(lists == [6, 7, 8].map(|seed| values(seed, len)));
        }
    });
}

#[test]
fn a_vote_gives_ballots_of_any_length_in_rank_order() {
    for ballots in on_each_rank(3, |rank, comm| comm.vote(Kind::Vote, &vec![7; rank]).unwrap()) {
        assert_eq!(ballots, [vec![], vec![7], vec![7, 7]]);
    }
}

#[test]
fn ranks_that_disagree_see_both_sides_and_can_go_on() {
    let errors = on_each_rank(2, |rank, comm| {
        let error = comm.run(&sum(&mut vec![0.0; 4 + rank * 100_000])).unwrap_err();
        comm.run(&Operation::Barrier).unwrap();
        error.to_string()
    });
    assert_eq!(
        errors[0],
        "ranks disagree: rank 0 calls all_reduce(4 x float32, SUM), \
         but rank 1 calls all_reduce(100004 x float32, SUM)"
    );
}

#[test]
fn abort_ends_the_wait_for_an_absent_peer_and_all_that_is_queued() {
    let group = group(2, LONG);
    let pending = [(); 3].map(|()| group[0].start(Operation::Barrier).unwrap());
    group[0].abort();
    assert!(pending.iter().all(|pending| pending.wait() == Err(Error::Aborted)));
    assert_eq!(group[0].run(&Operation::Barrier), Err(Error::Aborted));
}

#[test]
fn a_rank_that_departs_fails_only_the_collectives_it_missed() {
    let group = group(2, LONG);
    let last = group[1].start(Operation::Barrier).unwrap();
    group[0].run(&Operation::Barrier).unwrap();
    last.wait().unwrap();
    let pending = group[0].start(Operation::Barrier).unwrap();
    group[0].depart(1);
    assert_eq!(pending.wait(), Err(Error::Departed { rank: 1 }));
}

#[test]
fn a_time_out_names_the_missing_ranks() {
    let waited = Duration::from_millis(10);
    let error = group(3, waited)[1].run(&Operation::Barrier).unwrap_err();
    assert_eq!(error, Error::Timeout { missing: vec![0, 2], waited });
}

#[test]
fn lists_of_the_wrong_shape_are_refused_before_any_peer_is_involved() {
    let (mut input, mut short) = ([0f32; 4], [0f32; 3]);
    let (input, outputs) = (span(&mut input), vec![span(&mut short); 2]);
    let error =
        group(2, LONG)[0].run(&Operation::Gather { input, outputs, dtype: DType::F32, root: None });
    assert_eq!(
        error.unwrap_err().to_string(),
        "all_gather needs 2 tensors of 4 elements, one for each rank, but got [3, 3]"
    );
}
