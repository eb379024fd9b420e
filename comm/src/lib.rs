//! The native plane: collectives over shared memory inside a node and sockets between nodes, and
//! sends and receives over sockets. Also the page in which a worker publishes its progress.
//!
//! Sums run in a fixed order for every element, so a result does not depend on timing, on chunks or
//! on how a caller cuts its tensors into buckets. The plane knows nothing of agents or epochs:
//! it is given memory and sockets, and can be told to give up.

mod barrier;
mod bridge;
mod channel;
mod clock;
mod collectives;
mod communicator;
mod error;
mod line;
mod opening;
mod operation;
mod page;
mod post;
mod progress_page;
mod reduce;
mod shuffle;
mod small;
mod span;
mod topology;
mod transfer;
mod tripwire;
mod wires;

pub use channel::{MAX_MEMBERS, create_memory, create_slot};
pub use clock::Clock;
pub use collectives::MAX_BALLOT;
pub use communicator::{Communicator, Pending};
pub use error::Error;
pub use operation::{DType, Kind, Operation, ReduceOp, Signature};
pub use post::{Message, Post};
pub use progress_page::{
    ProgressPageReader, ProgressPageWriter, StepTime, create_progress_page_memory,
};
pub use span::{Span, Tape};
pub use topology::Topology;
pub use tripwire::Tripwire;
pub use wires::Dial;
