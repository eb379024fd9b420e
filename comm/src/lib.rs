//! The native plane: collectives over shared memory inside a node, and sockets between nodes.
//!
//! Sums run in a fixed order for every element, so a result does not depend on timing, on chunks or
//! on how a caller cuts its tensors into buckets. This crate knows nothing of agents or epochs:
//! it is given memory and sockets, and can be told to give up.

mod bridge;
mod channel;
mod collectives;
mod communicator;
mod error;
mod operation;
mod reduce;
mod span;
mod wires;

pub use bridge::Topology;
pub use channel::{MAX_MEMBERS, create_memory};
pub use collectives::MAX_BALLOT;
pub use communicator::{Communicator, Pending};
pub use error::Error;
pub use operation::{DType, Kind, Operation, ReduceOp, Signature};
pub use span::Span;
