//! The native plane: collectives between the workers of one node, over shared memory.
//!
//! Sums run in rank order for every element, so a result does not depend on timing, on chunks or
//! on how a caller cuts its tensors into buckets. This crate knows nothing of agents or epochs:
//! it is given memory, and can be told to give up.

mod channel;
mod collectives;
mod communicator;
mod error;
mod operation;
mod reduce;
mod span;

pub use channel::{MAX_MEMBERS, create_memory};
pub use collectives::MAX_BALLOT;
pub use communicator::{Communicator, Pending};
pub use error::Error;
pub use operation::{DType, Kind, Operation, ReduceOp, Signature};
pub use span::Span;
