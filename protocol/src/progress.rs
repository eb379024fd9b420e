//! How far a job that keeps checkpoints has come, and how much of that is on disk.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Outcome;

/// A step's number here is that of the first step which is not included, as in a checkpoint's name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// As in `Start`.
    pub attempt: u32,
    pub folder: String,
    /// The step at which a resume would begin, and whether that takes a checkpoint.
    pub resumes_at: u64,
    pub has_checkpoint: bool,
    pub committed: u64,
}

impl Progress {
    /// Adds what another worker knows. A later attempt may stand at an earlier step.
    pub fn merge(known: &mut Option<Self>, other: Self) -> &mut Self {
        known.take_if(|known| known.attempt < other.attempt);
        let known = known.get_or_insert_with(|| other.clone());
        if known.attempt == other.attempt {
            known.resumes_at = known.resumes_at.max(other.resumes_at);
            known.has_checkpoint |= other.has_checkpoint;
            known.committed = known.committed.max(other.committed);
        }
        known
    }

    pub fn on_disk(&self) -> Option<u64> {
        self.has_checkpoint.then_some(self.resumes_at)
    }

    pub fn lost(&self) -> u64 {
        self.committed.saturating_sub(self.resumes_at)
    }

    /// A stop that loses committed steps is a failure.
    pub fn judge(&self, outcome: Outcome) -> Outcome {
        match outcome {
            Outcome::Stopped(signal) if self.lost() > 0 => Outcome::CannotGoOn(format!(
                "the job was stopped by {signal}, and its last committed step could not be saved"
            )),
            outcome => outcome,
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.on_disk() {
            Some(step) => write!(f, "step {step} is on disk, in {}", self.folder),
            None => write!(f, "no step is on disk, in {}", self.folder),
        }?;
        match self.lost() {
            0 => write!(f, "; no committed step is lost"),
            1 => write!(f, "; 1 committed step is lost"),
            many => write!(f, "; {many} committed steps are lost"),
        }
    }
}
