//! The arithmetic of a reduction: element by element, over the ranks in order.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use half::{bf16, f16};

use crate::{DType, ReduceOp, Span};

/// Elements reduced at a time: few enough for the running totals to stay in the first cache.
const BLOCK: usize = 1024;

trait Element: Copy {
    /// The type of the running total. Half-precision types are rounded once, at the end.
    type Total: Copy;
    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
}

macro_rules! element {
    ($($plain:ty),*; $($half:ty),*) => {
        $(impl Element for $plain {
            type Total = Self;
            fn widen(self) -> Self { self }
            fn narrow(total: Self) -> Self { total }
        })*
        $(impl Element for $half {
            type Total = f32;
            fn widen(self) -> f32 { self.to_f32() }
            fn narrow(total: f32) -> Self { Self::from_f32(total) }
        })*
    };
}
element!(u8, i8, i16, i32, i64, f32, f64; f16, bf16);

/// Reduces `source(0)` to `source(ranks - 1)` into `output`, which may be one of them.
pub(crate) fn reduce(
    output: Span,
    ranks: usize,
    source: &dyn Fn(usize) -> Span,
    dtype: DType,
    op: ReduceOp,
) {
    reduce_to_mean_of(ranks, output, ranks, source, dtype, op);
}

/// As `reduce`, where the sources are only some of the `count` that a mean is taken over.
pub(crate) fn reduce_to_mean_of(
    count: usize,
    output: Span,
    ranks: usize,
    source: &dyn Fn(usize) -> Span,
    dtype: DType,
    op: ReduceOp,
) {
    macro_rules! run {
        ($t:ty, $combine:expr) => {
            run!($t, $combine, |total| total)
        };
        ($t:ty, $combine:expr, $finish:expr) => {
            fold::<$t>(output, ranks, source, $combine, $finish)
        };
    }
    macro_rules! integer {
        ($t:ty) => {
            match op {
                ReduceOp::Sum | ReduceOp::Avg => run!($t, <$t>::wrapping_add),
                ReduceOp::Product => run!($t, <$t>::wrapping_mul),
                ReduceOp::Min => run!($t, Ord::min),
                ReduceOp::Max => run!($t, Ord::max),
                ReduceOp::And => run!($t, |a, b| a & b),
                ReduceOp::Or => run!($t, |a, b| a | b),
                ReduceOp::Xor => run!($t, |a, b| a ^ b),
            }
        };
    }
    // A NaN wins a minimum or a maximum, as it does in PyTorch.
    macro_rules! float {
        ($t:ty, $total:ty) => {
            match op {
                ReduceOp::Avg => run!($t, |a, b| a + b, |total| total / count as $total),
                ReduceOp::Product => run!($t, |a, b| a * b),
                ReduceOp::Min => {
                    run!($t, |a: $total, b: $total| if b < a || b.is_nan() { b } else { a })
                }
                ReduceOp::Max => {
                    run!($t, |a: $total, b: $total| if b > a || b.is_nan() { b } else { a })
                }
                _ => run!($t, |a, b| a + b),
            }
        };
    }
    match dtype {
        DType::Bool if op == ReduceOp::Sum => run!(u8, |a, b| a | b),
        DType::U8 | DType::Bool => integer!(u8),
        DType::I8 => integer!(i8),
        DType::I16 => integer!(i16),
        DType::I32 => integer!(i32),
        DType::I64 => integer!(i64),
        DType::F16 => float!(f16, f32),
        DType::BF16 => float!(bf16, f32),
        DType::F32 => float!(f32, f32),
        DType::F64 => float!(f64, f64),
    }
}

#[multiversion::multiversion(targets("x86_64+avx2+f16c", "aarch64+neon"))]
fn fold<T: Element>(
    output: Span,
    ranks: usize,
    source: &dyn Fn(usize) -> Span,
    combine: impl Fn(T::Total, T::Total) -> T::Total,
    finish: impl Fn(T::Total) -> T::Total,
) {
    assert!(ranks > 0);
    let mut totals = [const { MaybeUninit::<T::Total>::uninit() }; BLOCK];
    for offset in (0..output.len()).step_by(BLOCK * size_of::<T>()) {
        let block = output.part(offset, BLOCK * size_of::<T>());
        let totals = &mut totals[..block.len() / size_of::<T>()];
        for rank in 0..ranks {
            let values = source(rank).part(offset, block.len());
            assert_eq!(values.len(), block.len());
            // SAFETY: the span has as many elements as `totals`, and any bits are a valid `T`.
            let value =
                |i: usize| unsafe { values.start().cast::<T>().add(i).read_unaligned() }.widen();
            if rank == 0 {
                totals
                    .iter_mut()
                    .enumerate()
                    .for_each(|(i, total)| *total = MaybeUninit::new(value(i)));
                continue;
            }
            for (i, total) in totals.iter_mut().enumerate() {
                // SAFETY: rank 0 has set every total.
                total.write(combine(unsafe { total.assume_init() }, value(i)));
            }
        }
        for (i, total) in totals.iter().enumerate() {
            // SAFETY: every total is set, and the block has room for each.
            unsafe {
                let value = T::narrow(finish(total.assume_init()));
                block.start().cast::<T>().add(i).write_unaligned(value);
            }
        }
    }
}
