//! What the workers have found out about their script since they started.

use crate::snapshots::Level;
use crate::{Constraints, Epoch};

#[derive(Debug, Default)]
pub(super) struct Script {
    /// None until a worker of a `reknit.Job` has told of it.
    constraints: Option<Constraints>,
    /// The newest epoch whose steps need not be held back.
    goes_on: Option<Epoch>,
}

impl Script {
    /// Gives all that is known, if this adds to it.
    pub(super) fn learn(&mut self, found: Constraints) -> Option<Constraints> {
        let all = self.constraints.clone().unwrap_or_default().and(found);
        (self.constraints.replace(all.clone()).as_ref() != Some(&all)).then_some(all)
    }

    pub(super) fn constraints(&self) -> Option<&Constraints> {
        self.constraints.as_ref()
    }

    pub(super) fn allows_new_members(&self) -> bool {
        self.constraints().is_none_or(Constraints::allow_new_members)
    }

    pub(super) fn snapshots(&self) -> Option<Level> {
        self.constraints()?.snapshots
    }

    pub(super) fn has_own_state(&self) -> bool {
        self.constraints().is_some_and(|found| found.own_state.is_some())
    }

    pub(super) fn let_go_on(&mut self, epoch: Epoch) {
        self.goes_on = Some(epoch);
    }

    pub(super) fn goes_on_in(&self, epoch: Epoch) -> bool {
        self.goes_on >= Some(epoch)
    }
}
