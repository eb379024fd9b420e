//! Snapshots in memory, for state that has no replica: where each lies, which of them all members
//! are known to have, and which the job goes back to.
//!
//! A snapshot has one part for each seat. Ballots list the parts that their voter holds, so any
//! commit's tally shows which snapshots are complete, to the workers and to the leader alike.

mod placement;
mod restore;
mod shelf;

use serde::{Deserialize, Serialize};

pub use self::placement::Placement;
pub use self::restore::{Move, Restore};
pub use self::shelf::{Agreed, MAX_SLOTS, Shelf, Wishes, is_about_snapshots};
use crate::{Epoch, Seat};

/// How a job keeps its snapshots. It only ever goes down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    #[default]
    Off,
    /// Each part lies on its seat's node.
    Local,
    /// From time to time, each is also copied to another node.
    Copied,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Off, Self::Local, Self::Copied];
}

/// The step boundary that followed a commit. A step may be trained twice, with other rounding, so
/// its number alone would let parts from two histories be mixed. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SnapshotId {
    pub epoch: Epoch,
    pub commit: u64,
    /// The first step that it does not hold.
    pub step: u64,
}

/// One seat's state in one snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub seat: Seat,
    pub id: SnapshotId,
}
