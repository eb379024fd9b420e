//! The arithmetic of a reduction: element by element, over the sources in order.

#![allow(unsafe_code)]

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::span::Row;
use crate::{DType, ReduceOp, Span};

/// Elements reduced at a time: few enough for the running totals to stay in vector registers.
const LANES: usize = 64;

trait Element: Copy {
    /// The type of the running total. Half-precision types are rounded once, at the end.
    type Total: Copy;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Total; N];
    fn narrow<const N: usize>(totals: [Self::Total; N]) -> [Self; N];
}

macro_rules! plain {
    ($($plain:ty),*) => {$(
        impl Element for $plain {
            type Total = Self;
            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [Self; N] { values }
            #[inline(always)]
            fn narrow<const N: usize>(totals: [Self; N]) -> [Self; N] { totals }
        }
    )*};
}
plain!(u8, i8, i16, i32, i64, f32, f64);

impl Element for f16 {
    type Total = f32;

    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        let mut totals = [0.0; N];
        values.convert_to_f32_slice(&mut totals);
        totals
    }

    #[inline(always)]
    fn narrow<const N: usize>(totals: [f32; N]) -> [Self; N] {
        let mut values = [Self::ZERO; N];
        values.convert_from_f32_slice(&totals);
        values
    }
}

/// The library's own conversions branch, and so are not vectorised.
impl Element for bf16 {
    type Total = f32;

    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        let mut totals = [0.0; N];
        for (total, value) in totals.iter_mut().zip(&values) {
            *total = f32::from_bits(u32::from(value.to_bits()) << 16);
        }
        totals
    }

    #[inline(always)]
    fn narrow<const N: usize>(totals: [f32; N]) -> [Self; N] {
        const QUIET: u32 = 0x40_0000;
        let mut values = [Self::ZERO; N];
        for (value, total) in values.iter_mut().zip(&totals) {
            let bits = total.to_bits();
            let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if total.is_nan() { bits | QUIET } else { nearest_even };
            *value = Self::from_bits((bits >> 16) as u16);
        }
        values
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    /// What a mean divides by. The sources may be only some of that many.
    pub(crate) count: usize,
}

impl Reduction {
    /// Reduces `sources` into `output`, which may be one of them.
    pub(crate) fn apply(self, sources: Row, output: Span) {
        reduce(self, &Work { sources, output, copy: None });
    }

    /// As `apply`, and writes the result to `copy` in the same pass.
    pub(crate) fn apply_and_copy(self, sources: Row, output: Span, copy: Span) {
        reduce(self, &Work { sources, output, copy: Some(copy) });
    }
}

struct Work {
    sources: Row,
    output: Span,
    copy: Option<Span>,
}

fn reduce(Reduction { dtype, op, count }: Reduction, work: &Work) {
    macro_rules! run {
        ($t:ty, $combine:expr) => {
            run!($t, $combine, |total| total)
        };
        ($t:ty, $combine:expr, $finish:expr) => {
            fold::<$t>(work, $combine, $finish)
        };
    }
    macro_rules! integer {
        ($t:ty) => {
            match op {
                ReduceOp::Sum => run!($t, <$t>::wrapping_add),
                // As in NCCL, the quotient is rounded towards zero.
                ReduceOp::Avg => {
                    run!($t, <$t>::wrapping_add, |total: $t| (total as i64 / count as i64) as $t)
                }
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

#[multiversion::multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+f16c",
    "x86_64+avx2+f16c",
    "aarch64+neon"
))]
fn fold<T: Element>(
    &Work { sources, output, copy }: &Work,
    combine: impl Fn(T::Total, T::Total) -> T::Total,
    finish: impl Fn(T::Total) -> T::Total,
) {
    let len = output.len();
    assert!(sources.has_spans_of(len) && copy.is_none_or(|copy| copy.len() >= len));
    let work = Work { sources, output, copy };
    let (size, block) = (size_of::<T>(), size_of::<[T; LANES]>());
    let blocks = len / block;
    for at in 0..blocks {
        // SAFETY: the block ends within `len`, which every span was seen to have.
        unsafe { fold_at::<T, LANES>(at * block, &work, &combine, &finish) }
    }
    for at in blocks * LANES..len / size {
        // SAFETY: the same, for one element.
        unsafe { fold_at::<T, 1>(at * size, &work, &combine, &finish) }
    }
}

/// # Safety
///
/// There is a source, and every span has `N` elements from `offset` on.
#[inline(always)]
unsafe fn fold_at<T: Element, const N: usize>(
    offset: usize,
    Work { sources, output, copy }: &Work,
    combine: &impl Fn(T::Total, T::Total) -> T::Total,
    finish: &impl Fn(T::Total) -> T::Total,
) {
    let place = |start: *mut u8| start.wrapping_add(offset).cast::<[T; N]>();
    // SAFETY: the caller vouches for the places, and any bits are a valid `T`.
    unsafe {
        let mut totals = T::widen(place(sources.start(0)).read_unaligned());
        for source in 1..sources.count {
            let values = T::widen(place(sources.start(source)).read_unaligned());
            for lane in 0..N {
                totals[lane] = combine(totals[lane], values[lane]);
            }
        }
        for total in &mut totals {
            *total = finish(*total);
        }
        let values = T::narrow(totals);
        place(output.start()).write_unaligned(values);
        if let Some(copy) = copy {
            place(copy.start()).write_unaligned(values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bfloat16_is_rounded_as_the_library_rounds_it() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let total = f32::from_bits(high << 16 | low);
                assert_eq!(bf16::narrow([total])[0].to_bits(), bf16::from_f32(total).to_bits());
            }
        }
    }
}
