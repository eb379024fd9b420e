//! The sizes of an all-to-all, which differ from pair to pair and so cannot be in its signature.

use crate::{DType, Error, Span};

/// What each rank sends to each, in bytes, once every receiver is known to expect just that.
pub(crate) struct Sizes(Vec<Vec<usize>>);

impl Sizes {
    pub(crate) fn ballot(inputs: &[Span], outputs: &[Span]) -> Vec<u8> {
        inputs.iter().chain(outputs).flat_map(|span| (span.len() as u64).to_le_bytes()).collect()
    }

    pub(crate) fn agree(ballots: &[Vec<u8>], dtype: DType) -> Result<Self, Error> {
        let ranks = ballots.len();
        let row = |ballot: &Vec<u8>| -> Vec<usize> {
            ballot.as_chunks().0.iter().map(|&size| u64::from_le_bytes(size) as usize).collect()
        };
        let rows: Vec<_> = ballots.iter().map(row).collect();
        if rows.iter().any(|row| row.len() != 2 * ranks) {
            return Err(Error::Invalid("another rank sent what are no sizes".into()));
        }
        for (from, to) in (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to))) {
            let (sent, expected) = (rows[from][to], rows[to][ranks + from]);
            if sent != expected {
                let [sent, expected] = [sent, expected].map(|bytes| bytes / dtype.size());
                return Err(Error::Invalid(format!(
                    "ranks disagree in all_to_all: rank {from} sends {sent} x {} to rank {to}, \
                     which expects {expected}",
                    dtype.name()
                )));
            }
        }
        Ok(Self(rows))
    }

    pub(crate) fn between(&self, from: usize, to: usize) -> usize {
        self.0[from][to]
    }

    /// The most that any rank sends to another.
    pub(crate) fn longest(&self) -> usize {
        self.0.iter().flatten().copied().max().unwrap_or(0)
    }
}
