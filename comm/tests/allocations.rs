//! A collective allocates nothing once its group has met.

#![allow(unsafe_code)]

mod ranks;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ranks::{on_each_rank, span};
use reknit_comm::{DType, Operation, ReduceOp};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: all memory is the system allocator's.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static COUNTING: Counting = Counting;

#[test]
fn an_all_reduce_a_broadcast_and_a_barrier_allocate_nothing() {
    for nodes in ["aa", "aaa", "aabb", "abc"] {
        on_each_rank(nodes, |_, comm| {
            // The first large one opens the sockets that the tree lacks.
            let data = &mut vec![1f32; 100_000];
            comm.run(&Operation::AllReduce {
                data: span(data),
                dtype: DType::F32,
                op: ReduceOp::Sum,
            })
            .unwrap();
            for len in [1, 100_000, 1_500_000] {
                let (mut values, dtype) = (vec![1f32; len], DType::F32);
                let data = span(&mut values);
                let operations = [
                    Operation::AllReduce { data, dtype, op: ReduceOp::Sum },
                    Operation::Broadcast { parts: vec![data], dtype, root: 1 },
                    Operation::Barrier,
                ];
                for operation in operations {
                    let before = ALLOCATIONS.get();
                    comm.run(&operation).unwrap();
                    assert_eq!(
                        (before > 0, ALLOCATIONS.get()),
                        (true, before),
                        "{nodes}: {operation:?}"
                    );
                }
            }
        });
    }
}
