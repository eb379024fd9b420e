//! The values that ranks put in, chosen so that every result is exact in any type and any order.

use half::{bf16, f16};
use reknit_comm::{DType, ReduceOp};

/// After this many elements the values repeat. It is a prime, so a misplaced chunk shows.
const PERIOD: usize = 4099;
/// A product has so many factors of 2 at most, which fits a signed byte.
const FACTORS: usize = 6;

#[derive(Clone, Copy)]
pub struct Pattern {
    pub dtype: DType,
    pub op: ReduceOp,
    pub ranks: usize,
}

/// One period of elements, as bytes.
pub struct Tile {
    bytes: Vec<u8>,
    element: usize,
}

impl Pattern {
    pub fn of(self, rank: usize) -> Tile {
        self.tile(|at| self.value(rank, at))
    }

    pub fn reduced(self) -> Tile {
        self.tile(|at| {
            let values = (0..self.ranks).map(|rank| self.value(rank, at));
            match self.op {
                ReduceOp::Product => values.product(),
                ReduceOp::Min => values.min().unwrap_or_default(),
                ReduceOp::Max => values.max().unwrap_or_default(),
                _ => values.sum(),
            }
        })
    }

    fn value(self, rank: usize, at: usize) -> u32 {
        let noise = fastrand::Rng::with_seed((rank * PERIOD + at) as u64).u32(..);
        let largest: u32 = match self.dtype {
            DType::U8 | DType::I8 | DType::Bool => 127,
            DType::BF16 => 256,
            DType::F16 | DType::I16 => 2048,
            _ => 1 << 24,
        };
        // Where ranks are many, they take turns at adding anything.
        let is_among = |most: usize| (rank + at) % self.ranks < most;
        match self.op {
            ReduceOp::Product => 1 + u32::from(is_among(FACTORS)) * (noise % 2),
            ReduceOp::Min | ReduceOp::Max => noise % largest,
            _ => {
                let adders = self.ranks.min(32);
                u32::from(is_among(adders)) * (1 + noise % (largest / adders as u32))
            }
        }
    }

    fn tile(self, value: impl Fn(usize) -> u32) -> Tile {
        let mut bytes = Vec::with_capacity(PERIOD * self.dtype.size());
        for value in (0..PERIOD).map(value) {
            match self.dtype {
                DType::U8 | DType::I8 | DType::Bool => bytes.push(value as u8),
                DType::I16 => bytes.extend((value as i16).to_ne_bytes()),
                DType::I32 => bytes.extend(value.to_ne_bytes()),
                DType::I64 => bytes.extend(u64::from(value).to_ne_bytes()),
                DType::F16 => bytes.extend(f16::from_f32(value as f32).to_ne_bytes()),
                DType::BF16 => bytes.extend(bf16::from_f32(value as f32).to_ne_bytes()),
                DType::F32 => bytes.extend((value as f32).to_ne_bytes()),
                DType::F64 => bytes.extend(f64::from(value).to_ne_bytes()),
            }
        }
        Tile { bytes, element: self.dtype.size() }
    }
}

impl Tile {
    pub fn fill(&self, buffer: &mut [u8]) {
        for part in buffer.chunks_mut(self.bytes.len()) {
            part.copy_from_slice(&self.bytes[..part.len()]);
        }
    }

    /// How many elements of `got` differ from what `fill` would have put from byte `offset` on.
    pub fn count_wrong(&self, got: &[u8], offset: usize) -> u64 {
        let mut expected = self.bytes.clone();
        expected.rotate_left(offset % self.bytes.len());
        let differing = got.chunks(expected.len()).filter(|part| !expected.starts_with(part));
        let pairs =
            differing.flat_map(|part| part.chunks(self.element).zip(expected.chunks(self.element)));
        pairs.filter(|(got, expected)| got != expected).count() as u64
    }
}
