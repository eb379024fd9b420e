//! Collectives between threads that stand for ranks, against plain arithmetic.

mod ranks;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use half::{bf16, f16};
use ranks::{LONG, group, group_with_ends, on_each_of, on_each_rank, span};
use reknit_comm::{
    Communicator, DType, Error, Kind, Operation, ReduceOp, Span, Topology, create_memory,
};

/// Lengths in f32 on either side of each change of algorithm, piece and chunk.
const LENGTHS: [usize; 9] = [0, 1, 512, 513, 8192, 8193, 262_144, 262_145, 1_100_001];
/// Three ranks, in every way that they can lie on nodes.
const THREE: [&str; 5] = ["aaa", "aab", "aba", "abb", "abc"];

/// Values of very different sizes, so that the order of a sum shows in its bits.
fn values(seed: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u32(0..20)) as f32).collect()
}

/// Over the ranks of each node, and then over the nodes in pairs.
fn sum_in_order(nodes: &str, seed: impl Fn(usize) -> usize, len: usize) -> Vec<f32> {
    let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    let on = |node| nodes.match_indices(node).map(|(rank, _)| values(seed(rank), len)).reduce(add);
    let mut sums: Vec<_> = ('a'..='z').filter_map(on).collect();
    while sums.len() > 1 {
        sums = sums.chunks(2).filter_map(|pair| pair.iter().cloned().reduce(add)).collect();
    }
    sums.remove(0)
}

fn sum(data: &mut [f32]) -> Operation {
    Operation::AllReduce { data: span(data), dtype: DType::F32, op: ReduceOp::Sum }
}

#[test]
fn all_reduce_sums_in_a_fixed_order_at_every_length() {
    for nodes in ["a", "aa", "aaa", "aaaa", "aaaaa", "ab", "aabb", "abcab", "abcdefg"] {
        let expected = LENGTHS.map(|len| sum_in_order(nodes, |rank| rank, len));
        on_each_rank(nodes, |rank, comm| {
            for expected in &expected {
                let mut data = values(rank, expected.len());
                comm.run(&sum(&mut data)).unwrap();
                assert!(data == *expected, "{nodes}, {} elements", data.len());
            }
        });
    }
}

#[test]
fn buckets_in_the_background_give_the_bits_of_one_large_sum() {
    for nodes in THREE {
        let expected = sum_in_order(nodes, |rank| rank, 500_000);
        on_each_rank(nodes, |rank, comm| {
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
}

#[test]
fn half_precision_is_rounded_once_on_a_node() {
    // In bf16, 256 + 1 is 256, so adding one rank at a time would lose both ones.
    on_each_rank("aaa", |rank, comm| {
        let mut data = [bf16::from_f32([256.0, 1.0, 1.0][rank])];
        let op =
            Operation::AllReduce { data: span(&mut data), dtype: DType::BF16, op: ReduceOp::Sum };
        comm.run(&op).unwrap();
        assert_eq!(data[0].to_f32(), 258.0);
    });
}

#[test]
fn broadcast_fills_parts_that_straddle_slots() {
    for nodes in THREE {
        on_each_rank(nodes, |rank, comm| {
            let mut parts = LENGTHS.map(|len| values(rank + len, len));
            let spans = parts.iter_mut().map(|part| span(part)).collect();
            comm.run(&Operation::Broadcast { parts: spans, dtype: DType::F32, root: 1 }).unwrap();
            assert!(parts == LENGTHS.map(|len| values(1 + len, len)));
        });
    }
}

#[test]
fn gather_scatter_and_reduce_scatter_put_each_part_in_its_place() {
    for nodes in THREE {
        let dtype = DType::F32;
        on_each_rank(nodes, |rank, comm| {
            for len in [0, 5, 300_001] {
                let mut lists: Vec<_> = (0..3).map(|to| values(rank * 3 + to, len)).collect();
                let spans: Vec<Span> = lists.iter_mut().map(|list| span(list)).collect();
                let mut one = vec![0.0; len];
                let output = span(&mut one);

                let inputs = spans.clone();
                comm.run(&Operation::ReduceScatter { inputs, output, dtype, op: ReduceOp::Sum })
                    .unwrap();
                assert!(one == sum_in_order(nodes, |from| from * 3 + rank, len));

                let inputs = if rank == 2 { spans.clone() } else { Vec::new() };
                comm.run(&Operation::Scatter { inputs, output, dtype, root: 2 }).unwrap();
                assert!(one == values(6 + rank, len));

                comm.run(&Operation::Gather { input: output, outputs: spans, dtype, root: None })
                    .unwrap();
                assert!(lists == [6, 7, 8].map(|seed| values(seed, len)));
            }
        });
    }
}

#[test]
fn a_vote_gives_ballots_of_any_length_in_rank_order() {
    for nodes in THREE {
        for ballots in
            on_each_rank(nodes, |rank, comm| comm.vote(Kind::Vote, &vec![7; rank]).unwrap())
        {
            assert_eq!(ballots, [vec![], vec![7], vec![7, 7]]);
        }
    }
}

#[test]
fn ranks_that_disagree_see_both_sides_and_can_go_on() {
    for nodes in ["aa", "ab"] {
        let errors = on_each_rank(nodes, |rank, comm| {
            let error = comm.run(&sum(&mut vec![0.0; 4 + rank * 100_000])).unwrap_err();
            comm.run(&Operation::Barrier).unwrap();
            error.to_string()
        });
        assert_eq!(
            errors[0],
            "ranks disagree: rank 0 calls all_reduce(4 x float32, SUM), \
         but rank 1 calls all_reduce(100004 x float32, SUM) (call 1 of the group)"
        );
    }
}

#[test]
fn abort_ends_the_wait_for_an_absent_peer_and_all_that_is_queued() {
    for nodes in ["aa", "ab"] {
        let group = group(nodes, LONG);
        let pending = [(); 3].map(|()| group[0].start(Operation::Barrier).unwrap());
        group[0].abort();
        assert!(pending.iter().all(|pending| pending.wait() == Err(Error::Aborted)));
        assert_eq!(group[0].run(&Operation::Barrier), Err(Error::Aborted));
    }
}

#[test]
fn a_rank_that_departs_fails_only_the_collectives_it_missed() {
    let group = group("aa", LONG);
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
    let error =
        |nodes, rank: usize| group(nodes, waited)[rank].run(&Operation::Barrier).unwrap_err();
    assert_eq!(error("aaa", 1), Error::Timeout { missing: vec![0, 2], waited });
    assert_eq!(error("abbc", 0), Error::Timeout { missing: vec![1, 2], waited });
    assert_eq!(error("abc", 1), Error::TimeoutBeyond { rank: 0, waited });
}

#[test]
fn lists_of_the_wrong_shape_are_refused_before_any_peer_is_involved() {
    let (mut input, mut short) = ([0f32; 4], [0f32; 3]);
    let (input, outputs) = (span(&mut input), vec![span(&mut short); 2]);
    let error = group("aa", LONG)[0].run(&Operation::Gather {
        input,
        outputs,
        dtype: DType::F32,
        root: None,
    });
    assert_eq!(
        error.unwrap_err().to_string(),
        "all_gather needs 2 tensors of 4 elements, one for each rank, but got [3, 3]"
    );
}

#[test]
fn a_mean_and_a_gather_to_one_rank_cross_nodes() {
    on_each_rank("abab", |rank, comm| {
        let (mut mine, mut all, dtype) = ([rank as f32], [[9f32]; 4], DType::F32);
        let outputs = all.iter_mut().filter(|_| rank == 3).map(|one| span(one)).collect();
        comm.run(&Operation::Gather { input: span(&mut mine), outputs, dtype, root: Some(3) })
            .unwrap();
        assert_eq!(all.concat(), if rank == 3 { [0.0, 1.0, 2.0, 3.0] } else { [9.0; 4] });
        comm.run(&Operation::AllReduce { data: span(&mut mine), dtype, op: ReduceOp::Avg })
            .unwrap();
        assert_eq!(mine, [1.5]);
    });
}

#[test]
fn large_ballots_cross_nodes() {
    let ballot = |rank: usize| vec![rank as u8; 700_000 + rank];
    for ballots in on_each_rank("aabb", |rank, comm| comm.vote(Kind::Vote, &ballot(rank)).unwrap())
    {
        assert!(ballots == [0, 1, 2, 3].map(ballot));
    }
}

#[test]
fn a_closed_socket_fails_a_collective_only_once_its_rank_is_known_to_have_left() {
    let mut pair = group("ab", Duration::from_millis(10));
    pair.pop();
    assert!(matches!(pair[0].run(&Operation::Barrier), Err(Error::Timeout { .. })));
    let mut pair = group("ab", LONG);
    pair.pop();
    let pending = pair[0].start(Operation::Barrier).unwrap();
    pair[0].depart(1);
    assert_eq!(pending.wait(), Err(Error::Departed { rank: 1 }));
}

#[test]
fn a_mean_in_half_precision_does_not_overflow_across_nodes() {
    on_each_rank("aaab", |_, comm| {
        let mut data = [f16::from_f32(40_000.0)];
        comm.run(&Operation::AllReduce {
            data: span(&mut data),
            dtype: DType::F16,
            op: ReduceOp::Avg,
        })
        .unwrap();
        assert_eq!(data[0].to_f32(), 40_000.0);
    });
}

#[test]
fn all_to_all_takes_parts_of_any_sizes() {
    let part = |from: usize, to: usize| values(from * 8 + to, LENGTHS[(from * 5 + to * 2) % 9]);
    for nodes in THREE.into_iter().chain(["a", "abab", "abcab"]) {
        on_each_rank(nodes, |rank, comm| {
            let mut sent: Vec<_> = (0..nodes.len()).map(|to| part(rank, to)).collect();
            let expected: Vec<_> = (0..nodes.len()).map(|from| part(from, rank)).collect();
            let mut got: Vec<_> = expected.iter().map(|part| vec![0f32; part.len()]).collect();
            let spans = |parts: &mut [Vec<f32>]| parts.iter_mut().map(|part| span(part)).collect();
            let (inputs, outputs) = (spans(&mut sent), spans(&mut got));
            comm.run(&Operation::AllToAll { inputs, outputs, dtype: DType::F32 }).unwrap();
            assert!(got == expected, "{nodes}");
        });
    }
}

#[test]
fn an_all_to_all_whose_sizes_do_not_fit_names_the_pair() {
    for nodes in ["aa", "ab"] {
        let errors = on_each_rank(nodes, |rank, comm| {
            let mut data = [0f32; 3];
            let (one, other) = (span(&mut data[..1]), span(&mut data[..1 + rank]));
            let (inputs, outputs) = (vec![one, one], vec![other, one]);
            comm.run(&Operation::AllToAll { inputs, outputs, dtype: DType::F32 }).unwrap_err()
        });
        for error in errors {
            assert!(
                error.to_string().ends_with("rank 0 sends 1 x float32 to rank 1, which expects 2")
            );
        }
    }
}

#[test]
fn a_rank_that_has_skipped_a_call_is_found_out_by_its_number() {
    for nodes in ["aa", "ab"] {
        let errors = on_each_rank(nodes, |rank, comm| {
            if rank == 1 {
                comm.run(&Operation::Broadcast { parts: vec![], dtype: DType::U8, root: 2 })
                    .unwrap_err();
            }
            comm.run(&Operation::Barrier).unwrap_err().to_string()
        });
        assert!(errors[0].ends_with("(their calls 1 and 2 of the group)"), "{errors:?}");
    }
}

#[test]
fn vector_kernels_give_the_bits_of_plain_arithmetic_in_half_precision() {
    fn check<T: Copy + Sync + PartialEq>(dtype: DType, narrow: fn(f32) -> T, widen: fn(T) -> f32) {
        let of = |rank: usize| -> Vec<T> {
            values(rank, 40_037).iter().map(|v| narrow(v / 64.0)).collect()
        };
        let inputs = [0, 1, 2].map(of);
        type Way = fn([f32; 3]) -> f32;
        let ways: [(_, Way); 3] = [
            (ReduceOp::Sum, |[a, b, c]| a + b + c),
            (ReduceOp::Avg, |[a, b, c]| (a + b + c) / 3.0),
            (ReduceOp::Max, |[a, b, c]| a.max(b).max(c)),
        ];
        on_each_rank("aaa", |rank, comm| {
            for (op, way) in ways {
                let mut data = inputs[rank].clone();
                comm.run(&Operation::AllReduce { data: span(&mut data), dtype, op }).unwrap();
                let expected = |at: usize| narrow(way(inputs.each_ref().map(|it| widen(it[at]))));
                assert!(data.iter().enumerate().all(|(at, got)| *got == expected(at)), "{op:?}");
            }
        });
    }
    check(DType::F16, f16::from_f32, f16::to_f32);
    check(DType::BF16, bf16::from_f32, bf16::to_f32);
}

#[test]
fn a_transfer_fills_parts_of_any_lengths() {
    for nodes in ["aa", "ab"] {
        on_each_rank(nodes, |rank, comm| {
            let mut parts = LENGTHS.map(|len| values(rank + len, len));
            let spans = parts.iter_mut().map(|part| span(part)).collect();
            comm.run(&Operation::Transfer { parts: spans, root: 1 }).unwrap();
            assert!(parts == LENGTHS.map(|len| values(1 + len, len)));
        });
    }
}

#[test]
fn a_transfer_in_which_one_bit_has_changed_fails() {
    let [(donor, near), (far, joiner)] = [(); 2].map(|()| UnixStream::pair().unwrap());
    let open = |rank, socket: UnixStream| {
        let (memory, topology) = (create_memory(1).unwrap(), Topology::new(rank, b"ab"));
        Communicator::open(
            memory,
            topology,
            vec![socket.into()],
            Box::new(|_| Err(Error::Aborted)),
            LONG,
        )
        .unwrap()
    };
    let transfer = |comm: Communicator| {
        comm.run(&Operation::Transfer { parts: vec![span(&mut values(0, 100_000))], root: 0 })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &far, &mut &near));
        scope.spawn(|| {
            std::io::copy(&mut (&near).take(200_000), &mut &far)?;
            let mut byte = [0];
            (&near).read_exact(&mut byte)?;
            (&far).write_all(&[byte[0] ^ 1])?;
            std::io::copy(&mut &near, &mut &far)
        });
        scope.spawn(|| transfer(open(0, donor)));
        assert_eq!(transfer(open(1, joiner)), Err(Error::Corrupt));
    });
}

#[test]
fn votes_and_small_collectives_need_only_the_sockets_of_a_tree() {
    let (nodes, dtype) = ("abcdefghijkka", DType::F32);
    let ((group, ends), size) = (group_with_ends(nodes, LONG), nodes.len());
    on_each_of(&group, |rank, comm| {
        let lists =
            |seed: &dyn Fn(usize) -> usize| Vec::from_iter((0..size).map(|at| values(seed(at), 3)));
        let (mut mine, mut all, mut one) =
            (lists(&|to| rank * size + to), lists(&|_| 0), vec![0.0; 3]);
        let spans = |lists: &mut [Vec<f32>]| Vec::from_iter(lists.iter_mut().map(|it| span(it)));
        let (inputs, outputs, output) = (spans(&mut mine), spans(&mut all), span(&mut one));
        let run = |operation| comm.run(&operation).unwrap();

        run(Operation::AllToAll { inputs: inputs.clone(), outputs: outputs.clone(), dtype });
        assert_eq!(all, lists(&|from| from * size + rank));
        run(Operation::ReduceScatter { inputs: inputs.clone(), output, dtype, op: ReduceOp::Sum });
        assert_eq!(one, sum_in_order(nodes, |from| from * size + rank, 3));
        let inputs = if rank == 5 { inputs } else { Vec::new() };
        run(Operation::Scatter { inputs, output, dtype, root: 5 });
        run(Operation::Gather { input: output, outputs, dtype, root: None });
        assert_eq!(all, lists(&|to| 5 * size + to));
        run(Operation::Broadcast { parts: vec![output], dtype, root: 11 });
        assert_eq!(one, values(5 * size + 11, 3));
        let add = |parts: &[Vec<u8>]| Some(vec![parts.iter().map(|part| part[0]).sum()]);
        assert_eq!(comm.count(Kind::Vote, &[rank as u8], &add), Ok(vec![78]));
    });
    assert_eq!(ends.lock().unwrap().len(), 2 * 10);
}

#[test]
fn a_small_mean_has_the_bits_of_a_large_one() {
    on_each_rank("abcdde", |rank, comm| {
        let mut large: Vec<_> = values(rank, 40_000).into_iter().map(bf16::from_f32).collect();
        let mut small = large[..500].to_vec();
        for data in [span(&mut large), span(&mut small)] {
            comm.run(&Operation::AllReduce { data, dtype: DType::BF16, op: ReduceOp::Avg })
                .unwrap();
        }
        assert_eq!(small, large[..500]);
    });
}

#[test]
fn a_departure_reaches_the_nodes_that_have_no_socket_to_it() {
    for (nodes, gone) in [("abcdefg", 3), ("abcdefg", 4), ("abcdeef", 5)] {
        let mut group = group(nodes, LONG);
        drop(group.remove(gone));
        let results = on_each_of(&group, |_, comm| {
            comm.depart(gone);
            comm.run(&Operation::Barrier)
        });
        assert_eq!(results, vec![Err(Error::Departed { rank: gone }); 6]);
    }
}
