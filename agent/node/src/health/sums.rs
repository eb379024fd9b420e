//! The tests of the node check: memory, shared memory, threads, arithmetic and the way to another
//! node, through one checked all-reduce of the benchmark.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Duration;

use reknit_base::runtime::within;
use reknit_comm::{DType, ReduceOp};
use reknit_config::{Series, Test};

use crate::bench::{Bench, Row, Wire};

const BYTES: u64 = 4 << 20;

pub async fn alone(timeout: Duration) -> Result<(), String> {
    all_reduce(vec![2], 0, BTreeMap::new(), timeout).await
}

/// The other rank is at the far end of `socket`.
pub async fn with_peer(rank: usize, socket: OwnedFd, timeout: Duration) -> Result<(), String> {
    all_reduce(vec![1, 1], rank, [(Wire::new(0, 1, false), socket)].into(), timeout).await
}

async fn all_reduce(
    nodes: Vec<u32>,
    node: usize,
    away: BTreeMap<Wire, OwnedFd>,
    timeout: Duration,
) -> Result<(), String> {
    let series = Series {
        tests: vec![Test::AllReduce],
        sizes: vec![BYTES],
        dtype: DType::F32.name().into(),
        op: ReduceOp::Sum.name().into(),
        root: 0,
        iterations: 0,
        warm_ups: 0,
        checks: true,
    };
    let (bench, mut wrong) = (Bench { series, nodes, node, timeout: Duration::MAX }, None);
    let late =
        || Err(format!("an all-reduce has not ended within {}", reknit_protocol::Span(timeout)));
    within(timeout, bench.run(away, &mut async |row: Row| wrong = row.wrong))
        .await
        .unwrap_or_else(late)?;
    match wrong {
        Some(0) => Ok(()),
        Some(wrong) => Err(format!("{wrong} sums are wrong")),
        None => Err("an all-reduce has given no result".into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    /// Whether each side passes, where one bit in `flip` is wrong in the bytes from 0 to 1.
    async fn over_a_wire(flip: u8) -> [bool; 2] {
        let ((first, near), (second, far)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        for (mut from, mut to, flip) in
            [(near.try_clone().unwrap(), far.try_clone().unwrap(), flip), (far, near, 0)]
        {
            std::thread::spawn(move || {
                let (mut bytes, mut before) = ([0; 4096], 0);
                while let Ok(length @ 1..) = from.read(&mut bytes) {
                    if (before..before + length).contains(&100_002) {
                        bytes[100_002 - before] ^= flip;
                    }
                    before += length;
                    let _ = to.write_all(&bytes[..length]);
                }
            });
        }
        let timeout = Duration::from_secs(120);
        let (a, b) =
            tokio::join!(with_peer(0, first.into(), timeout), with_peer(1, second.into(), timeout));
        [a.is_ok(), b.is_ok()]
    }

    #[tokio::test]
    async fn one_wrong_bit_between_two_nodes_fails_their_test() {
        assert_eq!(over_a_wire(0).await, [true, true]);
        assert_ne!(over_a_wire(0x10).await, [true, true]);
    }
}
