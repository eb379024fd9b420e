//! Why a collective fails. Whatever the reason, its output is not to be used.

use std::time::Duration;

use crate::Signature;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the communicator was aborted")]
    Aborted,
    #[error("rank {rank} of the group exited while the others still needed it")]
    Departed { rank: usize },
    #[error("ranks {missing:?} of the group did not join a collective within {waited:?}")]
    Timeout { missing: Vec<usize>, waited: Duration },
    #[error(
        "rank {rank} of the group, or one that it waits for, did not join a collective within {waited:?}"
    )]
    TimeoutBeyond { rank: usize, waited: Duration },
    #[error("ranks disagree: rank {rank} calls {mine}, but rank {peer} calls {theirs} ({})", mine.numbers(theirs))]
    Mismatch { rank: usize, mine: Signature, peer: usize, theirs: Signature },
    #[error("the bytes that came from another rank do not match their checksum")]
    Corrupt,
    #[error("a group cannot reach another node: {0}")]
    NoSocket(String),
    #[error("{0}")]
    Invalid(String),
}
