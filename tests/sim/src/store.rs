//! The store, which judges every write that it takes against the history so far.

use std::collections::BTreeMap;

use reknit_protocol::{Epoch, Ledger, Plan, Revision, RunId};

#[derive(Default)]
pub(crate) struct Store {
    pub(crate) held: Option<(Revision, Ledger)>,
    pub(crate) skips_comparing: bool,
    /// The plan of the only node of a job, whose store has died with its agent.
    seed: Option<Plan>,
    history: BTreeMap<(RunId, Epoch), Plan>,
}

impl Store {
    pub(crate) fn anew(seed: Option<&Plan>) -> Self {
        Self { seed: seed.cloned(), ..Self::default() }
    }

    /// Whether the write was taken.
    pub(crate) fn write(&mut self, expected: Option<Revision>, ledger: &Ledger) -> bool {
        let revision = self.held.as_ref().map(|(revision, _)| *revision);
        if revision != expected && !self.skips_comparing {
            return false;
        }
        let stored = Ledger::decode(&ledger.encode()).expect("a ledger that was just encoded");
        let holders = |ledger: &Ledger| -> Vec<_> {
            ledger.plans.iter().flat_map(|plan| plan.holders()).cloned().collect()
        };
        assert!(
            stored.plan() == ledger.plan() && holders(&stored) == holders(ledger),
            "packing loses something"
        );
        let parent = self.held.as_ref().and_then(|(_, held)| held.plan());
        let parent = parent.or(self.seed.as_ref());
        if let Some(plan) = stored.plan().filter(|&plan| Some(plan) != parent) {
            assert_eq!(reknit_policies::check(parent, plan), Ok(()), "invariant 1: {plan:?}");
            self.history.insert((plan.start.run, plan.epoch), plan.clone());
        }
        self.held = Some((Revision(revision.map_or(1, |revision| revision.0 + 1)), stored));
        true
    }

    pub(crate) fn assert_has(&self, plan: &Plan) {
        let stored = self.history.get(&(plan.start.run, plan.epoch));
        let is_same =
            stored.is_some_and(|s| (&s.members, &s.begin) == (&plan.members, &plan.begin));
        // Only a parent that was read from the ledger has other blocks.
        let newest = self.ledger().and_then(Ledger::plan).filter(|it| it.id() == plan.id());
        let is_same = is_same && newest.is_none_or(|newest| newest == plan);
        assert!(is_same, "invariant 1: a runner gets a plan that was not stored: {plan:?}");
    }

    pub(crate) fn ledger(&self) -> Option<&Ledger> {
        self.held.as_ref().map(|(_, ledger)| ledger)
    }
}
