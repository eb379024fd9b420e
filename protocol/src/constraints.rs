//! What a script allows in the way of recovery, and so what a fault will cost.

use serde::{Deserialize, Serialize};

use crate::snapshots::Level;
use crate::{Decision, Start};

/// What the workers have found out about their script. Each text is a reason, for people.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Constraints {
    /// A whole step was watched, so little more is likely to be found.
    pub has_stepped: bool,
    /// The result may depend on the number of ranks, of which the job has had this many.
    pub not_elastic: Option<(String, u32)>,
    /// Some state can neither go back nor be given to a joiner.
    pub unrecoverable: Option<String>,
    /// Joiners are likely to be refused.
    pub cannot_join: Option<String>,
    /// The replicas differ, so none can stand in for another.
    pub replicas_differ: bool,
    /// The collective library whose calls no survivor could leave.
    pub cannot_abort: Option<String>,
    /// A framework owns the loop, so the script has no Job to change or to rehearse.
    pub is_a_frameworks: bool,
    /// Each rank has state of its own, whatever the mesh says, and there are this many ranks.
    pub own_state: Option<(String, u32)>,
    /// None where all state has replicas.
    pub snapshots: Option<Level>,
}

impl Constraints {
    /// What one worker has found holds for all. The first reason of each kind stays.
    pub fn and(self, other: Self) -> Self {
        let ranks = other.not_elastic.as_ref().map_or(0, |(_, ranks)| *ranks);
        let not_elastic = self.not_elastic.or(other.not_elastic);
        Self {
            has_stepped: self.has_stepped || other.has_stepped,
            not_elastic: not_elastic.map(|(reason, most)| (reason, most.max(ranks))),
            unrecoverable: self.unrecoverable.or(other.unrecoverable),
            cannot_join: self.cannot_join.or(other.cannot_join),
            replicas_differ: self.replicas_differ || other.replicas_differ,
            cannot_abort: self.cannot_abort.or(other.cannot_abort),
            is_a_frameworks: self.is_a_frameworks || other.is_a_frameworks,
            own_state: self.own_state.or(other.own_state),
            snapshots: self.snapshots.into_iter().chain(other.snapshots).min(),
        }
    }

    /// Whether the members may change while the survivors go on.
    pub fn allow_new_members(&self) -> bool {
        self.unrecoverable.is_none()
            && !self.replicas_differ
            && self.cannot_abort.is_none()
            && (self.own_state.is_none() || self.keep_snapshots())
    }

    pub fn keep_snapshots(&self) -> bool {
        self.snapshots > Some(Level::Off)
    }

    /// How many seats, from the first on, may be filled. State that is each rank's own is cut for
    /// those that have started.
    pub fn seats(&self, start: Start) -> u32 {
        self.own_state.as_ref().map_or(start.seats, |(_, ranks)| start.seats.min(*ranks))
    }
}

/// What the kill of one worker would lead to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast {
    pub decision: Decision,
    /// These three are as in `Constraints`.
    pub not_elastic: Option<String>,
    pub cannot_join: Option<String>,
    pub allows_new_members: bool,
    pub has_job: bool,
    pub is_a_frameworks: bool,
    pub snapshots: Option<Level>,
    /// The workers keep checkpoints.
    pub saves: bool,
}
